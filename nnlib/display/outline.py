"""What a view of a model shows: the totals below each module, and which rows fit."""

import math
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any, TypeVar

import jax

from nnlib.core.graph import Entry
from nnlib.core.kinds import ARRAY_TYPES, Kind
from nnlib.core.layout import MODULE
from nnlib.display.table import show_bytes

T = TypeVar("T")

_MOST, _HEAD, _TAIL = 48, 12, 4


def abridge(items: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
    """The items to show first, those to leave out, and those to show last."""
    if len(items) <= _MOST:
        return items, (), ()
    return items[:_HEAD], items[_HEAD:-_TAIL], items[-_TAIL:]


def children(entries: list[Entry]) -> dict[int, list[int]]:
    """For each position, the positions directly below it. The roots are below -1."""
    below: dict[int, list[int]] = {i: [] for i in range(-1, len(entries))}
    for i, entry in enumerate(entries):
        below[entry.parent].append(i)
    return below


def opened(entries: list[Entry], below: dict[int, list[int]], rows: int) -> set[int]:
    """The modules whose insides are shown: the outermost first, until `rows` rows are used."""
    found, queue = set(), deque([-1])
    while queue and rows > 0:
        found.add(i := queue.popleft())
        head, _, tail = abridge(below[i])
        rows -= len(head) + len(tail)
        queue.extend(j for j in (*head, *tail) if entries[j].role == MODULE and entries[j].first == j)
    return found


def sharding_of(x: Any) -> Any:
    """Where an array lies, if it says. A tracer does not."""
    return None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)


def totals(entries: list[Entry]) -> list[Counter[Any]]:
    """For each entry, the elements of each kind, `"bytes"` and `"device bytes"` in it, shared ones once."""
    sums: list[Counter[Any]] = [Counter() for _ in entries]
    for i in reversed(range(len(entries))):
        x, role, parent = entries[i].value, entries[i].role, entries[i].parent
        if type(role) is Kind and entries[i].first == i and isinstance(x, ARRAY_TYPES):
            sharding, size = sharding_of(x), math.prod(x.shape)
            local = math.prod(sharding.shard_shape(x.shape)) if sharding else size
            sums[i].update(
                {role: size, "bytes": size * x.dtype.itemsize, "device bytes": local * x.dtype.itemsize}
            )
        if parent >= 0:
            sums[parent].update(sums[i])
    return sums


def show_size(total: Counter[Any]) -> str:
    local = total["device bytes"]
    return show_bytes(total["bytes"]) + (
        f", {show_bytes(local)} on each device" if local != total["bytes"] else ""
    )
