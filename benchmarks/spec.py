"""A description of a model that belongs to no library. Each file in `sides` builds it with one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

LEARNING_RATE = 1e-3
WEIGHT_DECAY = 1e-4  # optax's default, which PyTorch has to be told.


@dataclass
class Linear:
    inputs: int
    outputs: int


@dataclass
class Conv:
    """A square convolution, padded by `size // 2`. BatchNorm follows each, so it has no bias."""

    inputs: int
    outputs: int
    size: int
    stride: int = 1
    groups: int = 1


@dataclass
class MaxPool:
    size: int
    stride: int
    padding: int = 0


@dataclass
class GlobalMean:
    """The mean over an image's height and width."""


@dataclass
class BatchNorm:
    features: int


@dataclass
class LayerNorm:
    features: int


@dataclass
class Dropout:
    rate: float


@dataclass
class ReLU:
    pass


@dataclass
class GELU:
    """The exact form, on every side."""


@dataclass
class Embedding:
    vocabulary: int
    features: int


@dataclass
class Positions:
    """Adds a learned vector to each position of a sequence."""

    length: int
    features: int


@dataclass
class Attention:
    """Causal self-attention, with a bias in each of its four projections."""

    features: int
    heads: int


@dataclass
class LSTM:
    """One layer with one trainable bias, which starts from zeros and returns every step's output."""

    inputs: int
    hidden: int


@dataclass
class Residual:
    """`body(x) + shortcut(x)`, where no shortcut means `x`."""

    body: list[Layer]
    shortcut: list[Layer] | None = None


@dataclass
class TransformerBlock:
    """A pre-norm block, which nnlib has as one layer. The other sides build its `parts`."""

    features: int
    heads: int
    dropout: float

    @property
    def parts(self) -> list[Layer]:
        width, norm, drop = self.features, LayerNorm(self.features), Dropout(self.dropout)
        return [
            Residual([norm, Attention(width, self.heads), drop]),
            Residual([norm, Linear(width, 4 * width), GELU(), Linear(4 * width, width), drop]),
        ]


@dataclass
class Stacked:
    """`count` blocks in a row, which nnlib keeps in a `Stack`. The other sides keep them in a list."""

    block: Layer
    count: int


Layer = (
    Linear | Conv | MaxPool | GlobalMean | BatchNorm | LayerNorm | Dropout | ReLU | GELU
    | Embedding | Positions | Attention | LSTM | Residual | TransformerBlock | Stacked | list
)  # fmt: skip
"""A list applies its layers in order."""


class Workload(NamedTuple):
    """A classifier and one batch for it. Images are channels last, and the loss is cross-entropy."""

    model: list[Layer]
    x: np.ndarray
    y: np.ndarray
    flops: float | None = None
    """The matrix products that a step cannot do without, where they are counted."""
