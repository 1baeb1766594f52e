"""A product of rows with a weight, whose weight gradient is fast on the CPUs of every JAX."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from nnlib.kernels.arrays import suits_cpu_forms
from nnlib.kernels.fusion import stored

_LARGE = 2**22  # Multiplications. Below this, the transposition costs more than it gains.


def matmul(rows: jax.Array, weight: jax.Array) -> jax.Array:
    """`rows @ weight`."""
    return _keeping_columns(rows, weight) if _transposing_pays(rows, weight) else jnp.matmul(rows, weight)


def weight_gradient(rows: jax.Array, slopes: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    """`rows.T @ slopes`, summed in `dtype`."""
    columns = _columns(rows) if _transposing_pays(rows, slopes) else rows.T
    return jnp.matmul(columns, slopes, preferred_element_type=dtype)


def _transposing_pays(rows: jax.Array, other: jax.Array) -> bool:
    """JAX 0.10 has its fastest code only for products that contract the last axis of their first operand."""
    return jax.__version_info__ < (0, 11) and suits_cpu_forms(rows) and rows.size * other.shape[1] >= _LARGE


def _columns(rows: jax.Array) -> jax.Array:
    return stored(stored(rows).T)


@jax.custom_jvp
def _keeping_columns(rows: jax.Array, weight: jax.Array) -> jax.Array:
    return rows @ weight


def _jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """The backward pass keeps the transpose of `rows`."""
    (rows, weight), (d_rows, d_weight) = primals, tangents
    terms = [] if isinstance(d_rows, SymbolicZero) else [d_rows @ weight]
    if not isinstance(d_weight, SymbolicZero):
        terms.append(lax.dot_general(_columns(rows), d_weight, (((0,), (0,)), ((), ()))))
    return rows @ weight, sum(terms[1:], terms[0])


_keeping_columns.defjvp(_jvp, symbolic_zeros=True)
