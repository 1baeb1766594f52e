"""`nn.fit` beside plain jitted loops, all fed from NumPy.

python -m benchmarks.fit
python -m benchmarks.fit wide lstm --size large --seconds 5
"""

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

import nnlib as nn
from benchmarks import harness, sides, steps, workloads
from benchmarks.harness import Row, Table
from benchmarks.sides import with_nnlib
from benchmarks.sides.loop import ADAMW
from benchmarks.spec import Workload

PEERS = ["flax", "equinox", "jax"]  # timed on the MLPs, where the loop's own cost shows


def train(workload: Workload, names: list[str], seconds: float, rounds: int) -> Row:
    """Seconds per step of each side, in runs of about `seconds`."""
    rng = np.random.default_rng(0)
    orders = [rng.permutation(len(workload.x)) for _ in range(8)]
    batches = [(workload.x[order], workload.y[order]) for order in orders]
    trainers = sides.prepare(workload, sides.loops(["nnlib", *names]))
    step = functools.partial(trainers["nnlib"].step, *batches[0])
    count = max(4, round(seconds / min(harness.time_sides({"": step}, seconds=0.05, rounds=3)[""])))

    def plain(step: Callable[..., Any]) -> Any:
        for batch in itertools.islice(itertools.cycle(batches), count):
            loss = step(*batch)
        return loss

    opt = nn.Optimizer(with_nnlib.build(workload.model, nn.Keys(0)), ADAMW, rng=0)
    loss_fn = with_nnlib.language_loss if workload.y.ndim == 2 else with_nnlib.logits_loss

    def fit() -> np.ndarray:
        nonlocal opt
        opt, history = nn.fit(opt, loss_fn, batches, count, progress=False)
        return history["loss"]

    runs = {"nn.fit": fit} | {side: functools.partial(plain, t.step) for side, t in trainers.items()}
    row = harness.time_sides(runs, seconds=0, rounds=rounds)
    return {side: [t / count for t in samples] for side, samples in row.items()}


def main(argv: list[str] | None = None) -> None:
    parser = steps.selection(__doc__, list(workloads.WORKLOADS), PEERS)
    parser.add_argument("--seconds", type=float, default=2.0, help="length of one run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--name", default="fit", help="the name that --save gives the results")
    options = parser.parse_args(argv)
    table = Table(
        "nn.fit",
        f"Time per step in runs of about {options.seconds} s on NumPy batches. Each run of `nn.fit` includes its "
        "start and its copy of the Optimizer, and records and checks every loss; the plain loops read none.",
        against={"nnlib's plain loop": ["nnlib"], "JAX peers": ["NNX tuned", "Equinox tuned", "plain JAX"]},
        subject="nn.fit",
    )
    for case, workload in steps.selected(options):
        print(f"{case} ...", file=sys.stderr, flush=True)
        names = options.sides if case.startswith(("mlp", "narrow")) else []
        table.rows[case] = train(workload, names, options.seconds, options.rounds)
    harness.report(options.name, [table], save=options.save)


if __name__ == "__main__":
    main()
