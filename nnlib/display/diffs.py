"""`nn.diff`: where two models differ."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from nnlib.core import Module, state
from nnlib.core.compare import differences
from nnlib.core.kinds import is_key
from nnlib.display.outline import abridge, sharding_of
from nnlib.display.table import Table
from nnlib.display.views import optimizer_parts, show_sharding
from nnlib.optim import Optimizer


class Diff(dict[str, tuple[str, str]]):
    """What `nn.diff` returns: for each path, what the two sides have there."""

    same = ""  # what to say if it is empty

    def _table(self) -> Table:
        head, hidden, tail = abridge([(path or "(root)", *sides) for path, sides in self.items()])
        rows = [*head, *[("...", f"{len(hidden):,} more", "")] * bool(hidden), *tail]
        return Table(("Path", "First", "Second"), rows, words=3, caption="" if self else self.same)

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()


def diff(a: Any, b: Any, *, values: bool = False) -> Diff:
    """Where two models, Optimizers or other pytrees differ, as `{path: (what a has, what b has)}`.

    It compares what makes `jax.jit` compile again: classes, static values, kinds, sharing, shapes, dtypes,
    weak types and placement. With `values`, it also compares the contents of the arrays. The result shows
    as a table, and is false if there is no difference.

    >>> model = nn.Sequential(nn.Dropout(0.1))
    >>> nn.diff(model, nn.replace(model, {"layers.0.rate": 0.2}))
    Path           First  Second
    -------------  -----  ------
    layers.0.rate  0.1    0.2
    """
    is_alike = jax.tree.structure(a) == jax.tree.structure(b)
    a, b = jax.tree.map(
        lambda x: optimizer_parts(x, values=values) if isinstance(x, Optimizer) else x,
        (a, b),
        is_leaf=lambda x: isinstance(x, Optimizer | Module),
    )
    found = Diff((path, (x, y)) for path, x, y in differences(a, b))
    if not is_alike and not found:  # all else that an Optimizer holds is in its parts
        found["tx"] = "a transformation", "one with other code or constants"
    left, right = state(a), state(b)
    for path, x in left.items():
        if path in right and path not in found and np.shape(x) == np.shape(right[path]):
            for sides in _array_differences(x, right[path], values):
                found.setdefault(path, sides)
    found.same = (
        "No difference." if values else "No difference in structure. values=True compares the values."
    )
    return found


def _array_differences(x: Any, y: Any, values: bool) -> Iterator[tuple[str, str]]:
    pair = (x, y)
    weak = [getattr(z, "weak_type", False) for z in pair]
    if weak[0] != weak[1]:
        yield _both(["weakly typed" if is_weak else "strongly typed" for is_weak in weak])
    places = [sharding_of(z) for z in pair]
    if all(places) and places[0] != places[1]:
        yield _both([show_sharding(place) for place in places])
    elif all(places) and all(isinstance(z, jax.Array) for z in pair) and x.committed != y.committed:
        yield _both(["committed to its device" if z.committed else "uncommitted" for z in pair])
    if values and all(isinstance(z, jax.Array | np.ndarray) for z in pair):
        x, y = (np.asarray(jax.random.key_data(z) if is_key(z.dtype) else z) for z in pair)
        unequal = (x != y) & ((x == x) | (y == y))  # NaN equals NaN
        if unequal.any():
            gap = np.abs(x[unequal].astype(np.complex128) - y[unequal].astype(np.complex128)).max()
            yield f"{unequal.sum():,} of {x.size:,} values differ", f"by up to {gap:.3g}"


def _both(texts: list[str]) -> tuple[str, str]:
    return texts[0], texts[1]
