"""Arithmetic, comparisons, bits and conversions, with JAX's conventions where ONNX has others or none."""

import functools

import numpy as np
from jax import lax

from nnlib.onnx.builder import Value, dtype_of, stored_dtype
from nnlib.onnx.errors import ExportError
from nnlib.onnx.lowering import Lowering
from nnlib.onnx.program import Eqn
from nnlib.onnx.registry import register

_SAME_NAME = "add sub neg abs sign max min floor ceil sqrt exp log erf sin cos tan asin acos atan sinh cosh"
_DIRECT = {name: name.capitalize() for name in f"{_SAME_NAME} tanh asinh acosh atanh".split()}
_DIRECT |= {"add_any": "Add", "logistic": "Sigmoid", "eq": "Equal", "lt": "Less", "le": "LessOrEqual"}
_DIRECT |= {"gt": "Greater", "ge": "GreaterOrEqual"}


@register(*_DIRECT)
def _direct(g: Lowering, eqn: Eqn, *inputs: Value) -> Value:
    return g.op(_DIRECT[eqn.name], *inputs)


@register("mul")
def _mul(g: Lowering, eqn: Eqn, x: Value, y: Value) -> Value:
    dtype = eqn.outputs[0].dtype
    return g.op("Mul", g.cast(x, dtype), g.cast(y, dtype))


@register("ne")
def _ne(g: Lowering, eqn: Eqn, x: Value, y: Value) -> Value:
    return g.op("IsNaN", x) if x is y and dtype_of(x).kind == "f" else g.op("Not", g.op("Equal", x, y))


@register("lt_to", "le_to", "eq_to")
def _total_order(g: Lowering, eqn: Eqn, x: Value, y: Value) -> Value:
    """The comparisons of `searchsorted`, in which NaN is the greatest value and equals itself."""
    ordinary = g.op(_DIRECT[eqn.name.removesuffix("_to")], x, y)
    if dtype_of(x).kind != "f":
        return ordinary
    by_nan = g.op("IsNaN", y)
    if eqn.name != "le_to":
        by_nan = g.op("And", by_nan, g.op("IsNaN", x) if eqn.name == "eq_to" else g.op("Equal", x, x))
    return g.op("Or", ordinary, by_nan)


@register("signbit")
def _signbit(g: Lowering, eqn: Eqn, x: Value) -> Value:
    return g.op("Less", g.op("Add", x, g.op("Reciprocal", x)), 0)  # 1 / x shows the sign of a zero


@register("is_finite")
def _is_finite(g: Lowering, eqn: Eqn, x: Value) -> Value:
    return g.op("Less", g.op("Abs", x), np.inf)


@register("and", "or", "xor", "not")
def _logical(g: Lowering, eqn: Eqn, *inputs: Value) -> Value:
    return g.op(("" if eqn.outputs[0].dtype == np.bool_ else "Bitwise") + eqn.name.capitalize(), *inputs)


@register("shift_left", "shift_right_logical", "shift_right_arithmetic")
def _shift(g: Lowering, eqn: Eqn, x: Value, count: Value) -> Value:
    # BitShift takes only unsigned types, and leaves a shift by the whole width undefined.
    dtype = dtype_of(x)
    bits, unsigned = 8 * dtype.itemsize, np.dtype(f"u{dtype.itemsize}")
    x, count = g.cast(g.cast(x, unsigned), np.uint64), g.cast(g.cast(count, unsigned), np.uint64)
    direction = "LEFT" if eqn.name == "shift_left" else "RIGHT"
    in_range = g.cast(g.op("Less", count, bits), np.uint64)

    def shift(x: Value) -> Value:
        return g.op("Mul", g.op("BitShift", x, g.op("Mul", count, in_range), direction=direction), in_range)

    if eqn.name != "shift_right_arithmetic":
        return g.cast(shift(x), dtype)
    sign = g.op("Mul", g.op("BitShift", x, bits - 1, direction="RIGHT"), 2**bits - 1)
    return g.cast(g.op("BitwiseXor", shift(g.op("BitwiseXor", x, sign)), sign), dtype)


