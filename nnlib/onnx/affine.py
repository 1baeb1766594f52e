"""Merge biases, scales and BatchNorm into the Conv or matrix product before them."""

from typing import Any

import numpy as np
import onnx_ir as ir

from nnlib.onnx.builder import Builder, Value, dtype_of, made_by
from nnlib.onnx.rewriting import attributes, replace, used_once
from nnlib.onnx.sizes import is_static


def _per_feature(g: Builder, c: Value, y: Value, axis: int) -> bool:
    """Whether `c` broadcasts to `y` along all axes but one."""
    shape = (1,) * (len(g.shape(y)) - len(g.shape(c))) + g.shape(c)
    return all(size == 1 for i, size in enumerate(shape) if i != axis)


def _run_after(g: Builder, y: Value, axis: int, op_types: tuple[str, ...]) -> list[tuple[Any, Value]]:
    """The nodes that follow `y` alone and scale or shift each feature by a constant, with those constants."""
    run = []
    while used_once(y):
        node, position = next(iter(y.uses()))
        if node.op_type not in op_types or node.graph is not y.graph or node.outputs[0].shape != y.shape:
            break
        c: Any = node.inputs[1 - position]
        if c.const_value is None:
            break
        values = c.const_value.numpy()
        if (position and node.op_type in ("Sub", "Div")) or not _per_feature(g, c, y, axis):
            break
        if not np.isfinite(values).all() or (node.op_type == "Div" and not values.all()):
            break
        run.append((node, c))
        y = node.outputs[0]
    return run


def absorb_affine(g: Builder, node: Any) -> Value | None:
    """Scale the layer's weight, and give it one bias, in place of the run of nodes that follows it."""
    if node.op_type not in ("Conv", "ConvTranspose", "MatMul") or len(node.inputs) != 2:
        return None
    (x, weight), (y,), attrs = node.inputs, node.outputs, attributes(node)
    if y.shape is None or weight.shape is None or dtype_of(y).kind != "f":
        return None
    if node.op_type == "MatMul" and len(g.shape(weight)) != 2:
        return None
    axis = len(g.shape(y)) - 1 if node.op_type == "MatMul" else 1
    # A weight that is shared or computed cannot be scaled, but the layer can still take a bias.
    scalable = weight.const_value is not None and used_once(weight)
    scalable &= node.op_type != "ConvTranspose" or attrs["group"] == 1
    run = _run_after(g, y, axis, ("Add", "Sub", "Mul", "Div") if scalable else ("Add", "Sub"))
    if not run or not is_static(g.shape(y)[axis]):
        return None
    if node.op_type == "MatMul" and [step.op_type for step, _ in run] == ["Add"]:
        return None
    scale, shift = _compose(run, g.shape(y)[axis])
    with np.errstate(over="ignore"):
        bias, array = shift.astype(dtype_of(y)), None
        if (scale != 1).any():
            along = [-1 if i == (node.op_type != "Conv") else 1 for i in range(len(g.shape(weight)))]
            array = weight.const_value.numpy() * scale.astype(
                np.promote_types(dtype_of(y), np.float32)
            ).reshape(along)
            array = array.astype(dtype_of(y), copy=False)
    if not np.isfinite(bias).all() or (array is not None and not np.isfinite(array).all()):
        return None  # the product overflows where the separate steps may not
    if array is not None:
        weight.const_value = ir.Tensor(array, name=weight.name)
    shifts = [c for step, c in run if step.op_type in ("Add", "Sub")]
    extra = [_merged(g, bias, shifts)] if shifts else []
    if node.op_type == "MatMul":
        result = g.op("MatMul", x, weight, shape=g.shape(y))
        result = g.op("Add", result, *extra) if extra else result
    else:
        result = g.op(node.op_type, x, weight, *extra, shape=g.shape(y), **attrs)
    replace(run[-1][0], result)
    return None


def _merged(g: Builder, array: np.ndarray, parts: list[Any]) -> Value:
    """`array`, in the place and under the name of the last of its parts that nothing else uses."""
    for c in reversed(parts):
        if "weight" in c.meta and used_once(c):
            c.const_value, c.shape = ir.Tensor(array, name=c.name), ir.Shape(array.shape)
            return c
    return g.constant(array)


def use_batch_norm(g: Builder, node: Any) -> Value | None:
    """A BatchNorm with no layer before it to merge into becomes one node, where its features are on axis 1."""
    if node.op_type != "Sub" or any(x.shape is None for x in node.inputs):
        return None
    (x, mean), (y,) = node.inputs, node.outputs
    if len(g.shape(x)) < 2 or x.shape != y.shape or dtype_of(y) != np.float32 or mean.const_value is None:
        return None
    features = g.shape(x)[1]
    if mean.const_value.size != features or not _per_feature(g, mean, y, 1) or "weight" not in mean.meta:
        return None
    if not (run := _run_after(g, y, 1, ("Add", "Mul", "Div"))):
        return None
    terms = [
        _merged(g, array.astype(np.float32), [c for step, c in run if (step.op_type == "Add") == is_shift])
        for is_shift, array in enumerate(_compose(run, features))
    ]
    centre = _merged(g, mean.const_value.numpy().reshape(-1), [mean])
    variance = g.constant(np.ones(features, np.float32))  # the scale has the true one in it
    replace(run[-1][0], g.op("BatchNormalization", x, *terms, centre, variance, shape=g.shape(y), epsilon=0.0))
    return None


def _compose(run: list[tuple[Any, Value]], features: int) -> tuple[np.ndarray, np.ndarray]:
    scale, shift = np.ones(features), np.zeros(features)
    for step, c in run:
        values = c.const_value.numpy().astype(np.float64).reshape(-1)  # type: ignore[union-attr]
        if step.op_type in ("Add", "Sub"):
            shift = shift + values if step.op_type == "Add" else shift - values
        else:
            factor = values if step.op_type == "Mul" else 1 / values
            scale, shift = scale * factor, shift * factor
    return scale, shift


def use_gemm(g: Builder, node: Any) -> Value | None:
    """A product of matrices takes in its operands' transposes, and its bias."""
    bias = []
    if node.op_type == "Add":
        for product, term in (node.inputs, node.inputs[::-1]):
            layer = made_by(product, "MatMul", "Gemm")
            if (
                layer
                and len(layer.inputs) == 2
                and used_once(product)
                and product.shape == node.outputs[0].shape
            ):
                node, bias = layer, [term]
                break
    if (
        node.op_type != "MatMul"
        and not bias
        or node.graph is not g.graph
        or dtype_of(node.outputs[0]).kind != "f"
    ):
        return None
    if any(x.shape is None or len(x.shape) != 2 for x in node.inputs):
        return None
    operands, flags = list(node.inputs), attributes(node)
    for i, flag in enumerate(("transA", "transB")):
        if transpose := made_by(operands[i], "Transpose"):
            operands[i], flags[flag] = transpose.inputs[0], 1
    if not bias and not flags:
        return None
    return g.op("Gemm", *operands, *bias, shape=g.shape(node.outputs[0]), **flags)
