import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nnlib as nn
from tests.parts import Box, Counter, Dense, Noise, all_differ, assert_close, normal, short_error


def run(fn, model, *args):
    return jax.jit(lambda m, *xs: nn.pure(fn)(m, *xs, rng=0))(model, *args)


def stateful(seed=0):
    return nn.Sequential(Dense(seed), Counter(), Noise())


def counters(*starts):
    return jax.vmap(Counter)(jnp.array(starts, float))


def loop(f, **options):
    return lambda x: nn.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, f(s[1])), (0, x), **options)[1]


# Each transform beside the plain Python that it must equal, masks and buffers included.
FORMS = {
    "scan": (
        lambda f: lambda x: nn.scan(lambda c, _: (f(c), None), x, length=2)[0],
        lambda f: lambda x: f(f(x)),
    ),
    "while": (loop, lambda f: lambda x: f(f(x))),
    "bounded": (lambda f: loop(f, max_steps=3), lambda f: lambda x: f(f(x))),
    "taken": (lambda f: lambda x: nn.cond(x[0] < 1e9, f, jnp.cos, x), lambda f: f),
    "skipped": (lambda f: lambda x: nn.switch(jnp.int32(x[0] < 1e9), [f, jnp.cos], x), lambda f: jnp.cos),
    "remat": (nn.remat, lambda f: f),
    "value": (lambda f: lambda x: nn.grad(lambda _: (0.0, f(x)), has_aux=True)(0.0)[1], lambda f: f),
}


@given(st.lists(st.sampled_from(sorted(FORMS)), min_size=1, max_size=3))
def test_any_nesting_equals_plain_python(names):
    def both(model, x):
        def version(model, side):
            f = model
            for name in names:
                f = FORMS[name][side](f)
            return model(f(x))

        return [nn.pure(version)(model, side, rng=0) for side in (0, 1)]

    assert_close(*jax.jit(both)(stateful(), normal(2)))


@pytest.mark.parametrize("name", [name for name in FORMS if name not in ("while", "value")])
def test_gradients_equal_plain_python(name):
    def gradients(model, side):
        return nn.pure(nn.value_and_grad(lambda m: FORMS[name][side](m)(normal(2)).sum()))(model, rng=0)

    assert_close(*jax.jit(lambda m: [gradients(m, side) for side in (0, 1)])(stateful()))


@pytest.mark.parametrize("name", FORMS)
def test_with_nothing_written_a_transform_works_anywhere(name):
    layer, xs = Dense(0), normal(3, 2)
    ours, plain = (jax.vmap(form(layer)) for form in FORMS[name])
    inside = jax.jit(lambda: (ours(xs), nn.pure(lambda _: ours(xs))(Counter(), rng=0)[0], plain(xs)))()
    assert_close(inside[:2], (inside[2], inside[2]))


def test_control_flow_works_eagerly_and_without_jit():
    def forward(model):
        return FORMS["scan"][0](FORMS["taken"][0](nn.remat(model)))(normal(2))

    expected = run(lambda m: m(m(normal(2))), stateful())
    assert_close(nn.pure(forward)(stateful(), rng=0), expected)
    with jax.disable_jit():
        assert_close(nn.pure(lambda m: FORMS["scan"][0](m)(0.0))(Counter())[1].count, 2.0)


@pytest.mark.parametrize(
    "over", [lambda f, xs: nn.vmap(f)(xs), lambda f, xs: nn.scan(lambda c, x: (c, f(x)), 0, xs)[1]]
)
def test_each_lane_and_each_step_gets_its_own_mask(over):
    def masks(drop, xs):
        return jnp.concatenate([over(drop, xs), over(drop, xs), over(lambda x: over(drop, x[None])[0], xs)])

    assert all_differ(run(masks, nn.Dropout(0.5), jnp.ones((8, 256)))[0])


@pytest.mark.parametrize("reverse", [False, True])
def test_scanned_modules_are_written_per_slice(reverse):
    def body(total, layer):
        layer.count += total
        return total + 1, None

    _, model = run(lambda m: nn.scan(body, 0.0, m, reverse=reverse), counters(10, 20, 30))
    assert model.count.tolist() == ([12, 21, 30] if reverse else [10, 21, 32])


@pytest.mark.parametrize(
    "carry",
    [
        lambda m: nn.scan(lambda m, x: (m, m(x)), m, jnp.ones(3))[0],
        lambda m: nn.while_loop(lambda m: m.count < 3, lambda m: m(m), m),
        lambda m: nn.while_loop(lambda m: m.count < 3, lambda m: m(m), m, max_steps=5),
    ],
)
def test_a_carried_module_is_written_at_each_step(carry):
    returned, model = run(carry, Counter())
    assert returned.count == model.count == 3


