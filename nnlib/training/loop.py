"""`nn.fit`."""

import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from nnlib.core.compare import show_array
from nnlib.io import Checkpoints
from nnlib.optim import Optimizer
from nnlib.training.history import History
from nnlib.training.periodic import Callback, Periodic
from nnlib.training.program import program_for
from nnlib.training.progress import progress_bar
from nnlib.training.runner import Runner

M = TypeVar("M")


def fit(
    opt: Optimizer[M],
    loss_fn: Callable[..., Any],
    batches: Iterable[Any],
    steps: int | None = None,
    *,
    has_aux: bool = False,
    microbatches: int = 1,
    evaluate: Callable[[M], Any] | None = None,
    callbacks: Iterable[Callback] = (),
    checkpoints: Checkpoints | str | os.PathLike[str] | None = None,
    every: int | None = None,
    progress: bool = True,
) -> tuple[Optimizer[M], History]:
    """Run `opt.step(loss_fn, *batch)` on each of `batches`, fast, and return `(opt, history)`.

    It makes one pass, or with `steps` as many passes as that takes. A batch that is no tuple or list is one
    argument. The `opt` passed in stays as it is. `history["loss"]` has one value per step, as does each scalar
    of `aux` with `has_aux`; `history.steps(name)` gives their step numbers and `history.plot()` draws them.

    After each `every` steps (by default, each pass) and at the end, in this order:

    - `evaluate(model)` gets the model in eval mode, and returns a number or a dict of numbers, which the history
      keeps as `"eval"` or `"eval/<name>"`.
    - Each of `callbacks` gets `(opt, history)`. It may return True to stop, or an Optimizer to go on from.
    - `checkpoints`, a folder or an `nn.Checkpoints`, gets the Optimizer, with the evaluation's `"loss"`, or else its
      first number, as the metric. If it holds a later step than `opt`, the run resumes there and skips the
      batches already used.

    Ctrl-C returns the work so far. Any other failure carries it as `error.opt` and `error.history`. A non-finite
    loss raises a `FloatingPointError`, which also has `step` and `batch`; its `opt` is the one before that step.

    >>> opt = nn.Optimizer(nn.Linear(1, 1, key=0), optax.sgd(0.1))
    >>> def loss_fn(model, x, y):
    ...     return ((model(x) - y) ** 2).mean()
    >>> opt, history = nn.fit(opt, loss_fn, [(jnp.ones((4, 1)), jnp.zeros((4, 1)))], steps=50, progress=False)
    >>> history["loss"].shape, bool(history["loss"][-1] < 1e-6)
    ((50,), True)
    """
    callbacks = [callbacks] if callable(callbacks) else list(callbacks)
    _check(opt, batches, [loss_fn, *callbacks, *[evaluate] * (evaluate is not None)], steps, every)
    if isinstance(checkpoints, str | os.PathLike):
        checkpoints = Checkpoints(checkpoints)
    start = int(opt.count) + (0 if opt.loss_scale is None else int(opt.loss_scale.skipped))
    opt, resumed = _resume(opt, checkpoints, start, steps)
    history = History()
    with progress_bar(progress, history, batches, steps, resumed - start) as report:
        runner = Runner(opt, program_for(loss_fn, has_aux, microbatches), resumed, history, report)
        periodic = Periodic(runner, history, evaluate, callbacks, checkpoints)
        try:
            try:
                _feed(runner, periodic, _passes(batches, steps), start, every)
            finally:
                runner.drain()  # a plain loop would have trained on each batch that it drew
            periodic.run()
            return runner.release(), history
        except KeyboardInterrupt:
            history.interrupted, opt = True, runner.salvage()
            if checkpoints is not None and runner.step > max([start, *checkpoints.steps()]):
                checkpoints.save(runner.step, opt)
            return opt, history
        except BaseException as error:
            vars(error).update(opt=runner.salvage(), history=history)
            error.add_note(
                f"nn.fit kept its work up to step {runner.step} as error.opt and error.history. "
                "At a prompt, the error is sys.last_value."
            )
            raise


def _check(opt: Any, batches: Any, functions: list[Any], steps: Any, every: Any) -> None:
    if not isinstance(opt, Optimizer):
        raise TypeError(
            f"nn.fit takes an Optimizer, but got {type(opt).__name__}. Pass nn.Optimizer(model, optax.adamw(1e-3))."
        )
    if opt.count.ndim or isinstance(opt.count, jax.core.Tracer | jax.ShapeDtypeStruct):
        raise TypeError(
            "nn.fit needs one concrete Optimizer. For a traced one or an ensemble, call opt.step in your own loop."
        )
    for fn in functions:
        if not callable(fn):
            raise TypeError(
                f"nn.fit needs functions for loss_fn, evaluate and callbacks, but got {show_array(fn)}."
            )
    is_one_batch = isinstance(batches, tuple) and all(hasattr(x, "shape") for x in batches) and batches
    if is_one_batch or isinstance(batches, Mapping) or hasattr(batches, "shape"):
        raise TypeError(
            f"nn.fit takes an iterable of batches, but this {type(batches).__name__} looks like one batch. "
            "Pass a list or a loader of argument tuples, such as [(x, y)]."
        )
    for name, n, least in (("steps", steps, 0), ("every", every, 1)):
        if n is not None and (not isinstance(n, int | np.integer) or n < least):
            raise ValueError(f"nn.fit needs an int of at least {least} for {name}, but got {n!r}.")


def _resume(
    opt: Optimizer[M], checkpoints: Checkpoints | None, start: int, steps: int | None
) -> tuple[Optimizer[M], int]:
    if checkpoints is None or max(checkpoints.steps(), default=0) <= start:
        return opt, start
    saved, step = checkpoints.resume(opt)
    if steps is not None and step > start + steps:
        raise ValueError(
            f"{str(checkpoints.folder)!r} holds step {step}, past step {start + steps}, where this run would end. "
            "Raise steps, or use another folder."
        )
    return (saved, step) if step > start else (opt, start)


def _passes(batches: Iterable[Any], steps: int | None) -> Iterator[Iterator[Any]]:
    """The passes over `batches`. Together they draw no batch beyond `steps`."""
    drawn = 0

    def one_pass() -> Iterator[Any]:
        nonlocal drawn
        for batch in itertools.islice(batches, None if steps is None else steps - drawn):
            drawn += 1
            yield batch

    while drawn != steps:
        before = drawn
        yield one_pass()
        if not drawn:
            raise ValueError(
                "nn.fit got no batches. An iterator is empty once used: make a new one, or pass a list."
            )
        if steps is None:
            return
        if drawn == before:
            warnings.warn(f"nn.fit ran out of batches after {drawn} of {steps} steps.", stacklevel=4)
            return


def _feed(
    runner: Runner, periodic: Periodic, passes: Iterator[Iterator[Any]], step: int, every: int | None
) -> None:
    resumed = runner.step
    for batches in passes:
        for batch in batches:
            step += 1
            if step > resumed:
                runner.add(batch)
                if every and step % every == 0 and periodic.run():
                    return
        if not every and periodic.run():
            return
