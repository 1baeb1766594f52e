"""nnlib's speed and memory targets, and how a set of tables stands against them."""

import re
from collections.abc import Callable, Iterable
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.harness import Table, grid, quantity


class Target(NamedTuple):
    """The `summary` of the ratios under `heading` in the rows that match `cases` is at least `least`."""

    text: str
    title: str
    heading: str
    least: float
    cases: str = ""
    summary: Callable[[Iterable[float]], float] = min


_STEP, _TUNED = "Training step", "tuned NNX, Equinox"
TARGETS = [
    Target("Step against tuned NNX and Equinox, geometric mean", _STEP, _TUNED, 2, summary=geometric_mean),
    Target("The same, worst workload", _STEP, _TUNED, 1),
    Target("The same, transformer", _STEP, _TUNED, 1.5, "transformer"),
    Target("The same, LSTM", _STEP, _TUNED, 1.5, "lstm"),
    Target("The same, small CNN", _STEP, _TUNED, 2, "cnn, small"),
    Target("The same, narrow MLPs", _STEP, _TUNED, 1, "narrow"),
    Target("Step against plain JAX, small CNN", _STEP, "plain JAX", 2, "cnn, small"),
    Target("Step against plain JAX, narrow MLPs", _STEP, "plain JAX", 1, "narrow"),
    Target("Step against `nnx.jit`, narrow MLPs", _STEP, "nnx.jit", 10, "narrow"),
    Target("Step against PyTorch, geometric mean", _STEP, "PyTorch", 2, summary=geometric_mean),
    Target("Step against PyTorch, worst workload", _STEP, "PyTorch", 1),
    Target("Share of the matmul rate, wide MLP", "Share of the matmul rate", "matmul", 0.7, "wide"),
    Target(
        "Share of the matmul rate, large transformer",
        "Share of the matmul rate",
        "matmul",
        0.7,
        "transformer, large",
    ),
    Target(
        "Peak step memory, JAX peers' over nnlib's, transformer",
        "Peak step memory",
        "JAX peers",
        2,
        "transformer",
    ),
    Target("Peak step memory, JAX peers' over nnlib's, CNN", "Peak step memory", "JAX peers", 2, "cnn"),
    Target("Eager call against NNX and Equinox", "Eager forward call", "JAX peers", 10),
    Target("Split plus merge against NNX and Equinox", "Split plus merge", "JAX peers", 2),
    Target("First step against NNX, list", "First step", "NNX, list", 1, "list"),
    Target("First step against NNX's list, `Stack` and `fused_adamw`", "First step", "NNX, list", 3, "Stack"),
    Target("Linear growth: speed per module at 10,000 against 100", "Growth", "100 modules", 0.5),
]
IMPORT_SECONDS = 0.05


def markdown(tables: Iterable[Table]) -> str:
    """One line for each target that the tables measure. Over several rows, the worst counts."""
    by_title = {table.title: table for table in tables}
    verdicts = {True: "met", False: "**missed**"}
    lines = [["", "target", "measured", ""]]
    for target in TARGETS:
        table = by_title.get(target.title)
        ratios = table.ratios(target.heading) if table and target.heading in table.against else {}
        if values := [ratio for case, ratio in ratios.items() if re.match(target.cases, case)]:
            value = target.summary(values)
            lines.append(
                [target.text, f"{target.least:g}x", f"{value:.2f}x", verdicts[value >= target.least]]
            )
    if table := by_title.get("Import"):
        seconds = table.median("import", "nnlib")
        times = [quantity(time, "seconds") for time in [IMPORT_SECONDS, seconds]]
        lines.append(["Import time, at most", *times, verdicts[seconds < IMPORT_SECONDS]])
    return grid(lines) if len(lines) > 1 else ""
