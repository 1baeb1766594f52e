"""The record of a run."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np


class _Series:
    """Steps and values, in room that doubles, so that reading them after each step stays cheap."""

    def __init__(self) -> None:
        self.table, self.length = np.empty((2, 0)), 0

    def extend(self, first_step: int, values: Any) -> None:
        start, end = self.length, self.length + len(values)
        if end > self.table.shape[1]:
            self.table = np.concatenate([self.table[:, :start], np.empty((2, end))], axis=1)
        self.table[:, start:end] = np.arange(first_step, first_step + len(values)), values
        self.length = end


class History(Mapping[str, np.ndarray]):
    """What `nn.fit` measured, as a NumPy array for each name. `interrupted` says if Ctrl-C ended the run."""

    def __init__(self) -> None:
        self._series = {"loss": _Series()}
        self.interrupted = False

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._series:
            raise KeyError(f"The history has no {name!r}. It has {', '.join(map(repr, self))}.")
        return self._series[name].table[1, : self._series[name].length]

    def __iter__(self) -> Iterator[str]:
        return iter(self._series)

    def __len__(self) -> int:
        return len(self._series)

    def __repr__(self) -> str:
        last = [f", {name}={value:.4g}" for name, value in self.latest().items()]
        return f"History({len(self['loss']):,} steps{''.join(last)})"

    def steps(self, name: str = "loss") -> np.ndarray:
        """The number of the step at which each value of `name` was taken. An Optimizer's first step is 1."""
        count = len(self[name])
        return self._series[name].table[0, :count].astype(int)

    def latest(self) -> dict[str, float]:
        """The last value of each name."""
        return {name: float(values[-1]) for name, values in self.items() if len(values)}

    def record(self, first_step: int, values: Mapping[str, Any]) -> None:
        """Add, for each name, its values at `first_step` and the steps that follow."""
        for name, run in values.items():
            self._series.setdefault(name, _Series()).extend(first_step, run)

    def plot(self) -> list[Any]:
        """Draw the curves with Matplotlib, and return the axes. `"eval/x"` shares a panel with `"x"`."""
        import matplotlib.pyplot as plt

        panels: dict[str, list[str]] = {}
        for name in self:
            panels.setdefault(name.removeprefix("eval/"), []).append(name)
        columns = min(3, len(panels))
        rows = -(-len(panels) // columns)
        figure = plt.figure(figsize=(4.4 * columns, 3 * rows), layout="constrained")
        for position, (title, names) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(rows, columns, position, title=title, xlabel="step")
            for name in names:
                _draw(axes, self.steps(name), self[name], is_eval=name.partition("/")[0] == "eval")
            values = np.concatenate([self[name] for name in names])
            if title == "loss" and values.size and 0 < 30 * values.min() < values.max():
                axes.set_yscale("log")
            if len(names) > 1:
                axes.legend()
            axes.grid(alpha=0.25)
        return figure.axes


def _draw(axes: Any, steps: np.ndarray, values: np.ndarray, is_eval: bool) -> None:
    if is_eval:
        axes.plot(steps, values, "C1", marker="." if len(steps) < 60 else "", label="eval")
        return
    # The means of about 80 runs of steps show the trend through the noise of single batches.
    width = max(1, len(steps) // 80)
    if width > 1:
        axes.plot(steps, values, "C0", alpha=0.25, linewidth=0.8)
    means = (x[len(x) % width :].reshape(-1, width).mean(1) for x in (steps, values))
    axes.plot(*means, "C0", label="train")
