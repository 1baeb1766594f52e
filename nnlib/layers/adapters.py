"""Wrappers that change how a layer's weight is made: LoRA, weight norm and spectral norm."""

import math
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from nnlib.core import (
    Buffer,
    Frozen,
    KeyLike,
    Keys,
    Module,
    Param,
    eval_mode,
    freeze,
    label,
    map_modules,
    state,
    unfreeze,
    with_state,
)
from nnlib.kernels.arrays import compute_type
from nnlib.kernels.linear import linear
from nnlib.kernels.weights import add_low_rank, slice_norms, spectral_norm, with_norms
from nnlib.layers.checks import check_number, check_size
from nnlib.layers.conv import ConvTranspose
from nnlib.layers.dropout import Dropout
from nnlib.layers.initial import constant, normal, parameter, uniform
from nnlib.layers.linear import Embedding, Linear

T = TypeVar("T")


class _Adapter(Module):
    """Calls `layer` with `self.weight` in the place of the array at the path `name`."""

    def __init__(self, layer: Module, name: str) -> None:
        arrays = state(layer, (Param, Frozen)) if isinstance(layer, Module) else {}
        if name not in arrays or not arrays[name].ndim:
            raise ValueError(
                f"{label(self)} needs a module with a weight at {name!r}, but got a {type(layer).__name__} "
                f"with {list(arrays)[:6]}. Pass name=, or wrap the layers inside it with nn.map_modules."
            )
        self.layer: Any = layer
        self.name = name
        self.training = layer.training

    @property
    def weight(self) -> jax.Array:
        """The weight that the layer computes with."""
        raise NotImplementedError

    @property
    def bias(self) -> jax.Array | None:
        """The layer's bias."""
        return self.layer.bias

    def merged(self) -> Any:
        """The bare layer, holding the weight that this wrapper computes with."""
        return _holding(self, self.weight)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _holding(self, self.weight)(*args, **kwargs)

    def attend(self, x: jax.Array) -> jax.Array:
        """The tied output head of a wrapped `Embedding`."""
        return _holding(self, self.weight).attend(x)


class LoRA(_Adapter):
    """Freeze `layer` and train a low-rank change of its weight: `weight + alpha / rank * down @ up`.

    It wraps any module with a weight at the path `name`. `down` is `(rows, rank)`, where the rows are all axes of
    the weight but the last, and starts from U(-1/sqrt(rows), 1/sqrt(rows)). `up` starts at zero, so the layer's
    output does not change at first. `alpha` is `rank` unless given.

    For a `Linear`, the input goes through `dropout`, `down` and `up`, and no matrix of the weight's size is made.

    >>> model, keys = nn.freeze(nn.MLP(4, 8, 2, key=0)), nn.Keys(1)
    >>> tuned = nn.map_modules(lambda layer: nn.LoRA(layer, 2, key=keys), model, "layers.0")
    >>> list(nn.state(tuned, nn.Param))
    ['layers.0.down', 'layers.0.up']
    """

    def __init__(
        self,
        layer: Module,
        rank: int,
        *,
        key: KeyLike,
        alpha: float | None = None,
        dropout: float = 0.0,
        name: str = "weight",
    ) -> None:
        super().__init__(layer, name)
        self.rank = check_size(self, "rank", rank)
        self.alpha = check_number(self, "alpha", rank if alpha is None else alpha)
        if dropout and not _is_factored(self):
            raise ValueError(
                f"{label(self)}: dropout is for a Linear's weight, not a {type(layer).__name__}'s."
            )
        self.dropout = Dropout(dropout) if layer.training else eval_mode(Dropout(dropout))
        self.was_trainable = tuple(state(layer, Param))
        if self.was_trainable:
            self.layer = freeze(layer)
        weight = _stored(self)
        rows = math.prod(weight.shape[:-1])
        self.down = parameter(self, uniform(rows**-0.5), Keys(key)(), (rows, self.rank), weight.dtype)
        self.up = constant(self, 0, (self.rank, weight.shape[-1]), weight.dtype)

    @property
    def weight(self) -> jax.Array:
        return add_low_rank(_stored(self), self.down, self.up, self.alpha / self.rank)

    def merged(self) -> Any:
        """The bare layer with the change added to its weight, and as trainable as it was before."""
        return unfreeze(super().merged(), self.was_trainable) if self.was_trainable else super().merged()

    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_factored(self):
            return super().__call__(x, *args, **kwargs)
        y = self.layer(x, *args, **kwargs)
        return y + linear(
            linear(self.dropout(x), self.down, None, y.dtype) * (self.alpha / self.rank),
            self.up,
            None,
            y.dtype,
        )


