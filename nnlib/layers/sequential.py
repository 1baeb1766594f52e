"""Layers applied one after the other."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnlib.core import KeyLike, Keys, Module, label
from nnlib.layers.checks import check_number, check_size
from nnlib.layers.dropout import Dropout
from nnlib.layers.initial import Initializer
from nnlib.layers.linear import Linear

# Called eagerly, these run through Python and take ten times as long as a small `Linear`.
_JITTED = {id(fn): jax.jit(fn) for fn in (jax.nn.relu, jax.nn.relu6, jax.nn.gelu, jax.nn.softmax)}


class Sequential(Module):
    """Call modules and plain functions in order, each on the result of the last. They are kept in `layers`.

    As in a `Stack`, further arguments of the call go to every layer. An index gives a layer, and a slice a
    `Sequential` of those layers.

    >>> model = nn.Sequential(nn.Linear(4, 8, key=0), jax.nn.relu, nn.Linear(8, 2, key=1))
    >>> model(jnp.ones(4)).shape, model[:2](jnp.ones(4)).shape
    ((2,), (8,))
    """

    def __init__(self, *layers: Callable[..., Any]) -> None:
        for index, layer in enumerate(layers):
            _check_callable(self, f"layer {index}", layer)
        self.layers = layers

    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        for layer in self.layers:
            x = layer(x, *args, **kwargs) if args or kwargs else _JITTED.get(id(layer), layer)(x)
        return x

    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(*self.layers[index]) if isinstance(index, slice) else self.layers[index]

    def __iter__(self) -> Iterator[Callable[..., Any]]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)


class MLP(Module):
    """`Linear` layers, kept in `layers`, with `activation` and then dropout after each but the last.

    `hidden` is the width of one hidden layer, or a sequence of widths. The other options go to every `Linear`.

    >>> mlp = nn.MLP(4, (16, 16), 2, key=0)
    >>> len(mlp.layers), mlp(jnp.ones((5, 4))).shape
    (3, (5, 2))
    """

    def __init__(
        self,
        in_features: int,
        hidden: int | Sequence[int],
        out_features: int,
        *,
        key: KeyLike,
        activation: Callable[[jax.Array], jax.Array] = jax.nn.relu,
        dropout: float = 0.0,
        use_bias: bool = True,
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
    ) -> None:
        widths = [
            check_size(self, "in_features", in_features),
            *(check_size(self, "hidden", n) for n in (hidden if isinstance(hidden, Sequence) else [hidden])),
            check_size(self, "out_features", out_features),
        ]
        _check_callable(self, "activation", activation)
        keys = Keys(key)
        self.layers = tuple(
            Linear(
                inputs,
                outputs,
                key=keys,
                use_bias=use_bias,
                weight_init=weight_init,
                bias_init=bias_init,
                dtype=dtype,
                param_dtype=param_dtype,
            )
            for inputs, outputs in itertools.pairwise(widths)
        )
        self.activation = activation
        self.dropout = Dropout(check_number(self, "dropout", dropout, 0, 1))

    def __call__(self, x: jax.Array) -> jax.Array:
        *hidden, last = self.layers
        activation = _JITTED.get(id(self.activation), self.activation)
        for layer in hidden:
            x = self.dropout(activation(layer(x)))
        return last(x)


def _check_callable(owner: Module, name: str, layer: Any) -> None:
    if isinstance(layer, type):
        raise TypeError(
            f"{label(owner)}: {name} is the class {layer.__name__}. Build one: {layer.__name__}(...)."
        )
    if not callable(layer):
        fix = "Unpack it with *." if isinstance(layer, list | tuple) else "Pass a module or a function."
        raise TypeError(f"{label(owner)}: {name} is a {type(layer).__name__}, which cannot be called. {fix}")
