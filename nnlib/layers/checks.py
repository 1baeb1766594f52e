"""Checks of options and inputs, whose errors name the layer."""

import numbers
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from nnlib.core import Module, label


def check_floating(layer: Module, name: str, dtype: DTypeLike) -> np.dtype:
    try:
        if jnp.issubdtype(dtype, jnp.inexact) and dtype is not None:
            return jnp.dtype(dtype)
    except TypeError:
        pass
    raise TypeError(f"{label(layer)}: {name} must be a floating type such as jnp.bfloat16, got {dtype!r}.")


def check_dtype(layer: Module, dtype: DTypeLike | None) -> np.dtype | None:
    """The value for a layer's `dtype` attribute."""
    return None if dtype is None else check_floating(layer, "dtype", dtype)


def check_size(layer: Module, name: str, value: Any, minimum: int = 1) -> int:
    """`value` as an int, which must be at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{label(layer)}: {name} must be an integer of at least {minimum}, got {value!r}.")
    return int(value)


def check_sizes(
    layer: Module, name: str, values: Any, rank: int | None = None, minimum: int = 1
) -> tuple[int, ...]:
    """One int per spatial axis. A lone int serves for all `rank` axes; with no `rank`, the tuple gives it."""
    if not isinstance(values, tuple | list):
        if rank is not None:
            return (check_size(layer, name, values, minimum),) * rank
        raise TypeError(
            f"{label(layer)}: {name} must be a tuple with one entry per spatial axis, got {values!r}. "
            f"Write ({values},) for sequences or ({values}, {values}) for images."
        )
    if not values or rank not in (None, len(values)):
        raise ValueError(
            f"{label(layer)}: {name} must have one entry per spatial axis ({rank or 'at least 1'}), got {values!r}."
        )
    return tuple(check_size(layer, name, value, minimum) for value in values)


def check_groups(layer: Module, groups: Any, **features: int) -> int:
    """`groups` as an int, which must divide each of the named feature counts."""
    groups = check_size(layer, "groups", groups)
    for name, count in features.items():
        if count % groups:
            raise ValueError(
                f"{label(layer)}: groups={groups} does not divide {name}={count}. Choose one that does."
            )
    return groups


def check_number(layer: Module, name: str, value: Any, low: float = 0, high: float = float("inf")) -> float:
    """`value` as a float, which must lie in [low, high]."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not low <= float(value) <= high:
        raise ValueError(f"{label(layer)}: {name} must be a Python number in [{low}, {high}], got {value!r}.")
    return float(value)


def check_choice(layer: Module, name: str, value: Any, choices: Collection[Any]) -> Any:
    """`value`, which must be one of `choices`."""
    if value not in tuple(choices):
        raise ValueError(
            f"{label(layer)}: {name} must be one of {', '.join(map(repr, choices))}, got {value!r}."
        )
    return value


def check_input(layer: Module, x: Any, features: int | None = None, spatial_dims: int = 0) -> None:
    """Require an array of shape `(..., *spatial, features)`; any last axis will do if `features` is None."""
    shape = getattr(x, "shape", None)
    if shape is None:
        raise TypeError(f"{label(layer)} takes an array, got a {type(x).__name__}. Pass one array.")
    if len(shape) > spatial_dims and (features is None or shape[-1] == features):
        return
    spatial = f"{spatial_dims} spatial ax{'is' if spatial_dims == 1 else 'es'}, " if spatial_dims else ""
    if len(shape) <= spatial_dims:
        fix = "Add the missing axis, as in x[..., None]."
    elif features in shape:
        fix = "Features come last: move them there with jnp.moveaxis."
    else:
        fix = f"Build the layer for {shape[-1]} features, or change the input."
    raise ValueError(
        f"{label(layer)} expects shape (..., {spatial}{features or 'features'}), got {tuple(shape)}. {fix}"
    )


def weight_shape(layer: Any, ndim: int, name: str = "weight") -> tuple[int, ...]:
    """The shape of a weight. Inputs are checked against it, as under `shard_map` it is one shard's."""
    shape = getattr(layer, name).shape
    if len(shape) != ndim:
        raise ValueError(
            f"{label(layer)} needs a {name} with {ndim} axes, but has one of shape {shape}. "
            "Call an ensemble or a stack of layers through jax.vmap or nn.vmap."
        )
    return shape


def is_readable(array: jax.Array | np.ndarray) -> bool:
    """Whether this process can read all of the array's values now, to check them."""
    if isinstance(array, np.ndarray):
        return True
    return not isinstance(array, jax.core.Tracer) and array.is_fully_addressable
