"""Resampling of spatial axes, with PyTorch's coordinates."""

from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from nnlib.kernels.arrays import compute_type, suits_cpu_forms, widened
from nnlib.kernels.sharding import over_spatial_axes

_MAX_FACTOR = 8  # The tuned gradient has a term for each output that an input reaches.


class _Blend(NamedTuple):
    """The linear map that resamples one axis from `length` to `size`, or its transpose."""

    length: int
    size: int
    mode: str
    align_corners: bool
    transposed: bool = False


@partial(jax.jit, static_argnums=(1, 2, 3))
def resize(x: jax.Array, sizes: tuple[int, ...], mode: str, align_corners: bool = False) -> jax.Array:
    """`x` with the axes before its last resampled to `sizes`, one after the other."""

    def resample(x: jax.Array) -> jax.Array:
        y = x if mode == "nearest" else widened(x)
        for axis, size in enumerate(sizes, x.ndim - len(sizes) - 1):
            blend = _Blend(x.shape[axis], size, mode, align_corners)
            if mode == "nearest":
                y = _nearest(y, axis, size)
            elif suits_cpu_forms(x) and size <= _MAX_FACTOR * blend.length:
                y = _blend_primitive.bind(y, axis=axis, blend=blend)
            else:
                y = _blend(y, axis=axis, blend=blend)
        return y if mode == "nearest" else y.astype(compute_type(None, x))

    return over_spatial_axes(resample, x, len(sizes))


def _nearest(x: jax.Array, axis: int, size: int) -> jax.Array:
    length = x.shape[axis]
    if size % length == 0:
        return jnp.repeat(x, size // length, axis)
    return jnp.take(x, np.arange(size) * length // size, axis, mode="clip")


def _blend(x: jax.Array, *, axis: int, blend: _Blend) -> jax.Array:
    terms = []
    for sources, weights in zip(*(_transposed_taps if blend.transposed else _taps)(blend), strict=True):
        weights = weights.astype(x.dtype).reshape(*[1] * axis, -1, *[1] * (x.ndim - axis - 1))
        term = jnp.take(x, sources, axis, mode="clip") * weights
        terms.append(jnp.where(weights != 0, term, 0) if blend.transposed else term)
    return reduce(lax.add, terms)


def _taps(blend: _Blend) -> tuple[np.ndarray, np.ndarray]:
    """The inputs that each output blends and their weights, both of shape (taps, size)."""
    length, size, index = blend.length, blend.size, np.arange(blend.size)
    corners = index * (length - 1) / max(size - 1, 1)
    centre = corners if blend.align_corners else (index + 0.5) * length / size - 0.5
    reach = 1 if blend.mode == "linear" else 2
    sources = np.floor(centre).astype(np.int32) + np.arange(1 - reach, 1 + reach, dtype=np.int32)[:, None]
    d = abs(centre - sources)
    if blend.mode == "linear":
        weights = 1 - d
    else:
        a = -0.75  # Keys's cubic, with PyTorch's and OpenCV's coefficient.
        weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
    return sources.clip(0, length - 1), weights


def _transposed_taps(blend: _Blend) -> tuple[np.ndarray, np.ndarray]:
    """The run of outputs that each input reaches and its weights there, which are zero past the run's end."""
    sources, weights = _taps(blend)
    outputs = np.broadcast_to(np.arange(blend.size), sources.shape)
    first = np.full(blend.length, blend.size - 1)
    np.minimum.at(first, sources, outputs)
    places = outputs - first[sources]
    table = np.zeros((places.max() + 1, blend.length))
    np.add.at(table, (places, sources), weights)
    return np.minimum(first + np.arange(len(table))[:, None], blend.size - 1).astype(np.int32), table


def _result_type(x: Any, *, axis: int, blend: _Blend) -> Any:
    size = blend.length if blend.transposed else blend.size
    return x.update(shape=(*x.shape[:axis], size, *x.shape[axis + 1 :]))


def _transpose(cotangent: jax.Array, x: Any, *, axis: int, blend: _Blend) -> list[jax.Array]:
    return [
        _blend_primitive.bind(cotangent, axis=axis, blend=blend._replace(transposed=not blend.transposed))
    ]


def _batch(arrays: Any, axes: Any, *, axis: int, blend: _Blend) -> tuple[jax.Array, int]:
    return _blend_primitive.bind(jnp.moveaxis(arrays[0], axes[0], 0), axis=axis + 1, blend=blend), 0


# JAX would transpose `_blend`'s gathers into scatters, which are twenty times slower on a CPU than more gathers.
_blend_primitive = Primitive("nnlib_blend")
_blend_primitive.def_impl(_blend)
_blend_primitive.def_abstract_eval(_result_type)
ad.deflinear2(_blend_primitive, _transpose)
batching.primitive_batchers[_blend_primitive] = _batch
mlir.register_lowering(_blend_primitive, mlir.lower_fun(_blend, multiple_results=False))
