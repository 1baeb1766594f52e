"""Outputs and gradients beside PyTorch's, with random non-zero weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnlib as nn
from tests.layers.row import Row

torch = pytest.importorskip("torch")
T = torch.nn


def weight_to_torch(layer, name, array):
    if isinstance(layer, nn.Conv | nn.ConvTranspose) and name == "weight":
        return np.moveaxis(array, (-1, -2), (0, 1))
    return array.T if isinstance(layer, nn.Linear) else array


def assert_matches(layer, peer, x, *, channels_first=True, training=True):
    """Compare outputs, buffers and every gradient. `peer` may be a Sequential that pads or trims."""
    layer = Row("", lambda key: layer, ()).layer()
    layer = layer if training else nn.eval_mode(layer)
    tensors = {name.rpartition(".")[2]: value for name, value in peer.state_dict(keep_vars=True).items()}
    tensors.pop("num_batches_tracked", None)
    assert tensors.keys() == nn.state(layer).keys()
    for name, array in nn.state(layer).items():
        assert tensors[name].shape == weight_to_torch(layer, name, np.asarray(array)).shape
        tensors[name].data = torch.tensor(weight_to_torch(layer, name, np.array(array)))

    peer_x = torch.tensor(x, requires_grad=x.dtype.kind == "f")
    peer.train(training)
    peer_y = peer(peer_x.movedim(-1, 1)).movedim(1, -1) if channels_first else peer(peer_x)
    slope = np.random.default_rng(2).normal(size=peer_y.shape).astype(np.float32)
    peer_y.backward(torch.tensor(slope))

    def loss(params, x):
        y, after = nn.apply(nn.with_state(layer, params), x)
        assert y.shape == slope.shape
        return (y * slope).sum(), (y, nn.state(after, nn.Buffer))

    differentiate = jax.jit(jax.grad(loss, (0, 1), has_aux=True, allow_int=True))
    (grads, x_grad), (y, buffers) = jax.device_get(differentiate(nn.state(layer, nn.Param), x))
    pairs = {"output": (y, peer_y)}
    pairs |= {name: (value, tensors[name]) for name, value in buffers.items()}
    pairs |= {name: (weight_to_torch(layer, name, grad), tensors[name].grad) for name, grad in grads.items()}
    if peer_x.requires_grad:
        pairs["input"] = x_grad, peer_x.grad
    for name, (ours, theirs) in pairs.items():
        theirs = theirs.detach().numpy()
        scale = max(1, np.abs(np.nan_to_num(theirs, posinf=0, neginf=0)).max())
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5 * scale, err_msg=name)


def normal(*shape):
    return np.random.default_rng(1).normal(size=shape).astype(np.float32)


def ranked(name, rank):
    return getattr(T, f"{name}{rank}d")


def test_linear():
    assert_matches(nn.Linear(5, 3, key=0), T.Linear(5, 3), normal(2, 7, 5), channels_first=False)


def test_embedding_with_repeated_ids():
    ids = np.array([[0, 3, 3], [6, 0, 3]])
    assert_matches(nn.Embedding(7, 5, key=0), T.Embedding(7, 5), ids, channels_first=False)


@pytest.mark.parametrize(
    ("shape", "outputs", "size", "options"),
    [
        ((2, 11, 3), 5, (3,), {"stride": 2, "padding": 2, "dilation": 2}),
        ((2, 7, 9, 3), 5, (3, 3), {"padding": "same"}),
        ((2, 7, 9, 1), 5, (3, 2), {"padding": 1}),
        ((2, 7, 9, 6), 4, (3, 2), {"stride": (2, 3), "padding": (1, 2), "dilation": (1, 2), "groups": 2}),
        ((2, 9, 7, 10), 12, (3, 3), {"stride": 2, "padding": 1}),
        ((2, 7, 9, 5), 5, (3, 5), {"padding": "same", "groups": 5}),
        ((2, 8, 7, 4), 8, (3, 3), {"stride": 2, "padding": 1, "groups": 4}),
        ((2, 7, 5, 9), 4, (1, 1), {"stride": 2, "padding": "valid"}),
        ((2, 2, 2, 9), 4, (3, 3), {"padding": 1}),
        ((2, 5, 4, 7, 2), 3, (2, 3, 3), {"stride": (1, 2, 3), "padding": (0, 1, 1)}),
    ],
)
def test_conv(shape, outputs, size, options):
    peer = ranked("Conv", len(size))(shape[-1], outputs, size, **options)
    assert_matches(nn.Conv(shape[-1], outputs, size, key=0, **options), peer, normal(*shape))


@pytest.mark.parametrize("mode", ["circular", "reflect", "replicate"])
def test_conv_with_repeating_padding(mode):
    options = {"stride": (2, 1), "dilation": (1, 2)}
    peer = T.Conv2d(3, 4, (5, 3), padding=2, padding_mode=mode, **options)
    assert_matches(nn.Conv(3, 4, (5, 3), key=0, padding=mode, **options), peer, normal(2, 8, 7, 3))


@pytest.mark.parametrize(("padding", "pads"), [("causal", (6, 0)), ("same", (2, 3)), ([(1, 4)], (1, 4))])
def test_conv_with_uneven_padding(padding, pads):
    peer = T.Sequential(T.ZeroPad1d(pads), T.Conv1d(3, 4, 4, stride=2, dilation=2))
    layer = nn.Conv(3, 4, (4,), key=0, stride=2, dilation=2, padding=padding)
    assert_matches(layer, peer, normal(2, 10, 3))


@pytest.mark.parametrize(
    ("shape", "outputs", "size", "options"),
    [
        ((2, 5, 3), 5, (4,), {"stride": 3, "padding": 1, "output_padding": 2, "dilation": 2}),
        (
            (2, 3, 5, 6),
            4,
            (3, 2),
            {"stride": (2, 3), "padding": (1, 0), "output_padding": (1, 2), "groups": 2},
        ),
        ((2, 3, 5, 3), 3, (3, 3), {"stride": 2, "padding": 2, "groups": 3}),
        ((2, 3, 2, 3, 2), 3, (2, 3, 1), {"stride": 2, "padding": 0}),
    ],
)
def test_conv_transpose(shape, outputs, size, options):
    peer = ranked("ConvTranspose", len(size))(shape[-1], outputs, size, **options)
    assert_matches(nn.ConvTranspose(shape[-1], outputs, size, key=0, **options), peer, normal(*shape))


@pytest.mark.parametrize(("padding", "trims"), [("same", (-1, -2)), ("causal", (0, -3)), ("valid", (0, 0))])
def test_conv_transpose_with_named_padding(padding, trims):
    peer = T.Sequential(T.ConvTranspose1d(3, 4, 5, stride=2), T.ZeroPad1d(trims))
    assert_matches(nn.ConvTranspose(3, 4, (5,), key=0, stride=2, padding=padding), peer, normal(2, 5, 3))


POOLS = [((2, 11, 3), (3,), 2, 1), ((2, 7, 9, 3), (2, 2), None, 0), ((2, 7, 8, 3), (3, 3), 2, 1)]
POOLS += [((2, 5, 6, 7, 2), (2, 3, 2), (1, 2, 3), (1, 1, 0)), ((2, 9, 11, 3), (4, 3), None, 1)]


@pytest.mark.parametrize(("shape", "size", "stride", "padding"), POOLS)
def test_max_pool_with_ties(shape, size, stride, padding):
    peer = ranked("MaxPool", len(size))(size, stride, padding)
    assert_matches(nn.MaxPool(size, stride, padding), peer, normal(*shape).round())


def test_max_pool_with_dilation_nan_and_infinity():
    x = normal(2, 7, 9, 3)
    x[0, 2, 2], x[0, 4, 2], x[1, 3, 3], x[1, 4, 4] = np.nan, np.nan, np.inf, -np.inf
    assert_matches(nn.MaxPool((3, 2), 1, 1, dilation=2), T.MaxPool2d((3, 2), 1, 1, dilation=2), x)


@pytest.mark.parametrize(("shape", "size", "stride", "padding"), POOLS)
def test_avg_pool(shape, size, stride, padding):
    options = {"count_include_pad": len(size) == 2}
    peer = ranked("AvgPool", len(size))(size, stride, padding, **options)
    assert_matches(nn.AvgPool(size, stride, padding, **options), peer, normal(*shape))


@pytest.mark.parametrize(("pool", "fill"), [("MaxPool", -np.inf), ("AvgPool", 0)])
def test_pools_with_named_padding(pool, fill):
    pads = {
        "causal": T.ConstantPad1d((2, 0), fill),
        "circular": T.CircularPad1d(1),
        "reflect": T.ReflectionPad1d(1),
    }
    for padding, pad in (pads | {"same": T.ConstantPad1d((0, 1), fill)}).items():
        peer = T.Sequential(pad, ranked(pool, 1)(3, 2))
        assert_matches(getattr(nn, pool)((3,), 2, padding), peer, normal(2, 8, 3))


@pytest.mark.parametrize("pool", ["AdaptiveAvgPool", "AdaptiveMaxPool"])
@pytest.mark.parametrize(
    ("shape", "size"), [((2, 7, 6, 3), (3, 2)), ((2, 5, 4, 3), (1, 1)), ((2, 3, 2), (5,))]
)
def test_adaptive_pools_with_ties(pool, shape, size):
    assert_matches(getattr(nn, pool)(size), ranked(pool, len(size))(size), normal(*shape).round())


@pytest.mark.parametrize(
    ("shape", "ours", "theirs", "options"),
    [
        ((2, 3, 5, 3), "nearest", "nearest", {"scale_factor": (2, 3)}),
        ((2, 3, 7, 3), "nearest", "nearest", {"size": (7, 4)}),
        ((2, 3, 5, 3), "linear", "bilinear", {"scale_factor": (2, 3)}),
        ((2, 5, 3), "linear", "linear", {"size": (12,), "align_corners": True}),
        ((2, 3, 2, 5, 2), "linear", "trilinear", {"size": (4, 5, 3)}),
        ((2, 3, 5, 3), "cubic", "bicubic", {"scale_factor": (2, 2)}),
    ],
)
def test_upsample(shape, ours, theirs, options):
    assert_matches(nn.Upsample(mode=ours, **options), T.Upsample(mode=theirs, **options), normal(*shape))


@pytest.mark.parametrize("features", [7, (3, 7)])
def test_layer_norm_and_rms_norm(features):
    x = 3 + normal(2, 3, 7)
    assert_matches(nn.LayerNorm(features), T.LayerNorm(features), x, channels_first=False)
    assert_matches(nn.RMSNorm(features), T.RMSNorm(features, eps=1e-5), x, channels_first=False)


def test_group_norm_and_instance_norm():
    x = 3 + normal(2, 3, 5, 6)
    assert_matches(nn.GroupNorm(3, 6, spatial_dims=2), T.GroupNorm(3, 6), x)
    assert_matches(nn.InstanceNorm(6, spatial_dims=2), T.InstanceNorm2d(6), x)
    affine = nn.InstanceNorm(6, spatial_dims=1, use_weight=True, use_bias=True)
    assert_matches(affine, T.InstanceNorm1d(6, affine=True), x[0])


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm(training):
    assert_matches(nn.BatchNorm(6), T.BatchNorm2d(6), 3 + normal(2, 3, 5, 6), training=training)


@pytest.mark.parametrize("approximate", [False, True])
def test_gelu_from_tail_to_tail(approximate):
    x = np.float32([-1e6, -300, *np.linspace(-9, 9, 73), 300])
    peer = T.GELU("tanh" if approximate else "none")
    assert_matches(nn.GELU(approximate), peer, x, channels_first=False)
    assert abs(nn.GELU(approximate)(jnp.array(-1e6))) == 0


@pytest.mark.parametrize("features", [1, 3])
def test_prelu(features):
    assert_matches(nn.PReLU(features), T.PReLU(features), normal(2, 5, 3).round(1))


@pytest.mark.parametrize(
    ("build", "peer"),
    [
        (lambda: nn.Linear(90, 400, key=0), lambda: T.Linear(90, 400)),
        (lambda: nn.Embedding(90, 400, key=0), lambda: T.Embedding(90, 400)),
        (lambda: nn.Conv(20, 400, (9,), key=0, groups=2), lambda: T.Conv1d(20, 400, 9, groups=2)),
        (lambda: nn.ConvTranspose(10, 400, (9,), key=0), lambda: T.ConvTranspose1d(10, 400, 9)),
    ],
)
def test_initial_distributions(build, peer):
    torch.manual_seed(0)
    quantiles = [0.05, 0.25, 0.5, 0.75, 0.95]
    layer = build()
    for name, theirs in peer().state_dict().items():
        ours, theirs = np.asarray(getattr(layer, name)), theirs.numpy()
        tolerance = 8 * theirs.std() / np.sqrt(theirs.size)
        np.testing.assert_allclose(
            np.quantile(ours, quantiles), np.quantile(theirs, quantiles), atol=tolerance
        )
