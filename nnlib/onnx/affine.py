"""Merge biases, scales and BatchNorm into the Conv or matrix product before them."""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from nnlib.onnx.builder import Builder, Value, dtype_of, made_by
from nnlib.onnx.rewriting import attributes, replace, used_once
from nnlib.onnx.sizes import is_static


class _Step(NamedTuple):
    """A node that computes `x * scale + shift`, with one constant of each for each feature."""

    node: Any
    scale: Any
    shift: Any
    bias: Value | None  # the initialiser that `shift` came from


def _as_step(g: Builder, y: Value, axis: int) -> _Step | None:
    """The node after `y`, if it is the only one and is such a step."""
    if not used_once(y):
        return None
    node, position = next(iter(y.uses()))
    others: list[Any] = [x for x in node.inputs if x is not y]
    if node.op_type not in ("Add", "Sub", "Mul", "Div", "BatchNormalization") or node.graph is not y.graph:
        return None
    if node.outputs[0].shape != y.shape or any(c.const_value is None for c in others):
        return None
    if position and node.op_type not in ("Add", "Mul"):
        return None
    if node.op_type == "BatchNormalization":
        weight, bias, mean, variance = (c.const_value.numpy().astype(np.float64) for c in others)
        scale = weight / np.sqrt(variance + attributes(node)["epsilon"])
        return _Step(node, scale, bias - mean * scale, others[1]) if axis == 1 else None
    (c,) = others
    if any(size != 1 for i, size in enumerate(g.shape(c), len(g.shape(y)) - len(g.shape(c))) if i != axis):
        return None
    values = c.const_value.numpy().astype(np.float64).reshape(-1)
    if node.op_type in ("Add", "Sub"):
        return _Step(node, 1, values if node.op_type == "Add" else -values, c)
    return _Step(node, values if node.op_type == "Mul" else 1 / values, 0, None)


@np.errstate(all="ignore")
def absorb_affine(g: Builder, node: Any) -> None:
    """Scale the layer's weight, and give it one bias, in place of the steps that follow it."""
    if node.op_type not in ("Conv", "ConvTranspose", "MatMul") or len(node.inputs) != 2:
        return
    (x, weight), (y,), attrs = node.inputs, node.outputs, attributes(node)
    if y.shape is None or weight.shape is None or dtype_of(y).kind != "f":
        return
    axis = len(g.shape(y)) - 1 if node.op_type == "MatMul" else 1
    if (node.op_type == "MatMul" and len(g.shape(weight)) != 2) or not is_static(g.shape(y)[axis]):
        return
    # A weight that is shared or computed cannot be scaled, but the layer can still take a bias.
    scalable = weight.const_value is not None and used_once(weight)
    scalable &= node.op_type != "ConvTranspose" or attrs.get("group", 1) == 1
    steps: list[_Step] = []
    scale, shift = np.ones(g.shape(y)[axis]), np.zeros(g.shape(y)[axis])
    while step := _as_step(g, steps[-1].node.outputs[0] if steps else y, axis):
        merged = scale * step.scale, shift * step.scale + step.shift
        # Merged constants could overflow where the separate steps do not.
        safe = all(np.all(np.abs(part) < np.sqrt(np.finfo(dtype_of(y)).max)) for part in merged)
        if not safe or not (scalable or np.all(step.scale == 1)):
            break
        steps.append(step)
        scale, shift = merged
    if not steps or (node.op_type == "MatMul" and [step.node.op_type for step in steps] == ["Add"]):
        return
    if np.any(scale != 1):
        along = [-1 if i == (node.op_type != "Conv") else 1 for i in range(len(g.shape(weight)))]
        scaled = np.multiply(weight.const_value.numpy(), scale.astype(dtype_of(y)).reshape(along), order="C")
        weight.const_value = ir.Tensor(scaled, name=weight.name)
    biases = [step.bias for step in steps if step.bias is not None]
    bias = [_merged(g, shift.astype(dtype_of(y)), biases)] if biases else []
    if node.op_type == "MatMul":
        result = g.op("MatMul", x, weight, shape=g.shape(y))
        result = g.op("Add", result, *bias) if bias else result
    else:
        result = g.op(node.op_type, x, weight, *bias, shape=g.shape(y), **attrs)
    replace(steps[-1].node, result)


def _merged(g: Builder, array: np.ndarray, parts: list[Value]) -> Value:
    """`array`, in the place and under the name of the last of its parts that nothing else uses."""
    for c in reversed(parts):
        if "weight" in c.meta and used_once(c):
            c.const_value = ir.Tensor(array, name=c.name)
            g.describe(c, array.shape, array.dtype)
            return c
    return g.constant(array)


def use_gemm(g: Builder, node: Any) -> Value | None:
    """A product of matrices takes in its operands' transposes, and its bias."""
    bias = []
    for product, term in (node.inputs, node.inputs[::-1]) if node.op_type == "Add" else ():
        layer = made_by(product, "MatMul", "Gemm")
        if layer and len(layer.inputs) == 2 and used_once(product) and product.shape == node.outputs[0].shape:
            node, bias = layer, [term]
            break
    if not (bias or node.op_type == "MatMul") or node.graph is not g.graph:
        return None
    if dtype_of(node.outputs[0]).kind != "f" or any(
        x.shape is None or len(x.shape) != 2 for x in node.inputs
    ):
        return None
    operands, flags = list(node.inputs), attributes(node)
    for i, flag in enumerate(("transA", "transB")):
        if transpose := made_by(operands[i], "Transpose"):
            operands[i], flags[flag] = transpose.inputs[0], 1 - flags.get(flag, 0)
    return g.op("Gemm", *operands, *bias, shape=g.shape(node.outputs[0]), **flags) if bias or flags else None
