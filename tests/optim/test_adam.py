"""Fused Adam against PyTorch, and where its learning rate lives."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnlib as nn
from tests.optim.common import Weights, assert_close, bowl, normal, train

START = {"weight": normal(1, 5, 3), "bias": normal(2, 3), "other": normal(3, 7)}
# The gradients shrink, so that AMSGrad's maximum differs from the second moment.
GRADS = {path: (normal(4, 100, *x.shape).T * 0.9 ** np.arange(100, dtype="f")).T for path, x in START.items()}


def decaying(step):
    return 0.02 * 0.98**step


def with_torch(name, learning_rate=0.01, b1=0.9, b2=0.999, mask=None, **options):
    torch = pytest.importorskip("torch")
    params = {path: torch.nn.Parameter(torch.tensor(x)) for path, x in START.items()}
    groups = [
        {"params": [p]} | ({} if mask is None or mask[path] else {"weight_decay": 0})
        for path, p in params.items()
    ]
    optimizer = getattr(torch.optim, name)(groups, betas=(b1, b2), fused=True, **options)
    for step in range(100):
        for group, (path, p) in zip(optimizer.param_groups, params.items(), strict=True):
            group["lr"] = learning_rate(step) if callable(learning_rate) else float(learning_rate)
            p.grad = torch.tensor(np.ascontiguousarray(GRADS[path][step]))
        optimizer.step()
    return {path: p.detach().numpy() for path, p in params.items()}


def with_numpy(
    name, learning_rate=0.01, b1=0.9, b2=0.999, eps=1e-8, mask=None, amsgrad=False, maximize=False, **rest
):
    result = {}
    for path, p in START.items():
        decay = rest.get("weight_decay", 0.01 * (name == "AdamW")) * (mask is None or mask[path])
        p, m, v, top = p.astype(float), 0, 0, 0
        for t, g in enumerate(GRADS[path].astype(float) * (-1 if maximize else 1), 1):
            rate = learning_rate(t - 1) if callable(learning_rate) else float(learning_rate)
            p, g = (p * (1 - rate * decay), g) if name == "AdamW" else (p, g + decay * p)
            m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
            top = np.maximum(top, v) if amsgrad else v
            p = p - rate * m / (1 - b1**t) / (np.sqrt(top / (1 - b2**t)) + eps)
        result[path] = p
    return result


@pytest.mark.parametrize("reference", [with_torch, with_numpy])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"b1": 0.0, "b2": 0.9, "eps": 1e-3, "learning_rate": np.array(0.02, "f")},
        {"amsgrad": True, "b2": 0.9, "weight_decay": 0.1},
        {"maximize": True, "weight_decay": 0.1, "learning_rate": decaying},
        {"weight_decay": 0.3, "mask": {"weight": True, "bias": False, "other": True}},
    ],
    ids=lambda options: "-".join(options) or "defaults",
)
@pytest.mark.parametrize(("name", "make"), [("Adam", nn.fused_adam), ("AdamW", nn.fused_adamw)])
def test_a_hundred_steps_match(name, make, options, reference):
    expected = reference(name, **options)
    opt = nn.Optimizer(Weights(**START), make(**{"learning_rate": 0.01} | options))
    opt, _ = jax.lax.scan(lambda opt, grads: (opt.update(opt.model, grads), None), opt, GRADS)
    for path, x in opt.params.items():
        np.testing.assert_allclose(x, expected[path], rtol=0, atol=1e-5)


def test_it_is_an_optax_transformation_for_any_tree_with_float32_moments():
    model, tx = nn.Linear(2, 2, key=0, param_dtype=jnp.bfloat16), nn.fused_adamw(0.1, b2=0.99)

    def body(state, _):
        return tx.update(jax.tree.map(jnp.ones_like, model), state, model)[::-1]

    state, updates = jax.lax.scan(body, tx.init(model), length=300)
    assert_close(state.nu.bias, np.full(2, 1 - 0.99**300))
    assert optax.apply_updates(model, jax.tree.map(lambda u: u[0], updates)).weight.dtype == jnp.bfloat16
    with pytest.raises(ValueError, match="Weight decay needs the parameters"):
        tx.update(model, state)


def test_another_learning_rate_compiles_nothing():
    model, compiled = Weights(w=np.zeros(2, "f"), b=np.zeros(1, "f")), []
    step = jax.jit(lambda opt: opt.step(lambda m: m.w.sum() + m.b.sum())[0])

    def first_step(rate):
        groups = nn.groups(model, {"b": nn.fused_adam(2 * rate), ...: nn.fused_adamw(rate)})
        return step(nn.Optimizer(model, optax.chain(optax.clip_by_global_norm(1.0), groups)))

    def listen(event, *args, **kwargs):
        compiled.extend([event] * ("backend_compile" in event))

    first_step(0.1)
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        opt = first_step(0.3)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not compiled
    assert_close(opt.params, {"w": np.full(2, -0.3), "b": np.full(1, -0.6)})
    opt = step(opt.with_opt_state(optax.tree.set(opt.opt_state, learning_rate=0)))
    assert_close(opt.params["b"], np.full(1, -0.6))
    assert step._cache_size() == 1


def test_a_rate_that_optax_injects_is_the_one_used():
    model = Weights(**START)
    injected = optax.inject_hyperparams(nn.fused_adamw)(decaying)
    ours, theirs = (
        train(nn.Optimizer(model, tx), bowl, 20)[0].params for tx in (injected, nn.fused_adamw(decaying))
    )
    assert_close(ours, theirs, 2e-5)


def test_a_wrapper_that_restarts_the_state_gets_its_own_rate():
    def restarting(tx):
        return optax.GradientTransformation(tx.init, lambda g, _, p: tx.update(g, tx.init(p), p))

    step = jax.jit(lambda opt: opt.step(lambda m: m.w)[0].model.w)
    for rate in (0.5, 0.25):
        assert_close(step(nn.Optimizer(Weights(w=np.float32(0)), restarting(nn.fused_adam(rate)))), -rate)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_rate": -1}, r"learning_rate in \[0, inf\), but got -1"),
        ({"b2": 1.0}, r"b2 in \[0, 1\)"),
        ({"eps": float("nan")}, "eps in"),
        ({"learning_rate": np.ones(2)}, "a scalar for learning_rate.* use jax.vmap"),
        ({"weight_decay": None}, "a scalar for weight_decay"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nn.fused_adamw(**{"learning_rate": 0.1} | options)
