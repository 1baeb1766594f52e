"""Matrix products and convolutions."""

import math
from typing import Any

import numpy as np

from nnlib.onnx.builder import Value, dtype_of, inverse, made_by
from nnlib.onnx.errors import ExportError
from nnlib.onnx.handlers.shapes import pad
from nnlib.onnx.handlers.windows import padding_attributes
from nnlib.onnx.lowering import Lowering
from nnlib.onnx.program import Eqn
from nnlib.onnx.registry import register
from nnlib.onnx.sizes import is_static


@register("dot_general")
def _dot(g: Lowering, eqn: Eqn, x: Value, y: Value) -> Value:
    (out,), (summed, batch) = eqn.outputs, eqn.params["dimension_numbers"]
    dtype = np.int32 if out.dtype == bool else out.dtype
    left, right = (g.cast(x, dtype), summed[0], batch[0]), (g.cast(y, dtype), summed[1], batch[1])

    def sums_last(x: Value, summed: Any, batch: Any) -> bool:
        return len(g.shape(x)) - 1 in summed and not made_by(x, "Transpose") and x.const_value is None

    # einsum often puts its operands in the order that would need both transposed.
    if sums_last(*right) and not sums_last(*left) and not made_by(x, "Transpose"):
        start, rank = len(batch[0]), len(out.shape)
        middle = len(g.shape(y)) - len(summed[1])
        order = [*range(start), *range(middle, rank), *range(start, middle)]
        return g.cast(g.transpose(_matmul(g, *right, *left), order), out.dtype)
    return g.cast(_matmul(g, *left, *right), out.dtype)


def _matmul(
    g: Lowering, x: Value, x_summed: Any, x_batch: Any, y: Value, y_summed: Any, y_batch: Any
) -> Value:
    x_free = [a for a in range(len(g.shape(x))) if a not in (*x_summed, *x_batch)]
    y_free = [a for a in range(len(g.shape(y))) if a not in (*y_summed, *y_batch)]
    batch, rows, inner = ([g.shape(x)[a] for a in axes] for axes in (x_batch, x_free, x_summed))
    columns = [g.shape(y)[a] for a in y_free]
    shape = (*batch, *rows, *columns)
    if 0 in (*shape, *inner):
        return g.expand(g.constant(0, dtype_of(x)), shape)
    x, y = g.transpose(x, [*x_batch, *x_free, *x_summed]), g.transpose(y, [*y_batch, *y_summed, *y_free])
    if not inner:
        x = g.reshape(x, [*batch, *rows, *[1] * len(columns)])
        return g.op("Mul", x, g.reshape(y, [*batch, *[1] * len(rows), *columns]))
    # MatMul takes any leading axes against a plain matrix, so only a batched product merges its rows.
    leading = [*batch, math.prod(rows)] if batch else rows
    x = g.reshape(x, [*leading, math.prod(inner)])
    y = g.reshape(y, [*batch, math.prod(inner), math.prod(columns)])
    return g.reshape(g.op("MatMul", x, y, shape=(*leading, math.prod(columns))), shape)


@register("conv_general_dilated")
def _conv(g: Lowering, eqn: Eqn, x: Value, kernel: Value) -> Value:
    (out,), p = eqn.outputs, eqn.params
    x_order, kernel_order, out_order = p["dimension_numbers"]
    if p["batch_group_count"] != 1:
        raise ExportError("with batch_group_count")
    if dtype_of(x).kind != "f":
        raise ExportError("of integers")
    x, kernel = (
        g.transpose(g.cast(x, out.dtype), x_order),
        g.transpose(g.cast(kernel, out.dtype), kernel_order),
    )
    shape, window = tuple(out.shape[a] for a in out_order), g.shape(kernel)[2:]
    if not window or not is_static(*window):
        raise ExportError("with a kernel of free size, or with no spatial axis")
    if 0 in shape:
        return g.expand(g.constant(0, out.dtype), out.shape)
    strides, spacing, dilations = (
        list(map(int, p[k])) for k in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    common = {"kernel_shape": list(window), "dilations": dilations, "group": int(p["feature_group_count"])}
    reach = [d * (k - 1) for d, k in zip(dilations, window, strict=True)]
    if max(spacing) > 1 and max(strides) == 1 and (crops := _crops(p["padding"], reach, spacing)):
        kernel = _swap_features(g, g.flip(kernel, range(2, len(shape))), p["feature_group_count"])
        y = g.op("ConvTranspose", x, kernel, shape=shape, strides=spacing, **crops, **common)
    else:
        padding = padding_attributes(g.shape(x)[2:], window, strides, dilations, p["padding"])
        if padding is None or max(spacing) > 1:
            config = [(low, high, s - 1) for (low, high), s in zip(p["padding"], spacing, strict=True)]
            x, padding = pad(g, x, g.constant(0, out.dtype), [(0, 0, 0)] * 2 + config), {}
        y = g.op("Conv", x, kernel, shape=shape, strides=strides, **padding, **common)
    return g.transpose(y, inverse(out_order), layout=True)


def _crops(padding: Any, reach: list[int], spacing: list[int]) -> dict[str, list[int]] | None:
    """ConvTranspose crops the full result where JAX pads the input. None if it cannot say this padding."""
    if not all(is_static(*pair) for pair in padding):
        return None
    lows, highs = ([int(r - pair[side]) for r, pair in zip(reach, padding, strict=True)] for side in (0, 1))
    extra = [max(-high, 0) for high in highs]
    if min(lows) < 0 or any(e >= s for e, s in zip(extra, spacing, strict=True)):
        return None
    return {"pads": lows + [max(high, 0) for high in highs], "output_padding": extra}


def _swap_features(g: Lowering, kernel: Value, groups: int) -> Value:
    """From (out, in / groups, ...) to (in, out / groups, ...)."""
    outs, ins, *window = g.shape(kernel)
    if groups == 1:
        return g.transpose(kernel, [1, 0, *range(2, len(window) + 2)])
    kernel = g.transpose(
        g.reshape(kernel, [groups, outs // groups, ins, *window]), [0, 2, 1, *range(3, len(window) + 3)]
    )
    return g.reshape(kernel, [groups * ins, outs // groups, *window])
