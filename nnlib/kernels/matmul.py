"""A product of rows with a weight, whose weight gradient is fast on the CPUs of every JAX."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from nnlib.kernels.arrays import suits_cpu_forms
from nnlib.kernels.dispatch import tuned_for_old_cpu
from nnlib.kernels.fusion import stored

_LARGE = 2**22  # Multiplications. Below this, the transposition costs more than it gains.


def matmul(rows: jax.Array, weight: jax.Array) -> jax.Array:
    """`rows @ weight`."""
    return _transposing(rows, weight) if _transposing_pays(rows, weight) else jnp.matmul(rows, weight)


def weight_gradient(rows: jax.Array, slopes: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    """`rows.T @ slopes`, summed in `dtype`."""
    product = partial(jnp.matmul, preferred_element_type=dtype)
    if not _transposing_pays(rows, slopes):
        return product(rows.T, slopes)
    if rows.size > slopes.size + rows.shape[1] * slopes.shape[1]:  # Transpose the fewest values.
        return _columns(product(_columns(slopes), rows))
    return product(_columns(rows), slopes)


def _transposing_pays(rows: jax.Array, other: jax.Array) -> bool:
    """JAX 0.10 has its fastest code only for products that contract the last axis of their first operand."""
    return tuned_for_old_cpu() and suits_cpu_forms(rows) and rows.size * other.shape[1] >= _LARGE


def _columns(rows: jax.Array) -> jax.Array:
    return stored(stored(rows).T)


@jax.custom_jvp
def _transposing(rows: jax.Array, weight: jax.Array) -> jax.Array:
    return rows @ weight


@partial(_transposing.defjvp, symbolic_zeros=True)
def _transposing_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (rows, weight), (d_rows, d_weight) = primals, tangents
    terms = [] if isinstance(d_rows, SymbolicZero) else [d_rows @ weight]
    if not isinstance(d_weight, SymbolicZero):
        # Reverse mode transposes this again, which gives `weight_gradient` as it is written.
        slopes = jax.typeof(rows @ weight)
        terms += jax.linear_transpose(partial(weight_gradient, rows), slopes)(d_weight)
    return rows @ weight, sum(terms[1:], terms[0])
