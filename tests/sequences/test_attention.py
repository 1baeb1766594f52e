"""Attention and the transformer block, beside PyTorch and float64 NumPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import nnlib as nn
from nnlib.kernels import attention as kernel
from nnlib.kernels.dispatch import plain_forms
from tests.sequences.support import (
    assert_forms_agree,
    assert_matches_torch,
    close,
    normal,
    randomised,
    value_and_grads,
)


@pytest.fixture
def tiny_blocks(monkeypatch):
    """Bands and blocks of a few rows, so that short inputs take the paths of long ones."""
    for name, value in {"BLOCK_ROWS": 3, "MIN_BAND_ROWS": 3, "MAX_BANDS": 2}.items():
        monkeypatch.setattr(kernel, name, value)
    kernel.attention.clear_cache()
    yield
    kernel.attention.clear_cache()


def attention_to_torch(ours, prefix="", theirs=""):
    def fused(kind):
        return np.concatenate([ours[f"{prefix}{part}.{kind}"].T for part in ("query", "key", "value")])

    weights = {f"in_proj_{kind}": fused(kind) for kind in ("weight", "bias")}
    weights |= {f"out_proj.{kind}": ours[f"{prefix}out.{kind}"].T for kind in ("weight", "bias")}
    return {theirs + name: x for name, x in weights.items()}


def test_cross_attention_with_a_mask_a_bias_and_padding_matches_torch():
    torch = pytest.importorskip("torch")
    mask, real = normal(5, 7) > -0.5, np.arange(7) < np.array([[7], [4]])
    mask[:, 0] = True

    def theirs(peer, x, context, bias):
        bias = bias.masked_fill(torch.tensor(~mask), -np.inf).flatten(0, 1)
        padding = torch.tensor(np.where(real, 0, -np.inf), dtype=torch.float32)
        return peer(x, context, context, attn_mask=bias, key_padding_mask=padding)[0]

    assert_matches_torch(
        lambda layer, x, context, bias: layer(x, context, mask=mask, bias=bias, key_mask=real),
        randomised(lambda: nn.MultiHeadAttention(9, 3, key=0)),
        theirs,
        torch.nn.MultiheadAttention(9, 3, batch_first=True),
        attention_to_torch,
        *(normal(2, 5, 9), normal(2, 7, 9, seed=1), normal(2, 3, 5, 7)),
    )


@pytest.mark.parametrize("pre_norm", [True, False])
def test_block_matches_torch(pre_norm):
    """PyTorch's decoder layer for pre-norm, and its encoder layer for post-norm."""
    torch = pytest.importorskip("torch")
    cls = torch.nn.TransformerDecoderLayer if pre_norm else torch.nn.TransformerEncoderLayer
    norms = ["attn_norm", *["cross_norm"] * pre_norm, "mlp_norm"]
    names = {f"norm{i + 1}": name for i, name in enumerate(norms)} | {
        "linear1": "mlp.up",
        "linear2": "mlp.down",
    }

    def to_torch(ours):
        weights = {
            f"{a}.{kind}": ours[f"{b}.{kind}"].T for a, b in names.items() for kind in ("weight", "bias")
        }
        weights |= attention_to_torch(ours, "attn.", "self_attn.")
        return weights | (attention_to_torch(ours, "cross_attn.", "multihead_attn.") if pre_norm else {})

    options = {"causal": True, "pre_norm": pre_norm, "cross_attention": pre_norm}
    assert_matches_torch(
        lambda block, *inputs: block(*inputs),
        randomised(lambda: nn.TransformerBlock(9, 3, 7, key=0, **options)),
        lambda peer, *inputs: peer(*inputs, torch.tensor(~np.tri(5, dtype=bool))),
        cls(9, 3, 7, dropout=0, activation="gelu", batch_first=True, norm_first=pre_norm),
        to_torch,
        *[normal(2, 5, 9), normal(2, 3, 9, seed=1)][: 1 + pre_norm],
    )


