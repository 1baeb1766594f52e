"""Upsampling."""

from collections.abc import Sequence

import jax

from nnlib.core import Module, label
from nnlib.kernels.resize import resize
from nnlib.layers.checks import check_choice, check_input, check_sizes


class Upsample(Module):
    """Resample the spatial axes of `(..., *spatial, features)` by whole factors, or to any `size`.

    Give `scale_factor` or `size`, as a tuple with one entry per spatial axis. `mode` is `"nearest"`, `"linear"` or
    `"cubic"` at any rank. The results are those of PyTorch's `interpolate`, with its `align_corners` and no
    antialiasing; `jax.image.resize` has another cubic and rounds `"nearest"` differently.

    >>> nn.Upsample((2,), mode="linear")(jnp.array([[0.0], [4.0]])).tolist()
    [[0.0], [1.0], [3.0], [4.0]]
    """

    def __init__(
        self,
        scale_factor: Sequence[int] | None = None,
        *,
        size: Sequence[int] | None = None,
        mode: str = "nearest",
        align_corners: bool = False,
    ) -> None:
        if (scale_factor is None) == (size is None):
            raise ValueError(
                f"{label(self)} takes exactly one of scale_factor and size, as in Upsample((2, 2))."
            )
        if align_corners and mode == "nearest":
            raise ValueError(f"{label(self)}: align_corners needs mode='linear' or mode='cubic'.")
        self.scale_factor = None if scale_factor is None else check_sizes(self, "scale_factor", scale_factor)
        self.size = None if size is None else check_sizes(self, "size", size)
        self.mode = check_choice(self, "mode", mode, ("nearest", "linear", "cubic"))
        self.align_corners = align_corners

    def __call__(self, x: jax.Array) -> jax.Array:
        given = self.size or self.scale_factor or ()
        check_input(self, x, spatial_dims=len(given))
        lengths = x.shape[-len(given) - 1 : -1]
        sizes = self.size or tuple(length * factor for length, factor in zip(lengths, given, strict=True))
        return resize(x, sizes, self.mode, self.align_corners)
