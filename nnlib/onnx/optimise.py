"""Stage 3: turn the lowered graph into the one that a runtime wants."""

from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from nnlib.onnx.affine import absorb_affine, use_gemm
from nnlib.onnx.builder import Builder, Value, made_by
from nnlib.onnx.folding import fold_constants
from nnlib.onnx.layout import postpone_transposes, postpone_unit_axes
from nnlib.onnx.operators import REDUCTIONS
from nnlib.onnx.rewriting import attributes, rewrite, used_once


def optimise(g: Builder) -> ir.Model:
    ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", g.opset)])
    model = ir.Model(g.root, ir_version=ir_version, producer_name="nnlib")
    rewrite(g, postpone_transposes)
    rewrite(g, postpone_unit_axes)
    g.finish()
    common.RemoveUnusedNodesPass()(model)
    common.CommonSubexpressionEliminationPass()(model)
    fold_constants(g, model)
    for rule in (absorb_affine, use_gemm, _tidy_reduction):
        rewrite(g, rule)
    common.IdentityEliminationPass()(model)
    common.RemoveUnusedNodesPass()(model)
    _separate_outputs(g)
    for output, name in zip(g.root.outputs, g.output_names, strict=True):
        output.name = name
    return model


def _tidy_reduction(g: Builder, node: Any) -> Value | None:
    """A mean over an image is a pool, and any other reduction can drop its axes itself."""
    y = node.outputs[0]
    if (
        node.op_type == "ReduceMean"
        and y.shape is not None
        and len(y.shape) == 4
        and attributes(node).get("keepdims", 1)
    ):
        axes = g.known(node.inputs[1])
        if axes is not None and sorted(axes) == [2, 3] and y.dtype == ir.DataType.FLOAT:
            return g.op("GlobalAveragePool", node.inputs[0], shape=g.shape(y))
    if node.op_type == "Squeeze" and y.shape is not None and used_once(node.inputs[0]):
        reduction = made_by(node.inputs[0], *REDUCTIONS)
        if reduction and reduction.inputs[1:] == node.inputs[1:]:
            return g.op(reduction.op_type, *reduction.inputs, shape=g.shape(y), keepdims=0)
    return None


def _separate_outputs(g: Builder) -> None:
    """Give each output of each graph a node of its own there, which the passes above may have removed."""
    for graph in (g.root, *g.root.subgraphs()):
        with g.inside(graph):
            for i, x in enumerate(graph.outputs):
                node = x.producer()
                if node is None or node.graph is not graph or x in graph.outputs[:i]:
                    graph.outputs[i] = g.op("Identity", x, shape=g.shape(x))
