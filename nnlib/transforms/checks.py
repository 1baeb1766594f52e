"""Errors that depend on values, and so may come only when compiled code runs."""

from typing import Any

import jax
import jax.numpy as jnp


@jax.custom_batching.custom_vmap
def any_lane(flag: jax.Array) -> jax.Array:
    """Whether `flag` holds in any lane of the enclosing vmaps. A `cond` on it stays a real branch."""
    return flag


@any_lane.def_vmap
def _any_lane_batched(size: int, is_batched: Any, flags: jax.Array) -> tuple[jax.Array, bool]:
    return any_lane(jnp.any(flags)), False


def fail_if(flag: Any, message: str) -> None:
    """Raise `message` if `flag` holds: at once if it is known, or else when the computation runs."""

    def fail() -> None:
        raise RuntimeError(message)

    if isinstance(flag, jax.core.Tracer):
        jax.lax.cond(any_lane(jnp.any(flag)), lambda: jax.debug.callback(fail), lambda: None)
    elif jax.device_get(flag).any() if isinstance(flag, jax.Array) else flag:
        fail()
