"""Putting other values and modules into a model."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax

from nnlib.core.compare import nearest, show_array
from nnlib.core.filters import Filter, nothing_to_do, select_modules
from nnlib.core.graph import Entry, arrays, check_untied, rebuild, walk
from nnlib.core.kinds import ARRAY_TYPES
from nnlib.core.layout import (
    MODULE,
    STATIC,
    Layout,
    Node,
    attributes,
    build,
    dotted,
    is_item,
    is_node,
    items,
    join,
)
from nnlib.core.module import analyse_all, assemble
from nnlib.core.readonly import lock
from nnlib.core.stacking import stack_modules, unstack_module

T = TypeVar("T")
Edits = dict[str, Callable[[Any], Any]]  # from a path inside one module to a function of the old value


def _edit_container(tree: Any, base: str, edits: Edits) -> Any:
    """Apply the edits that lie in a container, and remove them from `edits`."""
    return jax.tree.map_with_path(
        lambda keys, x: edits.pop(join(base, dotted(keys)), lambda x: x)(x),
        tree,
        is_leaf=lambda keys, x: is_item(x) or join(base, dotted(keys)) in edits,
        is_leaf_takes_path=True,
    )


class _Surgery:
    """Copies a tree with edits, keeping what was shared shared, also inside the values that are put in."""

    def __init__(self, tree: Any) -> None:
        self.tree, self.entries = tree, walk(tree)
        self.originals = {id(e.value) for e in self.entries if e.role == MODULE}
        self.edits: dict[int, Edits] = {}  # by the id of the module, or of None for a root container
        self.copies: dict[int, tuple[Any, Any]] = {}

    def plan(self, holder: int, path: str, change: Callable[[Any], Any]) -> None:
        """Have `change` rewrite `path`, which the entry at position `holder` holds."""
        owner = self.entries[holder] if holder >= 0 else Entry("", None, STATIC, -1, -1, 0)
        inside = path[len(owner.path) + 1 :] if owner.path else path
        training = getattr(owner.value, "training", None)

        def edit(old: Any) -> Any:
            new = change(old)
            mode = getattr(old, "training", None) if training is None else training
            if not any(map(is_node, jax.tree.leaves(lock(new, is_item), is_leaf=is_node))):
                return new
            return jax.tree.map(lambda x: self.copy(x, mode), lock(new, is_item), is_leaf=is_node)

        self.edits.setdefault(id(owner.value), {})[inside] = edit

    def copy(self, node: Any, training: bool | None = None) -> Any:
        """The copy of a module. One that is new to the tree takes the mode `training`."""
        if not isinstance(node, Node):
            return node
        if id(node) not in self.copies:
            self.copies[id(node)] = node, None
            layout, values = node.__layout__, items(node)
            if training is not None and id(node) not in self.originals:
                layout = layout.with_static("training", training)
            for i in layout.submodules:
                values[i] = self.copy(values[i], training)
            new = self._edited(build(layout, values), self.edits.get(id(node), {}))
            self.copies[id(node)] = self.copies[id(new)] = node, new
        if self.copies[id(node)][1] is None:
            raise ValueError(
                f"A {type(node).__name__} would hold itself, which is a cycle. Put in an nn.clone of it."
            )
        return self.copies[id(node)][1]

    def _edited(self, node: Any, edits: Edits) -> Any:
        if not edits:
            return node
        layout, names = node.__layout__, {path.partition(".")[0] for path in edits}
        values = layout.statics | dict(zip(layout.names, attributes(node), strict=True))
        changed = {name: _edit_container(values[name], name, edits) for name in names if name in values}
        kept = {field.name: (field, values[field.name]) for field in layout.fields}
        kinds = {slot.path: slot.role for slot in layout.slots}
        return assemble(layout.cls, kept | analyse_all(layout.cls, changed, kinds))

    def run(self) -> Any:
        copied = jax.tree.map(self.copy, self.tree, is_leaf=is_node)
        result = _edit_container(copied, "", self.edits.get(id(None), {}))
        self.unused = [(owner, inside) for owner, edits in self.edits.items() for inside in edits]
        self.edits.clear()  # they refer back to `self`, which would keep the old arrays alive
        entries = walk(result)
        if isinstance(result, Node):
            check_untied(entries)
        _check_depths(entries)
        return result


def _check_depths(entries: list[Entry]) -> None:
    for e in arrays(entries):
        depths, above = [], e
        while above.stacked:
            above = entries[above.parent]
            if above.value.__stacked__:
                depths.append(above.value.depth)
        if isinstance(e.value, ARRAY_TYPES) and list(e.value.shape[: len(depths)]) != depths[::-1]:
            raise ValueError(
                f"{e.path!r} is in a Stack of depth {depths[0]}, but is {show_array(e.value)}. "
                "Use nn.map_modules, which changes each layer of the Stack."
            )


def replace(tree: T, changes: Mapping[str, Any]) -> T:
    """`tree` with the attribute or item at each path swapped: a layer, a rate, a missing bias.

    A new module takes its parent's mode. An unmarked array takes the kind of the one that it replaces.

    >>> model = nn.Sequential(nn.Linear(2, 2, key=0), nn.Dropout(0.1))
    >>> nn.replace(model, {"layers.1.rate": 0.5}).layers[1].rate
    0.5
    """
    surgery = _Surgery(tree)
    holders = {e.path: i for i, e in enumerate(surgery.entries) if e.role == MODULE}
    for path, value in changes.items():
        above = [path[:i] for i in reversed(range(len(path))) if i == 0 or path[i] == "."]
        if outer := next((p for p in above if p in changes), None):
            raise ValueError(f"nn.replace got both {outer!r} and {path!r} inside it. Use two calls.")
        holder = next((holders[p] for p in above if p in holders), -1)
        surgery.plan(holder, path, lambda _, value=value: value)  # type: ignore[misc]
    result = surgery.run()
    for owner, inside in surgery.unused:
        path = join(next((e.path for e in surgery.entries if id(e.value) == owner), ""), inside)
        known = (e.path for e in walk(tree, statics=True))
        raise ValueError(f"nn.replace found nothing at {path!r}. {nearest(path, known)}")
    return result


def _retie(new: Any, old: Any) -> Any:
    """`new` with each unchanged copy of a submodule of `old` swapped for that submodule.

    Every edit returns new objects throughout, which would cut the submodules that `old` shares with others.
    """

    def identity(module: Any) -> Any:
        leaves, treedef = jax.tree.flatten(module)
        return (treedef, *map(id, leaves)) if leaves else id(module)

    def make(copy: Any, layout: Layout, values: list[Any]) -> Any:
        return known[identity(copy)] if identity(copy) in known else build(layout, values)

    known = {identity(e.value): e.value for e in walk(old) if e.role == MODULE}
    has_copies = any(
        known.get(identity(e.value), e.value) is not e.value for e in walk(new) if e.role == MODULE
    )
    return rebuild(new, make) if has_copies else new


def map_modules(fn: Callable[[Any], Any], tree: T, where: Filter) -> T:
    """`tree` with `fn(module)` in the place of each module that `where` takes, innermost first.

    A shared module is passed once and stays shared. In a `Stack`, `fn` gets each layer's module in turn.

    >>> model = nn.Sequential(nn.Linear(2, 2, key=0), nn.LayerNorm(2))
    >>> type(nn.map_modules(lambda _: nn.RMSNorm(2), model, nn.LayerNorm).layers[1]).__name__
    'RMSNorm'
    """
    surgery = _Surgery(tree)
    entries = surgery.entries
    chosen = select_modules(entries, where)
    if not chosen:
        raise nothing_to_do("nn.map_modules", where, "module")
    paths = {e.path for e in chosen}
    has_sharing = any(e.first != i for i, e in enumerate(entries))
    results: dict[int, Any] = {}

    def once(module: Any) -> Any:
        if id(module) not in results:
            results[id(module)] = _retie(fn(module), module) if has_sharing else fn(module)
        return results[id(module)]

    def each_layer(inner: Entry) -> Callable[[Any], Any]:
        def is_chosen(path: str, _: Any) -> bool:
            return join(inner.path, path) in paths

        depth = entries[inner.parent].value.depth
        return lambda old: stack_modules(
            [map_modules(fn, one, is_chosen) for one in unstack_module(old, depth)]
        )

    for e in chosen:
        while e.stacked and entries[e.parent].stacked:
            e = entries[e.parent]
        surgery.plan(e.parent, e.path, each_layer(e) if e.stacked else once)
    return surgery.run()
