"""Convolution and its transpose."""

from collections.abc import Callable
from functools import lru_cache, partial

import jax
from jax.typing import DTypeLike

from nnlib.kernels import conv_plain
from nnlib.kernels.arrays import compute_type, one_batch_axis, trailing
from nnlib.kernels.sharding import joined, partitioned, spec_of
from nnlib.kernels.window import Pads, Window


@partial(jax.jit, static_argnums=(3, 4, 5))
def conv(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    window: Window,
    groups: int = 1,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """Cross-correlate `(..., *spatial, in)` with a weight `(*window.size, in // groups, out)`."""

    def product(x: jax.Array, weight: jax.Array) -> jax.Array:
        x, resolved = window.resolve(x)
        return conv_plain.output(x, weight, resolved, groups)

    return _affine(product, x, weight, bias, dtype, features_axis=-1)


@partial(jax.jit, static_argnums=(3, 4, 5, 6))
def conv_transpose(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    window: Window,
    groups: int,
    lengths: tuple[int, ...],
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """The transpose of `conv` on inputs whose spatial axes have these `lengths`."""

    def product(x: jax.Array, weight: jax.Array) -> jax.Array:
        return conv_plain.input_gradient(x, weight, window, groups, lengths)

    return _affine(product, x, weight, bias, dtype, features_axis=-2)


@lru_cache(1024)
def transposed_lengths(
    window: Window, lengths: tuple[int, ...], output_padding: tuple[int, ...]
) -> tuple[tuple[int, ...], Pads]:
    """The output lengths of a transposed convolution, and the padding of the convolution that it transposes."""
    pads = window.pads(lengths) if window.padding not in ("same", "causal") else None
    outputs, trims = [], []
    for axis, (length, extent, stride) in enumerate(zip(lengths, window.extent, window.stride, strict=True)):
        overlap = extent - stride
        start = max(overlap, 0) // 2 if window.padding == "same" else 0
        before, after = pads[axis] if pads else (start, overlap - start)
        after -= output_padding[axis]
        outputs.append(length * stride + overlap - before - after)
        trims.append((before, after))
    return tuple(outputs), tuple(trims)


def _affine(
    product: Callable[[jax.Array, jax.Array], jax.Array],
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    dtype: DTypeLike | None,
    features_axis: int,
) -> jax.Array:
    """`product(x, weight) + bias` in the compute type, for a `product` that takes exactly one batch axis."""
    dtype = compute_type(dtype, x, weight, bias)
    rank = weight.ndim - 2
    batch_dims = x.ndim - rank - 1

    def apply(x: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
        y = product(one_batch_axis(x, rank + 1).astype(dtype), weight.astype(dtype))
        if bias is not None:
            y = y + trailing(bias, y)
        return y.reshape(*x.shape[:batch_dims], *y.shape[1:])

    spec = joined(*spec_of(x)[:batch_dims], *[None] * rank, spec_of(weight)[features_axis])
    return partitioned(apply, spec, x, weight, bias)
