"""Convolution and its transpose."""

import math
from collections.abc import Callable
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnlib.kernels import conv_plain, conv_primitive
from nnlib.kernels.arrays import compute_type, one_batch_axis, suits_cpu_forms, trailing, widened
from nnlib.kernels.conv_cpu import Geometry
from nnlib.kernels.conv_primitive import INPUT, OUTPUT
from nnlib.kernels.sharding import joined, may_be_split, partitioned, spec_of
from nnlib.kernels.taps import MAX_TAPS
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
        x, rest = window.repeat_edges(x)
        geometry = _tuned(x, weight, rest, groups, window.spatial(x))
        if geometry is None:
            return conv_plain.output(x, weight, rest, groups)
        if 1 < groups == x.shape[-1] < weight.shape[-1]:  # Several filters for each channel: still depthwise.
            x = jnp.repeat(x, weight.shape[-1] // groups, -1)
            geometry = geometry._replace(groups=weight.shape[-1])
        return conv_primitive.product(widened(x), widened(weight), role=OUTPUT, geometry=geometry).astype(
            x.dtype
        )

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
        geometry = _tuned(x, weight, window, groups, lengths)
        if geometry is None:
            return conv_plain.input_gradient(x, weight, window, groups, lengths)
        return conv_primitive.product(widened(weight), widened(x), role=INPUT, geometry=geometry).astype(
            x.dtype
        )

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


def _tuned(
    x: jax.Array, weight: jax.Array, window: Window, groups: int, lengths: tuple[int, ...]
) -> Geometry | None:
    """What the tuned forms need to know, or None where the plain form serves better."""
    sharded = may_be_split(x, weight)
    # On any platform, XLA's partitioner can count a grouped weight's gradient once for each device.
    needed = groups > 1 and sharded
    if needed or (suits_cpu_forms(x) and (groups == 1 or math.prod(window.size) <= MAX_TAPS)):
        return Geometry(window.with_pairs(lengths), groups, lengths, sharded)
    return None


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
