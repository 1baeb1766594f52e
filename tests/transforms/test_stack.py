import jax
import jax.numpy as jnp
import optax
import pytest

import nnlib as nn
from tests.parts import Box, Counter, Dense, assert_close, normal, short_error

X = normal(6, 2)


def blocks(depth=3):
    return [nn.Sequential(Dense(seed), nn.BatchNorm(2), nn.Dropout(0.3)) for seed in range(depth)]


class Block(nn.Module):
    def __init__(self, seed):
        self.fc = Dense(seed)

    def __call__(self, x, common=None, *, sign="+"):
        return self.fc(x if common is None else common(x)) * (1 if sign == "+" else -1)


@pytest.mark.parametrize(
    ("tx", "remat"), [(optax.adamw(1e-2), True), (optax.lamb(1e-2), False), (optax.contrib.muon(1e-2), False)]
)
def test_a_stack_trains_as_a_sequential_does(tx, remat):
    @jax.jit
    def train(model):
        def step(opt, _):
            return opt.step(lambda m: ((m(X) - 1) ** 2).mean())

        opt, losses = jax.lax.scan(step, nn.Optimizer(model, tx, rng=0), length=3)
        return opt.model, losses

    (stack, stack_losses), (plain, losses) = (
        train(nn.Stack(blocks(), remat=remat)),
        train(nn.Sequential(*blocks())),
    )
    assert_close((nn.unstack(stack), stack_losses), (list(plain.layers), losses), tol=1e-4)


def test_a_stack_is_traced_once_at_any_depth_and_once_for_repeated_eager_calls():
    traces = []

    class Traced(Dense):
        def __call__(self, x):
            traces.append(1)
            return super().__call__(x)

    stack = nn.Stack([Traced(seed) for seed in range(20)])
    assert_close(stack(X), stack(X))
    assert len(traces) == 1
    jax.eval_shape(nn.pure(nn.grad(lambda m: m(X).sum())), stack)
    assert len(traces) == 2


def test_extra_arguments_are_broadcast_and_stay_static():
    stack, common = nn.Stack([Block(0), Block(1)]), Dense(5)
    assert_close(stack(X, common, sign="-"), Block(1)(Block(0)(X, common, sign="-"), common, sign="-"))


def test_blocks_with_their_own_attention_and_a_common_mlp_match_a_loop():
    class Attend(nn.Module):
        def __init__(self, seed):
            self.attention = nn.MultiHeadAttention(2, 1, key=seed)

        def __call__(self, x, mlp):
            return x + mlp(self.attention(x))

    def looped(m):
        x = X
        for block in nn.unstack(m.blocks):
            x = block(x, m.mlp)
        return (x**2).sum()

    model = Box(blocks=nn.Stack([Attend(seed) for seed in range(4)]), mlp=nn.Sequential(Dense(0), Counter()))
    losses = [lambda m: (m.blocks(X, m.mlp) ** 2).sum(), looped]
    assert_close(*[jax.jit(nn.pure(nn.value_and_grad(loss)))(model) for loss in losses], tol=1e-4)


def test_stacks_nest_and_their_paths_have_no_index():
    stack = nn.Stack([nn.Stack([Counter(10.0 * i + j) for j in range(3)]) for i in range(2)])
    assert nn.state(nn.apply(stack, 0.0)[1])["layers.layers.count"].tolist() == [[1, 2, 3], [11, 12, 13]]
    doubled = nn.map_modules(lambda c: Counter(c.count * 2), stack, Counter)
    assert doubled.layers.layers.count.tolist() == [[0, 2, 4], [20, 22, 24]]


def test_map_modules_gets_each_layers_own_module():
    def adapt(model):
        seeds = iter(range(10, 20))
        return nn.map_modules(lambda fc: nn.Sequential(fc, Dense(next(seeds), fc.bias.size)), model, Dense)

    layers = [Block(seed) for seed in range(3)]
    assert_close(nn.unstack(adapt(nn.Stack(layers))), adapt(layers))


def test_capture_stacks_the_layers_outputs():
    _, values = nn.capture(lambda m: m(X), Dense)(nn.Stack([Block(0), Block(1)]))
    assert_close(values, {"layers.fc": [jnp.stack([Dense(0)(X), Dense(1)(Dense(0)(X))])]})


@pytest.mark.parametrize(("given", "computed"), [(jnp.float32, jnp.bfloat16), (jnp.bfloat16, jnp.float32)])
def test_layers_may_change_the_dtype(given, computed):
    layers = [nn.Linear(2, 2, key=seed, dtype=computed) for seed in range(3)]
    stacked, plain = nn.Stack(layers)(X.astype(given)), nn.Sequential(*layers)(X.astype(given))
    assert stacked.dtype == plain.dtype == computed
    assert_close(stacked.astype("float32"), plain.astype("float32"), tol=float(jnp.finfo(computed).eps) * 2)


def test_layers_may_share_a_module_that_has_no_arrays():
    gelu = nn.GELU()
    assert nn.Stack([nn.Sequential(Dense(seed), gelu) for seed in range(2)]).depth == 2


def test_abstract_layers_stack_and_unstack():
    stack = nn.Stack(jax.eval_shape(lambda: [Dense(0), Dense(1)]))
    assert [stack.layers.bias.shape, nn.unstack(stack)[1].bias.shape] == [(2, 2), (2,)]


@pytest.mark.parametrize(
    ("make", "kind", "match"),
    [
        (
            lambda: nn.Stack([nn.Linear(2, 3, key=0)])(X),
            TypeError,
            r"Stack must return.*\(6, 2\) into \(6, 3\)",
        ),
        (lambda: nn.Stack([]), TypeError, "one or more modules"),
        (lambda: nn.Stack([jnp.sin]), TypeError, "one or more modules"),
        (lambda: nn.unstack(Dense(0)), TypeError, "got Dense"),
        (
            lambda: nn.Stack([Dense(0), Dense(0, size=3)]),
            ValueError,
            r"0 and 1.*'weight' is Param float32\[2,2\]",
        ),
        (lambda: nn.Stack([Box(rate=0.1), Box(rate=0.2)]), ValueError, r"'rate' is 0\.1 in one and 0\.2"),
        (lambda: nn.Stack([Dense(0)] * 2), ValueError, "cannot share.*extra argument"),
        (
            lambda: nn.replace(nn.Stack(blocks()), {"layers.layers.0": Dense(0)}),
            ValueError,
            "depth 3.*map_modules",
        ),
        (
            lambda: nn.Sequential(nn.Stack(blocks()))(X),
            RuntimeError,
            r"BatchNorm at 'layers\.0\.layers\.layers\.1'",
        ),
    ],
)
def test_misuse_is_named(make, kind, match):
    with short_error(kind, match):
        make()
