"""What the golden files hold. `python -m tests.io.golden_cases` writes those that do not exist yet.

A golden file stands for the files that users have, so it is never edited or written again. A new layer gets a
new file. A new attribute of an old layer needs a default in the class body.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import nnlib as nn
from nnlib.io.dtypes import BY_NAME
from tests.io.test_descriptions import every_value
from tests.layers.table import TABLE

FOLDER = Path(__file__).parent / "golden" / "v1"
X = np.linspace(-1, 1, 8, dtype=np.float32).reshape(2, 4)


def filled(build, seed=0):
    """What `build` makes, with random floats and zero integers, and with nothing compiled."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(
        lambda x: jax.device_put(rng.uniform(0.1, 0.9, x.shape).astype(x.dtype)), jax.eval_shape(build)
    )


@jax.jit
def results(cases):
    """Each case's output, and its arrays after the call."""
    outputs = {name: nn.apply(case["layer"], *case["args"]) for name, case in cases.items()}
    return {name: (jax.tree.leaves(out), nn.state(new, nn.Buffer)) for name, (out, new) in outputs.items()}


def with_results(cases):
    cases = {name: {"layer": layer, "args": args} for name, (layer, *args) in cases.items()}
    return {"cases": cases, "results": results(cases)}


def layers():
    cases = {row.name: (nn.eval_mode(row.layer()), row.input((2,))) for row in TABLE}
    attention = filled(lambda: nn.MultiHeadAttention(4, 2, key=0, causal=True, qk_norm=True))
    cases["cache"] = nn.apply(nn.with_cache(attention, (), 4, on_full="nan"), X)[1], -X
    cases["BatchNorm-training"] = filled(lambda: nn.BatchNorm(4)), X
    for name, args in {"Mean": (X,), "Variance": (X,), "Accuracy": (X, np.int32([3, 0]))}.items():
        cases[name] = nn.apply(getattr(nn, name)(), *args)[1], *args
    return with_results(cases)


def models():
    sizes, tokens = dict(features=4, depth=1, num_heads=2, hidden=4, key=0), np.int32([1, 4, 2])
    image = np.random.default_rng(0).normal(size=(8, 8, 3)).astype(np.float32)
    return with_results(
        {
            "GPT2": (nn.eval_mode(filled(lambda: nn.models.GPT2(5, max_length=3, **sizes))), tokens),
            "Llama": (filled(lambda: nn.models.Llama(5, **sizes)), tokens),
            "ResNet": (
                nn.eval_mode(filled(lambda: nn.models.ResNet(2, depths=(1, 1), width=1, key=0))),
                image,
            ),
        }
    )


def small_model(seed):
    def build():
        stack = nn.Stack([nn.Linear(4, 4, key=0, use_bias=False) for _ in range(2)])
        return nn.Sequential(stack, nn.BatchNorm(4), nn.Linear(4, 1, key=0, param_dtype=jnp.bfloat16))

    return filled(build, seed)


def run(seed):
    """A run's state: an Optimizer with all its optional parts, and an average of its model."""
    model = small_model(seed)
    tx = nn.groups(model, {"*.bias": nn.fused_adamw(0.1), ...: optax.adamw(optax.linear_schedule(0.1, 0, 9))})
    return {
        "opt": nn.Optimizer(model, tx, rng=seed, loss_scale=True),
        "ema": nn.EMA(model, 0.5),
        "epoch": seed,
    }


@jax.jit
def step(opt, ema):
    # Gradients in float32 alone, since JAX's versions round a bfloat16 backward pass differently.
    opt = opt.update(opt.model, {path: jnp.sin(9 * x) for path, x in opt.params.items()})
    return opt, ema.update(opt.model)


def training():
    state = run(1)
    state["opt"], state["ema"] = step(state["opt"], state["ema"])
    opt, ema = step(state["opt"], state["ema"])
    return {"run": state, "after_a_step": {"params": opt.params, "average": dict(ema.average)}}


DTYPES = "bool int4 uint2 int8 uint64 float4_e2m1fn float8_e3m4 float8_e4m3fn bfloat16 float64 complex64 complex128"


def values():
    return {
        "model": every_value(),
        "dtypes": {name: np.array([[1, 0, 1]]).astype(BY_NAME[name]) for name in DTYPES.split()},
        "keys": [
            jax.random.wrap_key_data(np.uint32([1, 2] * n), impl=impl)
            for n, impl in ((1, "threefry2x32"), (2, "rbg"))
        ],
        "empty": np.zeros((0, 2), np.float32),
        "plain": (7, 0.5, "text", 2**70),
    }


if __name__ == "__main__":
    for build in layers, models, training, values:
        if not (path := FOLDER / f"{build.__name__}.safetensors").exists():
            nn.save(path, build(), metadata={"holds": build.__name__})
