"""Pooling, and other reductions over sliding windows."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnlib.onnx.builder import Value, dtype_of, inverse
from nnlib.onnx.errors import ExportError
from nnlib.onnx.handlers.reductions import elementwise_function, extremes
from nnlib.onnx.handlers.shapes import pad
from nnlib.onnx.lowering import Lowering
from nnlib.onnx.program import Eqn
from nnlib.onnx.registry import register
from nnlib.onnx.sizes import Shape, is_static

_MOST_SLICES = 1024


def padding_attributes(
    sizes: Shape, window: Shape, strides: Sequence[int], dilations: Sequence[int], padding: Any
) -> dict[str, Any] | None:
    """The attributes that give a Conv or a pool this padding, or None if it takes a Pad node."""
    amounts = [pair[side] for side in (0, 1) for pair in padding]
    if is_static(*amounts):
        return {"pads": [int(n) for n in amounts]} if min(amounts) >= 0 else None
    # "Same" padding of a free axis depends on its size. Runtimes agree on auto_pad only in the plain case.
    if max(dilations) == 1 and all(k >= s for k, s in zip(window, strides, strict=True)):
        for ours, theirs in (("SAME", "SAME_UPPER"), ("SAME_LOWER", "SAME_LOWER")):
            if list(map(tuple, padding)) == list(lax.padtype_to_pads(sizes, window, strides, ours)):
                return {"auto_pad": theirs}
    return None


@register("reduce_window_max", "reduce_window_min", "reduce_window_sum", "window_mean")
def _pool(g: Lowering, eqn: Eqn, x: Value, count: Value | None = None) -> Value:
    """A `window_mean` that has a `count` leaves the padding out of it."""
    (out,), p, dtype = eqn.outputs, eqn.params, dtype_of(x)
    if not is_static(*p["window_dimensions"]):
        raise ExportError("with a window of free size; reduce over the axis instead")
    if 0 in out.shape:
        return g.expand(g.constant(0, dtype), out.shape)
    kind, size, (low, high) = eqn.name.rpartition("_")[2], math.prod(p["window_dimensions"]), extremes(dtype)
    combine, neutral = {"max": (lax.max, low), "min": (lax.min, high)}.get(kind, (lax.add, 0))
    geometry = zip(p["window_dimensions"], p["window_strides"], map(tuple, p["padding"]), strict=True)
    spatial = [axis for axis, row in enumerate(geometry) if row != (1, 1, (0, 0))]
    dilations = {*p["base_dilation"], *(() if kind in ("max", "min") else p["window_dilation"])}
    if dilations != {1} or dtype not in (np.float16, np.float32) or not 1 <= len(spatial) <= 3:
        (total,) = _by_slices(g, eqn, lambda a, b: [combine(a, b)], x, g.constant(neutral, dtype))
        return g.op("Div", total, size if count is None else count) if kind == "mean" else total
    if kind == "min":
        return g.op("Neg", _native_pool(g, eqn, "MaxPool", g.op("Neg", x), spatial, None))
    y = _native_pool(g, eqn, "MaxPool" if kind == "max" else "AveragePool", x, spatial, count)
    return g.op("Mul", y, size) if kind == "sum" else y


def _native_pool(
    g: Lowering, eqn: Eqn, op_type: str, x: Value, spatial: list[int], count: Value | None
) -> Value:
    p, shape = eqn.params, eqn.outputs[0].shape
    if len(shape) in (4, 5) and 0 not in spatial and len(shape) - 1 not in spatial:
        spatial = list(range(1, len(shape) - 1))  # so that a (2, 1) pool has its neighbours' layout
    others = [axis for axis in range(len(shape)) if axis not in spatial]
    keys = "window_dimensions", "window_strides", "window_dilation"
    window, strides, dilations = ([int(p[key][axis]) for axis in spatial] for key in keys)
    sizes, pairs = tuple(g.shape(x)[axis] for axis in spatial), [p["padding"][axis] for axis in spatial]
    attrs = padding_attributes(sizes, tuple(window), strides, dilations, pairs)
    # onnxruntime refuses padding as wide as the window, and a dilated window may hold nothing else.
    too_wide = attrs and any(n >= k for n, k in zip(attrs.get("pads", ()), window * 2, strict=False))
    if attrs is None or too_wide or max(dilations) > 1:
        fill = g.constant(-np.inf if op_type == "MaxPool" else 0, dtype_of(x))
        x, attrs = pad(g, x, fill, [(low, high, 0) for low, high in p["padding"]]), {}
    padding_counted = count is not None and not attrs
    attrs |= {"dilations": dilations} if op_type == "MaxPool" else {"count_include_pad": int(count is None)}
    x = g.transpose(x, others + spatial)
    lead, pooled = [shape[axis] for axis in others], [shape[axis] for axis in spatial]
    batch = [math.prod(lead[:-1]), math.prod(lead[-1:])]
    x = g.reshape(x, [*batch, *g.shape(x)[len(others) :]])
    y = g.op(op_type, x, shape=(*batch, *pooled), kernel_shape=window, strides=strides, **attrs)
    y = g.transpose(g.reshape(y, lead + pooled), inverse(others + spatial), layout=True)
    return g.op("Div", g.op("Mul", y, math.prod(window)), count) if padding_counted else y


@register("reduce_window")
def _any_window(g: Lowering, eqn: Eqn, *operands: Value) -> list[Value]:
    return _by_slices(g, eqn, elementwise_function(eqn.params["jaxpr"], len(eqn.outputs[0].shape)), *operands)


def _by_slices(g: Lowering, eqn: Eqn, combine: Callable[..., list[Array]], *operands: Value) -> list[Value]:
    """Combine one strided slice per place in the window. `operands` are the arrays, then their start values."""
    p, shape, count = eqn.params, eqn.outputs[0].shape, len(operands) // 2
    window, strides = p["window_dimensions"], p["window_strides"]
    if not is_static(*window) or math.prod(window) > _MOST_SLICES:
        raise ExportError(f"of this kind, with a window of free size or over {_MOST_SLICES} elements")
    config = [(low, high, d - 1) for (low, high), d in zip(p["padding"], p["base_dilation"], strict=True)]
    padded = [pad(g, x, fill, config) for x, fill in zip(operands[:count], operands[count:], strict=True)]
    slices = []
    for place in itertools.product(*map(range, window)):
        starts = [i * d for i, d in zip(place, p["window_dilation"], strict=True)]
        stops = [start + n * s for start, n, s in zip(starts, shape, strides, strict=True)]
        slices += [
            g.op("Slice", x, starts, stops, list(range(len(shape))), strides, shape=shape) for x in padded
        ]

    def total(*arrays: Array) -> list[Array]:
        rows = [arrays[i : i + count] for i in range(count, len(arrays), count)]
        starts = [jnp.broadcast_to(x, shape) for x in arrays[:count]]
        return functools.reduce(lambda totals, row: combine(*totals, *row), rows, starts)

    return g.call(total, *operands[count:], *slices)
