"""The optimizer's update alone, on many small arrays and on a few large ones.

python -m benchmarks.update
python -m benchmarks.update --counts 10 300 --large 0
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

import nnlib as nn
from benchmarks import harness
from benchmarks.harness import Table

RATE, DECAY = 1e-3, 1e-2
SHAPES = [(32, 32), (32,), (32, 64), (64,)]
LARGE = (2048, 2048)
PASSES = 7  # the least that AdamW can do: read gradient, weight and two moments, and write the last three

Arrays = dict[str, np.ndarray]
Side = Callable[[], Any]


def looped(update: Callable[[Any, Any], Any], state: Any, grads: Arrays) -> Side:
    update, grads = jax.jit(update, donate_argnums=0), jax.device_put(grads)

    def run() -> Any:
        nonlocal state
        state = update(state, grads)
        return state

    return run


def with_nnlib(tx: optax.GradientTransformation, params: Arrays, grads: Arrays) -> Side:
    return looped(lambda opt, grads: opt.update(opt.model, grads), nn.Optimizer(params, tx), grads)


def with_optax(params: Arrays, grads: Arrays) -> Side:
    tx = optax.adamw(RATE, weight_decay=DECAY)

    def update(state: Any, grads: Any) -> Any:
        updates, new = tx.update(grads, state[1], state[0])
        return optax.apply_updates(state[0], updates), new

    params = jax.tree.map(jax.numpy.array, params)
    return looped(update, (params, tx.init(params)), grads)


def with_torch(torch: Any, params: Arrays, grads: Arrays) -> Side:
    tensors = [torch.nn.Parameter(torch.tensor(x)) for x in params.values()]
    for tensor, grad in zip(tensors, grads.values(), strict=True):
        tensor.grad = torch.tensor(grad)
    return torch.optim.AdamW(tensors, RATE, weight_decay=DECAY, fused=True).step


def builders(shapes: list[tuple[int, ...]], torch: Any) -> dict[str, Callable[[], Side]]:
    rng = np.random.default_rng(0)
    arrays = [{f"w{i}": rng.random(s, np.float32) for i, s in enumerate(shapes)} for _ in range(2)]
    sides = {
        "nnlib": lambda: with_nnlib(nn.fused_adamw(RATE, weight_decay=DECAY), *arrays),
        "nnlib, stock adamw": lambda: with_nnlib(optax.adamw(RATE, weight_decay=DECAY), *arrays),
        "optax": lambda: with_optax(*arrays),
    }
    return sides | ({"PyTorch": lambda: with_torch(torch, *arrays)} if torch else {})


def started(builders: dict[str, Callable[[], Side]]) -> tuple[dict[str, Side], harness.Row]:
    """Each side, and the seconds that it took from construction to its first finished update."""
    sides, seconds = {}, {}
    for name, build in builders.items():
        seconds[name] = [harness.time_calls(lambda: sides.setdefault(name, build())())]  # noqa: B023
    return sides, seconds


def bandwidth(count: int, torch: Any) -> harness.Row:
    """Each side's useful GB/s on large arrays, beside that of adding arrays in place."""
    sides, _ = started(builders([LARGE] * count, torch))
    ones = {f"w{i}": np.ones(LARGE, np.float32) for i in range(2 * count)}
    add = looped(lambda a, b: jax.tree.map(jax.numpy.add, a, b), jax.tree.map(jax.numpy.array, ones), ones)
    passes = dict.fromkeys(sides, PASSES) | {"a += b": 2 * 3}
    row = harness.time_sides(sides | {"a += b": add})
    return {side: [passes[side] * count * ones["w0"].nbytes / t / 1e9 for t in row[side]] for side in row}


def main(argv: list[str] | None = None) -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument(
        "--counts", nargs="*", type=int, default=[10, 300, 3000], help="numbers of small arrays"
    )
    parser.add_argument("--large", type=int, default=8, help="number of large arrays")
    options = parser.parse_args(argv)
    jax.config.update("jax_enable_compilation_cache", False)
    torch = harness.optional("torch")
    started(builders([(1,), (2,)], torch))  # Starts each library and its compiler.

    against = {"optax": ["optax"], "PyTorch": ["PyTorch"]}
    times = Table(
        "AdamW update alone",
        "One update of float32 arrays of 32 to 2,048 values, given a gradient array for each, with donation. "
        "nnlib runs `opt.update` with `nn.fused_adamw`, optax runs `optax.adamw`, and PyTorch has `fused=True`.",
        against,
    )
    firsts = Table(
        "First AdamW update", "Construction, tracing, compilation and one such update.", {"optax": ["optax"]}
    )
    for count in options.counts:
        sides, seconds = started(builders([SHAPES[i % len(SHAPES)] for i in range(count)], torch))
        times.rows[f"{count:,} arrays"], firsts.rows[f"{count:,} arrays"] = harness.time_sides(sides), seconds
    rates = Table(
        "AdamW update of large arrays",
        f"The {PASSES} passes over memory that AdamW needs, over the update's time, beside `a += b` in JAX.",
        against | {"memory": ["a += b"]},
        unit="GB/s",
        higher_is_better=True,
    )
    if options.large:
        rates.rows[f"{options.large} x {LARGE}"] = bandwidth(options.large, torch)
    harness.report("update", [table for table in (times, firsts, rates) if table.rows], save=options.save)


if __name__ == "__main__":
    main()
