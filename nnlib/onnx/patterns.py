"""Matching formulas in a program by their structure.

A pattern is a tuple `(primitive, *operands)`, a list of alternatives, a number, or a string that captures
a value. The operands of `add`, `mul`, `max` and `min` match in either order.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from nnlib.onnx.program import Var
from nnlib.onnx.sizes import is_static, kept_shape

Found = dict[str, Any]
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "gt": operator.gt}


def matches(pattern: Any, var: Var, found: Found) -> Iterator[Found]:
    if isinstance(pattern, str):
        if found.get(pattern, var) is var:
            yield {**found, pattern: var}
    elif isinstance(pattern, list):
        for alternative in pattern:
            yield from matches(alternative, var, found)
    elif not isinstance(pattern, tuple):
        value = known_number(var)
        if value is not None and math.isclose(value, float(var.dtype.type(pattern)), rel_tol=1e-6):
            yield found
    elif pattern[0] in ("reduce_sum", "reduce_max", "mean"):
        # The reductions in one idiom all keep their axes, and these are the same axes.
        eqn = before_broadcast(var).producer
        if eqn and eqn.name == pattern[0]:
            axes = tuple(sorted(map(int, eqn.params["axes"])))
            if found.get("axes", axes) == axes and var.shape == kept_shape(eqn.inputs[0].shape, axes):
                yield from matches(pattern[1], eqn.inputs[0], {**found, "axes": axes})
    elif eqn := var.producer:
        name = f"power{eqn.params['y']}" if eqn.name == "integer_pow" else eqn.name
        if name == pattern[0] and len(eqn.inputs) == len(pattern) - 1:
            yield from _match_all(pattern[1:], eqn.inputs, found)
            if name in ("add", "mul", "max", "min"):
                yield from _match_all(pattern[1:], eqn.inputs[::-1], found)


def _match_all(patterns: Sequence[Any], variables: Sequence[Var], found: Found) -> Iterator[Found]:
    if not patterns:
        yield found
        return
    for first in matches(patterns[0], variables[0], found):
        yield from _match_all(patterns[1:], variables[1:], first)


def before_broadcast(var: Var) -> Var:
    eqn = var.producer
    if eqn and eqn.name in ("broadcast_in_dim", "reshape") and eqn.params.get("dimensions") is None:
        return eqn.inputs[0]
    return var


def known_scalar(var: Var, depth: int = 5) -> Any:
    """The number or symbolic size that fills `var`, if a few steps back reveal one."""
    if var.value is not None:
        return np.asarray(var.value, var.dtype).item() if var.shape == () else None
    eqn = var.producer
    if eqn is None or depth == 0:
        return None
    if eqn.name == "dim_as_value":
        return eqn.params["dim"]
    widens = eqn.name == "convert_element_type" and jnp.issubdtype(var.dtype, jnp.floating)
    if widens or eqn.name == "broadcast_in_dim":
        return known_scalar(eqn.inputs[0], depth - 1)
    if eqn.name in _ARITHMETIC and var.shape == ():
        a, b = (known_scalar(operand, depth - 1) for operand in eqn.inputs)
        if a is not None and b is not None and is_static(a, b):
            return _ARITHMETIC[eqn.name](a, b)
    return None


def known_number(var: Var) -> float | None:
    value = known_scalar(var)
    return float(value) if value is not None and is_static(value) else None
