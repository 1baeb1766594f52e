"""Timing in interleaved rounds, and tables of results that print as Markdown and save as JSON.

A benchmark is a module that builds tables and reports them:

    table = Table("Matrix product", "Forward pass, float32.", against={"PyTorch": ["PyTorch"]})
    table.rows["512 x 512"] = time_sides({"nnlib": ours, "PyTorch": theirs})
    report("matmul", [table], save=arguments(__doc__).parse_args().save)
"""

import argparse
import dataclasses
import importlib
import json
import os
import platform
import re
import shlex
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np

RESULTS = Path(__file__).parent / "results"
_PACKAGES = ["jax", "optax", "flax", "equinox", "torch", "transformers", "onnxruntime"]
_SETTLE = 0.03  # seconds, for the last side's worker threads to stop spinning
_SCALES = {
    "seconds": [(1.0, "s"), (1e-3, "ms"), (1e-6, "µs")],
    "bytes": [(2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")],
}

Row = dict[str, list[float]]
"""Each side's samples."""


def optional(name: str) -> ModuleType | None:
    """The module, or None where it cannot be imported, with the reason on stderr."""
    try:
        return importlib.import_module(name)
    except (ImportError, AttributeError) as error:  # Flax fails either way on a JAX that it predates.
        print(f"absent: {name} ({str(error).splitlines()[0]})", file=sys.stderr)
        return None


def time_calls(call: Callable[[], Any], count: int = 1) -> float:
    """Seconds per call over `count` calls in a row, waiting for the last one's result."""
    start = time.perf_counter()
    for _ in range(count):
        result = call()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / count


def time_sides(sides: Mapping[str, Callable[[], Any]], *, seconds: float = 0.3, rounds: int = 5) -> Row:
    """Seconds per call of each side, one sample per round.

    Every side is first called twice, untimed, to compile. The sides then take turns, so that a
    drift in the machine's speed falls on all alike. Each gets about `seconds` in all, and at least
    one call a round. A side must return the arrays that it computed, for the clock to wait on.
    """
    burst = seconds / rounds
    counts = {}
    for name, call in sides.items():
        time_calls(call)
        once = time_calls(call)
        if once < burst / 10:  # A lone short call mostly measures waking the worker threads.
            once = time_calls(call, 10)
        counts[name] = max(1, round(burst / once))

    names = list(sides)
    samples: Row = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        # Forwards and backwards in turn, so that no side always follows the same other.
        for name in (names[first:] + names[:first])[:: -1 if turn % 2 else 1]:
            time.sleep(min(burst, _SETTLE))
            if counts[name] > 1:  # Refill the caches.
                time_calls(sides[name], max(1, counts[name] // 5))
            samples[name].append(time_calls(sides[name], counts[name]))
    return samples


def resident_growth(call: Callable[[], Any]) -> tuple[float, int]:
    """One call's seconds, and the bytes by which it raises the peak of resident memory. Linux only."""

    def status(field: str) -> int:
        return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = status("VmRSS")
    return time_calls(call), max(status("VmHWM") - before, 4096)  # At least a page, so that ratios exist.


def spread(samples: Sequence[float]) -> float:
    """Half the interquartile range, as a fraction of the median."""
    low, middle, high = np.percentile(samples, [25, 50, 75])
    return float((high - low) / 2 / middle) if middle else 0.0


def quantity(value: float, unit: str) -> str:
    """`value` to about three digits, in a readable multiple of `unit`."""
    scales = _SCALES.get(unit, [(1.0, unit)])
    scale, suffix = next((pair for pair in scales if abs(value) >= pair[0]), scales[-1])
    value /= scale
    decimals = 0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2
    return f"{value:.{decimals}f} {suffix}".strip()


@dataclasses.dataclass
class Table:
    """Measurements of several sides (columns) on several cases (rows).

    Attributes:
        title: What was measured.
        method: How, in a sentence or two.
        against: One ratio column per entry, from its heading to some sides. It compares `subject`
            with the best of those sides, and is above 1 where `subject` is better.
        unit: "seconds", "bytes", or any text to print after the number.
        higher_is_better: True for rates.
        subject: The side that the ratios are about.
        rows: For each case, each side's samples. A side may be missing from a row.
    """

    title: str
    method: str = ""
    against: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    unit: str = "seconds"
    higher_is_better: bool = False
    subject: str = "nnlib"
    rows: dict[str, Row] = dataclasses.field(default_factory=dict)

    def median(self, case: str, side: str) -> float:
        return statistics.median(self.rows[case][side])

    def ratios(self, heading: str) -> dict[str, float]:
        """The ratio under `heading`, for each case that has both the subject and a peer."""
        ratios = {}
        for case, row in self.rows.items():
            peers = [self.median(case, side) for side in self.against[heading] if side in row]
            if peers and self.subject in row:
                ours = self.median(case, self.subject)
                ratios[case] = ours / max(peers) if self.higher_is_better else min(peers) / ours
        return ratios

    def markdown(self) -> str:
        sides = list(dict.fromkeys(side for row in self.rows.values() for side in row))
        columns = [ratios for heading in self.against if (ratios := self.ratios(heading))]
        lines = [["", *sides, *(f"vs {heading}" for heading in self.against if self.ratios(heading))]]
        for case, row in self.rows.items():
            cells = [self._cell(row[side]) if side in row else "" for side in sides]
            lines.append([case, *cells, *(f"{c[case]:.2f}x" if case in c else "" for c in columns)])
        if columns and len(self.rows) > 1:
            means = [f"{statistics.geometric_mean(column.values()):.2f}x" for column in columns]
            lines.append(["geometric mean", *[""] * len(sides), *means])
        return f"**{self.title}.** {self.method}".strip() + "\n\n" + grid(lines)

    def _cell(self, samples: list[float]) -> str:
        text = quantity(statistics.median(samples), self.unit)
        return f"{text} ±{spread(samples):.0%}" if len(samples) > 1 else text


def grid(lines: Sequence[Sequence[str]]) -> str:
    """A Markdown table, aligned so that it also reads in a terminal. The first line is its head."""
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]

    def join(cells: Sequence[str]) -> str:
        padded = [cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])]
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(join, [lines[0], rule, *lines[1:]]))


