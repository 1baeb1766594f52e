import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnlib as nn
from tests.io.helpers import Dense, Holder, assert_identical


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def randomised(torch, module):
    torch.manual_seed(0)
    for x in module.state_dict().values():
        if x.is_floating_point():
            x.uniform_(-0.6, 0.6)
    for name, x in module.named_buffers():
        if name.endswith("running_var"):
            x.abs_().add_(0.1)
    return module.eval()


def call(layer, x):
    return layer(x)


def channels_first(layer, x):
    return layer(x.movedim(-1, 1)).movedim(1, -1)


def first(layer, x):
    return layer(x)[0]


def attend(layer, x):
    return layer(x, x, x)[0]


def with_context(layer, x):
    return layer(x, x[:, 1:])


def narrow_context(layer, x):
    context = x[:, 1:, :3]
    return layer(x, context) if isinstance(layer, nn.Module) else layer(x, context, context)[0]


def conv():
    return nn.Conv(4, 4, (3, 3), key=0)


SEQUENCE, IMAGE = (2, 5, 4), (2, 5, 6, 4)
POST_NORM = {"key": 0, "pre_norm": False, "activation": jax.nn.relu}
# Sizes are equal wherever they can be, since there a missing transpose would pass every check of shapes.
PAIRS = {
    "Linear": (lambda: nn.Linear(4, 4, key=0), lambda t: t.Linear(4, 4), SEQUENCE, call, call),
    "Conv1d": (
        lambda: nn.Conv(4, 4, (4,), key=0, padding=1),
        lambda t: t.Conv1d(4, 4, 4, padding=1),
        SEQUENCE,
        call,
        channels_first,
    ),
    "Conv2d": (
        lambda: nn.Conv(4, 6, (3, 3), key=0, groups=2),
        lambda t: t.Conv2d(4, 6, 3, padding=1, groups=2),
        IMAGE,
        call,
        channels_first,
    ),
    "Conv3d": (
        lambda: nn.Conv(2, 2, (2, 2, 2), key=0, padding=0),
        lambda t: t.Conv3d(2, 2, 2),
        (1, 3, 3, 3, 2),
        call,
        channels_first,
    ),
    "ConvTranspose2d": (
        lambda: nn.ConvTranspose(4, 6, (3, 3), key=0, stride=2, padding=1, groups=2),
        lambda t: t.ConvTranspose2d(4, 6, 3, 2, 1, groups=2),
        IMAGE,
        call,
        channels_first,
    ),
    "LayerNorm": (lambda: nn.LayerNorm((5, 4)), lambda t: t.LayerNorm((5, 4)), SEQUENCE, call, call),
    "RMSNorm": (lambda: nn.RMSNorm(4), lambda t: t.RMSNorm(4, eps=1e-5), SEQUENCE, call, call),
    "GroupNorm": (
        lambda: nn.GroupNorm(2, 4, spatial_dims=2),
        lambda t: t.GroupNorm(2, 4),
        IMAGE,
        call,
        channels_first,
    ),
    "InstanceNorm": (
        lambda: nn.InstanceNorm(4, spatial_dims=2, use_weight=True, use_bias=True),
        lambda t: t.InstanceNorm2d(4, affine=True),
        IMAGE,
        call,
        channels_first,
    ),
    "BatchNorm": (lambda: nn.BatchNorm(4), lambda t: t.BatchNorm2d(4), IMAGE, call, channels_first),
    "PReLU": (lambda: nn.PReLU(4), lambda t: t.PReLU(4), IMAGE, call, channels_first),
    "Attention": (
        lambda: nn.MultiHeadAttention(4, 2, key=0),
        lambda t: t.MultiheadAttention(4, 2, batch_first=True),
        SEQUENCE,
        call,
        attend,
    ),
    "Attention-kdim": (
        lambda: nn.MultiHeadAttention(4, 2, key=0, context_features=3),
        lambda t: t.MultiheadAttention(4, 2, kdim=3, vdim=3, batch_first=True),
        SEQUENCE,
        narrow_context,
        narrow_context,
    ),
    "Encoder": (
        lambda: nn.TransformerBlock(4, 2, 4, **POST_NORM),
        lambda t: t.TransformerEncoderLayer(4, 2, 4, batch_first=True),
        SEQUENCE,
        call,
        call,
    ),
    "Decoder": (
        lambda: nn.TransformerBlock(4, 2, 4, cross_attention=True, **POST_NORM),
        lambda t: t.TransformerDecoderLayer(4, 2, 4, batch_first=True),
        SEQUENCE,
        with_context,
        with_context,
    ),
    "Stack": (
        lambda: nn.Stack([nn.TransformerBlock(4, 2, 4, **POST_NORM) for _ in range(2)]),
        lambda t: t.TransformerEncoder(t.TransformerEncoderLayer(4, 2, 4, batch_first=True), 2),
        SEQUENCE,
        call,
        call,
    ),
    "Stacks": (
        lambda: nn.Stack(
            [
                nn.Stack([nn.Sequential(nn.Linear(4, 4, key=0), jnp.tanh, nn.BatchNorm(4)) for _ in range(3)])
                for _ in range(2)
            ]
        ),
        lambda t: t.Sequential(
            *(
                t.Sequential(*(t.Sequential(t.Linear(4, 4), t.Tanh(), t.BatchNorm1d(4)) for _ in range(3)))
                for _ in range(2)
            )
        ),
        (2, 4),
        call,
        call,
    ),
    "LSTM": (
        lambda: nn.LSTM(4, 1, key=0, bidirectional=True),
        lambda t: t.LSTM(4, 1, batch_first=True, bidirectional=True),
        SEQUENCE,
        first,
        first,
    ),
    "GRU": (lambda: nn.GRU(4, 3, key=0), lambda t: t.GRU(4, 3, batch_first=True), SEQUENCE, first, first),
    "RNN": (lambda: nn.RNN(4, 4, key=0), lambda t: t.RNN(4, 4, batch_first=True), SEQUENCE, first, first),
    "WeightNorm": (
        lambda: nn.WeightNorm(conv()),
        lambda t: t.utils.parametrizations.weight_norm(t.Conv2d(4, 4, 3, padding=1)),
        IMAGE,
        call,
        channels_first,
    ),
    "SpectralNorm": (
        lambda: nn.SpectralNorm(conv(), key=0),
        lambda t: t.utils.parametrizations.spectral_norm(t.Conv2d(4, 4, 3, padding=1)),
        IMAGE,
        call,
        channels_first,
    ),
    "SpectralNorm-hook": (
        lambda: nn.SpectralNorm(nn.ConvTranspose(4, 4, (3,), key=0, padding=0), key=0),
        lambda t: t.utils.spectral_norm(t.ConvTranspose1d(4, 4, 3)),
        SEQUENCE,
        call,
        channels_first,
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_an_imported_layer_computes_what_pytorch_does(torch, name):
    build, build_theirs, shape, run, run_theirs = PAIRS[name]
    theirs = randomised(torch, build_theirs(torch.nn))
    ours = nn.eval_mode(nn.from_torch(jax.eval_shape(build), theirs.state_dict()))
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    expected = run_theirs(theirs, torch.from_numpy(x)).detach()
    np.testing.assert_allclose(jax.jit(run)(ours, x), expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell", "RNNCell", "Embedding"])
def test_cells_are_transposed_and_tables_are_not(torch, name):
    theirs = randomised(torch, getattr(torch.nn, name)(4, 4)).state_dict()
    ours = nn.from_torch(jax.eval_shape(lambda: getattr(nn, name)(4, 4, key=0)), theirs)
    assert_identical(
        nn.state(ours), {k: x.numpy() if name == "Embedding" else x.numpy().T for k, x in theirs.items()}
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float64"])
def test_tensors_of_any_precision_are_copied_into_the_models_dtype(torch, dtype):
    theirs = randomised(torch, torch.nn.Linear(16, 16)).to(getattr(torch, dtype))
    expected = theirs.weight.detach().float().numpy().T.copy(), theirs.bias.detach().float().numpy().copy()
    ours = nn.from_torch(linear(16, 16), dict(theirs.named_parameters()))
    theirs.bias.data.zero_()
    assert_identical((ours.weight, ours.bias), expected)


def test_a_weight_norm_along_another_axis_is_refused(torch):
    theirs = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2), dim=1)
    with pytest.raises(ValueError, match=r"original0 is float32\[1,2\], which cannot give float32\[2\]"):
        nn.from_torch(jax.eval_shape(lambda: nn.WeightNorm(nn.Linear(2, 2, key=0))), theirs.state_dict())


def test_a_meta_tensor_is_refused(torch):
    with pytest.raises(ValueError, match="weight is a meta, quantized or sparse tensor"):
        nn.from_torch(linear(2, 2), torch.nn.Linear(2, 2, device="meta").state_dict())


def linear(*sizes, **options):
    return jax.eval_shape(lambda: nn.Linear(*sizes, key=0, **options))


def weights(prefix, seed=0):
    return {prefix + path: np.asarray(x) for path, x in nn.state(Dense(seed)).items()}


@pytest.mark.parametrize(
    "prefix", ["", "module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module.module."]
)
def test_wrappers_prefixes_are_dropped_and_an_attribute_called_module_is_not(prefix):
    for name in "fc", "module":
        model = nn.from_torch(Holder(**{name: Dense(1)}), weights(f"{prefix}{name}._orig_mod."))
        assert_identical(model, Holder(**{name: Dense(0)}))


def test_renaming_takes_whole_parts_in_one_pass():
    given = weights("net.a.", 0) | weights("net.b.", 1) | weights("net.aa.", 2) | weights("head.", 3)
    like, rename = Holder(a=Dense(9), b=Dense(9), aa=Dense(9)), {"net": "", "a": "b", "b": "a", "head": None}
    assert_identical(nn.from_torch(like, given, rename=rename), Holder(a=Dense(1), b=Dense(0), aa=Dense(2)))
    assert_identical(
        nn.from_torch(Dense(9), given, rename=lambda k: k[5:] if "head" in k else None), Dense(3)
    )
    with pytest.raises(ValueError, match=r"rename both 'net.a.weight' and 'net.b.weight' to 'net.b.weight'"):
        nn.from_torch(like, given, rename={"a": "b"})


def test_every_fault_is_listed_at_once():
    model = Holder(a=linear(2, 3), b=nn.Sequential(linear(2, 3, use_bias=False)), n=np.zeros(1, np.int32))
    given = weights("a.") | {"old.bias": np.ones(1), "c": np.ones(1), "n": np.array([2**40])}
    with pytest.raises(ValueError, match="does not fit the model") as error:
        nn.from_torch(model, given, rename={"old": "new"})
    assert str(error.value).splitlines()[1:] == [
        "  missing (1): b.0.weight (for b.layers.0.weight)",
        "  extra (2): old.bias (as new.bias), c",
        "  mismatched (2): ",
        "    a.weight: a.weight is float32[2,3], which gives float32[3,2], not float32[2,3]",
        "    n: n has values too large for int32",
    ]
    with pytest.raises(TypeError, match=r"Pass torch_model.state_dict\(\)"):
        nn.from_torch(model, object())
    with pytest.raises(ValueError, match="weight has values too large for float16"):
        nn.from_torch(linear(1, 1, use_bias=False, param_dtype=jnp.float16), {"weight": np.full((1, 1), 1e6)})
    with pytest.raises(ValueError, match=r"extra \(2\): model, epoch"):
        nn.from_torch(Dense(0), {"model": weights(""), "epoch": 1})


def test_tied_weights_may_come_under_any_name_but_must_agree():
    blank, full = Dense(1), Dense(0)
    for given in weights("b."), weights("a.") | weights("b."):
        assert_identical(nn.from_torch(Holder(a=blank, b=blank), given), Holder(a=full, b=full))
    with pytest.raises(ValueError, match=r"one array here, but a.weight and b.weight differ"):
        nn.from_torch(Holder(a=blank, b=blank), weights("a.") | weights("b.", 2))
