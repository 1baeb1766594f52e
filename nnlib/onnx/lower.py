"""Stage 2: turn the traced jaxpr into an ONNX graph."""

import nnlib.onnx.handlers  # noqa: F401 (fills the registry)
from nnlib.onnx.errors import ExportError
from nnlib.onnx.lowering import Lowering
from nnlib.onnx.trace import Traced


def lower(traced: Traced, opset: int) -> Lowering:
    g = Lowering(opset, traced.paths)
    g.sources = traced.sources
    for name, aval in zip(traced.input_names, traced.jaxpr.in_avals, strict=True):
        g.root.inputs.append(g.value(name, aval.shape, aval.dtype))
    # The names that users know are taken first, so that no other value gets one of them.
    g.output_names = [g.fresh(name) for name in traced.output_names]
    results = g.inline(traced.jaxpr, list(g.root.inputs))
    if g.problems:
        lines = [f"  {line}: {', '.join(problems)}" for line, problems in g.problems.items()]
        raise ExportError(
            f"These JAX primitives have no ONNX form in opset {opset}:\n" + "\n".join(lines) + "\n"
            "Rewrite those lines, compute their results outside the model and pass them in, "
            "or add handlers with nnlib.onnx.register."
        )
    g.set_outputs(results)
    return g