def environment() -> str:
    """The hardware, and the versions of the libraries that this process has imported."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    processor = next(names, platform.processor())
    versions = [f"{name} {sys.modules[name].__version__}" for name in _PACKAGES if name in sys.modules]
    return (
        f"{processor}, {os.cpu_count()} cores, JAX on {jax.devices()[0].device_kind}; "
        f"Python {platform.python_version()}, {', '.join(versions)}"
    )


def arguments(description: str | None) -> argparse.ArgumentParser:
    """A parser with the `--save` flag that every benchmark has. Add your own flags to it."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--save", action="store_true", help="keep the results in benchmarks/results")
    return parser


def report(name: str, tables: Iterable[Table], *, save: bool = False) -> list[Table]:
    """Print each table as it arrives. With `save`, also write them to benchmarks/results/NAME.json."""
    done = []
    for table in tables:
        print(table.markdown(), end="\n\n", flush=True)
        done.append(table)
    if save:
        RESULTS.mkdir(exist_ok=True)
        record = {
            "command": shlex.join(["python", *sys.orig_argv[1:]]),
            "environment": environment(),
            "tables": [dataclasses.asdict(table) for table in done],
        }
        (RESULTS / f"{name}.json").write_text(json.dumps(record, ensure_ascii=False) + "\n", "utf-8")
    return done


def load(name: str) -> tuple[str, list[Table]]:
    """What `report` saved under `name`: a sentence on how and where it ran, and the tables."""
    record = json.loads((RESULTS / f"{name}.json").read_text("utf-8"))
    origin = f"From `{record['command']}` on {record['environment']}."
    return origin, [Table(**fields) for fields in record["tables"]]
