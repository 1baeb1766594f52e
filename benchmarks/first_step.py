"""From construction to the first finished training step of a deep transformer, in a new process.

python -m benchmarks.first_step
python -m benchmarks.first_step --sides nnlib --forms stack --rounds 1
"""

import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import jax

from benchmarks import harness, sides, targets, workloads
from benchmarks.harness import Table


def cold_start(library: str, stacked: bool, layers: int) -> float:
    """Seconds to build the model and its optimiser, compile the step and take it."""
    jax.config.update("jax_enable_compilation_cache", False)
    from_scratch = sides.load(library).from_scratch
    workload = workloads.make("transformer", "small", layers=layers, stacked=stacked)
    jax.block_until_ready(jax.numpy.zeros(1) + 1)  # Starts the backend and its compiler.
    return harness.time_calls(lambda: from_scratch(workload).step())


def tabulate(samples: dict[tuple[str, str], list[float]], layers: int) -> Table:
    """The table of the times of each library and form."""
    table = Table(
        "First step",
        f"From construction to the first finished step of the small transformer with {layers} "
        "layers, in a new process with no compilation cache. NNX runs `optax.adamw` under `nnx.jit`, with "
        "its blocks in a list or under `nnx.scan`.",
        against={"NNX, list": ["NNX, list"], "NNX, scan": ["NNX, scan"]},
    )
    cases = {
        "list": {"nnlib": ("nnlib", "list"), "NNX, list": ("flax", "list")},
        "Stack and fused_adamw": {
            "nnlib": ("nnlib", "stack"),
            "NNX, list": ("flax", "list"),
            "NNX, scan": ("flax", "stack"),
        },
    }
    for case, runs in cases.items():
        if row := {heading: samples[run] for heading, run in runs.items() if run in samples}:
            table.rows[case] = row
    return table


def main(argv: list[str] | None = None) -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("--sides", nargs="+", choices=["nnlib", "flax"], default=["nnlib", "flax"])
    parser.add_argument("--forms", nargs="+", choices=["list", "stack"], default=["list", "stack"])
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(argv)

    samples = {run: [] for run in itertools.product(filter(sides.load, options.sides), options.forms)}
    for library, form in [*samples] * options.rounds:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            seconds = process.submit(cold_start, library, form == "stack", options.layers).result()
        samples[library, form].append(seconds)
    table = tabulate(samples, options.layers)
    print(targets.markdown(harness.report("first_step", [table], save=options.save)))


if __name__ == "__main__":
    main()
