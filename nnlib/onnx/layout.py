"""Keep a CNN channels-first from its first convolution to its last.

Each Conv and pool is lowered between two transposes. The second is postponed past every node that works in
any layout, until it cancels against the next one's first, or meets a node that needs it.
"""

import math
from typing import Any

from nnlib.onnx.builder import Builder, Value, dtype_of, inverse, made_by
from nnlib.onnx.operators import ELEMENTWISE, REDUCTIONS, RESHAPES
from nnlib.onnx.rewriting import attributes, used_once
from nnlib.onnx.sizes import Shape

_BY_AXIS = {"Concat", "Split", "Gather"}
_FREE = ELEMENTWISE | REDUCTIONS | _BY_AXIS | {"Slice", "Pad", "Expand"}


def postpone_transposes(g: Builder, node: Any) -> Value | list[Value] | None:
    if node.domain or any(x is None or x.shape is None for x in (*node.inputs, *node.outputs)):
        return None
    if node.op_type == "Transpose" and made_by(node.inputs[0], "Transpose"):
        return g.transpose(node.inputs[0], attributes(node)["perm"], layout="layout" in node.outputs[0].meta)
    if node.op_type in RESHAPES and made_by(node.inputs[0], *RESHAPES):
        return g.reshape(node.inputs[0], g.shape(node.outputs[0]))
    data = node.inputs if node.op_type in ELEMENTWISE or node.op_type == "Concat" else node.inputs[:1]
    moves = [x.producer() for x in data if "layout" in x.meta and x.graph is node.graph]
    if not moves:
        return None
    order = list(attributes(moves[0])["perm"])
    if node.op_type in RESHAPES:
        return _past_reshape(g, moves[0].inputs[0], order, g.shape(node.outputs[0]))
    back = inverse(order)
    if node.op_type not in _FREE or len(g.shape(node.outputs[0])) != len(order):
        return None
    if not all(_costs_nothing(g, x, back) for x in data):
        return None
    shapes = [tuple(g.shape(y)[axis] for axis in back) for y in node.outputs]
    rest, attrs = list(node.inputs[len(data) :]), attributes(node)
    if node.op_type in _BY_AXIS:
        if node.op_type == "Gather" and len(g.shape(rest[0])) != 1:
            return None
        attrs["axis"] = order[attrs.get("axis", 0)]
    elif node.op_type == "Pad":
        rest = [*rest[:2], order]
    elif node.op_type == "Slice" or node.op_type in REDUCTIONS:
        position = 2 if node.op_type == "Slice" else 0
        if len(rest) <= position or (axes := g.known(rest[position])) is None:
            return None
        rest[position] = [order[axis] for axis in axes]
    inputs = [*(_moved_back(g, x, back) for x in data), *rest]
    if node.op_type == "Expand":
        results = [g.op("Expand", inputs[0], shapes[0], shape=shapes[0])]
    else:
        types = [(shape, dtype_of(y)) for shape, y in zip(shapes, node.outputs, strict=True)]
        results = g.node(node.op_type, inputs, types, **attrs)
    return [g.transpose(y, order, layout=True) for y in results]


def postpone_unit_axes(g: Builder, node: Any) -> Value | None:
    """Add or drop axes of size 1 after elementwise work, where that tends to cancel against its opposite."""
    if node.domain or any(x is None or x.shape is None for x in (*node.inputs, *node.outputs)):
        return None
    shape, attrs = g.shape(node.outputs[0]), attributes(node)
    if node.op_type in RESHAPES and made_by(node.inputs[0], *RESHAPES):
        return g.reshape(node.inputs[0], shape)
    moves = [
        x for x in node.inputs if made_by(x, "Squeeze", "Unsqueeze") and g.shape(x) == shape and used_once(x)
    ]
    if (
        not moves
        or not shape
        or node.op_type not in ELEMENTWISE | {"Softmax"}
        or moves[0].graph is not node.graph
    ):
        return None
    source, axes = moves[0].producer().inputs
    if source.shape is None or g.known(axes) is None or made_by(source, *REDUCTIONS):
        return None
    before, units = g.shape(source), set(g.known(axes))  # type: ignore[arg-type]

    def moved(sizes: Shape) -> Shape:
        sizes = (1,) * (len(shape) - len(sizes)) + sizes
        if len(before) < len(shape):
            return tuple(size for axis, size in enumerate(sizes) if axis not in units)
        rest = iter(sizes)
        return tuple(1 if axis in units else next(rest) for axis in range(len(before)))

    if node.op_type == "Softmax":
        marks = moved(tuple(2 if axis == attrs["axis"] else 1 for axis in range(len(shape))))
        if 2 not in marks:
            return None
        attrs["axis"] = marks.index(2)
    inputs = []
    for x in node.inputs:
        own, wanted = g.shape(x), moved(g.shape(x))
        fits = x is not moves[0] and (1,) * (len(wanted) - len(own)) + own == wanted
        if not (own != shape or made_by(x, *RESHAPES) or x.const_value is not None):
            return None
        inputs.append((x, own if fits else wanted))
    operands = [g.reshape(x, sizes) for x, sizes in inputs]
    return g.reshape(g.node(node.op_type, operands, [(before, dtype_of(node.outputs[0]))], **attrs)[0], shape)


def _keeps_data_order(g: Builder, x: Value, order: list[int]) -> bool:
    shape = (1,) * (len(order) - len(g.shape(x))) + g.shape(x)
    moved = [axis for axis in order if shape[axis] != 1]
    return moved == sorted(moved)


def _costs_nothing(g: Builder, x: Value, back: list[int]) -> bool:
    """Whether `x` can be had in the other layout with no new transpose inside the network."""
    if made_by(x, "Transpose", "Expand") or _keeps_data_order(g, x, back):
        return True
    if any(n.op_type == "Transpose" and list(attributes(n)["perm"]) == back for n in x.consumers()):
        return True
    while node := made_by(x, *RESHAPES):
        x = node.inputs[0]
    return x.producer() is None


def _moved_back(g: Builder, x: Value, back: list[int]) -> Value:
    if g.shape(x) == ():
        return x
    if made_by(x, "Transpose") or not _keeps_data_order(g, x, back):
        return g.transpose(g.with_rank(x, len(back)), back)
    shape = (1,) * (len(back) - len(g.shape(x))) + g.shape(x)
    return g.reshape(x, [shape[axis] for axis in back])


def _past_reshape(g: Builder, source: Value, order: list[int], shape: Shape) -> Value | None:
    """Reshape before transposing, if the axes that merge are neighbours in `source` too."""
    own = [g.shape(source)[axis] for axis in order]
    if 0 in shape:
        return None
    groups: list[tuple[list[int], list[int]]] = [([], [])]  # axes of `source`, and the axes that they become
    i = j = 0
    while j < len(shape):
        if shape[j] == 1 and own[i : i + 1] != [1]:
            groups[-1][1].append(j)
            j += 1
        elif own[i] == 1 and shape[j] != 1:
            i += 1
        else:
            ends = ((a, b) for a in range(i + 1, len(own) + 1) for b in range(j + 1, len(shape) + 1))
            a, b = next((a, b) for a, b in ends if math.prod(own[i:a]) == math.prod(shape[j:b]))
            groups.append((order[i:a], list(range(j, b))))
            i, j = a, b
    groups.sort(key=lambda group: group[0])
    merged = [axis for axes, _ in groups for axis in axes if g.shape(source)[axis] != 1]
    if merged != sorted(merged):
        return None
    placed = [axis for _, axes in groups for axis in axes]
    return g.transpose(g.reshape(source, [shape[axis] for axis in placed]), inverse(placed), layout=True)
