"""Writing to a cache of keys and values."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from nnlib.kernels.sharding import joined, partitioned, spec_of


@jax.jit
def append(cache: tuple[jax.Array, ...], new: tuple[jax.Array, ...], length: jax.Array) -> Any:
    """The cache's (keys, values, mask) with `new` written from `length` on. If that does not fit, as they were."""

    def write(old: jax.Array, part: jax.Array, length: jax.Array, axis: int) -> jax.Array:
        fits = length + part.shape[axis] <= old.shape[axis]
        there = lax.dynamic_slice_in_dim(old, length, part.shape[axis], axis)
        return lax.dynamic_update_slice_in_dim(
            old, jnp.where(fits, part.astype(old.dtype), there), length, axis
        )

    return tuple(
        partitioned(partial(write, axis=old.ndim - back), joined(*spec_of(old)), old, part, length)
        for old, part, back in zip(cache, new, (2, 2, 1), strict=True)
    )
