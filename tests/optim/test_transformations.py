"""Packing changes no result, for any optax transformation, and elementwise ones run on whole buffers."""

import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings

import nnlib as nn
from nnlib.optim import packing
from tests.optim.common import Weights, assert_close, bowl, normal, train, train_plain


def layer(seed):
    return Weights(weight=normal(seed, 3, 2), bias=normal(seed + 9, 2))


def mixed_model():
    return Weights(a=normal(0, 2, 3), gate=np.float32(0.5), stack=nn.Stack([layer(1), layer(2)]))


def per_layer(arrays, depth=1):
    def parted(x, depth):
        return tuple(parted(x[i], depth - 1) for i in range(len(x))) if depth else x

    return {path: parted(np.asarray(x), depth if "layers" in path else 0) for path, x in arrays.items()}


def matrices(params):
    return jax.tree.map(lambda p: p.ndim > 1, params)


def all_but_a_first_layer(params):
    return jax.tree.map_with_path(lambda keys, _: getattr(keys[-1], "idx", 1) > 0, params)


def swap_layers(grads, params):
    return {path: g[::-1] if isinstance(g, tuple) else g for path, g in grads.items()}


def rate_by_depth(grads, params):
    return jax.tree.map_with_path(lambda keys, g: g * 0.5 ** getattr(keys[-1], "idx", 0), grads)


SCHEDULE = optax.cosine_decay_schedule(0.1, 10)
TRANSFORMATIONS = {
    "adamw with a mask": lambda: optax.adamw(SCHEDULE, weight_decay=0.1, mask=matrices),
    "clip, amsgrad": lambda: optax.chain(optax.clip_by_global_norm(0.5), optax.amsgrad(0.1)),
    "lion with bfloat16 moments": lambda: optax.lion(0.1, mu_dtype=jnp.bfloat16),
    "lamb": lambda: optax.lamb(0.1),
    "novograd": lambda: optax.novograd(0.1),
    "adafactor": lambda: optax.adafactor(0.1, min_dim_size_to_factor=2),
    "muon": lambda: optax.contrib.muon(0.1),
    "schedule free": lambda: optax.contrib.schedule_free_adamw(0.1),
    "plateau": lambda: optax.chain(optax.sgd(0.9), optax.contrib.reduce_on_plateau(patience=1, rtol=0.9)),
    "lbfgs": lambda: optax.lbfgs(memory_size=2, linesearch=optax.scale_by_backtracking_linesearch(3)),
    "multi steps": lambda: optax.MultiSteps(optax.adam(0.1), 2),
    "noise": lambda: optax.noisy_sgd(0.1, key=0),
    "state for some layers": lambda: optax.masked(optax.adam(0.1), all_but_a_first_layer),
    "a rate per layer": lambda: optax.chain(optax.adam(0.1), optax.stateless(rate_by_depth)),
    "another layer's gradient": lambda: optax.chain(optax.stateless(swap_layers), optax.sgd(0.1, 0.9)),
    "another parameter's value": lambda: optax.chain(
        optax.stateless(lambda grads, params: jax.tree.map(lambda g: g * params["gate"], grads)),
        optax.sgd(0.1),
    ),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_a_transformation_gives_what_it_gives_unpacked(name):
    model = mixed_model()
    opt, _ = train(nn.Optimizer(model, TRANSFORMATIONS[name]()), bowl, 4)
    params, state = train_plain(per_layer(nn.state(model)), TRANSFORMATIONS[name](), bowl, 4)
    assert_close((per_layer(opt.params), opt.opt_state), (params, state), 2e-5)


def test_nested_stacks_are_nested_tuples():
    model = nn.Stack([nn.Stack([layer(3 * i + j) for j in range(3)]) for i in range(2)])
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.lamb(0.1))
    opt, _ = train(nn.Optimizer(model, tx), bowl, 2)
    expected = train_plain(per_layer(nn.state(model), 2), tx, bowl, 2)
    assert_close((per_layer(opt.params, 2), opt.opt_state), expected)
    assert_close(opt.with_opt_state(expected[1]), opt)


