"""Where tokens stand in their sequences, and the encodings of that."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnlib.kernels.arrays import trailing, widened
from nnlib.kernels.sharding import joined, partitioned, spec_of


@partial(jax.jit, static_argnums=0)
def token_positions(time: int, key_mask: jax.Array | None, before: jax.Array | None) -> jax.Array:
    """How many real tokens precede each of `time` tokens, counting `before` earlier ones in each sequence."""
    # Padding repeats the last real position, so it never points outside a table.
    positions = lax.iota(np.int32, time) if key_mask is None else jnp.cumsum(key_mask, -1, jnp.int32) - 1
    if before is not None:
        positions = before[..., None] + lax.expand_dims(positions, range(before.ndim + 1 - positions.ndim))
    return jnp.maximum(positions, 0)


def _angles(positions: jax.Array, features: int, base: float, dtype: np.dtype) -> jax.Array:
    """`positions / base**(2i / features)` along a new last axis."""
    column = positions[..., None].astype(dtype)
    return column * trailing(jnp.asarray(base ** (-np.arange(0, features, 2) / features), dtype), column)


@partial(jax.jit, static_argnums=(2, 3))
def rotary(x: jax.Array, positions: jax.Array, base: float, interleaved: bool) -> jax.Array:
    """Turn pairs of features of `(..., heads, time, head_dim)` by angles that grow with `(..., time)` positions."""

    def turn(x: jax.Array, positions: jax.Array) -> jax.Array:
        wide = widened(x)
        angles = trailing(_angles(positions[..., None, :], x.shape[-1], base, wide.dtype), wide)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        axis, pairs = (-1, (x.shape[-1] // 2, 2)) if interleaved else (-2, (2, x.shape[-1] // 2))
        a, b = jnp.unstack(wide.reshape(*x.shape[:-1], *pairs), axis=axis)
        return jnp.stack([a * cos - b * sin, b * cos + a * sin], axis).reshape(x.shape).astype(x.dtype)

    return partitioned(turn, joined(*spec_of(x)), x, positions)


@partial(jax.jit, static_argnums=2)
def add_sinusoids(x: jax.Array, positions: jax.Array, base: float) -> jax.Array:
    """Add sines to the even features of `(..., time, features)` and cosines to the odd ones."""

    def add(x: jax.Array, positions: jax.Array) -> jax.Array:
        angles = _angles(positions, x.shape[-1], base, widened(x).dtype)
        waves = jnp.stack([jnp.sin(angles), jnp.cos(angles)], -1)
        return x + trailing(waves.reshape(*positions.shape, 2 * angles.shape[-1])[..., : x.shape[-1]], x)

    return partitioned(add, joined(*spec_of(x)), x, positions)


@jax.jit
def add_rows(x: jax.Array, rows: jax.Array) -> jax.Array:
    """`x + rows` in the type of `rows`, which may lack the batch axes of `x`."""

    def add(x: jax.Array, rows: jax.Array) -> jax.Array:
        return x.astype(rows.dtype) + lax.expand_dims(rows, range(x.ndim - rows.ndim))

    return partitioned(add, joined(*spec_of(x)), x, rows)
