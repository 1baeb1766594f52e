"""Mixed precision and dynamic loss scaling."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnlib as nn
from nnlib.models import GPT2
from nnlib.optim.named import to_arrays
from tests.optim.common import Weights, assert_close, normal, train

X = normal(0, 8, 4)


def square(model, x):
    return (model(x).astype("float32") ** 2).mean()


def products(jaxpr):
    found = [eqn.invars[0].aval.dtype for eqn in jaxpr.eqns if eqn.primitive.name == "dot_general"]
    return found + [dtype for inner in jax.extend.core.subjaxprs(jaxpr) for dtype in products(inner)]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_one_call_gives_the_model_that_dtype_builds(dtype):
    def gpt(**types):
        return jax.eval_shape(
            lambda: GPT2(16, features=8, depth=1, num_heads=2, max_length=4, key=0, **types)
        )

    model = nn.mixed_precision(gpt(), dtype)
    assert nn.split(model) == nn.split(gpt(dtype=dtype))
    assert nn.split(nn.mixed_precision(model, None)) == nn.split(gpt())
    traced = jax.make_jaxpr(lambda m: m(jnp.zeros((2, 4), int)))(model)
    assert set(products(traced.jaxpr)) == {jnp.dtype(dtype)}


def test_a_filter_keeps_some_layers_in_float32_and_other_dtypes_are_left_alone():
    class Counter(nn.Module):
        def __init__(self):
            self.dtype = jnp.int32

    stack = nn.Stack([nn.Linear(4, 4, key=0), nn.Linear(4, 4, key=1)])
    model = {"body": stack, "head": nn.Linear(4, 4, key=2), "counter": Counter()}
    mixed = nn.mixed_precision(model, "bfloat16", nn.Not("head"))
    assert (mixed["body"](X).dtype, mixed["head"](X).dtype) == (jnp.bfloat16, jnp.float32)
    assert mixed["counter"].dtype is jnp.int32
    assert_close(mixed["body"](X), stack(X), 0.02)
    with pytest.raises(ValueError, match="takes no module with a `dtype` attribute"):
        nn.mixed_precision(model, jnp.bfloat16, Counter)
    with pytest.raises(TypeError, match="takes a floating type"):
        nn.mixed_precision(model, jnp.int8)


def test_float16_gradients_that_would_underflow_are_kept_by_default():
    model = nn.Linear(4, 4, key=0)
    grads = jax.jit(lambda opt: opt.grad(lambda m: 1e-7 * square(m, X))[0][1]["weight"] * 1e7)
    half = nn.mixed_precision(model, jnp.float16)
    assert_close(grads(nn.Optimizer(half, optax.sgd(1))), grads(nn.Optimizer(model, optax.sgd(1))), 2e-3)
    assert not grads(nn.Optimizer(half, optax.sgd(1), loss_scale=False)).any()
    assert nn.Optimizer(nn.mixed_precision(model, jnp.bfloat16), optax.sgd(1)).loss_scale is None


@pytest.mark.parametrize("halves", [False, True])
def test_a_step_that_overflows_changes_nothing_but_the_scale(halves):
    model = nn.Sequential(nn.Linear(4, 4, key=0), nn.BatchNorm(4), nn.Dropout(0.5), nn.Linear(4, 1, key=1))
    tx = optax.adamw(optax.linear_schedule(0.1, 0, 10))
    opt = nn.Optimizer(nn.mixed_precision(model, jnp.float16), tx, rng=0, loss_scale=nn.LossScale(256))

    @jax.jit
    def step(opt, factor):
        if not halves:
            return opt.step(lambda m: factor * square(m, X))
        (loss, grads), model = opt.grad(lambda m: factor * square(m, X))
        return opt.update(model, grads), loss

    good, _ = step(opt, 1.0)
    with jax.transfer_guard_device_to_host("disallow"):
        skipped, _ = step(good, 1e6)
    others = lambda opt: {k: x for k, x in to_arrays(opt).items() if not k.startswith("loss_scale")}  # noqa: E731
    assert_close(others(skipped), others(good), tol=0)
    assert (skipped.count, *skipped.loss_scale) == (1, 128, 2000, 1, 0)
    assert step(skipped, 1.0)[1] != step(good, 1.0)[1]  # the retry has another mask
    assert step(skipped, 1.0)[0].count == 2
    assert "callback" not in str(jax.make_jaxpr(step)(opt, 1.0))


def test_the_scale_grows_after_a_run_of_finite_steps_and_never_dies():
    opt = nn.Optimizer(
        Weights(w=np.ones(1, "f")), optax.sgd(0.125), loss_scale=nn.LossScale(4, growth_interval=3)
    )
    grown, _ = train(opt, lambda m: m.w.sum(), 7)
    assert (grown.model.w, *grown.loss_scale) == (0.125, 16, 3, 0, 1)
    starved, _ = train(opt, lambda m: m.w.sum() * jnp.nan, 300)
    assert starved.loss_scale.skipped == 300
    assert train(starved, lambda m: m.w.sum(), 1)[0].model.w == 0.875


def test_a_state_that_changes_type_cannot_be_rolled_back():
    tx = optax.GradientTransformation(lambda _: 0, lambda grads, state, params: (grads, state + 0.5))
    with pytest.raises(TypeError, match="changed the type of its state"):
        nn.Optimizer(Weights(w=np.float32(1)), tx, loss_scale=True).step(lambda m: m.w)
