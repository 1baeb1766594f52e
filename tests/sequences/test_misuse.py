"""A wrong shape, type or option raises at once and names the layer."""

from functools import partial

import jax
import numpy as np
import pytest

import nnlib as nn

X, IDS = np.ones((2, 3, 4), np.float32), np.zeros((2, 3), np.int32)
attention, block = partial(nn.MultiHeadAttention, 4, 2, key=0), partial(nn.TransformerBlock, 4, 2, key=0)
linear, lstm = partial(nn.Linear, 4, 4, key=0), partial(nn.LSTM, 4, 2, key=0)


def cached(*layers):
    return nn.with_cache(nn.Sequential(*layers, attention(causal=True)), 2, 8)


def twice(layer):
    return nn.Sequential(layer, layer)


CASES = {
    "MultiHeadAttention: num_heads=3 does not divide features=4": lambda: nn.MultiHeadAttention(4, 3, key=0),
    "MultiHeadAttention: num_heads must be an integer": lambda: nn.MultiHeadAttention(4, 0, key=0),
    "MultiHeadAttention: num_kv_heads=3 does not divide": lambda: attention(num_kv_heads=3),
    "MultiHeadAttention: rotary.*head_dim=3": lambda: attention(head_dim=3, rope_base=10),
    "MultiHeadAttention: rope_interleaved has no effect": lambda: attention(rope_interleaved=True),
    r"MultiHeadAttention expects shape.*got \(4,\)": lambda: attention()(X[0, 0]),
    "MultiHeadAttention attends to 5 features": lambda: attention(context_features=5)(X),
    "MultiHeadAttention: x .* different batch axes": lambda: attention()(X, X[0]),
    "cannot align 3 queries with 2 keys": lambda: attention(causal=True)(X, X[:, :2]),
    "MultiHeadAttention: mask must be boolean": lambda: attention()(X, mask=np.ones((3, 3))),
    "MultiHeadAttention: mask must be an array": lambda: attention()(X, mask=[True]),
    "MultiHeadAttention: bias must be floating": lambda: attention()(X, bias=np.ones((3, 3), bool)),
    r"mask must have shape \(3, 3\) or \(2, 2, 3, 3\)": lambda: attention()(X, mask=np.ones((2, 3, 3), bool)),
    r"got \(2, 3\).*key_mask=": lambda: attention()(X, mask=IDS == 0),
    r"key_mask must have shape \(2, 3\)": lambda: attention()(X, key_mask=IDS[0] == 0),
    "MultiHeadAttention got positions, but has no rotary": lambda: attention()(X, positions=IDS),
    r"positions must have shape \(2, 3\)": lambda: attention(rope_base=10)(X, positions=IDS[:, :1]),
    "TransformerBlock got a context": lambda: block()(X, X),
    "TransformerBlock has cross-attention, but got no context": lambda: block(cross_attention=True)(X),
    "TransformerBlock: context_features needs": lambda: block(context_features=3),
    "TransformerBlock: norm must make a layer": lambda: block(norm=nn.RMSNorm(4)),
    "FeedForward.*activation must be a function": lambda: block(activation="relu"),
    "LearnedPositions has 2 positions, but got 3": lambda: nn.LearnedPositions(2, 4, key=0)(X),
    "found no causal attention": lambda: nn.with_cache(attention(), 2, 8),
    "'layers.0' and 'layers.1' are one layer": lambda: nn.with_cache(twice(attention(causal=True)), 2, 8),
    "max_length=8 is more than the 4 positions": lambda: cached(nn.LearnedPositions(4, 4, key=0)),
    r"'layers.0.cache' was cached for batch shape \(2,\)": lambda: nn.apply(cached(), X[:1]),
    "a cache is for self-attention": lambda: nn.apply(cached(), X, X),
    "KeyValueCache.* writes its buffer": lambda: cached()(X),
    "LSTM: a bidirectional layer already": lambda: lstm(reverse=True, bidirectional=True),
    r"LSTM expects shape.*got \(4,\)": lambda: lstm()(X[0, 0]),
    r"LSTM: state must be an LSTMState of two arrays of shape \(2, 2\)": lambda: lstm()(X, X[0, :2, :2]),
    "GRUCell: state must be one array": lambda: nn.GRUCell(4, 4, key=0)(X, (X, X)),
    "LSTM: lengths must lie in 0 to 3, got 1 to 4": lambda: lstm()(X, lengths=[1, 4]),
    r"LSTM: lengths must have the batch shape \(2,\)": lambda: lstm()(X, lengths=[1]),
    "LSTM: lengths must be integer": lambda: lstm()(X, lengths=[1.0, 2.0]),
    "RNNCell.*nonlinearity must be one of": lambda: nn.RNN(4, 2, key=0, nonlinearity="gelu"),
    "LSTMCell.* needs a weight_hh with 2 axes": lambda: jax.tree.map(lambda x: x[None], lstm())(X),
    "Einsum: the equation 'ab' must read": lambda: nn.Einsum("ab", (2,), key=0),
    "Einsum: the equation .* has 'c' in one part alone": lambda: nn.Einsum("a,ab->bc", (2, 2), key=0),
    "Einsum: shape needs a size for each of 'ab'": lambda: nn.Einsum("a,ab->b", (2,), key=0),
    r"Einsum expects shape \(..., t, 5\)": lambda: nn.Einsum("ta,ab->tb", (5, 2), key=0)(X),
    "LoRA needs a module with a weight at 'weight'": lambda: nn.LoRA(attention(), 2, key=0),
    "LoRA: rank must be": lambda: nn.LoRA(linear(), 0, key=0),
    "LoRA: dropout is for a Linear": lambda: nn.LoRA(nn.Embedding(3, 4, key=0), 2, key=0, dropout=0.1),
    "WeightNorm: .* has no axis 2": lambda: nn.WeightNorm(linear(), axis=2),
    "SpectralNorm writes its buffer": lambda: nn.SpectralNorm(linear(), key=0)(X),
    "Mean: weights must be a number or have shape": lambda: nn.apply(nn.Mean(), X, weights=X[0]),
    r"Accuracy got logits \(2, 3, 4\) and labels \(2, 3, 4\)": lambda: nn.apply(nn.Accuracy(), X, X),
    "Accuracy got logits.*threshold=0": lambda: nn.apply(nn.Accuracy(), X[..., :1], IDS),
    "EMA: debias needs a decay below 1": lambda: nn.EMA(linear(), 1.0, debias=True),
    "EMA: the filter .* takes no floating array": lambda: nn.EMA(nn.freeze(linear())),
    "EMA follows arrays that this model lacks.*'weight'": lambda: nn.EMA(linear()).update(nn.LayerNorm(4)),
    "linear_cross_entropy: weight must be an array": lambda: nn.linear_cross_entropy(X, linear(), IDS),
    "linear_cross_entropy: .* Transpose": lambda: nn.linear_cross_entropy(X, X[0], IDS),
    "linear_cross_entropy: bias must": lambda: nn.linear_cross_entropy(X, X[0].T, IDS, X[0, 0]),
    "linear_cross_entropy: labels must": lambda: nn.linear_cross_entropy(X, X[0].T, IDS[0]),
    "linear_cross_entropy: mask must": lambda: nn.linear_cross_entropy(X, X[0].T, IDS, mask=IDS),
}


@pytest.mark.parametrize("message", CASES)
def test_misuse_raises(message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        jax.eval_shape(CASES[message])
