"""Loops and branches, each as a subgraph that is lowered once."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnlib.onnx.builder import Value
from nnlib.onnx.lowering import Lowering
from nnlib.onnx.program import Eqn
from nnlib.onnx.registry import register
from nnlib.onnx.sizes import Shape

# A Loop's body first gets the step's number, and whether to go on.
_LOOP_INPUTS: list[tuple[Shape, Any]] = [((), np.int64), ((), bool)]


def _types(arrays: Sequence[Any]) -> list[tuple[Shape, Any]]:
    return [(array.shape, array.dtype) for array in arrays]


@register("scan")
def _scan(g: Lowering, eqn: Eqn, *operands: Value) -> list[Value]:
    body, length, reverse = eqn.params["jaxpr"], eqn.params["length"], int(eqn.params["reverse"])
    # JAX versions record these counts in different ways, but what is scanned always loses an axis.
    scanned = sum(len(v.shape) != a.ndim for v, a in zip(eqn.inputs, body.in_avals, strict=True))
    carried = sum(len(v.shape) == a.ndim for v, a in zip(eqn.outputs, body.out_avals, strict=True))
    fixed = len(operands) - carried - scanned
    constants, inputs, outputs = operands[:fixed], _types(body.in_avals[fixed:]), _types(eqn.outputs)
    if length == 0:
        empty = [g.expand(g.constant(0, dtype), shape) for shape, dtype in outputs[carried:]]
        return [*operands[fixed : fixed + carried], *empty]
    if scanned:
        graph = g.subgraph("scan_body", inputs, lambda *values: g.inline(body, [*constants, *values]))
        directions = {"scan_input_directions": [reverse] * scanned}
        if len(outputs) > carried:
            directions["scan_output_directions"] = [reverse] * (len(outputs) - carried)
        return g.node("Scan", operands[fixed:], outputs, body=graph, num_scan_inputs=scanned, **directions)

    def step(_: Value, go_on: Value, *carry: Value) -> list[Value]:
        return [go_on, *g.inline(body, [*constants, *carry])]

    graph = g.subgraph("loop_body", _LOOP_INPUTS + inputs, step)
    results = g.node("Loop", [g.scalar(length), g.constant(True), *operands[fixed:]], outputs, body=graph)
    return results[:carried] + [g.flip(y, [0] * reverse) for y in results[carried:]]


@register("while")
def _while(g: Lowering, eqn: Eqn, *operands: Value) -> list[Value]:
    p = eqn.params
    first, second = p["cond_nconsts"], p["cond_nconsts"] + p["body_nconsts"]
    batched = p["cond_jaxpr"].out_avals[0].shape != ()  # under vmap, each lane stops by itself

    def running(carry: Sequence[Value]) -> Value:
        return g.inline(p["cond_jaxpr"], [*operands[:first], *carry])[0]

    def any_running(carry: Sequence[Value]) -> Value:
        return g.call(lambda lanes: lanes.any(), running(carry))[0] if batched else running(carry)

    def step(_: Value, __: Value, *carry: Value) -> list[Value]:
        new = g.inline(p["body_jaxpr"], [*operands[first:second], *carry])
        if batched:
            lanes = running(carry)
            masks = [
                g.reshape(lanes, (*g.shape(lanes), *[1] * len(g.shape(x)))[: len(g.shape(x))]) for x in new
            ]
            new = [g.op("Where", *choice) for choice in zip(masks, new, carry, strict=True)]
        return [any_running(new), *new]

    graph = g.subgraph("while_body", _LOOP_INPUTS + _types(eqn.outputs), step)
    return g.node(
        "Loop", [None, any_running(operands[second:]), *operands[second:]], _types(eqn.outputs), body=graph
    )


@register("cond")
def _cond(g: Lowering, eqn: Eqn, index: Value, *operands: Value) -> list[Value]:
    branches = eqn.params["branches"]
    if (known := g.known(index)) is not None:
        return g.inline(branches[int(known)], operands)

    def choose(low: int, high: int) -> list[Value]:
        if high - low == 1:
            return g.inline(branches[low], operands)
        middle = (low + high) // 2
        return g.node(
            "If",
            [g.op("Less", index, middle)],
            _types(eqn.outputs),
            then_branch=g.subgraph("branch", [], lambda: choose(low, middle)),
            else_branch=g.subgraph("branch", [], lambda: choose(middle, high)),
        )

    return choose(0, len(branches))


@register("platform_index")
def _platform(g: Lowering, eqn: Eqn) -> Value:
    """`lax.platform_dependent` takes its default branch, or failing that the CPU's."""
    platforms = list(eqn.params["platforms"])
    on_cpu = next((i for i, names in enumerate(platforms) if names and "cpu" in names), 0)
    return g.constant(platforms.index(None) if None in platforms else on_cpu, eqn.outputs[0].dtype)
