"""Checks of the options and inputs of layers that slide a window."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from nnlib.core import Module, label
from nnlib.kernels.window import PADDINGS, Pads, Window
from nnlib.layers.checks import check_choice, check_input, check_size, check_sizes

Sizes = int | Sequence[int]
Padding = str | int | Sequence[int | tuple[int, int]]


def make_window(layer: Module, kernel_size: Any, stride: Sizes, padding: Padding, dilation: Sizes) -> Window:
    """A layer's options, checked, and with one entry per spatial axis."""
    size = check_sizes(layer, "kernel_size", kernel_size)
    return Window(
        size,
        check_sizes(layer, "stride", stride, len(size)),
        _padding(layer, padding, len(size)),
        check_sizes(layer, "dilation", dilation, len(size)),
    )


def _padding(layer: Module, padding: Padding, rank: int) -> str | Pads:
    if isinstance(padding, str):
        return check_choice(layer, "padding", padding, PADDINGS)
    entries = padding if isinstance(padding, tuple | list) else [padding] * rank
    pairs = [entry if isinstance(entry, tuple | list) else (entry, entry) for entry in entries]
    if len(pairs) != rank or any(len(pair) != 2 for pair in pairs):
        raise ValueError(
            f"{label(layer)}: padding needs an int or a (before, after) pair for each of {rank} spatial axes, "
            f"got {padding!r}. For example: {((1, 2),) * rank}."
        )
    return tuple((check_size(layer, "padding", a, 0), check_size(layer, "padding", b, 0)) for a, b in pairs)


def window_over(layer: Any, x: Any, features: int | None = None) -> Window:
    """The window of `layer`, which must fit in `x`."""
    window = layer_window(layer)
    check_input(layer, x, features, len(window.size))
    if not _fits(window, x.shape):
        raise ValueError(
            f"{label(layer)}: a window spanning {window.extent} does not fit in the spatial axes "
            f"{window.spatial(x)} of an input of shape {x.shape}. Use a larger input or more padding."
        )
    return window


def layer_window(layer: Any) -> Window:
    """The window that the attributes of `layer` describe, also after `nn.replace` set one to a lone int."""
    options = layer.kernel_size, layer.stride, layer.padding, layer.dilation
    try:
        return _valid_window(*options)
    except (TypeError, ValueError):
        return make_window(layer, *options)  # Again with the layer, whose name belongs in the error.


@lru_cache(1024)
def _valid_window(*options: Any) -> Window:
    return make_window(Module(), *options)


@lru_cache(1024)
def _fits(window: Window, shape: tuple[int, ...]) -> bool:
    # An exporter's symbolic lengths cannot be compared.
    return all(n > 0 for n in window.outputs(shape[-window.rank - 1 : -1]) if isinstance(n, int))
