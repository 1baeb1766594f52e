"""Copies of a model that differ in mode, in what is trainable, or in nothing."""

import dataclasses
from typing import Any, TypeVar

import jax

from nnlib.core.filters import Filter, nothing_to_do, select, select_modules
from nnlib.core.graph import rebuild, walk
from nnlib.core.kinds import ARRAY_TYPES, Frozen, Kind, Param, copy_array
from nnlib.core.layout import Layout, build, join

T = TypeVar("T")


def _set_mode(tree: T, where: Filter, training: bool) -> T:
    chosen = {id(e.value) for e in select_modules(walk(tree), where, below=True)}
    if not chosen and isinstance(where, str):
        raise nothing_to_do("Switching the mode", where, "module")

    def make(old: Any, layout: Layout, values: list[Any]) -> Any:
        switch = id(old) in chosen and old.training != training
        return build(layout.with_static("training", training) if switch else layout, values)

    return rebuild(tree, make)


def eval_mode(tree: T, where: Filter = ...) -> T:
    """`tree` with `training=False` in the modules that `where` takes and in all below them.

    >>> nn.eval_mode(nn.Dropout(0.5))(jnp.ones(3))
    Array([1., 1., 1.], dtype=float32)
    """
    return _set_mode(tree, where, False)


def train_mode(tree: T, where: Filter = ...) -> T:
    """`tree` with `training=True` in the modules that `where` takes and in all below them.

    >>> nn.train_mode(nn.eval_mode(nn.Dropout(0.5))).training
    True
    """
    return _set_mode(tree, where, True)


def _change_kind(tree: T, where: Filter, action: str, before: Kind, after: Kind) -> T:
    entries = walk(tree)
    chosen = {e.path: e for e in select(entries, where) if e.role is before}
    if not chosen:
        raise nothing_to_do(action, where, f"nn.{before}")
    for e in chosen.values():
        if e.parent < 0:
            raise ValueError(
                f"{action} cannot change {e.path!r}, which no module holds. Make it an attribute of one."
            )
    paths = {id(entries[e.parent].value): entries[e.parent].path for e in chosen.values()}

    def make(old: Any, layout: Layout, values: list[Any]) -> Any:
        def changed(slot: Any) -> Any:
            return (
                dataclasses.replace(slot, role=after) if join(paths[id(old)], slot.path) in chosen else slot
            )

        if id(old) in paths:
            fields = (dataclasses.replace(f, slots=tuple(map(changed, f.slots))) for f in layout.fields)
            layout = Layout.of(layout.cls, fields)
        return build(layout, values)

    return rebuild(tree, make)


def freeze(tree: T, where: Filter = ...) -> T:
    """`tree` with the parameters that `where` takes turned `nn.Frozen`. Paths and modes do not change.

    >>> list(nn.state(nn.freeze(nn.Linear(2, 2, key=0), "weight"), nn.Param))
    ['bias']
    """
    return _change_kind(tree, where, "nn.freeze", Param, Frozen)


def unfreeze(tree: T, where: Filter = ...) -> T:
    """`tree` with the frozen parameters that `where` takes made trainable again.

    >>> list(nn.state(nn.unfreeze(nn.freeze(nn.Linear(2, 2, key=0))), nn.Param))
    ['weight', 'bias']
    """
    return _change_kind(tree, where, "nn.unfreeze", Frozen, Param)


def clone(tree: T) -> T:
    """An independent copy of `tree`, with arrays of its own. What is shared inside it stays shared.

    >>> layer = nn.Linear(2, 2, key=0)
    >>> len(nn.state(nn.Sequential(layer, layer))), len(nn.state(nn.Sequential(layer, nn.clone(layer))))
    (2, 4)
    """
    return jax.tree.map(lambda x: copy_array(x) if isinstance(x, ARRAY_TYPES) else x, rebuild(tree))