STAGES = [
    optax.clip_by_global_norm(0.5),
    optax.clip(0.3),
    optax.clip_by_block_rms(0.5),
    optax.scale_by_adam(),
    optax.trace(0.5, nesterov=True),
    optax.add_decayed_weights(0.1, matrices),
    optax.masked(optax.ema(0.5), all_but_a_first_layer),
    optax.zero_nans(),
    nn.fused_adam(0.1, amsgrad=True),
]


@settings(max_examples=5)
@given(
    shapes=st.lists(st.lists(st.integers(1, 3), max_size=2), min_size=2, max_size=3),
    stages=st.lists(st.sampled_from(STAGES), min_size=2, max_size=3),
    limit=st.sampled_from([2, 6, 100]),
)
def test_random_chains_on_random_shapes_give_what_they_give_unpacked(shapes, stages, limit):
    arrays = {f"w{i}": normal(i, *shape) for i, shape in enumerate(shapes)}
    model = Weights(**arrays, stack=nn.Stack([Weights(w=normal(i, *shapes[0])) for i in (7, 8)]))
    tx = optax.chain(*stages, optax.scale(-0.1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "LARGEST_PACKED", limit)
        opt, _ = train(nn.Optimizer(model, tx), bowl, 2)
    assert_close((per_layer(opt.params), opt.opt_state), train_plain(per_layer(nn.state(model)), tx, bowl, 2))


def test_a_state_may_change_its_type():
    def update(grads, total, params):
        return jax.tree.map(lambda g: -0.1 * g, grads), total + grads["a"]

    opt = nn.Optimizer(mixed_model(), optax.GradientTransformation(lambda _: 0, update))
    step = jax.jit(lambda opt: opt.step(lambda m: m.a.sum() / 4)[0])
    assert_close(step(step(opt)).opt_state, np.full((2, 3), 0.5))


def test_effects_and_python_branches_in_a_transformation_are_kept():
    seen = []

    def watched(grads, params):
        jax.debug.callback(seen.append, grads["w"])
        return grads

    model = Weights(w=np.float32(1))
    train(nn.Optimizer(model, optax.stateless(watched)), lambda m: 2 * m.w, 2)
    jax.effects_barrier()
    assert seen == [2, 2]
    branching = optax.stateless(lambda grads, params: grads if params["w"] > 0 else params)
    assert nn.Optimizer(model, branching).step(lambda m: 2 * m.w)[0].model.w == 3


@pytest.mark.parametrize("adamw", [nn.fused_adamw, optax.adamw])
@pytest.mark.parametrize("how", ["alone", "masked", "grouped", "clipped"])
def test_an_elementwise_update_is_evaluated_once_per_buffer(adamw, how):
    def counts(depth):
        zeros = lambda *shape: jax.ShapeDtypeStruct(shape, "float32")  # noqa: E731
        small = {
            f"{kind}{i}": zeros(*shape) for i in range(depth) for kind, shape in [("w", (2, 2)), ("b", (2,))]
        }
        model = small | {
            "stack": jax.eval_shape(lambda: nn.Stack([nn.Linear(128, 128, key=0) for _ in range(depth)]))
        }
        tx = {
            "alone": adamw(0.1),
            "masked": adamw(0.1, mask=matrices),
            "grouped": nn.groups(model, {("b*", "*bias"): adamw(0.2), ...: adamw(0.1)}),
            "clipped": optax.chain(optax.clip_by_global_norm(1.0), adamw(0.1, mask=matrices)),
        }[how]
        opt = nn.Optimizer(model, tx)
        text = str(jax.make_jaxpr(lambda opt, grads: opt.update(opt.model, grads))(opt, opt.params))
        return len(jax.tree.leaves(opt)), *(
            text.count(f" {name}") for name in ("sqrt", "mul", "reduce_sum", "slice")
        )

    assert counts(2) == counts(5)
    assert counts(2)[-1] == 0
