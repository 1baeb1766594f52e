"""Recurrent cells and layers, beside PyTorch and their plain forms."""

import jax
import numpy as np
import pytest

import nnlib as nn
from nnlib.kernels.recurrent import Weights, recurrence
from tests.sequences.support import (
    assert_forms_agree,
    assert_matches_torch,
    close,
    normal,
    randomised,
    value_and_grads,
)

KINDS = [("LSTM", {}), ("GRU", {}), ("RNN", {"nonlinearity": "relu"})]


@pytest.mark.parametrize(("name", "options"), KINDS)
def test_bidirectional_layers_with_lengths_and_a_state_match_torch(name, options):
    torch = pytest.importorskip("torch")
    rnn, lengths = torch.nn.utils.rnn, [3, 5, 1]

    def theirs(peer, x, *state):
        state = tuple(torch.stack(part.chunk(2, -1)) for part in state)
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        y, state = peer(packed, state if name == "LSTM" else state[0])
        y = rnn.pad_packed_sequence(y, batch_first=True)[0]
        return y, [torch.cat(tuple(part), -1) for part in jax.tree.leaves(state)]

    def to_torch(ours):
        suffixes = {"cell": "_l0", "reverse_cell": "_l0_reverse"}
        return {path.split(".")[1] + suffixes[path.split(".")[0]]: x.T for path, x in ours.items()}

    assert_matches_torch(
        lambda layer, x, *state: layer(x, state if name == "LSTM" else state[0], lengths=lengths),
        randomised(lambda: getattr(nn, name)(7, 3, key=0, bidirectional=True, **options)),
        theirs,
        getattr(torch.nn, name)(7, 3, batch_first=True, bidirectional=True, **options),
        to_torch,
        normal(3, 5, 7),
        *normal(1 + (name == "LSTM"), 3, 6, seed=1),
    )


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell", "RNNCell"])
def test_two_steps_of_a_cell_match_torch(name):
    torch = pytest.importorskip("torch")
    assert_matches_torch(
        lambda cell, x: cell(x[1], cell(x[0])[1])[1],
        randomised(lambda: getattr(nn, name)(5, 3, key=0)),
        lambda peer, x: peer(x[1], peer(x[0])),
        getattr(torch.nn, name)(5, 3),
        lambda ours: {path: x.T for path, x in ours.items()},
        normal(2, 3, 5),
    )


def test_lengths_in_one_batch_match_separate_runs_and_ignore_the_padding():
    layer, x = randomised(lambda: nn.LSTM(2, 3, key=0, bidirectional=True)), normal(2, 5, 2)
    x[0, 3:] = np.nan
    (y, state), grads = value_and_grads(lambda layer, x: layer(x, lengths=[3, 5]), layer, x)
    for row, length in enumerate([3, 5]):
        alone, last = jax.jit(layer)(x[row, :length])
        close((y[row, :length], state.hidden[row], state.cell[row]), (alone, last.hidden, last.cell))
    assert not y[0, 3:].any()
    assert all(np.isfinite(grad).all() for grad in jax.tree.leaves(grads))


def test_a_reverse_layer_is_its_cell_stepped_from_the_end():
    layer, x, state = (
        randomised(lambda: nn.GRU(2, 3, key=0, reverse=True, use_bias=False)),
        normal(4, 2),
        None,
    )
    y, last = layer(x)
    for time in reversed(range(4)):
        output, state = layer.cell(x[time], state)
        close(np.asarray(y)[time], output)
    close(last, state)


def test_a_traced_length_out_of_range_spoils_its_own_sequence():
    y, state = jax.jit(randomised(lambda: nn.RNN(2, 3, key=0)))(normal(3, 4, 2), lengths=np.array([5, 0, -1]))
    assert np.isnan(y).all((1, 2)).tolist() == np.isnan(state).all(1).tolist() == [True, False, True]


@pytest.mark.parametrize(("kind", "gates", "reverse"), [("lstm", 4, False), ("gru", 3, True)])
def test_the_tuned_recurrence_equals_the_plain_form(kind, gates, reverse):
    weights = Weights(normal(2, 3 * gates), normal(3, 3 * gates, seed=1), *normal(2, 3 * gates, seed=2))
    lengths = np.array([4, 2])
    assert_forms_agree(
        lambda weights, x: recurrence(kind, weights, x, None, lengths, reverse, None),
        weights,
        normal(2, 4, 2),
    )
