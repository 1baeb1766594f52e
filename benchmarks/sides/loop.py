"""What the sides share: the form of a training loop, and the JAX sides' loss and optimiser."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from benchmarks.spec import LEARNING_RATE, WEIGHT_DECAY, Workload

ADAMW = optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)

Step = Callable[[Any, jax.Array, jax.Array], tuple[Any, jax.Array]]
"""`(state, x, y) -> (state, loss)`"""


class Trainer(NamedTuple):
    step: Callable[..., Any]
    """Takes one training step on the workload's batch and returns the loss."""
    parameters: int
    """How many numbers the optimiser trains."""
    lower: Callable[[], jax.stages.Lowered] | None = None
    """Lowers the step, on the JAX sides."""


def initial_key() -> jax.Array:
    """The key of a peer's initial weights, where they are not timed. This kind compiles soonest."""
    return jax.random.key(0, impl="rbg")


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def count(tree: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def threaded(step: Step, state: Any, workload: Workload, parameters: int) -> Trainer:
    """The loop `state, loss = step(state, x, y)`, with the batch already on the device."""
    x, y = jax.device_put((workload.x, workload.y))

    def advance(x: jax.Array = x, y: jax.Array = y) -> jax.Array:
        nonlocal state
        state, loss = step(state, x, y)
        return loss

    return Trainer(advance, parameters, lambda: step.lower(state, x, y))


def flattened(step: Step, state: Any, workload: Workload, parameters: int) -> Trainer:
    """`step` under `jax.jit` on a donated list of leaves, so that no tree is walked between steps."""
    leaves, treedef = jax.tree.flatten(state)

    @jax.jit(donate_argnums=0)
    def flat_step(leaves: list[jax.Array], x: jax.Array, y: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        state, loss = step(jax.tree.unflatten(treedef, leaves), x, y)
        return jax.tree.leaves(state), loss

    return threaded(flat_step, leaves, workload, parameters)