def _integer_quotient(g: Lowering, x: Value, y: Value) -> Value:
    """Division towards zero. Dividing by 0, or the least integer by -1, would stop the runtime."""
    divisor = g.known(g.compact(y))
    if divisor is not None and np.all(divisor > 0):
        return g.op("Div", x, y)
    all_ones = g.constant(np.array(-1).astype(dtype_of(x)))
    by_zero = g.op("Equal", y, 0)
    if dtype_of(x).kind == "u":
        return g.op("Where", by_zero, all_ones, g.op("Div", x, g.op("Max", y, 1)))
    by_minus_one = g.op("Equal", y, -1)
    quotient = g.op("Div", x, g.op("Where", g.op("Or", by_zero, by_minus_one), 1, y))
    return g.op("Where", by_zero, all_ones, g.op("Where", by_minus_one, g.op("Neg", x), quotient))


@register("div")
def _div(g: Lowering, eqn: Eqn, x: Value, y: Value) -> Value:
    return g.op("Div", x, y) if dtype_of(x).kind == "f" else _integer_quotient(g, x, y)


@register("rem")
def _rem(g: Lowering, eqn: Eqn, x: Value, y: Value) -> Value:
    if dtype_of(x).kind == "f":
        return g.op("Mod", x, y, fmod=1)
    return g.op("Sub", x, g.op("Mul", _integer_quotient(g, x, y), y))


@register("round")
def _round(g: Lowering, eqn: Eqn, x: Value) -> Value:
    even = g.op("Round", x)
    if eqn.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        return even
    tie = g.op("Equal", g.op("Abs", g.op("Sub", x, even)), 0.5)
    return g.op("Where", tie, g.op("Add", x, g.op("Mul", g.op("Sign", x), 0.5)), even)


@register("rsqrt")
def _rsqrt(g: Lowering, eqn: Eqn, x: Value) -> Value:
    return g.op("Reciprocal", g.op("Sqrt", x))


@register("pow")
def _pow(g: Lowering, eqn: Eqn, x: Value, y: Value) -> Value:
    return g.op("Pow", x, g.cast(y, dtype_of(x)))


@register("square", "integer_pow")
def _integer_pow(g: Lowering, eqn: Eqn, x: Value) -> Value:
    # Repeated squaring is exact for integers, which Pow is not, and quicker for floats.
    exponent = eqn.params.get("y", 2)
    if exponent == 0:
        return g.expand(g.constant(1, dtype_of(x)), g.shape(x))
    result = x
    for bit in f"{abs(exponent):b}"[1:]:
        result = g.op("Mul", result, result)
        result = g.op("Mul", result, x) if bit == "1" else result
    return result if exponent > 0 else g.op("Reciprocal", result)


@register("clamp")
def _clamp(g: Lowering, eqn: Eqn, low: Value, x: Value, high: Value) -> Value:
    return g.op("Min", g.op("Max", x, low), high)


@register("select_n")
def _select(g: Lowering, eqn: Eqn, which: Value, *cases: Value) -> Value:
    if (known := g.known(g.compact(which))) is not None and known.size == 1:
        return cases[int(known.item())]
    if dtype_of(which) == np.bool_ and len(cases) == 2:
        return g.op("Where", which, cases[1], cases[0])
    which = g.cast(which, np.int32)
    return functools.reduce(
        lambda result, i: g.op("Where", g.op("GreaterOrEqual", which, i), cases[i], result),
        range(1, len(cases)),
        cases[0],
    )


@register("convert_element_type")
def _convert(g: Lowering, eqn: Eqn, x: Value) -> Value:
    dtype = stored_dtype(eqn.outputs[0].dtype)
    if dtype_of(x).kind != "f" or dtype.kind not in "iu":
        return g.cast(x, dtype)
    # JAX saturates and turns NaN into 0, where ONNX promises nothing.
    limits = np.iinfo(dtype)
    x = g.cast(x, np.promote_types(dtype_of(x), np.float32))
    raised = g.op("Where", g.op("IsNaN", x), 0, g.op("Max", x, float(limits.min)))
    return g.op("Where", g.op("GreaterOrEqual", x, float(limits.max)), limits.max, g.cast(raised, dtype))


@register("bitcast_convert_type")
def _bitcast(g: Lowering, eqn: Eqn, x: Value) -> Value:
    before, after = eqn.inputs[0].dtype, eqn.outputs[0].dtype
    if before != after and not (
        before.kind in "iu" and after.kind in "iu" and before.itemsize == after.itemsize
    ):
        raise ExportError(f"from {before} to {after}")
    return g.cast(x, after)
