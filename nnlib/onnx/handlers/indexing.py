"""Gathers, scatters and dynamic slices.

ONNX fails on an index that is out of range, where JAX clamps it, fills the result or drops the update.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import lax

from nnlib.onnx.builder import Value, dtype_of, inverse
from nnlib.onnx.errors import ExportError
from nnlib.onnx.handlers.shapes import pad
from nnlib.onnx.lowering import Lowering
from nnlib.onnx.program import Eqn
from nnlib.onnx.registry import register
from nnlib.onnx.sizes import Shape, Size, is_static

_SCATTERS = {"scatter": "none", "scatter-add": "add", "scatter-sub": "add", "scatter-mul": "mul"}
_SCATTERS |= {"scatter-min": "min", "scatter-max": "max"}


class _Windows(NamedTuple):
    """Windows of `sizes` into an operand, one for each position in `batch`."""

    batch: Shape
    sizes: Shape
    starts: dict[int, Value]  # by operand axis; in range, and broadcastable to `batch`
    inside: Value | None  # whether a window was in range before clamping; None if all are known to be


def _clamp(g: Lowering, start: Value, last: Size) -> Value:
    known = g.known(start)
    if known is not None and (
        not known.any() or (is_static(last) and 0 <= known.min() <= known.max() <= last)
    ):
        return start
    return g.op("Clip", start, 0, g.scalar(last, dtype_of(start)))


def _signed(g: Lowering, index: Value) -> Value:
    return index if dtype_of(index) == np.int32 else g.cast(index, np.int64)


def _windows(
    g: Lowering, x: Value, indices: Value, sizes: Shape, axes: Sequence[int], lanes: dict[int, int]
) -> _Windows:
    """`indices[..., i]` is the start on `axes[i]`, and `lanes` pairs axes of `x` with axes of the batch."""
    batch, indices = g.shape(indices)[:-1], _signed(g, indices)
    starts, checks = {}, []
    for i, axis in enumerate(axes):
        start = g.reshape(g.slice(indices, len(batch), i, 1), batch)
        starts[axis] = _clamp(g, start, g.shape(x)[axis] - sizes[axis])
        if starts[axis] is not start:
            checks.append(g.op("Equal", start, starts[axis]))
    starts |= {axis: g.iota(batch, lane) for axis, lane in lanes.items()}
    inside = functools.reduce(lambda a, b: g.op("And", a, b), checks) if checks else None
    return _Windows(batch, sizes, starts, inside)


def _coordinates(g: Lowering, x: Value, windows: _Windows) -> tuple[list[int], Shape, list[Value]]:
    """Spell the windows out for GatherND and ScatterND, which take whole trailing axes as they are.

    Returns an order of the axes of `x` with the indexed ones first, the shape of the grid of coordinates,
    and the coordinate on each indexed axis.
    """
    batch, sizes, starts, _ = windows
    indexed = [a for a, size in enumerate(g.shape(x)) if a in starts or sizes[a] != size] or [0]
    grid = (*batch, *(sizes[a] for a in indexed))
    coordinates = []
    for i, axis in enumerate(indexed):
        position = g.iota(grid, len(batch) + i)
        if axis in starts:
            start = g.cast(starts[axis], np.int64)
            start = g.reshape(start, (*g.shape(start), *[1] * len(indexed)))
            position = start if sizes[axis] == 1 else g.op("Add", start, position)
        coordinates.append(position)
    return indexed + [a for a in range(len(sizes)) if a not in indexed], grid, coordinates


def _stacked(g: Lowering, coordinates: list[Value], grid: Shape) -> Value:
    return g.concat([g.reshape(g.expand(c, grid), (*grid, 1)) for c in coordinates], len(grid))


def _slice_at(g: Lowering, x: Value, starts: dict[int, Value], sizes: Shape) -> Value:
    axes = [axis for axis, size in enumerate(g.shape(x)) if sizes[axis] != size]
    if not axes:
        return x
    zero = g.constant(0, np.int64)
    first = g.concat([g.reshape(g.cast(starts.get(axis, zero), np.int64), [1]) for axis in axes], 0)
    return g.op(
        "Slice", x, first, g.op("Add", first, [sizes[axis] for axis in axes]), axes, shape=tuple(sizes)
    )


def _read(g: Lowering, x: Value, windows: _Windows, kept: list[int]) -> Value:
    """The windows' contents: the batch axes, then the axes of `x` that are `kept`."""
    batch, sizes, starts, _ = windows
    shape, result = g.shape(x), (*batch, *(sizes[axis] for axis in kept))
    if all(size == 1 for size in batch):
        return g.reshape(_slice_at(g, x, starts, sizes), result)
    if len(starts) == 1 and sizes[axis := next(iter(starts))] == 1:
        x = _slice_at(g, x, {}, (*sizes[:axis], shape[axis], *sizes[axis + 1 :]))
        taken = (*sizes[:axis], *batch, *sizes[axis + 1 :])
        y = g.op("Gather", x, g.expand(starts[axis], batch), shape=taken, axis=int(axis))
        end = axis + len(batch)
        return g.reshape(g.transpose(y, [*range(axis, end), *range(axis), *range(end, len(taken))]), result)
    order, grid, coordinates = _coordinates(g, x, windows)
    taken = (*batch, *(sizes[axis] for axis in order))
    y = g.op("GatherND", g.transpose(x, order), _stacked(g, coordinates, grid), shape=taken)
    return g.reshape(g.transpose(y, [*range(len(batch)), *(len(batch) + i for i in inverse(order))]), result)


