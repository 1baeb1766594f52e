"""Dropout of elements, of channels and of whole examples."""

from typing import Any

import jax

from nnlib.core import Module, next_key
from nnlib.kernels.dropout import dropout
from nnlib.layers.checks import check_input, check_number, check_size


class Dropout(Module):
    """In training mode, zero each element with probability `rate` and divide the rest by `1 - rate`.

    It draws a key, so call it through `nn.apply` or an `Optimizer`. In eval mode, or at rate 0, it returns `x`.

    >>> y, _ = nn.apply(nn.Dropout(0.5), jnp.ones(100), rng=0)
    >>> sorted(set(y.tolist()))
    [0.0, 2.0]
    """

    def __init__(self, rate: float) -> None:
        self.rate = check_number(self, "rate", rate, 0, 1)

    def __call__(self, x: jax.Array) -> jax.Array:
        return _drop(self, x, ())


class ChannelDropout(Module):
    """`Dropout` that zeroes whole channels of `(..., *spatial, features)`, separately for each example.

    `spatial_dims=2` is PyTorch's `Dropout2d`.

    >>> y, _ = nn.apply(nn.ChannelDropout(0.5, spatial_dims=2), jnp.ones((3, 3, 8)), rng=0)
    >>> bool((y == y[:1, :1]).all())
    True
    """

    def __init__(self, rate: float, *, spatial_dims: int) -> None:
        self.rate = check_number(self, "rate", rate, 0, 1)
        self.spatial_dims = check_size(self, "spatial_dims", spatial_dims)

    def __call__(self, x: jax.Array) -> jax.Array:
        check_input(self, x, spatial_dims=self.spatial_dims)
        return _drop(self, x, tuple(range(-self.spatial_dims - 1, -1)))


class StochasticDepth(Module):
    """`Dropout` that zeroes whole examples `(*spatial, features)`. Put it at the end of a residual branch.

    `spatial_dims` says where the batch axes end: 0 for vectors, 1 for sequences and 2 for images.

    >>> y, _ = nn.apply(nn.StochasticDepth(0.5, spatial_dims=1), jnp.ones((8, 5, 4)), rng=0)
    >>> bool((y == y[:, :1, :1]).all())
    True
    """

    def __init__(self, rate: float, *, spatial_dims: int) -> None:
        self.rate = check_number(self, "rate", rate, 0, 1)
        self.spatial_dims = check_size(self, "spatial_dims", spatial_dims, minimum=0)

    def __call__(self, x: jax.Array) -> jax.Array:
        check_input(self, x, spatial_dims=self.spatial_dims)
        return _drop(self, x, tuple(range(-self.spatial_dims - 1, 0)))


def _drop(layer: Any, x: jax.Array, shared_axes: tuple[int, ...]) -> jax.Array:
    # The rate is checked again because `nn.replace` is the way to change it.
    if not layer.training or check_number(layer, "rate", layer.rate, 0, 1) == 0:
        return x
    return dropout(x, next_key(), layer.rate, shared_axes)
