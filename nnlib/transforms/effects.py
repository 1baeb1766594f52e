"""The one mechanism behind every transform.

A body runs under a JAX trace of its own, where the enclosing call's cells cannot be written. `Effects` moves
them into that trace while the body runs, and hands back what was written, drawn and captured as plain
values. The transform passes those out through JAX, and commits them on the other side.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from nnlib.core.calls import nodes
from nnlib.core.cells import Cell, current_trace, running, scope
from nnlib.core.layout import attach, is_node

Values = dict[str, Any]  # by the key of a cell


class Outcome(NamedTuple):
    """What leaves a body."""

    out: Any
    closed: Values  # written to the cells that the body closes over
    passed: Values  # written to the modules that JAX passed to it
    captured: list[dict[str, list[Any]]]  # for each tape


def is_idle() -> bool:
    """Whether no call or capture is running, so that JAX's own transform does all that is needed."""
    return not running.depth and not running.tapes


def _nodes(tree: Any) -> list[Any]:
    return [
        node for root in jax.tree.leaves(tree, is_leaf=is_node) if is_node(root) for _, node in nodes(root)
    ]


def _copy(tree: Any) -> Any:
    """New module objects that hold the buffers' present values."""
    return jax.tree.map(lambda x: x, tree)


class Effects:
    """One use of a transform. `passed` is the pytree that JAX will slice or carry for the body."""

    def __init__(self, name: str, passed: Any = ()) -> None:
        self.name = name
        self.trace = trace = current_trace()
        self.cells = {
            f"{cell.path} #{i}": cell for i, cell in enumerate(running.cells) if cell.trace == trace
        }
        self.tapes = [tape for tape in running.tapes if tape.trace == trace]
        self.written: set[str] = set()
        keys = {cell: key for key, cell in self.cells.items()}
        # For each module in `passed`, the key of each buffer that can be written.
        self.places = [
            {name: keys[cell] for name, cell in (node.__cells__ or {}).items() if cell in keys}
            for node in _nodes(passed)
        ]

    def values(self) -> Values:
        return {key: cell.value for key, cell in self.cells.items()}

    def buffers(self, like_passed: Any) -> Values:
        """What a pytree with the structure of `passed` holds in the places that can be written."""
        pairs = zip(_nodes(like_passed), self.places, strict=False)
        return {key: getattr(node, name) for node, place in pairs for name, key in place.items()}

    def run(self, body: Callable[[Any], Any], passed: Any = (), values: Values | None = None) -> Outcome:
        """Run `body(passed)` under the present trace, with the cells holding `values`."""
        passed, own = _copy(passed), []
        for node, place in zip(_nodes(passed), self.places, strict=True):
            cells = {name: Cell(self.cells[key].path, getattr(node, name)) for name, key in place.items()}
            own += [(place[name], cell) for name, cell in cells.items()]
            attach(node, cells)
        saved_cells = [(cell, cell.value, cell.written) for cell in self.cells.values()]
        saved_tapes = [(tape, tape.values) for tape in self.tapes]
        trace = current_trace()
        try:
            for key, cell in self.cells.items():
                cell.bind(cell.value if values is None else values[key])
                cell.trace, cell.written = trace, False
            for tape in self.tapes:
                tape.values, tape.trace = {}, trace
            with scope([cell for _, cell in own]):
                out = _copy(body(passed))
            closed = {key: cell.value for key, cell in self.cells.items() if cell.written}
            captured = [tape.values for tape in self.tapes]
        finally:
            for cell, value, written in saved_cells:
                cell.bind(value)
                cell.trace, cell.written = self.trace, written
            for tape, found in saved_tapes:
                tape.values, tape.trace = found, self.trace
        through: Values = {}
        for key, cell in own:
            if cell.written and (key in closed or through.setdefault(key, cell.value) is not cell.value):
                raise RuntimeError(
                    f"The body of {self.name} writes {cell.path!r} both through an argument and by another way, "
                    "so one write would be lost. Use only the argument."
                )
        self.written |= closed.keys() | through.keys()
        return Outcome(out, closed, through, captured)

    def commit(self, values: Values, captured: list[dict[str, list[Any]]]) -> None:
        """Back in the enclosing trace, make the body's writes and captured values count."""
        for key in self.written & values.keys():
            self.cells[key].write(values[key])
        for tape, found in zip(self.tapes, captured, strict=False):
            for path, outputs in found.items():
                tape.values.setdefault(path, []).extend(outputs)
