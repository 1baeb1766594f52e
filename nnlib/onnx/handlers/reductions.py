"""Reductions, running totals and sorting."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnlib.onnx.builder import Value, dtype_of
from nnlib.onnx.errors import ExportError
from nnlib.onnx.lowering import Lowering
from nnlib.onnx.program import Eqn
from nnlib.onnx.registry import register
from nnlib.onnx.sizes import kept_shape

_REDUCTIONS = {"reduce_sum": "ReduceSum", "reduce_prod": "ReduceProd", "mean": "ReduceMean"}
_REDUCTIONS |= {"reduce_max": "ReduceMax", "reduce_min": "ReduceMin"}
_REDUCTIONS |= {"reduce_or": "ReduceMax", "reduce_and": "ReduceMin"}


def reduce(g: Lowering, op_type: str, x: Value, axes: Sequence[int]) -> Value:
    """Reduce with the axes kept. A later reshape drops them, or cancels against `keepdims=True`."""
    return g.op(op_type, x, axes, shape=kept_shape(g.shape(x), axes), keepdims=1) if len(axes) else x


@register(*_REDUCTIONS)
def _reduce(g: Lowering, eqn: Eqn, x: Value) -> Value:
    (out,), op_type, axes, dtype = eqn.outputs, _REDUCTIONS[eqn.name], eqn.params["axes"], dtype_of(x)
    if eqn.name in ("reduce_or", "reduce_and") and dtype != np.bool_:
        raise ExportError("of the bits of integers")
    if 0 in g.shape(x) and dtype == np.bool_:
        return g.expand(g.constant(op_type == "ReduceMin"), out.shape)
    if op_type in ("ReduceSum", "ReduceProd"):
        # onnxruntime saturates where JAX wraps around.
        result = g.cast(reduce(g, op_type, x if dtype.kind == "f" else g.cast(x, np.int64), axes), dtype)
    else:
        result = reduce(g, op_type, x, axes)
    if op_type in ("ReduceMax", "ReduceMin") and dtype.kind == "f":
        # Whether these skip a NaN depends on the runtime, and on where the NaN stands.
        result = g.op("Where", reduce(g, "ReduceMax", g.op("IsNaN", x), axes), np.nan, result)
    return g.reshape(result, out.shape)


@register("argmax", "argmin")
def _position(g: Lowering, eqn: Eqn, x: Value) -> Value:
    (out,), axes = eqn.outputs, eqn.params["axes"]

    def first(op_type: str, x: Value) -> Value:
        return g.op(op_type, x, shape=kept_shape(g.shape(x), axes), dtype=np.int64, axis=int(axes[0]))

    position = first("ArgMax" if eqn.name == "argmax" else "ArgMin", x)
    if dtype_of(x).kind == "f":  # the first NaN wins
        nan = g.cast(g.op("IsNaN", x), np.int32)
        position = g.op(
            "Where", g.cast(reduce(g, "ReduceMax", nan, axes), bool), first("ArgMax", nan), position
        )
    return g.reshape(g.cast(position, out.dtype), out.shape)


@register("reduce")
def _fold(g: Lowering, eqn: Eqn, *operands: Value) -> list[Value]:
    """`lax.reduce` with any function: a loop over the reduced elements."""
    count, axes = len(operands) // 2, list(eqn.params["dimensions"])
    own, shape = g.shape(operands[0]), eqn.outputs[0].shape
    order, length = axes + [a for a in range(len(own)) if a not in axes], math.prod(own[a] for a in axes)

    def fold(*arrays: Array) -> Any:
        rows = [x.transpose(order).reshape(length, *shape) for x in arrays[:count]]
        starts = [jnp.broadcast_to(x, shape) for x in arrays[count:]]
        combine = elementwise_function(eqn.params["jaxpr"], len(shape))
        return lax.scan(lambda totals, row: (combine(*totals, *row), None), starts, rows)[0]

    return g.call(fold, *operands)


def elementwise_function(jaxpr: Any, rank: int) -> Any:
    """The function on arrays of this rank that applies a jaxpr of scalars to each element."""

    def function(*scalars: Array) -> list[Array]:
        return jax.core.eval_jaxpr(getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ()), *scalars)

    for _ in range(rank):
        function = jax.vmap(function)
    return function


@register("cumsum")
def _cumsum(g: Lowering, eqn: Eqn, x: Value) -> Value:
    axis = g.constant(eqn.params["axis"], np.int64)
    return g.op("CumSum", x, axis, shape=g.shape(x), reverse=int(eqn.params["reverse"]))


@register("cumprod", "cummax", "cummin", "cumlogsumexp")
def _cumulative(g: Lowering, eqn: Eqn, x: Value) -> list[Value]:
    axis, reverse, (low, high) = eqn.params["axis"], eqn.params["reverse"], extremes(dtype_of(x))
    rules: dict[str, tuple[Any, Any]] = {
        "cumprod": (lax.mul, 1),
        "cummax": (lax.max, low),
        "cummin": (lax.min, high),
        "cumlogsumexp": (jnp.logaddexp, low),
    }
    combine, neutral = rules[eqn.name]

    def running(x: Array) -> Array:
        rows = jnp.moveaxis(x, axis, 0)
        start = jnp.full(rows.shape[1:], neutral, x.dtype)
        _, totals = lax.scan(lambda total, row: (combine(total, row),) * 2, start, rows, reverse=reverse)
        return jnp.moveaxis(totals, 0, axis)

    return g.call(running, x)


def extremes(dtype: np.dtype) -> np.ndarray:
    """The least and the greatest value of a type."""
    if dtype.kind in "iu":
        return np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    return np.array([-np.inf, np.inf] if dtype.kind == "f" else [False, True], dtype)


def _ranking(g: Lowering, x: Value, axis: int, k: Any, *, largest: bool) -> Value:
    """The positions of the first `k` elements in a stable order, in which NaN is the greatest."""
    shape = (*g.shape(x)[:axis], k, *g.shape(x)[axis + 1 :])
    return g.node(
        "TopK", [x, [k]], [(shape, dtype_of(x)), (shape, np.int64)], axis=axis, largest=int(largest)
    )[1]


def _take(g: Lowering, x: Value, positions: Value, axis: int) -> Value:
    node = positions.producer()
    if node is not None and node.op_type == "TopK" and node.inputs[0] is x:
        return node.outputs[0]
    return g.op("GatherElements", x, positions, shape=g.shape(positions), axis=axis)


@register("top_k")
def _top_k(g: Lowering, eqn: Eqn, x: Value) -> list[Value]:
    axis = int(eqn.params["axis"])
    positions = _ranking(g, x, axis, eqn.params["k"], largest=True)
    return [_take(g, x, positions, axis), g.cast(positions, eqn.outputs[1].dtype)]


@register("sort")
def _sort(g: Lowering, eqn: Eqn, *operands: Value) -> list[Value]:
    axis, arrays = int(eqn.params["dimension"]), list(operands)
    # Stable sorts, from the last key to the first, give the lexicographic order.
    for key in reversed(range(eqn.params["num_keys"])):
        positions = _ranking(g, arrays[key], axis, g.shape(arrays[key])[axis], largest=False)
        arrays = [_take(g, x, positions, axis) for x in arrays]
    return arrays
