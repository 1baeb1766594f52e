"""The export as a whole: one call for each stage."""

import dataclasses
import os
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from nnlib.onnx import verify as verification
from nnlib.onnx.builder import dtype_of
from nnlib.onnx.errors import ExportError
from nnlib.onnx.lower import lower
from nnlib.onnx.optimise import optimise
from nnlib.onnx.registry import DEFAULT_OPSET, OPSETS
from nnlib.onnx.trace import trace
from nnlib.onnx.write import serialise, write


@dataclasses.dataclass(frozen=True)
class Report:
    """What `export` wrote. It prints as a short summary.

    - `path`: the file.
    - `inputs`, `outputs`: the type and shape of each, by name and in order.
    - `operators`: how many nodes of each ONNX operator there are, subgraphs included.
    - `error`: the largest error against JAX, or None if the file was not verified.
    - `verified_sizes`: the sizes of the free axes in each comparison.

    ```pycon
    >>> from nnlib.onnx import export
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     report = export(jax.nn.softmax, f"{folder}/softmax.onnx", jnp.ones((2, 3)), shapes=["batch, _"])
    >>> report.outputs, report.operators
    ({'output': 'float32[batch, 3]'}, Counter({'Softmax': 1}))

    ```
    """

    path: Path
    inputs: dict[str, str]
    outputs: dict[str, str]
    operators: Counter[str]
    error: float | None
    verified_sizes: list[dict[str, int]]

    def __repr__(self) -> str:
        checked = "not verified" if self.error is None else f"within {self.error:.1e} of JAX"
        lines = [f"{self.path}: {self.operators.total()} nodes, {checked}"]
        lines += [f"  in   {name}: {kind}" for name, kind in self.inputs.items()]
        lines += [f"  out  {name}: {kind}" for name, kind in self.outputs.items()]
        return "\n".join(lines)


def export(
    model: Callable[..., Any],
    path: str | os.PathLike[str],
    *example_inputs: Any,
    shapes: Any = None,
    constraints: Sequence[str] = (),
    opset: int = DEFAULT_OPSET,
    verify: bool = True,
    tolerance: float | None = None,
) -> Report:
    """Write `model(*example_inputs)` to `path` as ONNX, after checking it against JAX in onnxruntime.

    - `model`: a module in eval mode, a bound method of one, or a pure function.
    - `example_inputs`: arrays or pytrees of them. They fix the types and shapes, and their values are used
      to verify.
    - `shapes`: for each input, its axes in the syntax of `jax.export`. A name is a free axis, `_` keeps one
      size and `...` keeps the rest: `["batch, time", None]`. One string serves for all inputs.
    - `constraints`: what the model needs of the free axes, such as `["time <= 1024"]`.
    - `opset`: the version of ONNX's operators, from 18 to 23.
    - `verify`: whether to compare with JAX, on the examples and at a second size of each free axis.
    - `tolerance`: the largest error allowed, relative to the output's size where that is above 1. It is
      1e-4, or more for a model in half precision.

    What cannot be exported, or does not match, raises `ExportError`. Any failure leaves `path` as it was.

    ```pycon
    >>> from nnlib.onnx import export
    >>> import tempfile
    >>> model = nn.eval_mode(nn.Linear(4, 2, key=0))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     report = export(model, f"{folder}/linear.onnx", jnp.ones((1, 4)), shapes=["batch, _"])
    >>> report.inputs, report.operators
    ({'x': 'float32[batch, 4]'}, Counter({'Gemm': 1}))

    ```
    """
    destination = _destination(path)
    if opset not in OPSETS:
        raise ExportError(f"`opset` must be from {OPSETS[0]} to {OPSETS[-1]}, but is {opset!r}.")
    if tolerance is not None and not tolerance >= 0:
        raise ExportError(f"`tolerance` must be at least 0, but is {tolerance!r}.")

    traced = trace(model, example_inputs, shapes, constraints)
    lowered = lower(traced, opset)
    optimised = optimise(lowered)
    if constraints:
        optimised.metadata_props["constraints"] = "; ".join(constraints)
    serialised = serialise(optimised, destination)
    limit = verification.default_tolerance(lowered.dtypes) if tolerance is None else tolerance
    error, sizes = verification.verify(serialised, traced, limit) if verify else (None, [])
    write(serialised, destination)

    graph = optimised.graph
    operators = Counter(node.op_type for node in graph.all_nodes())
    return Report(Path(path), _describe(graph.inputs), _describe(graph.outputs), operators, error, sizes)


def _destination(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ExportError(
            f"The path comes second, as in export(model, 'model.onnx', x), but got {type(path).__name__}."
        )
    destination = Path(path).resolve()
    if destination.exists() and not destination.is_file():
        raise ExportError(
            f"{str(path)!r} exists and is not a file. Give the path of a file, such as 'model.onnx'."
        )
    return destination


def _describe(values: Sequence[ir.Value]) -> dict[str, str]:
    return {str(x.name): f"{dtype_of(x)}[{', '.join(map(str, x.shape or ()))}]" for x in values}
