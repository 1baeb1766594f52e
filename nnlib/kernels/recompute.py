"""Backward passes that compute cheap values again instead of keeping them."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from nnlib.kernels.dispatch import tuned_for

T = TypeVar("T")

_COSTLY = "nnlib.costly"
_KEEP = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    jax.checkpoint_policies.save_only_these_names(_COSTLY),
)


def recomputing_pays(x: jax.Array) -> bool:
    """Whether `x` is being compiled for a CPU, where fresh memory costs more than elementwise work.

    Under an eager `jax.grad` or `jax.vmap` it is not, and `keeping_products` would compile on every call.
    """
    return (
        tuned_for("cpu") and isinstance(x, jax.core.Tracer) and isinstance(lax.iota(int, 1), jax.core.Tracer)
    )


def costly(values: T) -> T:
    """Mark arrays for `keeping_products` to keep."""
    return jax.tree.map(lambda x: checkpoint_name(x, _COSTLY), values)


def keeping_products(body: Callable[[], T]) -> T:
    """`body()`, keeping for the backward pass only its inputs, its products with weights and what is `costly`.

    XLA's CPU backend moves the second computation of a bare `jax.checkpoint` up into the forward pass, which
    saves nothing. A conditional runs as a whole, once its cotangents exist, so the checkpoint goes into one
    whose other branch is never taken.
    """
    checkpointed = jax.jit(jax.checkpoint(body, policy=_KEEP), inline=True)
    shapes = checkpointed.eval_shape()

    def never() -> T:
        return jax.tree.map(lambda shape: lax.full_like(shape, 0), shapes)

    return lax.switch(lax.optimization_barrier(0), [checkpointed, never])
