"""A linear head and its cross-entropy, computed for a block of tokens at a time."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from nnlib.kernels.arrays import compute_type, one_batch_axis, trailing
from nnlib.kernels.dispatch import tuned_for
from nnlib.kernels.matmul import weight_gradient
from nnlib.kernels.sharding import joined, partitioned, spec_of, vary_alike

# Tokens whose logits are held at once. A block must outweigh a pass over the weight's gradient.
CPU_BLOCK = 256
ACCELERATOR_BLOCK = 2048
FEW_LOGITS = 2**18  # With few classes, a block grows to this many.


@partial(jax.jit, static_argnums=(5, 6))
def linear_cross_entropy(
    x: jax.Array,
    weight: jax.Array,
    labels: jax.Array,
    bias: jax.Array | None,
    mask: jax.Array | None,
    per_token: bool,
    dtype: DTypeLike | None,
) -> jax.Array:
    """The loss of each token, or the mean over those in `mask`. A label that is no class gives NaN."""
    dtype = compute_type(dtype, x, weight, bias)
    shape, classes = labels.shape, weight.shape[-1]
    is_blocked = (
        tuned_for(jax.default_backend()) and not jax.export.is_symbolic_dim(labels.size) and labels.size
    )

    def loss(x: Any, weight: Any, labels: Any, bias: Any, mask: Any) -> jax.Array:
        x, labels = one_batch_axis(x, 1).astype(dtype), labels.reshape(-1).astype(int)
        mask = jnp.ones_like(labels, bool) if mask is None else mask.reshape(-1)
        is_wrong = mask & ((labels < 0) | (labels >= classes))
        x = jnp.where(mask[:, None], x, 0)  # NaN in the padding would reach the gradients
        bias = jnp.zeros(classes, dtype) if bias is None else bias
        weight, bias, *tokens = vary_alike(weight.astype(dtype), bias, x, labels, mask)
        if not is_blocked:
            losses = _losses(weight, bias, *tokens)[0]
        elif per_token:
            block = jax.checkpoint(lambda tokens: _losses(weight, bias, *tokens)[0])
            losses = lax.map(block, [_blocks(part, classes) for part in tokens]).T.reshape(-1)[: labels.size]
        else:
            losses = _total(weight, bias, *(_blocks(part, classes) for part in tokens))
        if per_token:
            return (losses * jnp.where(is_wrong, jnp.nan, 1)).reshape(shape)
        return losses.sum() * jnp.where(is_wrong.any(), jnp.nan, 1) / jnp.maximum(mask.sum(), 1)

    spec = joined(*spec_of(x)[:-1]) if per_token else joined()
    return partitioned(loss, spec, x, weight, labels, bias, mask)


def _blocks(tokens: jax.Array, classes: int) -> jax.Array:
    """`(count, size, ...)`, padded with zeros. Tokens are dealt in turn, so every block spans a sharded batch."""
    size = max(CPU_BLOCK if tuned_for("cpu") else ACCELERATOR_BLOCK, FEW_LOGITS // max(1, classes))
    count = math.ceil(len(tokens) / size)
    padded = jnp.pad(tokens, [(0, -len(tokens) % count)] + [(0, 0)] * (tokens.ndim - 1))
    return padded.reshape(-1, count, *tokens.shape[1:]).swapaxes(0, 1)


def _losses(weight: Any, bias: Any, x: Any, labels: Any, mask: Any) -> tuple[jax.Array, jax.Array]:
    """Each token's loss, and its gradient for the logits."""
    logits = jnp.matmul(x, weight, preferred_element_type=jnp.promote_types(x.dtype, jnp.float32))
    logits = logits + trailing(bias, logits)
    top = lax.stop_gradient(logits).max(-1, keepdims=True)
    odds = jnp.exp(logits - top)
    total = odds.sum(-1, keepdims=True)
    chosen = jnp.take_along_axis(logits, labels[:, None], -1, mode="clip")
    is_label = jnp.arange(weight.shape[-1])[None] == labels[:, None]
    losses = (jnp.log(total) + (top - chosen))[:, 0]
    return jnp.where(mask, losses, 0), jnp.where(mask[:, None], odds / total - is_label, 0)


@jax.custom_jvp
def _total(weight: jax.Array, bias: jax.Array, *blocks: jax.Array) -> jax.Array:
    return lax.map(lambda block: _losses(weight, bias, *block)[0].sum(), blocks).sum()


@partial(_total.defjvp, symbolic_zeros=True)
def _total_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    """A scalar's gradients can be had in the same pass as its value, so no logits are kept or computed twice."""
    weight, bias, *blocks = primals
    wide = jnp.promote_types(weight.dtype, jnp.float32)

    def step(sums: Any, block: Any) -> Any:
        losses, slope = _losses(weight, bias, *block)
        narrow = slope.astype(weight.dtype)
        sums = sums[0] + weight_gradient(block[0], narrow, wide), sums[1] + slope.sum(0)
        return sums, (losses.sum(), jnp.einsum("tc,fc->tf", narrow, weight, preferred_element_type=wide))

    zeros = jnp.zeros_like(weight, wide), jnp.zeros_like(bias, wide)
    sums, (losses, for_x) = lax.scan(jax.checkpoint(step, prevent_cse=False), zeros, blocks)
    pairs = zip((*sums, for_x), tangents, strict=False)
    return losses.sum(), sum((grad * t).sum() for grad, t in pairs if not isinstance(t, SymbolicZero))
