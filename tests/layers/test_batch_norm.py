"""BatchNorm across named axes and under a mask."""

import chex
import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import nnlib as nn
from tests.layers.row import Row

X = (np.random.default_rng(0).normal(size=(2, 3, 4)) + np.arange(2)[:, None, None]).astype(np.float32)
MASK = np.array([[True, True, False], [True, False, False]])


def batch_norm(**options):
    return Row("", lambda key: nn.BatchNorm(4, **options), ()).layer()


def close(a, b):
    chex.assert_trees_all_close(*jax.device_get((a, b)), atol=1e-5)


@pytest.mark.parametrize("mask", [None, MASK])
def test_two_named_vmaps_match_the_flat_batch_on_every_call(mask):
    def mapped(norm, x):
        one = nn.vmap(lambda x, mask: norm(x, mask=mask), axis_name="inner")
        return nn.vmap(one, axis_name="outer")(x, mask)

    named, flat = batch_norm(axis_name=("outer", "inner")), batch_norm()
    step = jax.jit(nn.pure(mapped))
    for x in [X, 2 * X + 1]:
        (y, named), (want, flat) = step(named, x), nn.apply(flat, x, mask=mask)
        close((y, nn.state(named)), (want, nn.state(flat)))


def test_vmap_with_no_axis_name_raises():
    with pytest.raises((RuntimeError, ValueError), match=r"running_mean|running_var"):
        nn.pure(lambda norm, x: nn.vmap(lambda x: norm(x))(x))(batch_norm(), X)


def test_axis_name_in_shard_map_matches_one_device_with_gradients():
    def outcome(norm, x):
        def loss(x):
            y, after = nn.apply(norm, x)
            return (y**3).sum(), nn.state(after)

        return jax.grad(loss, has_aux=True)(x)

    mesh = Mesh(jax.devices()[:2], ("data",))
    mapped = jax.shard_map(outcome, mesh=mesh, in_specs=(P(), P("data")), out_specs=(P("data"), P()))
    close(jax.jit(mapped)(batch_norm(axis_name="data"), X), jax.jit(outcome)(batch_norm(), X))


@pytest.mark.parametrize("mode", [nn.train_mode, nn.eval_mode])
def test_masked_positions_count_for_nothing_even_if_they_are_nan(mode):
    @jax.jit
    def outcome(norm, x, mask):
        def loss(norm):
            y, after = nn.apply(norm, x, mask=mask)
            return (y**3).sum(), (y, nn.state(after))

        grads, (y, state) = jax.grad(loss, has_aux=True)(norm)
        return y, (state, nn.state(grads, nn.Param))

    norm = mode(batch_norm())
    y, rest = jax.device_get(outcome(norm, np.where(MASK[..., None], X, np.nan), MASK))
    close((y[MASK], rest), outcome(norm, X[MASK], None))
    assert not y[~MASK].any()


@pytest.mark.parametrize("count", [0, 1])
def test_a_mask_that_leaves_no_variance_leaves_the_buffers(count):
    norm = batch_norm()
    y, after = nn.apply(norm, X, mask=np.arange(6).reshape(2, 3) < count)
    assert np.isfinite(y).all()
    chex.assert_trees_all_equal(nn.state(after), nn.state(norm))


def test_eval_mode_takes_one_example_and_needs_no_axis():
    assert nn.eval_mode(batch_norm(axis_name="data"))(X[0, 0]).shape == (4,)
