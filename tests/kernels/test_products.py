"""Tuned matrix products and recurrences equal their plain forms, with every derivative and when sharded."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

from nnlib.kernels.dispatch import plain_forms, tuned_for_old_cpu
from nnlib.kernels.linear import linear
from nnlib.kernels.recurrent import Weights, recurrence
from tests.kernels.forms import CHECKS, assert_close, assert_forms_agree, first_order, normal
from tests.sequences.support import scratch_bytes

GATES = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}
# Large enough for the tuned product, on each of two devices too. It transposes its input, its output and neither.
LINEARS = {"widening": (256, 128, 256), "narrowing": (1024, 512, 16), "few rows": (16, 512, 1024)}


def linear_case(rows, inputs, outputs):
    x, weight = normal((rows, inputs), (inputs, outputs))
    return linear, (x, weight / inputs**0.5)


def recurrent_case(kind, batch=4, time=3, hidden=3, reverse=False, lengths=None):
    width = GATES[kind] * hidden

    def run(x, weight_ih, weight_hh, bias_ih, bias_hh, *state):
        weights = Weights(weight_ih, weight_hh, bias_ih, bias_hh)
        y, state = recurrence(kind, weights, x, state, lengths, reverse, None)
        return y * sum(state)[:, None]

    state = [(batch, hidden)] * (1 + (kind == "lstm"))
    args = normal((batch, time, 2), (2, width), (hidden, width), (width,), (width,), *state)
    return run, tuple(x / 2 for x in args)


CASES = {name: linear_case(*sizes) for name, sizes in LINEARS.items()} | {"lstm": recurrent_case("lstm")}


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("name", CASES)
def test_every_order(name, check):
    assert_forms_agree(check, *CASES[name])


@pytest.mark.parametrize("name", CASES)
def test_the_cases_reach_the_tuned_forms(name):
    def text():
        return str(jax.make_jaxpr(lambda args: first_order(CASES[name][0], args))(CASES[name][1]))

    assert ("optimization_barrier" in text()) == (name == "lstm" or tuned_for_old_cpu())
    with plain_forms():
        assert "optimization_barrier" not in text()


@settings(max_examples=4)
@given(st.integers(130, 300), st.integers(130, 600), st.integers(250, 300), st.sampled_from([0, 1]))
def test_one_gradient_of_a_linear_on_random_shapes(rows, inputs, outputs, argnum):
    def check(fn, args):
        return jax.grad(lambda *args: jnp.sin(fn(*args)).sum(), argnum)(*args)

    assert_forms_agree(check, *linear_case(rows, inputs, outputs))


@settings(max_examples=10)
@given(st.sampled_from(list(GATES)), st.integers(1, 3), st.integers(1, 4), st.booleans(), st.booleans())
def test_recurrences_on_random_shapes(kind, batch, time, reverse, is_padded):
    lengths = np.arange(batch) * 2 % (time + 1) if is_padded else None
    assert_forms_agree(first_order, *recurrent_case(kind, batch, time, 2, reverse, lengths))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit, "shard_map"])
def test_sharded_on_the_batch(name, axis_type):
    fn, args = CASES[name]
    want = jax.jit(lambda args: first_order(fn, args))(args)
    specs = tuple(P("data") if i in (0, 5, 6) else P() for i in range(len(args)))
    mesh = Mesh(
        jax.devices()[:2], "data", axis_types=(AxisType.Auto if axis_type == "shard_map" else axis_type,)
    )
    if axis_type == "shard_map":
        fn = jax.shard_map(fn, mesh=mesh, in_specs=specs, out_specs=P("data"))
    with jax.set_mesh(mesh):
        assert_close(jax.jit(lambda args: first_order(fn, args))(jax.device_put(args, specs)), want)


def test_a_step_updates_a_dense_weight_without_copying_it():
    def step(weights, x):
        def loss(weights):
            return functools.reduce(lambda x, weight: jnp.tanh(linear(x, weight)), weights, x).sum()

        return jax.tree.map(lambda weight, slope: weight - slope, weights, jax.grad(loss)(weights))

    x, *weights = normal((16, 512), *[(512, 512)] * 4)
    text = jax.jit(step, donate_argnums=0).lower(weights, x).compile().as_text()
    assert not re.search(r"f32\[512,512\]\S* copy\(", text)


def test_a_recurrence_holds_its_gates_once():
    time, batch, hidden = 256, 16, 32
    fn, args = recurrent_case("lstm", batch, time, hidden)
    gates = 4 * time * batch * 4 * hidden
    assert scratch_bytes(jax.grad(lambda args: fn(*args).sum()), args) < 2.6 * gates
