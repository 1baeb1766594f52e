"""What nnlib costs outside a compiled step: eager calls, split and merge, large models and its import.

python -m benchmarks.overheads
python -m benchmarks.overheads --only eager split
"""

import argparse
import compileall
import subprocess
import sys
from collections.abc import Callable
from functools import partial

import jax

import nnlib as nn
from benchmarks import harness, sides, targets, workloads
from benchmarks.harness import Table
from benchmarks.spec import Workload

_JAX_PEERS = {"JAX peers": ["Flax NNX", "Equinox"]}


def _compare(table: Table, function: str, cases: dict[str, Workload], options: argparse.Namespace) -> Table:
    """Fill the table from each library whose file has `function`."""
    makers = {sides.LIBRARIES[name]: getattr(sides.load(name), function, None) for name in options.sides}
    for case, workload in cases.items():
        calls = {heading: make(workload) for heading, make in makers.items() if make}
        table.rows[case] = harness.time_sides(calls, seconds=options.seconds)
    return table


def eager(options: argparse.Namespace) -> Table:
    table = Table(
        "Eager forward call",
        "One call of a model in evaluation mode, outside `jit`. Equinox takes a batch through `jax.vmap`.",
        _JAX_PEERS | {"PyTorch": ["PyTorch"]},
    )
    cases = {f"{name}, small": workloads.make(name, "small") for name in ["mlp", "narrow"]}
    cases |= {f"{case}, one example": w._replace(x=w.x[0], y=w.y[0]) for case, w in cases.items()}
    return _compare(table, "eager_call", cases, options)


def split(options: argparse.Namespace) -> Table:
    table = Table(
        "Split plus merge",
        "Taking a model's parameters apart from the rest of it and putting it together again. "
        "For Equinox, `partition` plus `combine`.",
        _JAX_PEERS,
    )
    cases = {f"narrow, {size}": workloads.make("narrow", size) for size in workloads.SIZES}
    return _compare(table, "round_trip", cases, options)


def growth(options: argparse.Namespace) -> Table:
    headings = {count: f"{count:,} modules" for count in options.modules}
    first, *_, last = headings.values()
    table = Table(
        "Growth",
        "Time per module for a `Sequential` of small `Linear` layers. A constant time is linear growth.",
        against={first: [first]},
        subject=last,
    )

    def construct(count: int) -> nn.Sequential:
        keys = nn.Keys(0)
        return nn.Sequential(*[nn.Linear(2, 2, key=keys) for _ in range(count)])

    def discard(function: Callable, *arguments: object) -> None:
        function(*arguments)  # Waiting on thousands of finished arrays would be timed too.

    models = {count: construct(count) for count in headings}
    operations = {
        "construction": (construct, lambda count: [count]),
        "flatten": (jax.tree.flatten, lambda count: [models[count]]),
        "split": (nn.split, lambda count: [models[count]]),
        "merge": (nn.merge, lambda count: nn.split(models[count])),
    }
    for case, (function, arguments) in operations.items():
        calls = {headings[count]: partial(discard, function, *arguments(count)) for count in headings}
        row = harness.time_sides(calls, seconds=options.seconds, rounds=3)
        table.rows[case] = {heading: [t / count for t in row[heading]] for count, heading in headings.items()}
    return table


def imports(options: argparse.Namespace) -> Table:
    compileall.compile_dir(nn.__path__[0], quiet=1)  # As pip does when it installs a package.
    packages = {"nnlib": "nnlib", "flax": "flax.nnx", "equinox": "equinox"}
    present = [name for name in options.sides if name in packages and sides.load(name)]
    row = {sides.LIBRARIES[name]: [] for name in present}
    script = "import time, jax, optax; t = time.perf_counter(); import {}; print(time.perf_counter() - t)"
    for name in present * options.imports:
        seconds = subprocess.check_output([sys.executable, "-c", script.format(packages[name])])
        row[sides.LIBRARIES[name]].append(float(seconds))
    method = "What the import adds, in a new process that has imported JAX and optax."
    return Table("Import", method, _JAX_PEERS, rows={"import": row})


def main(argv: list[str] | None = None) -> None:
    parts = {part.__name__: part for part in [eager, split, growth, imports]}
    parser = harness.arguments(__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--sides", nargs="+", choices=sides.LIBRARIES, default=list(sides.LIBRARIES))
    parser.add_argument("--seconds", type=float, default=0.2, help="timing for each side of each case")
    parser.add_argument("--modules", nargs=3, type=int, default=[100, 1_000, 10_000], help="sizes for growth")
    parser.add_argument("--imports", type=int, default=5, help="how often to time each import")
    options = parser.parse_args(argv)
    tables = harness.report("overheads", (parts[name](options) for name in options.only), save=options.save)
    print(targets.markdown(tables))


if __name__ == "__main__":
    main()
