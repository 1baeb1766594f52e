"""Recurrences over time: LSTM, GRU and the plain RNN, with PyTorch's gates in PyTorch's order."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from nnlib.kernels.arrays import compute_type, one_batch_axis, trailing, widened
from nnlib.kernels.dispatch import tuned_for
from nnlib.kernels.linear import linear
from nnlib.kernels.sharding import joined, partitioned, spec_of, vary_alike

State = tuple[jax.Array, ...]  # the hidden state first
Update = Callable[[jax.Array, Any, State], State]  # (gates, side input, state) -> state


class Weights(NamedTuple):
    weight_ih: jax.Array
    weight_hh: jax.Array
    bias_ih: jax.Array | None
    bias_hh: jax.Array | None


def _lstm(gates: jax.Array, _: None, state: State) -> State:
    write, forget, candidate, read = jnp.split(gates, 4, -1)
    cell = jax.nn.sigmoid(forget) * state[1] + jax.nn.sigmoid(write) * jnp.tanh(candidate)
    return jax.nn.sigmoid(read) * jnp.tanh(cell), cell


def _gru(gates: jax.Array, from_input: jax.Array, state: State) -> State:
    reset, keep, from_hidden = jnp.split(gates, 3, -1)
    candidate = jnp.tanh(from_input + jax.nn.sigmoid(reset) * from_hidden)
    return (candidate + jax.nn.sigmoid(keep) * (state[0] - candidate),)


def _tanh(gates: jax.Array, _: None, state: State) -> State:
    return (jnp.tanh(gates),)


def _relu(gates: jax.Array, _: None, state: State) -> State:
    return (jax.nn.relu(gates),)


_UPDATES: dict[str, Update] = {"lstm": _lstm, "gru": _gru, "tanh": _tanh, "relu": _relu}


@partial(jax.jit, static_argnums=(0, 4))
def cell_step(
    kind: str, weights: Weights, x: jax.Array, state: State | None, dtype: DTypeLike | None
) -> State:
    """The state after one input `(..., features)`."""
    dtype = compute_type(dtype, x, *weights)

    def step(weights: Weights, x: jax.Array, state: State | None) -> State:
        drive, side = _drive(kind, weights, x, dtype)
        state = _initial(kind, state, drive, weights)
        gates = drive + _through(state[0], weights.weight_hh.astype(dtype))
        return tuple(part.astype(dtype) for part in _UPDATES[kind](gates, side, state))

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
        active = None
        if lengths is not None:
            lengths = lengths.reshape(1, -1, 1)
            active = jnp.arange(time)[:, None, None] < lengths
            x = jnp.where(active, x, 0)  # NaN in the padding would reach the gradients
        drive, side = _drive(kind, weights, x, dtype)
        drive, weight, *state = vary_alike(
            drive, weights.weight_hh, *_initial(kind, state, drive[:1].sum(0), weights)
        )
        scan = _scan_tuned if tuned_for(jax.default_backend()) else _scan_plain
        y, state = scan(_UPDATES[kind], reverse, weight.astype(dtype), tuple(state), drive, side, active)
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


def _initial(kind: str, state: State | None, drive: jax.Array, weights: Weights) -> State:
    """The state in at least float32, since a cell adds up many small changes."""
    if state is None:
        return (jnp.zeros((*drive.shape[:-1], weights.weight_hh.shape[0]), drive.dtype),) * _parts(kind)
    return tuple(part.astype(drive.dtype) for part in state)


def _drive(kind: str, weights: Weights, x: jax.Array, dtype: DTypeLike) -> tuple[jax.Array, jax.Array | None]:
    """The part of the gates that does not depend on the state, and the update's side input."""
    drive, side = widened(linear(x, weights.weight_ih, weights.bias_ih, dtype)), None
    if kind == "gru":
        # The reset gate scales the hidden state's share of the candidate, but not the input's.
        drive, side = jnp.split(drive, [2 * weights.weight_hh.shape[0]], -1)
        drive = jnp.concatenate([drive, jnp.zeros_like(side)], -1)
    return drive if weights.bias_hh is None else drive + trailing(weights.bias_hh, drive), side


def _through(hidden: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.matmul(hidden.astype(weight.dtype), weight, preferred_element_type=hidden.dtype)


def _advance(update: Update, active: Any, gates: jax.Array, side: Any, state: State) -> State:
    new = update(gates, side, state)
    return new if active is None else tuple(map(partial(jnp.where, active), new, state))


def _scan_plain(update: Update, reverse: bool, weight: jax.Array, state: State, *inputs: Any) -> Any:
    def step(state: State, inputs: Any) -> tuple[State, jax.Array]:
        drive, side, active = inputs
        state = _advance(update, active, drive + _through(state[0], weight), side, state)
        return state, state[0]

    return lax.scan(step, state, inputs, reverse=reverse)[::-1]


_scan_tuned = jax.custom_jvp(_scan_plain, nondiff_argnums=(0, 1))


@_scan_tuned.defjvp
def _scan_jvp(update: Update, reverse: bool, primals: Any, tangents: Any) -> Any:
    """Keeps only gates and states, and moves the weight's share out of the loop into one large product."""
    weight, first, drive, side, active = primals
    d_weight, d_first, d_drive, d_side, _ = tangents

    def step(state: State, inputs: Any) -> Any:
        drive, side, active = inputs
        gates = drive + _through(state[0], weight)
        new = _advance(update, active, gates, side, state)
        return new, (new[0], gates, state)

    last, (y, gates, before) = lax.scan(step, first, (drive, side, active), reverse=reverse)
    d_drive = d_drive + _through(one_batch_axis(before[0], 1), d_weight).reshape(d_drive.shape)

    @partial(jax.checkpoint, prevent_cse=False)
    def d_step(d_state: State, inputs: Any) -> Any:
        gates, side, state, active, d_drive, d_side = inputs
        d_gates = d_drive + _through(d_state[0], weight)
        _, d_new = jax.jvp(
            partial(_advance, update, active), (gates, side, state), (d_gates, d_side, d_state)
        )
        return d_new, d_new[0]

    d_last, d_y = lax.scan(d_step, d_first, (gates, side, before, active, d_drive, d_side), reverse=reverse)
    return (y, last), (d_y, d_last)
