import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import nnlib as nn
from tests.io.helpers import Dense, Holder, assert_identical

TX = optax.adamw(optax.linear_schedule(0.1, 0.01, 10))
X = np.random.default_rng(0).normal(size=(6, 2)).astype(np.float32)


def start(seed):
    shared = Dense(seed + 1, 3, 3)
    model = nn.Sequential(Dense(seed), nn.BatchNorm(3), nn.Dropout(0.5), shared, shared)
    return nn.Optimizer(model, TX, rng=seed)


def test_five_steps_a_resume_and_five_more_equal_ten_steps(tmp_path):
    traces = []

    @jax.jit(donate_argnums=0)
    def step(opt):
        traces.append(opt)
        return opt.step(lambda model: (model(X) ** 2).mean())[0]

    def run(opt, count):
        for _ in range(count):
            opt = step(opt)
        return opt

    checkpoints, donated = nn.Checkpoints(tmp_path), start(0)
    halfway = run(donated, 5)
    checkpoints.save(halfway.count, halfway)
    straight = run(halfway, 5)
    for like in start(7), jax.eval_shape(lambda: start(7)), donated:
        resumed, count = checkpoints.resume(like)
        assert count == 5
        assert not any(x.committed for x in jax.tree.leaves(resumed))
        assert_identical(run(resumed, 5), straight)
    assert len(traces) == 1
    with pytest.raises(ValueError, match="The Optimizer at 'opt' was donated"):
        nn.save(tmp_path / "late.safetensors", {"opt": donated})


def test_packing_does_not_show(file):
    opt = start(0)
    nn.save(file, opt)
    saved = safetensors.numpy.load_file(file)
    assert saved.keys() == {
        *(f"model.{path}" for path in nn.state(opt.model)),
        *(f"opt_state.0.{moment}.{path}" for path in opt.params for moment in ("mu", "nu")),
        *("opt_state.0.count", "opt_state.2.count", "count", "key"),
    }
    assert_identical(saved["model.layers.3.weight"], opt.model.layers[3].weight)


def test_a_model_loads_from_an_optimizers_file(file):
    opt, blank = start(0), start(5).model
    nn.save(file, opt)
    assert_identical(nn.load(file, blank), opt.model)
    assert_identical(nn.load(file, classes=[Dense]), opt.model)
    assert_identical(nn.load(file, classes=[Dense], at="model.layers.4"), opt.model.layers[4])

    nn.save(file, {"run": [opt], "epoch": 2})
    whole = {"run": [opt.model], "epoch": 2}
    assert_identical(nn.load(file, {"run": [blank], "epoch": 0}), whole)
    assert_identical(nn.load(file, classes=[Dense]), whole)
    assert_identical(nn.load(file, start(5), at="run.0"), opt)
    for at in "run.0", "run.0.model":
        assert_identical(nn.load(file, blank, at=at), opt.model)
        assert_identical(nn.load(file, classes=[Dense], at=at), opt.model)


def test_another_transformation_is_a_mismatch_and_a_partial_load_keeps_the_weights(file):
    nn.save(file, nn.Optimizer(Dense(0), optax.sgd(0.1)))
    like = nn.Optimizer(Dense(1), optax.sgd(0.1, momentum=0.9))
    with pytest.raises(ValueError, match=r"missing \(2\): opt_state.0.trace.bias, opt_state.0.trace.weight"):
        nn.load(file, like)
    opt, skipped = nn.load_partial(file, like)
    assert len(skipped.missing) == 2
    assert_identical(opt.model, Dense(0))


def test_master_weights_survive(file):
    def half(seed):
        return nn.Optimizer(Holder(w=nn.Param(np.full(3, seed, jnp.bfloat16))), TX)

    opt = jax.jit(lambda opt: opt.update(opt.model, {"w": jnp.ones(3)}))(half(100))
    assert opt.params["w"][0] != opt.model.w[0]
    nn.save(file, opt)
    assert_identical(nn.load(file, half(0)), opt)
    assert_identical(nn.load(file, classes=[Holder]), opt.model)


def test_an_optimizer_saved_on_eight_devices_loads_on_one_and_on_two(file):
    def on(count, seed):
        model = Dense(seed, 8, 16)
        if count > 1:
            model = jax.device_put(
                model, NamedSharding(Mesh(np.array(jax.devices()[:count]), ("x",)), P("x"))
            )
        return nn.Optimizer(model, TX, rng=seed)

    nn.save(file, on(8, 0))
    for count in 1, 2:
        loaded, expected = nn.load(file, on(count, 1)), on(count, 0)
        assert_identical(loaded, expected)
        for got, wanted in zip(jax.tree.leaves(loaded), jax.tree.leaves(expected), strict=True):
            assert got.sharding.is_equivalent_to(wanted.sharding, got.ndim)
