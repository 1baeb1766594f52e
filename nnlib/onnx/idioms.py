"""Recognise formulas that ONNX has one operator for, whoever wrote them.

Matching is by structure and never by a function's name, so a match cannot change the mathematics.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from nnlib.onnx.patterns import before_broadcast, known_number, known_scalar, matches
from nnlib.onnx.program import Eqn, Program, Var
from nnlib.onnx.registry import lookup
from nnlib.onnx.sizes import is_static, kept_shape

# The name, inputs and parameters of an equation, or a value that is already there.
Replacement = tuple[str, list[Var], dict[str, Any]] | Var | None
Rule = Callable[..., Replacement]

_rules: dict[str, list[tuple[tuple[Any, ...], Rule]]] = {}


def recognise(program: Program, opset: int) -> Program:
    """Replace the last equation of each idiom. The rest of it is left for `prune`."""
    same: dict[Var, Var] = {}
    for eqn in program.eqns:
        eqn.inputs = [same.get(var, var) for var in eqn.inputs]
        match _first_replacement(eqn, opset):
            case Var() as var:
                same[eqn.outputs[0]] = var
            case (name, inputs, params):
                eqn.name, eqn.inputs, eqn.params = name, inputs, params
    return Program(program.eqns, [same.get(var, var) for var in program.outputs])


def _first_replacement(eqn: Eqn, opset: int) -> Replacement:
    if eqn.name not in _rules:
        return None
    (out,) = eqn.outputs
    if not jnp.issubdtype(out.dtype, jnp.bool_ if eqn.name == "convert_element_type" else jnp.floating):
        return None
    for pattern, rule in _rules[eqn.name]:
        for found in matches(pattern, out, {}):
            new = rule(out, **found)
            if isinstance(new, Var) or (new and lookup(new[0], opset)):
                return new
    return None


def _idiom(*patterns: tuple[Any, ...]) -> Callable[[Rule], Rule]:
    def add(rule: Rule) -> Rule:
        for pattern in patterns:
            _rules.setdefault(pattern[0], []).append((pattern, rule))
        return rule

    return add


def _product(a: Any, b: Any, c: Any) -> list[tuple[Any, ...]]:
    return [("mul", a, ("mul", b, c)), ("mul", b, ("mul", a, c)), ("mul", c, ("mul", a, b))]


def _square(x: Any) -> list[tuple[Any, ...]]:
    return [("square", x), ("power2", x), ("mul", x, x)]


def _over_root(x: Any, variance: Any) -> list[tuple[Any, ...]]:
    padded = ("add", variance, "eps")
    return [("mul", x, ("rsqrt", padded)), ("div", x, ("sqrt", padded))]


def _elementwise(name: str, out: Var, x: Var, **params: Any) -> Replacement:
    return (name, [x], params) if x.shape == out.shape and None not in params.values() else None


@_idiom(("max", -math.inf, "x"))
def _no_floor(out: Var, x: Var) -> Replacement:
    return x if x.shape == out.shape else None


@_idiom(("select_n", "which", "a", "b"))
def _known_choice(out: Var, which: Var, a: Var, b: Var) -> Replacement:
    choice = known_number(which)
    return None if choice is None else b if choice else a


@_idiom(("div", "total", "count"))
def _mean(out: Var, total: Var, count: Var) -> Replacement:
    eqn, divisor = before_broadcast(total).producer, known_scalar(count)
    if eqn is None or divisor is None or total.shape != out.shape:
        return None
    if eqn.name == "reduce_sum":
        shape, axes = eqn.inputs[0].shape, eqn.params["axes"]
        plain = total.producer is eqn or out.shape == kept_shape(shape, axes)
        if plain and divisor == math.prod(shape[axis] for axis in axes) != 0:
            return "mean", eqn.inputs, {"axes": axes}
    return None


@_idiom(("div", ("reduce_window_sum", "x"), "count"))
def _window_mean(out: Var, x: Var, count: Var) -> Replacement:
    assert out.producer is not None
    total, counter = out.producer.inputs[0], count.producer
    assert total.producer is not None
    params = total.producer.params
    if total.shape == out.shape and known_number(count) == math.prod(params["window_dimensions"]):
        return "window_mean", [x], params
    if (
        total.shape == out.shape
        and counter
        and counter.name == "reduce_window_sum"
        and counter.params == params
    ):
        (ones,) = counter.inputs
        sizes = zip(ones.shape, x.shape, params["window_dimensions"], params["padding"], strict=True)
        if known_number(ones) == 1 and all(
            a == b or (k == 1 and tuple(pad) == (0, 0)) for a, b, k, pad in sizes
        ):
            return "window_mean", [x, count], params
    return None


_SHIFTED = ("sub", "x", ("reduce_max", "x"))


@_idiom(("div", ("exp", _SHIFTED), ("reduce_sum", ("exp", _SHIFTED))))
def _softmax(out: Var, x: Var, axes: tuple[int, ...]) -> Replacement:
    return ("softmax", [x], {"axis": axes[0]}) if len(axes) == 1 else None


@_idiom(("sub", _SHIFTED, ("log", ("reduce_sum", ("exp", _SHIFTED)))))
def _log_softmax(out: Var, x: Var, axes: tuple[int, ...]) -> Replacement:
    return ("log_softmax", [x], {"axis": axes[0]}) if len(axes) == 1 else None


_SCALED = [("mul", "x", math.sqrt(0.5)), ("div", "x", math.sqrt(2))]
_ERF = ("erf", _SCALED)
_ERFC = ("erfc", [("neg", _SCALED), ("mul", ("neg", "x"), math.sqrt(0.5))])
_CUBIC = ("add", "x", ("mul", 0.044715, [("power3", "x"), ("mul", "x", _square("x"))]))


@_idiom(*_product(0.5, "x", [("add", 1, _ERF), _ERFC]), ("div", ("mul", "x", ("add", 1, _ERF)), 2))
def _gelu(out: Var, x: Var) -> Replacement:
    return _elementwise("gelu", out, x, approximate="none")


@_idiom(*_product(0.5, "x", ("add", 1, ("tanh", ("mul", math.sqrt(2 / math.pi), _CUBIC)))))
def _tanh_gelu(out: Var, x: Var) -> Replacement:
    return _elementwise("gelu", out, x, approximate="tanh")


@_idiom(("convert_element_type", ("shift_right_arithmetic", ("bitcast_convert_type", "x"), "count")))
def _signbit(out: Var, x: Var, count: Var) -> Replacement:
    is_sign = jnp.issubdtype(x.dtype, jnp.floating) and known_number(count) == 8 * x.dtype.itemsize - 1
    return _elementwise("signbit", out, x) if is_sign else None


@_idiom(("max", "x", 0))
def _relu(out: Var, x: Var) -> Replacement:
    return _elementwise("relu", out, x)


@_idiom(("min", ("max", "x", "low"), "high"), ("min", ("relu", "x"), "high"))
def _clip(out: Var, x: Var, high: Var, low: Var | None = None) -> Replacement:
    bounds = (known_number(low) if low else 0.0, known_number(high))
    if bounds[0] is None or bounds[1] is None or not bounds[0] <= bounds[1]:
        return None
    return _elementwise("clip", out, x, bounds=bounds)


@_idiom(("select_n", [("ge", "x", 0), ("gt", "x", 0)], ("mul", "slope", "x"), "x"))
def _leaky_relu(out: Var, x: Var, slope: Var) -> Replacement:
    if known_number(slope) is None:
        return "prelu", [x, slope], {}
    return _elementwise("leaky_relu", out, x, alpha=known_number(slope))


@_idiom(("select_n", ("gt", "x", 0), ("mul", "alpha", ("expm1", ("select_n", ("gt", "x", 0), "x", 0))), "x"))
def _elu(out: Var, x: Var, alpha: Var) -> Replacement:
    return _elementwise("elu", out, x, alpha=known_number(alpha))


_GAP = ("sub", "x", 0)
_SOFTPLUS = ("add", ("relu", "x"), ("log1p", ("exp", ("neg", ("abs", _GAP)))))


@_idiom(("select_n", ("ne", _GAP, _GAP), _SOFTPLUS, ("add", "x", 0)))
def _softplus(out: Var, x: Var) -> Replacement:
    return _elementwise("softplus", out, x)


_CENTRED = ("sub", "x", ("mean", "x"))
_MOMENTS = ("sub", ("mean", _square("x")), _square(("mean", "x")))


@_idiom(*_over_root(_CENTRED, [("mean", _square(_CENTRED)), _MOMENTS, ("relu", _MOMENTS)]))
def _layer_norm(out: Var, x: Var, eps: Var, axes: tuple[int, ...]) -> Replacement:
    return _elementwise("layer_norm", out, x, axes=axes, eps=known_number(eps))


@_idiom(*_over_root("x", ("mean", _square("x"))))
def _rms_norm(out: Var, x: Var, eps: Var, axes: tuple[int, ...]) -> Replacement:
    return (
        _elementwise("rms_norm", out, x, axes=axes, eps=known_number(eps))
        if axes == (len(x.shape) - 1,)
        else None
    )


@_idiom(*_over_root(("sub", "x", "mean"), "variance"))
def _batch_norm(out: Var, x: Var, mean: Var, variance: Var, eps: Var) -> Replacement:
    statistics = [_per_feature(term, x, len(x.shape) - 1) for term in (mean, variance)]
    if len(x.shape) < 2 or x.shape != out.shape or out.dtype != np.float32 or known_number(eps) is None:
        return None
    if statistics[0] is None or statistics[1] is None or not is_static(x.shape[-1]):
        return None
    return (
        "batch_norm",
        [x, statistics[0], statistics[1]],
        {"axes": (len(x.shape) - 1,), "eps": known_number(eps)},
    )


# How many inputs each norm has before its weight.
_NORMS = {"layer_norm": 1, "rms_norm": 1, "batch_norm": 3}


@_idiom(("mul", "normed", "term"))
def _norm_weight(out: Var, normed: Var, term: Var) -> Replacement:
    return _with_term(out, normed, term, 0)


@_idiom(("add", "normed", "term"))
def _norm_bias(out: Var, normed: Var, term: Var) -> Replacement:
    return _with_term(out, normed, term, 1)


def _with_term(out: Var, normed: Var, term: Var, position: int) -> Replacement:
    """The norm with a weight (position 0) or a bias (1) as one more input."""
    norm = normed.producer
    if norm is None or norm.name not in _NORMS or len(norm.inputs) != _NORMS[norm.name] + position:
        return None
    axes = norm.params["axes"]
    weight = _per_feature(term, normed, axes[0])
    is_trailing = axes[0] + len(axes) == len(out.shape)
    if (
        weight is None
        or not is_trailing
        or out.shape != normed.shape
        or (norm.name, position) == ("rms_norm", 1)
    ):
        return None
    return norm.name, [*norm.inputs, weight], norm.params


def _per_feature(term: Var, x: Var, first: int) -> Var | None:
    """The array behind `term`, if that has the axes of `x` from `first` on, and no others."""
    source, features = before_broadcast(term), x.shape[first:]
    fits = term.shape == (1,) * first + features and math.prod(source.shape) == math.prod(features)
    return source if fits else None
