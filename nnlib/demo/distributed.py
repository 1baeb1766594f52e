"""Train a small GPT with FSDP, on one process or on several. It learns to continue arithmetic sequences.

    python -m nnlib.demo.distributed
    python -m nnlib.demo.distributed --coordinator HOST:PORT --processes N --process-id I   # for each I < N

With `--checkpoints FOLDER` it saves at the end, and goes on from the last save there, whatever the number of
processes and devices was then.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import optax

import nnlib as nn
from nnlib.models import GPT2

VOCABULARY, LENGTH, BATCH = 32, 8, 48


def loss_fn(model: GPT2, tokens: jax.Array) -> jax.Array:
    logits = model(tokens[:, :-1])
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(tokens[:, 1:], VOCABULARY)).mean()


@jax.jit(donate_argnums=0)
def step(opt: nn.Optimizer[GPT2], tokens: jax.Array) -> tuple[nn.Optimizer[GPT2], jax.Array]:
    return opt.step(loss_fn, tokens)


def batch(number: int, sharding: jax.NamedSharding) -> jax.Array:
    """Batch `number` of the run. Each process makes only the rows that its devices hold."""

    def rows(index: tuple[slice, ...] | None) -> np.ndarray:
        assert index is not None
        draws = [
            np.random.default_rng([number, row]).integers(VOCABULARY, size=2)
            for row in range(BATCH)[index[0]]
        ]
        return np.array(
            [(start + (1 + stride % 3) * np.arange(LENGTH + 1)) % VOCABULARY for start, stride in draws]
        )

    return jax.make_array_from_callback((BATCH, LENGTH + 1), sharding, rows)


def train(steps: int, checkpoints: Path | None) -> None:
    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    with jax.set_mesh(mesh):

        @jax.jit  # each array is made where it will live, so the model need not fit on one device
        def build() -> nn.Optimizer[GPT2]:
            model = GPT2(VOCABULARY, features=48, depth=1, num_heads=2, max_length=LENGTH, dropout=0.1, key=0)
            tx = optax.chain(optax.clip_by_global_norm(1.0), nn.fused_adamw(1e-2))
            return nn.Optimizer(nn.shard(model, nn.fsdp("data")), tx, rng=0)

        saved = sorted(checkpoints.glob("step-" + "[0-9]" * 8)) if checkpoints else []
        opt = nn.load_sharded(saved[-1], build.eval_shape()) if saved else build()
        numbers = range(int(opt.count), steps)
        for number in numbers:
            opt, loss = step(opt, batch(number, jax.NamedSharding(mesh, jax.P("data"))))
            if jax.process_index() == 0:
                print(f"step {number + 1}: loss {loss:.6f}", flush=True)
        if checkpoints and numbers:
            nn.save_sharded(checkpoints / f"step-{steps:08d}", opt)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=100, help="the step to stop after")
    parser.add_argument("--checkpoints", type=Path, help="a folder that every process sees")
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--process-id", type=int, default=0)
    options = parser.parse_args(argv)
    if (options.processes > 1) != bool(options.coordinator):
        parser.error("--coordinator and --processes above 1 go together")
    if options.coordinator:
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.process_id,
            coordinator_bind_address=options.coordinator,
            cluster_detection_method="deactivate",
        )
    if BATCH % jax.device_count():
        parser.error(f"{jax.device_count()} devices do not divide the batch of {BATCH}")
    train(options.steps, options.checkpoints)


if __name__ == "__main__":
    main()
