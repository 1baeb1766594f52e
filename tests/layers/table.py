"""The one table of layers. Every contract test runs over `TABLE`."""

from functools import partial

import jax

import nnlib as nn
from tests.layers import seq_rows
from tests.layers.row import Row


def keyed(name, shape, *args, row=None, **options):
    """A row for a layer that takes a key."""
    cls = getattr(nn, name.partition("-")[0])
    return Row(name, lambda key, **types: cls(*args, key=key, **options, **types), shape, **(row or {}))


def keyless(name, shape, *args, row=None, **options):
    """A row for a layer that takes no key."""
    cls = getattr(nn, name.partition("-")[0])
    return Row(name, lambda key, **types: cls(*args, **options, **types), shape, **(row or {}))


def sequential(key, **types):
    return nn.Sequential(nn.Linear(4, 6, key=key, **types), jax.nn.relu, nn.LayerNorm(6, **types))


def stack(key, **types):
    keys = nn.Keys(key)
    return nn.Stack([nn.Linear(4, 4, key=keys, **types) for _ in range(3)])


weightless = partial(keyless, row={"typed": False})
drawing = partial(keyless, row={"typed": False, "draws": True})
IMAGE = (5, 6, 4)

TABLE = [
    keyed("Linear", (3, 4), 4, 6),
    keyed("Embedding", (3,), 10, 4, row={"ids": 10}),
    keyed("Conv", IMAGE, 4, 6, (3, 2), stride=(2, 1)),
    keyed("Conv-depthwise", (7, 4), 4, 4, (3,), groups=4, padding="causal", dilation=2),
    keyed("ConvTranspose", (3, 4), 4, 6, (3,), stride=2),
    weightless("MaxPool", IMAGE, (3, 2), 2, 1),
    weightless("AvgPool", IMAGE, (2, 2)),
    weightless("AdaptiveAvgPool", IMAGE, (2, 3)),
    weightless("AdaptiveMaxPool", IMAGE, (2, 3)),
    weightless("Upsample", (3, 4), (2,), mode="linear"),
    keyless("LayerNorm", (3, 4), 4),
    keyless("RMSNorm", (3, 4), 4),
    keyless("GroupNorm", (3, 4), 2, 4, spatial_dims=1),
    keyless("InstanceNorm", (3, 4), 4, spatial_dims=1),
    keyless("BatchNorm", (3, 4), 4, row={"mixes_batch": True}),
    drawing("Dropout", (3, 4), 0.3),
    drawing("ChannelDropout", (3, 4), 0.3, spatial_dims=1),
    drawing("StochasticDepth", (3, 4), 0.3, spatial_dims=1),
    weightless("GELU", (3, 4)),
    keyless("PReLU", (3, 4), 4),
    Row("Sequential", sequential, (4,)),
    keyed("MLP", (4,), 4, 8, 6),
    Row("Stack", stack, (4,)),
    *seq_rows.ROWS,
]

# Exported modules that map no input to an output, and have tests of their own.
NOT_LAYERS = seq_rows.NOT_LAYERS
