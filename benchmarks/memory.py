"""The memory that a training step needs.

python -m benchmarks.memory
python -m benchmarks.memory lstm --size large --sides nnlib flax
"""

import argparse
import ctypes
import platform
import time

from benchmarks import harness, sides, steps, targets
from benchmarks.harness import Table
from benchmarks.sides.loop import Trainer

_JAX_PEERS = ["NNX tuned", "Equinox tuned", "plain JAX"]
_GLIBC = platform.libc_ver()[0] == "glibc"
_M_MMAP_THRESHOLD = -3


def planned(trainer: Trainer) -> int:
    """The bytes of all the buffers in XLA's plan for the step. Donated ones count once."""
    plan = trainer.lower().compile().memory_analysis()
    kept = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
    return kept + plan.temp_size_in_bytes


def resident(trainer: Trainer) -> int:
    """How far one step takes the process's resident memory above where it rests between steps."""
    float(trainer.step())
    time.sleep(0.02)  # XLA may free a step's scratch space after its results are ready.
    return harness.resident_growth(trainer.step)[1]


def measure(options: argparse.Namespace) -> list[Table]:
    plans = Table(
        "Peak step memory",
        "All the buffers in XLA's plan for a step: weights, moments, the batch and scratch space.",
        against={"JAX peers": _JAX_PEERS},
        unit="bytes",
    )
    growth = Table(
        "Resident memory of a step",
        "How far one step raises the process's resident memory above its level between steps. This leaves "
        "out the weights and moments, and takes in what kernels allocate outside XLA's plan.",
        against={"JAX peers": _JAX_PEERS, "PyTorch": ["PyTorch"]},
        unit="bytes",
    )
    loops = sides.loops(options.sides)
    for case, workload in steps.selected(options):
        trainers = sides.prepare(workload, loops)
        plans.rows[case] = {side: [planned(trainer)] for side, trainer in trainers.items() if trainer.lower}
        if _GLIBC:
            growth.rows[case] = {side: [resident(t) for _ in range(3)] for side, t in trainers.items()}
    return [table for table in [plans, growth] if table.rows]


def main() -> None:
    parser = steps.selection(
        __doc__, ["transformer", "cnn"], ["nnlib", "logits", "flax", "equinox", "jax", "torch"]
    )
    options = parser.parse_args()
    if _GLIBC:  # Give large blocks back as they are freed, or the next step would reuse them unseen.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 64 * 1024)
    print(targets.markdown(harness.report("memory", measure(options), save=options.save)))


if __name__ == "__main__":
    main()
