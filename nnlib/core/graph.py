"""Walking and copying any pytree of modules, by dotted path."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from nnlib.core.kinds import ARRAY_TYPES, Buffer, Kind, Param, is_inexact
from nnlib.core.layout import MODULE, STATIC, Layout, Node, Role, Slot, build, dotted, is_node, items, join


class Entry(NamedTuple):
    """One path of a tree. What is shared has an entry under each of its paths."""

    path: str
    value: Any
    role: Role  # a Kind, MODULE or STATIC
    parent: int  # the position of the entry of the module that holds it, or -1
    first: int  # the position of the entry of its first path: its own, unless it is shared
    stacked: int  # how many Stacks it is in, each of which gives its arrays a leading axis


_entry = functools.partial(tuple.__new__, Entry)  # twice as quick as Entry(...), which `split` feels


def _loose_role(value: Any) -> Role:
    """Outside any module, an array is what `jax.grad` takes it for."""
    if isinstance(value, Node):
        return MODULE
    if isinstance(value, ARRAY_TYPES):
        return Param if is_inexact(value) else Buffer
    return STATIC


def _places(node: Node, statics: bool) -> Iterator[tuple[Slot, Any]]:
    layout, values = node.__layout__, items(node)
    if not statics:
        return zip(layout.slots, values, strict=True)
    by_slot = dict(zip(map(id, layout.slots), values, strict=True))
    return ((s, by_slot.get(id(s), s.value)) for field in layout.fields for s in field.slots)


def walk(tree: Any, *, statics: bool = False) -> list[Entry]:
    """Every module and array of `tree`, parents first. First paths come in the order of JAX's leaves."""
    entries: list[Entry] = []
    seen: dict[int, int] = {}
    roots = [((), tree)] if isinstance(tree, Node) else jax.tree.leaves_with_path(tree, is_leaf=is_node)
    for keys, value in roots:
        start, role = len(entries), _loose_role(value)
        if role is MODULE:
            _visit(entries, seen, statics, dotted(keys), value, -1, 0)
        elif statics or role is not STATIC:
            entries.append(Entry(dotted(keys), value, role, -1, start, 0))
        for e in entries[start:] if start else ():
            if e.first < start:
                raise ValueError(
                    f"{entries[e.first].path!r} and {e.path!r} are one {type(e.value).__name__}, but no module "
                    "holds both, so JAX would untie them. Put both in one parent module, or nn.clone one."
                )
    return entries


# No recursion here is a closure: one that calls itself is a reference cycle, and would keep the arrays alive.
def _visit(
    entries: list[Entry], seen: dict[int, int], statics: bool, path: str, node: Any, parent: int, stacked: int
) -> None:
    here = len(entries)
    first = seen.setdefault(id(node), here)
    entries.append(_entry((path, node, MODULE, parent, first, stacked)))
    prefix, stacked = path + "." if path else "", stacked + node.__stacked__
    for slot, item in _places(node, statics):
        if slot.role is MODULE and isinstance(item, Node):
            _visit(entries, seen, statics, prefix + slot.path, item, here, stacked)
        elif statics or slot.role is not STATIC:
            # A shared module's entries repeat in the same order, so each is as far from its first.
            origin = len(entries) if first == here else entries[first + len(entries) - here].first
            entries.append(_entry((prefix + slot.path, item, slot.role, here, origin, stacked)))


def arrays(entries: list[Entry]) -> list[Entry]:
    """The entries of the arrays, each under its first path."""
    found = [e for i, e in enumerate(entries) if e.first == i and type(e.role) is Kind]
    if len({e.path for e in found}) < len(found):
        paths = sorted(e.path for e in found)
        twice = next(a for a, b in zip(paths, paths[1:], strict=False) if a == b)  # noqa: RUF007
        raise ValueError(f"Two arrays have the path {twice!r}. Rename the dict key that causes it.")
    return found


def check_untied(entries: list[Entry], owner: str = "") -> None:
    """Refuse one array object in two trainable slots: the first update would untie them."""
    seen: dict[int, str] = {}
    for e in arrays(entries):
        if (
            e.role is Param
            and isinstance(e.value, jax.Array)
            and seen.setdefault(id(e.value), e.path) != e.path
        ):
            raise ValueError(
                f"{join(owner, seen[id(e.value)])} and {join(owner, e.path)} are one array, which training would "
                "untie. To tie them, share the module that holds it; to keep them apart, use jnp.copy or nn.clone."
            )


def rebuild(tree: Any, make: Callable[[Any, Layout, list[Any]], Any] | None = None) -> Any:
    """A copy of `tree` with new module objects and the same sharing.

    `make(old, layout, items)` builds each module, children first, in place of `build(layout, items)`.
    """
    if not isinstance(tree, Node):
        walk(tree)  # refuses roots that share a module
    return jax.tree.map(functools.partial(_rebuilt, {}, make), tree, is_leaf=is_node)


def _rebuilt(done: dict[int, Any], make: Any, node: Any) -> Any:
    if not isinstance(node, Node):
        return node
    if id(node) not in done:
        values, layout = items(node), node.__layout__
        for i in layout.submodules:
            values[i] = _rebuilt(done, make, values[i])
        done[id(node)] = make(node, layout, values) if make else build(layout, values)
    return done[id(node)]