@register("gather")
def _gather(g: Lowering, eqn: Eqn, x: Value, indices: Value) -> Value:
    (out,), p = eqn.outputs, eqn.params
    if 0 in out.shape:
        return g.expand(g.constant(0, out.dtype), out.shape)
    numbers = p["dimension_numbers"]
    lanes = dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True))
    windows = _windows(g, x, indices, p["slice_sizes"], numbers.start_index_map, lanes)
    kept = [a for a in range(len(g.shape(x))) if a not in (*numbers.collapsed_slice_dims, *lanes)]
    batch_axes = [a for a in range(len(out.shape)) if a not in numbers.offset_dims]
    y = g.transpose(_read(g, x, windows, kept), inverse([*batch_axes, *numbers.offset_dims]))
    if p["mode"] != lax.GatherScatterMode.FILL_OR_DROP or windows.inside is None:
        return y
    inside = g.reshape(windows.inside, [size if a in batch_axes else 1 for a, size in enumerate(out.shape)])
    fill = np.asarray(p["fill_value"], out.dtype)
    if fill != fill:  # a product passes over the result once, and onnxruntime's Where three times
        return g.op("Mul", y, g.op("Where", inside, 1, g.constant(fill)))
    return g.op("Where", inside, y, g.constant(fill))


def _write(g: Lowering, x: Value, windows: _Windows, updates: Value, reduction: str) -> Value:
    """`x` with the updates, which have the batch axes first, combined into the windows that are `inside`."""
    if 0 in g.shape(updates) or 0 in g.shape(x):
        return x
    batch, sizes, _, inside = windows
    order, grid, coordinates = _coordinates(g, x, windows)
    updates = g.reshape(updates, (*batch, *sizes))
    updates = g.transpose(updates, [*range(len(batch)), *(len(batch) + axis for axis in order)])
    x = g.transpose(x, order)
    rows = g.shape(x)[0]
    if inside is not None:  # the others go to a spare row, which is then cut off
        x = pad(g, x, g.constant(0, dtype_of(x)), [(0, int(axis == 0), 0) for axis in range(len(order))])
        inside = g.reshape(inside, (*batch, *[1] * len(coordinates)))
        coordinates[0] = g.op("Where", inside, coordinates[0], g.scalar(rows))
    if reduction == "none":
        y = g.op("ScatterND", x, _stacked(g, coordinates, grid), updates, shape=g.shape(x))
    else:
        y = _accumulate(g, x, coordinates, grid, updates, reduction)
    return g.transpose(g.slice(y, 0, 0, rows), inverse(order))


