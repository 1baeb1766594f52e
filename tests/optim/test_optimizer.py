"""The Optimizer as its users meet it."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnlib as nn
from nnlib.optim.named import from_arrays, to_arrays
from nnlib.optim.packing import LARGEST_PACKED
from tests.optim.common import Weights, assert_close, bowl, normal, train, train_plain

X = normal(0, 8, 4)


def net(key=0):
    keys = nn.Keys(key)
    return nn.Sequential(
        nn.Linear(4, 4, key=keys), nn.BatchNorm(4), nn.Dropout(0.5), nn.Linear(4, 4, key=keys)
    )


def square(model, x):
    return (model(x) ** 2).mean()


def small_and_large():
    return Weights(a=normal(1, 3), b=normal(2, 2, 2), large=normal(3, LARGEST_PACKED + 1))


def test_a_shared_layer_has_one_set_of_moments_and_gets_the_summed_gradient():
    layer = nn.Linear(4, 4, key=0)
    opt, _ = train(nn.Optimizer(nn.Sequential(layer, layer), optax.adam(0.1)), square, 5, X)

    def twice(p):
        f = lambda x: x @ p["layers.0.weight"] + p["layers.0.bias"][None]  # noqa: E731
        return (f(f(X)) ** 2).mean()

    params = {"layers.0.weight": layer.weight, "layers.0.bias": layer.bias}
    assert_close((opt.params, opt.opt_state), train_plain(params, optax.adam(0.1), twice, 5))
    model = opt.model
    assert model.layers[0] is model.layers[1]


def test_steps_seeds_and_rebuilt_optimizers_trace_once():
    traces = []

    @jax.jit(donate_argnums=0)
    def step(opt):
        traces.append(1)
        return opt.step(lambda m: bowl(m) * jax.random.uniform(nn.next_key()))[0]

    for seed in range(5):
        opt = nn.Optimizer(Weights(w=jnp.full(3, 1.0), s=jnp.asarray(2.0)), optax.adamw(1e-3), rng=seed)
        opt = step(step(step(opt)))
    assert len(traces) == step._cache_size() == 1
    assert opt.count == 3


def test_another_stock_learning_rate_is_not_served_the_old_trace():
    step = jax.jit(lambda opt: opt.step(lambda m: m.w.sum())[0])
    for rate in (0.5, 0.25, jnp.float32(0.125), jnp.float32(1)):
        assert step(nn.Optimizer(Weights(w=np.zeros(1, "f")), optax.sgd(rate))).model.w == -rate


def test_buffers_and_frozen_weights_are_neither_decayed_nor_given_moments():
    model = nn.eval_mode(nn.freeze(net(), "layers.0"))
    opt, _ = train(nn.Optimizer(model, optax.adamw(0.1, weight_decay=0.1)), square, 100, X)
    assert_close(nn.state(opt.model, nn.Not(nn.Param)), nn.state(model, nn.Not(nn.Param)), tol=0)
    assert opt.opt_state[0].mu.keys() == opt.params.keys() == nn.state(model, nn.Param).keys()
    assert not np.allclose(opt.model.layers[3].weight, model.layers[3].weight)


@pytest.mark.parametrize("how", ["frozen", "where"])
def test_an_untrained_weights_gradient_is_not_clipped_with_the_others(how):
    model = Weights(w=np.zeros(1, "f"), huge=np.zeros(1, "f"))
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(1.0))
    opt = (
        nn.Optimizer(nn.freeze(model, "huge"), tx) if how == "frozen" else nn.Optimizer(model, tx, where="w")
    )
    loss = lambda m: (0.5 * m.w + 1e9 * m.huge).sum()  # noqa: E731
    for new in (opt.step(loss)[0], opt.update(opt.model, jax.grad(loss)(opt.model))):
        assert (new.model.w, new.model.huge) == (-0.5, 0)


def test_groups_choose_decay_and_rate_under_one_global_clip():
    model = nn.Sequential(nn.Linear(4, 4, key=0), nn.LayerNorm(4), nn.Linear(4, 4, key=1))
    decayed = lambda rate: optax.chain(optax.add_decayed_weights(0.5), optax.sgd(rate))  # noqa: E731
    rules = {("*.bias", nn.LayerNorm): optax.sgd(0.01), "layers.2": decayed(0.1), ...: decayed(0.01)}
    opt = nn.Optimizer(model, optax.chain(optax.clip_by_global_norm(1.0), nn.groups(model, rules)))
    before = jax.device_get(opt.params)
    grads = {path: normal(i, *x.shape) for i, (path, x) in enumerate(before.items())}
    norm = np.sqrt(sum((g**2).sum() for g in grads.values()))
    settings = {"layers.0.weight": (0.01, 0.5), "layers.2.weight": (0.1, 0.5)}
    for path, x in jax.jit(lambda opt: opt.update(opt.model, grads))(opt).params.items():
        rate, decay = settings.get(path, (0.01, 0))
        assert_close(x, before[path] - rate * (grads[path] / norm + decay * before[path]), 1e-6)


def test_float16_weights_with_no_gradient_stay_finite():
    opt, _ = train(
        nn.Optimizer(Weights(w=np.ones(3, "float16")), optax.adam(1e-3)), lambda m: 0 * m.w.sum(), 3
    )
    assert opt.model.w.dtype == jnp.float16
    assert opt.params["w"].dtype == opt.opt_state[0].nu["w"].dtype == jnp.float32
    assert opt.model.w.tolist() == [1, 1, 1]


def test_small_steps_add_up_in_the_master_of_a_bfloat16_weight():
    opt = nn.Optimizer(Weights(w=np.ones(2, jnp.bfloat16)), optax.sgd(1e-4))

    def by_halves(opt, _):
        (_, grads), model = opt.grad(lambda m: m.w.sum())
        return opt.update(model, grads), None

    for new in (train(opt, lambda m: m.w.sum(), 1000)[0], jax.lax.scan(by_halves, opt, length=1000)[0]):
        assert_close(new.params["w"], np.full(2, 0.9), 1e-4)
        assert new.model.w.tolist() == [0.8984375] * 2

    edited = nn.with_state(new.model, {"w": new.model.w.at[0].set(2)})
    for reset in (new.with_model(edited), new.update(edited, {"w": np.zeros(2)})):
        assert reset.params["w"].tolist() == [2, new.params["w"][1]]


def test_microbatches_equal_the_whole_batch_and_advance_the_schedule_once():
    x = normal(0, 32, 4)
    tx = optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(optax.linear_schedule(0.1, 0, 4)))
    opt = nn.Optimizer(nn.Linear(4, 4, key=0), tx)
    loss = lambda m, batch, *, weights: (m(batch["x"]) ** 2 @ weights).mean()  # noqa: E731
    whole, parts = (train(opt, loss, 3, {"x": x}, weights=np.arange(4.0), microbatches=n) for n in (1, 4))
    assert_close(parts, whole)
    assert parts[0].count == parts[0].opt_state[1][-1].count == 3


def test_each_microbatch_and_step_has_its_own_mask_and_updates_the_statistics():
    def loss(model, x):
        return square(model.layers[0], x), model.layers[1](jnp.ones(64))

    opt = nn.Optimizer(nn.Sequential(nn.BatchNorm(4), nn.Dropout(0.5)), optax.sgd(0.0), rng=0)
    opt, (_, masks) = train(opt, loss, 2, X, has_aux=True, microbatches=4)
    assert masks.shape == (2, 4, 64)
    assert len(np.unique(masks.reshape(8, 64), axis=0)) == 8
    mean = np.zeros(4)
    for part in [*X.reshape(4, 2, 4)] * 2:
        mean = 0.9 * mean + 0.1 * part.mean(0)
    assert_close(opt.model.layers[0].running_mean, mean)


def test_the_key_is_not_that_of_apply_or_of_the_weights():
    draw = lambda: jax.random.uniform(nn.next_key())  # noqa: E731
    model = Weights(w=np.zeros(1, "f"))
    (ours, _), _ = nn.Optimizer(model, optax.sgd(1), rng=0).grad(lambda _: draw())
    assert (
        len(
            {
                float(ours),
                float(nn.pure(lambda _: draw())(model, rng=0)[0]),
                float(jax.random.uniform(nn.Keys(0)())),
            }
        )
        == 3
    )


@pytest.mark.parametrize("microbatches", [1, 2])
def test_lbfgs_solves_a_quadratic_beside_a_frozen_layer(microbatches):
    model = nn.freeze(nn.Sequential(nn.Linear(4, 4, key=0), nn.Linear(4, 1, key=1)), "layers.0")
    loss = lambda m, x, y: ((m(x)[:, 0] - y) ** 2).mean()  # noqa: E731
    opt, losses = train(nn.Optimizer(model, optax.lbfgs()), loss, 40, X, X.sum(1), microbatches=microbatches)
    assert losses[-1] < 1e-8
    assert_close(opt.model.layers[0], model.layers[0], tol=0)


@pytest.mark.parametrize("tx", [optax.sgd(0.1), nn.fused_adam(optax.linear_schedule(0.1, 0, 300))])
def test_complex_parameters_descend(tx):
    model = Weights(w=np.zeros((), "complex64"), real=np.ones(2, "f"))
    opt, _ = train(nn.Optimizer(model, tx), lambda m: abs(m.w - (1 + 2j)) ** 2 + m.real @ m.real, 300)
    assert_close(opt.params, {"w": 1 + 2j, "real": np.zeros(2)}, 1e-3)


@pytest.mark.parametrize("tx", [optax.contrib.schedule_free_sgd(0.1), optax.contrib.dog(), optax.sgd(0.1)])
def test_donation_kills_nothing_that_the_user_holds(tx):
    model, key = small_and_large(), jax.random.key(0)

    @jax.jit(donate_argnums=(0, 1))
    def step(opt, target):
        opt, _ = opt.step(bowl)
        return opt, optax.incremental_update(opt.model, target, 0.1)

    opt = nn.Optimizer(model, tx, rng=key)
    target, held = opt.model, [model, key]
    for _ in range(3):
        held += [opt.model, opt.params, opt.opt_state, opt.count]
        opt, target = step(opt.with_model(held[-4]).with_opt_state(held[-2]), target)
    assert opt.count == 3
    assert not any(x.is_deleted() for x in jax.tree.leaves(held))


def test_eager_halves_share_no_array_with_the_user():
    opt = nn.Optimizer(nn.freeze(small_and_large(), "large"), optax.sgd(0.1, momentum=0.9))
    (_, grads), model = opt.grad(bowl)
    for x in jax.tree.leaves((opt.update(model, grads), opt.step(bowl)[0], opt)):
        x.delete()
    assert not any(x.is_deleted() for x in jax.tree.leaves((model, grads)))


def test_step_is_grad_then_update():
    @jax.jit
    def both(opt):
        (loss, grads), model = opt.grad(square, X)
        return (opt.update(model, grads), loss), opt.step(square, X)

    opt = nn.Optimizer(net(), optax.adam(0.1), rng=0)
    halves, whole = both(opt)
    assert_close(halves, whole)
    assert whole[0].model.layers[1].running_mean.any()


def test_update_passes_extra_arguments_to_optax():
    def update(grads, state, params, *, factor, word="", **_):
        return jax.tree.map(lambda g: g * factor * (len(word) or 1), grads), state

    tx = optax.GradientTransformationExtraArgs(optax.init_empty_state, update)
    opt = nn.Optimizer({"w": np.zeros(2, "f")}, tx)
    assert opt.update(opt.model, {"w": np.ones(2)}, factor=2.0).model["w"].tolist() == [2, 2]
    assert opt.update(opt.model, {"w": np.ones(2)}, factor=2.0, word="abc").model["w"].tolist() == [6, 6]


@pytest.mark.parametrize("model", [np.ones(2, "f"), {"a": [np.ones(2, "f")], "n": np.arange(2), "name": "x"}])
def test_any_pytree_can_be_the_model(model):
    weight = lambda m: jax.tree.leaves(m)[0]  # noqa: E731
    opt, _ = nn.Optimizer(model, optax.sgd(0.5)).step(lambda m: weight(m).sum())
    assert weight(opt.model).tolist() == [0.5, 0.5]
    assert jax.tree.structure(opt.model) == jax.tree.structure(model)
    assert repr(opt).endswith("values trained, count=1)")


def test_with_model_takes_new_values_modes_and_rates():
    opt = nn.Optimizer(net(), optax.adam(0.1))
    edited = nn.replace(nn.eval_mode(net(1)), {"layers.2.rate": 0.25})
    assert_close(opt.with_model(edited).model, edited, tol=0)
    assert jax.tree.structure(opt.with_model(edited).with_model(net())) == jax.tree.structure(opt)


def test_with_opt_state_changes_a_hyperparameter_without_a_new_trace():
    opt = nn.Optimizer(Weights(w=np.zeros(1, "f")), optax.inject_hyperparams(optax.sgd)(1.0))
    step = jax.jit(lambda opt: opt.step(lambda m: m.w.sum())[0])
    opt = step(opt)
    opt = step(opt.with_opt_state(optax.tree.set(opt.opt_state, learning_rate=0.5)))
    assert (opt.model.w, step._cache_size()) == (-1.5, 1)


def test_a_sweep_over_seeds_and_rates_matches_separate_runs():
    def make(seed, rate):
        layers = [nn.Linear(4, 4, key=keys) for keys in [nn.Keys(seed)] * 2]
        return nn.Optimizer(nn.Sequential(nn.Stack(layers), nn.Dropout(0.5)), nn.fused_adam(rate), rng=seed)

    seeds, rates = jnp.arange(2), jnp.array([0.1, 0.01])
    sweep = jax.jit(jax.vmap(make))(seeds, rates)
    sweep = sweep.with_model(sweep.model).with_opt_state(sweep.opt_state)
    with pytest.raises(ValueError, match=r"batch of \(2,\) Optimizers. Call it under jax.vmap"):
        sweep.step(square, X)
    sweep, _ = jax.vmap(lambda opt: train(opt, square, 3, X))(sweep)
    alone, _ = train(make(1, 0.01), square, 3, X)
    parts = lambda opt: (opt.model, opt.opt_state, opt.count)  # noqa: E731
    assert_close(jax.tree.map(lambda x: x[1], parts(sweep)), parts(alone))
    assert repr(sweep).endswith("batch=(2,))")


@pytest.mark.parametrize(
    "make", [optax.adam, nn.fused_adam, lambda rate: nn.fused_adam(lambda t: rate / (1 + t))]
)
def test_a_transformation_may_close_over_a_traced_rate(make):
    model = Weights(a=normal(0, 2), b=normal(1, 3))

    def ours(rate):
        return bowl(train(nn.Optimizer(model, make(rate)), bowl, 2)[0].model)

    def plain(rate):
        return bowl(train_plain(nn.state(model), make(rate), bowl, 2)[0])

    sweep = lambda f: jax.jit(jax.vmap(jax.value_and_grad(f)))(jnp.array([0.1, 0.2]))  # noqa: E731
    assert_close(sweep(ours), sweep(plain), 1e-4)


def test_abstract_optimizers_show_their_parts():
    real = nn.Optimizer(net(), optax.adam(0.1), rng=0)
    types = lambda opt: jax.tree.map(lambda x: (x.shape, x.dtype), (opt.model, opt.opt_state, opt.count))  # noqa: E731
    for abstract in (
        jax.eval_shape(lambda: nn.Optimizer(net(), optax.adam(0.1), rng=0)),
        nn.Optimizer(jax.eval_shape(net), optax.adam(0.1), rng=0),
    ):
        assert jax.tree.structure(abstract) == jax.tree.structure(real)
        assert jax.tree.flatten(types(abstract)) == jax.tree.flatten(types(real))
        assert repr(abstract) == "Optimizer(Sequential, 48 of 56 values trained)"


def test_repr_needs_no_values():
    opt = nn.Optimizer(net(), optax.adam(0.1))
    texts = [repr(jax.tree.map(lambda _: None, opt))]
    jax.jit(lambda opt: texts.append(repr(opt)) or opt, donate_argnums=0)(opt)
    assert {*texts, repr(opt)} == {"Optimizer(Sequential, 48 of 56 values trained)"}


def test_pickle_deepcopy_and_named_arrays_round_trip():
    model = nn.Sequential(nn.Linear(4, 4, key=0, param_dtype=jnp.bfloat16), nn.Stack([net(1), net(2)]))
    opt, _ = train(nn.Optimizer(model, nn.fused_adamw(0.1), rng=0, loss_scale=True), square, 2, X)
    named = to_arrays(opt)
    assert named["model.layers.0.bias"].dtype == jnp.bfloat16
    assert named["master.layers.0.bias"].dtype == jnp.float32
    assert named["opt_state.mu.layers.1.layers.layers.0.weight"].shape == (2, 4, 4)
    for again in (
        pickle.loads(pickle.dumps(opt)),
        copy.deepcopy(opt),
        from_arrays(jax.eval_shape(lambda: opt), named),
    ):
        assert_close(again, opt, tol=0)


def test_key_and_integer_buffers_pass_through():
    class Holder(nn.Module):
        def __init__(self):
            self.w, self.keys, self.flag = (
                nn.Param(jnp.ones(2)),
                jax.random.split(jax.random.key(1)),
                jnp.array(True),
            )
            self.calls, self.empty = jnp.int8(0), nn.Param(jnp.ones((0, 2)))

        def __call__(self):
            self.calls += 1
            return self.w.sum()

    model = train(
        nn.Optimizer(Holder(), optax.adam(0.0), rng=jax.random.key(0, impl="rbg")), Holder.__call__, 3
    )[0].model
    assert_close(model, nn.replace(Holder(), {"calls": jnp.int8(3)}), tol=0)


def test_float64_parameters_stay_float64():
    with jax.enable_x64():
        model = Weights(a=np.ones(2), b=np.ones(2, "f"), c=np.ones(3))
        opt, _ = train(nn.Optimizer(model, nn.fused_adam(1e-12), rng=0), bowl, 1)
        assert [x.dtype for x in opt.params.values()] == ["float64", "float32", "float64"]
        assert_close(opt.params["a"], np.full(2, 1 - 1e-12), 1e-15)


def linear_opt():
    return nn.Optimizer(nn.Linear(4, 4, key=0), optax.adam(0.1))


GRADS = {"weight": np.zeros((4, 4)), "bias": np.zeros(4)}
MISUSES = {
    "optax transformation, but got a float": lambda o: nn.Optimizer(o.model, 0.1),
    "has nothing to do: the filter Param": lambda o: nn.Optimizer(nn.freeze(o.model), optax.sgd(1)),
    "'wieght' matches nothing": lambda o: nn.Optimizer(o.model, optax.sgd(1), where="wieght"),
    "are one array": lambda o: nn.Optimizer([jnp.ones(2)] * 2, optax.sgd(1)),
    "draws a random key but the call has no rng": lambda o: o.step(lambda m: nn.next_key()),
    r"returned float32\[8,4\]. Reduce it": lambda o: o.step(lambda m: m(X)),
    "returned a tuple. Pass has_aux=True": lambda o: o.step(lambda m: (1.0, 2.0)),
    r"must return a pair \(loss, aux\)": lambda o: o.step(square, X, has_aux=True),
    "microbatches must be a positive": lambda o: o.step(square, X, microbatches=0),
    r"argument 0 is float32\[8,4\]": lambda o: o.step(square, X, microbatches=3),
    "argument 1 is a Linear. Pass it by keyword": lambda o: o.step(square, X, o.model, microbatches=2),
    "nothing to split": lambda o: o.step(square, x=X, microbatches=2),
    r"'bias' is Frozen float32\[4\], not Param": lambda o: o.with_model(nn.freeze(o.model, "bias")),
    "'bias' is absent": lambda o: o.update(nn.replace(o.model, {"bias": None}), GRADS),
    r"'weight' is Param float32\[4,2\]": lambda o: o.with_model(nn.Linear(4, 2, key=0)),
    "lack 'bias'": lambda o: o.update(o.model, {"weight": GRADS["weight"]}),
    "have 'other', which the model lacks": lambda o: o.update(o.model, GRADS | {"other": np.ones(1)}),
    r"gradient of 'bias' has shape \(1,\)": lambda o: o.update(o.model, GRADS | {"bias": np.ones(1)}),
    "needs a state like opt.opt_state, but '0.count'": lambda o: o.with_opt_state(
        optax.sgd(1).init(o.params)
    ),
    "No filter of nn.groups takes 'bias'": lambda o: nn.Optimizer(
        o.model, nn.groups(o.model, {"weight": optax.sgd(1)})
    ),
    "'bias' takes no parameter that the groups before": lambda o: nn.groups(
        o.model, {...: optax.sgd(1), "bias": optax.sgd(1)}
    ),
    "updates a flat dict": lambda o: nn.groups(o.model, {...: optax.sgd(1)}).init(o.model),
    "loss_scale takes an nn.LossScale": lambda o: nn.Optimizer(o.model, optax.sgd(1), loss_scale=1024),
    "positive scale": lambda o: nn.Optimizer(o.model, optax.sgd(1), loss_scale=nn.LossScale(0)),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_named_and_leaves_the_optimizer_usable(message):
    opt = linear_opt()
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message) as error:
        MISUSES[message](opt)
    assert len(str(error.value)) < 300
    assert opt.step(square, X)[0].count == 1
