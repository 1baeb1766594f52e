"""Recurrent cells, and the layers that run them over time."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from nnlib.core import KeyLike, Keys, Module, label
from nnlib.kernels.gates import State
from nnlib.kernels.recurrent import Weights, cell_step, recurrence
from nnlib.layers.checks import check_choice, check_dtype, check_input, check_size, is_readable, weight_shape
from nnlib.layers.initial import Initializer, weight_and_bias
from nnlib.layers.tokens import check_kind


class LSTMState(NamedTuple):
    """An LSTM's state. `hidden` is also its output, and `cell` is its memory.

    >>> _, state = nn.LSTM(3, 4, key=0)(jnp.ones((5, 3)))
    >>> state.hidden.shape, state.cell.shape
    ((4,), (4,))
    """

    hidden: jax.Array
    cell: jax.Array


class _Cell(Module):
    _gates: ClassVar[int]

    def __init__(
        self,
        in_features: int,
        hidden: int,
        *,
        key: KeyLike,
        use_bias: bool = True,
        weight_init: Initializer | None = None,
        recurrent_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
    ) -> None:
        self.in_features = check_size(self, "in_features", in_features)
        self.hidden = check_size(self, "hidden", hidden)
        self.dtype = check_dtype(self, dtype)
        width = self._gates * self.hidden
        options: dict[str, Any] = {"fan_in": self.hidden, "bias_init": bias_init, "param_dtype": param_dtype}
        draw: Callable[..., Any] = partial(
            weight_and_bias, self, Keys(key), bias_shape=(width,) if use_bias else None, **options
        )
        self.weight_ih, self.bias_ih = draw((self.in_features, width), weight_init=weight_init)
        self.weight_hh, self.bias_hh = draw((self.hidden, width), weight_init=recurrent_init)

    def __call__(self, x: jax.Array, state: Any = None) -> tuple[jax.Array, Any]:
        check_input(self, x, self.in_features)
        parts = _unpack(self, self, state, (*x.shape[:-1], self.hidden))
        parts = cell_step(_kind(self), _weights(self), x, parts, self.dtype)
        return parts[0], _pack(parts)


class LSTMCell(_Cell):
    """One step of an LSTM: `(x, state=None) -> (output, state)`, where `state` is an `LSTMState`.

    With `i, f, g, o = split(x @ weight_ih + bias_ih + hidden @ weight_hh + bias_hh)`, the new `cell` is
    `sigmoid(f) * cell + sigmoid(i) * tanh(g)` and the new `hidden` is `sigmoid(o) * tanh(cell)`.
    No state means zeros. The weights are the transposes of PyTorch's and start as those do, from
    U(-1/sqrt(hidden), 1/sqrt(hidden)); `recurrent_init` is for `weight_hh`.

    >>> y, state = nn.LSTMCell(3, 4, key=0)(jnp.ones((2, 3)))
    >>> y.shape, state.cell.shape
    ((2, 4), (2, 4))
    """

    _gates = 4


class GRUCell(_Cell):
    """One step of a GRU: `(x, state=None) -> (output, state)`, where both results are the new hidden state.

    With `a = split(x @ weight_ih + bias_ih)` and `b = split(h @ weight_hh + bias_hh)` in three parts each,
    `r = sigmoid(a[0] + b[0])`, `z = sigmoid(a[1] + b[1])`, and the new `h` is
    `(1 - z) * tanh(a[2] + r * b[2]) + z * h`, as in PyTorch. Weights are as in `LSTMCell`.

    >>> nn.GRUCell(3, 4, key=0)(jnp.ones((2, 3)))[1].shape
    (2, 4)
    """

    _gates = 3


class RNNCell(_Cell):
    """One step of `h = tanh(x @ weight_ih + bias_ih + h @ weight_hh + bias_hh)`, called as `GRUCell` is.

    `nonlinearity` is "tanh" or "relu". Weights and other options are as in `LSTMCell`.

    >>> nn.RNNCell(3, 4, key=0, nonlinearity="relu")(jnp.ones((2, 3)))[1].shape
    (2, 4)
    """

    _gates = 1

    def __init__(
        self, in_features: int, hidden: int, *, key: KeyLike, nonlinearity: str = "tanh", **options: Any
    ) -> None:
        super().__init__(in_features, hidden, key=key, **options)
        self.nonlinearity = check_choice(self, "nonlinearity", nonlinearity, ("tanh", "relu"))


class _Recurrent(Module):
    _cell_type: ClassVar[Callable[..., _Cell]]

    def __init__(
        self,
        in_features: int,
        hidden: int,
        *,
        key: KeyLike,
        reverse: bool = False,
        bidirectional: bool = False,
        dtype: DTypeLike | None = None,
        **cell_options: Any,
    ) -> None:
        self.in_features = check_size(self, "in_features", in_features)
        self.hidden = check_size(self, "hidden", hidden)
        self.reverse = check_choice(self, "reverse", reverse, (False, True))
        self.dtype = check_dtype(self, dtype)
        if check_choice(self, "bidirectional", bidirectional, (False, True)) and reverse:
            raise ValueError(
                f"{label(self)}: a bidirectional layer already runs both ways. Drop reverse=True."
            )
        cell = partial(self._cell_type, in_features, hidden, key=Keys(key), dtype=dtype, **cell_options)
        self.cell = cell()
        self.reverse_cell = cell() if bidirectional else None

    def __call__(
        self, x: jax.Array, state: Any = None, *, lengths: jax.Array | None = None
    ) -> tuple[jax.Array, Any]:
        check_input(self, x, self.in_features, spatial_dims=1)
        lengths = _check_lengths(self, lengths, x.shape)
        width = self.hidden * (1 if self.reverse_cell is None else 2)
        parts = _unpack(self, self.cell, state, (*x.shape[:-2], width))

        def run(cell: _Cell, parts: State | None, reverse: bool) -> tuple[jax.Array, State]:
            dtype = cell.dtype if self.dtype is None else self.dtype
            return recurrence(_kind(cell), _weights(cell), x, parts, lengths, reverse, dtype)

        if self.reverse_cell is None:
            y, parts = run(self.cell, parts, self.reverse)
        else:
            forward = run(self.cell, jax.tree.map(lambda part: part[..., : self.hidden], parts), False)
            backward = run(
                self.reverse_cell, jax.tree.map(lambda part: part[..., self.hidden :], parts), True
            )
            y, parts = jax.tree.map(lambda *both: jnp.concatenate(both, -1), forward, backward)
        return y, _pack(parts)


class LSTM(_Recurrent):
    """An `LSTMCell`, kept in `cell`, over `(..., time, in_features)`: `(x, state=None) -> (outputs, state)`.

    `lengths` `(...)` gives each sequence's true length. Later steps output zeros and leave the state alone, and
    a `reverse` pass starts at each sequence's own end. A length outside 0 to `time` raises; under a JAX
    transform, that sequence is NaN.

    `bidirectional` adds a `reverse_cell`. Outputs and states then have `2 * hidden` features, the forward half
    first, where PyTorch stacks its states along a leading axis. Other options go to the cells.

    >>> lstm = nn.LSTM(3, 4, key=0, bidirectional=True)
    >>> y, state = lstm(jnp.ones((2, 5, 3)), lengths=jnp.array([3, 5]))
    >>> y.shape, state.hidden.shape
    ((2, 5, 8), (2, 8))
    """

    _cell_type = LSTMCell


class GRU(_Recurrent):
    """A `GRUCell` over `(..., time, in_features)`, with the options of `LSTM`. Its state is one array.

    >>> y, state = nn.GRU(3, 4, key=0)(jnp.ones((2, 5, 3)))
    >>> y.shape, state.shape
    ((2, 5, 4), (2, 4))
    """

    _cell_type = GRUCell


class RNN(_Recurrent):
    """An `RNNCell` over `(..., time, in_features)`, with the options of `LSTM`. Its state is one array.

    >>> nn.RNN(3, 4, key=0, nonlinearity="relu", reverse=True)(jnp.ones((2, 5, 3)))[0].shape
    (2, 5, 4)
    """

    _cell_type = RNNCell


def _kind(cell: Module) -> str:
    if isinstance(cell, RNNCell):
        return cell.nonlinearity
    return "lstm" if isinstance(cell, LSTMCell) else "gru"


def _weights(cell: _Cell) -> Weights:
    weight_shape(cell, 2, "weight_hh")
    return Weights(cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh)


def _pack(parts: Any) -> Any:
    return LSTMState(*parts) if len(parts) == 2 else parts[0]


def _unpack(layer: Module, cell: _Cell, state: Any, shape: tuple[int, ...]) -> State | None:
    """A caller's state as a tuple of arrays, each of which must have `shape`."""
    if state is None:
        return None
    is_pair = isinstance(cell, LSTMCell)
    parts = tuple(state) if is_pair and isinstance(state, tuple | list) else (state,)
    found = [getattr(part, "shape", type(part).__name__) for part in parts]
    if found != [shape] * (1 + is_pair):
        wanted = "an LSTMState of two arrays" if is_pair else "one array"
        raise ValueError(
            f"{label(layer)}: state must be {wanted} of shape {shape}, got {' and '.join(map(str, found))}. "
            "Pass what the last call returned, or None for zeros."
        )
    return parts


def _check_lengths(layer: Module, lengths: Any, shape: tuple[int, ...]) -> Any:
    if lengths is None:
        return None
    if not isinstance(lengths, jax.Array):
        lengths = np.asarray(lengths)
    check_kind(layer, "lengths", lengths, "integer")
    if lengths.shape != shape[:-2]:
        raise ValueError(
            f"{label(layer)}: lengths must have the batch shape {shape[:-2]}, got {lengths.shape}."
        )
    if is_readable(lengths) and lengths.size and not jax.export.is_symbolic_dim(shape[-2]):
        least, most = np.min(np.asarray(lengths)), np.max(np.asarray(lengths))
        if least < 0 or most > shape[-2]:
            raise ValueError(
                f"{label(layer)}: lengths must lie in 0 to {shape[-2]}, got {least} to {most}. "
                "Time is the second axis from the end."
            )
    return lengths
