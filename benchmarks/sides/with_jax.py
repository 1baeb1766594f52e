"""Hand-written JAX with optax: a dict of arrays, and each layer in its usual form."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from benchmarks import spec
from benchmarks.sides.loop import ADAMW, Trainer, count, cross_entropy, flattened

Arrays = dict[str, jax.Array]


class Pass:
    """One forward pass. It makes the parameters and statistics that it does not find."""

    def __init__(self, params: Arrays, stats: Arrays, key: jax.Array) -> None:
        self.params, self.stats, self.key = dict(params), dict(stats), key
        self.rng = np.random.default_rng(0)

    def param(self, path: str, *shape: int, fill: float | None = None) -> jax.Array:
        if path not in self.params:
            bound = np.prod(shape[:-1]) ** -0.5
            values = self.rng.uniform(-bound, bound, shape) if fill is None else np.full(shape, fill)
            self.params[path] = values.astype(np.float32)
        return self.params[path]

    def vector(self, x: jax.Array, path: str, fill: float = 0.0) -> jax.Array:
        """A parameter with one value per feature of `x`, shaped to broadcast against it."""
        return lax.expand_dims(self.param(path, x.shape[-1], fill=fill), range(x.ndim - 1))

    def linear(self, x: jax.Array, path: str, outputs: int) -> jax.Array:
        x = x @ self.param(f"{path}.weight", x.shape[-1], outputs)
        return x + self.vector(x, f"{path}.bias")

    def normalize(self, x: jax.Array, path: str, axes: tuple[int, ...]) -> tuple[jax.Array, ...]:
        mean, var = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
        scale = lax.rsqrt(var + 1e-5) * self.vector(x, f"{path}.weight", 1.0)
        return (x - mean) * scale + self.vector(x, f"{path}.bias"), mean, var

    def lstm(self, x: jax.Array, path: str, hidden: int) -> jax.Array:
        recurrent = self.param(f"{path}.recurrent", hidden, 4 * hidden)

        def advance(carry: Any, projected: jax.Array) -> tuple[Any, jax.Array]:
            h, c = carry
            i, f, g, o = jnp.split(projected + h @ recurrent, 4, axis=-1)
            c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        zeros = jnp.zeros((len(x), hidden))
        return lax.scan(advance, (zeros, zeros), self.linear(x.swapaxes(0, 1), path, 4 * hidden))[1].swapaxes(
            0, 1
        )

    def __call__(self, layer: spec.Layer, x: jax.Array, path: str = "") -> jax.Array:
        match layer:
            case list():
                for index, part in enumerate(layer):
                    x = self(part, x, f"{path}.{index}")
                return x
            case spec.Residual(body, shortcut):
                return self(body, x, f"{path}.body") + self(shortcut or [], x, f"{path}.shortcut")
            case spec.TransformerBlock():
                return self(layer.parts, x, path)
            case spec.Stacked(block, depth):
                return self([block] * depth, x, path)
            case spec.Linear(_, outputs):
                return self.linear(x, path, outputs)
            case spec.Conv(inputs, outputs, size, stride, groups):
                weight = self.param(path, size, size, inputs // groups, outputs)
                options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": groups}
                return lax.conv_general_dilated(x, weight, [stride] * 2, [(size // 2,) * 2] * 2, **options)
            case spec.MaxPool(size, stride, padding):
                pads = [(0, 0), (padding, padding), (padding, padding), (0, 0)]
                return lax.reduce_window(
                    x, -np.inf, lax.max, (1, size, size, 1), (1, stride, stride, 1), pads
                )
            case spec.GlobalMean():
                return x.mean((1, 2))
            case spec.BatchNorm():
                x, mean, var = self.normalize(x, path, (0, 1, 2))
                for name, value in [(f"{path}.mean", mean), (f"{path}.var", var)]:
                    self.stats[name] = 0.9 * self.stats.get(name, value) + 0.1 * value
                return x
            case spec.LayerNorm():
                return self.normalize(x, path, (-1,))[0]
            case spec.Dropout(rate):
                self.key, key = jax.random.split(self.key)
                return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)
            case spec.ReLU():
                return jax.nn.relu(x)
            case spec.GELU():
                return jax.nn.gelu(x, approximate=False)
            case spec.Embedding(vocabulary, features):
                return jnp.take(self.param(path, vocabulary, features), x, axis=0)
            case spec.Positions(length, features):
                return x + self.param(path, length, features, fill=0.0)[None]
            case spec.Attention(features, heads):
                qkv = self.linear(x, f"{path}.qkv", 3 * features).reshape(*x.shape[:2], 3, heads, -1)
                attended = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2), is_causal=True)
                return self.linear(attended.reshape(x.shape), f"{path}.out", features)
            case spec.LSTM(_, hidden):
                return self.lstm(x, path, hidden)
        raise TypeError(f"no JAX form for {layer}")


def initialize(workload: spec.Workload) -> tuple[Arrays, Arrays]:
    """The parameters and the running statistics, from a pass that computes nothing."""
    params = {}

    def trace(x: jax.Array) -> Arrays:
        run = Pass({}, {}, jax.random.key(0))
        run(workload.model, x)
        params.update(run.params)
        return run.stats

    shapes = jax.eval_shape(trace, workload.x)
    return jax.device_put((params, {path: np.zeros(s.shape, s.dtype) for path, s in shapes.items()}))


def tuned_loop(workload: spec.Workload) -> Trainer:
    def step(carry: Any, x: jax.Array, y: jax.Array) -> tuple[Any, jax.Array]:
        params, stats, opt_state, key = carry

        def loss_fn(params: Arrays) -> tuple[jax.Array, tuple[Arrays, jax.Array]]:
            run = Pass(params, stats, key)
            return cross_entropy(run(workload.model, x), y), (run.stats, run.key)

        (loss, (stats, key)), grads = jax.value_and_grad(loss_fn, has_aux=True)(params)
        updates, opt_state = ADAMW.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), stats, opt_state, key), loss

    params, stats = initialize(workload)
    return flattened(step, (params, stats, ADAMW.init(params), jax.random.key(1)), workload, count(params))
