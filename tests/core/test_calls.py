import concurrent.futures
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnlib as nn
from tests.parts import Box, Counter, Dense, Noise, all_differ, assert_close, normal, short_error


def thrice(model, x):
    for _ in range(3):
        x, model = nn.apply(model, x)
    return x, model


@pytest.mark.parametrize(
    "run",
    [
        lambda m: thrice(m, 1.0)[1],
        lambda m: nn.pure(lambda m: m(m(m(1.0))))(m)[1],
        lambda m: jax.jit(thrice)(m, 1.0)[1],
        lambda m: jax.grad(lambda x: thrice(m, x), has_aux=True)(1.0)[1],
        lambda m: jax.lax.scan(lambda m, x: nn.apply(m, x)[::-1], m, jnp.ones(3))[0],
        lambda m: jax.checkpoint(thrice)(m, 1.0)[1],
    ],
)
def test_a_counter_called_three_times_reads_three(run):
    counter = Counter()
    assert run(counter).count == 3
    assert counter.count == 0


def test_a_shared_buffer_is_written_through_each_path():
    counter = Counter()
    _, model = nn.pure(lambda m: m.a(m.b[0](0)))(Box(a=counter, b=[counter]))
    assert model.a is model.b[0]
    assert model.a.count == 2


def test_apply_takes_a_bound_method_and_keywords():
    class Model(Counter):
        def add(self, *, model):
            self.count += model

    assert nn.apply(Model().add, model=5)[1].count == 5
    with short_error(TypeError, r"nn\.pure"):
        nn.apply(lambda x: x, 1)


def test_a_buffer_may_be_a_pytree():
    def update(model):
        model.stats = jax.tree.map(lambda x: x + 1, dict(model.stats))

    _, model = nn.pure(update)(Box(stats=nn.Buffer({"z": 0.0, "a": [1, None]})))
    assert list(model.stats.items()) == [("z", 1.0), ("a", [2, None])]


def test_a_written_scalar_does_not_change_the_buffers_type():
    _, model = nn.pure(lambda m: setattr(m, "count", 2))(Counter())
    assert (model.count.dtype, model.count.weak_type) == (jnp.float32, False)


@pytest.mark.parametrize("value", [np.zeros(2, "float32"), np.zeros((), "float16"), None, [0.0], 1j])
def test_a_write_keeps_shape_and_dtype(value):
    with short_error(TypeError, r"Counter at 'n' writes.*'count.*' is float32\[\]"):
        nn.pure(lambda m: setattr(m.n, "count", value))(Box(n=Counter()))


@pytest.mark.parametrize("name", ["bias", "new", "training"])
def test_a_call_may_write_only_buffers(name):
    with short_error(AttributeError, f"Cannot change '{name}' of Dense at 'fc'"):
        nn.pure(lambda m: setattr(m.fc, name, jnp.zeros(2)))(Box(fc=Dense(0)))


@pytest.mark.parametrize(("layer", "verb"), [(Counter, "writes its buffer 'count'"), (Noise, "draws")])
class TestMisuse:
    def test_outside_a_call_names_the_layer_and_both_fixes(self, layer, verb):
        model = nn.Sequential(jnp.sin, nn.Sequential(layer()))
        for call in (model, lambda x: jax.jit(lambda m: m(x))(model)):
            with short_error(RuntimeError, rf"at 'layers\.1\.layers\.0' {verb}.*nn\.apply.*nn\.eval_mode"):
                call(1.0)
        assert nn.apply(model, 1.0, rng=0)[0].shape == ()

    def test_a_layer_constructed_in_the_call(self, layer, verb):
        with short_error(RuntimeError, f"{verb}.*constructed during the call.*__init__"):
            nn.pure(lambda m: layer()(1.0))(Box(), rng=0)

    def test_a_module_that_outlives_its_call(self, layer, verb):
        leaked, _ = nn.pure(lambda m: m)(layer(), rng=0)
        with short_error(RuntimeError, "outside nn.apply"):
            leaked(1.0)

    @pytest.mark.parametrize(
        "raw",
        [
            jax.jit,
            jax.grad,
            jax.checkpoint,
            lambda f: lambda x: jax.vmap(f)(jnp.ones(2)),
            lambda f: lambda x: jax.lax.scan(lambda c, _: (f(c), None), x, length=2),
            lambda f: lambda x: jax.lax.cond(True, f, f, x),
            lambda f: jax.jit(nn.remat(f)),
            lambda f: nn.remat(jax.jit(f)),
        ],
    )
    def test_inside_a_raw_transform(self, layer, verb, raw):
        with short_error(RuntimeError, rf"at 'inner' {verb}.*raw JAX transform.*nn\.scan"):
            nn.pure(lambda m: raw(m.inner)(1.0))(Box(inner=layer()), rng=0)


@pytest.mark.parametrize(
    "call",
    [
        lambda m, outer: outer(1.0),
        lambda m, _: nn.clone(m)(1.0),
        lambda m, _: jax.jit(Counter.__call__)(m, 1.0),
    ],
)
def test_a_write_to_another_module_than_the_calls_is_an_error(call):
    outer = Counter()
    with short_error(RuntimeError, "not part of the model given to nn.apply"):
        nn.pure(call)(outer, outer)


