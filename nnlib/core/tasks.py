"""Keeping a small step on one CPU core.

XLA's CPU runtime wakes a second thread when more than eight operations are ready at once. That, and the moves
between the cores' caches that follow, can take as long as a small model's whole step.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
from jax.experimental.xla_metadata import set_xla_metadata

T = TypeVar("T")

_MOST_READY = 8


def as_one_task(body: Callable[[], T]) -> T:
    """`body()`, which under `jax.jit` on a CPU is scheduled as one operation."""
    if jax.default_backend() != "cpu" or not isinstance(jax.lax.iota(int, 1), jax.core.Tracer):
        return body()

    def task() -> T:
        with set_xla_metadata(inlineable="true"):  # the calls in `body` would inherit "false"
            return body()

    with set_xla_metadata(inlineable="false"):
        return jax.jit(task)()


def map_in_tasks(fn: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """`fn` of each item, as a tree of tasks in which few operations are ready at once."""

    def run(items: Sequence[Any]) -> list[T]:
        if len(items) <= _MOST_READY:
            return [fn(item) for item in items]
        size = max(_MOST_READY, -(-len(items) // _MOST_READY))
        return [x for i in range(0, len(items), size) for x in map_in_tasks(fn, items[i : i + size])]

    return as_one_task(partial(run, items)) if items else []
