"""The one filter language that selects arrays and modules."""

import fnmatch
import re
from collections.abc import Callable
from typing import Any, TypeAlias

from nnlib.core.compare import nearest
from nnlib.core.graph import Entry, arrays
from nnlib.core.kinds import Kind
from nnlib.core.layout import MODULE, Node, show_static

Filter: TypeAlias = Any


class _Combination:
    def __init__(self, *filters: Filter) -> None:
        self.filters = filters

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(show_static, self.filters))})"


class All(_Combination):
    """A filter for what every one of `filters` takes.

    >>> model = nn.Sequential(nn.Linear(2, 2, key=0), nn.LayerNorm(2))
    >>> list(nn.state(model, nn.All(nn.Linear, "*.bias")))
    ['layers.0.bias']
    """


class Not(_Combination):
    """A filter for what none of `filters` takes, and what is not inside anything that they take.

    >>> list(nn.state(nn.Linear(2, 2, key=0), nn.Not("bias")))
    ['weight']
    """


def glob_matcher(glob: str) -> Callable[[str], Any]:
    pattern = re.compile(fnmatch.translate(glob))
    return lambda path: path == glob or pattern.match(path)


def _names(entries: list[Entry], entry: Entry) -> list[str]:
    """An entry's path, and those of the containers between it and its module."""
    start = len(entries[entry.parent].path) + 1 if entry.parent >= 0 else 0
    return [entry.path, *(entry.path[:i] for i in range(start, len(entry.path)) if entry.path[i] == ".")]


def _hits(entries: list[Entry], where: Filter, modules: bool) -> list[bool]:
    """Which entries a filter that is no combination names directly."""
    if where is ...:
        return [True] * len(entries)
    if isinstance(where, Kind):
        holders = {e.parent for e in entries if e.role is where} if modules else ()
        return [e.role is where or i in holders for i, e in enumerate(entries)]
    if isinstance(where, type) and issubclass(where, Node):
        return [isinstance(e.value, where) for e in entries]
    if isinstance(where, str):
        matches = glob_matcher(where)
        hits = [any(map(matches, _names(entries, e))) for e in entries]
        if not any(hits):
            raise ValueError(
                f"The filter {where!r} matches nothing. {nearest(where, (e.path for e in entries))}"
            )
        return hits
    if callable(where) and not isinstance(where, type | Node):
        return [(e.role == MODULE) == modules and bool(where(e.path, e.value)) for e in entries]
    raise TypeError(
        f"{show_static(where)} is not a filter. Use nn.Param, nn.Buffer, nn.Frozen, a module class, a glob, "
        "a predicate (path, value), ..., a tuple of filters, nn.All or nn.Not."
    )


def _match(entries: list[Entry], where: Filter, modules: bool, below: bool) -> list[bool]:
    if isinstance(where, Not):
        return [not hit for hit in _match(entries, where.filters, modules, True)]
    if isinstance(where, All | tuple | list):
        combine, parts = (all, where.filters) if isinstance(where, All) else (any, where)
        results = [_match(entries, part, modules, below) for part in parts]
        return [combine(result[i] for result in results) for i in range(len(entries))]
    hits = _hits(entries, where, modules)
    if below and not isinstance(where, Kind):
        for i, e in enumerate(entries):
            hits[i] = hits[i] or (e.parent >= 0 and hits[e.parent])
    # What is shared is taken under all its paths or under none.
    taken = {e.first for e, hit in zip(entries, hits, strict=True) if hit}
    return [e.first in taken for e in entries]


def select(entries: list[Entry], where: Filter) -> list[Entry]:
    """The arrays that `where` takes, each under its first path. A predicate is asked about arrays."""
    if where is ... or type(where) is Kind:  # the usual filters need no look at the modules above
        return [e for e in arrays(entries) if where is ... or e.role is where]
    hits = _match(entries, where, modules=False, below=True)
    return [e for e in arrays(entries) if hits[e.first]]


def select_modules(entries: list[Entry], where: Filter, *, below: bool = False) -> list[Entry]:
    """The modules that `where` takes, under all their paths. A predicate is asked about modules."""
    hits = _match(entries, where, modules=True, below=below)
    return [e for e, hit in zip(entries, hits, strict=True) if hit and e.role == MODULE]


def nothing_to_do(action: str, where: Filter, what: str) -> ValueError:
    return ValueError(
        f"{action} has nothing to do: the filter {show_static(where)} takes no {what}. "
        "nn.modules(model) and nn.state(model) list the paths."
    )
