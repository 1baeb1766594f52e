"""How JAX flattens a module.

JAX knows only trees. So the outermost module that is being flattened cuts every second reference to a
shared submodule, leaves a `Tie` in its place, and mends the cuts when it is unflattened.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from jax import tree_util

from nnlib.core.layout import STATIC, Layout, Node, attributes, build, from_attributes, items, join

Route = tuple[int, ...]  # slot numbers, from a module down


@tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Tie:
    """Stands at `route` for the module that is also at `target`."""

    path: str
    route: Route = dataclasses.field(repr=False)
    target: Route = dataclasses.field(repr=False)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"This layer is shared with {self.path!r}, and an `is_leaf` stopped a flatten above it. "
            "Reach submodules with nn.modules or nn.map_modules."
        )


def _find_ties(node: Node, path: str, route: Route, first: dict[int, tuple[str, Route]]) -> Iterator[Tie]:
    values, layout = items(node), node.__layout__
    for i in layout.submodules:
        child, here = values[i], (*route, i)
        if id(child) in first:
            yield Tie(first[id(child)][0], here, first[id(child)][1])
        elif isinstance(child, Node):
            first[id(child)] = join(path, layout.slots[i].path), here
            if child.__layout__.submodules:
                yield from _find_ties(child, *first[id(child)], first)


def _ways(ties: tuple[Tie, ...]) -> dict[Any, Any]:
    """The routes to the ties and to their targets, as nested dicts."""
    ways: dict[Any, Any] = {}
    for tie in ties:
        for route in (tie.target, tie.route):
            way = ways
            for i in route:
                way = way.setdefault(i, {})
        way["tie"] = tie
    return ways


def _relink(node: Any, way: dict[Any, Any], cut: bool, route: Route, done: dict[Route, Any]) -> Any:
    """Copy the modules on the way to each tie, with the tie put in (`cut`) or with its target put back."""
    if "tie" in way:
        return way["tie"] if cut else done.get(way["tie"].target, node)
    if way and isinstance(node, Node):
        values = items(node)
        for i in sorted(way):
            values[i] = _relink(values[i], way[i], cut, (*route, i), done)
        node = build(node.__layout__, values)
        node.__dict__["__ties__"] = () if cut else None
    done[route] = node
    return node


def _flatten(node: Node) -> tuple[list[Any], Any]:
    ties = node.__ties__
    if ties is None:
        ties = node.__dict__["__ties__"] = tuple(_find_ties(node, "", (), {}))
    layout = node.__layout__
    children = attributes(_relink(node, _ways(ties), True, (), {}) if ties else node)
    for i, field in layout.mixed:
        pairs = zip(field.slots, field.split(children[i]), strict=True)
        children[i] = field.treedef.unflatten([slot if slot.role == STATIC else item for slot, item in pairs])
    return children, (layout, ties) if ties else layout


def _flatten_with_keys(node: Node) -> tuple[Any, Any]:
    children, aux = _flatten(node)
    return list(zip(map(tree_util.GetAttrKey, node.__layout__.names), children, strict=True)), aux


def _unflatten(aux: Any, children: Iterable[Any]) -> Node:
    if type(aux) is Layout:
        node, ties = from_attributes(aux, children), ()
    else:
        layout, ties = aux
        node = _relink(from_attributes(layout, children), _ways(ties), False, (), {})
    node.__dict__["__ties__"] = ties
    return node


def register(cls: type[Node]) -> None:
    tree_util.register_pytree_with_keys(cls, _flatten_with_keys, _unflatten, _flatten)
