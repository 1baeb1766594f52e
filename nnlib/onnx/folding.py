"""Compute at export time what no input affects, unless that would store a weight twice or bloat the file."""

import dataclasses
import math
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript import optimizer

from nnlib.onnx.builder import Builder, Value

_LARGEST_TABLE = 2**16  # elements of a constant that is made from nothing, such as a mask
_GROWTH = 1.25


@dataclasses.dataclass(eq=False)
class _Group:
    """Weights and the constant nodes that connect them, which are folded together or not at all."""

    weights: list[Value]
    nodes: list[ir.Node]


def fold_constants(g: Builder, model: ir.Model) -> None:
    weights = [x for x in g.root.initializers.values() if "weight" in x.meta]
    groups = {x: _Group([x], []) for x in weights}
    constant: set[Any] = {None, *g.root.initializers.values()}
    # A result inherits the name of its largest weight, or on a tie the last, which is a norm's own.
    heirs = {x: x for x in weights}
    chosen: set[ir.Node] = set()
    for node in g.root.all_nodes():
        (y, *others), sources = node.outputs, [x for x in node.inputs if x in groups]
        opaque = others or node.domain or node.op_type in ("Identity", "If", "Loop", "Scan")
        if opaque or y.shape is None or not y.shape.is_static() or not constant.issuperset(node.inputs):
            continue
        if not sources:
            if _size(y) <= max(_LARGEST_TABLE, *(_size(x) for x in node.inputs if x is not None)):
                constant.add(y)
                chosen.add(node)
            continue
        group = groups[sources[0]]
        for other in {groups[x] for x in sources} - {group}:
            group.weights += other.weights
            group.nodes += other.nodes
            groups.update(dict.fromkeys([*other.weights, *(n.outputs[0] for n in other.nodes)], group))
        group.nodes.append(node)
        constant.add(y)
        groups[y], heirs[y] = group, max((heirs[x] for x in reversed(sources)), key=_size)
    names: dict[Any, Any] = {}
    for group in dict.fromkeys(groups.values()):
        inner = set(group.nodes)
        values = [*group.weights, *(node.outputs[0] for node in group.nodes)]
        stored = [x for x in values if not inner.issuperset(x.consumers())]
        if sum(map(_bytes, stored)) <= _GROWTH * sum(map(_bytes, group.weights)):
            chosen |= inner
            names |= {x.name: heirs[x].name for x in stored if x.producer()}
    with np.errstate(all="ignore"):
        optimizer.fold_constants(model, should_fold=chosen.__contains__, output_size_limit=2**62)
    ir.passes.common.RemoveUnusedNodesPass()(model)
    ir.passes.common.LiftSubgraphInitializersToMainGraphPass()(model)
    for name, path in names.items():
        if (x := g.root.initializers.get(name)) is not None:
            x.name = g.fresh(path) if path in g.root.initializers else path
            x.meta["weight"] = True


def _size(x: Any) -> int:
    return math.prod(x.shape)


def _bytes(x: Any) -> int:
    return _size(x) * x.dtype.itemsize
