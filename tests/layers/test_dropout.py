"""The dropout layers, and the independence of their masks."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import nnlib as nn

SIZE = 2**14


def assert_independent(masks):
    """Each row is a fair mask that is uncorrelated with every other, to five standard errors."""
    signs = 2.0 * (np.asarray(masks).reshape(-1, SIZE) != 0) - 1
    assert abs(signs.mean(1)).max() < 5 / SIZE**0.5
    assert abs(signs @ signs.T / SIZE - np.eye(len(signs))).max() < 5 / SIZE**0.5


def test_masks_are_independent_across_layers_steps_and_seeds():
    def loss_fn(model):
        return 0.0 * model[-1].weight.sum(), jnp.stack([layer(jnp.ones(SIZE)) for layer in model[:-1]])

    step = jax.jit(lambda opt: opt.step(loss_fn, has_aux=True))
    model, tx, masks = nn.Sequential(*[nn.Dropout(0.5) for _ in range(4)], nn.PReLU()), optax.sgd(0.1), []
    for seed in range(4):
        opt = nn.Optimizer(model, tx, rng=seed)
        for _ in range(4):
            opt, (_, drawn) = step(opt)
            masks.append(drawn)
    assert_independent(masks)


def test_each_shard_of_a_shard_map_has_its_own_mask():
    mesh = Mesh(np.reshape(jax.devices(), (4, 2)), ("data", "model"))

    def drop(x):
        return nn.apply(nn.Dropout(0.5), x, rng=0)[0]

    # The result must not vary along "model", over which the input is not split.
    mapped = jax.shard_map(drop, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    assert_independent(jax.jit(mapped)(np.ones((4, SIZE), np.float32)))


@pytest.mark.parametrize(
    ("layer", "shared"),
    [
        (nn.Dropout(0.25), ()),
        (nn.ChannelDropout(0.25, spatial_dims=2), (2, 3)),
        (nn.StochasticDepth(0.25, spatial_dims=2), (2, 3, 4)),
    ],
)
def test_one_draw_spans_the_right_axes_and_keeps_the_mean(layer, shared):
    y = np.asarray(nn.apply(layer, np.ones((40, 50, 2, 3, 4), np.float32), rng=0)[0])
    assert np.unique(y).tolist() == [0, np.float32(4 / 3)]
    assert tuple(axis for axis in range(5) if not np.diff(y, axis=axis).any()) == shared
    assert abs(y.mean() - 1) < 0.05


def test_eval_mode_and_rate_zero_draw_nothing():
    x = jnp.ones(3)
    assert nn.Dropout(0)(x) is x
    assert nn.eval_mode(nn.Dropout(0.5))(x) is x


def test_rate_one_gives_zeros_and_zero_gradients():
    loss, grad = jax.value_and_grad(lambda x: nn.apply(nn.Dropout(1), x, rng=0)[0])(np.inf)
    assert (loss, grad) == (0, 0)


def test_other_generators_work():
    y, _ = nn.apply(nn.Dropout(0.5), np.ones(SIZE, np.float32), rng=jax.random.key(0, impl="rbg"))
    assert_independent(y)
