"""Type and shape rules that the kernels share."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from nnlib.kernels.dispatch import tuned_for


def suits_cpu_forms(x: jax.Array) -> bool:
    """Whether to trace a form that was tuned for CPUs and chosen by shape, which must be known and not empty."""
    return tuned_for("cpu") and all(isinstance(size, int) and size > 0 for size in x.shape)


def compute_type(dtype: DTypeLike | None, *arrays: jax.Array | None) -> np.dtype:
    """`dtype` if it is given, or else the floating type that the arrays promote to."""
    if dtype is not None:
        return jnp.dtype(dtype)
    return jnp.result_type(float, *(array for array in arrays if array is not None))


def widened(x: jax.Array, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """`x` in at least float32 and at least `dtype`, for statistics and long sums."""
    return x.astype(jnp.result_type(x.dtype, jnp.float32, dtype))


def trailing(values: jax.Array, like: jax.Array) -> jax.Array:
    """`values` in the type of `like`, with leading axes added so that it broadcasts over `like`'s last axes."""
    return jax.lax.expand_dims(values.astype(like.dtype), range(like.ndim - values.ndim))


def one_batch_axis(x: jax.Array, example_dims: int) -> jax.Array:
    """`x` with all but its last `example_dims` axes merged into one, which is added if there are none."""
    split = x.ndim - example_dims
    return x.reshape(math.prod(x.shape[:split]), *x.shape[split:])
