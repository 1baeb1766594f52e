"""Layers that add each token's position to its features."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnlib.core import KeyLike, Keys, Module, label
from nnlib.kernels.arrays import compute_type
from nnlib.kernels.linear import embedding
from nnlib.kernels.positions import add_rows, add_sinusoids, token_positions
from nnlib.layers.checks import check_dtype, check_input, check_number, check_size, weight_shape
from nnlib.layers.initial import Initializer, normal, parameter
from nnlib.layers.tokens import check_cached_batch, check_key_mask, check_positions


class SinusoidalPositions(Module):
    """Add `sin(p / base**(2i / features))` to feature `2i` at position `p`, and the cosine to feature `2i + 1`.

    `x` is `(..., time, features)`. Positions count from 0 and skip the padding, where `key_mask` `(..., time)`
    is False; `positions` overrides them. After `nn.with_cache`, each call goes on where the last one ended.

    >>> nn.SinusoidalPositions(2)(jnp.zeros((1, 2))).tolist()
    [[0.0, 1.0]]
    """

    def __init__(self, features: int, *, base: float = 10_000.0) -> None:
        self.features = check_size(self, "features", features)
        self.base = check_number(self, "base", base, low=1)
        self.seen: jax.Array | None = None

    def __call__(
        self, x: jax.Array, *, key_mask: jax.Array | None = None, positions: jax.Array | None = None
    ) -> jax.Array:
        check_input(self, x, self.features, spatial_dims=1)
        positions = _advance(self, x, key_mask, positions)
        return add_sinusoids(x.astype(compute_type(None, x)), positions, self.base)


class LearnedPositions(Module):
    """Add `weight[p]` at position `p` of `(..., time, features)`. It is called as `SinusoidalPositions` is.

    `weight` has shape `(max_length, features)` and starts from N(0, 0.02**2). A longer input raises, and an
    entry of `positions` outside the table gives NaN.

    >>> nn.LearnedPositions(16, 4, key=0)(jnp.ones((2, 5, 4))).shape
    (2, 5, 4)
    """

    def __init__(
        self,
        max_length: int,
        features: int,
        *,
        key: KeyLike,
        weight_init: Initializer | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
    ) -> None:
        self.max_length = check_size(self, "max_length", max_length)
        self.features = check_size(self, "features", features)
        self.dtype = check_dtype(self, dtype)
        init = normal(0.02) if weight_init is None else weight_init
        self.weight = parameter(self, init, Keys(key)(), (self.max_length, self.features), param_dtype)
        self.seen: jax.Array | None = None

    def __call__(
        self, x: jax.Array, *, key_mask: jax.Array | None = None, positions: jax.Array | None = None
    ) -> jax.Array:
        rows, features = weight_shape(self, 2)
        check_input(self, x, features, spatial_dims=1)
        time = x.shape[-2]
        if positions is None and not jax.export.is_symbolic_dim(time) and time > rows:
            raise ValueError(
                f"{label(self)} has {rows} positions, but got {time} tokens. Shorten x, or raise max_length."
            )
        dtype = compute_type(self.dtype, x, self.weight)
        return add_rows(x, embedding(_advance(self, x, key_mask, positions), self.weight, dtype))


def _advance(layer: Any, x: jax.Array, key_mask: Any, positions: Any) -> jax.Array:
    """The tokens' positions. A cached layer also counts them, in its buffer `seen`."""
    tokens, before = x.shape[:-1], layer.seen
    check_key_mask(layer, key_mask, tokens)
    if before is not None:
        check_cached_batch(layer, before.shape, tokens[:-1])
        layer.seen = before + (tokens[-1] if key_mask is None else key_mask.sum(-1, dtype=before.dtype))
    if positions is None:
        return token_positions(tokens[-1], key_mask, before)
    check_positions(layer, positions, tokens)
    return positions
