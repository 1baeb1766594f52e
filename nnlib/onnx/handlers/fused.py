"""The single operators for the formulas that `idioms` recognises."""

import math

from nnlib.onnx.builder import Value, dtype_of, inverse
from nnlib.onnx.handlers.reductions import reduce
from nnlib.onnx.lowering import Lowering
from nnlib.onnx.program import Eqn
from nnlib.onnx.registry import register
from nnlib.onnx.sizes import is_static

_ACTIVATIONS = {"relu": "Relu", "leaky_relu": "LeakyRelu", "elu": "Elu", "softplus": "Softplus"}
_ACTIVATIONS |= {"softmax": "Softmax", "log_softmax": "LogSoftmax"}


@register(*_ACTIVATIONS)
def _activation(g: Lowering, eqn: Eqn, x: Value) -> Value:
    return g.op(_ACTIVATIONS[eqn.name], x, **eqn.params)


@register("prelu")
def _prelu(g: Lowering, eqn: Eqn, x: Value, slope: Value) -> list[Value]:
    return g.node("PRelu", [x, g.compact(slope)], [(g.shape(x), dtype_of(x))])


@register("clip")
def _clip(g: Lowering, eqn: Eqn, x: Value) -> Value:
    return g.op("Clip", x, *eqn.params["bounds"])


@register("gelu")
def _gelu_formula(g: Lowering, eqn: Eqn, x: Value) -> Value:
    if eqn.params["approximate"] == "none":
        gate = g.op("Erf", g.op("Div", x, math.sqrt(2)))
    else:
        cubic = g.op("Add", x, g.op("Mul", g.op("Pow", x, 3), 0.044715))
        gate = g.op("Tanh", g.op("Mul", cubic, math.sqrt(2 / math.pi)))
    return g.op("Mul", g.op("Mul", x, g.op("Add", gate, 1)), 0.5)


@register("gelu", opset=20)
def _gelu(g: Lowering, eqn: Eqn, x: Value) -> Value:
    return g.op("Gelu", x, **eqn.params)


def _trailing_norm(g: Lowering, op_type: str, eqn: Eqn, x: Value, *terms: Value) -> Value:
    features = g.shape(x)[eqn.params["axes"][0] :]
    weights = [g.reshape(term, features) for term in terms] or [
        g.expand(g.constant(1, dtype_of(x)), features)
    ]
    return g.op(op_type, x, *weights, axis=-len(features), epsilon=eqn.params["eps"])


@register("rms_norm", opset=23)
def _rms_norm(g: Lowering, eqn: Eqn, x: Value, *terms: Value) -> Value:
    return _trailing_norm(g, "RMSNormalization", eqn, x, *terms)


@register("batch_norm")
def _batch_norm(g: Lowering, eqn: Eqn, x: Value, *terms: Value) -> Value:
    *others, features = g.shape(x)
    mean, variance, *affine = (g.reshape(term, [features]) for term in terms)
    weight, bias = affine + [g.constant([value] * features, dtype_of(x)) for value in (1, 0)[len(affine) :]]
    if len(others) == 2 and "layout" not in x.meta:  # on a sequence, transposes cost more than they save
        scale = g.op("Div", weight, g.op("Sqrt", g.op("Add", variance, eqn.params["eps"])))
        return g.op("Add", g.op("Mul", g.op("Sub", x, mean), scale), bias)
    order = [0, len(others), *range(1, len(others))]
    x = g.transpose(x, order)
    y = g.op(
        "BatchNormalization", x, weight, bias, mean, variance, shape=g.shape(x), epsilon=eqn.params["eps"]
    )
    return g.transpose(y, inverse(order), layout=True)


@register("layer_norm")
def _layer_norm(g: Lowering, eqn: Eqn, x: Value, *terms: Value) -> Value:
    axes, shape, eps = list(eqn.params["axes"]), g.shape(x), eqn.params["eps"]
    if axes == list(range(axes[0], len(shape))):
        return _trailing_norm(g, "LayerNormalization", eqn, x, *terms)
    *batch, group = (axis for axis in range(len(shape)) if axis not in axes)
    if not is_static(shape[group]):
        centred = g.op("Sub", x, reduce(g, "ReduceMean", x, axes))
        variance = reduce(g, "ReduceMean", g.op("Mul", centred, centred), axes)
        return g.op("Div", centred, g.op("Sqrt", g.op("Add", variance, eps)))
    # Group and instance norms. This order is channels-first, so the transposes cancel inside a CNN.
    order = [*batch, group, *(a for a in axes if a > group), *(a for a in axes if a < group)]
    x = g.transpose(x, order)
    flat = (math.prod(shape[a] for a in batch), shape[group], math.prod(shape[a] for a in axes))
    weight, bias = (g.constant([value] * shape[group], dtype_of(x)) for value in (1, 0))
    normed = g.op("InstanceNormalization", g.reshape(x, flat), weight, bias, shape=flat, epsilon=eps)
    return g.transpose(g.reshape(normed, g.shape(x)), inverse(order), layout=True)
