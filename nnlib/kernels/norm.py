"""Normalisation. Statistics are computed in at least float32, and the variance about the mean."""

import math
from collections.abc import Hashable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from nnlib.kernels.arrays import compute_type, trailing, widened
from nnlib.kernels.sharding import joined, partitioned, spec_of

Optional = jax.Array | None


@partial(jax.jit, static_argnums=(3, 4, 5))
def layer_norm(
    x: jax.Array,
    weight: Optional,
    bias: Optional,
    eps: float = 1e-5,
    axes: int = 1,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """Standardise over the last `axes` axes, then scale and shift."""

    def normalise(x: jax.Array, weight: Optional, bias: Optional) -> jax.Array:
        y = _standardise(widened(x), tuple(range(x.ndim - axes, x.ndim)), eps)
        return _affine(y, weight, bias, compute_type(dtype, x, weight, bias))

    return partitioned(normalise, joined(*spec_of(x)), x, weight, bias)


@partial(jax.jit, static_argnums=(2, 3, 4))
def rms_norm(
    x: jax.Array, weight: Optional, eps: float = 1e-5, axes: int = 1, dtype: DTypeLike | None = None
) -> jax.Array:
    """Divide by the root mean square over the last `axes` axes, then scale."""

    def normalise(x: jax.Array, weight: Optional) -> jax.Array:
        y = _unit_rms(widened(x), tuple(range(x.ndim - axes, x.ndim)), eps)
        return _affine(y, weight, None, compute_type(dtype, x, weight))

    return partitioned(normalise, joined(*spec_of(x)), x, weight)


@partial(jax.jit, static_argnums=(3, 4, 5, 6))
def group_norm(
    x: jax.Array,
    weight: Optional,
    bias: Optional,
    groups: int,
    rank: int,
    eps: float,
    dtype: DTypeLike | None,
) -> jax.Array:
    """Standardise each group of features over itself and the `rank` spatial axes, then scale and shift."""

    def normalise(x: jax.Array, weight: Optional, bias: Optional) -> jax.Array:
        grouped = widened(x).reshape(*x.shape[:-1], groups, x.shape[-1] // groups)
        y = _standardise(grouped, (*range(x.ndim - rank - 1, x.ndim - 1), x.ndim), eps)
        return _affine(y.reshape(x.shape), weight, bias, compute_type(dtype, x, weight, bias))

    return partitioned(normalise, joined(*spec_of(x)), x, weight, bias)


@partial(jax.jit, static_argnums=(6, 7))
def batch_norm_eval(
    x: jax.Array,
    weight: Optional,
    bias: Optional,
    mean: jax.Array,
    var: jax.Array,
    mask: Optional = None,
    eps: float = 1e-5,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """Standardise each feature with the given statistics, then scale and shift."""

    def normalise(
        x: jax.Array, weight: Optional, bias: Optional, mean: jax.Array, var: jax.Array, mask: Optional
    ) -> jax.Array:
        wide = _masked(widened(x), mask)
        y = (wide - trailing(mean, wide)) * lax.rsqrt(trailing(var, wide) + eps)
        return _masked(_affine(y, weight, bias, compute_type(dtype, x, weight, bias)), mask)

    return partitioned(normalise, joined(*spec_of(x)), x, weight, bias, mean, var, mask)


@partial(jax.jit, static_argnums=(5, 6, 7, 8))
def batch_norm(
    x: jax.Array,
    weight: Optional,
    bias: Optional,
    running: tuple[jax.Array, jax.Array],
    mask: Optional,
    eps: float,
    momentum: float,
    axis_name: Hashable,
    dtype: DTypeLike | None,
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """Standardise each feature over all other axes. Also returns the new running mean and variance."""

    def total(values: Any) -> Any:
        return values if axis_name is None else lax.psum(values, axis_name)

    def normalise(x: jax.Array, weight: Optional, bias: Optional, running: Any, mask: Optional) -> Any:
        wide, axes = _masked(widened(x), mask), tuple(range(x.ndim - 1))
        count = total(math.prod(x.shape[:-1]) if mask is None else jnp.broadcast_to(mask, x.shape[:-1]).sum())
        count = jnp.asarray(count, wide.dtype)
        mean = total(wide.sum(axes)) / jnp.maximum(count, 1)
        centred = _masked(wide - trailing(mean, wide), mask)
        var = total(jnp.square(centred).sum(axes)) / jnp.maximum(count, 1)
        y = _affine(
            centred * trailing(lax.rsqrt(var + eps), wide), weight, bias, compute_type(dtype, x, weight, bias)
        )

        # A mask may leave too few values to estimate a variance from, and then nothing is learned.
        rate = jnp.where(count > 1, momentum, 0)
        seen = lax.stop_gradient((mean, var * count / jnp.maximum(count - 1, 1)))
        moved = [
            ((1 - rate) * old + rate * new).astype(old.dtype) for old, new in zip(running, seen, strict=True)
        ]
        return _masked(y, mask), tuple(moved)

    specs = joined(*spec_of(x)), tuple(joined(*spec_of(statistic)) for statistic in running)
    return partitioned(normalise, specs, x, weight, bias, running, mask)


def _masked(x: jax.Array, mask: Optional) -> jax.Array:
    return x if mask is None else jnp.where(mask[..., None], x, 0)


def _unit_rms(x: jax.Array, axes: tuple[int, ...], eps: float) -> jax.Array:
    return x * lax.rsqrt(jnp.square(x).mean(axes, keepdims=True) + eps)


def _standardise(x: jax.Array, axes: tuple[int, ...], eps: float) -> jax.Array:
    return _unit_rms(x - x.mean(axes, keepdims=True), axes, eps)


def _affine(y: jax.Array, weight: Optional, bias: Optional, dtype: DTypeLike) -> jax.Array:
    if weight is not None:
        y = y * trailing(weight, y)
    if bias is not None:
        y = y + trailing(bias, y)
    return y.astype(dtype)
