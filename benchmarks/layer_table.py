"""What the two benchmarks of single layers share: compiling the JAX sides, and the command line."""

import re
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from benchmarks.harness import Table, arguments, report, time_sides

Sides = dict[str, Callable[[], Any]]
SIZES = ["small", "large"]


def compiled(programs: dict[str, tuple[Any, list[Any]]]) -> Sides:
    """Each lowered program, compiled and bound to its arguments."""
    with ThreadPoolExecutor() as threads:
        calls = threads.map(lambda program: partial(program[0].compile(), *program[1]), programs.values())
    return dict(zip(programs, calls, strict=True))


def run(
    name: str, usage: str, title: str, inputs: str, layers: Iterable[str], sides: Callable[[str, str], Sides]
) -> None:
    """Time `sides(layer, size)` for the layers and sizes that the command line asks for."""
    parser = arguments(usage)
    parser.add_argument("layers", nargs="*", help="the first word of a row's name")
    parser.add_argument("--size", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--seconds", type=float, default=0.15, help="timing for each side of each row")
    options = parser.parse_args()
    table = Table(
        title,
        "One forward pass in training mode and the gradients for the input and the parameters, in float32; the "
        f"JAX sides are compiled on flat leaves. {inputs}",
        against={"JAX peers": ["Flax NNX", "Equinox"], "PyTorch": ["PyTorch"]},
    )
    for layer in layers:
        for size in (
            options.size if not options.layers or re.split("[ ,]", layer)[0] in options.layers else []
        ):
            print(f"{layer}, {size} ...", file=sys.stderr, flush=True)
            table.rows[f"{layer}, {size}"] = time_sides(sides(layer, size), seconds=options.seconds)
    report(name, [table], save=options.save)
