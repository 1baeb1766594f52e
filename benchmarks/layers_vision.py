"""Each feed-forward layer beside its peers', forward and backward.

python -m benchmarks.layers_vision
python -m benchmarks.layers_vision Conv MaxPool --size large
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

import nnlib as nn
from benchmarks.harness import optional
from benchmarks.layer_table import compiled, run

nnx, eqx, torch = optional("flax.nnx"), optional("equinox"), optional("torch")

VECTORS = {"small": (32, 64), "large": (2048, 512)}
IMAGES = {"small": (8, 12, 12, 16), "large": (16, 32, 32, 64)}
MAPS = {"small": (8, 12, 12, 16), "large": (8, 16, 16, 64)}  # For convolutions, where peers can take seconds.
SEQUENCES = {"small": (8, 100, 16), "large": (8, 500, 64)}
VOCABULARY, RATE, GROUPS = 1000, 0.1, 8

Builder = Callable[[int], Any]
"""From the number of features to a library's layer."""


class Case(NamedTuple):
    shapes: dict[str, tuple[int, ...]]
    ours: Builder
    flax: Builder | None
    equinox: Builder | None
    torch: Builder | None


def conv(size: int, stride: int = 1, depthwise: bool = False, groups: int = 1, rank: int = 2) -> Case:
    def options(n: int) -> dict[str, int]:
        return {"stride": stride, "padding": size // 2, "groups": n if depthwise else groups}

    def flax(n: int) -> Any:
        count = options(n)["groups"]
        return nnx.Conv(
            n, n, (size,) * rank, stride, padding=size // 2, feature_group_count=count, rngs=rngs()
        )

    return Case(
        MAPS if rank == 2 else SEQUENCES,
        lambda n: nn.Conv(n, n, (size,) * rank, key=0, **options(n)),
        flax,
        lambda n: eqx.nn.Conv(rank, n, n, size, key=key(), **options(n)),
        lambda n: getattr(torch.nn, f"Conv{rank}d")(n, n, size, **options(n)),
    )


def pool(kind: str, size: int, padding: int) -> Case:
    options = {"window_shape": (size, size), "strides": (2, 2), "padding": [(padding, padding)] * 2}
    return Case(
        IMAGES,
        lambda n: getattr(nn, f"{kind}Pool")((size, size), 2, padding),
        lambda n: partial(getattr(nnx, f"{kind.lower()}_pool"), **options),
        lambda n: getattr(eqx.nn, f"{kind}Pool2d")(size, 2, padding),
        lambda n: getattr(torch.nn, f"{kind}Pool2d")(size, 2, padding),
    )


def adaptive(kind: str, size: int) -> Case:
    return Case(
        IMAGES,
        lambda n: getattr(nn, f"Adaptive{kind}Pool")((size, size)),
        None,
        lambda n: getattr(eqx.nn, f"Adaptive{kind}Pool2d")(size),
        lambda n: getattr(torch.nn, f"Adaptive{kind}Pool2d")(size),
    )


def upsample(mode: str, torch_mode: str) -> Case:
    """Neither JAX peer has the layer, so their users call `jax.image.resize`."""
    return Case(
        IMAGES,
        lambda n: nn.Upsample((2, 2), mode=mode),
        lambda n: lambda x: jax.image.resize(x, (len(x), 2 * x.shape[1], 2 * x.shape[2], n), mode),
        lambda n: lambda x: jax.image.resize(x, (n, 2 * x.shape[1], 2 * x.shape[2]), mode),
        lambda n: torch.nn.Upsample(scale_factor=2, mode=torch_mode),
    )


def key() -> jax.Array:
    return jax.random.key(0)


def rngs() -> Any:
    return nnx.Rngs(0)


CASES = {
    "Linear": Case(
        VECTORS,
        lambda n: nn.Linear(n, n, key=0),
        lambda n: nnx.Linear(n, n, rngs=rngs()),
        lambda n: eqx.nn.Linear(n, n, key=key()),
        lambda n: torch.nn.Linear(n, n),
    ),
    "Embedding": Case(
        VECTORS,
        lambda n: nn.Embedding(VOCABULARY, n, key=0),
        lambda n: nnx.Embed(VOCABULARY, n, rngs=rngs()),
        lambda n: eqx.nn.Embedding(VOCABULARY, n, key=key()),
        lambda n: torch.nn.Embedding(VOCABULARY, n),
    ),
    "Conv 3x3": conv(3),
    "Conv 3x3, stride 2": conv(3, stride=2),
    "Conv 1x1": conv(1),
    "Conv 3x3, depthwise": conv(3, depthwise=True),
    "Conv 3x3, 4 groups": conv(3, groups=4),
    "Conv 5, one axis": conv(5, rank=1),
    "ConvTranspose 4x4, stride 2": Case(
        MAPS,
        lambda n: nn.ConvTranspose(n, n // 2, (4, 4), stride=2, key=0),
        lambda n: nnx.ConvTranspose(n, n // 2, (4, 4), 2, rngs=rngs()),
        lambda n: eqx.nn.ConvTranspose2d(n, n // 2, 4, 2, padding=1, key=key()),
        lambda n: torch.nn.ConvTranspose2d(n, n // 2, 4, 2, 1),
    ),
    "MaxPool 2x2": pool("Max", 2, 0),
    "MaxPool 3x3, stride 2": pool("Max", 3, 1),
    "AvgPool 2x2": pool("Avg", 2, 0),
    "AvgPool 3x3, stride 2": pool("Avg", 3, 1),
    "AdaptiveAvgPool to 1x1": adaptive("Avg", 1),
    "AdaptiveAvgPool to 7x7": adaptive("Avg", 7),
    "AdaptiveMaxPool to 4x4": adaptive("Max", 4),
    "Upsample nearest": upsample("nearest", "nearest"),
    "Upsample linear": upsample("linear", "bilinear"),
    "LayerNorm": Case(
        VECTORS,
        nn.LayerNorm,
        lambda n: nnx.LayerNorm(n, rngs=rngs()),
        lambda n: eqx.nn.LayerNorm(n),
        lambda n: torch.nn.LayerNorm(n),
    ),
    "RMSNorm": Case(
        VECTORS,
        nn.RMSNorm,
        lambda n: nnx.RMSNorm(n, rngs=rngs()),
        lambda n: eqx.nn.RMSNorm(n, use_bias=False),
        lambda n: torch.nn.RMSNorm(n),
    ),
    "GroupNorm": Case(
        IMAGES,
        lambda n: nn.GroupNorm(GROUPS, n, spatial_dims=2),
        lambda n: nnx.GroupNorm(n, GROUPS, rngs=rngs()),
        lambda n: eqx.nn.GroupNorm(GROUPS, n),
        lambda n: torch.nn.GroupNorm(GROUPS, n),
    ),
    "InstanceNorm": Case(
        IMAGES,
        lambda n: nn.InstanceNorm(n, spatial_dims=2),
        lambda n: nnx.InstanceNorm(n, use_bias=False, use_scale=False, rngs=rngs()),
        lambda n: eqx.nn.GroupNorm(n, channelwise_affine=False),
        lambda n: torch.nn.InstanceNorm2d(n),
    ),
    "BatchNorm": Case(
        IMAGES,
        nn.BatchNorm,
        lambda n: nnx.BatchNorm(n, rngs=rngs()),
        lambda n: eqx.nn.BatchNorm(n, "batch", mode="batch"),
        lambda n: torch.nn.BatchNorm2d(n),
    ),
    "Dropout": Case(
        VECTORS,
        lambda n: nn.Dropout(RATE),
        lambda n: nnx.Dropout(RATE, rngs=rngs()),
        lambda n: eqx.nn.Dropout(RATE),
        lambda n: torch.nn.Dropout(RATE),
    ),
    "ChannelDropout": Case(
        IMAGES,
        lambda n: nn.ChannelDropout(RATE, spatial_dims=2),
        lambda n: nnx.Dropout(RATE, broadcast_dims=(1, 2), rngs=rngs()),
        None,
        lambda n: torch.nn.Dropout2d(RATE),
    ),
    "StochasticDepth": Case(
        IMAGES,
        lambda n: nn.StochasticDepth(RATE, spatial_dims=2),
        lambda n: nnx.Dropout(RATE, broadcast_dims=(1, 2, 3), rngs=rngs()),
        None,
        None,
    ),
    "GELU": Case(
        VECTORS,
        lambda n: nn.GELU(),
        lambda n: partial(nnx.gelu, approximate=False),
        None,
        lambda n: torch.nn.GELU(),
    ),
    "PReLU": Case(
        VECTORS,
        lambda n: nn.PReLU(),
        lambda n: nnx.PReLU(),
        lambda n: eqx.nn.PReLU(),
        lambda n: torch.nn.PReLU(),
    ),
}


def random_like(shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def lowered(forward: Callable[..., Any], params: Any, state: Any, x: np.ndarray) -> tuple[Any, list[Any]]:
    """`forward(params, state, x) -> (y, state)` and its gradients on flat leaves, and the leaves to call it on."""
    slope = random_like(jax.eval_shape(forward, params, state, x)[0].shape)
    leaves, treedef = jax.tree.flatten(jax.device_put((params, state, x, slope)))

    def both_passes(*leaves: jax.Array) -> list[jax.Array]:
        params, state, x, slope = jax.tree.unflatten(treedef, leaves)
        y, pull_back, state = jax.vjp(lambda params, x: forward(params, state, x), params, x, has_aux=True)
        return jax.tree.leaves((y, state, pull_back(slope)[: 1 if x.dtype.kind == "i" else 2]))

    return jax.jit(both_passes).lower(*leaves), leaves


def nnlib_side(layer: nn.Module, x: np.ndarray) -> tuple[Any, list[Any]]:
    def forward(params: Any, state: Any, x: jax.Array) -> Any:
        y, after = nn.apply(nn.with_state(layer, params, state[0]), x, rng=state[1])
        return y, nn.state(after, nn.Buffer)

    return lowered(forward, nn.state(layer, nn.Param), (nn.state(layer, nn.Buffer), key()), x)


def flax_side(layer: Any, x: np.ndarray) -> tuple[Any, list[Any]]:
    if not isinstance(layer, nnx.Module):
        return lowered(lambda params, state, x: (layer(x), ()), (), (), x)
    graphdef, params, rest = nnx.split(layer, nnx.Param, ...)

    def forward(params: Any, state: Any, x: jax.Array) -> Any:
        merged = nnx.merge(graphdef, params, state, copy=True)
        return merged(x), nnx.state(merged, nnx.BatchStat)

    return lowered(forward, params, rest, x)


def equinox_side(layer: Any, x: np.ndarray) -> tuple[Any, list[Any]]:
    """One example at a time under `vmap`, channels first."""
    stateful, draws = isinstance(layer, eqx.nn.BatchNorm), isinstance(layer, eqx.nn.Dropout)
    state = eqx.nn.State(layer) if stateful else key() if draws else ()
    params, static = eqx.partition(eqx.nn.delete_init_state(layer), eqx.is_inexact_array)

    def forward(params: Any, state: Any, x: jax.Array) -> Any:
        merged = eqx.combine(params, static)
        if stateful:
            return jax.vmap(merged, (0, None), (0, None), "batch")(x, state)
        return merged(x, key=state) if draws else jax.vmap(merged)(x), ()

    return lowered(forward, params, state, np.ascontiguousarray(np.moveaxis(x, -1, 1)) if x.ndim > 2 else x)


def torch_side(layer: Any, x: np.ndarray) -> Callable[[], Any]:
    """Eager, with images in the channels-last memory format."""
    inputs = torch.tensor(x).movedim(-1, 1) if x.ndim > 2 else torch.tensor(x)
    layer = layer.to(memory_format=torch.channels_last)
    wanted = [*layer.parameters(), *([inputs.requires_grad_()] if inputs.is_floating_point() else [])]
    slope = torch.randn_like(layer(inputs))
    return lambda: torch.autograd.grad(layer(inputs), wanted, slope)


def sides(name: str, size: str) -> dict[str, Callable[[], Any]]:
    case = CASES[name]
    *batch, features = shape = case.shapes[size]
    is_lookup = name == "Embedding"
    x = (
        np.random.default_rng(0).integers(VOCABULARY, size=batch, dtype=np.int32)
        if is_lookup
        else random_like(shape)
    )
    programs = {"nnlib": nnlib_side(case.ours(features), x)}
    if nnx and case.flax:
        programs["Flax NNX"] = flax_side(case.flax(features), x)
    if eqx and case.equinox:
        programs["Equinox"] = equinox_side(case.equinox(features), x)
    result = compiled(programs)
    if torch and case.torch:
        result["PyTorch"] = torch_side(case.torch(features), x)
    return result


def main() -> None:
    inputs = (
        f"Large inputs are vectors {VECTORS['large']}, images "
        f"{IMAGES['large']}, and for convolutions {MAPS['large']} or {SEQUENCES['large']}. Small ones are "
        f"{VECTORS['small']}, {IMAGES['small']} and {SEQUENCES['small']}. To upsample, the JAX peers call "
        "`jax.image.resize`."
    )
    run("layers_vision", __doc__, "Feed-forward layers", inputs, CASES, sides)


if __name__ == "__main__":
    main()
