"""LoRA, weight norm, spectral norm and Einsum."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnlib as nn
from tests.sequences.support import assert_matches_torch, close, normal, randomised


def test_lora_in_a_stack_starts_equal_trains_alone_and_merges_back():
    keys, x = nn.Keys(0), normal(5, 4)
    model = nn.freeze(nn.Stack([nn.FeedForward(4, 6, key=keys) for _ in range(2)]))
    adapted = nn.map_modules(lambda layer: nn.LoRA(layer, 2, key=keys, alpha=8), model, "*.up")
    call = jax.jit(lambda model: model(x))
    close(call(adapted), call(model))
    down = np.asarray(adapted.layers.up.down)
    assert down.shape == (2, 4, 2) and (down[0] != down[1]).all()

    opt = nn.Optimizer(adapted, optax.sgd(1.0))
    trained = jax.jit(lambda opt: opt.step(lambda model: (model(x) ** 2).mean())[0])(opt).model
    assert list(opt.params) == ["layers.up.down", "layers.up.up"]
    chex.assert_trees_all_equal(nn.state(trained, nn.Frozen), nn.state(adapted, nn.Frozen))
    merged = nn.merge_lora(trained)
    assert jax.tree.structure(merged) == jax.tree.structure(model)
    close(call(merged), call(trained))
    assert abs(np.subtract(call(merged), call(model))).max() > 1e-4


@pytest.mark.parametrize(
    ("build", "name", "call"),
    [
        (lambda: nn.Linear(3, 5, key=0), "weight", lambda layer, x: layer(x)),
        (lambda: nn.Conv(3, 5, (2,), key=0), "weight", lambda layer, x: layer(x)),
        (lambda: nn.Embedding(5, 3, key=0), "weight", lambda layer, x: layer.attend(x + layer(np.arange(4)))),
        (lambda: nn.RNN(3, 5, key=0), "cell.weight_hh", lambda layer, x: layer(x)),
    ],
    ids=["Linear", "Conv", "Embedding", "RNN"],
)
def test_lora_adds_its_scaled_product_to_any_weight(build, name, call):
    lora = randomised(lambda: nn.LoRA(build(), 2, key=1, alpha=3, name=name))
    merged, w = nn.merge_lora(lora), jax.device_get(nn.state(lora))
    stored = w[f"layer.{name}"]
    close(nn.state(merged)[name], stored + 1.5 * (w["down"] @ w["up"]).reshape(stored.shape))
    assert jax.tree.structure(merged) == jax.tree.structure(jax.eval_shape(build))
    close(*jax.jit(lambda x: (call(lora, x), call(merged, x)))(normal(4, 3)))


def test_lora_drops_only_its_own_input():
    lora, x = randomised(lambda: nn.LoRA(nn.Linear(3, 5, key=0), 2, key=1, dropout=1.0)), normal(4, 3)
    close(nn.apply(lora, x, rng=0)[0], lora.layer(x))


def convolve(peer, x):
    return peer(x.mT).mT


def test_weight_norm_matches_torch():
    torch = pytest.importorskip("torch")
    assert_matches_torch(
        lambda layer, x: layer(x),
        randomised(lambda: nn.WeightNorm(nn.Conv(3, 5, (2,), key=0, padding="valid"))),
        convolve,
        torch.nn.utils.parametrizations.weight_norm(torch.nn.Conv1d(3, 5, 2)),
        lambda ours: {
            "bias": ours["layer.bias"],
            "parametrizations.weight.original0": ours["scale"][:, None, None],
            "parametrizations.weight.original1": ours["layer.weight"].T,
        },
        normal(2, 7, 3),
    )


@pytest.mark.parametrize("name", ["Conv", "ConvTranspose"])
def test_two_training_calls_of_spectral_norm_match_torch(name):
    torch = pytest.importorskip("torch")
    assert_matches_torch(
        lambda layer, x: (layer(x), layer(x)),
        randomised(lambda: nn.SpectralNorm(getattr(nn, name)(3, 5, (2,), key=0, padding="valid"), key=1)),
        lambda peer, x: (convolve(peer, x), convolve(peer, x)),
        torch.nn.utils.parametrizations.spectral_norm(getattr(torch.nn, f"{name}1d")(3, 5, 2)),
        lambda ours: {
            "bias": ours["layer.bias"],
            "parametrizations.weight.original": ours["layer.weight"].T,
            "parametrizations.weight.0._u": ours["u"],
            "parametrizations.weight.0._v": ours["v"].T.ravel(),
        },
        normal(2, 7, 3),
    )


def test_an_embedding_is_normalised_by_rows_as_in_torch():
    table = randomised(lambda: nn.Embedding(5, 3, key=0))
    assert jax.eval_shape(nn.WeightNorm, table).scale.shape == (5,)
    assert jax.eval_shape(lambda: nn.SpectralNorm(table, key=1)).u.shape == (5,)


def test_weight_norm_starts_as_its_layer_and_stays_frozen_with_it():
    layer = nn.freeze(randomised(lambda: nn.Linear(3, 5, key=0)))
    wrapped = nn.WeightNorm(layer)
    close(wrapped.merged(), layer)
    assert not nn.state(wrapped, nn.Param)


def test_spectral_norm_recovers_from_a_zero_weight():
    layer, x = nn.SpectralNorm(nn.Linear(3, 5, key=0), key=1, iterations=15), normal(3)
    y, zeroed = nn.apply(nn.replace(layer, {"layer.weight": jnp.zeros((3, 5))}), x)
    close(y, layer.bias)
    _, restored = nn.apply(nn.replace(zeroed, {"layer.weight": jnp.asarray(normal(3, 5))}), x)
    assert np.linalg.norm(restored.weight, 2) == pytest.approx(1, abs=1e-3)


def test_einsum_matches_numpy_with_its_bias_on_the_weights_axes():
    layer, x = randomised(lambda: nn.Einsum("...tad,adhk->...kth", (2, 3, 5, 4), key=0)), normal(2, 7, 2, 3)
    close(layer(x), np.einsum("btad,adhk->bkth", x, layer.weight) + np.asarray(layer.bias)[:, None])
