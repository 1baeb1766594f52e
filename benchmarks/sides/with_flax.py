"""Flax NNX, under `nnx.jit` and in the functional loop of its performance guide."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx

from benchmarks import spec
from benchmarks.sides.loop import ADAMW, Trainer, count, cross_entropy, flattened


class Residual(nnx.Module):
    def __init__(self, body: Callable, shortcut: Callable | None) -> None:
        self.body = body
        self.shortcut = shortcut

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.body(x) + (x if self.shortcut is None else self.shortcut(x))


class Positions(nnx.Module):
    def __init__(self, length: int, features: int) -> None:
        self.table = nnx.Param(jnp.zeros((length, features)))

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.table[...][None]


class Attention(nnx.Module):
    def __init__(self, features: int, heads: int, rngs: nnx.Rngs) -> None:
        self.attend = nnx.MultiHeadAttention(heads, features, decode=False, keep_rngs=False, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.attend(x, is_causal=True)


def build(layer: spec.Layer, rngs: nnx.Rngs) -> Callable:
    match layer:
        case list():
            return nnx.Sequential(*[build(part, rngs) for part in layer])
        case spec.Residual(body, shortcut):
            return Residual(build(body, rngs), shortcut and build(shortcut, rngs))
        case spec.Stacked(block, depth):
            return build([block] * depth, rngs)
        case spec.Linear(inputs, outputs):
            return nnx.Linear(inputs, outputs, rngs=rngs)
        case spec.Conv(inputs, outputs, size, stride, groups):
            options = {"padding": size // 2, "feature_group_count": groups, "use_bias": False}
            return nnx.Conv(inputs, outputs, (size, size), stride, rngs=rngs, **options)
        case spec.MaxPool(size, stride, padding):
            return lambda x: nnx.max_pool(x, (size, size), (stride, stride), [(padding, padding)] * 2)
        case spec.GlobalMean():
            return lambda x: x.mean((1, 2))
        case spec.BatchNorm(features):
            return nnx.BatchNorm(features, momentum=0.9, rngs=rngs)
        case spec.LayerNorm(features):
            return nnx.LayerNorm(features, epsilon=1e-5, rngs=rngs)
        case spec.Dropout(rate):
            return nnx.Dropout(rate, rngs=rngs)
        case spec.ReLU():
            return nnx.relu
        case spec.GELU():
            return lambda x: nnx.gelu(x, approximate=False)
        case spec.Embedding(vocabulary, features):
            return nnx.Embed(vocabulary, features, rngs=rngs)
        case spec.Positions(length, features):
            return Positions(length, features)
        case spec.Attention(features, heads):
            return Attention(features, heads, rngs)
        case spec.LSTM(inputs, hidden):
            return nnx.RNN(nnx.OptimizedLSTMCell(inputs, hidden, rngs=rngs))
    raise TypeError(f"no Flax layer for {layer}")


def _start(workload: spec.Workload) -> tuple[nnx.Module, nnx.Optimizer, int]:
    model = build(workload.model, nnx.Rngs(0))
    return model, nnx.Optimizer(model, ADAMW, wrt=nnx.Param), count(nnx.state(model, nnx.Param))


def _update(model: nnx.Module, optimizer: nnx.Optimizer, x: jax.Array, y: jax.Array) -> jax.Array:
    loss, grads = nnx.value_and_grad(lambda model: cross_entropy(model(x), y))(model)
    optimizer.update(model, grads)
    return loss


def jit_loop(workload: spec.Workload) -> Trainer:
    model, optimizer, parameters = _start(workload)
    x, y = jax.device_put((workload.x, workload.y))
    step = nnx.jit(_update)
    return Trainer(lambda: step(model, optimizer, x, y), parameters)


def tuned_loop(workload: spec.Workload) -> Trainer:
    model, optimizer, parameters = _start(workload)
    graphdef, state = nnx.split((model, optimizer))

    def step(state: nnx.State, x: jax.Array, y: jax.Array) -> tuple[nnx.State, jax.Array]:
        model, optimizer = nnx.merge(graphdef, state)
        loss = _update(model, optimizer, x, y)
        return nnx.state((model, optimizer)), loss

    return flattened(step, state, workload, parameters)
