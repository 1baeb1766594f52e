"""Functions that ONNX lacks, written in JAX with functions that it has."""

import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnlib.onnx.builder import Value
from nnlib.onnx.lowering import Lowering
from nnlib.onnx.program import Eqn
from nnlib.onnx.registry import register


def _formula(name: str) -> Callable[[Callable[..., Array]], Callable[..., Array]]:
    def add(fn: Callable[..., Array]) -> Callable[..., Array]:
        @register(name)
        def handler(g: Lowering, eqn: Eqn, *inputs: Value) -> Value:
            (out,) = eqn.outputs
            wide = [g.cast(x, jnp.promote_types(out.dtype, np.float32)) for x in inputs]
            return g.expand(g.cast(g.call(fn, *wide)[0], out.dtype), out.shape)

        return fn

    return add


def _horner(x: Array, coefficients: Sequence[float | Array]) -> Array:
    """A polynomial, from its highest coefficient down."""
    return functools.reduce(lambda total, c: total * x + c, coefficients[1:], jnp.asarray(coefficients[0]))


_formula("exp2")(lambda x: lax.pow(jnp.asarray(2, x.dtype), x))
_formula("log2")(lambda x: jnp.log(x) / math.log(2))
_formula("exp2m1")(lambda x: jnp.expm1(x * math.log(2)))
_formula("log2p1")(lambda x: jnp.log1p(x) / math.log(2))
_formula("cbrt")(lambda x: jnp.sign(x) * jnp.abs(x) ** (1 / 3))
_formula("one_minus_square")(lambda x: (1 - x) * (1 + x))
_formula("fma")(lambda x, y, z: x * y + z)
_formula("fmuladd")(lambda x, y, z: x * y + z)
_formula("polynomial")(lambda x, *coefficients: _horner(x, coefficients[::-1]))
_formula("cospi")(lambda x: jnp.cos(math.pi * lax.rem(x, jnp.asarray(2, x.dtype))))
_formula("tanpi")(lambda x: jnp.tan(math.pi * (x - jnp.round(x))))
_formula("asinpi")(lambda x: jnp.arcsin(x) / math.pi)
_formula("acospi")(lambda x: jnp.arccos(x) / math.pi)
_formula("atanpi")(lambda x: jnp.arctan(x) / math.pi)
_formula("atan2pi")(lambda y, x: jnp.arctan2(y, x) / math.pi)
# Unlike exp(x) - 1, this keeps its relative accuracy near 0.
_formula("expm1")(lambda x: jnp.tanh(x / 2) * (jnp.exp(x) + 1))


@_formula("sinpi")
def _sinpi(x: Array) -> Array:
    whole = jnp.round(x)
    return jnp.sin(math.pi * (x - whole)) * (1 - 2 * jnp.abs(lax.rem(whole, jnp.asarray(2, x.dtype))))


@_formula("log1p")
def _log1p(x: Array) -> Array:
    rounded = 1 + x
    log = jnp.log(rounded)
    return jnp.where(jnp.abs(x) < 0.5, log + (x - (rounded - 1)) / rounded, log)


@_formula("atan2")
def _atan2(y: Array, x: Array) -> Array:
    a, b = jnp.abs(y), jnp.abs(x)
    angle = jnp.arctan(jnp.where(a == b, jnp.sign(a), a / b))
    return jnp.copysign(jnp.where(jnp.signbit(x), math.pi - angle, angle), y)


@_formula("erfc")
def _erfc(x: Array) -> Array:
    # 1 - erf(x) cancels in the tail, where Laplace's continued fraction converges quickly.
    fraction = functools.reduce(lambda rest, k: x + (k / 2) / rest, range(20, 0, -1), x)
    return jnp.where(x < 1.5, 1 - lax.erf(x), jnp.exp(-x * x) / (math.sqrt(math.pi) * fraction))


@_formula("erf_inv")
def _erf_inv(y: Array) -> Array:
    # Winitzki's approximation is good to 0.2%, and two of Newton's steps finish it.
    size = jnp.abs(y)
    log = jnp.log1p(-size) + jnp.log1p(size)
    middle = 2 / (math.pi * 0.147) + log / 2
    x = jnp.sqrt(jnp.maximum(jnp.sqrt(middle**2 - log / 0.147) - middle, 0))
    for _ in range(2):
        excess = jnp.where(size < 0.9, lax.erf(x) - size, (1 - size) - lax.erfc(x))
        x -= excess * jnp.exp(x * x) * (math.sqrt(math.pi) / 2)
    return jnp.where(size == 1, y * jnp.inf, jnp.sign(y) * x)


# Both gamma functions reflect to x >= 1/2, step up by _STEPS, and there use Stirling's series.
_STEPS = 5


@_formula("lgamma")
def _lgamma(x: Array) -> Array:
    z = jnp.where(x < 0.5, 1 - x, x)
    w = z + _STEPS
    series = _horner(1 / (w * w), [-1 / 1680, 1 / 1260, -1 / 360, 1 / 12]) / w
    steps = jnp.log(math.prod((z + k) / w for k in range(_STEPS)))
    value = (z - 0.5) * jnp.log(w) - w + math.log(2 * math.pi) / 2 + series - steps
    reflected = math.log(math.pi) - jnp.log(jnp.abs(_sinpi(x))) - value
    return jnp.where(jnp.abs(x) == jnp.inf, jnp.inf, jnp.where(x < 0.5, reflected, value))


@_formula("digamma")
def _digamma(x: Array) -> Array:
    z = jnp.where(x < 0.5, 1 - x, x)
    w = z + _STEPS
    series = _horner(1 / (w * w), [-1 / 240, 1 / 252, -1 / 120, 1 / 12]) / (w * w)
    value = jnp.log(w) - 0.5 / w - series - sum(1 / (z + k) for k in range(_STEPS))
    offset = x - jnp.round(x)
    reflected = jnp.where(offset == 0, jnp.nan, value - math.pi / jnp.tan(math.pi * offset))
    return jnp.where(x == 0, -1 / x, jnp.where(x < 0.5, reflected, value))
