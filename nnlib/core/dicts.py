"""Models as plain dicts from dotted path to array, and back."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from nnlib.core.compare import nearest, show_array, show_paths
from nnlib.core.filters import Filter, select, select_modules
from nnlib.core.graph import Entry, arrays, walk
from nnlib.core.kinds import ARRAY_TYPES, from_host
from nnlib.core.layout import Node, Slot, dotted, is_node

T = TypeVar("T")
State = dict[str, jax.Array]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class GraphDef:
    """All of a tree but its arrays. It is hashable and has no leaves, so it can be a jit argument."""

    treedef: Any
    paths: tuple[str, ...]

    def __repr__(self) -> str:
        return f"GraphDef({len(self.paths)} arrays)"


def _graphdef(tree: Any, found: list[Entry]) -> GraphDef:
    def hide_static(keys: Any, x: Any) -> Any:
        return x if isinstance(x, (Node, *ARRAY_TYPES)) else Slot.static(dotted(keys), x)

    if not isinstance(tree, Node):
        tree = jax.tree.map_with_path(hide_static, tree, is_leaf=is_node)
    return GraphDef(jax.tree.structure(tree), tuple(e.path for e in found))


def split(tree: Any, *filters: Filter) -> tuple[Any, ...]:
    """Return `graphdef` and one dict of arrays for each filter, or one dict of all if there is none.

    An array goes to the first filter that takes it. One that no filter takes is an error.

    >>> graphdef, params, rest = nn.split(nn.BatchNorm(3), nn.Param, ...)
    >>> list(params)
    ['weight', 'bias']
    """
    entries = walk(tree)
    found = arrays(entries)
    left = {e.path: e.value for e in found}
    if not filters:
        return _graphdef(tree, found), left
    states = [{e.path: left.pop(e.path) for e in select(entries, f) if e.path in left} for f in filters]
    if left:
        raise ValueError(
            f"No filter takes {show_paths(left)}. Add `...` as the last filter to collect the rest."
        )
    return _graphdef(tree, found), *states


def _union(states: tuple[Mapping[str, Any], ...]) -> dict[str, Any]:
    union: dict[str, Any] = {}
    for one in states:
        if not isinstance(one, Mapping):
            raise TypeError(
                f"Expected a dict from path to array, as nn.state gives, but got {type(one).__name__}."
            )
        if union and (twice := [path for path in one if path in union]):
            raise ValueError(
                f"More than one dict holds {show_paths(twice)}. Choose between them, as in `old | new`."
            )
        union.update(one)
    return union


def merge(graphdef: GraphDef, *states: Mapping[str, Any]) -> Any:
    """The inverse of `nn.split`. The dicts must hold each path once; shapes may have changed.

    >>> graphdef, state = nn.split(nn.Linear(2, 3, key=0))
    >>> nn.merge(graphdef, state).weight.shape
    (2, 3)
    """
    if not isinstance(graphdef, GraphDef):
        raise TypeError(
            f"nn.merge takes the graphdef from nn.split first, but got {type(graphdef).__name__}."
        )
    given = _union(states)
    missing = [path for path in graphdef.paths if path not in given]
    if missing or len(given) > len(graphdef.paths):
        extra = sorted(given.keys() - set(graphdef.paths), key=str)
        found = [
            f"\n  {what}: {show_paths(paths)}"
            for what, paths in (("missing", missing), ("extra", extra))
            if paths
        ]
        raise ValueError(
            "The dicts do not fit the graphdef. Pass all that nn.split returned with it." + "".join(found)
        )
    return graphdef.treedef.unflatten([from_host(given[path]) for path in graphdef.paths])


def state(tree: Any, where: Filter = ...) -> State:
    """The arrays that `where` takes, by dotted path. A shared array is listed once, under its first path.

    >>> list(nn.state(nn.Linear(2, 3, key=0)))
    ['weight', 'bias']
    """
    return {e.path: e.value for e in select(walk(tree), where)}


def with_state(tree: T, *states: Mapping[str, Any]) -> T:
    """`tree` with the given arrays swapped in. Paths and shapes are checked; dtypes may change.

    >>> nn.with_state(nn.Linear(2, 3, key=0), {"bias": jnp.ones(3)}).bias
    Array([1., 1., 1.], dtype=float32)
    """
    graphdef, current = split(tree)
    given = _union(states)
    faults: list[tuple[str, str | None]] = []
    for path, x in given.items():
        if path not in current:
            faults.append((path, None))
        elif not isinstance(x, (*ARRAY_TYPES, np.generic)) or x.shape != getattr(
            current[path], "shape", x.shape
        ):
            faults.append((path, f"is {show_array(current[path])}, but got {show_array(x)}."))
    if faults:
        lines = [
            f"\n  {p!r} {why or 'is not the path of an array. ' + nearest(str(p), current)}"
            for p, why in faults[:5]
        ]
        raise ValueError(
            f"nn.with_state cannot place {len(faults)} of the arrays. To change a shape or add an array, "
            f"use nn.replace.{''.join(lines)}"
        )
    return merge(graphdef, current | given)


def modules(tree: Any, where: Filter = ...) -> dict[str, Any]:
    """The modules that `where` takes, by dotted path. The root's path is `""`; a shared one is listed once.

    >>> list(nn.modules(nn.Sequential(nn.Linear(2, 2, key=0), nn.Dropout(0.1)), nn.Dropout))
    ['layers.1']
    """
    entries = walk(tree)
    return {e.path: e.value for e in select_modules(entries, where) if entries[e.first] is e}
