"""Activation functions."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from nnlib.kernels.arrays import compute_type, trailing, widened
from nnlib.kernels.dispatch import tuned_for
from nnlib.kernels.sharding import joined, partitioned, spec_of


@jax.jit
def gelu(x: jax.Array) -> jax.Array:
    """`x` times the standard normal distribution function at `x`."""
    wide = widened(x)
    z = wide * math.sqrt(0.5)
    # erf is several times cheaper than erfc, but need not reach -1 exactly, and x would magnify the rest.
    use_erf = tuned_for("cpu") and wide.dtype == jnp.float32
    twice = jnp.where(z < -4, 0, 1 + lax.erf(z)) if use_erf else lax.erfc(-z)
    return (0.5 * wide * twice).astype(compute_type(None, x))


@jax.jit
def gelu_tanh(x: jax.Array) -> jax.Array:
    """The tanh approximation of `gelu`."""
    return jax.nn.gelu(widened(x), approximate=True).astype(compute_type(None, x))


@jax.jit(static_argnums=2)
def prelu(x: jax.Array, weight: jax.Array, dtype: jax.typing.DTypeLike | None = None) -> jax.Array:
    """`x` where it is positive, and `weight * x` elsewhere."""

    def rectify(x: jax.Array, weight: jax.Array) -> jax.Array:
        x = x.astype(compute_type(dtype, x, weight))
        return jnp.where(x > 0, x, trailing(weight if x.ndim else weight[0], x) * x)

    return partitioned(rectify, joined(*spec_of(x)), x, weight)
