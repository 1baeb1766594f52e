"""Decoding a few tokens at a time equals the full causal pass."""

import chex
import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import nnlib as nn
from tests.sequences.support import close, normal, randomised

apply = jax.jit(nn.apply)


def attention():
    return randomised(lambda: nn.MultiHeadAttention(8, 4, key=0, causal=True, num_kv_heads=2, rope_base=10))


def decoder():
    keys = nn.Keys(0)
    blocks = [nn.TransformerBlock(4, 2, key=keys, causal=True, rope_base=10) for _ in range(2)]
    return nn.Sequential(nn.LearnedPositions(9, 4, key=keys), nn.SinusoidalPositions(4), nn.Stack(blocks))


def test_five_tokens_then_two_then_one_equal_the_full_pass():
    layer, x, outputs = attention(), normal(2, 8, 8), []
    cached = nn.with_cache(layer, 2, 8)
    for part in np.split(x, [5, 7], axis=1):
        y, cached = apply(cached, part)
        outputs.append(y)
    close(np.concatenate(outputs, 1), jax.jit(layer)(x))
    chex.assert_trees_all_equal(nn.without_cache(cached), layer)


def test_padded_prompts_in_a_stack_decode_as_they_do_alone():
    model, x = nn.eval_mode(randomised(decoder)), normal(3, 8, 4)
    real = np.array([[1, 1, 1, 1], [0, 0, 1, 1], [1, 1, 0, 0]], bool)
    first, cached = apply(nn.with_cache(model, 3, 9), x[:, :4], key_mask=real)
    y = np.concatenate([first, apply(cached, x[:, 4:])[0]], 1)
    for row, kept in enumerate(np.concatenate([real, np.ones_like(real)], 1)):
        # Later tokens do not change earlier outputs, so one length serves for every row.
        alone = jax.jit(model)(np.concatenate([x[row, kept], x[row, ~kept]]))
        close(y[row, kept], np.asarray(alone)[: kept.sum()])


def test_a_full_cache_raises_eagerly_and_under_jit():
    x = normal(2, 5, 8)
    _, cached = apply(nn.with_cache(attention(), 2, 8), x)
    with pytest.raises(RuntimeError, match="KeyValueCache is full: its 8 slots cannot take 5 more"):
        nn.apply(cached, x)
    with pytest.raises(Exception, match="KeyValueCache is full"):
        jax.block_until_ready(apply(cached, x))
    with pytest.raises(RuntimeError, match="cannot take 9 more"):
        apply.eval_shape(nn.with_cache(attention(), 2, 8, on_full="nan"), normal(2, 9, 8))


def test_without_the_check_a_full_cache_is_kept_and_gives_nan():
    y, full = apply(nn.with_cache(attention(), 2, 8, on_full="nan"), normal(2, 5, 8))
    spoilt, after = apply(full, normal(2, 5, 8, seed=1))
    assert np.isfinite(y).all() and np.isnan(spoilt).all()
    chex.assert_trees_all_equal(nn.state(after, nn.Not("*length")), nn.state(full, nn.Not("*length")))


def test_a_cache_works_on_an_explicit_mesh():
    layer, x = attention(), normal(2, 8, 8)
    wanted, cached = np.asarray(jax.jit(layer)(x)), nn.with_cache(layer, 2, 8, on_full="nan")
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))):
        rules = {("cache.keys", "cache.values"): P("data", "model"), "*.weight": P(None, "model"), ...: P()}
        first, cached = apply(nn.shard(cached, rules), jax.device_put(x[:, :4], P("data")))
        second, cached = apply(cached, jax.device_put(x[:, 4:], P("data")))
    close(np.concatenate([first, second], 1), wanted)
    assert tuple(cached.cache.keys.sharding.spec)[:2] == ("data", "model")


def test_where_leaves_an_encoder_alone():
    encoder = randomised(lambda: nn.Sequential(nn.SinusoidalPositions(4), nn.TransformerBlock(4, 2, key=0)))
    model = {"encoder": encoder, "decoder": randomised(decoder)}
    with pytest.raises(ValueError, match=r"'encoder.layers.1' is not causal.*where="):
        nn.with_cache(model, 3, 9)
    assert {
        path.split(".")[0] for path in nn.state(nn.with_cache(model, 3, 9, where="decoder"), nn.Buffer)
    } == {"decoder"}
