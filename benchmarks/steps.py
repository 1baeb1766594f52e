"""Whole AdamW training steps of nnlib and its peers.

python -m benchmarks                                    # everything
python -m benchmarks cnn lstm --size small --sides nnlib torch
python -m benchmarks transformer --size small --set length=512 batch=2
"""

import argparse
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import jax
import numpy as np

from benchmarks import chart, harness, sides, targets, workloads
from benchmarks.harness import Row, Table
from benchmarks.sides.loop import Trainer
from benchmarks.spec import Workload

SIDES = ["nnlib", "flax", "equinox", "jax", "torch", "nnx.jit", "filter_jit"]
AGAINST = {
    "tuned NNX, Equinox": ["NNX tuned", "Equinox tuned"],
    "plain JAX": ["plain JAX"],
    "PyTorch": ["PyTorch"],
    "nnx.jit": ["nnx.jit"],
}


def train(
    workload: Workload,
    loops: Mapping[str, Callable[[Workload], Trainer]],
    seconds: float,
    rounds: int,
    beside: Mapping[str, Callable[[], jax.Array]],
) -> Row:
    """Time each side's step, in turns with those of `beside`, and check that it did the same job."""
    trainers = sides.prepare(workload, loops)
    counts = {side: trainer.parameters for side, trainer in trainers.items()}
    if len(set(counts.values())) > 1:
        raise AssertionError(f"The sides train different numbers of parameters: {counts}")

    steps = {side: trainer.step for side, trainer in trainers.items()}
    first = {side: float(step()) for side, step in steps.items()}
    row = harness.time_sides({**steps, **beside}, seconds=seconds, rounds=rounds)
    for side, step in steps.items():
        last = min(float(step()) for _ in range(3))  # Adam's loss may spike for a step.
        if not last < first[side]:
            raise AssertionError(f"{side} did not learn: its loss went from {first[side]:.3f} to {last:.3f}")
    return row


def matmul(size: int) -> tuple[Callable[[], jax.Array], int]:
    """A square float32 matrix product in JAX, and its floating-point operations."""
    a, b = jax.device_put(list(np.random.default_rng(0).random((2, size, size), np.float32)))
    product = jax.jit(jax.numpy.matmul)
    return lambda: product(a, b), 2 * size**3


def measure(options: argparse.Namespace) -> list[Table]:
    times = Table("Training step", "Time for one AdamW step on one batch, in float32.", AGAINST)
    rates = Table(
        "Share of the matmul rate",
        "The operations in a step's matrix products over the step's time, beside the rate of one "
        f"{options.matmul} x {options.matmul} product in JAX, timed in the same rounds.",
        against={"matmul": ["matmul"]},
        unit="GFLOP/s",
        higher_is_better=True,
    )
    loops = sides.loops(options.sides)
    product, product_flops = matmul(options.matmul)
    for case, workload in selected(options):
        print(f"{case} ...", file=sys.stderr, flush=True)
        row = train(
            workload, loops, options.seconds, options.rounds, {"matmul": product} if workload.flops else {}
        )
        if workload.flops:
            flops = dict.fromkeys(loops, workload.flops) | {"matmul": product_flops}
            rates.rows[case] = {side: [flops[side] / t / 1e9 for t in row[side]] for side in row}
        times.rows[case] = {side: row[side] for side in loops}
    return [table for table in [times, rates] if table.rows]


def selected(options: argparse.Namespace) -> Iterator[tuple[str, Workload]]:
    """The workloads that the flags of `selection` ask for, each with its row's label."""
    changes = "".join(f", {name}={value}" for name, value in options.set)
    for name, size in itertools.product(options.workloads, options.size):
        yield f"{name}, {size}{changes}", workloads.make(name, size, **dict(options.set))


def selection(description: str, names: list[str], side_names: list[str]) -> argparse.ArgumentParser:
    """A parser with the flags that choose workloads, sizes and sides, and the given defaults."""

    def workload(name: str) -> str:
        if name not in workloads.WORKLOADS:
            raise argparse.ArgumentTypeError(f"{name!r} is none of {', '.join(workloads.WORKLOADS)}")
        return name

    def setting(text: str) -> tuple[str, int]:
        name, value = text.split("=")
        return name, int(value)

    parser = harness.arguments(description)
    parser.epilog = "\n".join(
        f"{name}, {size}: {workloads.describe(name, size)}"
        for name in workloads.WORKLOADS
        for size in workloads.SIZES
    )
    parser.add_argument("workloads", nargs="*", type=workload, default=names)
    parser.add_argument("--size", nargs="+", choices=workloads.SIZES, default=workloads.SIZES)
    parser.add_argument("--sides", nargs="+", choices=sides.LOOPS, default=side_names)
    parser.add_argument("--set", nargs="+", type=setting, default=[], metavar="NAME=N", help="change a size")
    return parser


def main(argv: list[str] | None = None) -> None:
    parser = selection(__doc__, list(workloads.WORKLOADS), SIDES)
    parser.add_argument("--seconds", type=float, default=0.4, help="timing for each side of each workload")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--matmul", type=int, default=2048, help="size of the reference matrix product")
    parser.add_argument("--chart", type=Path, default=Path("build/speed.svg"), help="where to draw the chart")
    parser.add_argument("--name", default="steps", help="the name that --save gives the results")
    options = parser.parse_args(argv)

    tables = harness.report(options.name, measure(options), save=options.save)
    print(targets.markdown(tables))
    if svg := chart.draw(tables[0]):
        options.chart.parent.mkdir(parents=True, exist_ok=True)
        options.chart.write_text(svg, "utf-8")
        print(f"\nChart: {options.chart}")


if __name__ == "__main__":
    main()
