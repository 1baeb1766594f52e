"""Matrix products and table lookups."""

from functools import partial

import jax
from jax.typing import DTypeLike

from nnlib.kernels.arrays import compute_type, one_batch_axis, trailing
from nnlib.kernels.dispatch import tuned_for
from nnlib.kernels.matmul import matmul
from nnlib.kernels.sharding import joined, partitioned, spec_of


@partial(jax.jit, static_argnums=3)
def linear(
    x: jax.Array, weight: jax.Array, bias: jax.Array | None = None, dtype: DTypeLike | None = None
) -> jax.Array:
    """`x @ weight + bias` over the last axis of `x`, computed in `dtype`."""
    dtype = compute_type(dtype, x, weight, bias)

    def product(x: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
        # With several batch axes, XLA's CPU backend copies both operands of the weight's gradient.
        rows = one_batch_axis(x, 1) if tuned_for("cpu") else x
        y = matmul(rows.astype(dtype), weight.astype(dtype))
        if bias is not None:
            y = y + trailing(bias, y)
        return y.reshape(*x.shape[:-1], weight.shape[-1])

    return partitioned(product, joined(*spec_of(x)[:-1], spec_of(weight)[-1]), x, weight, bias)


@partial(jax.jit, static_argnums=2)
def linear_transposed(x: jax.Array, weight: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    """`x @ weight.T`, with no copy of the weight."""
    return linear(x, weight.T, None, dtype)


@partial(jax.jit, static_argnums=2)
def embedding(ids: jax.Array, weight: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    """The rows `ids` of `weight`. An id outside the table, a negative one too, gives a row of NaN."""

    def look_up(ids: jax.Array, weight: jax.Array) -> jax.Array:
        rows = weight.at[ids].get(mode="fill", wrap_negative_indices=False)
        return rows.astype(compute_type(dtype, weight))

    return partitioned(look_up, joined(*spec_of(ids), spec_of(weight)[-1]), ids, weight)
