"""Pooling over windows of a fixed size, and over windows that adapt to the input."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnlib.kernels.arrays import compute_type, suits_cpu_forms, widened
from nnlib.kernels.fusion import stored
from nnlib.kernels.sharding import over_spatial_axes
from nnlib.kernels.taps import MAX_TAPS, gather_taps, padded, taps
from nnlib.kernels.window import Window

_FEW_TAPS = 9  # A larger window is quicker one axis at a time.


@partial(jax.jit, static_argnums=1)
def max_pool(x: jax.Array, window: Window) -> jax.Array:
    """The largest value in each window. Of equal values, the first gets the gradient; NaN wins."""
    return over_spatial_axes(lambda x: _max_pool(*window.repeat_edges(x)), x, window.rank)


@partial(jax.jit, static_argnums=(1, 2))
def avg_pool(x: jax.Array, window: Window, count_include_pad: bool = True) -> jax.Array:
    """The mean of each window, summed in at least float32."""

    def pool(x: jax.Array) -> jax.Array:
        wide, rest = window.repeat_edges(widened(x))
        count: Any = math.prod(window.size)
        if not count_include_pad:
            one_image = (1,) * (x.ndim - window.rank - 1) + (*window.spatial(wide), 1)
            count = _sum_pool(jnp.ones(one_image, wide.dtype), rest)
        return (_sum_pool(wide, rest) / count).astype(compute_type(None, x))

    return over_spatial_axes(pool, x, window.rank)


@partial(jax.jit, static_argnums=1)
def adaptive_avg_pool(x: jax.Array, sizes: tuple[int, ...]) -> jax.Array:
    """The means of `sizes` windows per spatial axis, which cover it evenly."""

    def pool(x: jax.Array) -> jax.Array:
        if all(size == 1 for size in sizes):
            return x.mean(range(-len(sizes) - 1, -1), keepdims=True)
        if window := _even_window(x, sizes):
            return avg_pool(x, window)
        for axis, size in enumerate(sizes, x.ndim - len(sizes) - 1):
            windows, inside = _uneven_windows(x, axis, size)
            x = windows.mean(axis + 1, where=inside)
        return x

    return over_spatial_axes(pool, widened(x), len(sizes)).astype(compute_type(None, x))


@partial(jax.jit, static_argnums=1)
def adaptive_max_pool(x: jax.Array, sizes: tuple[int, ...]) -> jax.Array:
    """The maxima of `sizes` windows per spatial axis. Of equal values, the first gets the gradient."""

    def pool(x: jax.Array) -> jax.Array:
        if all(size == 1 for size in sizes):
            spatial = tuple(range(-len(sizes) - 1, -1))
            return jnp.expand_dims(_first_max(x, spatial), spatial)
        if window := _even_window(x, sizes):
            return _max_pool(x, window)
        for axis, size in reversed(list(enumerate(sizes, x.ndim - len(sizes) - 1))):
            x = _first_max(_uneven_windows(x, axis, size)[0], (axis + 1,))
        return x

    return over_spatial_axes(pool, x, len(sizes))


def _even_window(x: jax.Array, sizes: tuple[int, ...]) -> Window | None:
    """The window that fits exactly `sizes` times, if there is one."""
    lengths = x.shape[-len(sizes) - 1 : -1]
    size = tuple(length // count for length, count in zip(lengths, sizes, strict=True))
    fits = all(length % count == 0 for length, count in zip(lengths, sizes, strict=True))
    return Window(size, size, "valid", (1,) * len(size)) if fits else None


def _uneven_windows(x: jax.Array, axis: int, count: int) -> tuple[jax.Array, np.ndarray]:
    """`axis` as two, (window, place in it), and where the places are real: a short window repeats its end."""
    length, index = x.shape[axis], np.arange(count)[:, None]
    starts, stops = index * length // count, -(-(index + 1) * length // count)
    places = starts + np.arange((stops - starts).max())
    inside = (places < stops).reshape((1,) * axis + places.shape + (1,) * (x.ndim - axis - 1))
    return jnp.take(x, np.minimum(places, stops - 1), axis, mode="clip"), inside


def _sum_pool(x: jax.Array, window: Window) -> jax.Array:
    if _has_large_tiles(x, window):
        return _tiles(x, window).sum(_tile_axes(window))
    if suits_cpu_forms(x) and max(window.size) <= _FEW_TAPS:
        return reduce(lambda x, part: reduce(lax.add, taps(x, part)), _parts(x, window), x)
    return _reduce_window(x, window, lax.add, 0)


def _max_pool(x: jax.Array, window: Window) -> jax.Array:
    if _has_large_tiles(x, window):
        return _first_max(_tiles(x, window, _lowest(x)), _tile_axes(window))
    # XLA's own operation has no gradient for a dilated window.
    if (suits_cpu_forms(x) and max(window.size) <= MAX_TAPS) or max(window.dilation) > 1:
        return reduce(_max_of_taps, _parts(x, window), x)
    return _reduce_window(x, window, lax.max, _lowest(x))


def _parts(x: jax.Array, window: Window) -> list[Window]:
    """Windows that pool as `window` does. The last axis goes first, so that ties break in row-major order."""
    if math.prod(window.size) <= _FEW_TAPS:
        return [window]
    return [window.with_pairs(window.spatial(x)).along(axis) for axis in reversed(range(window.rank))]


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _max_of_taps(x: jax.Array, window: Window) -> jax.Array:
    return reduce(lax.max, taps(x, window, _lowest(x)))


@_max_of_taps.defjvp
def _max_of_taps_jvp(window: Window, primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> Any:
    """The backward pass keeps only which tap won each window."""
    (x,), (dx,) = primals, tangents
    y = stored(_max_of_taps(x, window))
    best, *others = taps(x, window, _lowest(x))
    index_type = np.int8 if len(others) < 128 else np.int32
    winner = jnp.zeros_like(best, index_type)
    for index, tap in enumerate(others, 1):
        winner = jnp.where((tap > best) | (tap != tap), index, winner)
        best = lax.max(best, tap)
    winner = stored(winner)

    def backward(dy: jax.Array) -> jax.Array:
        def term(tap: np.ndarray, dy: jax.Array, winner: jax.Array) -> jax.Array:
            return jnp.where(winner == tap.astype(index_type), dy, 0)

        return gather_taps(term, [dy, winner], window, window.spatial(x))

    if not window.size == window.stride == window.extent:
        # Reverse mode transposes this again, which gives `backward` as it is written.
        return y, jax.linear_transpose(backward, y)(dx)[0]
    # Where the windows are tiles, the transpose of this is a broadcast and not a sum of padded copies.
    tiles, axes = _tiles(dx, window), _tile_axes(window)
    return y, jnp.where(jnp.expand_dims(winner, axes) == _places(tiles, axes, index_type), tiles, 0).sum(axes)


def _has_large_tiles(x: jax.Array, window: Window) -> bool:
    return (
        suits_cpu_forms(x)
        and window.size == window.stride == window.extent
        and math.prod(window.size) > _FEW_TAPS
    )


def _tiles(x: jax.Array, window: Window, fill: Any = 0) -> jax.Array:
    """Each spatial axis as two, (window, place in it), for windows that neither overlap nor leave gaps."""
    shape = list(zip(window.outputs(window.spatial(x)), window.size, strict=True))
    covered = padded(x, window, fill)[(..., *(slice(count * size) for count, size in shape), slice(None))]
    return covered.reshape(*x.shape[: -window.rank - 1], *(n for pair in shape for n in pair), x.shape[-1])


def _tile_axes(window: Window) -> tuple[int, ...]:
    return tuple(range(-2 * window.rank, 0, 2))


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _first_max(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    return x.max(axes)


@_first_max.defjvp
def _first_max_jvp(axes: tuple[int, ...], primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> Any:
    (x,), (dx,) = primals, tangents
    y, count = _first_max(x, axes), math.prod(x.shape[axis] for axis in axes)
    # XLA's fast reductions take only floats, and `argmax` is not among them.
    place = _places(x, axes, np.float32 if isinstance(count, int) and count <= 2**24 else np.int32)
    winner = jnp.where((x == jnp.expand_dims(y, axes)) | (x != x), place, count).min(axes, keepdims=True)
    return y, jnp.where(place == winner, dx, 0).sum(axes)


def _places(x: jax.Array, axes: tuple[int, ...], dtype: Any) -> jax.Array:
    """Each element's row-major index among `axes`."""
    iotas = [(x.shape[axis], lax.broadcasted_iota(dtype, x.shape, axis % x.ndim)) for axis in axes]
    return reduce(lambda place, pair: place * pair[0] + pair[1], iotas[1:], iotas[0][1])


def _lowest(x: jax.Array) -> Any:
    if x.dtype == bool:
        return False
    return jnp.iinfo(x.dtype).min if jnp.issubdtype(x.dtype, jnp.integer) else -np.inf


def _reduce_window(x: jax.Array, window: Window, op: Callable[..., jax.Array], fill: Any) -> jax.Array:
    def whole(spatial: tuple[Any, ...], other: Any = 1) -> tuple[Any, ...]:
        return (other,) * (x.ndim - window.rank - 1) + (*spatial, other)

    # By name, "same" also serves lengths that are symbolic.
    pads = "SAME" if window.padding == "same" else whole(window.pads(window.spatial(x)), (0, 0))
    return lax.reduce_window(x, np.array(fill, x.dtype), op, whole(window.size), whole(window.stride), pads)
