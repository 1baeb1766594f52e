"""Convolutions of any rank."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnlib.core import KeyLike, Module, label
from nnlib.kernels.conv import conv, conv_transpose, transposed_lengths
from nnlib.layers.checks import (
    check_choice,
    check_dtype,
    check_groups,
    check_input,
    check_size,
    check_sizes,
    weight_shape,
)
from nnlib.layers.initial import Initializer, weight_and_bias
from nnlib.layers.windows import Padding, Sizes, layer_window, make_window, window_over


class Conv(Module):
    """Cross-correlation from `(..., *spatial, in_features)` to `(..., *spatial, out_features)`.

    `y[p] = bias + sum(x[p * stride + k * dilation] @ weight[k] for k in the kernel)`, on the padded input.
    `kernel_size` is a tuple, whose length is the number of spatial axes. `padding` is one of:

    - `"same"`: zeros, so that each length becomes `ceil(length / stride)`; an odd one goes at the end.
    - `"valid"`: none.
    - `"causal"`: zeros at the start only, so that no output sees a later input.
    - `"circular"`, `"reflect"`, `"replicate"`: PyTorch's `padding_mode`, by half the kernel on each side.
    - an int, or for each axis an int or a `(before, after)` pair: that many zeros.

    `weight` has shape `(*kernel_size, in_features // groups, out_features)`. It and `bias` start from
    U(-1/sqrt(fan_in), 1/sqrt(fan_in)), as in PyTorch, whose default padding is `"valid"`.

    >>> nn.Conv(3, 8, (3, 3), stride=2, key=0)(jnp.ones((2, 9, 9, 3))).shape
    (2, 5, 5, 8)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Sequence[int],
        *,
        key: KeyLike,
        stride: Sizes = 1,
        padding: Padding = "same",
        dilation: Sizes = 1,
        groups: int = 1,
        use_bias: bool = True,
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
    ) -> None:
        self.in_features = check_size(self, "in_features", in_features)
        self.out_features = check_size(self, "out_features", out_features)
        self.groups = check_groups(self, groups, in_features=in_features, out_features=out_features)
        window = make_window(self, kernel_size, stride, padding, dilation)
        self.kernel_size, self.stride, self.padding, self.dilation = window
        self.dtype = check_dtype(self, dtype)
        shape = (*window.size, self.in_features // self.groups, self.out_features)
        self.weight, self.bias = weight_and_bias(
            self,
            key,
            shape,
            (self.out_features,) if use_bias else None,
            fan_in=math.prod(shape[:-1]),
            weight_init=weight_init,
            bias_init=bias_init,
            param_dtype=param_dtype,
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        window = window_over(self, x, weight_shape(self, len(self.kernel_size) + 2)[-2] * self.groups)
        return conv(x, self.weight, self.bias, window, self.groups, self.dtype)


class ConvTranspose(Module):
    """The transpose of a `Conv`, from `(..., *spatial, in_features)` to `(..., *spatial, out_features)`.

    Each input position adds `weight[k] @ x[p]` to the output at `p * stride + k * dilation`. `padding` then trims:

    - `"same"`: both ends, so that each length becomes `length * stride`.
    - `"causal"`: the end, to the same length, so that no output sees a later input.
    - `"valid"`: nothing.
    - an int, or for each axis an int or a `(before, after)` pair: that many positions, as in PyTorch.

    `output_padding` lengthens the end of each axis, to choose among the lengths that a strided `Conv` maps to one.
    `weight` has shape `(*kernel_size, out_features // groups, in_features)`: it is the weight of the `Conv` that
    this layer transposes, as in PyTorch and unlike in Flax. It and `bias` start as that `Conv`'s would.

    >>> nn.ConvTranspose(8, 3, (4, 4), stride=2, key=0)(jnp.ones((2, 5, 5, 8))).shape
    (2, 10, 10, 3)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Sequence[int],
        *,
        key: KeyLike,
        stride: Sizes = 1,
        padding: Padding = "same",
        output_padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        use_bias: bool = True,
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
    ) -> None:
        self.in_features = check_size(self, "in_features", in_features)
        self.out_features = check_size(self, "out_features", out_features)
        self.groups = check_groups(self, groups, in_features=in_features, out_features=out_features)
        if isinstance(padding, str):
            check_choice(self, "padding", padding, ("same", "valid", "causal"))
        window = make_window(self, kernel_size, stride, padding, dilation)
        self.kernel_size, self.stride, self.padding, self.dilation = window
        self.output_padding = check_sizes(self, "output_padding", output_padding, window.rank, minimum=0)
        if any(
            extra >= max(s, d)
            for extra, s, d in zip(self.output_padding, self.stride, self.dilation, strict=True)
        ):
            raise ValueError(
                f"{label(self)}: output_padding {self.output_padding} must be below the stride {self.stride} "
                f"or the dilation {self.dilation} on each axis."
            )
        self.dtype = check_dtype(self, dtype)
        shape = (*window.size, self.out_features // self.groups, self.in_features)
        self.weight, self.bias = weight_and_bias(
            self,
            key,
            shape,
            (self.out_features,) if use_bias else None,
            fan_in=math.prod(shape[:-1]),
            weight_init=weight_init,
            bias_init=bias_init,
            param_dtype=param_dtype,
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        window = layer_window(self)
        check_input(self, x, weight_shape(self, window.rank + 2)[-1], window.rank)
        lengths, pads = transposed_lengths(window, window.spatial(x), self.output_padding)
        if any(isinstance(length, int) and length < 1 for length in lengths):
            raise ValueError(
                f"{label(self)}: padding {self.padding} trims away the whole output for an input of shape "
                f"{x.shape}. Use a larger input or less padding."
            )
        window = window._replace(padding=pads)
        return conv_transpose(x, self.weight, self.bias, window, self.groups, lengths, self.dtype)
