"""Keeping the device busy with a donated Optimizer, without ever losing it."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from nnlib.optim import Optimizer
from nnlib.training.chunks import Chunk, open_batch
from nnlib.training.history import History
from nnlib.training.program import Program

_DISPATCH_SECONDS = 0.2  # long enough to hide its cost, short enough for the progress bar and Ctrl-C
_AHEAD = 2  # dispatches that may be running while the host gathers the next
_BACKUP_SECONDS = 10.0
_BACKUP_SHARE = 0.005  # of the run's time, at most


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold one Ctrl-C back until the block ends. Between a donation and its result, it would lose the state."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return

    def hold(*_: Any) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        was_pressed = signal.signal(signal.SIGINT, signal.default_int_handler) is not hold
    if was_pressed:
        raise KeyboardInterrupt


def _placement(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.sharding if x.committed else None, tree)


class Runner:
    """Takes a step for each batch that it is given, some time later. `step` is the last known to be done."""

    def __init__(
        self, opt: Optimizer[Any], program: Program, step: int, history: History, report: Callable[[], None]
    ) -> None:
        self.step, self._history, self._report = step, history, report
        self._program = program
        self._is_healthy = opt.count >= 0  # True, and placed as its successors will be, so as to compile once
        self._gathering: Chunk | None = None
        self._running: list[tuple[Chunk, dict[str, jax.Array]]] = []
        self._quota, self._clock = 1, time.perf_counter()
        self.take(opt)
        self._backup: tuple[Any, Any, int] = opt, None, step
        self._backup_due = self._clock + _BACKUP_SECONDS

    def take(self, opt: Optimizer[Any]) -> None:
        """Go on from `opt`, which someone else holds too."""
        self._opt, self._is_ours = opt, False

    def add(self, batch: Any) -> None:
        leaves, kind = open_batch(batch)
        if self._gathering is not None and self._gathering.kind != kind:
            self._dispatch(_AHEAD)
        if self._gathering is None:
            self._gathering = self._program.chunk(self._opt, self._is_healthy, leaves, kind)
        self._gathering.add(leaves)
        if self._gathering.count >= min(self._quota, self._gathering.capacity):
            self._dispatch(_AHEAD)
            if self._clock > self._backup_due:
                self._back_up()

    def drain(self) -> None:
        """Wait for the step of every batch so far."""
        self._dispatch(0)

    def release(self) -> Optimizer[Any]:
        """The Optimizer after every batch so far, for the caller to keep."""
        self.drain()
        self._is_ours = False
        return jax.block_until_ready(self._opt)

    def salvage(self) -> Optimizer[Any]:
        """After a failure, the furthest Optimizer that is whole."""
        with contextlib.suppress(Exception):  # a step that fails on the device takes what was donated to it
            self._collect(0)
            if self.step > self._backup[2]:
                return jax.block_until_ready(self._opt)
        opt, shardings, self.step = self._backup
        return opt if shardings is None else jax.device_put(opt, shardings)

    def _dispatch(self, ahead: int) -> None:
        with _uninterrupted():
            chunk, self._gathering = self._gathering, None
            if chunk is not None and chunk.count:
                if not self._is_ours:
                    self._opt = jax.device_put(self._opt, _placement(self._opt), may_alias=False)
                    self._is_ours = True
                self._opt, self._is_healthy, measures = self._program.run(self._opt, self._is_healthy, chunk)
                self._running.append((chunk, measures))
            self._collect(ahead)

    def _collect(self, ahead: int) -> None:
        """Record the oldest dispatches, until only `ahead` are left."""
        while len(self._running) > ahead:
            # If these steps failed, those after them do not count.
            (chunk, measures), *later = self._running
            self._running = []
            values = {name: np.asarray(x)[: chunk.count] for name, x in measures.items()}
            is_finite = np.isfinite(values["loss"])
            good = chunk.count if is_finite.all() else int(is_finite.argmin())
            self._history.record(self.step + 1, {name: x[:good] for name, x in values.items()})
            self.step += good
            if good < chunk.count:
                error: Any = FloatingPointError(
                    f"The loss is {values['loss'][good]} at step {self.step + 1}, after {self.step} good steps. "
                    "To see where it arises, call nn.find_nan(error.opt, *error.batch, loss_fn=loss_fn)."
                )
                error.step, error.batch = self.step + 1, chunk.batch(good)
                raise error
            self._running = later
            self._report()
            before, self._clock = self._clock, time.perf_counter()
            if ahead:
                self._quota = max(1, int(_DISPATCH_SECONDS * chunk.count / max(self._clock - before, 1e-6)))

    def _back_up(self) -> None:
        """Keep a copy on the host, for a failure such as running out of device memory."""
        self.drain()
        start = time.perf_counter()
        if all(x.is_fully_addressable for x in jax.tree.leaves(self._opt)):
            self._backup = jax.tree.map(np.array, self._opt), _placement(self._opt), self.step
        now = time.perf_counter()
        self._backup_due = now + max(_BACKUP_SECONDS, (now - start) / _BACKUP_SHARE)
