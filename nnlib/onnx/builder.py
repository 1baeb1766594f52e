"""Build an ONNX graph whose values carry their shapes, leaving out nodes that would do nothing."""

import collections
import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import onnx_ir as ir
from onnx.reference.ops import load_op

from nnlib.onnx.errors import ExportError
from nnlib.onnx.operators import ELEMENTWISE, PREDICATES, RESHAPES, WIDE_ONLY
from nnlib.onnx.sizes import Shape, Size, Source, evaluate, is_static

Value = ir.Value

_SMALL = 1024


def stored_dtype(dtype: Any) -> np.dtype:
    """The type that stands for `dtype` in the graph. Few runtimes compute in bfloat16."""
    return np.dtype(np.float32 if dtype == jnp.bfloat16 else dtype)


def dtype_of(x: Value) -> np.dtype:
    assert x.dtype is not None
    return x.dtype.numpy()


def made_by(x: Value | None, *op_types: str) -> Any:
    """The node that produces `x` if it has one of these types, or else None."""
    node = None if x is None else x.producer()
    return node if node is not None and node.op_type in op_types else None


def inverse(permutation: Sequence[int]) -> list[int]:
    return sorted(range(len(permutation)), key=permutation.__getitem__)


class Builder:
    """A graph under construction. New nodes go to the end of `graph`, or before `cursor` if that is set."""

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.root = self.graph = ir.Graph([], [], nodes=[], opset_imports={"": opset}, name="main")
        self.cursor: ir.Node | None = None
        self.sources: dict[str, Source] = {}
        self.output_names: list[str] = []
        self._names: collections.Counter[str] = collections.Counter()
        self._shapes: dict[Value, Shape] = {}  # with JAX's symbolic sizes, where ONNX has only their text
        self._literals: dict[tuple[Any, ...], Value] = {}
        self._sizes: dict[Any, Value] = {}
        # Sizes are computed once, before this placeholder, where every subgraph can see them.
        self._prologue_end = ir.Node("", "Identity", [None])
        self.root.append(self._prologue_end)

    # Values

    def fresh(self, name: str) -> str:
        """`name`, with a number added if it is taken."""
        self._names[name] += 1
        return name if self._names[name] == 1 else self.fresh(f"{name}_{self._names[name] - 1}")

    def value(self, name: str, shape: Shape | None, dtype: Any) -> Value:
        value = Value(name=self.fresh(name))
        self.describe(value, shape, dtype)
        return value

    def describe(self, x: Value, shape: Shape | None, dtype: Any) -> None:
        x.type = ir.TensorType(ir.DataType.from_numpy(stored_dtype(dtype)))
        if shape is not None:
            self._shapes[x] = shape = tuple(int(size) if is_static(size) else size for size in shape)
            x.shape = ir.Shape([size if isinstance(size, int) else str(size) for size in shape])

    def shape(self, x: Value) -> Shape:
        if x in self._shapes:
            return self._shapes[x]
        if x.shape is None:
            raise ExportError(f"the shape of {x.name!r} is unknown: pass shape= to the g.op that makes it")
        return tuple(x.shape)  # a folded constant

    def weight(self, name: str, array: Any) -> Value:
        """An initialiser that keeps its name, and is folded only where that does not grow the file."""
        value = self._initialiser(name, np.asarray(array, stored_dtype(array.dtype)))
        value.meta["weight"] = True
        return value

    def constant(self, array: Any, dtype: Any = None) -> Value:
        array = np.asarray(array, dtype)
        array = array.astype(stored_dtype(array.dtype), copy=False)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._literals or not self._literals[key].is_initializer():
            self._literals[key] = self._initialiser("const", array)
        return self._literals[key]

    def _initialiser(self, name: str, array: np.ndarray) -> Value:
        value = self.value(name, array.shape, array.dtype)
        value.const_value = ir.Tensor(array, name=value.name)
        self.root.register_initializer(value)
        return value

    def known(self, x: Value) -> np.ndarray | None:
        """The contents of `x`, if it is a constant and no weight."""
        if (node := made_by(x, "Expand")) and x.shape is not None and x.shape.is_static():
            array = self.known(node.inputs[0])
            return None if array is None else np.broadcast_to(array, self.shape(x))
        return None if x.const_value is None or "weight" in x.meta else x.const_value.numpy()

    # Nodes

    def op(
        self, op_type: str, *inputs: Any, shape: Shape | None = None, dtype: Any = None, **attrs: Any
    ) -> Value:
        """Add a node with one output, which by default has the type of its first operand.

        An input is a value, None, a number of that same type, or a list of sizes (an int64 vector).
        `shape` is inferred for elementwise operators.
        """
        data = inputs[1:] if op_type == "Where" else inputs
        given = next((dtype_of(x) for x in data if isinstance(x, Value)), dtype)
        values = [self._operand(x, given) for x in inputs]
        dtype = np.dtype(bool) if op_type in PREDICATES else stored_dtype(given if dtype is None else dtype)
        if op_type not in ELEMENTWISE or any(x.shape is None for x in values):
            return self.node(op_type, values, [(shape, dtype)], **attrs)[0]
        # ONNX broadcasts by itself, so the work is done before any expansion.
        shape = self._broadcast_shape(values)
        values = [self.compact(x) for x in values]
        if op_type in ("Add", "Mul") and dtype.kind == "i":  # as in the offset and step of an arange
            for x, other in (values, values[::-1]):
                if (known := self.known(other)) is not None and np.all(known == (op_type == "Mul")):
                    return self.expand(x, shape)
        return self.expand(
            self.node(op_type, values, [(self._broadcast_shape(values), dtype)], **attrs)[0], shape
        )

    def node(
        self, op_type: str, inputs: Sequence[Any], outputs: Sequence[tuple[Shape | None, Any]], **attrs: Any
    ) -> list[Value]:
        """Add a node whose outputs have the given shapes and types."""
        inputs = [self._operand(x, np.int64) for x in inputs]
        if (folded := self._fold(op_type, inputs, outputs, attrs)) is not None:
            return [folded]
        if op_type in WIDE_ONLY:
            narrow = dtype_of(inputs[1 if op_type == "Where" else 0])
            if narrow.kind != "f" and narrow not in (np.int32, np.int64, np.uint64):
                return self._widened(op_type, inputs, outputs, attrs, narrow)
        values = [self.value(op_type.lower(), shape, dtype) for shape, dtype in outputs]
        domain = attrs.pop("domain", "")
        self.root.opset_imports.setdefault(domain, 1)
        attributes = [_attribute(name, value) for name, value in attrs.items()]
        node = ir.Node(domain, op_type, inputs, attributes, outputs=values, name=values[0].name)
        if self.cursor is self._prologue_end:
            node.meta["size"] = True
        if self.cursor is None:
            self.graph.append(node)
        else:
            self.cursor.prepend(node)
        return values

    def _operand(self, x: Any, dtype: Any) -> Any:
        if x is None or isinstance(x, Value):
            return x
        return self.vector(x) if isinstance(x, list | tuple | range) else self.constant(x, dtype)

    def _fold(self, op_type: str, inputs: Any, outputs: Any, attrs: dict[str, Any]) -> Value | None:
        """Compute a small constant at once, so that handlers can see indices and divisors."""
        shape, dtype = outputs[0]
        if op_type not in ELEMENTWISE | RESHAPES | {"Concat", "Transpose", "Slice", "Range"}:
            return None
        if shape is None or not is_static(*shape) or not 0 < math.prod(shape) <= _SMALL:
            return None
        arrays = [self.known(x) for x in inputs]
        if any(array is None for array in arrays):
            return None
        if op_type in RESHAPES:
            return self.constant(np.reshape(arrays[0], shape))  # type: ignore[arg-type]
        with np.errstate(all="ignore"):
            return self.constant(
                np.reshape(load_op("", op_type, self.opset).eval(*arrays, **attrs), shape), dtype
            )

    def _widened(self, op_type: str, inputs: Any, outputs: Any, attrs: Any, narrow: np.dtype) -> list[Value]:
        wide = np.int32 if narrow.itemsize < 4 else np.int64
        start = 1 if op_type == "Where" else 0
        cast = [self.cast(x, wide) if dtype_of(x) == narrow else x for x in inputs[start:]]
        types = [(shape, wide if d == narrow and op_type not in PREDICATES else d) for shape, d in outputs]
        results = self.node(op_type, [*inputs[:start], *cast], types, **attrs)
        return [self.cast(x, dtype) for x, (_, dtype) in zip(results, outputs, strict=True)]

    @contextlib.contextmanager
    def inside(self, graph: ir.Graph, cursor: ir.Node | None = None) -> Iterator[None]:
        saved = self.graph, self.cursor
        self.graph, self.cursor = graph, cursor
        try:
            yield
        finally:
            self.graph, self.cursor = saved

    def finish(self) -> None:
        """End the part of the export in which sizes can be computed."""
        self.root.remove(self._prologue_end)
        self._literals.clear()  # later passes may change a constant that has one use

    # Sizes at run time

    def vector(self, sizes: Sequence[Size]) -> Value:
        """An int64 vector of sizes, symbolic or not."""
        if is_static(*sizes):
            return self.constant([int(size) for size in sizes], np.int64)
        key = tuple(map(str, sizes))
        if key not in self._sizes:
            with self.inside(self.root, self._prologue_end):
                if len(sizes) > 1:
                    parts = [self.vector([size]) for size in sizes]
                    self._sizes[key] = self.op("Concat", *parts, shape=(len(sizes),), axis=0)
                else:
                    axes = {name: self._free_axis(name) for name in sorted(sizes[0].get_vars())}
                    self._sizes[key] = evaluate(sizes[0], axes, self._size_arithmetic)
        return self._sizes[key]

    def scalar(self, size: Size, dtype: Any = np.int64) -> Value:
        return self.cast(self.reshape(self.vector([size]), ()), dtype)

    def _free_axis(self, name: str) -> Value:
        if name not in self._sizes:
            index, axis, factor, offset = self.sources[name]
            size = self.op(
                "Shape", self.root.inputs[index], shape=(1,), dtype=np.int64, start=axis, end=axis + 1
            )
            size = self.op("Sub", size, offset) if offset else size
            self._sizes[name] = self.op("Div", size, factor) if factor != 1 else size
        return self._sizes[name]

    def _size_arithmetic(self, operation: str, a: Any, b: Any) -> Value:
        if operation == "floordiv":  # Div truncates, but Mod has Python's sign
            return self.op("Div", self.op("Sub", a, self.op("Mod", a, b, dtype=np.int64)), b)
        return self.op("Mul" if operation == "Mult" else operation.capitalize(), a, b, dtype=np.int64)

    # Shapes and types

    def _broadcast_shape(self, values: Sequence[Value]) -> Shape:
        shapes = [self.shape(x) for x in values]
        rank = max(map(len, shapes))
        columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
        return tuple(next((size for size in column if size != 1), 1) for column in columns)

    def compact(self, x: Value) -> Value:
        """The smallest value at hand that broadcasts to `x`."""
        if node := made_by(x, "Expand"):
            return self.compact(node.inputs[0])
        if (node := made_by(x, *RESHAPES)) and node.inputs[0].shape is not None:
            before, after = self.shape(node.inputs[0]), self.shape(x)
            if (1,) * (len(after) - len(before)) + before == after:
                return self.compact(node.inputs[0])
        return x

    def with_rank(self, x: Value, rank: int) -> Value:
        return self.reshape(x, (1,) * (rank - len(self.shape(x))) + self.shape(x))

    def expand(self, x: Value, shape: Shape) -> Value:
        if self.shape(x) == tuple(shape):
            return x
        x = self.compact(x)
        own = (1,) * (len(shape) - len(self.shape(x))) + self.shape(x)
        if own == tuple(shape):
            return self.reshape(x, own)
        return self.op(
            "Expand", x, [1 if a == b else b for a, b in zip(own, shape, strict=True)], shape=shape
        )

    def cast(self, x: Value, dtype: Any) -> Value:
        dtype = stored_dtype(dtype)
        return (
            x
            if dtype_of(x) == dtype
            else self.op("Cast", x, dtype=dtype, to=int(ir.DataType.from_numpy(dtype)))
        )

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        shape = tuple(shape)
        if self.shape(x) == shape:
            return x
        if (node := made_by(x, *RESHAPES)) and node.inputs[0].shape is not None:
            return self.reshape(node.inputs[0], shape)
        own = self.shape(x)
        if node := made_by(x, "Transpose"):
            moved = [axis for axis, size in zip(node.attributes["perm"].value, own, strict=True) if size != 1]
            if moved == sorted(moved) and len(shape) < len(own):
                return self.reshape(node.inputs[0], shape)
        if (added := _unit_axes(own, shape)) is not None:
            if node := made_by(x, "Expand"):
                sizes = iter(self.shape(small := self.with_rank(node.inputs[0], len(own))))
                return self.expand(
                    self.reshape(small, [1 if i in added else next(sizes) for i in range(len(shape))]), shape
                )
            return self.op("Unsqueeze", x, added, shape=shape)
        if (removed := _unit_axes(shape, own)) is not None:
            return self.op("Squeeze", x, removed, shape=shape)
        # 0 copies a size and -1 infers one, which mostly saves computing the shape at run time.
        target = [
            0 if not is_static(size) and own[i : i + 1] == (size,) else size for i, size in enumerate(shape)
        ]
        if 0 in shape or sum(not is_static(size) for size in target) > 1:
            return self.op("Reshape", x, shape, shape=shape, allowzero=1)
        return self.op("Reshape", x, [size if is_static(size) else -1 for size in target], shape=shape)

    def transpose(self, x: Value, permutation: Sequence[int], *, layout: bool = False) -> Value:
        """Permute the axes. `layout` marks a move out of channels-first, which the optimiser postpones."""
        order = [int(axis) for axis in permutation]
        if order == sorted(order):
            return x
        if node := made_by(x, "Transpose"):
            first = node.attributes["perm"].value
            return self.transpose(
                node.inputs[0], [first[a] for a in order], layout=layout or "layout" in x.meta
            )
        shape = tuple(self.shape(x)[axis] for axis in order)
        if not layout and (node := made_by(x, "Expand")):
            return self.expand(self.transpose(self.with_rank(node.inputs[0], len(order)), order), shape)
        result = self.op("Transpose", x, shape=shape, perm=order)
        if layout:
            result.meta["layout"] = True
        return result

    def slice(self, x: Value, axis: int, start: Size, size: Size) -> Value:
        """`size` entries of one axis, from `start` on."""
        shape = self.shape(x)
        if size == shape[axis]:
            return x
        return self.op(
            "Slice", x, [start], [start + size], [axis], shape=(*shape[:axis], size, *shape[axis + 1 :])
        )

    def flip(self, x: Value, axes: Sequence[int]) -> Value:
        n = len(axes)
        return self.op("Slice", x, [-1] * n, [-(2**63)] * n, axes, [-1] * n, shape=self.shape(x)) if n else x

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        shape = list(self.shape(parts[0]))
        shape[axis] = sum(self.shape(part)[axis] for part in parts)
        return self.op("Concat", *parts, shape=tuple(shape), axis=int(axis)) if len(parts) > 1 else parts[0]

    def iota(self, shape: Shape, axis: int, dtype: Any = np.int64) -> Value:
        """The positions along one axis of `shape`, with size 1 on the others."""
        counter = np.dtype(dtype if dtype in (np.int32, np.float32) else np.int64)
        bounds = (self.scalar(n, counter) for n in (0, shape[axis], 1))
        positions = self.cast(self.op("Range", *bounds, shape=(shape[axis],)), dtype)
        return self.reshape(positions, [size if i == axis else 1 for i, size in enumerate(shape)])


def _attribute(name: str, value: Any) -> ir.Attr:
    # onnx-ir infers the type of a list slowly, and nearly every list here holds integers.
    if isinstance(value, list | tuple) and all(isinstance(item, int) for item in value):
        return ir.AttrInt64s(name, value)
    return ir.convenience.convert_attribute(name, value)


def _unit_axes(short: Shape, long: Shape) -> list[int] | None:
    """The axes of size 1 whose removal turns `long` into `short`, if there are such."""
    extra, matched = [], 0
    for axis, size in enumerate(long):
        if short[matched : matched + 1] == (size,):
            matched += 1
        elif size == 1:
            extra.append(axis)
        else:
            return None
    return extra if matched == len(short) else None
