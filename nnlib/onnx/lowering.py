"""Walk a jaxpr and hand each equation to its handler."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import onnx_ir as ir

from nnlib.onnx.builder import Builder, Value, dtype_of, stored_dtype
from nnlib.onnx.errors import ExportError
from nnlib.onnx.idioms import recognise
from nnlib.onnx.program import Eqn, Var, flatten, is_real, precompute, prune
from nnlib.onnx.registry import lookup
from nnlib.onnx.sizes import Shape


class Lowering(Builder):
    """The `g` that handlers get: a builder that can also lower jaxprs and JAX functions."""

    def __init__(self, opset: int, paths: dict[int, str]) -> None:
        super().__init__(opset)
        self.problems: dict[str, dict[str, None]] = {}  # source line -> what is unsupported there, in order
        self.dtypes: set[Any] = set()
        self._paths = paths
        self._weights: dict[int, tuple[Any, Value]] = {}
        self._origin: tuple[Any, ...] = ()

    def inline(self, jaxpr: Any, inputs: Sequence[Value]) -> list[Value]:
        """Lower a jaxpr into the current graph."""
        avals = [var.aval for var in getattr(jaxpr, "jaxpr", jaxpr).invars]
        values = {Var(aval.shape, aval.dtype): x for aval, x in zip(avals, inputs, strict=True)}
        program = prune(flatten(jaxpr, list(values), self.opset, self._origin))
        precompute(program, self.opset)
        program = prune(recognise(prune(program), self.opset))

        def read(var: Var) -> Value:
            return values[var] if var.value is None else self._constant(var)

        outer = self._origin
        for eqn in program.eqns:
            self._origin = eqn.origin
            try:
                results = self._handle(eqn, read)
            except ExportError as error:
                # Placeholders let the walk go on, so that one report lists every problem.
                self.problems.setdefault(eqn.user_line(), {})[f"{eqn.name}{error}"] = None
                results = [
                    self.value("missing", v.shape, v.dtype if is_real(v.dtype) else bool) for v in eqn.outputs
                ]
            values.update(zip(eqn.outputs, results, strict=True))
        self._origin = outer
        return [read(var) for var in program.outputs]

    def call(self, fn: Callable[..., Any], *inputs: Value) -> list[Value]:
        """Lower `fn(*inputs)`, a JAX function, into the current graph."""
        specs = [jax.ShapeDtypeStruct(self.shape(x), dtype_of(x)) for x in inputs]
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return self.inline(jax.make_jaxpr(fn)(*specs), inputs)

    def subgraph(self, name: str, inputs: Sequence[tuple[Shape, Any]], body: Callable[..., Any]) -> ir.Graph:
        """The graph of `body(*values)`, which may use any value of the graphs around it."""
        values = [self.value(f"{name}_input", shape, dtype) for shape, dtype in inputs]
        graph = ir.Graph(values, [], nodes=[], name=self.fresh(name))
        with self.inside(graph):
            self.set_outputs(body(*values))
        return graph

    def set_outputs(self, results: Sequence[Value]) -> None:
        """Each output passes through an Identity, which the optimiser removes wherever ONNX allows."""
        self.graph.outputs.extend(self.op("Identity", x, shape=self.shape(x)) for x in results)

    def _handle(self, eqn: Eqn, read: Callable[[Var], Value]) -> list[Value]:
        handler = lookup(eqn.name, self.opset)
        if handler is None:
            raise ExportError("")
        for var in (*eqn.inputs, *eqn.outputs):
            if not is_real(var.dtype):
                raise ExportError(f" on {var.dtype}")
            self.dtypes.add(var.dtype)
        try:
            results = handler(self, eqn, *map(read, eqn.inputs))
        except ExportError as error:
            raise ExportError(f" ({error})") from None
        results = [results] if isinstance(results, Value) else list(results)
        for var, x in zip(eqn.outputs, results, strict=True):
            if x.shape is None:
                self.describe(x, var.shape, var.dtype)
            if (self.shape(x), dtype_of(x)) != (var.shape, stored_dtype(var.dtype)):
                found = f"{dtype_of(x)}{list(self.shape(x))}"
                raise ExportError(f" (its handler gave {found} for {var.dtype}{list(var.shape)})")
        return results

    def _constant(self, var: Var) -> Value:
        if not is_real(var.dtype):
            raise ExportError(f"ONNX cannot hold a constant of type {var.dtype}.")
        key = id(var.value)
        if key not in self._weights:
            array = np.asarray(var.value, var.dtype)
            if key not in self._paths and (array.size <= 1 or array.dtype.kind in "biu"):
                return self.constant(array)
            # Holding the original keeps its id from being reused.
            self._weights[key] = var.value, self.weight(self._paths.get(key, "constant"), array)
        return self._weights[key][1]