def test_a_carry_may_be_replaced_by_value():
    returned, model = run(lambda m: nn.scan(lambda m, x: nn.apply(m, x)[::-1], m, jnp.ones(3))[0], Counter())
    assert (returned.count, model.count) == (3, 0)


def test_a_write_that_a_loop_would_lose_is_an_error():
    with short_error(RuntimeError, "'n.count' in its carry but returns another"):
        run(lambda m: nn.scan(lambda c, _: (nn.clone(c), c(0)), m.n, length=2), Box(n=Counter()))
    with short_error(RuntimeError, "'n.count' both through an argument and by another way"):
        run(lambda m: nn.scan(lambda c, _: (c, c(m.n(0))), m.n, length=2), Box(n=Counter()))


def test_modules_passed_as_operands_are_written():
    def forward(m):
        nn.cond(True, lambda a, b: a(b(0)), lambda a, b: 0, m, m)
        nn.remat(lambda layer, text: layer(len(text)))(m, "static")
        nn.vmap(lambda layer, x: layer(x), in_axes=(None, 0))(m, jnp.ones(4))

    assert run(forward, Counter())[1].count == 4


def test_mapped_modules_are_written_per_lane_on_any_axis():
    def add(layer, x):
        layer.count += x

    model = Counter(np.zeros((2, 3), "float32"))
    assert run(lambda m: nn.vmap(add, (1, 0))(m, jnp.arange(3.0)), model)[1].count.tolist() == [[0, 1, 2]] * 2
    assert run(lambda m: nn.vmap(add)(m, x=jnp.arange(2.0)), model)[1].count.tolist() == [[0] * 3, [1] * 3]


def test_in_axes_may_differ_inside_a_module():
    model = Box(own=counters(0, 5), common=Counter())
    axes = jax.tree.unflatten(jax.tree.structure(model), [0, None])
    _, model = run(lambda m: nn.vmap(lambda m: m.own(m.common(0.0)), (axes,))(m), model)
    assert (model.own.count.tolist(), model.common.count) == ([1, 6], 1)


@pytest.mark.parametrize(
    "lane", [lambda n, x: setattr(n, "count", x), lambda n, x: nn.cond(x > 0, n, lambda x: x, x)]
)
def test_a_closed_over_buffer_may_not_vary_by_lane(lane):
    with short_error(ValueError, r"buffer 'n\.count' another value in each lane.*named axis"):
        run(lambda m: nn.vmap(lambda x: lane(m.n, x))(jnp.arange(2.0)), Box(other=Counter(), n=Counter()))


def test_lanes_may_loop_for_different_times_beside_untouched_buffers():
    def lane(m, n):
        return nn.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, m.noise(s[1])), (0, 0.0))

    (steps, sums), _ = run(
        lambda m: nn.vmap(lambda n: lane(m, n))(jnp.arange(3)), Box(noise=Noise(), n=Counter())
    )
    assert steps.tolist() == [0, 1, 2]
    assert all_differ(sums)


@pytest.mark.parametrize(("layer", "match"), [(Counter(), "'layer.count'"), (Noise(), "key")])
@pytest.mark.parametrize("max_steps", [None, 3])
def test_a_predicate_may_not_write_or_draw(layer, match, max_steps):
    with short_error(RuntimeError, f"predicate.*may not write or draw.*{match}"):
        run(
            lambda m: nn.while_loop(lambda x: m.layer(x) < 0, jnp.sin, 1.0, max_steps=max_steps),
            Box(layer=layer),
        )


@pytest.mark.parametrize(
    "enclose", [lambda f: f(), lambda f: nn.pure(lambda _: f())(Counter())], ids=["idle", "call"]
)
@pytest.mark.parametrize(
    "transform",
    [
        lambda a, b: nn.scan(lambda c, _: (b, None), a, length=2),
        lambda a, b: nn.while_loop(lambda c: False, lambda c: b, a),
        lambda a, b: nn.while_loop(lambda c: False, lambda c: b, a, max_steps=2),
        lambda a, b: nn.cond(True, lambda: a, lambda: b),
        lambda a, b: nn.switch(0, [lambda: a, lambda: a, lambda: b]),
    ],
)
def test_a_carry_or_branch_mismatch_names_the_path(enclose, transform):
    a = Box(cache={"keys": nn.Buffer(np.zeros(2, "float32"))}, inner=Box(rate=0.1))
    with short_error(TypeError, r"cache\['keys'\]"):
        enclose(lambda: transform(a, nn.replace(a, {"cache.keys": np.zeros(3, "float32")})))
    with short_error(TypeError, r"\.inner"):
        enclose(lambda: transform(a, nn.replace(a, {"inner.rate": 0.2})))


