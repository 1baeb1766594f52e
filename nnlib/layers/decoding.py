"""Switching a model to decoding, a few tokens at a time."""

from typing import Any, TypeVar

import jax.numpy as jnp
from jax.typing import DTypeLike

from nnlib.core import Filter, Module, map_modules, replace, select_modules, state, walk
from nnlib.kernels.arrays import compute_type
from nnlib.layers.attention import MultiHeadAttention
from nnlib.layers.cache import KeyValueCache
from nnlib.layers.positions import LearnedPositions, SinusoidalPositions
from nnlib.layers.transformer import TransformerBlock

T = TypeVar("T")
_POSITIONS = (LearnedPositions, SinusoidalPositions)


def with_cache(
    model: T,
    batch_shape: int | tuple[int, ...],
    max_length: int,
    *,
    where: Filter = ...,
    dtype: DTypeLike | None = None,
    on_full: str = "raise",
) -> T:
    """`model` with an empty `KeyValueCache` in each causal attention layer, and a count in each position layer.

    Each `nn.apply` then continues the sequences of the last, with any number of new tokens. `where` limits the
    change to a part, such as the decoder. `dtype` is the stored type, by default each layer's compute type.

    Tokens past `max_length` overwrite nothing, and raise, under `jax.jit` too. That check calls back to the
    host; with `on_full="nan"` there is none, and every output is NaN from then on.

    >>> attn = nn.with_cache(nn.MultiHeadAttention(8, 2, key=0, causal=True), 1, max_length=16)
    >>> y, attn = nn.apply(attn, jnp.ones((1, 5, 8)))
    >>> y, attn = nn.apply(attn, jnp.ones((1, 1, 8)))
    >>> y.shape, int(attn.cache.length)
    ((1, 1, 8), 6)
    """
    batch = tuple(batch_shape) if isinstance(batch_shape, tuple | list) else (batch_shape,)
    chosen = {e.path: e.value for e in select_modules(walk(model), where, below=True)}
    _check_is_decoder(chosen, max_length)

    def cached(layer: Any) -> Module:
        if isinstance(layer, _POSITIONS):
            return replace(layer, {"seen": jnp.zeros(batch, jnp.int32)})
        stored = compute_type(layer.dtype if dtype is None else dtype, *state(layer.key).values())
        sizes = layer.num_kv_heads, max_length, layer.head_dim
        return replace(layer, {"cache": KeyValueCache(batch, *sizes, on_full=on_full, param_dtype=stored)})

    return map_modules(cached, model, lambda path, layer: path in chosen and _takes_cache(layer))


def without_cache(model: T) -> T:
    """`model` as it was before `nn.with_cache`.

    >>> attn = nn.with_cache(nn.MultiHeadAttention(8, 2, key=0, causal=True), 1, 16)
    >>> nn.without_cache(attn).cache is None
    True
    """
    entries = [e for e in select_modules(walk(model), ...) if _takes_cache(e.value)]
    names = [(e.path, "seen" if isinstance(e.value, _POSITIONS) else "cache") for e in entries]
    return replace(model, {f"{path}.{name}".lstrip("."): None for path, name in names})


def _takes_cache(layer: Any) -> bool:
    return isinstance(layer, _POSITIONS) or (isinstance(layer, MultiHeadAttention) and layer.causal)


def _check_is_decoder(chosen: dict[str, Any], max_length: Any) -> None:
    if not any(isinstance(layer, MultiHeadAttention) and layer.causal for layer in chosen.values()):
        raise ValueError("nn.with_cache found no causal attention layer. Build them with causal=True.")
    has_positions = any(isinstance(layer, _POSITIONS) for layer in chosen.values())
    first: dict[int, str] = {}
    for path, layer in chosen.items():
        if _takes_cache(layer) and first.setdefault(id(layer), path) != path:
            raise ValueError(
                f"nn.with_cache: {first[id(layer)]!r} and {path!r} are one layer, whose two uses would share a "
                "cache. Put an nn.clone of it in one place."
            )
        if has_positions and isinstance(layer, TransformerBlock) and not layer.attn.causal:
            raise ValueError(
                f"nn.with_cache: {path!r} is not causal, and an encoder's positions must not advance. "
                "Select the decoder with where=."
            )
        if isinstance(layer, LearnedPositions) and max_length > layer.max_length:
            raise ValueError(
                f"nn.with_cache: max_length={max_length} is more than the {layer.max_length} positions of "
                f"{path!r}. Lower it."
            )
