"""One step of an LSTM, a GRU or a plain RNN, with PyTorch's gates in PyTorch's order."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnlib.kernels.arrays import trailing

State = tuple[jax.Array, ...]  # the hidden state first
Update = Callable[[jax.Array, Any, State], State]  # (gates, side input, state) -> state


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


def gate_sums(drive: jax.Array, state: State, weight: jax.Array, bias: jax.Array) -> jax.Array:
    """The gates before their activations."""
    return drive + through(state[0], weight) + trailing(bias, drive)


def through(hidden: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.matmul(hidden.astype(weight.dtype), weight, preferred_element_type=hidden.dtype)


def activate(kind: str, sums: jax.Array) -> jax.Array:
    names = _KINDS[kind][0]
    parts = zip(names, jnp.split(sums, len(names), -1), strict=True)
    return jnp.concatenate([getattr(jax.nn, name)(part) for name, part in parts], -1)


def advance(kind: str, active: Any, gates: jax.Array, side: Any, state: State) -> State:
    new = _KINDS[kind][1](gates, side, state)
    return new if active is None else jax.tree.map(partial(jnp.where, active), new, state)


def _columns(kind: str, name: str, gates: jax.Array) -> np.ndarray:
    """Which columns of `gates` have the activation `name`, as a row of ones and zeros."""
    names = np.array([_KINDS[kind][0]])
    return np.repeat(names == name, gates.shape[-1] // names.size, -1).astype(gates.dtype)


def activate_at_once(kind: str, sums: jax.Array) -> jax.Array:
    """`activate` as one pass, which XLA vectorises, from `sigmoid(z) = (1 + tanh(z / 2)) / 2`."""
    if kind == "relu":
        return jax.nn.relu(sums)
    half = _columns(kind, "sigmoid", sums) / 2
    gates = half + (1 - half) * jnp.tanh((1 - half) * sums)
    return jnp.where(_columns(kind, "identity", sums), sums, gates) if kind == "gru" else gates


def slopes(kind: str, gates: jax.Array) -> jax.Array:
    """The activations' derivatives, from their values."""
    if kind == "relu":
        return (gates > 0).astype(gates.dtype)
    slopes = (1 - gates) * (gates + _columns(kind, "tanh", gates))
    return jnp.where(_columns(kind, "identity", gates), 1, slopes) if kind == "gru" else slopes
