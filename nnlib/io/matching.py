"""Matching what a file holds to what a tree needs, by path and before any tensor is read."""

import itertools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from nnlib.core.compare import show_type
from nnlib.core.layout import join
from nnlib.io.dtypes import can_cast
from nnlib.io.limits import MAX_DEPTH


class Skipped(NamedTuple):
    """What `nn.load_partial` left out. It is false if that is nothing."""

    missing: list[str]  # in the tree, and not in the file
    extra: list[str]  # in the file, and not in the tree
    mismatched: dict[str, str]  # in both, with how they differ

    def __bool__(self) -> bool:
        return bool(self.missing or self.extra or self.mismatched)

    def report(self) -> str:
        """Every path, on a line for each kind of fault."""
        mismatched = [f"\n    {path}: {why}" for path, why in self.mismatched.items()]
        parts = (("missing", self.missing, ", "), ("extra", self.extra, ", "), ("mismatched", mismatched, ""))
        return "".join(f"\n  {what} ({len(xs)}): {comma.join(xs)}" for what, xs, comma in parts if xs)


def _difference(stored: Any, wanted: Any, cast: bool) -> str | None:
    if stored.shape == wanted.shape and stored.dtype == wanted.dtype:
        return None
    text = f"{show_type(stored)} in the file, {show_type(wanted)} here"
    if stored.shape != wanted.shape or not can_cast(stored.dtype, wanted.dtype):
        return text
    return None if cast else text + " (cast=True converts it)"


def match(
    stored: Mapping[str, Any],
    stored_aliases: Mapping[str, str],
    wanted: Mapping[str, Any],
    wanted_aliases: Mapping[str, str],
    cast: bool,
) -> tuple[dict[str, str], Skipped]:
    """For each wanted array that can be loaded, its path in the file, and what cannot.

    An alias is a later path of a shared array, which is listed under its first. Which path comes first
    depends on the order of attributes, so any of them may be the one to match.
    """
    paths = {path: [path] for path in wanted}
    for alias, path in wanted_aliases.items():
        paths[path].append(alias)
    taken: dict[str, str] = {}
    used: set[str] = set()
    skipped = Skipped([], [], {})
    for path, x in wanted.items():
        names = [
            name for name in dict.fromkeys(stored_aliases.get(p, p) for p in paths[path]) if name in stored
        ]
        used.update(names)
        if not names:
            skipped.missing.append(path)
        elif len(names) > 1:
            skipped.mismatched[path] = f"shared here, but the file holds {' and '.join(names)} apart"
        elif names[0] in taken:
            skipped.mismatched[path] = f"shared with {taken[names[0]]} in the file, but not here"
        elif why := _difference(stored[names[0]], x, cast):
            skipped.mismatched[path] = why
        else:
            taken[names[0]] = path
    skipped.extra.extend(name for name in stored if name not in used)
    return {path: name for name, path in taken.items()}, skipped


def within(path: str, root: str) -> str | None:
    """`path` as seen from `root`, or None if it lies elsewhere."""
    if not root:
        return path
    return path[len(root) + 1 :] if path == root or path.startswith(root + ".") else None


def seen_path(path: str, at: str, model_only: Collection[str]) -> str | None:
    """The path that a file's `path` has for a reader of the subtree `at`, or None if it is hidden.

    The reader wants only the model of each Optimizer in `model_only`, in that Optimizer's place.
    """
    for root in itertools.accumulate(path.split(".", MAX_DEPTH), join, initial=""):
        if root in model_only:
            if (inside := within(path, join(root, "model"))) is None:
                return None
            path = join(root, inside)
            break
    return within(path, at)
