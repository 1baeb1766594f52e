"""Running sums that lose no small term, however long the stream."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from nnlib.kernels.sharding import joined, partitioned, spec_of


def _add(pair: jax.Array, term: jax.Array) -> jax.Array:
    """Add to a sum that is kept as (rounded value, rounding error). Plain float32 stops counting at 2**24."""
    total, term = pair[0], term + pair[1]
    rounded = total + term
    moved = rounded - total
    error = (total - (rounded - moved)) + (term - moved)
    return jnp.stack([rounded, jnp.where(jnp.isfinite(rounded), error, 0)])


@partial(jax.jit, static_argnums=3)
def accumulate(sums: tuple[jax.Array, ...], values: Any, weights: Any, axis_name: Hashable) -> Any:
    """Add `values` to the sums of weights, of weighted values and, if there is a third, of squared deviations."""

    def add(sums: Any, values: Any, weights: Any) -> Any:
        values = jnp.asarray(values, sums[0].dtype)
        weights = jnp.broadcast_to(jnp.asarray(1 if weights is None else weights, values.dtype), values.shape)

        def weighted(terms: Any) -> jax.Array:
            part = jnp.where(weights == 0, 0, weights * terms).sum()  # what has no weight may be NaN
            return part if axis_name is None else lax.psum(part, axis_name)

        count, total = weighted(jnp.ones_like(values)), weighted(values)
        terms = [count, total]
        if len(sums) == 3:
            # Chan's update: the batch's own spread, and that between its mean and the old one.
            before, mean = sums[0][0], total / count
            between = jnp.square(mean - sums[1][0] / before) * before * (count / (before + count))
            terms.append(
                weighted(jnp.square(values - mean)) + jnp.where((before > 0) & (count > 0), between, 0)
            )
        return tuple(map(_add, sums, terms))

    specs = tuple(joined(*spec_of(part)) for part in sums)
    return partitioned(add, specs, sums, *lax.stop_gradient((values, weights)))
