"""Normalisation over features, groups of features and batches."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnlib.core import Buffer, Module, label
from nnlib.kernels.norm import batch_norm, batch_norm_eval, group_norm, layer_norm, rms_norm
from nnlib.layers.checks import (
    check_dtype,
    check_groups,
    check_input,
    check_number,
    check_size,
    check_sizes,
    weight_shape,
)
from nnlib.layers.initial import constant


class LayerNorm(Module):
    """`y = (x - mean) / sqrt(var + eps) * weight + bias`, with the statistics of the last axis.

    A tuple of `features` normalises that many last axes together. `weight` starts at one and `bias` at zero.
    `eps` is PyTorch's; Flax's is 1e-6.

    >>> nn.LayerNorm(2, eps=0)(jnp.array([1.0, 5.0])).tolist()
    [-1.0, 1.0]
    """

    def __init__(
        self,
        features: int | Sequence[int],
        *,
        eps: float = 1e-5,
        use_weight: bool = True,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
    ) -> None:
        self.features = _features(self, features)
        self.eps = check_number(self, "eps", eps)
        self.dtype = check_dtype(self, dtype)
        self.weight = constant(self, 1, _shape(self.features), param_dtype) if use_weight else None
        self.bias = constant(self, 0, _shape(self.features), param_dtype) if use_bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        return layer_norm(x, self.weight, self.bias, self.eps, _check_features(self, x), self.dtype)


class RMSNorm(Module):
    """`y = x / sqrt(mean(x**2) + eps) * weight`, with the mean of the last axis.

    A tuple of `features` normalises that many last axes together. `weight` starts at one. `eps` is that of the
    other norms, where PyTorch's default depends on the input's type.

    >>> nn.RMSNorm(2, eps=0)(jnp.array([-2.0, 2.0])).tolist()
    [-1.0, 1.0]
    """

    def __init__(
        self,
        features: int | Sequence[int],
        *,
        eps: float = 1e-5,
        use_weight: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
    ) -> None:
        self.features = _features(self, features)
        self.eps = check_number(self, "eps", eps)
        self.dtype = check_dtype(self, dtype)
        self.weight = constant(self, 1, _shape(self.features), param_dtype) if use_weight else None

    def __call__(self, x: jax.Array) -> jax.Array:
        return rms_norm(x, self.weight, self.eps, _check_features(self, x), self.dtype)


class GroupNorm(Module):
    """`y = (x - mean) / sqrt(var + eps) * weight + bias` on `(..., *spatial, features)`.

    The statistics are those of one example's `spatial_dims` spatial axes and one of `groups` runs of adjacent
    features. `weight` starts at one and `bias` at zero, one for each feature.

    >>> nn.GroupNorm(2, 6, spatial_dims=2)(jnp.ones((4, 5, 5, 6))).shape
    (4, 5, 5, 6)
    """

    def __init__(
        self,
        groups: int,
        features: int,
        *,
        spatial_dims: int,
        eps: float = 1e-5,
        use_weight: bool = True,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
    ) -> None:
        self.features = check_size(self, "features", features)
        self.groups = check_groups(self, groups, features=features)
        self.spatial_dims = check_size(self, "spatial_dims", spatial_dims, minimum=0)
        self.eps = check_number(self, "eps", eps)
        self.dtype = check_dtype(self, dtype)
        self.weight = constant(self, 1, (self.features,), param_dtype) if use_weight else None
        self.bias = constant(self, 0, (self.features,), param_dtype) if use_bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        _check_features(self, x, self.spatial_dims)
        if math.prod(x.shape[-self.spatial_dims - 1 :]) == self.groups:
            raise ValueError(
                f"{label(self)} has one value in each group for shape {x.shape}, so its output would ignore "
                "its input. Use a larger input or fewer groups."
            )
        return group_norm(x, self.weight, self.bias, self.groups, self.spatial_dims, self.eps, self.dtype)


class InstanceNorm(GroupNorm):
    """A `GroupNorm` with one group for each feature: each channel of each example is standardised on its own.

    As in PyTorch, it has no `weight` or `bias` unless asked, and no running statistics.

    >>> nn.InstanceNorm(1, spatial_dims=1, eps=0)(jnp.array([[1.0], [5.0]])).tolist()
    [[-1.0], [1.0]]
    """

    def __init__(
        self,
        features: int,
        *,
        spatial_dims: int,
        eps: float = 1e-5,
        use_weight: bool = False,
        use_bias: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
    ) -> None:
        super().__init__(
            features,
            features,
            spatial_dims=check_size(self, "spatial_dims", spatial_dims),
            eps=eps,
            use_weight=use_weight,
            use_bias=use_bias,
            dtype=dtype,
            param_dtype=param_dtype,
        )


class BatchNorm(Module):
    """`y = (x - mean) / sqrt(var + eps) * weight + bias`, with each feature's statistics over all other axes.

    In training mode it uses the batch's statistics, and moves the buffers `running_mean` and `running_var` towards
    them: `running = (1 - momentum) * running + momentum * new`, with the unbiased variance. That is PyTorch's
    `momentum`; Flax's is one minus it. In eval mode it uses the buffers, which are kept in at least float32.

    `axis_name`, one name or a tuple, takes in the batches along those axes of `vmap` or `shard_map`. Under `jax.jit`
    a sharded batch needs none. The call's boolean `mask`, of shape `x.shape[:-1]`, is True at the positions that
    count; the others give zeros. A mask that leaves fewer than two positions leaves the buffers as they were.

    >>> y, norm = nn.apply(nn.BatchNorm(1, momentum=0.5), jnp.array([[1.0], [5.0]]))
    >>> norm.running_mean.tolist(), norm.running_var.tolist()
    ([1.5], [4.5])
    """

    def __init__(
        self,
        features: int,
        *,
        eps: float = 1e-5,
        momentum: float = 0.1,
        axis_name: Hashable = None,
        use_weight: bool = True,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
    ) -> None:
        self.features = check_size(self, "features", features)
        self.eps = check_number(self, "eps", eps)
        self.momentum = check_number(self, "momentum", momentum, 0, 1)
        self.axis_name = tuple(axis_name) if isinstance(axis_name, list) else axis_name
        self.dtype = check_dtype(self, dtype)
        self.weight = constant(self, 1, (self.features,), param_dtype) if use_weight else None
        self.bias = constant(self, 0, (self.features,), param_dtype) if use_bias else None
        wide = jnp.promote_types(param_dtype, jnp.float32)
        self.running_mean = Buffer(jnp.zeros(self.features, wide))
        self.running_var = Buffer(jnp.ones(self.features, wide))

    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        _check_features(self, x)
        if mask is not None:
            _check_mask(self, mask, x)
        running = self.running_mean, self.running_var
        if not self.training:
            return batch_norm_eval(x, self.weight, self.bias, *running, mask, self.eps, self.dtype)
        _check_batch(self, x)
        y, (self.running_mean, self.running_var) = batch_norm(
            x, self.weight, self.bias, running, mask, self.eps, self.momentum, self.axis_name, self.dtype
        )
        return y


def _features(layer: Module, features: int | Sequence[int]) -> int | tuple[int, ...]:
    if isinstance(features, tuple | list):
        return check_sizes(layer, "features", features)
    return check_size(layer, "features", features)


def _shape(features: int | tuple[int, ...]) -> tuple[int, ...]:
    return features if isinstance(features, tuple) else (features,)


def _check_features(layer: Any, x: jax.Array, spatial_dims: int = 0) -> int:
    """Check the last axes of `x` against the layer's features, and return how many they are."""
    shape = _shape(layer.features)
    if layer.weight is not None:
        weight_shape(layer, len(shape))
    check_input(layer, x, shape[-1], spatial_dims)
    if x.shape[-len(shape) :] != shape:
        raise ValueError(f"{label(layer)} expects a shape that ends in {shape}, got {x.shape}.")
    if x.dtype.kind == "c":
        raise TypeError(
            f"{label(layer)} takes real inputs, got {x.dtype}. Normalise x.real and x.imag apart."
        )
    return len(shape)


def _check_mask(layer: BatchNorm, mask: jax.Array, x: jax.Array) -> None:
    wanted = x.shape[:-1]
    fits = mask.ndim == len(wanted) and all(m in (1, n) for m, n in zip(mask.shape, wanted, strict=True))
    if mask.dtype != bool or not fits:
        raise ValueError(
            f"{label(layer)} takes a boolean mask of shape {wanted}, where any axis may be 1; got {mask.dtype} "
            f"of shape {mask.shape}. Leave out the feature axis, and use True for the positions that count."
        )


def _check_batch(layer: BatchNorm, x: jax.Array) -> None:
    try:
        lanes = 1 if layer.axis_name is None else jax.lax.axis_size(layer.axis_name)
    except NameError:
        raise ValueError(
            f"{label(layer)} has axis_name={layer.axis_name!r}, but no enclosing vmap or shard_map has that axis. "
            "Name the axis there, or build the layer with no axis_name."
        ) from None
    if lanes * math.prod(x.shape[:-1]) in (0, 1):
        raise ValueError(
            f"{label(layer)} needs more than one value per feature in training mode, got shape {x.shape}. "
            "Pass a batch, use nn.eval_mode, or under vmap give the layer that axis_name."
        )
