"""A convolution and its two gradients in the forms that are fastest on a CPU, on arrays with one batch axis.

There are three families: XLA's own convolution, a matrix product with the input's patches, and for depthwise
weights a sum of shifted slices. The limits between them were measured in whole networks.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnlib.kernels import conv_plain
from nnlib.kernels.arrays import one_batch_axis, trailing
from nnlib.kernels.dispatch import tuned_for_old_cpu
from nnlib.kernels.fusion import stored
from nnlib.kernels.taps import MAX_TAPS, gather_taps, padded, scatter_taps, taps
from nnlib.kernels.window import Window

_SMALL_IMAGE = 16  # Positions. XLA's convolution is up to 40 times slower than patches on these.
_NARROW_PATCH = 32  # Values in one patch, as in a first layer.
_CACHED_PATCHES = 2**19  # Values in all patches.


class Geometry(NamedTuple):
    """All that is static about a convolution."""

    window: Window  # With its padding as pairs.
    groups: int
    lengths: tuple[int, ...]  # Of the input's spatial axes.
    sharded: bool  # Whether the batch may be split between devices.

    def suits_patches(self, batch: int, features: int) -> bool:
        """Whether all three products are fastest on patches."""
        count, positions = math.prod(self.window.size), math.prod(self.window.outputs(self.lengths))
        # With a stride, patches repeat little of the input.
        few = max(self.window.stride) > 1 and batch * positions * count * features <= _CACHED_PATCHES
        small = positions <= _SMALL_IMAGE or count * features <= _NARROW_PATCH
        return count == 1 or ((few or small) and count <= MAX_TAPS)


def output(x: jax.Array, weight: jax.Array, geometry: Geometry) -> jax.Array:
    """Cross-correlate `x` with `weight`."""
    window, groups = geometry.window, geometry.groups
    if 1 < groups == x.shape[-1] == weight.shape[-1]:
        rows = jnp.unstack(one_batch_axis(weight, 1))
        terms = [tap * trailing(w, tap) for tap, w in zip(_taps(x, window), rows, strict=True)]
        return sum(terms[1:], terms[0])
    if groups > 1:
        return _per_group(partial(_patch_output, window=window), x, weight, groups)
    if geometry.suits_patches(len(x), x.shape[-1]):
        return _patch_output(x, weight, window)
    return _dense(x, weight, window, geometry.sharded)


def input_gradient(y: jax.Array, weight: jax.Array, geometry: Geometry) -> jax.Array:
    """The transpose of `output` in its input."""
    window, groups, lengths, sharded = geometry
    count, features = math.prod(window.size), weight.shape[-2]
    from_patches = partial(_patch_input_gradient, window=window, lengths=lengths)
    if 1 < groups == weight.shape[-1] and features == 1:
        rows = one_batch_axis(weight, 1)
        return gather_taps(lambda tap, y: jnp.where(tap < 0, 0, y * rows[tap[..., 0]]), [y], window, lengths)
    if groups > 1:
        return _per_group(from_patches, y, weight, groups)
    strided = max(window.stride) > 1
    if geometry.suits_patches(len(y), features) or (count <= MAX_TAPS and strided):
        return from_patches(y, weight)
    if strided:
        return conv_plain.input_gradient(y, weight, window, groups, lengths)
    pads = tuple(
        (n - 1 - lo, n - 1 - hi) for n, (lo, hi) in zip(window.extent, window.pads(lengths), strict=True)
    )
    mirrored = lax.rev(weight, range(window.rank)).swapaxes(-1, -2)
    return _dense(y, mirrored, window._replace(padding=pads), sharded)


def weight_gradient(x: jax.Array, y: jax.Array, geometry: Geometry) -> jax.Array:
    """The transpose of `output` in its weight."""
    window, groups = geometry.window, geometry.groups
    if 1 < groups == x.shape[-1] == y.shape[-1]:
        y = stored(y)
        return jnp.stack(_feature_sums([tap * y for tap in _taps(x, window)])).reshape(
            *window.size, 1, groups
        )
    if groups > 1:
        return _per_group(partial(_patch_weight_gradient, window=window), x, y, groups)
    if geometry.suits_patches(len(x), x.shape[-1]):
        return _patch_weight_gradient(x, y, window)
    # Slide `y` over `x`, with the batch as the features. JAX's own rule says the same with another order of
    # axes, for which XLA has no fast code inside a loop: it is a hundred times slower in a `Stack`.
    sliding = Window(window.spatial(y), window.dilation, window.padding, window.stride)
    gradient = _dense(jnp.swapaxes(stored(x), 0, -1), jnp.moveaxis(y, 0, -2), sliding, geometry.sharded)
    return jnp.moveaxis(gradient[(slice(None), *map(slice, window.size))], 0, -2)


def _dense(x: jax.Array, weight: jax.Array, window: Window, sharded: bool) -> jax.Array:
    """XLA's convolution, given shapes that it is fast on."""
    if any(length < size for length, size in zip(window.spatial(x), window.size, strict=True)):
        # XLA would swap the input with the longer kernel, and then find no fast code.
        x, window = lax.optimization_barrier(padded(x, window)), window._replace(padding="valid")
    if not tuned_for_old_cpu() or sharded or window.stride[-1] > 1 or window.rank != 2:
        return conv_plain.output(x, weight, window, 1)

    # JAX 0.10 shares a convolution between threads only along a long last spatial axis, so weave the batch into it.
    batch, height, width, features = x.shape
    rows, (before, after) = window.pads((height, width))
    woven = jnp.moveaxis(x, 0, 2).reshape(1, height, width * batch, features)
    wide = window._replace(
        padding=(rows, (before * batch, after * batch)),
        dilation=(window.dilation[0], window.dilation[1] * batch),
    )
    y = conv_plain.output(woven, weight, wide, 1)
    return jnp.moveaxis(y.reshape(*window.outputs((height, width)), batch, y.shape[-1]), 2, 0)


