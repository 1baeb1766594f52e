"""A folder of numbered files that keeps the last few and the best."""

import math
import operator
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, SupportsFloat, SupportsIndex, TypeVar

from nnlib.io.atomic import remove_leftovers
from nnlib.io.loading import load
from nnlib.io.saving import save_with_notes
from nnlib.io.tensors import DamagedFileError, PathLike, TensorFile

T = TypeVar("T")


class Checkpoints:
    """The files `step-00000100.safetensors` and so on in `folder`, which one run at a time may write.

    After each save, it keeps the last `keep` (all, for None) and the one with the best `metric`: the lowest
    for `best="min"`, the highest for `"max"`. All that it knows is in the files, so a restarted run goes on
    where the last one stopped. It deletes no other file.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     checkpoints = nn.Checkpoints(folder, keep=2)
    ...     for step, loss in enumerate([0.9, 0.2, 0.5, 0.4, 0.3]):
    ...         _ = checkpoints.save(step, nn.Linear(2, 2, key=step), metric=loss)
    ...     model, step = checkpoints.resume(nn.Linear(2, 2, key=0))
    ...     checkpoints.steps(), step
    ([1, 3, 4], 4)
    """

    def __init__(
        self, folder: PathLike, *, keep: int | None = 3, best: Literal["min", "max"] = "min"
    ) -> None:
        if keep is not None and (type(keep) is not int or keep < 1):
            raise ValueError(f"Checkpoints needs keep to be at least 1, or None for all, but got {keep!r}.")
        if best not in ("min", "max"):
            raise ValueError(f"Checkpoints needs best to be 'min' or 'max', but got {best!r}.")
        self.folder = Path(folder).absolute()
        self._keep, self._choose = keep, min if best == "min" else max

    def path(self, step: SupportsIndex) -> Path:
        """Where the file for `step` is, or would be."""
        return self.folder / f"step-{operator.index(step):08d}.safetensors"

    def steps(self) -> list[int]:
        """The steps that have a file, in order."""
        names = (re.fullmatch(r"step-(\d+)\.safetensors", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name and self.path(int(name[1])).name == name[0])

    def latest(self) -> Path | None:
        """The file of the highest step."""
        return self.path(steps[-1]) if (steps := self.steps()) else None

    def best(self) -> Path | None:
        """The file with the best metric. Of equals it is the earliest, and NaN is never the best."""
        metrics = {}
        for path in map(self.path, self.steps()):
            try:
                with TensorFile(path) as file:
                    metric = file.note("metric", math.nan)
            except (DamagedFileError, FileNotFoundError):
                continue
            if not math.isnan(metric):
                metrics[path] = metric
        return self._choose(metrics, key=metrics.__getitem__, default=None)

    def save(
        self,
        step: SupportsIndex,
        tree: Any,
        *,
        metric: SupportsFloat | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Path:
        """Write `tree` as `nn.save` does, and only then delete the files that are no longer kept."""
        step, latest = operator.index(step), max(self.steps(), default=0)
        if step < 0:
            raise ValueError(f"A step cannot be negative, but got {step}.")
        if step < latest:
            raise ValueError(
                f"{str(self.folder)!r} already holds step {latest}, so step {step} would not be kept. "
                "Go on from there with .resume, or use another folder."
            )
        remove_leftovers(self.folder, "step-*.safetensors")
        save_with_notes(self.path(step), tree, metadata, {} if metric is None else {"metric": float(metric)})
        if self._keep is not None:
            best = self.best()
            for path in map(self.path, self.steps()[: -self._keep]):
                if path != best:
                    path.unlink(missing_ok=True)
        return self.path(step)

    def resume(self, like: T) -> tuple[T, int]:
        """`(tree, step)` from the latest whole file, or `(like, 0)` if there is none yet.

        A damaged file is passed over with a warning, and `.damaged` is added to its name. If all are
        damaged, or `like` does not fit, it raises and changes nothing.
        """
        damaged: dict[Path, DamagedFileError] = {}
        for step in reversed(self.steps()):
            try:
                tree = load(self.path(step), like)
            except DamagedFileError as error:
                damaged[self.path(step)] = error
                continue
            for path, reason in damaged.items():
                warnings.warn(f"{reason} Resuming from step {step}.", stacklevel=2)
                # Under its own name it would count as one of the last, in a whole file's place.
                path.replace(f"{path}.damaged")
            return tree, step
        if damaged:
            raise DamagedFileError(f"No checkpoint in the folder is whole. {next(iter(damaged.values()))}")
        return like, 0
