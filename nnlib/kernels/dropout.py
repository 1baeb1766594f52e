"""Dropout and its masks."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from nnlib.kernels.arrays import compute_type, widened
from nnlib.kernels.sharding import joined, partitioned, spec_of, varying_axes


def hashed_bits(key: jax.Array, counter: jax.Array) -> jax.Array:
    """32 random bits for each uint32 of `counter`, at a tenth of the cost of Threefry.

    Three multiply-xorshift rounds, with the constants of Chris Wellons's public-domain `triple32`. Half of the
    key enters before the first round and half after it, so two keys' streams are not shifts of one sequence.
    """
    first, second = jax.random.key_data(key)
    bits = counter ^ first
    bits = (bits ^ (bits >> 17)) * np.uint32(0xED5AD4BB)
    bits = ((bits ^ (bits >> 11)) + second) * np.uint32(0xAC4C1B51)
    bits = (bits ^ (bits >> 15)) * np.uint32(0x31848BAB)
    return bits ^ (bits >> 14)


def keep_mask(key: jax.Array, rate: float, shape: tuple[int, ...]) -> jax.Array:
    """Independent booleans, each False with probability `rate`. They depend on no device or sharding."""
    size = math.prod(shape)
    if rate == 1:
        return jnp.zeros(shape, bool)
    if size >= 2**32 or jax.random.key_data(key).shape != (2,):
        # The counter would wrap around, or the user has chosen a generator with wider keys.
        return jax.random.bernoulli(key, 1 - rate, shape)
    counter = jax.lax.iota(np.uint32, size).reshape(shape)
    return hashed_bits(key, counter) >= np.uint32(rate * 2**32)


def key_per_shard(key: jax.Array, x: jax.Array) -> jax.Array:
    """Inside `jax.shard_map`, a key of its own for each device that holds another part of `x`."""
    for axis in sorted(varying_axes(x)):
        key = jax.random.fold_in(key, jax.lax.axis_index(axis))
    return key


@partial(jax.jit, static_argnums=(2, 3))
def dropout(x: jax.Array, key: jax.Array, rate: float, shared_axes: tuple[int, ...] = ()) -> jax.Array:
    """Zero each element with probability `rate` and scale the rest. One draw spans the `shared_axes`."""
    shared = {axis % x.ndim for axis in shared_axes}
    shape = tuple(1 if axis in shared else size for axis, size in enumerate(x.shape))
    scale = 1 / (1 - rate) if rate < 1 else 0.0

    def drop(x: jax.Array, key: jax.Array) -> jax.Array:
        # Rounded to bfloat16, the scale would bias every activation.
        scaled = (widened(x) * scale).astype(compute_type(None, x))
        return jnp.where(keep_mask(key, rate, shape), scaled, 0)

    return partitioned(drop, joined(*spec_of(x)), x, key_per_shard(key, x))
