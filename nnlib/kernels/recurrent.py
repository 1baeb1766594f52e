"""Recurrent layers: the products with the input, masks and placement, around a loop over time."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnlib.kernels.arrays import compute_type, one_batch_axis, suits_cpu_forms, widened
from nnlib.kernels.gates import State, activate, advance, gate_sums
from nnlib.kernels.linear import linear
from nnlib.kernels.sharding import joined, partitioned, spec_of, vary_alike
from nnlib.kernels.time_loop import scan_plain, scan_tuned


class Weights(NamedTuple):
    weight_ih: jax.Array
    weight_hh: jax.Array
    bias_ih: jax.Array | None
    bias_hh: jax.Array | None


@partial(jax.jit, static_argnums=(0, 4))
def cell_step(
    kind: str, weights: Weights, x: jax.Array, state: State | None, dtype: DTypeLike | None
) -> State:
    """The state after one input `(..., features)`."""
    dtype = compute_type(dtype, x, *weights)

    def step(weights: Weights, x: jax.Array, state: State | None) -> State:
        drive, bias, side = _drive(kind, weights, x, dtype)
        state = _initial(kind, state, x.shape[:-1], drive.dtype, weights)
        gates = activate(kind, gate_sums(drive, state, weights.weight_hh.astype(dtype), bias))
        return tuple(part.astype(dtype) for part in advance(kind, None, gates, side, state))

    return partitioned(step, (joined(*spec_of(x)[:-1], None),) * _parts(kind), weights, x, state)


@partial(jax.jit, static_argnums=(0, 5, 6))
def recurrence(
    kind: str,
    weights: Weights,
    x: jax.Array,
    state: State | None,
    lengths: jax.Array | None,
    reverse: bool,
    dtype: DTypeLike | None,
) -> tuple[jax.Array, State]:
    """Every hidden state for `(..., time, features)`, and the last state. A length out of range gives NaN."""
    dtype = compute_type(dtype, x, *weights)
    *batch, time, _ = x.shape
    hidden = weights.weight_hh.shape[0]

    def run(weights: Weights, x: jax.Array, state: Any, lengths: Any) -> tuple[jax.Array, State]:
        x, state = one_batch_axis(x, 2).swapaxes(0, 1), jax.tree.map(lambda s: one_batch_axis(s, 1), state)
        active: Any = None
        if lengths is not None:
            lengths = lengths.reshape(1, -1, 1)
            active = jnp.arange(time)[:, None, None] < lengths
            x = jnp.where(active, x, 0)  # NaN in the padding would reach the gradients
        drive, bias, side = _drive(kind, weights, x, dtype)
        drive, bias, weight, *state = vary_alike(
            drive, bias, weights.weight_hh, *_initial(kind, state, drive.shape[1:2], drive.dtype, weights)
        )
        scan = scan_tuned if suits_cpu_forms(drive) else scan_plain
        y, state = scan(kind, reverse, weight.astype(dtype), bias, tuple(state), drive, side, active)
        if lengths is not None:
            is_valid = (lengths >= 0) & (lengths <= time)
            y = jnp.where(is_valid, jnp.where(active, y, 0), jnp.nan)
            state = [jnp.where(is_valid[0], part, jnp.nan) for part in state]
        state = tuple(part.reshape(*batch, hidden).astype(dtype) for part in state)
        return y.swapaxes(0, 1).reshape(*batch, time, hidden).astype(dtype), state

    spec = spec_of(x)[:-2]
    specs = joined(*spec, None, None), (joined(*spec, None),) * _parts(kind)
    return partitioned(run, specs, weights, x, state, lengths)


def _parts(kind: str) -> int:
    return 2 if kind == "lstm" else 1


def _initial(
    kind: str, state: State | None, batch: tuple[int, ...], dtype: DTypeLike, weights: Weights
) -> State:
    """The state in at least float32, since a cell adds up many small changes."""
    if state is None:
        return (jnp.zeros((*batch, weights.weight_hh.shape[0]), dtype),) * _parts(kind)
    return tuple(part.astype(dtype) for part in state)


def _drive(kind: str, weights: Weights, x: jax.Array, dtype: DTypeLike) -> tuple[jax.Array, jax.Array, Any]:
    """The input's share of the gates, a row of biases to add to it, and the update's side input."""
    early, late = (weights.bias_ih, None) if kind == "gru" else (None, weights.bias_ih)
    drive, side = widened(linear(x, weights.weight_ih, early, dtype)), None
    if kind == "gru":
        # The reset gate scales the hidden state's share of the candidate, but not the input's.
        drive, side = jnp.split(drive, [2 * weights.weight_hh.shape[0]], -1)
        drive = jnp.concatenate([drive, jnp.zeros_like(side)], -1)
    zeros = jnp.zeros(drive.shape[-1], drive.dtype)
    return drive, sum((b.astype(drive.dtype) for b in (late, weights.bias_hh) if b is not None), zeros), side
