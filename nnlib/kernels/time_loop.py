"""A recurrence's loop over time, on arrays `(time, batch, features)`.

Each form takes `(kind, reverse, weight, bias, state, drive, side, active)`, and returns every hidden state and the
last state. The tuned one has a single array of the gates' size: the forward pass writes the gates over the drive,
and the backward pass their gradient over them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from nnlib.kernels.adjoint import linear_map
from nnlib.kernels.arrays import one_batch_axis, trailing
from nnlib.kernels.fusion import stored
from nnlib.kernels.gates import State, activate, activate_at_once, advance, gate_sums, slopes, through
from nnlib.kernels.matmul import weight_gradient


class _Record(NamedTuple):
    """What the derivatives need of the forward pass."""

    weight: jax.Array
    gates: jax.Array
    before: State  # each step's state
    side: Any
    active: Any


def scan_plain(
    kind: str, reverse: bool, weight: jax.Array, bias: jax.Array, state: State, *inputs: Any
) -> Any:
    def step(state: State, inputs: Any) -> tuple[State, jax.Array]:
        drive, side, active = inputs
        state = advance(kind, active, activate(kind, gate_sums(drive, state, weight, bias)), side, state)
        return state, state[0]

    return lax.scan(step, state, inputs, reverse=reverse)[::-1]


def _step(kind: str, weight: jax.Array, bias: jax.Array, state: State, drive: jax.Array, inputs: Any) -> Any:
    """The next state, the gates, and the output with the rest of the state that it came from."""
    side, active = inputs
    gates = stored(activate_at_once(kind, gate_sums(drive, state, weight, bias)))
    new = advance(kind, active, gates, side, state)
    return new, gates, (new[0], state[1:])


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def scan_tuned(
    kind: str, reverse: bool, weight: jax.Array, bias: jax.Array, first: State, *inputs: Any
) -> Any:
    def step(state: State, inputs: Any) -> Any:
        return _step(kind, weight, bias, state, inputs[0], inputs[1:])[::2]

    last, (y, _) = lax.scan(step, first, inputs, reverse=reverse)
    return y, last


@scan_tuned.defjvp
def _scan_jvp(kind: str, reverse: bool, primals: Any, tangents: Any) -> Any:
    weight, bias, first, drive, side, active = primals
    # Under vmap, JAX needs the lanes on the axis that `scan_tuned` has them on, so `y` is a scan's output here too.
    last, gates, (y, rest) = _overwriting(
        partial(_step, kind, weight, bias), first, drive, (side, active), reverse
    )
    hidden = jnp.concatenate([y[1:], first[0][None]] if reverse else [first[0][None], y[:-1]])
    record = _Record(weight, gates, (hidden, *rest), side, active)
    push, pull = partial(_push, kind, reverse), partial(_pull, kind, reverse)
    return (y, last), linear_map(push, pull, record, tangents[:-1], like=(y, last))


def _push(kind: str, reverse: bool, record: _Record, tangents: Any) -> Any:
    """The tangents of the outputs and of the last state."""
    d_weight, d_bias, d_first, d_drive, d_side = tangents
    d_drive = d_drive + through(one_batch_axis(record.before[0], 1), d_weight).reshape(d_drive.shape)
    d_drive = d_drive + trailing(d_bias, d_drive)

    def step(d_state: State, inputs: Any) -> Any:
        gates, state, side, active, d_drive, d_side = inputs
        d_gates = slopes(kind, gates) * (d_drive + through(d_state[0], record.weight))
        _, d_new = jax.jvp(partial(advance, kind, active), (gates, side, state), (d_gates, d_side, d_state))
        return d_new, d_new[0]

    return lax.scan(step, d_first, (*record[1:], d_drive, d_side), reverse=reverse)[::-1]


def _pull(kind: str, reverse: bool, record: _Record, cotangents: Any) -> Any:
    """The transpose of `_push`."""
    d_y, d_last = stored(cotangents[0]), cotangents[1]
    dtype, transposed = record.weight.dtype, stored(stored(record.weight, after=d_y).T)

    def step(d_state: State, gates: jax.Array, inputs: Any) -> Any:
        state, side, active, d_y = inputs
        # A loop that both slices and calls tanh is not vectorised.
        gates, side, state, d_hidden = jax.tree.map(stored, (gates, side, state, d_state[0] + d_y))
        _, back = jax.vjp(partial(advance, kind, active), gates, side, state)
        d_gates, d_side, d_state = back((d_hidden, *d_state[1:]))
        d_sums = stored(d_gates * slopes(kind, gates))
        return (d_state[0] + through(d_sums, transposed), *d_state[1:]), d_sums, d_side

    d_first, d_drive, d_side = _overwriting(step, d_last, record.gates, (*record[2:], d_y), not reverse)
    d_weight = weight_gradient(*(one_batch_axis(x, 1).astype(dtype) for x in (record.before[0], d_drive)))
    return d_weight, d_drive.sum((0, 1)), d_first, d_drive, d_side


def _overwriting(step: Callable[..., Any], state: State, rows: jax.Array, inputs: Any, reverse: bool) -> Any:
    """Scan `step(state, row, inputs) -> (state, row, outputs)`, and write each new row in the old one's place."""

    def body(carry: Any, inputs: Any) -> Any:
        (state, rows), (time, inputs) = carry, inputs
        state, row, outputs = step(state, lax.dynamic_index_in_dim(rows, time, keepdims=False), inputs)
        return (state, lax.dynamic_update_index_in_dim(rows, row, time, 0)), outputs

    (state, rows), outputs = lax.scan(body, (state, rows), (jnp.arange(len(rows)), inputs), reverse=reverse)
    return state, rows, outputs
