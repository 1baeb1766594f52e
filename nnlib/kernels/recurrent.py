"""Recurrences over time: LSTM, GRU and the plain RNN, with PyTorch's gates in PyTorch's order."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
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
    cell = forget * state[1] + write * candidate
    return read * jnp.tanh(cell), cell


def _gru(gates: jax.Array, from_input: jax.Array, state: State) -> State:
    reset, keep, from_hidden = jnp.split(gates, 3, -1)
    candidate = jnp.tanh(from_input + reset * from_hidden)
    return (candidate + keep * (state[0] - candidate),)


def _rnn(gates: jax.Array, _: None, state: State) -> State:
    return (gates,)


# Each kind's activation of each of its gates, and its update from the activated gates.
_KINDS: dict[str, tuple[tuple[str, ...], Update]] = {
    "lstm": (("sigmoid", "sigmoid", "tanh", "sigmoid"), _lstm),
    "gru": (("sigmoid", "sigmoid", "identity"), _gru),
    "tanh": (("tanh",), _rnn),
    "relu": (("relu",), _rnn),
}


@partial(jax.jit, static_argnums=(0, 4))
def cell_step(
    kind: str, weights: Weights, x: jax.Array, state: State | None, dtype: DTypeLike | None
) -> State:
    """The state after one input `(..., features)`."""
    dtype = compute_type(dtype, x, *weights)

    def step(weights: Weights, x: jax.Array, state: State | None) -> State:
        drive, bias, side = _drive(kind, weights, x, dtype)
        state = _initial(kind, state, x.shape[:-1], drive.dtype, weights)
        gates = _activate(kind, _sums(drive, state, weights.weight_hh.astype(dtype), bias))
        return tuple(part.astype(dtype) for part in _advance(kind, None, gates, side, state))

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
        scan = _scan_tuned if tuned_for("cpu") else _scan_plain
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


def _sums(drive: jax.Array, state: State, weight: jax.Array, bias: jax.Array) -> jax.Array:
    """The gates before their activations."""
    return drive + _through(state[0], weight) + trailing(bias, drive)


def _through(hidden: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.matmul(hidden.astype(weight.dtype), weight, preferred_element_type=hidden.dtype)


def _activate(kind: str, sums: jax.Array) -> jax.Array:
    names = _KINDS[kind][0]
    parts = zip(names, jnp.split(sums, len(names), -1), strict=True)
    return jnp.concatenate([getattr(jax.nn, name)(part) for name, part in parts], -1)


def _advance(kind: str, active: Any, gates: jax.Array, side: Any, state: State) -> State:
    new = _KINDS[kind][1](gates, side, state)
    return new if active is None else jax.tree.map(partial(jnp.where, active), new, state)


def _scan_plain(
    kind: str, reverse: bool, weight: jax.Array, bias: jax.Array, state: State, *inputs: Any
) -> Any:
    def step(state: State, inputs: Any) -> tuple[State, jax.Array]:
        drive, side, active = inputs
        state = _advance(kind, active, _activate(kind, _sums(drive, state, weight, bias)), side, state)
        return state, state[0]

    return lax.scan(step, state, inputs, reverse=reverse)[::-1]


def _columns(kind: str, name: str, gates: jax.Array) -> np.ndarray:
    """Which columns of `gates` have the activation `name`, as a row of ones and zeros."""
    names = np.array([_KINDS[kind][0]])
    return np.repeat(names == name, gates.shape[-1] // names.size, -1).astype(gates.dtype)


def _activate_at_once(kind: str, sums: jax.Array) -> jax.Array:
    """`_activate` as one pass, which XLA vectorises, from `sigmoid(z) = (1 + tanh(z / 2)) / 2`."""
    if kind == "relu":
        return jax.nn.relu(sums)
    half = _columns(kind, "sigmoid", sums) / 2
    gates = half + (1 - half) * jnp.tanh((1 - half) * sums)
    return jnp.where(_columns(kind, "identity", sums), sums, gates) if kind == "gru" else gates


def _slopes(kind: str, gates: jax.Array) -> jax.Array:
    """The activations' derivatives, from their values."""
    if kind == "relu":
        return (gates > 0).astype(gates.dtype)
    slopes = (1 - gates) * (gates + _columns(kind, "tanh", gates))
    return jnp.where(_columns(kind, "identity", gates), 1, slopes) if kind == "gru" else slopes


def _forward(kind: str, reverse: bool, weight: jax.Array, bias: jax.Array, state: State, *inputs: Any) -> Any:
    """The last state, and for each step its output, its gates and the state before it."""

    def step(state: State, inputs: Any) -> Any:
        drive, side, active = inputs
        gates = _activate_at_once(kind, _sums(drive, state, weight, bias))
        new = _advance(kind, active, gates, side, state)
        return new, (new[0], gates, state)

    return lax.scan(step, state, inputs, reverse=reverse)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _scan_tuned(kind: str, reverse: bool, *operands: Any) -> Any:
    last, (y, _, _) = _forward(kind, reverse, *operands)
    return y, last


@_scan_tuned.defjvp
def _scan_jvp(kind: str, reverse: bool, primals: Any, tangents: Any) -> Any:
    """Keeps only gates and states, and moves the weight's share out of the loop into one large product."""
    weight, *_, side, active = primals
    d_weight, d_bias, d_first, d_drive, d_side, _ = tangents
    last, (y, gates, before) = _forward(kind, reverse, *primals)
    d_drive = d_drive + _through(one_batch_axis(before[0], 1), d_weight).reshape(d_drive.shape)
    d_drive = d_drive + trailing(d_bias, d_drive)

    @partial(jax.checkpoint, prevent_cse=False)
    def step(d_state: State, inputs: Any) -> Any:
        gates, side, state, active, d_drive, d_side = inputs
        d_gates = _slopes(kind, gates) * (d_drive + _through(d_state[0], weight))
        _, d_new = jax.jvp(partial(_advance, kind, active), (gates, side, state), (d_gates, d_side, d_state))
        return d_new, d_new[0]

    d_last, d_y = lax.scan(step, d_first, (gates, side, before, active, d_drive, d_side), reverse=reverse)
    return (y, last), (d_y, d_last)