def test_a_scan_body_must_return_a_pair():
    with short_error(TypeError, "pair"):
        run(lambda m: nn.scan(lambda c, _: c, 0.0, length=1), Counter())


def halve(x, max_steps):
    return nn.while_loop(lambda v: v > 1, lambda v: v / 2, x, max_steps=max_steps)


def test_a_bounded_loop_differentiates_lane_by_lane():
    slopes = jax.jit(jax.vmap(jax.grad(lambda x: halve(x, 20))))(jnp.array([0.5, 8.0, 2.0**20]))
    assert slopes.tolist() == [1, 2**-3, 2**-20]


@pytest.mark.parametrize(
    "wrap",
    [lambda f: f, jax.jit, lambda f: jax.jit(jax.grad(f)), lambda f: jax.vmap(f, axis_size=2, in_axes=None)],
)
def test_running_out_of_steps_is_never_silent(wrap):
    with pytest.raises(Exception, match=r"ran out of steps.*after 3\. Raise max_steps"):
        jax.block_until_ready(wrap(lambda x: halve(x, 3))(9.0))
        jax.effects_barrier()


@pytest.mark.parametrize("max_steps", [0, 2.0, jnp.int32(3)])
def test_max_steps_is_a_positive_int(max_steps):
    with short_error(ValueError, "positive Python int"):
        halve(1.0, max_steps)


def test_a_bounded_loops_memory_grows_far_more_slowly_than_its_steps():
    def memory(steps):
        def loss(w):
            step = lambda s: (s[0] + 1, jnp.tanh(s[1] * w))  # noqa: E731
            return nn.while_loop(lambda s: s[0] < steps, step, (0, w), max_steps=steps)[1].sum()

        return (
            jax.jit(jax.grad(loss))
            .lower(np.ones(4096, "float32"))
            .compile()
            .memory_analysis()
            .temp_size_in_bytes
        )

    assert memory(4096) < 5 * memory(16)


def test_grad_gives_a_flat_dict_of_the_trainable_parameters():
    shared, x = Dense(0), normal(2)
    model = nn.freeze(nn.Sequential(shared, Dense(1), shared), "layers.1.weight")
    expected = nn.state(jax.grad(lambda m: m(x).sum())(model), nn.Param)
    assert_close(nn.grad(lambda m: m(x).sum())(model), expected)
    (by_x, by_pair), aux = nn.grad(lambda p, x: (p[0](x).sum() * p[1], 7), (1, 0), True)(
        (model, jnp.ones(())), x
    )
    assert (by_x.shape, aux, set(by_pair)) == ((2,), 7, {"1", *(f"0.{path}" for path in expected)})


def test_grad_checks_its_arguments():
    with short_error(TypeError, "argnums=1"):
        nn.grad(jnp.sin, 1)(0.0)
    with short_error(TypeError, "pair"):
        nn.grad(jnp.sin, has_aux=True)(0.0)


def test_a_gradient_penalty_writes_once_and_matches_raw_jax():
    x = normal(2)

    def penalty(grad):
        return lambda m: (grad(lambda x: m(x).sum())(x) ** 2).sum()

    grads, model = run(nn.grad(penalty(nn.grad)), nn.Sequential(Dense(0), Counter()))
    assert model.layers[1].count == 1
    assert_close(grads, nn.state(jax.jit(jax.grad(penalty(jax.grad)))(nn.Sequential(Dense(0)))))


def test_remat_of_a_block_with_a_python_bool_changes_nothing():
    def block(m, x, residual):
        return m(x) + x if residual else m(x)

    def loss(m, wrap):
        y = wrap(block)(m, normal(8, 2), True)
        return (y**2).sum(), y

    model = nn.Sequential(Dense(0), nn.BatchNorm(2), nn.Dropout(0.5))
    results = [
        run(lambda m, wrap=wrap: nn.grad(loss, has_aux=True)(m, wrap), model)
        for wrap in (nn.remat, lambda f: f)
    ]
    assert_close(*results)


def test_one_batchnorm_scanned_over_five_steps_updates_five_times():
    xs = normal(5, 4, 2) + 3
    _, norm = run(lambda m: nn.scan(lambda c, x: (c, m(x)), None, xs), nn.BatchNorm(2))
    assert_close(norm.running_mean, sum(0.1 * 0.9 ** (4 - i) * xs[i].mean(0) for i in range(5)))
