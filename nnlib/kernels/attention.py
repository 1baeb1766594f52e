"""Scaled dot-product attention on `(..., heads, time, head_dim)`."""

import itertools
import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from nnlib.kernels.arrays import compute_type, one_batch_axis
from nnlib.kernels.dispatch import tuned_for, tuned_for_old_cpu
from nnlib.kernels.dropout import key_per_shard
from nnlib.kernels.random import hashed_bits
from nnlib.kernels.recompute import costly
from nnlib.kernels.sharding import joined, may_be_split, partitioned, spec_of

# No more queries than this have their scores in memory at once, so memory is linear in the length.
BLOCK_ROWS = 256
# A causal pass is cut into bands of queries that skip the keys after them. Each band is compiled apart.
MAX_BANDS = 4
MIN_BAND_ROWS = 64


class _Pairs(NamedTuple):
    """What is known of each (query, key) pair. Every array broadcasts to the scores and has their rank."""

    masks: list[jax.Array]
    bias: jax.Array | None
    order: tuple[jax.Array, jax.Array] | None  # the queries' and the keys' places, if attention is causal
    seeds: tuple[jax.Array, jax.Array] | None  # random bits for each query and each key, if there is dropout


@partial(jax.jit, static_argnums=1)
def split_heads(x: jax.Array, head_dim: int) -> jax.Array:
    """From `(..., time, heads * head_dim)` to `(..., heads, time, head_dim)`."""
    heads = x.shape[-1] // head_dim
    *batch, time, features = spec_of(x)
    names = features if isinstance(features, tuple) else (features,)
    shards = math.prod(jax.typeof(x).sharding.mesh.shape[name] for name in names if name)
    spec = joined(*batch, None if heads % shards else features, time, None)
    return partitioned(lambda x: x.reshape(*x.shape[:-1], heads, head_dim).swapaxes(-2, -3), spec, x)


