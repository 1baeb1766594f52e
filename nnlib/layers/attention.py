"""Multi-head attention and its key-value cache."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnlib.core import KeyLike, Keys, Module, label, next_key
from nnlib.kernels.attention import attention, split_heads
from nnlib.kernels.positions import rotary, token_positions
from nnlib.layers.cache import KeyValueCache
from nnlib.layers.checks import check_choice, check_dtype, check_input, check_number, check_size
from nnlib.layers.initial import Initializer
from nnlib.layers.linear import Linear
from nnlib.layers.norm import RMSNorm
from nnlib.layers.tokens import check_cached_batch, check_key_mask, check_kind, check_positions


class MultiHeadAttention(Module):
    """`out(softmax(q @ k.T / sqrt(head_dim) + bias) @ v)` for each head, on `(..., time, features)`.

    Queries come from `x`. Keys and values come from `context` `(..., keys, context_features)`, or else from `x`.
    The projections `query`, `key`, `value` and `out` are `Linear` layers and start as those do; PyTorch fuses
    the first three and starts them from Xavier uniform. Memory is linear in the length, backward too.

    | option | effect |
    |---|---|
    | `causal` | a token attends to itself and to earlier tokens |
    | `num_kv_heads` | fewer heads for keys and values, each shared by adjacent query heads |
    | `dropout` | the rate at which attention weights are dropped in training mode |
    | `qk_norm` | an `RMSNorm` of each head's queries and keys |
    | `rope_base` | rotary embeddings; they pair the halves of a head, or neighbours if `rope_interleaved` |

    | argument | shape | meaning |
    |---|---|---|
    | `mask` | `(time, keys)` or `(..., heads, time, keys)`; any axis may be 1 | True means attend |
    | `bias` | the same | added to the scores |
    | `key_mask` | `(..., keys)` | False marks padding, which is not attended to and takes no position |
    | `positions` | `(time,)` or `(..., time)` | replaces the rotary embedding's own count |

    PyTorch's masks have the opposite sense. A query that may attend to nothing gives zeros before `out`.
    See `nn.with_cache` for decoding.

    >>> attn = nn.MultiHeadAttention(8, 2, key=0, causal=True, rope_base=10_000)
    >>> attn(jnp.ones((3, 5, 8))).shape
    (3, 5, 8)
    """

    def __init__(
        self,
        features: int,
        num_heads: int,
        *,
        key: KeyLike,
        causal: bool = False,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        context_features: int | None = None,
        use_bias: bool = True,
        dropout: float = 0.0,
        qk_norm: bool = False,
        rope_base: float | None = None,
        rope_interleaved: bool = False,
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
    ) -> None:
        def size(name: str, value: int | None, default: int) -> int:
            return default if value is None else check_size(self, name, value)

        self.features = check_size(self, "features", features)
        self.num_heads = check_size(self, "num_heads", num_heads)
        self.num_kv_heads = size("num_kv_heads", num_kv_heads, self.num_heads)
        self.head_dim = size("head_dim", head_dim, self.features // self.num_heads)
        self.context_features = size("context_features", context_features, self.features)
        self.causal = check_choice(self, "causal", causal, (False, True))
        self.dropout = check_number(self, "dropout", dropout, 0, 1)
        self.rope_base = None if rope_base is None else check_number(self, "rope_base", rope_base, low=1)
        self.rope_interleaved = check_choice(self, "rope_interleaved", rope_interleaved, (False, True))
        self.dtype = check_dtype(self, dtype)
        _check_heads(self, derived=head_dim is None)

        types: dict[str, Any] = {"dtype": dtype, "param_dtype": param_dtype}
        linear: Callable[..., Linear] = partial(
            Linear, key=Keys(key), use_bias=use_bias, weight_init=weight_init, bias_init=bias_init, **types
        )
        self.query = linear(self.features, self.num_heads * self.head_dim)
        self.key = linear(self.context_features, self.num_kv_heads * self.head_dim)
        self.value = linear(self.context_features, self.num_kv_heads * self.head_dim)
        self.out = linear(self.num_heads * self.head_dim, self.features)
        self.query_norm = RMSNorm(self.head_dim, **types) if qk_norm else None
        self.key_norm = RMSNorm(self.head_dim, **types) if qk_norm else None
        self.cache: KeyValueCache | None = None

    def __call__(
        self,
        x: jax.Array,
        context: jax.Array | None = None,
        *,
        mask: jax.Array | None = None,
        bias: jax.Array | None = None,
        key_mask: jax.Array | None = None,
        positions: jax.Array | None = None,
    ) -> jax.Array:
        source = _check_sources(self, x, context)
        check_key_mask(self, key_mask, source.shape[:-1])
        q = split_heads(self.query(x), self.head_dim)
        k = split_heads(self.key(source), self.head_dim)
        v = split_heads(self.value(source), self.head_dim)
        if self.query_norm is not None and self.key_norm is not None:
            q, k = self.query_norm(q), self.key_norm(k)
        if self.rope_base is not None or positions is not None:
            positions = _rotary_positions(self, x, key_mask, positions)
            q, k = (rotary(a, positions, self.rope_base, self.rope_interleaved) for a in (q, k))
        offset = None
        if self.cache is not None:
            offset = self.cache.length
            k, v, key_mask = self.cache(k, v, key_mask)
        scores = (*q.shape[:-1], k.shape[-2])
        _check_pairwise(self, "mask", mask, "boolean", scores)
        _check_pairwise(self, "bias", bias, "floating", scores)
        rate = check_number(self, "dropout", self.dropout, 0, 1) if self.training else 0.0
        rng = next_key() if rate else None
        y = attention(
            q, k, v, mask, key_mask, bias, offset, rng, causal=self.causal, rate=rate, dtype=self.dtype
        )
        if self.cache is not None:
            y = jnp.where(self.cache.length > k.shape[-2], jnp.nan, y)
        return self.out(y)


def _check_heads(layer: MultiHeadAttention, derived: bool) -> None:
    if derived and layer.features % layer.num_heads:
        problem = f"num_heads={layer.num_heads} does not divide features={layer.features}. Pass head_dim"
    elif layer.num_heads % layer.num_kv_heads:
        problem = f"num_kv_heads={layer.num_kv_heads} does not divide num_heads={layer.num_heads}. Choose one that does"
    elif layer.rope_base is not None and layer.head_dim % 2:
        problem = f"rotary embeddings turn pairs of features, but head_dim={layer.head_dim}. Make it even"
    elif layer.rope_base is None and layer.rope_interleaved:
        problem = "rope_interleaved has no effect without rotary embeddings. Pass rope_base=10_000"
    else:
        return
    raise ValueError(f"{label(layer)}: {problem}.")


def _check_sources(layer: MultiHeadAttention, x: Any, context: Any) -> jax.Array:
    """The array that keys and values come from."""
    check_input(layer, x, layer.features, spatial_dims=1)
    if context is None:
        if layer.context_features != layer.features:
            raise ValueError(f"{label(layer)} attends to {layer.context_features} features. Pass a context.")
        return x
    check_input(layer, context, layer.context_features, spatial_dims=1)
    if context.shape[:-2] != x.shape[:-2]:
        problem = f"x {x.shape} and context {context.shape} have different batch axes. Broadcast one of them"
    elif layer.cache is not None:
        problem = "a cache is for self-attention, but got a context. Leave this layer out of nn.with_cache"
    elif (layer.causal or layer.rope_base is not None) and context.shape[-2] != x.shape[-2]:
        problem = (
            f"causal and rotary attention cannot align {x.shape[-2]} queries with {context.shape[-2]} keys. "
            "Build the layer without them, and pass a mask"
        )
    else:
        return context
    raise ValueError(f"{label(layer)}: {problem}.")


def _rotary_positions(layer: MultiHeadAttention, x: jax.Array, key_mask: Any, positions: Any) -> jax.Array:
    if layer.rope_base is None:
        raise ValueError(
            f"{label(layer)} got positions, but has no rotary embedding to use them. Pass rope_base."
        )
    if positions is not None:
        check_positions(layer, positions, x.shape[:-1])
        return positions
    if layer.cache is None:
        return token_positions(x.shape[-2], key_mask, None)
    check_cached_batch(layer.cache, layer.cache.mask.shape[:-1], x.shape[:-2])
    return token_positions(x.shape[-2], key_mask, layer.cache.mask.sum(-1, dtype=jnp.int32))


def _check_pairwise(layer: Module, name: str, array: Any, kind: str, scores: tuple[int, ...]) -> None:
    if array is None:
        return
    check_kind(layer, name, array, kind)
    # With any other rank, nothing says whether a leading axis is for the batch or for the heads.
    sizes = zip(reversed(array.shape), reversed(scores), strict=False)
    if array.ndim not in (2, len(scores)) or any(size not in (1, full) for size, full in sizes):
        raise ValueError(
            f"{label(layer)}: {name} must have shape {scores[-2:]} or {scores}, where any axis may be 1, got "
            f"{array.shape}. Add the missing axes with None, or mark padding with key_mask=."
        )
