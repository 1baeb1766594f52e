"""Pooling of any rank."""

from collections.abc import Sequence

import jax

from nnlib.core import Module, label
from nnlib.kernels.pool import adaptive_avg_pool, adaptive_max_pool, avg_pool, max_pool
from nnlib.kernels.window import Window
from nnlib.layers.checks import check_input, check_sizes
from nnlib.layers.windows import Padding, Sizes, make_window, window_over


class MaxPool(Module):
    """The largest value in each window over the spatial axes of `(..., *spatial, features)`.

    `stride` defaults to `kernel_size`, and `padding` is as for `Conv`, with -inf in place of zeros. As in PyTorch,
    the first of equal values gets the whole gradient, and a NaN in a window is its result.

    >>> nn.MaxPool((2,))(jnp.array([[1.0], [4.0], [3.0], [2.0]])).tolist()
    [[4.0], [3.0]]
    """

    def __init__(
        self,
        kernel_size: Sequence[int],
        stride: Sizes | None = None,
        padding: Padding = "valid",
        *,
        dilation: Sizes = 1,
    ) -> None:
        window = _pool_window(self, kernel_size, stride, padding, dilation)
        self.kernel_size, self.stride, self.padding, self.dilation = window

    def __call__(self, x: jax.Array) -> jax.Array:
        return max_pool(x, window_over(self, x))


class AvgPool(Module):
    """The mean of each window over the spatial axes of `(..., *spatial, features)`.

    `stride` defaults to `kernel_size`, and `padding` is as for `Conv`. As in PyTorch, padded zeros count towards
    the mean unless `count_include_pad` is False.

    >>> nn.AvgPool((2,))(jnp.array([[1.0], [4.0], [3.0], [2.0]])).tolist()
    [[2.5], [2.5]]
    """

    def __init__(
        self,
        kernel_size: Sequence[int],
        stride: Sizes | None = None,
        padding: Padding = "valid",
        *,
        count_include_pad: bool = True,
    ) -> None:
        window = _pool_window(self, kernel_size, stride, padding, 1)
        self.kernel_size, self.stride, self.padding, self.dilation = window
        self.count_include_pad = count_include_pad

    def __call__(self, x: jax.Array) -> jax.Array:
        return avg_pool(x, window_over(self, x), self.count_include_pad)


class AdaptiveAvgPool(Module):
    """Means over windows chosen so that the result has shape `(..., *output_size, features)`.

    Of `n` windows on an axis, window `i` runs from `floor(i * length / n)` to `ceil((i + 1) * length / n)`, as in
    PyTorch. An `output_size` of ones is global average pooling.

    >>> nn.AdaptiveAvgPool((1, 1))(jnp.ones((2, 7, 5, 3))).shape
    (2, 1, 1, 3)
    """

    def __init__(self, output_size: Sequence[int]) -> None:
        self.output_size = check_sizes(self, "output_size", output_size)

    def __call__(self, x: jax.Array) -> jax.Array:
        check_input(self, x, spatial_dims=len(self.output_size))
        return adaptive_avg_pool(x, self.output_size)


class AdaptiveMaxPool(Module):
    """Maxima over the windows of `AdaptiveAvgPool`, giving shape `(..., *output_size, features)`.

    >>> nn.AdaptiveMaxPool((2,))(jnp.array([[1.0], [4.0], [3.0]])).tolist()
    [[4.0], [4.0]]
    """

    def __init__(self, output_size: Sequence[int]) -> None:
        self.output_size = check_sizes(self, "output_size", output_size)

    def __call__(self, x: jax.Array) -> jax.Array:
        check_input(self, x, spatial_dims=len(self.output_size))
        return adaptive_max_pool(x, self.output_size)


def _pool_window(
    layer: Module, kernel_size: Sequence[int], stride: Sizes | None, padding: Padding, dilation: Sizes
) -> Window:
    window = make_window(layer, kernel_size, kernel_size if stride is None else stride, padding, dilation)
    if not isinstance(window.padding, str) and any(
        max(pads) >= extent for pads, extent in zip(window.padding, window.extent, strict=True)
    ):
        raise ValueError(
            f"{label(layer)}: with padding {padding!r}, some windows would hold nothing but padding. "
            f"Pad by less than the window's span, {window.extent}."
        )
    return window
