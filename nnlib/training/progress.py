"""The progress bar of `nn.fit`."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax

from nnlib.training.history import History


@contextlib.contextmanager
def progress_bar(
    is_wanted: bool, history: History, batches: Any, steps: int | None, skipped: int
) -> Iterator[Callable[[], None]]:
    """Give a function that brings the bar up to date with `history`."""
    if not is_wanted or jax.process_index():
        yield lambda: None
        return
    with warnings.catch_warnings(action="ignore"):  # without widgets, a notebook gets the text bar
        from tqdm.auto import tqdm
    with contextlib.suppress(TypeError):  # a stream has no length
        steps = len(batches) if steps is None else steps

    def report() -> None:
        bar.set_postfix(history.latest(), refresh=False)
        bar.update(skipped + len(history["loss"]) - bar.n)

    with tqdm(total=steps, initial=skipped, unit="step") as bar:
        try:
            yield report
        finally:
            bar.set_description("interrupted" if history.interrupted else None, refresh=False)
            report()
