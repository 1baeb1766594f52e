"""Normalisation. Statistics are computed in at least float32, and the variance about the mean."""

import math
from collections.abc import Hashable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from nnlib.kernels.arrays import compute_type, suits_cpu_forms, trailing, widened
from nnlib.kernels.sharding import joined, partitioned, spec_of

Optional = jax.Array | None
Axes = tuple[int, ...]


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
    return _over_last_axes(x, weight, bias, eps, axes, dtype, centre=True)


@partial(jax.jit, static_argnums=(2, 3, 4))
def rms_norm(
    x: jax.Array, weight: Optional, eps: float = 1e-5, axes: int = 1, dtype: DTypeLike | None = None
) -> jax.Array:
    """Divide by the root mean square over the last `axes` axes, then scale."""
    return _over_last_axes(x, weight, None, eps, axes, dtype, centre=False)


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
    spatial = tuple(range(x.ndim - rank - 1, x.ndim - 1))

    def grouped(x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups)

    def group_mean(x: jax.Array) -> jax.Array:
        return jnp.repeat(grouped(x).mean(-1), x.shape[-1] // groups, -1)

    def normalise(x: jax.Array, weight: Optional, bias: Optional) -> jax.Array:
        if not suits_cpu_forms(x):
            y, _ = _standardise(grouped(x), (*spatial, x.ndim), eps, True)
            return _affine(y.reshape(x.shape), weight, bias)
        # Each channel's statistics first, as XLA is slow to reduce a short last axis.
        mean, var = _pooled(*_moments(x, spatial), group_mean)
        return _folded(x, mean, var, weight, bias, eps)

    dtype = compute_type(dtype, x, weight, bias)
    y = partitioned(normalise, joined(*spec_of(x)), widened(x, dtype), weight, bias)
    return y.astype(dtype)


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

    def normalise(x: jax.Array, weight: Optional, bias: Optional, running: Any, mask: Optional) -> jax.Array:
        mean, var = (trailing(statistic, x) for statistic in running)
        return _masked(_affine((_masked(x, mask) - mean) * lax.rsqrt(var + eps), weight, bias), mask)

    dtype = compute_type(dtype, x, weight, bias)
    y = partitioned(normalise, joined(*spec_of(x)), widened(x, dtype), weight, bias, (mean, var), mask)
    return y.astype(dtype)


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
    axes = tuple(range(x.ndim - 1))

    def total(values: Any) -> Any:
        return values if axis_name is None else lax.psum(values, axis_name)

    def normalise(x: jax.Array, weight: Optional, bias: Optional, running: Any, mask: Optional) -> Any:
        count = total(math.prod(x.shape[:-1]) if mask is None else jnp.broadcast_to(mask, x.shape[:-1]).sum())
        rate: float | jax.Array
        if suits_cpu_forms(x) and mask is None:
            mean, var = _moments(x, axes)
            if axis_name is not None:
                mean, var = _pooled(mean, var, partial(lax.pmean, axis_name=axis_name))
            y = _folded(x, mean, var, weight, bias, eps)
            rate, correction = momentum, count / (count - 1)
        else:
            count = jnp.asarray(count, x.dtype)
            mean = total(_masked(x, mask).sum(axes, keepdims=True)) / jnp.maximum(count, 1)
            centred = _masked(x - mean, mask)
            var = total(jnp.square(centred).sum(axes, keepdims=True)) / jnp.maximum(count, 1)
            y = _masked(_affine(centred * lax.rsqrt(var + eps), weight, bias), mask)
            # A mask may leave too few values to estimate a variance from, and then nothing is learned.
            rate, correction = jnp.where(count > 1, momentum, 0), count / jnp.maximum(count - 1, 1)

        def move(old: jax.Array, new: jax.Array) -> jax.Array:
            return ((1 - rate) * old + rate * lax.stop_gradient(new).reshape(old.shape)).astype(old.dtype)

        return y, (move(running[0], mean), move(running[1], var * correction))

    specs = joined(*spec_of(x)), tuple(joined(*spec_of(statistic)) for statistic in running)
    dtype = compute_type(dtype, x, weight, bias)
    y, running = partitioned(normalise, specs, widened(x, dtype), weight, bias, running, mask)
    return y.astype(dtype), running


def _over_last_axes(
    x: jax.Array,
    weight: Optional,
    bias: Optional,
    eps: float,
    count: int,
    dtype: DTypeLike | None,
    centre: bool,
) -> jax.Array:
    axes = tuple(range(x.ndim - count, x.ndim))

    def normalise(x: jax.Array, weight: Optional, bias: Optional) -> jax.Array:
        y = (
            _lean_standardise(x, axes, eps, centre)
            if suits_cpu_forms(x)
            else _standardise(x, axes, eps, centre)[0]
        )
        return _affine(y, weight, bias)

    dtype = compute_type(dtype, x, weight, bias)
    y = partitioned(normalise, joined(*spec_of(x)), widened(x, dtype), weight, bias)
    return y.astype(dtype)


def _standardise(x: jax.Array, axes: Axes, eps: float, centre: bool) -> tuple[jax.Array, jax.Array]:
    """`x`, less its mean if `centre`, at a mean square of one; and the factor that took it there."""
    if centre:
        x = x - x.mean(axes, keepdims=True)
    scale = lax.rsqrt(jnp.square(x).mean(axes, keepdims=True) + eps)
    return x * scale, scale


@partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def _lean_standardise(x: jax.Array, axes: Axes, eps: float, centre: bool) -> jax.Array:
    """`_standardise`, with a derivative that keeps one array of the size of `x` where JAX's keeps three."""
    return _standardise(x, axes, eps, centre)[0]


@_lean_standardise.defjvp
def _lean_standardise_jvp(axes: Axes, eps: float, centre: bool, primals: Any, tangents: Any) -> Any:
    (x,), (dx,) = primals, tangents
    y, scale = _standardise(x, axes, eps, centre)
    dx = dx * scale
    dy = dx - y * (y * dx).mean(axes, keepdims=True)
    return y, dy - dx.mean(axes, keepdims=True) if centre else dy


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _moments(x: jax.Array, axes: Axes) -> tuple[jax.Array, jax.Array]:
    """The mean and variance, with a derivative that keeps nothing of the size of `x` but `x`."""
    mean = x.mean(axes, keepdims=True)
    return mean, jnp.square(x - mean).mean(axes, keepdims=True)


@_moments.defjvp
def _moments_jvp(axes: Axes, primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> Any:
    (x,), (dx,) = primals, tangents
    mean, var = _moments(x, axes)
    dmean = dx.mean(axes, keepdims=True)
    return (mean, var), (dmean, 2 * ((x * dx).mean(axes, keepdims=True) - mean * dmean))


def _pooled(means: jax.Array, variances: jax.Array, average: Any) -> tuple[jax.Array, jax.Array]:
    """The mean and variance of the union of equal parts, over which `average` takes a mean."""
    mean = average(means)
    return mean, average(variances + jnp.square(means - mean))


def _folded(
    x: jax.Array, mean: jax.Array, var: jax.Array, weight: Optional, bias: Optional, eps: float
) -> jax.Array:
    """Standardise, scale and shift in one multiply-add, which XLA repeats in each consumer and never stores."""
    scale = _affine(lax.rsqrt(var + eps), weight, None)
    return x * scale + _affine(-mean * scale, None, bias)


def _affine(y: jax.Array, weight: Optional, bias: Optional) -> jax.Array:
    if weight is not None:
        y = y * trailing(weight, y)
    return y if bias is None else y + trailing(bias, y)


def _masked(x: jax.Array, mask: Optional) -> jax.Array:
    return x if mask is None else jnp.where(mask[..., None], x, 0)
