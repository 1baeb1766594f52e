import jax
import jax.numpy as jnp
import pytest

import nnlib as nn
from tests.parts import Box, Counter, Dense, assert_close, normal, short_error

X = normal(2)


class Tapped(Dense):
    def __call__(self, x):
        return super().__call__(nn.tap("input", x))


def call(model, x=X):
    return model(x)


def test_outputs_and_taps_come_by_path_with_one_value_per_call():
    shared, last = Dense(0), Tapped(1)
    out, values = nn.capture(call, Dense)(nn.Sequential(shared, shared, last))
    assert_close(
        values,
        {
            "layers.0": [shared(X), shared(shared(X))],
            "layers.2": [out],
            "layers.2.input": [shared(shared(X))],
        },
    )
    assert_close(out, last(shared(shared(X))))


def test_a_glob_may_name_a_tap():
    _, values = nn.capture(call, "*.input")(nn.Sequential(Tapped(0)))
    assert_close(values, {"layers.0.input": [X]})


def test_edits_patch_outputs_and_taps():
    model = nn.Sequential(Dense(0), Tapped(1))
    for where in ("layers.0", "layers.1.input"):
        out, _ = nn.capture(call, "layers.1", edit={where: jnp.zeros_like})(model)
        assert_close(out, jnp.tanh(model.layers[1].bias))


def test_capture_gives_auxiliary_losses_and_gradients_of_activations():
    model = nn.Sequential(Dense(0), Tapped(1))
    by_weight = nn.grad(lambda m: nn.capture(call)(m)[1]["layers.1.input"][0].sum())(model)["layers.0.weight"]
    assert_close(by_weight, nn.grad(lambda m: m(X).sum())(Dense(0))["weight"])
    nudged = jax.grad(lambda d: nn.capture(call, edit={"layers.0": lambda y: y + d})(model)[0].sum())(
        jnp.zeros(2)
    )
    assert_close(nudged, jax.grad(lambda y: Dense(1)(y).sum())(Dense(0)(X)))


def test_capture_and_apply_compose_either_way_round():
    model = nn.Sequential(Counter(), Dense(0))
    (_, inner), after_inner = nn.pure(nn.capture(call, Counter))(model)
    (_, after_outer), outer = nn.capture(nn.apply, Counter)(model, X)
    assert_close((inner, after_inner), (outer, after_outer))
    assert jax.tree.structure(after_outer) == jax.tree.structure(model)
    assert after_outer.layers[0].count == 1


def test_captures_nest_and_survive_a_change_of_mode():
    def inner(model):
        return nn.capture(call, Dense)(nn.eval_mode(model.body))[1]

    inside, outside = nn.capture(inner, Dense)(Box(body=nn.Sequential(Tapped(0))))
    assert_close({f"body.{path}": values for path, values in inside.items()}, outside)


@pytest.mark.parametrize(
    ("transform", "shape"),
    [
        (lambda m: nn.scan(lambda x, _: (m(x), None), X, length=3), (3, 2)),
        (lambda m: nn.vmap(nn.vmap(m))(normal(4, 3, 2)), (4, 3, 2)),
        (lambda m: nn.remat(m)(X), (2,)),
        (lambda m: nn.grad(lambda m: m(X).sum())(m), (2,)),
        (lambda m: nn.cond(True, m, lambda x: -m(x), X), (2,)),
    ],
)
def test_values_leave_nnlibs_transforms(transform, shape):
    _, values = jax.jit(nn.capture(transform, Tapped))(Tapped(0))
    assert {path: [v.shape for v in calls] for path, calls in values.items()} == {
        "": [shape],
        "input": [shape],
    }


@pytest.mark.parametrize(
    ("transform", "match"),
    [
        (lambda m: jax.vmap(m.fc)(normal(3, 2)), "raw JAX transform"),
        (lambda m: jax.jit(call)(m.fc), "raw JAX transform"),
        (lambda m: nn.cond(True, m.fc, jnp.sin, X), "not every branch"),
        (lambda m: nn.while_loop(lambda x: False, m.fc, X), "nn.while_loop"),
    ],
)
def test_a_value_that_cannot_be_collected_is_an_error(transform, match):
    with short_error(RuntimeError, f"cannot collect 'fc'.*{match}"):
        nn.capture(transform, "fc")(Box(fc=Dense(0)))


def test_a_cached_trace_cannot_hide_a_tap():
    cached = jax.jit(lambda x: nn.tap("hidden", x))
    cached(X)
    with short_error(RuntimeError, "cannot collect 'hidden'"):
        nn.capture(lambda m: cached(m(X)), Dense)(Dense(0))


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"where": Counter}, "nothing to do"),
        ({"where": "layers.0.inptu"}, r"no module and no tap.*'layers\.0\.input'"),
        ({"where": Dense, "edit": {Counter: abs}}, "nothing to do"),
    ],
)
def test_a_filter_that_takes_nothing_is_an_error(options, match):
    with short_error(ValueError, match):
        nn.capture(call, **options)(nn.Sequential(Tapped(0)))


def test_calling_the_original_in_place_of_the_argument_is_an_error():
    model = Dense(0)
    with short_error(ValueError, "closes over"):
        nn.capture(lambda _: model(X), Dense)(model)
