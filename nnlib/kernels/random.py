"""Random arrays from a keyed hash of each element's index.

On a CPU it runs ten times as fast as JAX's Threefry, and compiles several times as fast. The values depend on no
device or sharding. Keys must come from `split` or `fold_in`, as all those of `Keys` and `next_key` do.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def hashed_bits(key: jax.Array, counter: jax.Array) -> jax.Array:
    """32 random bits for each uint32 of `counter`.

    Three multiply-xorshift rounds, with the constants of Chris Wellons's public-domain `triple32`. Half of the
    key enters before the first round and half after it, so two keys' streams are not shifts of one sequence.
    """
    first, second = jax.random.key_data(key)
    bits = counter ^ first
    bits = (bits ^ (bits >> 17)) * np.uint32(0xED5AD4BB)
    bits = ((bits ^ (bits >> 11)) + second) * np.uint32(0xAC4C1B51)
    bits = (bits ^ (bits >> 15)) * np.uint32(0x31848BAB)
    return bits ^ (bits >> 14)


def random_bits(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Independent random uint32 values."""
    size = math.prod(shape)
    if jax.export.is_symbolic_dim(size) or size >= 2**32 or jax.random.key_data(key).shape != (2,):
        # The counter could wrap around, or the user has chosen a generator with wider keys.
        return jax.random.bits(key, shape, np.uint32)
    return hashed_bits(key, lax.iota(np.uint32, size).reshape(shape))


@partial(jax.jit, static_argnums=(1, 2))
def random_uniform(key: jax.Array, shape: tuple[int, ...], dtype: np.dtype, bound: float) -> jax.Array:
    """U(-bound, bound), for both parts of a complex type."""
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return lax.complex(*random_uniform(key, (2, *shape), jnp.finfo(dtype).dtype, bound))
    return (_symmetric(key, shape) * bound).astype(dtype)


@partial(jax.jit, static_argnums=(1, 2))
def random_normal(key: jax.Array, shape: tuple[int, ...], dtype: np.dtype, std: float) -> jax.Array:
    """N(0, std**2), with the variance shared between the parts of a complex type."""
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return lax.complex(*random_normal(key, (2, *shape), jnp.finfo(dtype).dtype, std * math.sqrt(0.5)))
    return (lax.erf_inv(_symmetric(key, shape)) * (std * math.sqrt(2))).astype(dtype)


def _symmetric(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Odd multiples of 2**-24 between -1 and 1. They are float32 for every type, so one seed gives one model."""
    odd = (lax.bitcast_convert_type(random_bits(key, shape), np.int32) >> 7) | 1
    return odd.astype(np.float32) * 2.0**-24
