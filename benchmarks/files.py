"""Saving and loading, beside Orbax and Equinox. It needs 5 GB in the temporary folder.

python -m benchmarks.files
python -m benchmarks.files "10 MB"
"""

import ctypes
import functools
import gc
import platform
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import nnlib as nn
from benchmarks import harness
from benchmarks.harness import Table

CASES = {"10 MB": (10, 512), "1 GB": (64, 2048), "5,000 arrays": (2500, 16)}  # layers, and their width
_AGAINST = {"Orbax": ["Orbax"], "Equinox": ["Equinox"]}
_ROUNDS = 3
_SLOW = 4  # seconds
_GLIBC = platform.libc_ver()[0] == "glibc"

Calls = dict[str, Callable[[], Any]]


def build(layers: int, width: int) -> nn.Sequential:
    rng, layer = np.random.default_rng(0), nn.Linear(width, width, key=0)

    def random(x: jax.Array) -> jax.Array:
        return jax.device_put(rng.random(x.shape, np.float32) - 0.5)

    return nn.Sequential(*(jax.tree.map(random, layer) for _ in range(layers)))


def sides(model: nn.Sequential, folder: Path) -> tuple[Calls, Calls]:
    """Each library's save, and its load into an abstract tree. The peers get the arrays as plain dicts."""

    def abstract(tree: Any) -> Any:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), tree)

    tree = {"layers": [nn.state(layer) for layer in model]}
    like = abstract(tree)
    saves: Calls = {"nnlib": functools.partial(nn.save, folder / "nnlib.safetensors", model)}
    loads: Calls = {"nnlib": functools.partial(nn.load, folder / "nnlib.safetensors", abstract(model))}
    if orbax := harness.optional("orbax.checkpoint"):
        checkpointer = orbax.StandardCheckpointer()

        def save() -> None:
            checkpointer.save(folder / "orbax", tree, force=True)
            checkpointer.wait_until_finished()

        saves["Orbax"], loads["Orbax"] = save, lambda: checkpointer.restore(folder / "orbax", like)
    if equinox := harness.optional("equinox"):
        saves["Equinox"] = lambda: equinox.tree_serialise_leaves(folder / "model.eqx", tree)
        loads["Equinox"] = lambda: equinox.tree_deserialise_leaves(folder / "model.eqx", like)
    return saves, loads


def first_call(call: Callable[[], Any]) -> tuple[float, int]:
    """A call's seconds, and how far it takes the process's resident memory above where it was."""
    if not _GLIBC:
        return harness.time_calls(call), 0
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed memory unseen
    return harness.resident_growth(call)


def measure(cases: list[str]) -> list[Table]:
    save = Table(
        "Saving",
        "A stack of float32 linear layers, over an earlier file. nnlib's time includes its checksums and the "
        "flush to the disk. Equinox neither flushes nor replaces the file atomically. "
        f"A call that takes over {_SLOW} s is timed once.",
        _AGAINST,
    )
    load = Table("Loading", "The same files, from the page cache into an abstract model.", _AGAINST)
    memory = Table(
        "Peak memory of a save and of a load",
        "How far each raises the process's resident memory. A load's includes the model.",
        _AGAINST,
        unit="bytes",
    )
    for case in cases:
        with tempfile.TemporaryDirectory() as folder:
            saves, loads = sides(build(*CASES[case]), Path(folder))
            for table, action, calls in (save, "save", saves), (load, "load", loads):
                # The call that measures memory is also the warm-up, or the only sample if it is very slow.
                first = {side: first_call(call) for side, call in calls.items()}
                row = {side: [seconds] if seconds > _SLOW else [] for side, (seconds, _) in first.items()}
                for side in [side for side in calls if not row[side]] * _ROUNDS:
                    row[side].append(harness.time_calls(calls[side]))
                table.rows[case] = row
                if _GLIBC:
                    memory.rows[f"{case}, {action}"] = {side: [size] for side, (_, size) in first.items()}
    return [table for table in (save, load, memory) if table.rows]


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=" or ".join(map(repr, CASES)))
    options = parser.parse_args()
    harness.report("files", measure(options.cases), save=options.save)


if __name__ == "__main__":
    main()
