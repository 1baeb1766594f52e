"""The built-in layers, one file per family."""

from nnlib.layers.activation import GELU, PReLU
from nnlib.layers.adapters import LoRA, SpectralNorm, WeightNorm, merge_lora
from nnlib.layers.attention import MultiHeadAttention
from nnlib.layers.cache import KeyValueCache
from nnlib.layers.conv import Conv, ConvTranspose
from nnlib.layers.decoding import with_cache, without_cache
from nnlib.layers.dropout import ChannelDropout, Dropout, StochasticDepth
from nnlib.layers.einsum import Einsum
from nnlib.layers.ema import EMA
from nnlib.layers.linear import Embedding, Linear
from nnlib.layers.loss import linear_cross_entropy
from nnlib.layers.metrics import Accuracy, Mean, Variance
from nnlib.layers.norm import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from nnlib.layers.pool import AdaptiveAvgPool, AdaptiveMaxPool, AvgPool, MaxPool
from nnlib.layers.positions import LearnedPositions, SinusoidalPositions
from nnlib.layers.precision import mixed_precision
from nnlib.layers.recurrent import GRU, LSTM, RNN, GRUCell, LSTMCell, LSTMState, RNNCell
from nnlib.layers.resize import Upsample
from nnlib.layers.sequential import MLP, Sequential
from nnlib.layers.sharding_rules import bytes_per_device, data_parallel, fsdp, tensor_parallel
from nnlib.layers.stack import Stack, unstack
from nnlib.layers.transformer import FeedForward, TransformerBlock

__all__ = [
    "EMA",
    "GELU",
    "GRU",
    "LSTM",
    "MLP",
    "RNN",
    "Accuracy",
    "AdaptiveAvgPool",
    "AdaptiveMaxPool",
    "AvgPool",
    "BatchNorm",
    "ChannelDropout",
    "Conv",
    "ConvTranspose",
    "Dropout",
    "Einsum",
    "Embedding",
    "FeedForward",
    "GRUCell",
    "GroupNorm",
    "InstanceNorm",
    "KeyValueCache",
    "LSTMCell",
    "LSTMState",
    "LayerNorm",
    "LearnedPositions",
    "Linear",
    "LoRA",
    "MaxPool",
    "Mean",
    "MultiHeadAttention",
    "PReLU",
    "RMSNorm",
    "RNNCell",
    "Sequential",
    "SinusoidalPositions",
    "SpectralNorm",
    "Stack",
    "StochasticDepth",
    "TransformerBlock",
    "Upsample",
    "Variance",
    "WeightNorm",
    "bytes_per_device",
    "data_parallel",
    "fsdp",
    "linear_cross_entropy",
    "merge_lora",
    "mixed_precision",
    "tensor_parallel",
    "unstack",
    "with_cache",
    "without_cache",
]
