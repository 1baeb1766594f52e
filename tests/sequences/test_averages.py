"""Streaming metrics and the moving average of weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import nnlib as nn
from tests.sequences.support import close, normal, randomised

apply = jax.jit(nn.apply)


@given(st.integers(0, 1000), st.sampled_from([0, 1000]))
def test_weighted_mean_and_variance_match_numpy_far_from_zero_too(seed, centre):
    values, weights = normal(4, 6, seed=seed) + centre, np.maximum(normal(4, 6, seed=seed + 1), 0) * 3
    weights[seed % 4] = 0
    mean, variance = nn.Mean(), nn.Variance(ddof=1)
    for batch, weight in zip(np.where(weights > 0, values, np.nan), weights, strict=True):
        mean, variance = (apply(metric, batch, weights=weight)[1] for metric in (mean, variance))
    wanted = np.average(np.float64(values), weights=weights)
    spread = (weights * (values - wanted) ** 2).sum() / (weights.sum() - 1)
    close((mean.value, variance.mean, variance.value), (wanted, wanted, spread))


def test_small_terms_still_count_after_a_long_stream():
    @nn.pure
    def stream(mean):
        mean(0.0, weights=2.0**25)
        nn.scan(lambda _, x: (None, mean(x)), None, jnp.ones(4096))

    assert jax.jit(stream)(nn.Mean())[1].value == pytest.approx(4096 / (2**25 + 4096), rel=1e-6)


def test_an_empty_metric_is_nan_and_a_call_outside_apply_raises():
    assert np.isnan(nn.Mean().value)
    with pytest.raises(RuntimeError, match=r"Mean writes its buffer.*nn\.apply"):
        nn.Mean()(1.0)


def test_accuracy_weighs_uneven_batches_and_counts_nan_as_wrong():
    logits = np.float32([[0, 1], [2, 1], [np.nan, 0], [1, 0]])
    _, accuracy = apply(nn.Accuracy(), logits, np.array([1, 1, 0, 0]), weights=np.array([1, 1, 1, 0], bool))
    assert apply(accuracy, logits[:1], np.array([1]))[0] == 0.5
    assert apply(nn.Accuracy(threshold=0), np.float32([-1, 2, 3, np.nan]), np.array([0, 1, 0, 0]))[0] == 0.5


def test_a_metric_sums_over_the_devices_of_a_shard_map():
    mesh, values = Mesh(jax.devices()[:2], "data"), normal(6)
    mapped = jax.shard_map(nn.apply, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    close(jax.jit(mapped)(nn.Variance(axis_name="data"), values)[0], values.var())


@pytest.mark.parametrize("debias", [False, True])
def test_ema_follows_its_formula_under_jit_and_donation(debias):
    model = randomised(lambda: nn.BatchNorm(3))
    ema, update = nn.EMA(model, 0.9, debias=debias), jax.jit(nn.EMA.update, donate_argnums=0)
    wanted = np.asarray(model.weight) * (not debias)
    for step in range(3):
        weight = normal(3, seed=step)
        earlier = ema.averaged(model)
        ema = update(ema, nn.with_state(model, {"weight": jnp.asarray(weight)}))
        wanted = 0.9 * wanted + 0.1 * weight
    averaged = ema.averaged(model)
    close(averaged.weight, wanted / (1 - 0.9**3 * debias))
    close((averaged.bias, earlier.bias, averaged.running_var), (model.bias, model.bias, model.running_var))


def test_ema_of_bfloat16_weights_keeps_small_steps():
    model = nn.LayerNorm(2, param_dtype=jnp.bfloat16)
    doubled = nn.state(jax.tree.map(lambda x: 2 * x, model))
    ema = jax.lax.fori_loop(0, 1000, lambda _, ema: ema.update(doubled), nn.EMA(model, 0.999))
    close(ema.average["weight"], np.full(2, 2 - 0.999**1000))
    assert ema.averaged(model).weight.dtype == jnp.bfloat16
