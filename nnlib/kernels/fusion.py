"""Telling XLA where to stop fusing.

XLA repeats a cheap producer inside each of its consumers. That is a loss where the consumer reads an element many
times or out of order, and a loop that grows too long is no longer vectorised.
"""

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from nnlib.kernels.dispatch import tuned_for_old_cpu


def stored(x: jax.Array, after: jax.Array | None = None) -> jax.Array:
    """`x`, written to memory once before anything reads it. Its readers are scheduled after `after`."""
    if not tuned_for_old_cpu():
        return _barrier(x, after)
    # JAX 0.10 drops barriers before it fuses, but does not fuse across a call that it may not inline.
    with set_xla_metadata(inlineable="false"):
        return jax.jit(_barrier)(x, after)


def _barrier(x: jax.Array, after: jax.Array | None) -> jax.Array:
    return lax.optimization_barrier((x, after))[0]
