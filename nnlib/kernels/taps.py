"""A sliding window as shifted slices ("taps") of its input, which XLA's CPU backend vectorises well."""

import itertools
from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import numpy as np
from jax import lax

from nnlib.kernels.fusion import stored
from nnlib.kernels.window import Window

MAX_TAPS = 64  # Each tap is an operation to compile.


def padded(x: jax.Array, window: Window, fill: Any = 0) -> jax.Array:
    """`x` with the window's padding."""
    pads = window.pads(window.spatial(x))
    config = [(0, 0, 0)] * (x.ndim - window.rank - 1) + [(*pair, 0) for pair in pads] + [(0, 0, 0)]
    return lax.pad(x, np.array(fill, x.dtype), config) if any(map(any, pads)) else x


def offsets(window: Window) -> list[tuple[int, ...]]:
    """Where each tap lies in the window, in row-major order."""
    axes = zip(window.extent, window.dilation, strict=True)
    return list(itertools.product(*(range(0, extent, gap) for extent, gap in axes)))


def taps(x: jax.Array, window: Window, fill: Any = 0) -> list[jax.Array]:
    """For each of the window's `offsets`, the value that it sees at every output position."""
    outputs, first = window.outputs(window.spatial(x)), x.ndim - window.rank - 1
    x = padded(x, window, fill)
    strides = (1,) * first + (*window.stride, 1)
    slices = []
    for offset in offsets(window):
        stops = [a + (n - 1) * s + 1 for a, n, s in zip(offset, outputs, window.stride, strict=True)]
        slices.append(
            lax.slice(x, (0,) * first + (*offset, 0), (*x.shape[:first], *stops, x.shape[-1]), strides)
        )
    return slices


def scatter_taps(values: list[jax.Array], window: Window, lengths: tuple[int, ...]) -> jax.Array:
    """The transpose of `taps`: add each tap's values into an input whose spatial axes have these `lengths`."""
    first, pads = values[0].ndim - window.rank - 1, window.pads(lengths)
    terms = []
    for value, offset in zip(values, offsets(window), strict=True):
        axes = zip(offset, pads, window.spatial(value), window.stride, lengths, strict=True)
        spread = [(a - lo, length - (a - lo) - (n - 1) * s - 1, s - 1) for a, (lo, _), n, s, length in axes]
        terms.append(lax.pad(value, np.zeros((), value.dtype), [(0, 0, 0)] * first + spread + [(0, 0, 0)]))
    return sum(terms[1:], terms[0])


def gather_taps(
    term: Callable[..., jax.Array], arrays: list[jax.Array], window: Window, lengths: tuple[int, ...]
) -> jax.Array:
    """`scatter_taps` of `term(tap, *arrays)` for each tap's number, in one loop that XLA vectorises.

    Each input position reads the outputs that saw it. The positions within one stride read the same outputs
    through different taps, so `tap` is an array that broadcasts over them, with -1 where there is none.
    """
    batch, features = arrays[0].shape[: -window.rank - 1], arrays[0].shape[-1]
    counts = [-(-length // stride) for length, stride in zip(lengths, window.stride, strict=True)]
    before = np.array(window.pads(lengths))[:, 0]
    # Through a tap, output `t` sees the input `(t + shift) * stride + phase`.
    shifts, phases = np.divmod(np.array(offsets(window)) - before, window.stride)
    most, least = shifts.max(0), shifts.min(0)
    margins = tuple(zip(most.tolist(), (counts - least - window.spatial(arrays[0])).tolist(), strict=True))
    arrays = [stored(padded(x, window._replace(padding=margins))) for x in arrays]

    def blocks(outer: Any, inner: Any) -> tuple[int, ...]:
        return tuple(size for pair in np.broadcast(outer, inner) for size in map(int, pair))

    terms = []
    for shift in np.unique(shifts, axis=0):
        (numbers,) = (shifts == shift).all(1).nonzero()
        tap = np.full(window.stride, -1, np.int32)
        tap[tuple(phases[numbers].T)] = numbers
        seen = (..., *map(slice, most - shift, most - shift + counts), slice(None))
        parts = [x[seen].reshape(*batch, *blocks(counts, 1), features) for x in arrays]
        terms.append(term(tap.reshape(*[1] * len(batch), *blocks(1, window.stride), 1), *parts))
    total = stored(reduce(lax.add, terms)).reshape(*batch, *np.multiply(counts, window.stride), features)
    return total[(..., *map(slice, lengths), slice(None))]