def _accumulate(
    g: Lowering, x: Value, coordinates: list[Value], grid: Shape, updates: Value, reduction: str
) -> Value:
    """Scatter with a reduction. onnxruntime's ScatterND races on repeated indices, and ScatterElements does not."""
    shape, count = g.shape(x), len(coordinates)
    row = coordinates[0]
    for size, coordinate in zip(shape[1:count], coordinates[1:], strict=True):
        row = g.op("Add", g.op("Mul", row, g.scalar(size)), coordinate)
    table, flat = (
        (math.prod(shape[:count]), math.prod(shape[count:])),
        (math.prod(grid), math.prod(shape[count:])),
    )
    index = g.expand(g.reshape(g.expand(row, grid), (flat[0], 1)), flat)

    def scatter(x: Value, updates: Value, reduction: str) -> Value:
        wide = (
            np.int32 if dtype_of(x) == np.bool_ else np.float32 if dtype_of(x) == np.float16 else dtype_of(x)
        )
        inputs = g.reshape(g.cast(x, wide), table), index, g.reshape(g.cast(updates, wide), flat)
        return g.cast(
            g.reshape(g.op("ScatterElements", *inputs, shape=table, reduction=reduction), shape), dtype_of(x)
        )

    y = scatter(x, updates, reduction)
    if reduction in ("min", "max") and dtype_of(x).kind == "f":
        y = g.op("Where", scatter(g.op("IsNaN", x), g.op("IsNaN", updates), "max"), np.nan, y)
    return y


@register(*_SCATTERS)
def _scatter(g: Lowering, eqn: Eqn, x: Value, indices: Value, updates: Value) -> Value:
    p, numbers = eqn.params, eqn.params["dimension_numbers"]
    if eqn.name == "scatter" and p["update_jaxpr"] is not None and p["update_jaxpr"].eqns:
        raise ExportError("with .at[...].apply")
    lanes = dict(zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True))
    window = iter(g.shape(updates)[axis] for axis in numbers.update_window_dims)
    dropped = (*numbers.inserted_window_dims, *lanes)
    sizes = tuple(1 if axis in dropped else next(window) for axis in range(len(g.shape(x))))
    windows = _windows(g, x, indices, sizes, numbers.scatter_dims_to_operand_dims, lanes)
    if p["mode"] == lax.GatherScatterMode.CLIP:
        windows = windows._replace(inside=None)
    batch_axes = [a for a in range(len(g.shape(updates))) if a not in numbers.update_window_dims]
    updates = g.transpose(updates, [*batch_axes, *numbers.update_window_dims])
    if not sizes:
        raise ExportError("into a scalar")
    return _write(
        g, x, windows, g.op("Neg", updates) if eqn.name == "scatter-sub" else updates, _SCATTERS[eqn.name]
    )


def _clamped_starts(g: Lowering, x: Value, starts: Sequence[Value], sizes: Shape) -> dict[int, Value]:
    slack = [own - size for own, size in zip(g.shape(x), sizes, strict=True)]
    return {
        axis: _clamp(g, _signed(g, start), slack[axis])
        for axis, start in enumerate(starts)
        if slack[axis] != 0
    }


@register("dynamic_slice")
def _dynamic_slice(g: Lowering, eqn: Eqn, x: Value, *starts: Value) -> Value:
    sizes = eqn.outputs[0].shape
    return _slice_at(g, x, _clamped_starts(g, x, starts, sizes), sizes)


@register("dynamic_update_slice")
def _dynamic_update(g: Lowering, eqn: Eqn, x: Value, update: Value, *starts: Value) -> Value:
    sizes = g.shape(update)
    if sizes == g.shape(x):
        return update
    return _write(g, x, _Windows((), sizes, _clamped_starts(g, x, starts, sizes), None), update, "none")
