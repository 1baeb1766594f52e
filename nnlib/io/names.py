"""The names that a description gives to classes and functions, and the only things that they can mean."""

import argparse
import functools
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnlib.core import Module
from nnlib.core.static import is_importable
from nnlib.io.dtypes import BY_NAME
from nnlib.layers.recurrent import LSTMState
from nnlib.optim import LossScale

Classes = Iterable[Any] | Mapping[str, Any]

_ACTIVATIONS = """celu elu gelu glu hard_sigmoid hard_silu hard_tanh identity leaky_relu log_sigmoid log_softmax
    mish relu relu6 selu sigmoid silu soft_sign softmax softplus sparse_plus sparse_sigmoid squareplus
    standardize"""
_ELEMENTWISE = "abs cos exp log log1p negative sin sqrt square tanh"
_PACKAGES = ("nnlib.core.", "nnlib.layers.", "nnlib.models.")


@functools.cache
def _library() -> dict[str, Any]:
    return {
        **{f"jax.nn.{name}": getattr(jax.nn, name) for name in _ACTIVATIONS.split()},
        **{f"jax.numpy.{name}": getattr(jnp, name) for name in (*_ELEMENTWISE.split(), *BY_NAME)},
        **{f"numpy.{name}": dtype.type for name, dtype in BY_NAME.items() if hasattr(np, name)},
        **{f"builtins.{cls.__name__}": cls for cls in (bool, int, float, complex)},
        "argparse.Namespace": argparse.Namespace,
        "jax.lax.Precision": jax.lax.Precision,
        "nnlib.LossScale": LossScale,
        "nnlib.LSTMState": LSTMState,
        "types.SimpleNamespace": types.SimpleNamespace,
    }


def _built_in(cls: Any = Module) -> Iterator[type]:
    if _is_built_in(cls):
        yield cls
        for subclass in cls.__subclasses__():
            yield from _built_in(subclass)


def _is_built_in(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Module) and value.__module__.startswith(_PACKAGES)


def name_of(value: Any) -> str | None:
    """The name of a class or a top-level function. A built-in layer's does not say which file it is in."""
    if _is_built_in(value):
        return f"nnlib.{value.__name__}"
    if name := next((name for name, known in _library().items() if known is value), None):
        return name
    if isinstance(value, type) or (callable(value) and is_importable(value)):
        return f"{value.__module__}.{value.__qualname__}"
    return None


def _last(name: str) -> str:
    return name.rpartition(".")[2]


class Registry:
    """What one description may name: the built-in layers, JAX's activations and what the caller listed."""

    def __init__(self, classes: Classes, defaults: Mapping[str, Any] | None = None) -> None:
        if callable(classes) or isinstance(classes, str):
            raise TypeError("`classes` is a list of classes and functions, such as classes=[Net].")
        if not isinstance(classes, Mapping):
            classes = list(classes)
        for value in classes.values() if isinstance(classes, Mapping) else classes:
            if not (callable(value) and hasattr(value, "__qualname__")):
                raise TypeError(f"`classes` takes classes and functions, but got a {type(value).__name__}.")
        if not isinstance(classes, Mapping):
            classes = {name_of(c) or f"{c.__module__}.{c.__qualname__}": c for c in classes}
        self._listed = {**(defaults or {}), **classes}
        self._known = {**_library(), **{f"nnlib.{cls.__name__}": cls for cls in _built_in()}, **self._listed}
        self._meanings: dict[str, str] = {}

    def find(self, name: str) -> Any:
        """What `name` means. A class that has moved to another file is found by its own name."""
        if name in self._known:
            matches = [name]
        elif name.count(".") == 1 and name.startswith("nnlib."):
            raise ValueError(f"this nnlib has no {name!r:.100}. Upgrade nnlib")
        else:
            matches = [key for key in self._listed if _last(key) == _last(name) and key not in _library()]
            matches = [key for key in matches if key != f"nnlib.{_last(key)}"]
        if not matches:
            raise ValueError(f"it needs {name!r:.200}. Pass that in, as in classes=[{_last(name):.100}]")
        if len(matches) > 1 or self._meanings.setdefault(matches[0], name) != name:
            raise ValueError(
                f"more than one thing is called {_last(name)!r:.100}. "
                f"Say which is which, as in classes={{{name!r:.200}: {_last(name):.100}, ...}}"
            )
        return self._known[matches[0]]
