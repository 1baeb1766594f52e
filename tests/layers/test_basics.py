"""Behaviour of the feed-forward layers that neither the contracts nor PyTorch pin down."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import nnlib as nn
from nnlib.kernels.dispatch import plain_forms


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("batch", [(), (2,), (2, 5), (0,)])
def test_linear_takes_any_batch_axes(batch):
    layer, x = nn.Linear(4, 3, key=0), normal(*batch, 4)
    np.testing.assert_allclose(layer(x), np.dot(x, layer.weight) + np.asarray(layer.bias), atol=1e-6)


def test_initialisers_and_a_missing_bias():
    zeros, ones = jax.nn.initializers.zeros, jax.nn.initializers.ones
    layer = nn.Linear(4, 3, key=0, weight_init=ones, bias_init=zeros)
    assert layer(np.ones(4, np.float32)).tolist() == [4, 4, 4]
    bare = nn.Linear(4, 3, key=0, use_bias=False)
    assert bare.bias is None
    np.testing.assert_array_equal(bare.weight, nn.Linear(4, 3, key=0).weight)


def test_a_seed_gives_one_model_in_every_type():
    full, half = (nn.Linear(4, 3, key=0, param_dtype=dtype).weight for dtype in (jnp.float32, jnp.bfloat16))
    np.testing.assert_array_equal(np.asarray(full).astype(jnp.bfloat16), half)
    weight = np.asarray(nn.Linear(4, 3, key=0, param_dtype=jnp.complex64).weight)
    assert (weight.real != weight.imag).all()


def test_row_parallel_linear_on_an_explicit_mesh_sums_over_devices():
    layer, x = nn.Linear(4, 3, key=0), normal(2, 4)
    with jax.set_mesh(jax.make_mesh((2,), ("model",), devices=jax.devices()[:2])):
        split = nn.with_state(layer, {"weight": jax.device_put(layer.weight, P("model"))})
        y = split(jax.device_put(x, P(None, "model")))
    np.testing.assert_allclose(y, layer(x), atol=1e-6)


def test_embedding_attends_with_its_table_and_marks_bad_ids_under_jit():
    layer, x = nn.Embedding(4, 3, key=0), normal(2, 3)
    np.testing.assert_allclose(layer.attend(x), x @ np.asarray(layer.weight).T, atol=1e-6)
    rows = np.asarray(jax.jit(layer)(np.array([-1, 0, 3, 4])))
    assert np.isnan(rows).all(1).tolist() == [True, False, False, True]


def test_sequential_indexes_and_passes_on_further_arguments():
    model = nn.Sequential(lambda x, by=1: x + by, lambda x, by=1: x * by)
    assert (model(1), model(1, 3), model(1, by=4), model[1:](2, 5), model[0](1)) == (2, 12, 20, 10, 2)
    assert list(model) == list(model.layers)
    assert len(model) == 2


def test_mlp_activates_and_drops_after_each_layer_but_the_last():
    mlp, x = nn.MLP(4, (3, 4), 3, key=0, dropout=0.5), normal(2, 4)
    want = x
    for layer in mlp.layers:
        last = want @ np.asarray(layer.weight) + np.asarray(layer.bias)
        want = np.maximum(last, 0)
    np.testing.assert_allclose(nn.eval_mode(mlp)(x), last, atol=1e-6)
    y, _ = nn.apply(nn.replace(mlp, {"dropout.rate": 1.0}), x, rng=0)
    np.testing.assert_array_equal(y[0], mlp.layers[-1].bias)


@pytest.mark.parametrize("cls", [nn.Conv, nn.ConvTranspose])
def test_causal_convolutions_do_not_see_ahead(cls):
    layer, x = cls(2, 2, (3,), key=0, padding="causal", dilation=2), normal(9, 2)
    later = np.concatenate([x[:5], -x[5:]])
    changed = np.any(np.asarray(layer(x)) != np.asarray(layer(later)), axis=1)
    assert changed.tolist() == [False] * 5 + [True] * 4


def test_a_replaced_stride_may_be_a_lone_int():
    pool = nn.replace(nn.MaxPool((2, 2)), {"stride": 1})
    assert jax.eval_shape(pool, normal(5, 5, 1)).shape == (4, 4, 1)


def test_pools_take_integer_images():
    image = np.array([[[250], [251]], [[255], [252]]], np.uint8)
    assert nn.MaxPool((2, 2), padding=1)(image).tolist() == image.tolist()
    assert nn.AvgPool((2, 2))(image).item() == 252


@pytest.mark.parametrize("layer", [nn.LayerNorm(64), nn.GroupNorm(1, 64, spatial_dims=0), nn.BatchNorm(64)])
def test_norms_keep_their_accuracy_far_from_zero(layer):
    x = normal(64, 64) + 1000
    wide, axis = np.float64(x), 0 if isinstance(layer, nn.BatchNorm) else 1
    want = (wide - wide.mean(axis, keepdims=True)) / np.sqrt(wide.var(axis, keepdims=True) + 1e-5)
    np.testing.assert_allclose(nn.apply(layer, x)[0], want, atol=1e-3)


def test_float16_statistics_do_not_overflow():
    x = np.float16([[300, -300]])
    assert nn.RMSNorm(2, dtype=jnp.float16)(x).tolist() == [[1, -1]]


@pytest.mark.parametrize("forms", [plain_forms, contextlib.nullcontext])
def test_image_sizes_may_be_symbolic(forms):
    model = nn.Sequential(
        nn.Conv(3, 4, (3, 3), stride=2, key=0),
        nn.GroupNorm(2, 4, spatial_dims=2),
        nn.MaxPool((3, 3), 2, "same"),
        nn.ConvTranspose(4, 3, (4, 4), stride=2, key=0),
        nn.AvgPool((3, 3), 1, 1),
        nn.Upsample((2, 2)),
        nn.AdaptiveMaxPool((1, 1)),
    )
    shape = jax.export.symbolic_shape("batch, height, width, 3")
    with forms():
        assert jax.eval_shape(model, jax.ShapeDtypeStruct(shape, jnp.float32)).shape == (shape[0], 1, 1, 3)
