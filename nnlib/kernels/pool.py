"""Pooling over windows of a fixed size, and over windows that adapt to the input."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnlib.kernels.arrays import compute_type, widened
from nnlib.kernels.dispatch import tuned_for
from nnlib.kernels.sharding import over_spatial_axes
from nnlib.kernels.window import Window


@partial(jax.jit, static_argnums=1)
def max_pool(x: jax.Array, window: Window) -> jax.Array:
    """The largest value in each window. Of equal values, the first gets the gradient; NaN wins."""

    def pool(x: jax.Array) -> jax.Array:
        x, resolved = window.resolve(x)
        # XLA's own operation has no gradient for a dilated window.
        if tuned_for("cpu") or max(window.dilation) > 1:
            return _fold_taps(x, resolved, _larger, _lowest(x.dtype))
        return _reduce_window(x, resolved, lax.max, _lowest(x.dtype))

    return over_spatial_axes(pool, x, window.rank)


@partial(jax.jit, static_argnums=(1, 2))
def avg_pool(x: jax.Array, window: Window, count_include_pad: bool = True) -> jax.Array:
    """The mean of each window, summed in at least float32."""

    def pool(x: jax.Array) -> jax.Array:
        wide, resolved = window.resolve(widened(x))
        total = partial(
            _fold_taps if tuned_for("cpu") else _reduce_window, window=resolved, op=lax.add, pad=0.0
        )
        count: Any = math.prod(window.size)
        if not count_include_pad:
            one_image = (1,) * (x.ndim - window.rank - 1) + (*window.spatial(wide), 1)
            count = total(jnp.ones(one_image, wide.dtype))
        return (total(wide) / count).astype(compute_type(None, x))

    return over_spatial_axes(pool, x, window.rank)


@partial(jax.jit, static_argnums=1)
def adaptive_avg_pool(x: jax.Array, sizes: tuple[int, ...]) -> jax.Array:
    """The means of `sizes` windows per spatial axis, which cover it evenly."""

    def pool(x: jax.Array) -> jax.Array:
        y = widened(x)
        if all(size == 1 for size in sizes):
            return y.mean(range(-len(sizes) - 1, -1), keepdims=True).astype(compute_type(None, x))
        for axis, size in enumerate(sizes, x.ndim - len(sizes) - 1):
            windows, inside = _adaptive_windows(y, axis, size)
            y = windows.mean(axis + 1, where=inside)
        return y.astype(compute_type(None, x))

    return over_spatial_axes(pool, x, len(sizes))


@partial(jax.jit, static_argnums=1)
def adaptive_max_pool(x: jax.Array, sizes: tuple[int, ...]) -> jax.Array:
    """The maxima of `sizes` windows per spatial axis. Of equal values, the first gets the gradient."""

    def pool(x: jax.Array) -> jax.Array:
        for axis, size in reversed(list(enumerate(sizes, x.ndim - len(sizes) - 1))):
            x = _first_max(_adaptive_windows(x, axis, size)[0], axis + 1)
        return x

    return over_spatial_axes(pool, x, len(sizes))


def _adaptive_windows(x: jax.Array, axis: int, count: int) -> tuple[jax.Array, np.ndarray | None]:
    """`axis` as two, (window, place in it), and where the places are real: a short window repeats its end."""
    length = x.shape[axis]
    if length % count == 0:
        return x.reshape(*x.shape[:axis], count, length // count, *x.shape[axis + 1 :]), None
    index = np.arange(count)[:, None]
    starts, stops = index * length // count, -(-(index + 1) * length // count)
    places = starts + np.arange((stops - starts).max())
    inside = (places < stops).reshape((1,) * axis + places.shape + (1,) * (x.ndim - axis - 1))
    return jnp.take(x, np.minimum(places, stops - 1), axis, mode="clip"), inside


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _first_max(x: jax.Array, axis: int) -> jax.Array:
    return x.max(axis)


@_first_max.defjvp
def _first_max_jvp(axis: int, primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> Any:
    (x,), (dx,) = primals, tangents
    first = lax.broadcasted_iota(np.int32, x.shape, axis) == jnp.argmax(x, axis, keepdims=True)
    return _first_max(x, axis), jnp.where(first, dx, 0).sum(axis)


def _lowest(dtype: np.dtype) -> Any:
    return jnp.iinfo(dtype).min if jnp.issubdtype(dtype, jnp.integer) else -np.inf


def _larger(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.where((b > a) | (b != b), b, a)


def _reduce_window(x: jax.Array, window: Window, op: Callable[..., jax.Array], pad: Any) -> jax.Array:
    def whole(spatial: tuple[Any, ...], other: Any) -> tuple[Any, ...]:
        return (other,) * (x.ndim - window.rank - 1) + (*spatial, other)

    size, stride, pads = (
        whole(window.size, 1),
        whole(window.stride, 1),
        whole(window.pads(window.spatial(x)), (0, 0)),
    )
    return lax.reduce_window(
        x, np.array(pad, x.dtype), op, size, stride, pads, None, whole(window.dilation, 1)
    )


def _fold_taps(x: jax.Array, window: Window, op: Callable[..., jax.Array], pad: Any) -> jax.Array:
    """`op` over strided slices, an axis at a time. The last goes first, so ties break in row-major order."""
    lengths = window.spatial(x)
    first = x.ndim - window.rank - 1
    pads = [(0, 0, 0)] * first + [(*pair, 0) for pair in window.pads(lengths)] + [(0, 0, 0)]
    x = lax.pad(x, np.array(pad, x.dtype), pads)
    for axis in reversed(range(window.rank)):
        stride, span = window.stride[axis], (window.outputs(lengths)[axis] - 1) * window.stride[axis] + 1
        starts = range(0, window.extent[axis], window.dilation[axis])
        taps = [lax.slice_in_dim(x, start, start + span, stride, first + axis) for start in starts]
        x = taps[0]
        for tap in taps[1:]:
            x = op(x, tap)
    return x
