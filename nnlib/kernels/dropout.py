"""Dropout and its masks."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from nnlib.kernels.arrays import compute_type, suits_cpu_forms, widened
from nnlib.kernels.fusion import stored
from nnlib.kernels.random import random_bits
from nnlib.kernels.recompute import costly
from nnlib.kernels.sharding import joined, partitioned, spec_of, varying_axes

# Elements. Fused with its hash, even so small a dropout looks costly enough to XLA to wake a second thread.
_SMALL_MASK = 2**13


def keep_mask(key: jax.Array, rate: float, shape: tuple[int, ...]) -> jax.Array:
    """Independent booleans, each False with probability `rate`."""
    return random_bits(key, shape) >= np.uint32(rate * 2**32) if rate < 1 else jnp.zeros(shape, bool)


def key_per_shard(key: jax.Array, x: jax.Array) -> jax.Array:
    """Inside `jax.shard_map`, a key of its own for each device that holds another part of `x`."""
    for axis in sorted(varying_axes(x)):
        key = jax.random.fold_in(key, jax.lax.axis_index(axis))
    return costly(key)  # to derive it again in the backward pass would be one more loop to compile


@partial(jax.jit, static_argnums=(2, 3))
def dropout(x: jax.Array, key: jax.Array, rate: float, shared_axes: tuple[int, ...] = ()) -> jax.Array:
    """Zero each element with probability `rate` and scale the rest. One draw spans the `shared_axes`."""
    shared = {axis % x.ndim for axis in shared_axes}
    shape = tuple(1 if axis in shared else size for axis, size in enumerate(x.shape))
    scale = 1 / (1 - rate) if rate < 1 else 0.0
    is_small = suits_cpu_forms(x) and math.prod(shape) <= _SMALL_MASK

    def drop(x: jax.Array, key: jax.Array) -> jax.Array:
        # Rounded to bfloat16, the scale would bias every activation.
        scaled = (widened(x) * scale).astype(compute_type(None, x))
        keep = keep_mask(key, rate, shape)
        return jnp.where(stored(keep) if is_small else keep, scaled, 0)

    return partitioned(drop, joined(*spec_of(x)), x, key_per_shard(key, x))
