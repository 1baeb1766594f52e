"""What every pass over the ONNX graph needs."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from nnlib.onnx.builder import Builder, Value


def rewrite(g: Builder, rule: Callable[[Builder, Any], Value | list[Value] | None]) -> None:
    """Offer each node to `rule`, in order and in subgraphs too. It returns new outputs, or None."""
    for node in list(g.root.all_nodes()):
        if node.graph is None or not node.outputs[0].type:
            continue
        with g.inside(node.graph, node):
            results = rule(g, node)
        if results is not None:
            replace(node, results)


def replace(node: Any, results: Value | list[Value]) -> None:
    """Rules count a value's uses, so dead nodes go at once. Sizes stay, since the builder reuses them."""
    ir.convenience.replace_all_uses_with(node.outputs, results, replace_graph_outputs=True)
    pending = [node]
    while pending:
        node = pending.pop()
        if node is None or node.graph is None or "size" in node.meta:
            continue
        if not any(x.uses() or x.is_graph_output() for x in node.outputs):
            pending += [x.producer() for x in node.inputs if x is not None]
            node.graph.remove(node, safe=True)


def attributes(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def used_once(x: Value) -> bool:
    return len(x.uses()) == 1
