"""The linear head and cross-entropy that never hold all the logits."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import nnlib as nn
from nnlib.kernels import cross_entropy
from tests.sequences.support import assert_forms_agree, close, normal, scratch_bytes

# Three blocks of tokens, the last of them padded.
X, WEIGHT, BIAS = normal(2, 259, 3), normal(3, 6, seed=1), normal(6, seed=2)
MASK = normal(2, 259) > -1
LABELS = np.where(MASK, np.random.default_rng(0).integers(6, size=MASK.shape), -100)


@pytest.fixture(scope="module", autouse=True)
def _small_blocks_for_few_classes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cross_entropy, "FEW_LOGITS", 0)
        yield


def ours(x, weight, bias, labels=LABELS, mask=MASK, **options):
    return nn.linear_cross_entropy(x, weight, labels, bias, mask=mask, **options)


def with_logits(x, weight, bias):
    losses = optax.softmax_cross_entropy_with_integer_labels(x @ weight + bias[None, None], LABELS * MASK)
    return (losses * MASK).sum() / MASK.sum()


def gradients(loss, *args):
    return jax.device_get(jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(*args))


@pytest.fixture(scope="module")
def wanted():
    return gradients(with_logits, X, WEIGHT, BIAS)


def test_value_and_gradients_match_optax_whatever_the_padding_holds(wanted):
    close(gradients(ours, np.where(MASK[..., None], X, np.nan), WEIGHT, BIAS), wanted)


@pytest.mark.parametrize("per_token", [False, True])
def test_blocks_equal_the_plain_form(per_token):
    slope = normal(2, 259) / 10 if per_token else 1
    assert_forms_agree(lambda *args: slope * ours(*args, per_token=per_token), X, WEIGHT, BIAS)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_tokens_and_classes_can_be_sharded(wanted, axis_type):
    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "model"), axis_types=(axis_type,) * 2)
    with jax.set_mesh(mesh):
        close(gradients(ours, *jax.device_put((X, WEIGHT, BIAS), (P("data"), P(None, "model"), P()))), wanted)


def test_it_works_inside_shard_map(wanted):
    specs = P("data"), P(), P(), P("data"), P("data")

    @jax.shard_map(mesh=Mesh(jax.devices()[:2], "data"), in_specs=specs, out_specs=P())
    def loss(x, weight, bias, labels, mask):
        return jax.lax.psum(ours(x, weight, bias, labels, mask) * mask.sum(), "data") / MASK.sum()

    close(gradients(loss, X, WEIGHT, BIAS, LABELS, MASK), wanted)


def test_a_label_that_is_no_class_gives_nan_and_no_tokens_give_zero():
    assert np.isnan(ours(X, WEIGHT, BIAS, mask=np.ones_like(MASK)))
    assert ours(X, WEIGHT, BIAS, mask=np.zeros_like(MASK)) == 0


def test_bfloat16_products_give_a_float32_loss(wanted):
    value, grads = gradients(lambda *args: ours(*args, dtype=jnp.bfloat16), X, WEIGHT, BIAS)
    assert value.dtype == np.float32
    close((value, grads), wanted, rtol=0.02, atol=0.005)


@pytest.mark.parametrize("per_token", [False, True])
def test_the_gradient_needs_a_fraction_of_the_logits_memory(per_token):
    def loss(x, weight):
        return nn.linear_cross_entropy(x, weight, np.zeros(8192, int), per_token=per_token).mean()

    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(8192, 8), (8, 4096)]]
    assert scratch_bytes(jax.grad(loss, (0, 1)), *shapes) < 4 * 8192 * 4096 / 6
