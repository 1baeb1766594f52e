"""The libraries under test: one file each, which builds a `spec` model and trains it."""

from collections.abc import Callable, Iterable
from importlib import import_module

from benchmarks.harness import optional
from benchmarks.sides.loop import Trainer
from benchmarks.spec import Workload

# name on the command line: heading, file, function
SIDES = {
    "nnlib": ("nnlib", "with_nnlib", "readme_loop"),
    "flax": ("NNX tuned", "with_flax", "tuned_loop"),
    "equinox": ("Equinox tuned", "with_equinox", "tuned_loop"),
    "jax": ("plain JAX", "with_jax", "tuned_loop"),
    "torch": ("PyTorch", "with_torch", "eager_loop"),
    "nnx.jit": ("nnx.jit", "with_flax", "jit_loop"),
    "filter_jit": ("filter_jit", "with_equinox", "jit_loop"),
}


def available(names: Iterable[str]) -> dict[str, Callable[[Workload], Trainer]]:
    """Each named side's loop under its heading. A peer that cannot be imported is left out."""
    loops = {}
    for name in names:
        heading, file, function = SIDES[name]
        # A fault in nnlib must fail the run, not pass for an absent peer.
        module = (import_module if name == "nnlib" else optional)(f"{__name__}.{file}")
        if module:
            loops[heading] = getattr(module, function)
    return loops