def reference(layer, x, positions):
    """One sequence, a head at a time in float64, with rotations as complex products."""
    w = {path: np.float64(array) for path, array in nn.state(layer).items()}
    size, heads = layer.head_dim, []

    def project(name, head):
        return (x @ w[f"{name}.weight"] + w[f"{name}.bias"])[:, head * size : (head + 1) * size]

    def turned(name, head):
        a = project(name, head)
        a = a / np.sqrt((a**2).mean(-1, keepdims=True) + 1e-5) * w[f"{name}_norm.weight"]
        real, imaginary = (a[:, ::2], a[:, 1::2]) if layer.rope_interleaved else np.split(a, 2, -1)
        angles = positions[:, None] / layer.rope_base ** (np.arange(0, size, 2) / size)
        return (real + 1j * imaginary) * np.exp(1j * angles)

    for head in range(layer.num_heads):
        shared = head * layer.num_kv_heads // layer.num_heads
        odds = np.exp((turned("query", head) @ turned("key", shared).conj().T).real / np.sqrt(size))
        odds = np.tril(odds) if layer.causal else odds
        heads.append(odds / odds.sum(-1, keepdims=True) @ project("value", shared))
    return np.concatenate(heads, -1) @ w["out.weight"] + w["out.bias"]


@settings(max_examples=5)
@given(st.sampled_from([2, 131, 259]), st.sampled_from([1, 2]), st.booleans(), st.booleans())
def test_grouped_heads_norms_and_rotations_match_numpy(time, groups, causal, interleaved):
    options = {"num_kv_heads": groups, "causal": causal, "rope_interleaved": interleaved}
    layer = randomised(
        lambda: nn.MultiHeadAttention(5, 4, key=0, head_dim=6, qk_norm=True, rope_base=50, **options)
    )
    x, positions = normal(time, 5), np.arange(time) * 3 % 11
    close(jax.jit(layer)(x, positions=positions), reference(layer, x, positions))


@pytest.mark.parametrize("causal", [True, False])
def test_bands_and_blocks_equal_the_plain_form(tiny_blocks, causal):
    mask, real = normal(7, 7) > -1, np.arange(7) >= np.array([[0], [2]])

    def attend(q, k, v, bias):
        return kernel.attention(q, k, v, mask, real, bias, None, jax.random.key(0), causal=causal, rate=0.3)

    assert_forms_agree(attend, normal(2, 4, 7, 3), *normal(2, 2, 2, 7, 3, seed=1), normal(1, 4, 1, 7))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_heads_and_time_can_be_sharded(tiny_blocks, axis_type):
    layer = randomised(lambda: nn.MultiHeadAttention(4, 4, key=0, head_dim=2, num_kv_heads=2, causal=True))
    x, call = normal(2, 8, 4), lambda layer, x: layer(x)
    with plain_forms():
        wanted = value_and_grads(call, layer, x)
    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("time", "model"), axis_types=(axis_type,) * 2)
    with jax.set_mesh(mesh):
        layer = nn.shard(layer, {"out.weight": P("model"), "*.weight": P(None, "model"), ...: P()})
        close(value_and_grads(call, layer, jax.device_put(x, P(None, "time"))), wanted)


def test_each_device_of_a_shard_map_can_hold_some_heads():
    layer, x = randomised(lambda: nn.MultiHeadAttention(8, 4, key=0, use_bias=False)), normal(3, 8)
    graphdef, weights = nn.split(layer)
    specs = {path: P("model") if path == "out.weight" else P(None, "model") for path in weights}

    @jax.shard_map(mesh=Mesh(jax.devices()[:2], "model"), in_specs=(specs,), out_specs=P())
    def parallel(weights):
        return jax.lax.psum(nn.merge(graphdef, weights)(x), "model")

    close(*jax.device_get((jax.jit(parallel)(weights), jax.jit(layer)(x))))


def test_a_fully_masked_row_gives_the_output_bias_and_finite_gradients():
    layer, mask, bias = (
        randomised(lambda: nn.MultiHeadAttention(4, 2, key=0)),
        np.ones((3, 3), bool),
        normal(3, 3),
    )
    mask[0], bias[1] = False, -np.inf
    y, grads = value_and_grads(lambda layer, x: layer(x, mask=mask, bias=bias), layer, normal(3, 4))
    close(y[:2], np.stack([layer.out.bias] * 2))
    assert all(np.isfinite(grad).all() for grad in jax.tree.leaves(grads))


def test_dropout_keeps_weights_independently_at_its_rate():
    # With equal scores and one-hot values, the output is the matrix of weights.
    zeros, values = np.zeros((2, 2, 64, 64), np.float32), np.tile(np.eye(64, dtype=np.float32), (2, 2, 1, 1))
    draws = [kernel.attention(zeros, zeros, values, rng=jax.random.key(i), rate=0.25) for i in (0, 1)]
    weights = np.reshape(draws, (2, 2, 64, 2, 64)) * 64
    close(np.unique(weights.round(4)), np.float32([0, 4 / 3]))
    centred = (weights > 0) - 0.75
    assert abs(centred.mean()) < 0.01
    for axis in range(5):
        assert abs((centred * np.roll(centred, 1, axis)).mean()) < 0.006
    # Two queries and two keys share their four seeds, which must not show.
    pairs = centred * np.roll(centred, 1, 2)
    assert abs((pairs * np.roll(pairs, 1, 4)).mean()) < 0.002