@partial(jax.jit, static_argnames=("causal", "rate", "dtype"))
def attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: jax.Array | None = None,
    key_mask: jax.Array | None = None,
    bias: jax.Array | None = None,
    offset: jax.Array | None = None,
    rng: jax.Array | None = None,
    *,
    causal: bool = False,
    rate: float = 0.0,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """`softmax(query @ key.T / sqrt(head_dim) + bias) @ value`, as `(..., time, heads * head_dim)`.

    Each head of `key` and `value` serves a run of adjacent query heads. `mask` and `bias` broadcast to
    `(..., heads, time, keys)`, and `key_mask` is `(..., keys)`. If `causal`, query `i` sees the keys up to
    `offset + i`. A query that sees no key gives zeros. With an `rng`, weights drop out at `rate`.
    """
    dtype = compute_type(dtype, query, key, value)
    *batch, heads, time, head_dim = query.shape
    groups, keys = key.shape[-3:-1]
    is_fixed = not any(map(jax.export.is_symbolic_dim, (*query.shape, keys)))
    is_bare = mask is key_mask is bias is offset is rng is None

    def attend(q: Any, k: Any, v: Any, mask: Any, key_mask: Any, bias: Any, offset: Any, rng: Any) -> Any:
        q, k, v = (x.astype(dtype) for x in (q, k, v))
        if is_bare and is_fixed and _cudnn_applies(q, k):
            y = _cudnn(q, k, v, causal)
        else:
            q = q.reshape(*batch, groups, heads // groups, time, head_dim)
            pairs = _describe(q.shape[:-1], keys, mask, key_mask, bias, causal, offset, rng)
            if is_fixed and time and keys and tuned_for(jax.default_backend()):
                y = _banded(q, k, v, pairs, rng, rate, skips=causal and offset is None)
            else:
                y = _plain(q, k, v, pairs, rng, rate)
        y = y.astype(dtype).reshape(query.shape)
        return y.swapaxes(-2, -3).reshape(*batch, time, heads * head_dim)

    *batch_spec, head_spec, time_spec, _ = spec_of(query)
    rng = None if rng is None else key_per_shard(rng, query)
    operands = query, key, value, mask, key_mask, bias, offset, rng
    return partitioned(attend, joined(*batch_spec, time_spec, head_spec), *operands)


def _describe(
    rows: tuple[int, ...], keys: int, mask: Any, key_mask: Any, bias: Any, causal: bool, offset: Any, rng: Any
) -> _Pairs:
    """The options as `_Pairs`, for scores of shape `(*rows, keys)`."""

    def ranked(x: jax.Array) -> jax.Array:
        return lax.expand_dims(x, range(len(rows) + 1 - x.ndim))

    def grouped(x: jax.Array) -> jax.Array:
        if x.ndim > 2:
            x = x.reshape(*x.shape[:-3], *((1, 1) if x.shape[-3] == 1 else rows[-3:-1]), *x.shape[-2:])
        return ranked(x)

    masks = [] if mask is None else [grouped(mask)]
    if key_mask is not None:
        masks.append(key_mask[..., None, None, None, :])
    order = seeds = None
    if causal:
        places = jnp.arange(rows[-1]) + (0 if offset is None else offset)
        order = ranked(places[:, None]), ranked(jnp.arange(keys))
    if rng is not None:
        bits = hashed_bits(_narrow(rng), lax.iota(np.uint32, math.prod(rows) + keys))
        seeds = bits[keys:].reshape(*rows, 1), ranked(bits[:keys])
    return _Pairs(masks, None if bias is None else grouped(bias), order, seeds)


def _narrow(rng: jax.Array) -> jax.Array:
    """A key of two words, which `hashed_bits` needs, from a key of any generator."""
    if jax.random.key_data(rng).shape == (2,):
        return rng
    return jax.random.wrap_key_data(jax.random.bits(rng, (2,), np.uint32), impl="threefry2x32")


def _product(equation: str, rows: jax.Array, shared: jax.Array) -> jax.Array:
    """One product, in at least float32, for the `rows` of all the query heads that use a `shared` head."""
    *batch, heads, time, size = rows.shape
    wide = jnp.promote_types(rows.dtype, jnp.float32)
    y = jnp.einsum(equation, rows.reshape(*batch, heads * time, size), shared, preferred_element_type=wide)
    return y.reshape(*batch, heads, time, y.shape[-1])


def _scores(q: jax.Array, k: jax.Array, pairs: _Pairs) -> jax.Array:
    scores = _product("...qd,...kd->...qk", q, k) * q.shape[-1] ** -0.5
    if pairs.bias is not None:
        scores = scores + pairs.bias.astype(scores.dtype)
    for mask in pairs.masks + ([pairs.order[0] >= pairs.order[1]] if pairs.order else []):
        scores = jnp.where(mask, scores, -jnp.inf)
    return scores


def _mix(weights: jax.Array, v: jax.Array, pairs: _Pairs, rng: Any, rate: float) -> jax.Array:
    """The weighted sum of the values, after dropout."""
    if pairs.seeds and rate == 1:
        weights = weights * 0
    elif pairs.seeds:
        # A pair's bits depend on its two seeds alone, so every way to cut the scores gives one mask.
        keep = hashed_bits(_narrow(rng), pairs.seeds[0] ^ pairs.seeds[1]) >= np.uint32(rate * 2**32)
        weights = jnp.where(keep, weights * (1 / (1 - rate)), 0)
    return _product("...qk,...kd->...qd", weights.astype(v.dtype), v)


def _plain(q: jax.Array, k: jax.Array, v: jax.Array, pairs: _Pairs, rng: Any, rate: float) -> jax.Array:
    scores = _scores(q, k, pairs)
    if not pairs.masks and pairs.bias is None:
        return _mix(jax.nn.softmax(scores), v, pairs, rng, rate)
    is_blind = scores.max(-1, keepdims=True, initial=-jnp.inf) == -jnp.inf
    weights = jax.nn.softmax(jnp.where(is_blind, 0, scores))
    return jnp.where(is_blind, 0, _mix(weights, v, pairs, rng, rate))


def _block(q: jax.Array, k: jax.Array, v: jax.Array, pairs: _Pairs, rng: Any, rate: float) -> Any:
    """Softmax's numerator applied to the values, and its denominator. Dividing last saves passes over the scores."""
    scores = _scores(q, k, pairs)
    top = lax.stop_gradient(scores).max(-1, keepdims=True)
    weights = jnp.exp(scores - jnp.where(top == -jnp.inf, 0, top))
    return _mix(weights, v, pairs, rng, rate), weights.sum(-1, keepdims=True)


def _banded(
    q: jax.Array, k: jax.Array, v: jax.Array, pairs: _Pairs, rng: Any, rate: float, skips: bool
) -> jax.Array:
    time, keys = q.shape[-2], k.shape[-2]
    count = max(1, min(MAX_BANDS, time // MIN_BAND_ROWS)) if skips else 1
    bands = []
    for start, stop in itertools.pairwise(time * i // count for i in range(count + 1)):
        rows, seen = slice(start, stop), slice(stop if skips else keys)
        part = jax.tree.map(partial(_cut, rows=rows, columns=seen), pairs)
        bands.append(_in_blocks(q[..., rows, :], k[..., seen, :], v[..., seen, :], part, rng, rate))
    mixed, total = (jnp.concatenate(parts, -2) for parts in zip(*bands, strict=True))
    return _divided(*costly((mixed, total)))


def _divided(mixed: jax.Array, total: jax.Array) -> jax.Array:
    total = jnp.where(total == 0, 1, total)
    if not tuned_for_old_cpu() or may_be_split(mixed):
        return mixed / total
    # One division for each row. With more than two axes, the gradient's row sums are ten times slower.
    rows = lax.optimization_barrier(one_batch_axis(mixed, 1)) * (1 / total.reshape(-1, 1))
    return lax.optimization_barrier(rows).reshape(mixed.shape)


def _cut(x: jax.Array, rows: slice, columns: slice) -> jax.Array:
    return x[..., rows if x.shape[-2] > 1 else slice(None), columns if x.shape[-1] > 1 else slice(None)]


def _in_blocks(q: jax.Array, k: jax.Array, v: jax.Array, pairs: _Pairs, rng: Any, rate: float) -> Any:
    """`_block` for a few queries at a time. With several blocks, the backward pass computes the scores again."""
    time = q.shape[-2]
    count = math.ceil(time / BLOCK_ROWS)
    if count == 1:
        return _block(q, k, v, pairs, rng, rate)
    size = math.ceil(time / count)
    leaves, treedef = jax.tree.flatten((q, pairs))

    def blocks(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, count * size - time), (0, 0)])
        return jnp.moveaxis(x.reshape(*x.shape[:-2], count, size, x.shape[-1]), -3, 0)

    def whole(x: jax.Array) -> jax.Array:
        return jnp.moveaxis(x, 0, -3).reshape(*x.shape[1:-2], count * size, x.shape[-1])[..., :time, :]

    @partial(jax.checkpoint, prevent_cse=False)
    def step(parts: list[Any]) -> Any:
        q, pairs = treedef.unflatten(
            x if part is None else part for x, part in zip(leaves, parts, strict=True)
        )
        return _block(q, k, v, pairs, rng, rate)

    return jax.tree.map(whole, lax.map(step, [blocks(x) if x.shape[-2] > 1 else None for x in leaves]))


def _cudnn_applies(q: jax.Array, k: jax.Array) -> bool:
    """Whether cuDNN's flash attention takes these operands. It needs an NVIDIA GPU, Ampere or later."""
    if not tuned_for("gpu") or q.dtype not in (jnp.float16, jnp.bfloat16):
        return False
    major = str(getattr(jax.devices()[0], "compute_capability", "")).partition(".")[0]
    fits = q.shape[-1] % 8 == 0 and q.shape[-1] <= 128 and q.shape[-2] % 2 == k.shape[-2] % 2 == 0
    return fits and major.isdigit() and int(major) >= 8


def _cudnn(q: jax.Array, k: jax.Array, v: jax.Array, causal: bool) -> jax.Array:
    q, k, v = (x.reshape(-1, *x.shape[-3:]).swapaxes(1, 2) for x in (q, k, v))
    return jax.nn.dot_product_attention(q, k, v, is_causal=causal, implementation="cudnn").swapaxes(1, 2)
