"""Operations that create, move or drop elements without looking at them."""

import itertools
from collections.abc import Sequence

from nnlib.onnx.builder import Value, dtype_of
from nnlib.onnx.lowering import Lowering
from nnlib.onnx.program import Eqn
from nnlib.onnx.registry import register
from nnlib.onnx.sizes import Size, is_static, kept_shape


@register("reshape", "squeeze")
def _reshape(g: Lowering, eqn: Eqn, x: Value) -> Value:
    if eqn.name == "reshape" and eqn.params["dimensions"] is not None:
        x = g.transpose(x, eqn.params["dimensions"])
    return g.reshape(x, eqn.outputs[0].shape)


@register("transpose")
def _transpose(g: Lowering, eqn: Eqn, x: Value) -> Value:
    return g.transpose(x, eqn.params["permutation"])


@register("broadcast_in_dim")
def _broadcast(g: Lowering, eqn: Eqn, x: Value) -> Value:
    shape = eqn.outputs[0].shape
    sizes = dict(zip(eqn.params["broadcast_dimensions"], g.shape(x), strict=True))
    x = g.transpose(x, sorted(range(len(sizes)), key=list(sizes).__getitem__))
    return g.expand(
        g.reshape(x, [sizes.get(i, 1) for i in range(min(sizes, default=len(shape)), len(shape))]), shape
    )


@register("iota")
def _iota(g: Lowering, eqn: Eqn) -> Value:
    (out,) = eqn.outputs
    return g.expand(g.iota(out.shape, eqn.params["dimension"], out.dtype), out.shape)


@register("empty", "empty2")
def _empty(g: Lowering, eqn: Eqn) -> Value:
    return g.expand(g.constant(0, eqn.outputs[0].dtype), eqn.outputs[0].shape)


@register("dim_as_value")
def _size(g: Lowering, eqn: Eqn) -> Value:
    return g.scalar(eqn.params["dim"], eqn.outputs[0].dtype)


@register("concatenate")
def _concatenate(g: Lowering, eqn: Eqn, *parts: Value) -> Value:
    return g.concat(parts, eqn.params["dimension"])


@register("stack")
def _stack(g: Lowering, eqn: Eqn, *parts: Value) -> Value:
    axis = eqn.params["axis"]
    return g.concat([g.reshape(x, kept_shape(eqn.outputs[0].shape, [axis])) for x in parts], axis)


@register("split", "unstack")
def _split(g: Lowering, eqn: Eqn, x: Value) -> list[Value]:
    axis, shape = int(eqn.params["axis"]), g.shape(x)
    sizes = list(eqn.params.get("sizes", [1] * len(eqn.outputs)))
    if x.const_value is not None or len(sizes) == 1:  # slices of a weight can be folded, and a Split cannot
        starts = itertools.accumulate(sizes, initial=0)
        parts = [g.slice(x, axis, start, size) for start, size in zip(starts, sizes, strict=False)]
    else:
        outputs = [((*shape[:axis], size, *shape[axis + 1 :]), dtype_of(x)) for size in sizes]
        parts = g.node("Split", [x, sizes], outputs, axis=axis)
    return [g.reshape(part, out.shape) for part, out in zip(parts, eqn.outputs, strict=True)]


@register("tile")
def _tile(g: Lowering, eqn: Eqn, x: Value) -> Value:
    return g.op("Tile", x, eqn.params["reps"])


@register("rev")
def _reverse(g: Lowering, eqn: Eqn, x: Value) -> Value:
    return g.flip(x, eqn.params["dimensions"])


@register("slice")
def _slice(g: Lowering, eqn: Eqn, x: Value) -> Value:
    shape = eqn.outputs[0].shape
    axes = [axis for axis, size in enumerate(g.shape(x)) if size != shape[axis]]
    bounds = (
        eqn.params["start_indices"],
        eqn.params["limit_indices"],
        eqn.params["strides"] or [1] * len(shape),
    )
    starts, stops, steps = ([row[axis] for axis in axes] for row in bounds)
    return g.op("Slice", x, starts, stops, axes, steps, shape=shape) if axes else x


@register("pad")
def _pad(g: Lowering, eqn: Eqn, x: Value, fill: Value) -> Value:
    return pad(g, x, fill, eqn.params["padding_config"])


def pad(g: Lowering, x: Value, fill: Value, config: Sequence[tuple[Size, Size, int]]) -> Value:
    """`lax.pad`: for each axis, how much to add before, after and between. Negative amounts crop."""
    for axis, (_, _, between) in enumerate(config):
        shape = g.shape(x)
        before, size, after = shape[:axis], shape[axis], shape[axis + 1 :]
        if between and size not in (0, 1):
            x = g.reshape(x, (*before, size, 1, *after))
            x = pad(g, x, fill, [(0, between if i == axis + 1 else 0, 0) for i in range(len(shape) + 1)])
            x = g.reshape(x, (*before, size * (between + 1), *after))
            x = g.slice(x, axis, 0, size * (between + 1) - between)
    # Padding comes first, because a crop may reach into what the other side added.
    lows, highs = ([max(row[i], 0) if is_static(row[i]) else row[i] for row in config] for i in (0, 1))
    if any(amount != 0 for amount in lows + highs):
        shape = tuple(low + size + high for low, size, high in zip(lows, g.shape(x), highs, strict=True))
        x = g.op("Pad", x, lows + highs, fill, shape=shape)
    for axis, (low, high, _) in enumerate(config):
        start = lows[axis] - low
        x = g.slice(x, axis, start, g.shape(x)[axis] - start - (highs[axis] - high))
    return x
