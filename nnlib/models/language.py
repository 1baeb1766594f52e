"""Causal language models."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnlib.core import KeyLike, Keys, Module
from nnlib.layers.activation import GELU
from nnlib.layers.checks import check_size
from nnlib.layers.dropout import Dropout
from nnlib.layers.initial import normal
from nnlib.layers.linear import Embedding, Linear
from nnlib.layers.norm import LayerNorm, RMSNorm
from nnlib.layers.positions import LearnedPositions
from nnlib.layers.transformer import TransformerBlock


class LanguageModel(Module):
    """From token ids `(..., time)` to the logits of each next token, `(..., time, vocab_size)`.

    `key_mask` `(..., time)` is False at padding. `head` is None where the output is tied to `embed`.
    """

    embed: Embedding
    head: Linear | None

    def hidden(self, tokens: jax.Array, *, key_mask: jax.Array | None = None) -> jax.Array:
        """The last layer's normalised output, `(..., time, features)`."""
        raise NotImplementedError

    def logits(self, hidden: jax.Array) -> jax.Array:
        """The output head."""
        return self.embed.attend(hidden) if self.head is None else self.head(hidden)

    def __call__(self, tokens: jax.Array, *, key_mask: jax.Array | None = None) -> jax.Array:
        return self.logits(self.hidden(tokens, key_mask=key_mask))


class GPT2(LanguageModel):
    """GPT-2: learned positions and pre-norm blocks with the tanh GELU. The defaults are its smallest size.

    A call maps token ids `(..., time)` to logits `(..., time, vocab_size)`; `key_mask=` is False at padding.
    `hidden` stops before the output head, and `logits` applies it. Weights start from N(0, 0.02**2).

    >>> model = nn.models.GPT2(50, features=8, depth=1, num_heads=2, max_length=16, key=0)
    >>> jax.eval_shape(model, jnp.zeros((2, 5), int)).shape
    (2, 5, 50)
    """

    def __init__(
        self,
        vocab_size: int = 50257,
        *,
        key: KeyLike,
        features: int = 768,
        depth: int = 12,
        num_heads: int = 12,
        hidden: int | None = None,
        max_length: int = 1024,
        dropout: float = 0.0,
        eps: float = 1e-5,
        tied: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
    ) -> None:
        types: dict[str, Any] = {"dtype": dtype, "param_dtype": param_dtype}
        common = dict[str, Any](types, key=Keys(key), weight_init=normal(0.02))
        norm = partial(LayerNorm, eps=eps)
        block = dict[str, Any](
            common, causal=True, norm=norm, dropout=dropout, bias_init=jax.nn.initializers.zeros
        )
        self.embed = Embedding(vocab_size, features, **common)
        self.positions = LearnedPositions(max_length, features, **common)
        self.dropout = Dropout(dropout)
        self.blocks = [
            TransformerBlock(features, num_heads, hidden, activation=GELU(approximate=True), **block)
            for _ in range(check_size(self, "depth", depth))
        ]
        self.norm = norm(features, **types)
        self.head = None if tied else Linear(features, vocab_size, use_bias=False, **common)

    def hidden(self, tokens: jax.Array, *, key_mask: jax.Array | None = None) -> jax.Array:
        x = self.dropout(self.positions(self.embed(tokens), key_mask=key_mask))
        for block in self.blocks:
            x = block(x, key_mask=key_mask)
        return self.norm(x)


class Llama(LanguageModel):
    """A Llama-style model: RMS norms, rotary positions, grouped keys and values, SwiGLU and no biases.

    It is called as `GPT2` is. Weights start from N(0, 0.02**2).

    >>> model = nn.models.Llama(50, features=8, depth=1, num_heads=2, hidden=16, key=0)
    >>> jax.eval_shape(model, jnp.zeros((2, 5), int)).shape
    (2, 5, 50)
    """

    def __init__(
        self,
        vocab_size: int,
        *,
        key: KeyLike,
        features: int,
        depth: int,
        num_heads: int,
        hidden: int,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        rope_base: float = 10_000.0,
        eps: float = 1e-5,
        tied: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
    ) -> None:
        types: dict[str, Any] = {"dtype": dtype, "param_dtype": param_dtype}
        common = dict[str, Any](types, key=Keys(key), weight_init=normal(0.02))
        norm = partial(RMSNorm, eps=eps)
        attention = dict[str, Any](
            causal=True, num_kv_heads=num_kv_heads, head_dim=head_dim, rope_base=rope_base
        )
        block = dict[str, Any](
            common, **attention, norm=norm, activation=jax.nn.silu, gated=True, use_bias=False
        )
        self.embed = Embedding(vocab_size, features, **common)
        self.blocks = [
            TransformerBlock(features, num_heads, hidden, **block)
            for _ in range(check_size(self, "depth", depth))
        ]
        self.norm = norm(features, **types)
        self.head = None if tied else Linear(features, vocab_size, use_bias=False, **common)

    def hidden(self, tokens: jax.Array, *, key_mask: jax.Array | None = None) -> jax.Array:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, key_mask=key_mask)
        return self.norm(x)
