"""A product of rows with a weight, whose backward pass is fast on the CPUs of every JAX.

JAX 0.10 has its fastest code only for products that contract the last axis of their first operand. It also copies
each weight before a step updates it, unless the weight's gradient waits for every product that reads the weight.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from nnlib.kernels.adjoint import linear_map
from nnlib.kernels.arrays import suits_cpu_forms
from nnlib.kernels.dispatch import tuned_for_old_cpu
from nnlib.kernels.fusion import stored
from nnlib.kernels.sharding import vary_alike

_LARGE = 2**22  # Multiplications. Below this, the tuned form costs more than it gains.


def matmul(rows: jax.Array, weight: jax.Array) -> jax.Array:
    """`rows @ weight`."""
    return _tuned(*vary_alike(rows, weight)) if _tuning_pays(rows, weight) else jnp.matmul(rows, weight)


def weight_gradient(rows: jax.Array, slopes: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    """`rows.T @ slopes`, summed in `dtype`."""
    product = partial(jnp.matmul, preferred_element_type=dtype)
    # With few rows, writing the result takes most of the time in either form.
    if not _tuning_pays(rows, slopes) or 2 * len(rows) < min(rows.shape[1], slopes.shape[1]):
        return product(rows.T, slopes)
    if rows.size > slopes.size + rows.shape[1] * slopes.shape[1]:  # Transpose the fewest values.
        return _columns(product(_columns(slopes), rows))
    return product(_columns(rows), slopes)


def _tuning_pays(rows: jax.Array, other: jax.Array) -> bool:
    return tuned_for_old_cpu() and suits_cpu_forms(rows) and rows.size * other.shape[1] >= _LARGE


def _columns(rows: jax.Array) -> jax.Array:
    return stored(stored(rows).T)


@jax.custom_jvp
def _tuned(rows: jax.Array, weight: jax.Array) -> jax.Array:
    return rows @ weight


@partial(_tuned.defjvp, symbolic_zeros=True)
def _tuned_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (rows, weight), (d_rows, d_weight) = primals, tangents
    y = rows @ weight
    if isinstance(d_weight, SymbolicZero):
        return y, d_rows @ weight
    if isinstance(d_rows, SymbolicZero):
        return y, linear_map(jnp.matmul, _pull_weight, rows, d_weight, like=y)
    return y, linear_map(_push, _pull, primals, tangents, like=y)


def _push(primals: Any, tangents: Any) -> jax.Array:
    return tangents[0] @ primals[1] + primals[0] @ tangents[1]


def _pull(primals: Any, slopes: jax.Array) -> tuple[jax.Array, jax.Array]:
    rows, weight = primals
    d_rows = slopes @ weight.T
    return d_rows, weight_gradient(stored(rows, after=d_rows), slopes)


def _pull_weight(rows: jax.Array, slopes: jax.Array) -> jax.Array:
    return weight_gradient(stored(rows, after=slopes), slopes)
