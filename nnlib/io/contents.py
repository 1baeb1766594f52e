"""Any pytree of modules and Optimizers as the arrays and plain values that a file holds, and back."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import jax

from nnlib.core import Module, walk
from nnlib.core.graph import Entry, arrays
from nnlib.core.kinds import ARRAY_TYPES, Kind, is_donated
from nnlib.core.layout import dotted, is_node, join, show_static
from nnlib.optim import Optimizer
from nnlib.optim.named import from_arrays, to_arrays


def _is_root(x: Any) -> bool:
    return isinstance(x, Module | Optimizer)


def _is_code(x: Any) -> bool:
    return inspect.isroutine(x) or isinstance(x, functools.partial) or hasattr(x, "__wrapped__")


def _model_of(root: Any) -> Any:
    if not isinstance(root, Optimizer):
        return root
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), root).model  # copies nothing


def _aliases(entries: list[Entry], root: str) -> dict[str, str]:
    return {
        join(root, e.path): join(root, entries[e.first].path)
        for i, e in enumerate(entries)
        if e.first != i and type(e.role) is Kind
    }


class Contents:
    """What there is to save of a tree, by dotted path.

    Attributes:
        arrays: Each array, under its first path.
        aliases: From each later path of a shared array to its first.
        values: The leaves outside any module that are not arrays or functions, such as an epoch number.
        optimizers: The paths of the Optimizers.
        models: The tree with each Optimizer's abstract model in its place.
    """

    def __init__(self, tree: Any, *, abstract: bool = False) -> None:
        """With `abstract`, an Optimizer's arrays are only described, which is all that a target needs."""
        found, self._outline = jax.tree.flatten_with_path(tree, is_leaf=_is_root)
        self._roots = [root for _, root in found]
        for keys, root in found:
            if isinstance(root, Optimizer) and not abstract and any(map(is_donated, jax.tree.leaves(root))):
                name = f"The Optimizer at {dotted(keys)!r}" if keys else "The Optimizer"
                raise ValueError(f"{name} was donated. Use the one that the step returned.")
        self.optimizers = [dotted(keys) for keys, root in found if isinstance(root, Optimizer)]
        self.models = self._outline.unflatten(map(_model_of, self._roots))
        self._view = self._outline.unflatten(
            to_arrays(root, abstract=abstract) if isinstance(root, Optimizer) else root
            for root in self._roots
        )
        entries = walk(self._view)
        self.arrays = {e.path: e.value for e in arrays(entries)}
        self.aliases = _aliases(entries, "")
        for (keys, root), model in zip(found, self._outline.flatten_up_to(self.models), strict=True):
            if isinstance(root, Optimizer):
                self.aliases |= _aliases(walk(model), join(dotted(keys), "model"))
        for path, x in self.arrays.items():
            if isinstance(x, jax.core.Tracer):
                raise TypeError(f"{path!r} is traced. Save and load outside jax.jit and other transforms.")
            if not isinstance(x, ARRAY_TYPES):
                raise TypeError(
                    f"{path!r} is {show_static(x)}, where an array belongs. Pass the model itself."
                )
        self._loose = [
            (dotted(keys), x)
            for keys, x in jax.tree.leaves_with_path(self._view, is_leaf=is_node)
            if not isinstance(x, (Module, *ARRAY_TYPES))
        ]
        self.values: dict[str, Any] = {}
        for path, x in self._loose:
            if path in self.values or path in self.arrays:
                raise ValueError(f"Two values have the path {path!r}. Rename the dict key that causes it.")
            if not _is_code(x):
                self.values[path] = x

    def rebuild(self, new: Mapping[str, Any]) -> Any:
        """The tree with the arrays and values of `new` swapped in."""
        old_arrays, old_values = iter(self.arrays), iter(self._loose)

        def swap(x: Any) -> Any:
            return new.get(next(old_arrays) if isinstance(x, ARRAY_TYPES) else next(old_values)[0], x)

        opened = self._outline.flatten_up_to(jax.tree.map(swap, self._view))
        return self._outline.unflatten(
            from_arrays(old, part) if isinstance(old, Optimizer) else part
            for old, part in zip(self._roots, opened, strict=True)
        )
