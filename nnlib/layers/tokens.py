"""Checks of the arguments that describe a batch of sequences."""

from typing import Any

import jax.numpy as jnp

from nnlib.core import Module, label

_KINDS: dict[str, tuple[Any, str]] = {
    "boolean": (jnp.bool_, "True means attend: compare with 0, or pass additive values as bias="),
    "floating": (jnp.floating, "Pass a boolean array as mask="),
    "integer": (jnp.integer, "Use .astype(int)"),
}


def check_kind(layer: Module, name: str, array: Any, kind: str) -> None:
    """Require a "boolean", "floating" or "integer" array."""
    category, fix = _KINDS[kind]
    if not hasattr(array, "shape"):
        raise TypeError(
            f"{label(layer)}: {name} must be an array, got a {type(array).__name__}. Use jnp.array."
        )
    if not jnp.issubdtype(array.dtype, category):
        raise TypeError(f"{label(layer)}: {name} must be {kind}, got {array.dtype}. {fix}.")


def check_key_mask(layer: Module, key_mask: Any, tokens: tuple[int, ...]) -> None:
    """Require None, or one boolean for each token."""
    if key_mask is not None:
        check_kind(layer, "key_mask", key_mask, "boolean")
        if key_mask.shape != tokens:
            raise ValueError(
                f"{label(layer)}: key_mask must have shape {tokens}, one entry per token, got {key_mask.shape}."
            )


def check_positions(layer: Module, positions: Any, tokens: tuple[int, ...]) -> None:
    """Require an integer for each token, or for each time step."""
    check_kind(layer, "positions", positions, "integer")
    if positions.shape not in (tokens, tokens[-1:], (1,) * (len(tokens) - 1) + tokens[-1:]):
        raise ValueError(
            f"{label(layer)}: positions must have shape {tokens} or {tokens[-1:]}, got {positions.shape}."
        )


def check_cached_batch(layer: Module, cached: tuple[int, ...], batch: tuple[int, ...]) -> None:
    """Require the batch axes that the cache was made for."""
    if cached != batch:
        raise ValueError(
            f"{label(layer)} was cached for batch shape {cached}, but got {batch}. "
            f"Call nn.with_cache(model, {batch}, max_length)."
        )
