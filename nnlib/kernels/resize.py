"""Resampling of spatial axes, with PyTorch's coordinates."""

from functools import partial, reduce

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
            y = _nearest(y, axis, size) if mode == "nearest" else _blend(y, axis, size, mode, align_corners)
        return y if mode == "nearest" else y.astype(compute_type(None, x))

    return over_spatial_axes(resample, x, len(sizes))


def _nearest(x: jax.Array, axis: int, size: int) -> jax.Array:
    length = x.shape[axis]
    if size % length == 0:
        return jnp.repeat(x, size // length, axis)
    return jnp.take(x, np.arange(size) * length // size, axis, mode="clip")


def _blend(x: jax.Array, axis: int, size: int, mode: str, align_corners: bool) -> jax.Array:
    if suits_cpu_forms(x) and not align_corners and size % x.shape[axis] == 0 and size <= 8 * x.shape[axis]:
        return _blend_phases(x, axis, size // x.shape[axis], mode)
    sources, weights = _taps(x.shape[axis], size, mode, align_corners)
    sources = sources.clip(0, x.shape[axis] - 1)
    weights = weights.astype(x.dtype).reshape(-1, *[1] * axis, size, *[1] * (x.ndim - axis - 1))
    terms = [jnp.take(x, source, axis, mode="clip") * w for source, w in zip(sources, weights, strict=True)]
    return reduce(lax.add, terms)


def _blend_phases(x: jax.Array, axis: int, factor: int, mode: str) -> jax.Array:
    """At a whole factor every input has the same weights, so strided pads replace gathers, whose transpose is slow."""
    length = x.shape[axis]
    sources, weights = _taps(1, factor, mode, False)
    reach = len(sources) // 2
    first, last = lax.slice_in_dim(x, 0, 1, 1, axis), lax.slice_in_dim(x, length - 1, length, 1, axis)
    extended = jnp.concatenate([first] * reach + [x] + [last] * reach, axis)
    terms = []
    for (tap, phase), weight in np.ndenumerate(weights):
        start = phase - (reach + int(sources[tap, phase])) * factor
        spread = [(0, 0, 0)] * x.ndim
        spread[axis] = (start, factor - 1 - 2 * reach * factor - start, factor - 1)
        terms.append(lax.pad(extended * float(weight), np.zeros((), x.dtype), spread))
    return reduce(lax.add, terms)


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
