"""A wrong option or input raises at once, and names the layer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnlib as nn


def ones(*shape):
    return np.ones(shape, np.float32)


def conv(*args, **options):
    return nn.Conv(4, 6, *args, key=0, **options)


def conv_transpose(**options):
    return nn.ConvTranspose(4, 6, (3,), key=0, **options)


BAD_OPTIONS = [
    (lambda: nn.Linear(0, 3, key=0), "Linear: in_features must be an integer of at least 1, got 0"),
    (lambda: nn.Linear(4, 2.5, key=0), "Linear: out_features must be an integer"),
    (lambda: nn.Linear(4, 3, key=0, dtype=jnp.int8), "Linear: dtype must be a floating type"),
    (lambda: nn.Linear(4, 3, key=0, param_dtype="half-ish"), "Linear: param_dtype must be a floating type"),
    (lambda: nn.Linear(4, 3, key=0, bias_init=0.0), "Linear: an initialiser is a function"),
    (
        lambda: nn.Linear(4, 3, key=0, weight_init=lambda *_: ones(3, 4)),
        r"Linear: .* shape \(3, 4\) for \(4, 3\)",
    ),
    (lambda: conv(3), r"Conv: kernel_size must be a tuple.*\(3, 3\) for images"),
    (lambda: conv(()), "Conv: kernel_size must have one entry per spatial axis"),
    (lambda: conv((3, 3), stride=(1, 1, 1)), r"Conv: stride must have one entry per spatial axis \(2\)"),
    (lambda: conv((3,), dilation=0), "Conv: dilation must be an integer of at least 1"),
    (lambda: conv((3,), padding="SAME"), "Conv: padding must be one of 'same', 'valid'"),
    (lambda: conv((3,), padding=(1, 2)), r"Conv: padding needs .* For example: \(\(1, 2\),\)"),
    (lambda: conv((3,), padding=-1), "Conv: padding must be an integer of at least 0"),
    (lambda: conv((3,), groups=4), "Conv: groups=4 does not divide out_features=6"),
    (lambda: conv_transpose(padding="reflect"), "ConvTranspose: padding must be one of"),
    (lambda: conv_transpose(stride=2, output_padding=2), "ConvTranspose: output_padding .* below the stride"),
    (lambda: nn.MaxPool(2), "MaxPool: kernel_size must be a tuple"),
    (lambda: nn.AvgPool((2,), padding=2), "AvgPool: .* nothing but padding"),
    (lambda: nn.AdaptiveAvgPool(1), "AdaptiveAvgPool: output_size must be a tuple"),
    (lambda: nn.Upsample(), "Upsample takes exactly one of scale_factor and size"),
    (lambda: nn.Upsample((1.5,)), "Upsample: scale_factor must be an integer"),
    (lambda: nn.Upsample((2,), mode="bilinear"), "Upsample: mode must be one of 'nearest', 'linear'"),
    (lambda: nn.Upsample((2,), align_corners=True), "Upsample: align_corners needs"),
    (lambda: nn.LayerNorm(4, eps=-1), "LayerNorm: eps must be a Python number"),
    (lambda: nn.GroupNorm(3, 4, spatial_dims=1), "GroupNorm: groups=3 does not divide features=4"),
    (
        lambda: nn.InstanceNorm(4, spatial_dims=0),
        "InstanceNorm: spatial_dims must be an integer of at least 1",
    ),
    (lambda: nn.BatchNorm(4, momentum=None), r"BatchNorm: momentum must be a Python number in \[0, 1\]"),
    (lambda: nn.Dropout(10), r"Dropout: rate must be a Python number in \[0, 1\], got 10"),
    (lambda: nn.Dropout(float("nan")), "Dropout: rate"),
    (lambda: nn.GELU("none"), "GELU: approximate must be one of False, True"),
    (lambda: nn.Sequential([jax.nn.relu]), r"Sequential: layer 0 is a list.*Unpack it with \*"),
    (lambda: nn.Sequential(jax.nn.relu, nn.GELU), "Sequential: layer 1 is the class GELU"),
    (lambda: nn.MLP(4, (8, 0), 2, key=0), "MLP: hidden must be an integer"),
    (lambda: nn.MLP(4, 8, 2, key=0, activation="relu"), "MLP: activation is a str"),
]

BAD_INPUTS = [
    (lambda: nn.Linear(4, 3, key=0), ones(2, 5), r"expects shape \(\.\.\., 4\), got \(2, 5\)"),
    (lambda: nn.Linear(4, 3, key=0), ones(), "Add the missing axis"),
    (lambda: nn.Linear(4, 3, key=0), (ones(4), None), "takes an array, got a tuple"),
    (lambda: jax.tree.map(lambda w: ones(4, *w.shape), nn.Linear(4, 3, key=0)), ones(4), "through jax.vmap"),
    (lambda: nn.Embedding(4, 3, key=0), ones(2), "takes integer ids, got float32"),
    (lambda: nn.Embedding(4, 3, key=0), np.array([0, 4]), "has ids 0 to 3, got 0 to 4"),
    (lambda: nn.Embedding(4, 3, key=0), -1, "has ids 0 to 3, got -1"),
    (lambda: conv((3, 3)), ones(2, 4, 8, 8), "Features come last"),
    (lambda: conv((3, 3)), ones(8, 4), r"\(\.\.\., 2 spatial axes, 4\), got \(8, 4\)"),
    (lambda: conv((3,), padding="valid", dilation=2), ones(4, 4), r"spanning \(5,\) does not fit"),
    (lambda: nn.replace(conv((3,)), {"padding": "full"}), ones(4, 4), "padding must be one of"),
    (lambda: conv_transpose(), ones(5, 6), r"1 spatial axis, 4\), got \(5, 6\)"),
    (lambda: conv_transpose(padding=2), ones(2, 4), "trims away the whole output"),
    (lambda: nn.MaxPool((2, 2)), ones(1, 5, 3), "does not fit"),
    (lambda: nn.AdaptiveMaxPool((2, 2)), ones(5, 3), "2 spatial axes"),
    (lambda: nn.Upsample((2, 2)), ones(5, 3), "2 spatial axes"),
    (lambda: nn.LayerNorm(4), ones(4, 1), r"\(\.\.\., 4\), got \(4, 1\)"),
    (lambda: nn.LayerNorm(4), ones(4) + 1j, "takes real inputs"),
    (lambda: nn.RMSNorm((2, 4)), ones(3, 4), r"ends in \(2, 4\), got \(3, 4\)"),
    (lambda: nn.InstanceNorm(4, spatial_dims=2), ones(3, 1, 1, 4), "one value in each group"),
    (lambda: nn.BatchNorm(4), ones(1, 4), "more than one value per feature in training mode"),
    (lambda: nn.BatchNorm(4), ones(4), "more than one value per feature in training mode"),
    (lambda: nn.BatchNorm(4, axis_name="batch"), ones(2, 4), "no enclosing vmap or shard_map has that axis"),
    (lambda: nn.PReLU(4), ones(2, 3), r"\(\.\.\., 4\), got \(2, 3\)"),
    (lambda: nn.ChannelDropout(0.1, spatial_dims=2), ones(2, 3), "2 spatial axes"),
    (lambda: nn.replace(nn.Dropout(0.1), {"rate": 2}), ones(2), "rate must be"),
]


@pytest.mark.parametrize(("build", "message"), BAD_OPTIONS)
def test_bad_option(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


@pytest.mark.parametrize(("build", "x", "message"), BAD_INPUTS)
def test_bad_input_names_the_layer_and_its_path(build, x, message):
    layer = build()
    with pytest.raises((TypeError, ValueError, IndexError), match=message) as error:
        nn.apply(nn.Sequential(layer), x, rng=0)
    assert str(error.value).startswith(f"{type(layer).__name__} at 'layers.0'")


@pytest.mark.parametrize("mask", [ones(2, 3), ones(2, 3, 4) > 0, ones(3) > 0, ones(3, 2) > 0])
def test_bad_batch_norm_mask(mask):
    with pytest.raises(ValueError, match=r"BatchNorm takes a boolean mask of shape \(2, 3\)"):
        nn.apply(nn.BatchNorm(4), ones(2, 3, 4), mask=mask)
