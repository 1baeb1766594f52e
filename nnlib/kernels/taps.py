"""A sliding window as shifted slices ("taps") of its input, which XLA's CPU backend vectorises well."""

import itertools
from typing import Any

import jax
import numpy as np
from jax import lax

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
