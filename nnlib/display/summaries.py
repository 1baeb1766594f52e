"""`nn.summary`: a model's shapes, sizes and work, as a table."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from nnlib.core import Buffer, Frozen, Module, Param, eval_mode, pure, walk
from nnlib.core.compare import show_array
from nnlib.core.graph import Entry
from nnlib.core.kinds import ARRAY_TYPES
from nnlib.core.layout import MODULE
from nnlib.display import outline
from nnlib.display.flops import SCOPE, count_flops
from nnlib.display.probes import probed
from nnlib.display.table import Table, scaled, show_bytes
from nnlib.kernels.dispatch import plain_forms

_MOST_ROWS = 200


class Row(NamedTuple):
    """One module, with all that is below it."""

    module: str
    outputs: tuple[str, ...]
    trainable: int
    frozen: int
    buffers: int
    bytes: int
    flops: int | None  # None without example inputs


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """What `nn.summary` returns. `rows` has every module by path, and `total` is the root's row."""

    rows: dict[str, Row]
    _table: Table

    @property
    def total(self) -> Row:
        return self.rows[""]

    def __repr__(self) -> str:
        return self._table.text()

    def _repr_html_(self) -> str:
        return self._table.html()


def summary(model: Module, /, *example_inputs: Any, depth: int | None = None, **kwargs: Any) -> Summary:
    """A table of each module's output shapes, parameters, bytes and FLOPs, as text and as HTML.

    It traces `model(*example_inputs, **kwargs)` in eval mode and computes nothing, so the model and the
    inputs may be abstract. With no inputs it gives the counts alone. Each row includes what is below it,
    and what is shared counts once. FLOPs are those of matrix products and convolutions, two for each
    multiply-add; a branch counts its dearest arm and a while loop one pass. The table shows `depth` levels,
    or as many as fit; `.rows[path]` and `.total` hold all the numbers.

    >>> nn.summary(nn.Sequential(nn.Linear(4, 8, key=0), nn.Linear(8, 2, key=1)), jnp.ones((5, 4)))
    Path      Module      Output        Trainable  Bytes  FLOPs
    --------  ----------  ------------  ---------  -----  -----
    (model)   Sequential  float32[5,2]         58  232 B    480
    layers.0  Linear      float32[5,8]         40  160 B    320
    layers.1  Linear      float32[5,2]         18   72 B    160
    58 parameters: 58 trainable, 0 frozen. 232 B.
    """
    if not isinstance(model, Module):
        raise TypeError(
            f"nn.summary takes a module, but got {type(model).__name__}. For an Optimizer, pass opt.model."
        )
    entries = walk(model)
    sums = outline.totals(entries)
    outputs, flops = _trace(model, example_inputs, kwargs) if example_inputs or kwargs else ({}, None)
    rows = {}
    for i, (e, n) in enumerate(zip(entries, sums, strict=True)):
        if e.role == MODULE:
            name = type(e.value).__name__ if e.first == i else f"shared with {entries[e.first].path}"
            work = None if flops is None else flops[e.path]
            rows[e.path] = Row(
                name, tuple(outputs.get(e.path, ())), n[Param], n[Frozen], n[Buffer], n["bytes"], work
            )
    return Summary(rows, _table(list(_shown(entries, rows, depth)), sums[0]))


def _trace(model: Module, args: Any, kwargs: Any) -> tuple[dict[str, dict[str, None]], Counter[str]]:
    """The distinct outputs and the FLOPs of each module that the call reaches."""
    outputs: dict[str, dict[str, None]] = {}
    numbers: dict[str, int] = {}

    def around(path: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with jax.named_scope(f"{SCOPE}{numbers.setdefault(path, len(numbers))}"):
            out = call(*args, **kwargs)
        outputs.setdefault(path, {})[", ".join(map(show_array, jax.tree.leaves(out)))] = None
        return out

    leaves, treedef = jax.tree.flatten((eval_mode(model), args, kwargs))

    def run(model: Module, args: Any, kwargs: Any) -> None:
        with probed(model, around) as view:
            view(*args, **kwargs)

    def run_arrays(arrays: dict[int, Any]) -> None:
        pure(run)(*treedef.unflatten(arrays.get(i, x) for i, x in enumerate(leaves)), rng=0)

    with plain_forms():  # a tuned form may do the same work by other operations
        traced = jax.make_jaxpr(run_arrays)(
            {i: x for i, x in enumerate(leaves) if isinstance(x, ARRAY_TYPES)}
        )
    paths, flops = list(numbers), Counter[str]()
    for scopes, count in count_flops(traced.jaxpr).items():
        flops.update({paths[int(number)]: count for number in scopes})
    return outputs, flops


def _shown(entries: list[Entry], rows: dict[str, Row], depth: int | None) -> Iterator[tuple[str, Row]]:
    below = {i: [j for j in js if entries[j].role == MODULE] for i, js in outline.children(entries).items()}
    opened = outline.opened(entries, below, _MOST_ROWS if depth is None else len(entries) + 1)

    def visit(positions: Sequence[int], level: int) -> Iterator[tuple[str, Row]]:
        for i in positions:
            yield entries[i].path or "(model)", rows[entries[i].path]
            if i in opened and level != depth:
                head, hidden, tail = outline.abridge(below[i])
                yield from visit(head, level + 1)
                if hidden:
                    columns = list(zip(*(rows[entries[j].path] for j in hidden), strict=True))
                    numbers: list[Any] = [sum(filter(None, column)) for column in columns[2:]]
                    yield "...", Row(f"{len(hidden):,} more", (), *numbers)
                yield from visit(tail, level + 1)

    return visit([0], 0)


def _table(shown: list[tuple[str, Row]], total: Counter[Any]) -> Table:
    def numbers(field: str, show: Callable[[int], str] = "{:,}".format) -> list[str]:
        return [show(n) if (n := getattr(row, field)) else "" for _, row in shown]

    words = {
        "Path": [path for path, _ in shown],
        "Module": [row.module for _, row in shown],
        "Output": [" | ".join(row.outputs[:3] + ("...",) * (len(row.outputs) > 3)) for _, row in shown],
    }
    columns = words | {
        "Trainable": numbers("trainable"),
        "Frozen": numbers("frozen"),
        "Buffers": numbers("buffers"),
        "Bytes": numbers("bytes", show_bytes),
        "FLOPs": numbers("flops", lambda n: scaled(n, 1000, ["", "k", "M", "G", "T", "P"])),
    }
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    trainable, frozen, size = total[Param], total[Frozen], outline.show_size(total)
    caption = f"{trainable + frozen:,} parameters: {trainable:,} trainable, {frozen:,} frozen. {size}."
    return Table(
        list(columns), list(zip(*columns.values(), strict=True)), len(words.keys() & columns), caption
    )
