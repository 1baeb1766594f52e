"""A jaxpr as one flat list of equations, with calls inlined and each value linked to its producer."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from nnlib.onnx.registry import call_name, lookup
from nnlib.onnx.sizes import Shape

_CALLS = {"jit", "closed_call", "call", "eval_jaxpr", "remat2", "custom_jvp_call", "custom_vjp_call"}
_CALLS |= {"custom_vmap_call", "call_hi_primitive"}
# These steer differentiation, placement or scheduling, and return their operands.
_IDENTITIES = {"copy", "stop_gradient", "name", "optimization_barrier", "device_put", "sharding_constraint"}
_IDENTITIES |= {"reshard", "mesh_cast", "layout_constraint"}
_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (jax.__file__, os.path.dirname(__file__)))


@dataclasses.dataclass(eq=False)
class Var:
    """An array: the result of `producer`, a constant `value`, or with neither an input."""

    shape: Shape
    dtype: Any
    producer: Eqn | None = None
    value: Any = None


@dataclasses.dataclass(eq=False)
class Eqn:
    """One operation. `origin` lists the JAX equation that it came from, then the calls around that."""

    name: str
    inputs: list[Var]
    outputs: list[Var]
    params: dict[str, Any]
    origin: tuple[JaxprEqn, ...]

    def user_line(self) -> str:
        """The innermost line outside JAX and nnlib that led to this equation."""
        for eqn in self.origin:
            for frame in getattr(eqn.source_info.traceback, "frames", ()):
                if not frame.file_name.startswith(_LIBRARIES):
                    return f"{frame.file_name}:{frame.line_num} ({frame.function_name.rpartition('<locals>.')[2]})"
                # Frames beyond the start of a trace belong to whichever call filled JAX's cache.
                if frame.function_name.startswith("trace_to_jaxpr"):
                    break
        return "a line of JAX or nnlib"


@dataclasses.dataclass
class Program:
    eqns: list[Eqn]
    outputs: list[Var]


def _var(aval: Any, **source: Any) -> Var:
    # Tokens have no shape or dtype.
    return Var(getattr(aval, "shape", ()), getattr(aval, "dtype", None), **source)


def _callee(call: Any) -> Any:
    if call.primitive.name == "call_hi_primitive":  # JAX leaves some, such as searchsorted, unexpanded
        expand = functools.partial(call.primitive.to_lojax, **call.params)
        return jax.make_jaxpr(expand)(*(atom.aval for atom in call.invars))
    return next(call.params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in call.params)


def flatten(jaxpr: Any, inputs: Sequence[Var], opset: int, origin: tuple[JaxprEqn, ...]) -> Program:
    """Apply a jaxpr, closed or not, to `inputs`. Calls are inlined unless they have a handler."""
    eqns: list[Eqn] = []

    def inline(closed: Any, arguments: Sequence[Var], callers: tuple[JaxprEqn, ...]) -> list[Var]:
        body = getattr(closed, "jaxpr", closed)
        known = dict(zip(body.invars, arguments, strict=True))
        for var, value in zip(body.constvars, getattr(closed, "consts", ()), strict=True):
            known[var] = _var(var.aval, value=value)

        def read(atom: Any) -> Var:
            if isinstance(atom, Literal):
                return _var(atom.aval, value=atom.val)
            return known[atom]

        for source in body.eqns:
            name, operands = source.primitive.name, [read(atom) for atom in source.invars]
            if name == "jit" and lookup(call_name(source.params["name"]), opset):
                name = call_name(source.params["name"])
            if name in _CALLS:
                results = inline(_callee(source), operands, (source, *callers))
            elif name in _IDENTITIES or (
                name == "convert_element_type" and operands[0].dtype == source.params["new_dtype"]
            ):
                results = operands
            else:
                eqn = Eqn(name, operands, [], source.params, (source, *callers))
                eqn.outputs = results = [_var(var.aval, producer=eqn) for var in source.outvars]
                eqns.append(eqn)
            known.update(zip(source.outvars, results, strict=True))
        return [read(atom) for atom in body.outvars]

    return Program(eqns, inline(jaxpr, inputs, origin))


def prune(program: Program) -> Program:
    """Drop the equations that no output needs, such as `jax.debug.print`."""
    needed, kept = set(program.outputs), []
    for eqn in reversed(program.eqns):
        # A write to a reference has an effect that later reads depend on, so it must be reported.
        if eqn.name in ("swap", "addupdate") or any(v in needed and v.value is None for v in eqn.outputs):
            needed.update(eqn.inputs)
            kept.append(eqn)
    return Program(kept[::-1], program.outputs)


def precompute(program: Program, opset: int) -> None:
    """Let JAX compute what ONNX cannot express but no input affects, such as the inverse of a weight."""
    fixed: set[Var] = set()
    wanted: dict[Var, None] = {}
    for eqn in program.eqns:
        source = eqn.origin[0]
        pure = not source.effects and not any(jaxpr.effects for jaxpr in jaxprs_in_params(source.params))
        sizes = [size for var in eqn.outputs for size in var.shape]
        sizes += [eqn.params.get("dim"), eqn.params.get("length")]
        static = not any(map(jax.export.is_symbolic_dim, sizes))
        if pure and static and all(var in fixed or var.value is not None for var in eqn.inputs):
            fixed.update(eqn.outputs)
            # What follows from such a value goes the same way, unless it is larger.
            follows = any(var in wanted and _count(var) >= _count(eqn.outputs[0]) for var in eqn.inputs)
            if follows or not lookup(eqn.name, opset) or not all(is_real(var.dtype) for var in eqn.inputs):
                wanted.update(dict.fromkeys(eqn.outputs))
    values: dict[Var, Any] = {}
    for eqn in prune(Program(program.eqns, list(wanted))).eqns if wanted else ():
        primitive = eqn.origin[0].primitive
        operands = [values[v] if v in values else jax.numpy.asarray(v.value, v.dtype) for v in eqn.inputs]
        results = primitive.bind(*operands, **eqn.params)
        values.update(zip(eqn.outputs, results if primitive.multiple_results else [results], strict=True))
    for var in wanted:
        var.value, var.producer = values[var], None


def _count(var: Var) -> int:
    return math.prod(var.shape)


def is_real(dtype: Any) -> bool:
    """Whether ONNX can compute on this type: not complex numbers, random keys or types below 8 bits."""
    return isinstance(dtype, np.dtype) and (dtype.kind in "biuf" or dtype.name == "bfloat16")
