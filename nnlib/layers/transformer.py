"""The transformer block and its feed-forward network."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnlib.core import KeyLike, Keys, Module, label
from nnlib.kernels.recompute import keeping_products, recomputing_pays
from nnlib.layers.activation import GELU
from nnlib.layers.attention import MultiHeadAttention
from nnlib.layers.checks import check_choice, check_dtype, check_input, check_size
from nnlib.layers.dropout import Dropout
from nnlib.layers.initial import Initializer
from nnlib.layers.linear import Linear
from nnlib.layers.norm import LayerNorm
from nnlib.transforms.effects import Effects

Function = Callable[[jax.Array], jax.Array]


class FeedForward(Module):
    """`down(activation(up(x)))`, or if `gated`, `down(activation(gate(x)) * up(x))`.

    `up`, `gate` and `down` are `Linear` layers. `activation` is the exact GELU unless given; with
    `jax.nn.silu`, the gated form is SwiGLU.

    >>> nn.FeedForward(4, 16, key=0, gated=True, activation=jax.nn.silu)(jnp.ones((2, 4))).shape
    (2, 4)
    """

    def __init__(
        self,
        features: int,
        hidden: int,
        *,
        key: KeyLike,
        activation: Function | None = None,
        gated: bool = False,
        use_bias: bool = True,
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
    ) -> None:
        self.features = check_size(self, "features", features)
        self.hidden = check_size(self, "hidden", hidden)
        self.dtype = check_dtype(self, dtype)
        if activation is not None and (not callable(activation) or isinstance(activation, type)):
            raise TypeError(
                f"{label(self)}: activation must be a function such as jax.nn.silu, got {activation!r}."
            )
        self.activation = GELU() if activation is None else activation
        types: dict[str, Any] = {"dtype": dtype, "param_dtype": param_dtype}
        linear: Callable[..., Linear] = partial(
            Linear, key=Keys(key), use_bias=use_bias, weight_init=weight_init, bias_init=bias_init, **types
        )
        self.up = linear(features, hidden)
        self.gate = linear(features, hidden) if gated else None
        self.down = linear(hidden, features)

    def __call__(self, x: jax.Array) -> jax.Array:
        check_input(self, x, self.features)
        if self.gate is None:
            return self.down(self.activation(self.up(x)))
        return self.down(self.activation(self.gate(x)) * self.up(x))


class TransformerBlock(Module):
    """Self-attention, optionally cross-attention, then a `FeedForward`, on `(..., time, features)`.

    Each branch is `x + dropout(branch(norm(x)))`, or with `pre_norm=False`, `norm(x + dropout(branch(x)))`.
    The branches are `attn`, `cross_attn` and `mlp`, and their norms `attn_norm`, `cross_norm` and `mlp_norm`.

    `hidden` is `4 * features` unless given. `norm(features, dtype=, param_dtype=)` makes each norm.
    `attention_dropout` follows `dropout` unless given. Further options, such as `num_kv_heads` and
    `rope_base`, go to `MultiHeadAttention`, which also describes the call's arguments; `context_mask` is the
    `key_mask` of `context`. PyTorch's layers default to post-norm and ReLU, and also drop hidden units.

    >>> block = nn.TransformerBlock(8, 2, key=0, causal=True, norm=nn.RMSNorm, rope_base=10_000)
    >>> block(jnp.ones((3, 5, 8))).shape
    (3, 5, 8)
    """

    def __init__(
        self,
        features: int,
        num_heads: int,
        hidden: int | None = None,
        *,
        key: KeyLike,
        causal: bool = False,
        pre_norm: bool = True,
        norm: Callable[..., Function] = LayerNorm,
        activation: Function | None = None,
        gated: bool = False,
        cross_attention: bool = False,
        context_features: int | None = None,
        dropout: float = 0.0,
        attention_dropout: float | None = None,
        use_bias: bool = True,
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        **attention_options: Any,
    ) -> None:
        self.features = check_size(self, "features", features)
        self.pre_norm = check_choice(self, "pre_norm", pre_norm, (False, True))
        self.dtype = check_dtype(self, dtype)
        if isinstance(norm, Module) or not callable(norm):
            raise TypeError(
                f"{label(self)}: norm must make a layer, as the class nn.RMSNorm does, got {norm!r}."
            )
        if context_features is not None and not cross_attention:
            raise ValueError(f"{label(self)}: context_features needs cross_attention=True.")
        types: dict[str, Any] = {"dtype": dtype, "param_dtype": param_dtype}
        shared: dict[str, Any] = dict(
            types, key=Keys(key), use_bias=use_bias, weight_init=weight_init, bias_init=bias_init
        )
        options: dict[str, Any] = dict(
            attention_options, dropout=dropout if attention_dropout is None else attention_dropout
        )

        self.attn_norm = norm(features, **types)
        self.attn = MultiHeadAttention(features, num_heads, causal=causal, **options, **shared)
        options |= {"context_features": context_features, "rope_base": None, "rope_interleaved": False}
        self.cross_norm = norm(features, **types) if cross_attention else None
        self.cross_attn = (
            MultiHeadAttention(features, num_heads, **options, **shared) if cross_attention else None
        )
        self.mlp_norm = norm(features, **types)
        hidden = 4 * features if hidden is None else hidden
        self.mlp = FeedForward(features, hidden, activation=activation, gated=gated, **shared)
        self.dropout = Dropout(dropout)

    def __call__(
        self,
        x: jax.Array,
        context: jax.Array | None = None,
        *,
        mask: jax.Array | None = None,
        bias: jax.Array | None = None,
        key_mask: jax.Array | None = None,
        positions: jax.Array | None = None,
        context_mask: jax.Array | None = None,
    ) -> jax.Array:
        check_input(self, x, self.features, spatial_dims=1)
        if self.cross_attn is None and (context is not None or context_mask is not None):
            raise ValueError(
                f"{label(self)} got a context, but has no cross-attention. Build it with cross_attention=True, "
                "or if that was a mask, pass it as mask=."
            )
        if self.cross_attn is not None and context is None:
            raise ValueError(
                f"{label(self)} has cross-attention, but got no context. Call block(x, context)."
            )

        options: dict[str, Any] = {"mask": mask, "bias": bias, "key_mask": key_mask, "positions": positions}
        x = _residual(self, x, self.attn_norm, partial(self.attn, **options))
        if self.cross_attn is not None:
            cross = partial(self.cross_attn, context=context, key_mask=context_mask)
            x = _residual(self, x, self.cross_norm, cross)
        return _residual(self, x, self.mlp_norm, self.mlp)


def _residual(block: TransformerBlock, x: jax.Array, norm: Any, branch: Function) -> jax.Array:
    def run(_: Any = None) -> jax.Array:
        if block.pre_norm:
            return x + block.dropout(branch(norm(x)))
        return norm(x + block.dropout(branch(x)))

    if not (block.training and recomputing_pays(x)):
        return run()
    effects = Effects("nn.TransformerBlock")
    result = keeping_products(lambda: effects.run(run))
    effects.commit(result.closed, result.captured)
    return result.out
