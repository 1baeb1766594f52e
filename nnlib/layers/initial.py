"""A layer's first weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnlib.core import KeyLike, Keys, Module, Param, label
from nnlib.core.kinds import as_array
from nnlib.kernels.random import random_normal, random_uniform
from nnlib.layers.checks import check_floating

Initializer = Callable[[jax.Array, tuple[int, ...], Any], jax.Array]


def uniform(bound: float) -> Initializer:
    """An initialiser for U(-bound, bound) that compiles once per shape."""
    return partial(random_uniform, bound=bound)


def normal(std: float) -> Initializer:
    """An initialiser for N(0, std**2) that compiles once per shape."""
    return partial(random_normal, std=std)


def parameter(
    layer: Module, init: Initializer, key: jax.Array, shape: tuple[int, ...], param_dtype: DTypeLike
) -> jax.Array:
    """A trainable array drawn from `init`, to assign to an attribute of `layer`."""
    dtype = check_floating(layer, "param_dtype", param_dtype)
    if not callable(init):
        raise TypeError(f"{label(layer)}: an initialiser is a function (key, shape, dtype), got {init!r}.")
    value = init(key, shape, dtype)
    if getattr(value, "shape", None) != shape:
        raise ValueError(
            f"{label(layer)}: the initialiser returned shape {getattr(value, 'shape', None)} for {shape}. "
            "Pass a function (key, shape, dtype), such as jax.nn.initializers.lecun_normal()."
        )
    return Param(jnp.asarray(as_array(value), dtype))


def constant(layer: Module, value: float, shape: tuple[int, ...], param_dtype: DTypeLike) -> jax.Array:
    """A trainable array filled with `value`."""
    return Param(jnp.full(shape, value, check_floating(layer, "param_dtype", param_dtype)))


def weight_and_bias(
    layer: Module,
    key: KeyLike,
    shape: tuple[int, ...],
    bias_shape: tuple[int, ...] | None,
    *,
    fan_in: int,
    weight_init: Initializer | None,
    bias_init: Initializer | None,
    param_dtype: DTypeLike,
) -> tuple[jax.Array, jax.Array | None]:
    """A weight and, given its shape, a bias: by default both U(-1/sqrt(fan_in), 1/sqrt(fan_in))."""
    keys, default = Keys(key), uniform(fan_in**-0.5)
    weight = parameter(layer, default if weight_init is None else weight_init, keys(), shape, param_dtype)
    if bias_shape is None:
        return weight, None
    return weight, parameter(
        layer, default if bias_init is None else bias_init, keys(), bias_shape, param_dtype
    )
