"""Handlers against JAX on the values where the two conventions part. Each function is exported once."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jax import lax
from jax.scipy import special

from nnlib.onnx import export
from tests.onnx.support import Exported, normal

N = 12
EDGES = [np.nan, np.inf, -np.inf, 0.0, -0.0, 0.5, -0.5, 1.5, -2.5, 0.5 - 2**-25, 1.0, -1.0]
LARGE = [2.0**31, -(2.0**31), 2.0**32, 3e9, -3e9, 255.5, 256, -129, 127.9, 8388609, 1e30, -1e30]
# XLA flushes subnormal numbers to zero.
ordinary = st.floats(-60, 60, width=32).map(lambda v: v if abs(v) > 1e-10 else 0.0)
floats = arrays(np.float32, N, elements=st.sampled_from(EDGES) | ordinary, fill=st.nothing())


def integers(dtype):
    info = np.iinfo(dtype)
    edges = st.sampled_from([info.min, info.max, 0, 1, max(info.min, -1)])
    near_zero = st.integers(max(info.min, -40), 40)
    return arrays(dtype, N, elements=edges | near_zero | st.integers(info.min, info.max), fill=st.nothing())


def indices(*shape):
    return arrays(np.int32, shape, elements=st.integers(-9, 9), fill=st.nothing())


@functools.cache
def _exported(fn, signature):
    return Exported(fn, *(np.zeros(shape, dtype) for shape, dtype in signature))


def check(fn, *inputs, **tolerances):
    _exported(fn, tuple((x.shape, x.dtype) for x in inputs)).check(*inputs, **tolerances)


def rounding(x):
    casts = {name: x.astype(name) for name in ("int8", "uint8", "int32", "uint32", "bool")}
    return {
        "even": jnp.round(x),
        "away": lax.round(x),
        "floor": jnp.floor(x),
        "ceil": jnp.ceil(x),
        "trunc": jnp.trunc(x),
        **casts,
    }


@given(floats)
@example(np.float32(EDGES))
@example(np.float32(LARGE))
def test_rounding_and_conversion_are_exact(x):
    check(rounding, x, rtol=0, atol=0)


def division(a, b):
    return {"div": lax.div(a, b), "rem": lax.rem(a, b), "floor": a // b, "mod": a % b}


def bits(a, b):
    shifts = [lax.shift_left(a, b), lax.shift_right_logical(a, b), lax.shift_right_arithmetic(a, b)]
    logic = [a & b, a | b, a ^ b, ~a, jnp.where(a < b, a, -b), jnp.maximum(a, b), a**3, jnp.sign(a)]
    return (
        division(a, b),
        shifts,
        logic,
        a.sum(dtype=a.dtype),
        a.min(),
        a.argmax(),
        jnp.sort(a),
        a.cumsum(dtype=a.dtype),
    )


@pytest.mark.parametrize("dtype", [np.int32, np.int8, np.uint32])
@given(data=st.data())
def test_integer_division_remainder_and_bits_are_exact(dtype, data):
    check(bits, data.draw(integers(dtype)), data.draw(integers(dtype)))


def test_division_by_zero_and_overflow_follow_jax():
    a = np.int32([-(2**31), 5, -5, 0, 7, -7] * 2)
    check(bits, a, np.int32([-1, 0, 0, 0, -2, 2] * 2))


def pairs(x, y):
    order = [x < y, x <= y, x == y, x != y, jnp.maximum(x, y), jnp.minimum(x, y), lax.clamp(-abs(y), x, y)]
    return (
        order,
        lax.rem(x, y),
        x % y,
        jnp.arctan2(x, y),
        jnp.logaddexp(x, y),
        x / y,
        jnp.signbit(x) & (x == x),
    )


@given(floats, floats)
@example(np.float32(EDGES), np.float32(EDGES))
@example(np.float32(EDGES), np.float32(EDGES[::-1]))
@example(np.float32(EDGES), np.roll(np.float32(EDGES), 1))
def test_binary_functions_of_floats(x, y):
    check(pairs, x, y)


def unary(x):
    names = (
        "exp exp2 log log2 sqrt cbrt sin cos arctan arcsin arccos sinh cosh tanh arcsinh arccosh arctanh sinc"
    )
    activations = "relu relu6 leaky_relu elu selu celu softplus sigmoid silu log_sigmoid hard_tanh mish"
    return (
        {name: getattr(jnp, name)(x) for name in f"{names} sign isnan isinf isfinite".split()}
        | {name: getattr(jax.nn, name)(x) for name in activations.split()}
        | {"rsqrt": lax.rsqrt(x), "cube": x**3, "inverse": x**-2, "power": x**0.3, "erf": special.erf(x)}
    )


@given(floats)
@example(np.float32(EDGES))
def test_unary_functions(x):
    check(unary, x)


def delicate(x):
    return {
        "expm1": jnp.expm1(x),
        "log1p": jnp.log1p(x),
        "erfc": special.erfc(x / 8),
        "erfinv": special.erfinv(x / 60),
    }


@given(floats)
@example(np.float32(EDGES))
@example(np.float32([1e-9, -1e-9, 1e-5, -1e-5, 11.9, 12.1, 60, -60, 59.999, 54, 20, 1e-3]))
def test_functions_that_onnx_lacks_keep_their_relative_accuracy(x):
    check(delicate, x, atol=0)


def gammas(x):
    return special.gammaln(x), special.digamma(x)


@given(
    arrays(
        np.float32, N, elements=st.integers(-100, 2000).filter(bool).map(lambda n: n / 16), fill=st.nothing()
    )
)
def test_gamma_functions(x):
    check(gammas, x)  # not at 0, where JAX versions disagree on digamma


def reductions(x):
    rows = x.reshape(3, 4)
    along = [
        f(rows, axis) for f in (jnp.max, jnp.min, jnp.argmax, jnp.argmin, jnp.any, jnp.all) for axis in (0, 1)
    ]
    running = [lax.cummax(rows, 1), lax.cummin(rows, 0, reverse=True), lax.cumsum(abs(rows), 1, reverse=True)]
    running += [lax.cumprod(rows, 1), lax.cumlogsumexp(jnp.clip(rows, -50, 50), 0)]
    return along, running, jnp.nanmax(x), jnp.prod(rows, 0), jax.nn.softmax(rows), jax.nn.logsumexp(rows, 1)


@given(floats)
@example(np.float32(EDGES))
@example(np.float32(EDGES[::-1]))
def test_reductions_propagate_nan_and_break_ties_alike(x):
    check(reductions, x)


def sorting(x, keys):
    by_two = lax.sort((keys % 3, x, jnp.arange(N)), num_keys=2)
    places = [jnp.searchsorted(jnp.sort(x), x, side) for side in ("left", "right")]
    # top_k alone ranks 0.0 above -0.0.
    return jnp.sort(x), jnp.argsort(x), jnp.argsort(x, descending=True), by_two, lax.top_k(abs(x), 5), places


@given(floats, indices(N))
def test_sorting_is_stable_with_nan_last(x, keys):
    check(sorting, x, keys)


def reads(x, i, j):
    modes = {mode: [x.at[i].get(mode=mode), x.at[i, :, j].get(mode=mode)] for mode in ("fill", "clip")}
    return modes | {
        "plain": [x[i], x[:, i], x[i, j], x[i[0, 0]], x[1:3, i, ::2], x[i[0], 1:, j[1]]],
        "take": [jnp.take(x, i, 2), jnp.take(x.astype(jnp.int32), i, 1), jnp.take(x > 0, i, 0)],
        "along": [jnp.take_along_axis(x[:2, :, 0], i, 1), jnp.take_along_axis(x[:, :3, 0], i, 0)],
        "slice": [lax.dynamic_slice(x, (i[0, 0], j[0, 0], 1), (2, 3, 2))],
        "mapped": [jax.vmap(lambda row, start: lax.dynamic_slice(row, (start, start), (2, 2)))(x[:3], i[0])],
    }


@given(indices(2, 3), indices(2, 3))
def test_reads_out_of_range_clamp_or_fill(i, j):
    check(reads, normal(5, 4, 6), i, j, rtol=0, atol=0)


def writes(x, i, j, values):
    rows = jnp.broadcast_to(values.reshape(2, 3, 2, 1)[..., :1, :], (2, 3, 4, 6))
    cells = values.reshape(2, 3, 2)[..., 1:]
    return {
        "rows": [x.at[i].add(rows), x.at[i].max(rows), x.at[i].add(rows, mode="clip"), x.at[i].set(7.0)],
        "cells": [x.at[i, j, 1:3].multiply(cells), x.at[i, :, j].min(cells), x.at[:, j].subtract(1.0)],
        "slice": [lax.dynamic_update_slice(x, -x[:2, :3, :4], (i[0, 0], j[0, 0], 1))],
        "mapped": [jax.vmap(lambda row, k: row.at[k].set(0.0))(x[:3], i[0])],
        "segments": [jax.ops.segment_sum(values[:6], i.ravel(), 4), jnp.bincount(j.ravel(), length=5)],
    }


@given(indices(2, 3), indices(2, 3), floats)
def test_writes_out_of_range_are_dropped_and_repeats_accumulate(i, j, values):
    check(writes, normal(5, 4, 6), i, j, values, atol=1e-3)


def test_many_updates_of_one_row_all_count(tmp_path):
    # Large enough for the runtime to use threads, which `Exported` turns off.
    updates = np.ones((20_000, 64), np.float32)
    rows = np.arange(20_000, dtype=np.int32) % 3
    assert export(lambda u, i: jax.ops.segment_sum(u, i, 3), tmp_path / "m.onnx", updates, rows).error == 0


def test_a_tiny_epsilon_survives_optimisation():
    Exported(lambda x: 1 / (x + 1e-12) + (x + 1) * 1.000001, np.zeros(3, np.float32)).check(rtol=1e-6)
