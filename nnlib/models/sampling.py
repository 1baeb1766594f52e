"""Choosing the next token from its logits."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def choose(logits: jax.Array, key: Any, temperature: Any, top_k: int | None, top_p: Any) -> jax.Array:
    """A token for each row of `logits`: the likeliest if there is no `temperature`, else a sample."""
    if temperature is None:
        return logits.argmax(-1)
    logits, ids = logits.astype(jnp.promote_types(logits.dtype, jnp.float32)) / temperature, None
    if top_k is not None and top_k < logits.shape[-1]:
        logits, ids = lax.top_k(logits, top_k)
    weights = jax.nn.softmax(logits)
    if top_p is not None:
        weights = jnp.where(weights >= _nucleus_floor(weights, top_p), weights, 0)
    choice = jax.random.categorical(key, jnp.log(weights))
    return choice if ids is None else jnp.take_along_axis(ids, choice[..., None], -1)[..., 0]


def _nucleus_floor(weights: jax.Array, top_p: Any) -> jax.Array:
    """The largest weight such that those at least as large sum to `top_p`.

    Positive floats are ordered as their bits are, so it is found bit by bit, with no sort of the vocabulary.
    """
    weights = weights.astype(jnp.float32)

    def try_bit(i: Any, floor: jax.Array) -> jax.Array:
        higher = floor | (np.int32(1 << 29) >> i.astype(jnp.int32))  # no weight reaches 2, which is bit 30
        mass = jnp.where(weights >= higher.view(jnp.float32), weights, 0).sum(-1, keepdims=True)
        return jnp.where(mass >= top_p, higher, floor)

    return lax.fori_loop(0, 30, try_bit, jnp.zeros_like(weights[..., :1], jnp.int32)).view(jnp.float32)
