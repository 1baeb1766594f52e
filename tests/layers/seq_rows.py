"""The table's rows for attention, recurrent layers, Einsum and the weight adapters."""

from functools import partial

import jax

import nnlib as nn
from tests.layers.row import Row

SEQUENCE = (3, 4)


def row(name, shape, *args, call=Row.call, draws=False, **options):
    cls = getattr(nn, name.partition("-")[0])
    return Row(name, lambda key, **types: cls(*args, key=key, **options, **types), shape, call, draws=draws)


def outputs(layer, x):
    return layer(x)[0]


def in_compute_type(block, x):
    """A block keeps its residual stream in the type of its input."""
    return block(x if block.dtype is None else x.astype(block.dtype))


def stacked(key, **types):
    keys = nn.Keys(key)
    blocks = [nn.Sequential(nn.Linear(4, 4, key=keys, **types), nn.Dropout(0.2)) for _ in range(2)]
    return nn.Stack(blocks, remat=True)


def adapted(wrap):
    return lambda key, **types: wrap(nn.Linear(4, 6, key=key, **types))


recurrent = partial(row, call=outputs)

ROWS = [
    row("MultiHeadAttention", SEQUENCE, 4, 2, dropout=0.2, draws=True),
    row(
        "TransformerBlock",
        SEQUENCE,
        4,
        2,
        6,
        causal=True,
        num_kv_heads=1,
        rope_base=100,
        call=in_compute_type,
    ),
    row("FeedForward", (4,), 4, 6, gated=True, activation=jax.nn.silu),
    row("LearnedPositions", SEQUENCE, 6, 4),
    Row("SinusoidalPositions", lambda key: nn.SinusoidalPositions(4), SEQUENCE, typed=False),
    recurrent("LSTM", SEQUENCE, 4, 3),
    recurrent("GRU", SEQUENCE, 4, 2, reverse=True),
    recurrent("RNN", SEQUENCE, 4, 2, bidirectional=True),
    recurrent("LSTMCell", (4,), 4, 3),
    recurrent("GRUCell", (4,), 4, 2),
    recurrent("RNNCell", (4,), 4, 2),
    row("Einsum", SEQUENCE, "td,dhk->htk", (4, 3, 2)),
    Row("LoRA", adapted(partial(nn.LoRA, rank=2, key=1, alpha=3)), (4,)),
    Row("WeightNorm", adapted(nn.WeightNorm), (4,)),
    Row(
        "SpectralNorm",
        lambda key, **types: nn.eval_mode(adapted(partial(nn.SpectralNorm, key=1))(key, **types)),
        (4,),
    ),
    Row("Stack-remat", stacked, (4,), draws=True),
]

# These map no input to an output, and have tests of their own.
NOT_LAYERS = {"Accuracy", "EMA", "KeyValueCache", "Mean", "Variance"}
