"""Equinox, under `filter_jit` and in the flat-leaves loop of its tricks page.

Its layers take one example, channels first, and the batch comes from `jax.vmap`.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from benchmarks import spec
from benchmarks.sides.loop import ADAMW, Step, Trainer, count, cross_entropy, flattened, initial_key, threaded


class Residual(eqx.nn.StatefulLayer):
    body: eqx.nn.Sequential
    shortcut: eqx.nn.Sequential | None

    def __call__(
        self, x: jax.Array, state: eqx.nn.State, *, key: jax.Array
    ) -> tuple[jax.Array, eqx.nn.State]:
        y, state = self.body(x, state, key=key)
        if self.shortcut is not None:
            x, state = self.shortcut(x, state)
        return x + y, state


class PerToken(eqx.Module):
    layer: Callable

    def __call__(self, x: jax.Array, *, key: jax.Array | None) -> jax.Array:
        return jax.vmap(self.layer)(x)


class Positions(eqx.Module):
    table: jax.Array

    def __call__(self, x: jax.Array, *, key: jax.Array | None) -> jax.Array:
        return x + self.table


class Attention(eqx.Module):
    attend: eqx.nn.MultiheadAttention

    def __call__(self, x: jax.Array, *, key: jax.Array | None) -> jax.Array:
        return self.attend(x, x, x, mask=jnp.tri(len(x), dtype=bool))


class LSTM(eqx.Module):
    cell: eqx.nn.LSTMCell

    def __call__(self, x: jax.Array, *, key: jax.Array | None) -> jax.Array:
        def advance(carry: Any, x: jax.Array) -> tuple[Any, jax.Array]:
            carry = self.cell(x, carry)
            return carry, carry[0]

        zeros = jnp.zeros(self.cell.hidden_size)
        return jax.lax.scan(advance, (zeros, zeros), x)[1]


def build(layer: spec.Layer, key: jax.Array, tokens: bool = False) -> Callable:
    """With `tokens`, an example is a sequence, and the layers that take one vector are mapped over it."""
    match layer:
        case spec.Linear() | spec.LayerNorm() | spec.Embedding() if tokens:
            return PerToken(build(layer, key))
        case list():
            keys = jax.random.split(key, len(layer))
            return eqx.nn.Sequential([build(*pair, tokens) for pair in zip(layer, keys, strict=True)])
        case spec.Residual(body, shortcut):
            first, second = jax.random.split(key)
            return Residual(build(body, first, tokens), shortcut and build(shortcut, second, tokens))
        case spec.TransformerBlock():
            return build(layer.parts, key, tokens)
        case spec.Stacked(block, depth):
            return build([block] * depth, key, tokens)
        case spec.Linear(inputs, outputs):
            return eqx.nn.Linear(inputs, outputs, key=key)
        case spec.Conv(inputs, outputs, size, stride, groups):
            return eqx.nn.Conv2d(
                inputs, outputs, size, stride, size // 2, groups=groups, use_bias=False, key=key
            )
        case spec.MaxPool(size, stride, padding):
            return eqx.nn.MaxPool2d(size, stride, padding)
        case spec.GlobalMean():
            return eqx.nn.Lambda(lambda x: x.mean((1, 2)))
        case spec.BatchNorm(features):
            return eqx.nn.BatchNorm(features, "batch", momentum=0.9, mode="batch")
        case spec.LayerNorm(features):
            return eqx.nn.LayerNorm(features)
        case spec.Dropout(rate):
            return eqx.nn.Dropout(rate)
        case spec.ReLU():
            return eqx.nn.Lambda(jax.nn.relu)
        case spec.GELU():
            return eqx.nn.Lambda(lambda x: jax.nn.gelu(x, approximate=False))
        case spec.Embedding(vocabulary, features):
            return eqx.nn.Embedding(vocabulary, features, key=key)
        case spec.Positions(length, features):
            return Positions(jnp.zeros((length, features)))
        case spec.Attention(features, heads):
            biases = {f"use_{part}_bias": True for part in ["query", "key", "value", "output"]}
            return Attention(eqx.nn.MultiheadAttention(heads, features, key=key, **biases))
        case spec.LSTM(inputs, hidden):
            return LSTM(eqx.nn.LSTMCell(inputs, hidden, key=key))
    raise TypeError(f"no Equinox layer for {layer}")


def make(workload: spec.Workload) -> tuple[Callable, eqx.nn.State]:
    return eqx.nn.make_with_state(build)(workload.model, initial_key(), tokens=workload.y.ndim == 2)


def forward(
    model: Callable, state: eqx.nn.State, x: jax.Array, key: jax.Array
) -> tuple[jax.Array, eqx.nn.State]:
    def one(x: jax.Array, key: jax.Array) -> tuple[jax.Array, eqx.nn.State]:
        return model(x, state, key=key)

    return jax.vmap(one, out_axes=(0, None), axis_name="batch")(x, jax.random.split(key, len(x)))


def _start(workload: spec.Workload) -> tuple[Step, Any, spec.Workload, int]:
    model, state = make(workload)
    params = eqx.filter(model, eqx.is_inexact_array)
    if workload.x.ndim == 4:
        workload = workload._replace(x=workload.x.transpose(0, 3, 1, 2))

    def step(carry: Any, x: jax.Array, y: jax.Array) -> tuple[Any, jax.Array]:
        model, state, opt_state, key = carry
        key, dropout_key = jax.random.split(key)

        def loss_fn(model: Callable) -> tuple[jax.Array, eqx.nn.State]:
            logits, new_state = forward(model, state, x, dropout_key)
            return cross_entropy(logits, y), new_state

        (loss, state), grads = eqx.filter_value_and_grad(loss_fn, has_aux=True)(model)
        updates, opt_state = ADAMW.update(grads, opt_state, eqx.filter(model, eqx.is_inexact_array))
        return (eqx.apply_updates(model, updates), state, opt_state, key), loss

    return step, (model, state, ADAMW.init(params), jax.random.key(1)), workload, count(params)


def jit_loop(workload: spec.Workload) -> Trainer:
    step, *rest = _start(workload)
    return threaded(eqx.filter_jit(step), *rest)


def tuned_loop(workload: spec.Workload) -> Trainer:
    step, carry, *rest = _start(workload)
    arrays, static = eqx.partition(carry, eqx.is_array)

    def array_step(arrays: Any, x: jax.Array, y: jax.Array) -> tuple[Any, jax.Array]:
        carry, loss = step(eqx.combine(arrays, static), x, y)
        return eqx.filter(carry, eqx.is_array), loss

    return flattened(array_step, arrays, *rest)


def eager_call(workload: spec.Workload) -> Callable[[], jax.Array]:
    model, state = make(workload)
    model, x = eqx.nn.inference_mode(model), jnp.asarray(workload.x)

    def one(x: jax.Array) -> jax.Array:
        return model(x, state)[0]

    call = jax.vmap(one) if workload.y.ndim else one
    return lambda: call(x)


def round_trip(workload: spec.Workload) -> Callable[[], None]:
    model, _ = make(workload)

    def run() -> None:
        eqx.combine(*eqx.partition(model, eqx.is_inexact_array))

    return run
