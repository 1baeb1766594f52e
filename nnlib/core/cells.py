"""The only mutable state in nnlib: the cells of the calls that are running on this thread.

A cell holds a buffer or a key counter. It may be written only under the JAX trace that it belongs to.
That one rule catches leaked tracers, lost writes and repeated masks.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import jax

# A user context is part of the key of each of JAX's trace caches, so a new value empties them.
_epoch = jax.make_user_context(0)


def current_trace() -> Any:
    """A token that is equal under one and the same JAX trace."""
    import jax.extend  # on use, as it takes longer to import than all of the core

    return jax.extend.core.get_opaque_trace_state()


class Cell:
    """One value that a running call may rewrite."""

    def __init__(self, path: str, value: Any) -> None:
        self.path = path
        self.value = value
        self.trace: Any = current_trace()  # None once its call has returned
        self.written = False
        self.maybe_cached = False

    def is_writable(self) -> bool:
        return self.trace is not None and self.trace == current_trace()

    def get(self) -> Any:
        if self.trace is not None and not self.is_writable():
            self.maybe_cached = True  # a raw transform may keep this value in a cached trace
        return self.value

    def bind(self, value: Any) -> None:
        """Change the value that reads see."""
        if self.maybe_cached and value is not self.value:
            running.epochs.enter_context(_epoch(_epoch.value + 1))
            self.maybe_cached = False
        self.value = value

    def write(self, value: Any) -> None:
        self.bind(value)
        self.written = True


class _Running(threading.local):
    def __init__(self) -> None:
        self.depth = 0
        self.cells: tuple[Cell, ...] = ()
        self.stream: Any = None  # where `next_key` draws from
        self.tapes: tuple[Any, ...] = ()  # one for each `capture`
        self.born: dict[int, Any] = {}  # the modules constructed during the call, by id
        self.epochs = contextlib.ExitStack()


running = _Running()


@contextlib.contextmanager
def scope(cells: list[Cell], **settings: Any) -> Iterator[None]:
    """Run a block that owns `cells`, with `settings` swapped into `running`."""
    settings.update(cells=(*running.cells, *cells))
    before = {name: getattr(running, name) for name in settings}
    vars(running).update(settings)
    try:
        yield
    finally:
        vars(running).update(before)
        for cell in cells:
            cell.trace = None
        if not running.depth:
            running.epochs.close()
            running.born.clear()


RAW_TRANSFORM = (
    "inside a raw JAX transform that began after nn.apply. Use nn.scan, nn.while_loop, nn.cond, nn.switch, "
    "nn.vmap, nn.remat or nn.grad in its place, or call nn.pure(fn) inside it with an explicit rng "
    "and nn.assign the result."
)
NO_CALL = (
    "outside nn.apply. To train, call `out, model = nn.apply(model, ..., rng=key)`; "
    "to evaluate, call `nn.eval_mode(model)(...)`."
)
BORN_IN_CALL = (
    "but it was constructed during the call, where nn.eval_mode cannot reach it. Create it in __init__."
)
