"""What `nn.fit` stops for: evaluation, callbacks and checkpoints."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nnlib.core import eval_mode
from nnlib.core.compare import show_array
from nnlib.io import Checkpoints
from nnlib.optim import Optimizer
from nnlib.training.history import History
from nnlib.training.runner import Runner

Callback = Callable[[Optimizer[Any], History], Any]


@dataclasses.dataclass
class Periodic:
    runner: Runner
    history: History
    evaluate: Callable[[Any], Any] | None
    callbacks: Sequence[Callback]
    checkpoints: Checkpoints | None

    def __post_init__(self) -> None:
        self._done_at = self.runner.step

    def run(self) -> bool:
        """Do it all, unless it is done for this step, and say whether a callback asks to stop."""
        if self.evaluate is None and not self.callbacks and self.checkpoints is None:
            return False
        opt, step = self.runner.release(), self.runner.step
        if step == self._done_at:
            return False
        self._done_at, metric, stop = step, None, False
        if self.evaluate is not None:
            scores = _scores(self.evaluate(eval_mode(opt.model)))
            self.history.record(step, {name: [score] for name, score in scores.items()})
            metric = scores.get("eval/loss", next(iter(scores.values()), None))
        for callback in self.callbacks:
            answer = callback(opt, self.history)
            if isinstance(answer, Optimizer):
                self.runner.take(opt := answer)
            elif answer is True or getattr(answer, "dtype", None) is np.dtype(bool):
                stop |= bool(answer)
        if self.checkpoints is not None:
            self.checkpoints.save(step, opt, metric=metric)
        return stop


def _scores(result: Any) -> dict[str, float]:
    scores = {f"eval/{k}": x for k, x in result.items()} if isinstance(result, Mapping) else {"eval": result}
    for name, x in scores.items():
        if not hasattr(x, "__float__") or np.ndim(x):
            raise TypeError(
                f"evaluate must return a number or a dict of numbers, but gave {show_array(x)} for {name!r}. "
                "Reduce it, or do other work in a callback."
            )
    return {name: float(x) for name, x in scores.items()}
