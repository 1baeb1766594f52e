"""Arithmetic on the sizes of free axes.

JAX's only public view of a symbolic size is its text, such as `floordiv(time + 1, 2)`, so that is what
gets evaluated: over integers to verify, and over graph values to compute a size at run time.
"""

import ast
import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax

from nnlib.onnx.errors import ExportError

Size = Any  # an int, or one of JAX's symbolic sizes, whose class is private
Shape = tuple[Size, ...]

_ON_INTEGERS: dict[str, Callable[[int, int], int]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mult": operator.mul,
    "Pow": operator.pow,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": max,
    "min": min,
    "GtE": operator.ge,
    "LtE": operator.le,
    "Eq": operator.eq,
}


def is_static(*sizes: Size) -> bool:
    return not any(map(jax.export.is_symbolic_dim, sizes))


def kept_shape(shape: Shape, axes: Iterable[int]) -> Shape:
    """The shape after a reduction over `axes` with `keepdims=True`."""
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> ast.expr:
    return ast.parse(text.replace("^", "**").strip(), mode="eval").body


def evaluate(size: Size, axes: Mapping[str, Any], apply: Callable[[str, Any, Any], Any] | None = None) -> Any:
    """The value of a size or a constraint. `apply(operation, a, b)` replaces integer arithmetic."""
    do = apply or (lambda operation, a, b: _ON_INTEGERS[operation](a, b))

    def visit(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return axes[name]
            case ast.UnaryOp(ast.USub(), operand):
                return do("Sub", 0, visit(operand))
            case ast.BinOp(a, operation, b) | ast.Compare(a, [operation], [b]):
                return do(type(operation).__name__, visit(a), visit(b))
            case ast.Call(ast.Name(name), [a, b]):
                return do(name, visit(a), visit(b))
        raise ExportError(f"Cannot compute the size '{size}'.")

    return visit(_parse(str(size)))


class Source(NamedTuple):
    """Where a free axis can be read: `inputs[index].shape[axis] == factor * size + offset`."""

    input: int
    axis: int
    factor: int
    offset: int


def find_sources(shapes: Iterable[Shape]) -> dict[str, Source]:
    """For each free axis that the input shapes name, the input axis that gives its size."""
    sources: dict[str, Source] = {}
    named: set[str] = set()
    for index, shape in enumerate(shapes):
        for axis, size in enumerate(shape):
            names = set() if is_static(size) else size.get_vars()
            named |= names
            if len(names) == 1 and "(" not in str(size) and "^" not in str(size):
                (name,) = names
                offset = evaluate(size, {name: 0})
                sources.setdefault(name, Source(index, axis, evaluate(size, {name: 1}) - offset, offset))
    if unknown := sorted(named - set(sources)):
        raise ExportError(
            f"No input axis gives the size of {', '.join(map(repr, unknown))}. "
            "In `shapes`, each name needs an axis of its own, such as 'n', '2*n' or 'n + 1'."
        )
    return sources
