"""Attention, recurrent layers and weight adapters beside their peers', forward and backward.

python -m benchmarks.layers_sequence
python -m benchmarks.layers_sequence LSTM GRU --size large
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import nnlib as nn
from benchmarks.layer_table import compiled, run
from benchmarks.layers_vision import eqx, flax_side, key, lowered, nnlib_side, nnx, random_like, rngs, torch

SEQUENCES = {"small": (8, 32, 64), "large": (4, 384, 256)}
RECURRENT = {"small": (8, 32, 64), "large": (32, 48, 256)}
VECTORS = {"small": (32, 64), "large": (1024, 512)}
HEADS, RANK, CLASSES = 4, 8, 4096

Builder = Callable[[int], Any]
"""From the number of features to a library's layer, or to a layer and a function `(layer, x)` that calls it."""


class Case(NamedTuple):
    shapes: dict[str, tuple[int, ...]]
    ours: Builder
    flax: Builder | None
    equinox: Builder | None
    """It is called on one example, under `vmap`."""
    torch: Builder | None


def first(layer: Any, x: Any) -> Any:
    return layer(x)[0]


def attention(causal: bool) -> Case:
    def equinox_call(layer: Any, x: jax.Array) -> jax.Array:
        return layer(x, x, x, mask=jnp.tri(len(x), dtype=bool) if causal else None)

    def torch_call(layer: Any, x: Any) -> Any:
        mask = torch.nn.Transformer.generate_square_subsequent_mask(x.shape[1]) if causal else None
        return layer(x, x, x, need_weights=False, attn_mask=mask, is_causal=causal)[0]

    biases = {f"use_{part}_bias": True for part in ["query", "key", "value", "output"]}
    return Case(
        SEQUENCES,
        lambda n: nn.MultiHeadAttention(n, HEADS, key=0, causal=causal),
        lambda n: (
            nnx.MultiHeadAttention(HEADS, n, decode=False, keep_rngs=False, rngs=rngs()),
            lambda layer, x: layer(x, is_causal=causal),
        ),
        lambda n: (eqx.nn.MultiheadAttention(HEADS, n, key=key(), **biases), equinox_call),
        lambda n: (torch.nn.MultiheadAttention(n, HEADS, batch_first=True), torch_call),
    )


def recurrent(name: str, flax_cell: str) -> Case:
    def scanned(cell: Any, x: jax.Array) -> jax.Array:
        def step(state: Any, x: jax.Array) -> tuple[Any, jax.Array]:
            state = cell(x, state)
            return state, jax.tree.leaves(state)[0]

        zeros = jnp.zeros(cell.hidden_size)
        return jax.lax.scan(step, (zeros, zeros) if name == "LSTM" else zeros, x)[1]

    return Case(
        RECURRENT,
        lambda n: (getattr(nn, name)(n, n, key=0), first),
        lambda n: nnx.RNN(getattr(nnx, flax_cell)(n, n, rngs=rngs())),
        None if name == "RNN" else lambda n: (getattr(eqx.nn, f"{name}Cell")(n, n, key=key()), scanned),
        lambda n: (getattr(torch.nn, name)(n, n, batch_first=True), first),
    )


def labels(x: Any) -> np.ndarray:
    return np.arange(len(x)) % CLASSES


