"""Training on a mesh: placement, agreement with one device, memory and plans."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AbstractMesh, AxisType

import nnlib as nn
from nnlib.models import GPT2, Llama
from nnlib.optim.named import to_arrays
from tests.optim.common import assert_close, normal, train

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
TOKENS = np.random.default_rng(0).integers(16, size=(8, 5))
X = normal(0, 16, 8)


def on_mesh(kinds, **sizes):
    kinds = kinds if isinstance(kinds, tuple) else (kinds,) * len(sizes)
    return jax.set_mesh(jax.make_mesh(tuple(sizes.values()), tuple(sizes), kinds))


class NormedGPT(nn.Module):
    def __init__(self):
        self.gpt = GPT2(16, features=16, depth=1, num_heads=4, max_length=8, dropout=0.2, key=0)
        self.norm = nn.BatchNorm(16)

    def __call__(self, tokens):
        return self.norm(self.gpt(tokens))


def next_token_loss(model, tokens):
    return optax.softmax_cross_entropy(model(tokens[:, :-1]), jax.nn.one_hot(tokens[:, 1:], 16)).mean()


def three_steps(opt, loss_fn, batch, **options):
    traces = []

    @jax.jit(donate_argnums=0)
    def step(opt, batch):
        traces.append(1)
        return opt.step(loss_fn, batch, **options)

    losses = []
    for _ in range(3):
        opt, loss = step(opt, batch)
        losses.append(float(loss))
    assert len(traces) == step._cache_size() == 1
    return opt, losses


def clipped_adamw():
    return optax.chain(optax.clip_by_global_norm(1.0), nn.fused_adamw(1e-2, eps=1e-3))


@functools.cache
def on_one_device():
    model = jax.device_get(NormedGPT())
    opt, losses = three_steps(nn.Optimizer(model, clipped_adamw(), rng=0), next_token_loss, TOKENS)
    return model, jax.device_get(opt.model), losses


@pytest.mark.parametrize(
    ("rules", "kind", "data", "model_axis"),
    [
        (nn.data_parallel(), EXPLICIT, 8, 1),
        (nn.fsdp(), AUTO, 8, 1),
        (nn.tensor_parallel(), EXPLICIT, 1, 4),
        (nn.tensor_parallel(fsdp="data"), AUTO, 2, 4),
    ],
)
def test_a_gpt_with_dropout_and_batchnorm_trains_as_on_one_device(rules, kind, data, model_axis):
    start, expected, expected_losses = on_one_device()
    with on_mesh(kind, data=data, model=model_axis):
        placed = nn.shard(start, rules)
        opt = nn.Optimizer(placed, clipped_adamw(), rng=0)
        opt, losses = three_steps(opt, next_token_loss, jax.device_put(TOKENS, P("data")))
        model = opt.model
    assert_close((model, losses), (expected, expected_losses), 1e-4)
    for before, after in zip(jax.tree.leaves(placed), jax.tree.leaves(model), strict=True):
        assert after.sharding.is_equivalent_to(before.sharding, before.ndim)


def stack(**types):
    keys = nn.Keys(0)
    return nn.Stack([nn.Linear(8, 8, key=keys, **types) for _ in range(2)])


def square(model, x):
    return (model(x).astype("float32") ** 2).mean()


@pytest.mark.parametrize("kinds", [(AUTO, AUTO), (EXPLICIT, EXPLICIT), (EXPLICIT, AUTO)])
@pytest.mark.parametrize("made", ["eagerly", "under jit", "under jit, from a placed model"])
def test_moments_and_masters_follow_their_parameters(kinds, made):
    host = jax.device_get(stack(param_dtype=jnp.bfloat16))

    place = functools.partial(nn.shard, rules={"*.weight": P("data", "model")})
    build = functools.partial(nn.Optimizer, tx=optax.adam(0.1), rng=0)
    with on_mesh(kinds, data=2, model=4):
        first = build(place(host))
        if made == "under jit":
            first, eager = jax.jit(lambda model: build(place(model)))(host), first
            assert jax.tree.structure(first) == jax.tree.structure(eager)
        elif made != "eagerly":
            first = jax.jit(build)(place(host))
        last, _ = jax.jit(lambda opt: opt.step(lambda m: (m.layers.weight.astype("float32") ** 2).sum()))(
            first
        )
        for opt in (first, last, first.with_model(last.model).with_opt_state(last.opt_state)):
            arrays = to_arrays(opt)
            for prefix in ("model", "master", "opt_state.0.mu", "opt_state.0.nu"):
                assert arrays[f"{prefix}.layers.weight"].addressable_shards[0].data.shape == (2, 4, 2)
            assert all(len(x.sharding.device_set) == 8 for x in jax.tree.leaves(opt))


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_a_born_sharded_model_is_never_whole_on_a_device(kind):
    with on_mesh(kind, data=8):
        build = jax.jit(
            lambda: nn.Optimizer(nn.shard(nn.Linear(512, 512, key=0), nn.fsdp()), nn.fused_adam(0.1))
        )
        memory = build.lower().compile().memory_analysis()
    whole = 512 * 512 * 4
    assert memory.output_size_in_bytes < 3.1 * whole / 8
    assert memory.temp_size_in_bytes < whole


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_microbatches_loss_scaling_and_a_per_layer_rule_work_on_a_mesh(kind):
    build = lambda model: nn.Optimizer(model, optax.lamb(0.01), loss_scale=True)  # noqa: E731
    expected, _ = train(build(stack()), square, 3, X)
    with on_mesh(kind, data=4):
        opt = build(nn.shard(stack(), nn.fsdp()))
        opt, _ = three_steps(opt, square, jax.device_put(X, P("data")), microbatches=2)
    assert_close(opt.params, expected.params)


def test_a_step_inside_shard_map_equals_the_whole_batch():
    opt = nn.Optimizer(nn.Sequential(stack(), nn.BatchNorm(8, axis_name="data")), optax.sgd(0.1, 0.9))
    whole = nn.Optimizer(nn.Sequential(stack(), nn.BatchNorm(8)), optax.sgd(0.1, 0.9))
    loss = lambda m, x: ((m(x) - x) ** 2).mean()  # noqa: E731
    with on_mesh(EXPLICIT, data=4):
        body = lambda opt, x: opt.step(lambda m: jax.lax.pmean(loss(m, x), "data"))[0]  # noqa: E731
        opt = jax.jit(jax.shard_map(body, in_specs=(P(), P("data")), out_specs=P()))(
            opt, jax.device_put(X, P("data"))
        )
    assert_close(nn.state(opt.model), nn.state(train(whole, loss, 1, X)[0].model))


def test_under_fsdp_the_bytes_per_device_fall_with_the_devices():
    abstract = jax.eval_shape(lambda: GPT2(512, features=128, depth=1, num_heads=4, max_length=16, key=0))
    model = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), abstract)
    for n in (1, 4, 8):
        with on_mesh(AUTO, data=n):
            opt = nn.Optimizer(nn.shard(model, nn.fsdp()), optax.adamw(1e-3))
            planned = nn.Optimizer(nn.shard(abstract, nn.fsdp()), optax.adamw(1e-3))
        held = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(opt))
        assert held == nn.bytes_per_device(opt) == nn.bytes_per_device(planned)
        assert held == pytest.approx(3 * nn.bytes_per_device(model) / n, rel=0.06)


def test_seventy_billion_parameters_are_planned_on_an_abstract_mesh():
    def build():
        sizes = dict(features=8192, depth=80, num_heads=64, num_kv_heads=8, hidden=28672)
        model = Llama(128_256, key=0, param_dtype=jnp.bfloat16, **sizes)
        return nn.Optimizer(nn.shard(model, nn.tensor_parallel(fsdp="data")), nn.fused_adamw(1e-4))

    with jax.sharding.use_abstract_mesh(AbstractMesh((32, 8), ("data", "model"), (EXPLICIT,) * 2)):
        opt = jax.eval_shape(build)
    assert sum(x.size for x in opt.params.values()) == 70_553_706_496
    tables, norms = 2 * 128_256 * 8192, 161 * 8192
    values = (70_553_706_496 - tables - norms) // 256 + tables // 32 + norms
    assert nn.bytes_per_device(opt) == 12 * values + 12  # two counts and the learning rate


def test_the_first_rule_wins_and_the_rest_is_replicated():
    model = nn.Sequential(nn.LoRA(nn.Linear(8, 8, key=0), 2, key=1), stack())
    with on_mesh(EXPLICIT, data=2, model=4):
        placed = nn.shard(model, {"*.layer.weight": P("data"), "*.weight": P(None, ("data", "model"))})
    shapes = {path: x.addressable_shards[0].data.shape for path, x in nn.state(placed).items()}
    whole = {path: x.shape for path, x in nn.state(model).items()}
    assert shapes == whole | {"layers.0.layer.weight": (4, 8), "layers.1.layers.weight": (2, 8, 1)}
    assert_close(placed, model, tol=0)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (
            {"*.bias": P("data")},
            r"'layers.0.bias' \(float32\[6\]\).* the 4 devices of 'data' do not divide an axis of 6",
        ),
        ({"*.weight": P("model")}, r"'layers.0.weight'.* no axis 'model'. Use one of \('data',\)"),
        (nn.fsdp("batch"), "'layers.0.weight'.* no axis 'batch'"),
        (nn.fsdp(), r"'layers.2.weight' \(float32\[129,131\]\).* do not divide"),
        ({"*.kernel": P()}, r"'\*.kernel' matches nothing. The nearest paths are"),
        ({nn.Conv: P()}, "the filter Conv takes no array"),
        (nn.tensor_parallel("data"), "MultiHeadAttention.*takes no array"),
        (
            {"layers.1.*": P(None, None, "data")},
            "'layers.1.layers.weight'.* 2 axes in each layer of its Stack",
        ),
        ({"*.weight": P("data", "data")}, "'layers.0.weight'.* appears twice"),
        ({"*.weight": "data"}, "'layers.0.weight'.* must give a PartitionSpec"),
        (P("data"), "takes a dict from filter to PartitionSpec"),
    ],
)
def test_a_rule_that_cannot_hold_is_named(rules, message):
    model = jax.eval_shape(lambda: nn.Sequential(nn.Linear(8, 6, key=0), stack(), nn.Linear(129, 131, key=0)))
    with on_mesh(EXPLICIT, data=4), pytest.raises((TypeError, ValueError), match=message):
        nn.shard(model, rules)


def test_shard_needs_a_mesh():
    with pytest.raises(ValueError, match=r"needs a mesh. Call it inside `with jax.set_mesh"):
        nn.shard(stack(), nn.fsdp())
