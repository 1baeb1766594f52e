"""Resampling of spatial axes, with PyTorch's coordinates."""

from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnlib.kernels.arrays import compute_type, suits_cpu_forms, widened
from nnlib.kernels.sharding import over_spatial_axes


@partial(jax.jit, static_argnums=(1, 2, 3))
def resize(x: jax.Array, sizes: tuple[int, ...], mode: str, align_corners: bool = False) -> jax.Array:
    """`x` with the axes before its last resampled to `sizes`, one after the other."""

    def resample(x: jax.Array) -> jax.Array:
        y = x if mode == "nearest" else widened(x)
        for axis, size in enumerate(sizes, x.ndim - len(sizes) - 1):
            factor, rest = divmod(size, x.shape[axis])
            if mode == "nearest":
                y = _nearest(y, axis, size)
            elif suits_cpu_forms(x) and not align_corners and rest == 0 and factor <= 8:
                y = _blend_by_factor(y, axis, factor, mode)
            else:
                y = _blend(y, axis, size, mode, align_corners)
        return y if mode == "nearest" else y.astype(compute_type(None, x))

    return over_spatial_axes(resample, x, len(sizes))


def _nearest(x: jax.Array, axis: int, size: int) -> jax.Array:
    length = x.shape[axis]
    if size % length == 0:
        return jnp.repeat(x, size // length, axis)
    return jnp.take(x, np.arange(size) * length // size, axis, mode="clip")


def _blend(x: jax.Array, axis: int, size: int, mode: str, align_corners: bool) -> jax.Array:
    sources, weights = _taps(x.shape[axis], size, mode, align_corners)
    sources = sources.clip(0, x.shape[axis] - 1)
    weights = weights.astype(x.dtype).reshape(-1, *[1] * axis, size, *[1] * (x.ndim - axis - 1))
    terms = [jnp.take(x, source, axis, mode="clip") * w for source, w in zip(sources, weights, strict=True)]
    return reduce(lax.add, terms)


@partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def _blend_by_factor(x: jax.Array, axis: int, factor: int, mode: str) -> jax.Array:
    return _blend(x, axis, x.shape[axis] * factor, mode, False)


@_blend_by_factor.defjvp
def _blend_by_factor_jvp(axis: int, factor: int, mode: str, primals: Any, tangents: Any) -> Any:
    """The same map as a sum of strided pads, whose transposes are slices. A gather's is a slow scatter."""
    (x,), (dx,) = primals, tangents
    sources, weights = _taps(1, factor, mode, False)  # At a whole factor, every input has the same weights.
    length, reach = x.shape[axis], len(sources) // 2
    first, last = (lax.slice_in_dim(dx, end, end + 1, 1, axis) for end in (0, length - 1))
    extended = jnp.concatenate([first] * reach + [dx] + [last] * reach, axis)
    terms = []
    for (tap, phase), weight in np.ndenumerate(weights):
        start = phase + (reach - int(sources[tap, phase])) * factor
        spread = [(0, 0, 0)] * x.ndim
        spread[axis] = (start, (2 * reach + 1) * factor - 1 - start, factor - 1)
        terms.append(lax.pad(extended * float(weight), np.zeros((), dx.dtype), spread))
    margin = 2 * reach * factor
    dy = lax.slice_in_dim(reduce(lax.add, terms), margin, margin + length * factor, 1, axis)
    return _blend_by_factor(x, axis, factor, mode), dy


def _taps(length: int, size: int, mode: str, align_corners: bool) -> tuple[np.ndarray, np.ndarray]:
    """The inputs that each output blends and their weights, both of shape (taps, size)."""
    index = np.arange(size)
    centre = index * (length - 1) / max(size - 1, 1) if align_corners else (index + 0.5) * length / size - 0.5
    reach = 1 if mode == "linear" else 2
    sources = np.floor(centre).astype(np.int32) + np.arange(1 - reach, 1 + reach, dtype=np.int32)[:, None]
    d = abs(centre - sources)
    if mode == "linear":
        weights = 1 - d
    else:
        a = -0.75  # Keys's cubic, with PyTorch's and OpenCV's coefficient.
        weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
    return sources, weights
