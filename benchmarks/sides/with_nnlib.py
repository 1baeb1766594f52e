"""nnlib, in the README's loop."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

import nnlib as nn
from benchmarks import spec
from benchmarks.sides.loop import ADAMW, Trainer, count, cross_entropy, threaded


class Residual(nn.Module):
    def __init__(self, body: Callable, shortcut: Callable | None) -> None:
        self.body = body
        self.shortcut = shortcut

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.body(x) + (x if self.shortcut is None else self.shortcut(x))


def build(layer: spec.Layer, keys: nn.Keys) -> Callable:
    match layer:
        case list():
            return nn.Sequential(*[build(part, keys) for part in layer])
        case spec.Residual(body, shortcut):
            return Residual(build(body, keys), shortcut and build(shortcut, keys))
        case spec.Stacked(block, depth):
            return nn.Stack([build(block, keys) for _ in range(depth)])
        case spec.Linear(inputs, outputs):
            return nn.Linear(inputs, outputs, key=keys)
        case spec.Conv(inputs, outputs, size, stride, groups):
            options = {"stride": stride, "padding": size // 2, "groups": groups, "use_bias": False}
            return nn.Conv(inputs, outputs, (size, size), key=keys, **options)
        case spec.MaxPool(size, stride, padding):
            return nn.MaxPool((size, size), stride, padding)
        case spec.GlobalMean():
            return lambda x: x.mean((1, 2))
        case spec.BatchNorm(features):
            return nn.BatchNorm(features)
        case spec.LayerNorm(features):
            return nn.LayerNorm(features)
        case spec.Dropout(rate):
            return nn.Dropout(rate)
        case spec.ReLU():
            return jax.nn.relu
        case spec.GELU():
            return nn.GELU()
        case spec.Embedding(vocabulary, features):
            return nn.Embedding(vocabulary, features, key=keys)
        case spec.Positions(length, features):
            return nn.LearnedPositions(length, features, key=keys)
        case spec.TransformerBlock(features, heads, rate):
            return nn.TransformerBlock(
                features, heads, key=keys, causal=True, dropout=rate, attention_dropout=0.0
            )
        case spec.LSTM(inputs, hidden):
            lstm = nn.freeze(nn.LSTM(inputs, hidden, key=keys), "*bias_hh")
            return nn.Sequential(lstm, lambda result: result[0])
    raise TypeError(f"no nnlib layer for {layer}")


def logits_loss(model: nn.Sequential, x: jax.Array, y: jax.Array) -> jax.Array:
    return cross_entropy(model(x), y)


def language_loss(model: nn.Sequential, x: jax.Array, y: jax.Array) -> jax.Array:
    *body, head = model
    for layer in body:
        x = layer(x)
    return nn.linear_cross_entropy(x, head.weight, y, head.bias)


def readme_loop(
    workload: spec.Workload, tx: optax.GradientTransformation = ADAMW, loss_fn: Callable | None = None
) -> Trainer:
    loss_fn = loss_fn or (language_loss if workload.y.ndim == 2 else logits_loss)

    @jax.jit(donate_argnums=0)
    def step(opt: nn.Optimizer, x: jax.Array, y: jax.Array) -> tuple[nn.Optimizer, jax.Array]:
        return opt.step(loss_fn, x, y)

    model = build(workload.model, nn.Keys(0))
    return threaded(step, nn.Optimizer(model, tx, rng=0), workload, count(nn.state(model, nn.Param)))


def logits_loop(workload: spec.Workload) -> Trainer:
    """`readme_loop` with the peers' loss, which holds all of a language model's logits."""
    return readme_loop(workload, loss_fn=logits_loss)


def from_scratch(workload: spec.Workload) -> Trainer:
    """`readme_loop`, with `fused_adamw` if the model has a `Stack`."""
    if any(isinstance(layer, spec.Stacked) for layer in workload.model):
        return readme_loop(workload, nn.fused_adamw(spec.LEARNING_RATE, weight_decay=spec.WEIGHT_DECAY))
    return readme_loop(workload)


def eager_call(workload: spec.Workload) -> Callable[[], jax.Array]:
    model, x = nn.eval_mode(build(workload.model, nn.Keys(0))), jnp.asarray(workload.x)
    return lambda: model(x)


def round_trip(workload: spec.Workload) -> Callable[[], None]:
    model = build(workload.model, nn.Keys(0))

    def run() -> None:
        nn.merge(*nn.split(model, nn.Param, ...))

    return run
