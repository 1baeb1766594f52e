"""Float32 master weights for half-precision parameters."""

from typing import Any

import jax
import jax.numpy as jnp


def full_precision(dtype: Any) -> Any:
    """The dtype of a parameter's master weight, gradient and moments."""
    return jnp.dtype("float32") if jnp.finfo(dtype).bits < 32 else dtype


def cast(x: Any, dtype: Any) -> Any:
    """`x` in this dtype, also when it is abstract."""
    if x.dtype == dtype:
        return x
    return x.update(dtype=dtype) if isinstance(x, jax.ShapeDtypeStruct) else x.astype(dtype)


@jax.jit
def master_of(weight: jax.Array, master: jax.Array) -> jax.Array:
    """`master` wherever it still rounds to `weight`, and `weight` wherever that was edited."""
    # Compared as bits, since XLA may skip a rounding that is followed by floating-point arithmetic.
    bits = jnp.dtype(f"uint{8 * weight.dtype.itemsize}")
    is_kept = master.astype(weight.dtype).view(bits) == weight.view(bits)
    return jnp.where(is_kept, master, weight.astype(master.dtype))