def largest_array(fn, *args):
    def sizes(jaxpr):
        yield from (var.aval.size for eqn in jaxpr.eqns for var in eqn.outvars)
        for inner in jax.extend.core.subjaxprs(jaxpr):
            yield from sizes(inner)

    return max(sizes(jax.make_jaxpr(fn)(*args).jaxpr))


@pytest.mark.parametrize("causal", [True, False])
def test_no_array_of_either_pass_grows_faster_than_the_length(causal):
    layer = randomised(lambda: nn.MultiHeadAttention(4, 2, key=0, causal=causal, dropout=0.1))
    grad = jax.grad(lambda x: nn.apply(layer, x, key_mask=x[:, 0] > 0, rng=0)[0].sum())
    short, long = (largest_array(grad, jax.ShapeDtypeStruct((time, 4), np.float32)) for time in (2048, 20480))
    assert long <= 10 * short


def test_cudnn_gets_its_layout(monkeypatch):
    """With XLA's implementation in its place, as the tests have no GPU."""
    q, (k, v) = normal(2, 1, 4, 6, 8), normal(2, 2, 1, 2, 6, 8, seed=1)
    wanted, fused, asked = kernel.attention(q, k, v, causal=True), jax.nn.dot_product_attention, []

    def stand_in(*args, implementation, **kwargs):
        asked.append(implementation)
        return fused(*args, **kwargs)

    monkeypatch.setattr(kernel, "_cudnn_applies", lambda q, k: True)
    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    close(jax.jit(lambda *args: kernel.attention.__wrapped__(*args, causal=True))(q, k, v), wanted)
    assert asked == ["cudnn"]


def test_a_block_that_recomputes_still_writes_draws_and_can_be_captured():
    block = randomised(lambda: nn.TransformerBlock(4, 2, key=0, norm=nn.BatchNorm, dropout=0.3))

    @jax.jit
    def run(block, x):
        def loss(block):
            y, seen = nn.capture(lambda block: block(x), "mlp.up")(block)
            return (y**2).sum() + seen["mlp.up"][0].sum()

        result, after = nn.pure(nn.value_and_grad(loss))(block, rng=0)
        return result, nn.state(after, nn.Buffer)

    with plain_forms():
        wanted = run(block, normal(3, 4))
    close(run(block, normal(3, 4)), wanted)


def test_gated_feed_forward_matches_numpy():
    layer = randomised(
        lambda: nn.FeedForward(3, 5, key=0, gated=True, activation=jax.nn.silu, use_bias=False)
    )
    x, w = normal(2, 3), jax.device_get(nn.state(layer))
    gate = x @ w["gate.weight"]
    close(jax.jit(layer)(x), (gate / (1 + np.exp(-gate)) * (x @ w["up.weight"])) @ w["down.weight"])


def test_sinusoids_match_their_formula_for_an_odd_width():
    angles = np.arange(4)[:, None] / 100 ** (np.arange(5) // 2 * 2 / 5)
    wanted = np.where(np.arange(5) % 2, np.cos(angles), np.sin(angles))
    close(jax.jit(nn.SinusoidalPositions(5, base=100))(normal(4, 5)), normal(4, 5) + wanted)


def test_eval_mode_traces_with_a_symbolic_batch_and_length():
    block = partial(nn.TransformerBlock, 4, 2, key=0, causal=True, rope_base=10, dropout=0.1)
    model = randomised(
        lambda: nn.Sequential(nn.LearnedPositions(8, 4, key=0), nn.SinusoidalPositions(4), block())
    )
    lstm, tokens = (
        randomised(lambda: nn.LSTM(4, 2, key=0, bidirectional=True)),
        jax.export.symbolic_shape("b, t"),
    )

    def forward(x, real):
        return lstm(nn.eval_mode(model)(x, key_mask=real), lengths=real.sum(-1))[0]

    x = jax.ShapeDtypeStruct((*tokens, 4), jnp.float32)
    with plain_forms():
        assert jax.eval_shape(forward, x, jax.ShapeDtypeStruct(tokens, bool)).shape == x.shape