def test_a_draw_needs_an_rng():
    with short_error(RuntimeError, "Noise draws.*no rng"):
        nn.apply(Noise(), 1.0)


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "write", [lambda m: m.n(0), lambda m: nn.scan(lambda c, _: (m.n(c), None), 0, length=1)]
)
def test_a_raw_trace_cache_never_serves_an_old_buffer(outer, write):
    class Reader(Box):
        def __call__(self, carry, _):
            return carry + self.n.count, None

    def run(model):
        read, seen = jax.jit(lambda: model.n.count + 0), []
        for _ in range(3):
            seen += [jax.lax.scan(model, 0.0, length=1)[0], read()]
            write(model)
        return jnp.stack(seen)

    assert outer(nn.pure(run))(Reader(n=Counter()))[0].tolist() == [0, 0, 1, 1, 2, 2]


def test_pure_and_assign_serve_any_other_transform():
    def run(model, x):
        def body(i, carry):
            return nn.apply(carry[1], carry[0], rng=jax.random.fold_in(key, i))

        key = nn.next_key()
        x, new = jax.lax.fori_loop(0, 3, body, (x, model))
        nn.assign(model, new)
        return model(x)

    _, model = nn.pure(run)(nn.Sequential(Counter(), Noise()), 0.0, rng=0)
    assert model.layers[0].count == 4
    with short_error(RuntimeError, "outside nn.apply"):
        nn.assign(model, model)


def test_a_nested_pure_draws_from_the_enclosing_call():
    def run(model):
        return [model(0.0), nn.apply(model, 0.0)[0], nn.apply(model, 0.0)[0], model(0.0)]

    assert all_differ(nn.pure(run)(Noise(), rng=0)[0])
    with short_error(RuntimeError, "raw JAX transform"):
        nn.pure(lambda m: jax.vmap(lambda x: nn.apply(m, x)[0])(jnp.ones(2)))(Noise(), rng=0)


def test_two_dropouts_over_two_steps_give_four_masks_that_the_seed_alone_decides():
    @jax.jit
    def step(opt):
        def loss_fn(m):
            return m.fc.bias.sum(), jnp.stack([m.a(jnp.ones(64)), m.b(jnp.ones(64))])

        opt, (_, masks) = opt.step(loss_fn, has_aux=True)
        return opt, masks

    def masks(weights_seed, rng):
        opt = nn.Optimizer(
            Box(fc=Dense(weights_seed), a=nn.Dropout(0.5), b=nn.Dropout(0.5)), optax.sgd(0.1), rng=rng
        )
        opt, first = step(opt)
        return np.concatenate([first, step(opt)[1]])

    assert all_differ([*masks(0, rng=0), *masks(0, rng=1)])
    np.testing.assert_array_equal(masks(0, rng=0), masks(1, rng=0))


def test_equal_seeds_give_keys_apply_and_the_optimizer_unrelated_streams():
    def draws(_=None):
        return [jax.random.key_data(nn.next_key()) for _ in range(3)]

    keys = nn.Keys(0)
    opt = nn.Optimizer(Dense(0), optax.sgd(0.1), rng=0)
    _, (_, from_opt) = opt.step(lambda m: (m.bias.sum(), draws()), has_aux=True)
    assert all_differ(
        [*(jax.random.key_data(keys()) for _ in range(3)), *nn.pure(draws)(Box(), rng=0)[0], *from_opt]
    )


def test_every_form_of_a_seed_gives_the_same_stream():
    def first(key):
        return jax.random.key_data(nn.Keys(key)()).tolist()

    for same in (np.int64(3), jnp.asarray(3), jax.random.key(3), jax.random.PRNGKey(3)):
        assert first(same) == first(3)
    assert all_differ([first(seed) for seed in (3, 3 + 2**32, -3, nn.Keys(3))])


@pytest.mark.parametrize("key", [None, 1.5, True, "0", np.zeros(3), jax.random.split(jax.random.key(0))])
def test_what_is_no_key_is_refused(key):
    with short_error(TypeError, "Expected one JAX key"):
        nn.Keys(key)


def test_a_stream_belongs_to_the_trace_that_made_it():
    keys = nn.Keys(0)
    with short_error(RuntimeError, r"another JAX trace.*nn\.Keys\(key\) inside"):
        jax.vmap(lambda _: keys())(jnp.ones(2))


def test_a_failed_call_leaves_nothing_behind():
    model = Counter()
    with pytest.raises(ZeroDivisionError):
        nn.pure(lambda m: nn.remat(lambda: m(1) / 0)())(model, rng=0)
    with short_error(RuntimeError, "outside nn.apply"):
        nn.next_key()
    assert nn.apply(model, 1)[1].count == 1


def test_threads_do_not_see_each_others_calls():
    both_inside = threading.Barrier(2)

    def run(seed):
        return nn.pure(lambda m: (both_inside.wait(60), m(0.0), both_inside.wait(60))[1])(Noise(), rng=seed)[
            0
        ]

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert_close(list(pool.map(run, [0, 1])), [nn.apply(Noise(), 0.0, rng=seed)[0] for seed in (0, 1)])


def test_swapping_in_a_batchnorm_changes_no_call_and_no_step():
    @jax.jit
    def step(opt, x):
        return opt.step(lambda model, x: (model(x) ** 2).mean(), x)

    model = nn.Sequential(nn.Sequential(nn.Sequential(Dense(0), nn.LayerNorm(2))))
    step(nn.Optimizer(model, optax.sgd(0.1)), normal(8, 2))
    swapped = nn.map_modules(lambda _: nn.BatchNorm(2), model, nn.LayerNorm)
    opt, _ = step(nn.Optimizer(swapped, optax.sgd(0.1)), normal(8, 2))
    assert_close(opt.model.layers[0].layers[0].layers[1].running_mean, 0.1 * Dense(0)(normal(8, 2)).mean(0))