def _taps(x: jax.Array, window: Window) -> list[jax.Array]:
    return taps(stored(padded(x, window)), window._replace(padding="valid"))


def _patches(x: jax.Array, window: Window) -> jax.Array:
    """A matrix with one row for each output position, which holds all that its window sees."""
    if math.prod(window.size) == 1:
        return one_batch_axis(taps(x, window)[0], 1)
    if x.shape[-1] == 1:
        # Whole planes copy faster than single values, and the product absorbs the transpose.
        planes = jnp.stack(_taps(x, window))
        return lax.optimization_barrier(planes.reshape(len(planes), -1)).T
    if x.shape[-1] < 8:  # An axis at a time copies longer runs.
        for axis in reversed(range(window.rank)):
            x = jnp.concatenate(_taps(x, window.along(axis)), -1)
        return one_batch_axis(x, 1)
    return one_batch_axis(jnp.concatenate(_taps(x, window), -1), 1)


def _patch_output(x: jax.Array, weight: jax.Array, window: Window) -> jax.Array:
    y = _patches(x, window) @ one_batch_axis(weight, 1)
    return y.reshape(len(x), *window.outputs(window.spatial(x)), weight.shape[-1])


def _patch_input_gradient(
    y: jax.Array, weight: jax.Array, window: Window, lengths: tuple[int, ...]
) -> jax.Array:
    patches = (one_batch_axis(y, 1) @ one_batch_axis(weight, 1).T).reshape(*y.shape[:-1], -1)
    return scatter_taps(jnp.split(patches, math.prod(window.size), -1), window, lengths)


def _patch_weight_gradient(x: jax.Array, y: jax.Array, window: Window) -> jax.Array:
    count = math.prod(window.size)
    if count > 1 and math.prod(y.shape[:-1]) * count * x.shape[-1] > _CACHED_PATCHES:
        # Make the patches again. XLA would keep the forward pass's, which are `count` times the size of `x`.
        y = stored(y)
        x = stored(x, after=y)
    return (_patches(x, window).T @ one_batch_axis(y, 1)).reshape(*window.size, x.shape[-1], y.shape[-1])


def _per_group(fn: partial[jax.Array], a: jax.Array, b: jax.Array, groups: int) -> jax.Array:
    """`fn` on each group of the last axes of `a` and `b`, with the results side by side."""
    a, b = (array.reshape(*array.shape[:-1], groups, -1) for array in (a, b))
    results = jax.vmap(fn, out_axes=-2)(jnp.moveaxis(a, -2, 0), jnp.moveaxis(b, -2, 0))
    return results.reshape(*results.shape[:-2], -1)


def _feature_sums(terms: list[jax.Array]) -> list[jax.Array]:
    """Each of the like-shaped `terms`, summed over all axes but the last, in one pass over memory.

    XLA stores each term before it sums it, unless one variadic reduction takes them all. That is vectorised only
    if it is short enough to unroll, so it shrinks the terms up to eightfold and plain sums do the rest.
    """
    shape = terms[0].shape
    size, axis = max(
        (size, axis) for axis, n in enumerate(shape[:-1]) for size in range(1, 9) if n % size == 0
    )
    blocks = [term.reshape(*shape[:axis], -1, size, *shape[axis + 1 :]) for term in terms]
    zeros = [np.zeros((), term.dtype) for term in terms]
    partial_sums = lax.reduce(blocks, zeros, lambda a, b: list(map(lax.add, a, b)), (axis + 1,))
    return [term.sum(range(len(shape) - 1)) for term in partial_sums]
