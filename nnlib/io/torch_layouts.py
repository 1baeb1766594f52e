"""Where PyTorch keeps each of our arrays, and in which layout."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from nnlib.layers.adapters import SpectralNorm, WeightNorm
from nnlib.layers.attention import MultiHeadAttention
from nnlib.layers.conv import Conv, ConvTranspose
from nnlib.layers.linear import Linear
from nnlib.layers.recurrent import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from nnlib.layers.sequential import MLP, Sequential
from nnlib.layers.stack import Stack
from nnlib.layers.transformer import TransformerBlock

INDEX = "\0"  # stands in a key for a layer's number in a Stack


class Source(NamedTuple):
    """A key of a state dict, and a function from its tensor to a view of our array."""

    key: str
    convert: Callable[[np.ndarray], np.ndarray] = np.asarray

    def renamed(self, pattern: str, replacement: str) -> "Source":
        return self._replace(key=re.sub(f"^{pattern}", replacement, self.key))


def _kernel(x: np.ndarray) -> np.ndarray:
    """From `(a, b, *window)` to `(*window, b, a)`, which for a matrix is the transpose."""
    return x.transpose(*range(2, x.ndim), 1, 0) if x.ndim >= 2 else x


def _weighted(layer: Any, source: Source) -> Iterator[Source]:
    yield Source(source.key, _kernel) if source.key in ("weight", "weight_ih", "weight_hh") else source


def _attention(layer: Any, source: Source) -> Iterator[Source]:
    names = ["query", "key", "value"]
    name, _, array = source.key.partition(".")
    if name in names and array in ("weight", "bias"):
        queries, keys = layer.num_heads * layer.head_dim, layer.num_kv_heads * layer.head_dim

        def part(x: np.ndarray) -> np.ndarray:
            # The last part runs to the end, so that a tensor that is too long does not fit.
            return source.convert(np.split(np.atleast_1d(x), [queries, queries + keys])[names.index(name)])

        yield Source(f"in_proj_{array}", part)
        yield source._replace(key=f"{name[0]}_proj_{array}")
    yield source.renamed(r"out\.", "out_proj.")
    yield source


def _block(layer: Any, source: Source) -> Iterator[Source]:
    names = {
        "attn": "self_attn",
        "cross_attn": "multihead_attn",
        "mlp.up": "linear1",
        "mlp.down": "linear2",
        "attn_norm": "norm1",
        "cross_norm": "norm2",
        "mlp_norm": "norm2" if layer.cross_attn is None else "norm3",
    }
    for ours, theirs in names.items():
        if source.key.startswith(ours + "."):
            yield source.renamed(ours, theirs)
    yield source


def _recurrent(layer: Any, source: Source) -> Iterator[Source]:
    yield source.renamed(r"cell\.(.*)", r"\1_l0").renamed(r"reverse_cell\.(.*)", r"\1_l0_reverse")
    yield source


def _sequence(layer: Any, source: Source) -> Iterator[Source]:
    yield source.renamed(r"layers\.", "")  # as torch.nn.Sequential and ModuleList have it
    yield source


def _stack(layer: Any, source: Source) -> Iterator[Source]:
    yield from _sequence(layer, source.renamed(r"layers\.", f"layers.{INDEX}."))


def _wrapped(layer: Any, source: Source, names: tuple[str, str]) -> Iterator[Source]:
    """For an array of a wrapped layer. `names` are its weight's as a parametrization and as a hook."""
    bare = source.renamed(r"layer\.", "")
    if bare.key == layer.name:
        yield bare._replace(key=f"parametrizations.{layer.name}.{names[0]}")
        yield bare._replace(key=f"{layer.name}_{names[1]}")
    else:
        yield bare


def _weight_layout(layer: Any) -> Callable[[np.ndarray], np.ndarray]:
    return sources_in(layer.layer, [Source(layer.name)])[0].convert


def _weight_norm(layer: Any, source: Source) -> Iterator[Source]:
    def scale(x: np.ndarray) -> np.ndarray:
        x = np.moveaxis(_weight_layout(layer)(x), layer.axis, 0)
        return x.reshape(len(x))  # fails if PyTorch took its norms along another axis

    if source.key == "scale":
        yield Source(f"parametrizations.{layer.name}.original0", scale)
        yield Source(f"{layer.name}_g", scale)
    else:
        yield from _wrapped(layer, source, ("original1", "v"))


def _spectral_norm(layer: Any, source: Source) -> Iterator[Source]:
    def right_vector(x: np.ndarray) -> np.ndarray:
        """PyTorch flattens the weight's other axes, in its own order."""
        shape, convert = list(layer.v.shape[layer.u.ndim - 1 :]), _weight_layout(layer)
        shape.insert(layer.axis % (len(shape) + 1), 1)
        if convert is _kernel:
            shape = [*shape[:-3:-1], *shape[:-2]]
        return convert(x.reshape(shape)).squeeze(layer.axis)

    if source.key in ("u", "v"):
        convert = right_vector if source.key == "v" else source.convert
        yield Source(f"parametrizations.{layer.name}.0._{source.key}", convert)
        yield Source(f"{layer.name}_{source.key}", convert)
    else:
        yield from _wrapped(layer, source, ("original", "orig"))


_CELLS = LSTMCell, GRUCell, RNNCell
_RULES: list[tuple[Any, Callable[[Any, Source], Iterator[Source]]]] = [
    ((Linear, Conv, ConvTranspose, *_CELLS), _weighted),
    (MultiHeadAttention, _attention),
    (TransformerBlock, _block),
    ((LSTM, GRU, RNN), _recurrent),
    ((Sequential, MLP), _sequence),
    (Stack, _stack),
    (WeightNorm, _weight_norm),
    (SpectralNorm, _spectral_norm),
]


def sources_in(layer: Any, sources: list[Source]) -> list[Source]:
    """The keys that PyTorch's counterpart of `layer` may have, for keys that begin with our attribute."""
    rule = next((rule for classes, rule in _RULES if isinstance(layer, classes)), None)
    if rule is None:
        return sources
    return list({new.key: new for source in sources for new in rule(layer, source)}.values())