def merge_lora(model: T) -> T:
    """`model` with each `LoRA` folded into its layer, so that it has the structure that it had before.

    >>> nn.merge_lora(nn.LoRA(nn.Linear(4, 4, key=0), 2, key=1)).weight.shape
    (4, 4)
    """
    return map_modules(LoRA.merged, model, LoRA)


class WeightNorm(_Adapter):
    """Train a weight's direction and length apart: `scale * weight / norm(weight)`, for each slice along `axis`.

    `scale` starts at the slices' norms, so the layer's output does not change at first. The default axis is
    PyTorch's `dim=0`: the last, or an `Embedding`'s rows. `merged()` gives the bare layer back.

    >>> layer = nn.WeightNorm(nn.Linear(4, 3, key=0))
    >>> layer(jnp.ones(4)).shape, layer.scale.shape
    ((3,), (3,))
    """

    def __init__(self, layer: Module, *, axis: int | None = None, name: str = "weight") -> None:
        super().__init__(layer, name)
        self.axis = _check_axis(self, axis, default=-1)
        kind = Param if name in state(layer, Param) else Frozen
        self.scale = kind(slice_norms(_stored(self), self.axis))

    @property
    def weight(self) -> jax.Array:
        return with_norms(_stored(self), self.scale, self.axis)


class SpectralNorm(_Adapter):
    """Divide a weight by its largest singular value, as a matrix of one `axis` by all the others.

    The default axis is that of the outputs, or an `Embedding`'s rows.
    The buffers `u` and `v` estimate the singular vectors. As in PyTorch, they take 15 power iterations at the
    start, and `iterations` more in each training call, so call it through `nn.apply` or an `Optimizer`.
    `merged()` gives the bare layer back.

    >>> layer = nn.SpectralNorm(nn.Linear(4, 3, key=0), key=1)
    >>> y, layer = nn.apply(layer, jnp.ones(4))
    >>> round(float(jnp.linalg.norm(layer.weight, 2)), 1)
    1.0
    """

    def __init__(
        self,
        layer: Module,
        *,
        key: KeyLike,
        iterations: int = 1,
        axis: int | None = None,
        name: str = "weight",
    ) -> None:
        super().__init__(layer, name)
        self.iterations = check_size(self, "iterations", iterations)
        self.axis = _check_axis(self, axis, default=-2 if isinstance(layer, ConvTranspose) else -1)
        weight, keys = _stored(self), Keys(key)
        shape, dtype = list(weight.shape), jnp.promote_types(compute_type(None, weight), jnp.float32)
        u = normal(1.0)(keys(), (shape.pop(self.axis),), dtype)
        _, u, v = spectral_norm(weight, u, normal(1.0)(keys(), tuple(shape), dtype), self.axis, 15)
        self.u, self.v = Buffer(u), Buffer(v)

    @property
    def weight(self) -> jax.Array:
        return spectral_norm(_stored(self), self.u, self.v, self.axis, 0)[0]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.training:
            return super().__call__(*args, **kwargs)
        weight, self.u, self.v = spectral_norm(_stored(self), self.u, self.v, self.axis, self.iterations)
        return _holding(self, weight)(*args, **kwargs)


def _is_factored(lora: LoRA) -> bool:
    return type(lora.layer) is Linear and lora.name == "weight"


def _stored(adapter: _Adapter) -> jax.Array:
    return state(adapter.layer)[adapter.name]


def _holding(adapter: _Adapter, weight: jax.Array) -> Any:
    return with_state(adapter.layer, {adapter.name: weight})


def _check_axis(adapter: _Adapter, axis: int | None, default: int) -> int:
    if axis is None:  # Of the weights that PyTorch has too, only a table is stored as it is there.
        axis = 0 if isinstance(adapter.layer, Embedding) else default
    shape = _stored(adapter).shape
    if check_size(adapter, "axis", axis, minimum=-len(shape)) >= len(shape):
        raise ValueError(f"{label(adapter)}: a weight of shape {shape} has no axis {axis}.")
    return int(axis)