def logits_loss(head: Any, x: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(head(x), labels(x)).mean()


def torch_linear(wrapper: str) -> Builder:
    return lambda n: getattr(torch.nn.utils.parametrizations, wrapper)(torch.nn.Linear(n, n))


CASES = {
    "MultiHeadAttention": attention(causal=False),
    "MultiHeadAttention, causal": attention(causal=True),
    "TransformerBlock": Case(
        SEQUENCES,
        lambda n: nn.TransformerBlock(n, HEADS, key=0),
        None,
        None,
        lambda n: torch.nn.TransformerEncoderLayer(
            n, HEADS, 4 * n, 0, "gelu", batch_first=True, norm_first=True
        ),
    ),
    "LSTM": recurrent("LSTM", "OptimizedLSTMCell"),
    "GRU": recurrent("GRU", "GRUCell"),
    "RNN": recurrent("RNN", "SimpleCell"),
    "Einsum": Case(
        SEQUENCES,
        lambda n: nn.Einsum("d,dhk->hk", (n, HEADS, n // HEADS), key=0),
        lambda n: nnx.Einsum("btd,dhk->bthk", (n, HEADS, n // HEADS), (HEADS, n // HEADS), rngs=rngs()),
        None,
        None,
    ),
    "LoRA": Case(
        VECTORS,
        lambda n: nn.unfreeze(
            nn.LoRA(nn.Linear(n, n, key=0), RANK, key=1)
        ),  # Every side takes every gradient.
        lambda n: nnx.LoRALinear(n, n, lora_rank=RANK, rngs=rngs()),
        None,
        None,
    ),
    "WeightNorm": Case(
        VECTORS,
        lambda n: nn.WeightNorm(nn.Linear(n, n, key=0)),
        None,
        lambda n: eqx.nn.WeightNorm(eqx.nn.Linear(n, n, key=key())),
        torch_linear("weight_norm"),
    ),
    "SpectralNorm": Case(
        VECTORS,
        lambda n: nn.SpectralNorm(nn.Linear(n, n, key=0), key=1),
        lambda n: nnx.SpectralNorm(nnx.Linear(n, n, rngs=rngs()), update_stats=True, rngs=rngs()),
        None,
        torch_linear("spectral_norm"),
    ),
    "linear_cross_entropy": Case(
        {"small": (32, 64), "large": (1024, 128)},
        lambda n: (
            nn.Linear(n, CLASSES, key=0),
            lambda head, x: nn.linear_cross_entropy(x, head.weight, labels(x), head.bias),
        ),
        lambda n: (nnx.Linear(n, CLASSES, rngs=rngs()), logits_loss),
        None,
        lambda n: (
            torch.nn.Linear(n, CLASSES),
            lambda head, x: torch.nn.functional.cross_entropy(head(x), torch.from_numpy(labels(x))),
        ),
    ),
}


class Called(nn.Module):
    def __init__(self, layer: nn.Module, call: Callable[..., Any]) -> None:
        self.layer, self.call = layer, call

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.call(self.layer, x)


def flax_called(layer: Any, call: Callable[..., Any]) -> Any:
    class Wrapper(nnx.Module):
        __init__, __call__ = Called.__init__, Called.__call__

    return Wrapper(layer, call)


def equinox_side(layer: Any, call: Callable[..., Any], x: np.ndarray) -> tuple[Any, list[Any]]:
    params, static = eqx.partition(layer, eqx.is_inexact_array)
    return lowered(
        lambda params, _, x: (jax.vmap(partial(call, eqx.combine(params, static)))(x), ()), params, (), x
    )


def torch_side(layer: Any, call: Callable[..., Any], x: np.ndarray) -> Callable[[], Any]:
    inputs = torch.tensor(x, requires_grad=True)
    slope, wanted = torch.randn_like(call(layer, inputs)), [*layer.parameters(), inputs]
    return lambda: torch.autograd.grad(call(layer, inputs), wanted, slope)


def sides(name: str, size: str) -> dict[str, Callable[[], Any]]:
    case = CASES[name]
    x = random_like(case.shapes[size])

    def built(builder: Builder) -> tuple[Any, Callable[..., Any]]:
        made = builder(x.shape[-1])
        return made if isinstance(made, tuple) else (made, operator.call)

    programs = {"nnlib": nnlib_side(Called(*built(case.ours)), x)}
    if nnx and case.flax:
        programs["Flax NNX"] = flax_side(flax_called(*built(case.flax)), x)
    if eqx and case.equinox:
        programs["Equinox"] = equinox_side(*built(case.equinox), x)
    result = compiled(programs)
    if torch and case.torch:
        result["PyTorch"] = torch_side(*built(case.torch), x)
    return result


def main() -> None:
    inputs = (
        f"Large inputs are {SEQUENCES['large']} for attention, with {HEADS} "
        f"heads, {RECURRENT['large']} for recurrent layers and {VECTORS['large']} for the adapters of a `Linear`. "
        f"Small ones are {SEQUENCES['small']} and {VECTORS['small']}. The loss has {CLASSES} classes, and the "
        "peers compute it from all the logits."
    )
    run("layers_sequence", __doc__, "Sequence layers and adapters", inputs, CASES, sides)


if __name__ == "__main__":
    main()
