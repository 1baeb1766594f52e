"""Every layer in the contract table, and whole models."""

import jax
import numpy as np
import pytest

import nnlib as nn
from nnlib.onnx import export
from tests.layers.table import TABLE
from tests.onnx.support import Exported, normal

STRICT = {"rtol": 1e-4, "atol": 1e-4}


@pytest.mark.parametrize("row", TABLE, ids=lambda row: row.name)
def test_every_layer_exports_with_a_free_batch(row):
    layer = nn.eval_mode(row.layer())
    exported = Exported(lambda x: row.call(layer, x), row.input(), shapes="batch, ...")
    exported.check(row.input(batch=(3,), seed=2), **STRICT)


def randomised(build):
    """The model in eval mode, with random values in every array and no initialiser compiled."""
    rng = np.random.default_rng(0)

    def fill(path, leaf):
        low = 0.5 if "var" in jax.tree_util.keystr(path) else -0.5
        return jax.device_put(rng.uniform(low, low + 1, leaf.shape).astype(leaf.dtype))

    return nn.eval_mode(jax.tree.map_with_path(fill, jax.eval_shape(build)))


def tokens(*shape, below=20):
    return np.random.default_rng(0).integers(0, below, shape, np.int32)


def test_a_cnn_has_transposes_only_at_its_edges():
    def build():
        return nn.Sequential(
            nn.Conv(3, 4, (3, 3), key=0, stride=2),
            nn.BatchNorm(4),
            nn.GELU(),
            nn.MaxPool((2, 2)),
            nn.BatchNorm(4),
            nn.Conv(4, 4, (3, 3), key=0, groups=4),
            nn.GroupNorm(2, 4, spatial_dims=2),
            nn.PReLU(4),
            nn.ConvTranspose(4, 4, (3, 3), key=0, stride=2),
            nn.BatchNorm(4),
            nn.AvgPool((2, 2)),
        )

    exported = Exported(randomised(build), normal(2, 8, 8, 3), shapes="batch, height, width, _")
    exported.check(normal(1, 11, 14, 3), **STRICT)
    expected = {
        "Transpose": 2,
        "Conv": 2,
        "ConvTranspose": 1,
        "Gelu": 1,
        "MaxPool": 1,
        "AveragePool": 1,
        "PRelu": 1,
    }
    assert expected.items() <= exported.operators.items()
    assert exported.operators["BatchNormalization"] == 1  # the one with no convolution before it


def test_a_resnet_is_convolutions_and_little_else():
    model = randomised(lambda: nn.models.ResNet(5, depths=(1, 1), width=4, key=0))
    exported = Exported(model, normal(2, 16, 16, 3), shapes="batch, height, width, _")
    exported.check(normal(1, 20, 13, 3), **STRICT)
    once = dict.fromkeys(["Transpose", "MaxPool", "GlobalAveragePool", "Squeeze", "Gemm"], 1)
    assert exported.operators == {"Conv": 6, "Relu": 5, "Add": 2, **once}
    assert exported.initialisers.keys() & nn.state(model).keys() >= {"stem.layers.0.weight", "head.bias"}


def test_batch_norm_is_folded_without_a_batch_axis_and_into_a_linear():
    def build():
        conv = [nn.Conv(2, 2, (3, 3), key=0), nn.BatchNorm(2), jax.nn.relu, nn.Conv(2, 2, (1, 1), key=0)]
        return nn.Sequential(*conv, nn.Linear(2, 3, key=0), nn.BatchNorm(3))

    operators = Exported(randomised(build), normal(4, 4, 2)).check().operators
    assert operators == {
        "Conv": 2,
        "Transpose": 2,
        **dict.fromkeys(["Unsqueeze", "Relu", "Squeeze", "MatMul", "Add"], 1),
    }


def test_a_transformer_has_single_nodes_and_one_tied_table():
    model = randomised(lambda: nn.models.GPT2(20, features=8, depth=2, num_heads=2, max_length=16, key=0))
    exported = Exported(model, tokens(2, 5), shapes="batch, time").check(tokens(3, 16), **STRICT)
    assert {"LayerNormalization": 5, "Softmax": 2, "Gelu": 2}.items() <= exported.operators.items()
    assert [name for name, x in exported.initialisers.items() if x.size == 20 * 8] == ["embed.weight"]
    assert np.isnan(exported(tokens(1, 17))[0][0, -1]).all()  # beyond the longest sequence


@pytest.mark.parametrize("opset", [18, 23])
def test_the_opset_picks_the_operators(opset):
    def build():
        llama = nn.models.Llama(20, features=8, depth=1, num_heads=4, num_kv_heads=2, hidden=8, key=0)
        return nn.Sequential(llama, nn.GELU(), nn.GELU(approximate=True))

    exported = Exported(randomised(build), tokens(2, 5), shapes="batch, time", opset=opset)
    exported.check(tokens(1, 7), **STRICT)
    assert (exported.operators["RMSNormalization"], exported.operators["Gelu"]) == (
        (3, 2) if opset == 23 else (0, 0)
    )


def test_padded_attention_gives_zeros_where_nothing_is_seen():
    layer = randomised(lambda: nn.MultiHeadAttention(4, 2, key=0, causal=True))
    mask = np.array([[False, True, True], [True, True, False]])
    Exported(
        lambda x, mask: layer(x, key_mask=mask), normal(2, 3, 4), mask, shapes="batch, time, ..."
    ).check()


def test_a_stack_and_an_lstm_are_not_unrolled():
    def build():
        return nn.Sequential(
            nn.Stack([nn.TransformerBlock(4, 2, key=i) for i in range(3)]), nn.LSTM(4, 3, key=0)
        )

    exported = Exported(randomised(build), normal(2, 5, 4), shapes="batch, time, _").check(
        normal(1, 9, 4), **STRICT
    )
    assert {"Scan": 2, "Softmax": 1, "LayerNormalization": 2, "Tanh": 2}.items() <= exported.operators.items()
    assert exported.initialisers["layers.0.layers.attn.out.weight"].shape == (3, 4, 4)


def test_an_lstm_takes_lengths():
    layer = randomised(lambda: nn.LSTM(2, 3, key=0, bidirectional=True))
    exported = Exported(
        lambda x, n: layer(x, lengths=n), normal(2, 4, 2), np.int32([4, 1]), shapes=["b, t, _", "b"]
    )
    exported.check(normal(3, 5, 2), np.int32([0, 5, 2]))


@pytest.mark.hub
def test_published_gpt2_with_free_batch_and_length(tmp_path):
    pytest.importorskip("huggingface_hub")
    model = nn.models.load_pretrained("openai-community/gpt2")
    report = export(model, tmp_path / "gpt2.onnx", tokens(1, 12, below=50257), shapes=["batch, time"])
    assert report.error < 1e-4
    assert report.verified_sizes == [{"batch": 1, "time": 12}, {"batch": 2, "time": 14}]
    assert report.path.stat().st_size < 1.001 * sum(x.nbytes for x in nn.state(model).values())
    report.path.unlink()


@pytest.mark.hub
def test_published_resnet18(tmp_path):
    pytest.importorskip("huggingface_hub")
    model = nn.models.load_pretrained("timm/resnet18.a1_in1k")
    report = export(model, tmp_path / "resnet.onnx", normal(1, 224, 224, 3), shapes=["batch, ..."])
    assert report.error < 1e-4
    assert (report.operators["Conv"], report.operators["Transpose"], report.operators["Mul"]) == (20, 1, 0)
