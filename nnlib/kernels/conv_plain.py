"""A convolution and its input's gradient as XLA's own operation, on arrays with one batch axis."""

import jax
import jax.numpy as jnp
from jax import lax

from nnlib.kernels.window import Window


def output(x: jax.Array, weight: jax.Array, window: Window, groups: int) -> jax.Array:
    """Cross-correlate `x` with `weight`."""
    # By name, "same" also serves lengths that are symbolic.
    pads = "SAME" if window.padding == "same" else window.pads(window.spatial(x))
    return lax.conv_general_dilated(
        x, weight, window.stride, pads, None, window.dilation, _channels_last(window.rank), groups
    )


def input_gradient(
    y: jax.Array, weight: jax.Array, window: Window, groups: int, lengths: tuple[int, ...]
) -> jax.Array:
    """The transpose of `output` in its input, whose spatial axes have these `lengths`."""
    axes = zip(lengths, window.spatial(y), window.extent, window.stride, window.pads(lengths), strict=True)
    pads = [
        (extent - 1 - before, length + before - (outputs - 1) * stride - 1)
        for length, outputs, extent, stride, (before, _) in axes
    ]
    ones, layout = (1,) * window.rank, _channels_last(window.rank)
    mirrored = lax.rev(_swap_features(weight, groups), range(window.rank))
    return lax.conv_general_dilated(y, mirrored, ones, pads, window.stride, window.dilation, layout, groups)


def _swap_features(weight: jax.Array, groups: int) -> jax.Array:
    """The weight that maps each group's outputs back to its inputs."""
    *size, inputs, outputs = weight.shape
    if groups == 1:
        return jnp.swapaxes(weight, -1, -2)
    grouped = weight.reshape(*size, inputs, groups, outputs // groups)
    return jnp.swapaxes(grouped, -1, -3).reshape(*size, outputs // groups, groups * inputs)


def _channels_last(rank: int) -> lax.ConvDimensionNumbers:
    image = (0, rank + 1, *range(1, rank + 1))
    return lax.ConvDimensionNumbers(image, (rank + 1, rank, *range(rank)), image)
