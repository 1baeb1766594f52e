"""The libraries under test: one file each, which builds a `spec` model and trains it."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import import_module
from types import ModuleType

from benchmarks.harness import optional
from benchmarks.sides.loop import Trainer
from benchmarks.spec import Workload

LIBRARIES = {"nnlib": "nnlib", "flax": "Flax NNX", "equinox": "Equinox", "torch": "PyTorch"}

# name on the command line: heading, library, function
LOOPS = {
    "nnlib": ("nnlib", "nnlib", "readme_loop"),
    "flax": ("NNX tuned", "flax", "tuned_loop"),
    "equinox": ("Equinox tuned", "equinox", "tuned_loop"),
    "jax": ("plain JAX", "jax", "tuned_loop"),
    "torch": ("PyTorch", "torch", "eager_loop"),
    "nnx.jit": ("nnx.jit", "flax", "jit_loop"),
    "filter_jit": ("filter_jit", "equinox", "jit_loop"),
    "logits": ("nnlib, optax's loss", "nnlib", "logits_loop"),
}


@cache
def load(library: str) -> ModuleType | None:
    """A library's file, or None for a peer that cannot be imported. A fault in nnlib fails the run."""
    return (import_module if library == "nnlib" else optional)(f"{__name__}.with_{library}")


def loops(names: Iterable[str]) -> dict[str, Callable[[Workload], Trainer]]:
    """Each named training loop under its heading, without those of absent peers."""
    entries = [LOOPS[name] for name in names]
    return {
        heading: getattr(load(library), function) for heading, library, function in entries if load(library)
    }


def prepare(workload: Workload, loops: Mapping[str, Callable[[Workload], Trainer]]) -> dict[str, Trainer]:
    """Each side's trainer, compiled. Compiling is most of a run, so the sides do it at the same time."""
    trainers = {}
    with ThreadPoolExecutor() as pool:
        for side, loop in loops.items():
            trainers[side] = loop(workload)
            if lower := trainers[side].lower:
                pool.submit(lower().compile)  # JAX keeps the result; a failure recurs at the first step.
    return trainers
