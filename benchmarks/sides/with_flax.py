"""Flax NNX, under `nnx.jit` and in the functional loop of its performance guide."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx

from benchmarks import spec
from benchmarks.sides.loop import ADAMW, Trainer, count, cross_entropy, flattened, initial_key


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


class Scanned(nnx.Module):
    """Flax's counterpart of a `Stack`, which compiles sooner than a list."""

    def __init__(self, layer: spec.Stacked, rngs: nnx.Rngs) -> None:
        self.blocks = nnx.vmap(lambda rngs: build(layer.block, rngs))(rngs.fork(split=layer.count))

    def __call__(self, x: jax.Array) -> jax.Array:
        scan = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return scan(x, self.blocks)


def build(layer: spec.Layer, rngs: nnx.Rngs) -> Callable:
    match layer:
        case list():
            return nnx.Sequential(*[build(part, rngs) for part in layer])
        case spec.Residual(body, shortcut):
            return Residual(build(body, rngs), shortcut and build(shortcut, rngs))
        case spec.TransformerBlock():
            return build(layer.parts, rngs)
        case spec.Stacked(block, depth):
            return build([block] * depth, rngs)
        case spec.Linear(inputs, outputs):
            return nnx.Linear(inputs, outputs, rngs=rngs)
        case spec.Conv(inputs, outputs, size, stride, groups):
            options = {"padding": size // 2, "feature_group_count": groups, "use_bias": False}
            return nnx.Conv(inputs, outputs, (size, size), stride, rngs=rngs, **options)
        case spec.MaxPool(size, stride, padding):
            return lambda x: nnx.max_pool(
                x, window_shape=(size, size), strides=(stride, stride), padding=[(padding, padding)] * 2
            )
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


def make(workload: spec.Workload) -> nnx.Module:
    return build(workload.model, nnx.Rngs(0, params=initial_key()))


def _update(model: nnx.Module, optimizer: nnx.Optimizer, x: jax.Array, y: jax.Array) -> jax.Array:
    loss, grads = nnx.value_and_grad(lambda model: cross_entropy(model(x), y))(model)
    optimizer.update(model, grads)
    return loss


def jit_loop(workload: spec.Workload, model: nnx.Module | None = None) -> Trainer:
    model = model or make(workload)
    arguments = model, nnx.Optimizer(model, ADAMW, wrt=nnx.Param), *jax.device_put((workload.x, workload.y))
    step = nnx.jit(_update)
    return Trainer(
        lambda: step(*arguments), count(nnx.state(model, nnx.Param)), lambda: step.lower(*arguments)
    )


def tuned_loop(workload: spec.Workload) -> Trainer:
    model = make(workload)
    graphdef, state = nnx.split((model, nnx.Optimizer(model, ADAMW, wrt=nnx.Param)))

    def step(state: nnx.State, x: jax.Array, y: jax.Array) -> tuple[nnx.State, jax.Array]:
        model, optimizer = nnx.merge(graphdef, state)
        loss = _update(model, optimizer, x, y)
        return nnx.state((model, optimizer)), loss

    return flattened(step, state, workload, count(nnx.state(model, nnx.Param)))


def from_scratch(workload: spec.Workload) -> Trainer:
    """`jit_loop` with Flax's default keys, and a scan wherever nnlib has a `Stack`."""
    rngs = nnx.Rngs(0)
    layers = [
        (Scanned if isinstance(layer, spec.Stacked) else build)(layer, rngs) for layer in workload.model
    ]
    return jit_loop(workload, nnx.Sequential(*layers))


def eager_call(workload: spec.Workload) -> Callable[[], jax.Array]:
    model, x = make(workload), jnp.asarray(workload.x)
    model.eval()
    return lambda: model(x)


def round_trip(workload: spec.Workload) -> Callable[[], None]:
    model = make(workload)

    def run() -> None:
        nnx.merge(*nnx.split(model, nnx.Param, ...))

    return run
