"""Reading a file into a tree."""

import contextlib
from collections.abc import Mapping
from typing import Any, TypeVar, overload

import jax
import numpy as np

from nnlib.core.layout import dotted, is_node
from nnlib.io.contents import Contents
from nnlib.io.describe import Describer
from nnlib.io.matching import Skipped, match, seen_path, within
from nnlib.io.names import Classes, Registry
from nnlib.io.placing import check_width, place
from nnlib.io.rebuild import FAULTS, Rebuilder, from_config
from nnlib.io.tensors import PathLike, TensorFile

T = TypeVar("T")


def _strings(file: TensorFile, name: str, empty: Any) -> Any:
    note = file.note(name, empty)
    if not all(type(x) is str for x in (note.values() if type(note) is dict else note)):
        raise file.damaged(f"nnlib.{name} in its header holds something other than paths")
    return note


class _View:
    """A file's contents under the paths that `wanted` would have for them, if it were the subtree `at`."""

    def __init__(self, file: TensorFile, wanted: Contents, at: str) -> None:
        # Where the file has an Optimizer and the reader has not, the reader means its model.
        model_only = {
            root
            for root in _strings(file, "optimizers", [])
            if (inside := within(root, at)) is not None and inside not in wanted.optimizers
        }

        def seen(table: Mapping[str, Any]) -> dict[str, Any]:
            if not (at or model_only):
                return dict(table)
            return {new: x for old, x in table.items() if (new := seen_path(old, at, model_only)) is not None}

        self.names = seen({name: name for name in file.tensors})
        self.values = seen(file.note("values", {}))
        paths = {name: path for path, name in self.names.items()}
        self.aliases = {}
        for alias, name in seen(_strings(file, "shared", {})).items():
            if name in paths:
                self.aliases[alias] = paths[name]
            elif name in file.tensors:  # its first path lies outside the subtree
                self.names[alias], paths[name] = name, alias
        if at and not (self.names or self.values) and (wanted.arrays or wanted.values):
            tops = list(dict.fromkeys(name.partition(".")[0] for name in file.tensors))
            raise ValueError(f"{file.path!r} holds nothing at {at!r}. Its paths begin with {tops[:8]}.")


def _read_values(file: TensorFile, nodes: Mapping[str, Any], wanted: Contents, classes: Classes) -> Any:
    describer = Describer()  # the classes that `like` uses need no listing
    for path, x in wanted.values.items():
        with contextlib.suppress(TypeError, ValueError):
            describer.value(x, path)
    rebuilder = Rebuilder({}, Registry(classes, describer.named))
    try:
        return {path: rebuilder.value(node, path) for path, node in nodes.items()}
    except FAULTS as error:
        raise ValueError(f"Cannot read {rebuilder.path!r:.200} of {file.path!r}: {error}.") from None


def _fill(
    file: TensorFile, like: Any, *, at: str, cast: bool, classes: Classes = (), strict: bool
) -> tuple[Any, Skipped]:
    wanted = Contents(like, abstract=strict)
    view = _View(file, wanted, at)
    stored = {path: file.tensors[name] for path, name in view.names.items()}
    sources, skipped = match(stored, view.aliases, wanted.arrays, wanted.aliases, cast)
    skipped.missing.extend(path for path in wanted.values if path not in view.values)
    skipped.extra.extend(path for path in view.values if path not in wanted.values)
    if strict and skipped:
        raise ValueError(
            f"{file.path!r} does not fit the tree. To load what does fit, use nn.load_partial.{skipped.report()}"
        )
    new = _read_values(file, {p: x for p, x in view.values.items() if p in wanted.values}, wanted, classes)
    paths = {view.names[source]: path for path, source in sources.items()}
    for path in sources:
        check_width(path, wanted.arrays[path])

    def convert(name: str, host: np.ndarray) -> np.ndarray:
        dtype = wanted.arrays[paths[name]].dtype
        return host if dtype == file.tensors[name].dtype else host.astype(dtype)

    for batch in file.read_many(paths, convert):
        new |= place({paths[name]: host for name, host in batch.items()}, wanted.arrays)
    return wanted.rebuild(new), skipped


def _described(file: TensorFile, classes: Classes, at: str) -> Any:
    """The abstract tree that a file describes."""
    if not (config := file.note("description", {})):
        why = file.note("no_description", "It was not written by nn.save.")
        raise ValueError(f"{file.path!r} has no description, so pass a model as `like`. {why:.600}")
    try:
        tree = from_config(config, classes)
    except ValueError as error:
        raise ValueError(f"{file.path!r}: {error}") from None
    optimizers, path = _strings(file, "optimizers", []), ""
    while path != at:
        if path in optimizers:  # the description holds its model, with no step between
            tree, optimizers = {"model": tree}, []
        children = _children(tree)
        step = next((key for key in children if within(within(at, path) or "", key) is not None), None)
        if step is None:
            raise ValueError(
                f"{file.path!r} describes nothing at {at!r}. Next can come {list(children)[:8]}."
            )
        tree, path = children[step], f"{path}.{step}" if path else step
    return tree


def _children(tree: Any) -> dict[str, Any]:
    if is_node(tree):
        return {name: getattr(tree, name) for name in tree.__layout__.names}
    found = jax.tree.leaves_with_path(tree, is_leaf=lambda x: x is not tree)
    return {dotted(keys): child for keys, child in found if dotted(keys)}


@overload
def load(path: PathLike, like: None = None, *, classes: Classes = (), at: str = "") -> Any: ...
@overload
def load(path: PathLike, like: T, *, at: str = "", cast: bool = False) -> T: ...
def load(path: PathLike, like: Any = None, *, classes: Classes = (), at: str = "", cast: bool = False) -> Any:
    """Read a file that `nn.save` wrote, and check it against its checksums.

    `like` gives the structure, the static values and the placement on devices. It may be abstract
    (`jax.eval_shape`), so that only the loaded copy takes memory. Every path must match in shape and, unless
    `cast`, in dtype; the error lists all that do not. Where the file has an Optimizer and `like` has a model,
    the model is loaded. `at` names a subtree of the file to load instead of the whole.

    With no `like`, the file's description is used as by `nn.from_config(..., classes)`, and an Optimizer
    comes back as its model.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     nn.save(f"{folder}/run.safetensors", {"net": nn.Linear(2, 3, key=0), "epoch": 7})
    ...     nn.load(f"{folder}/run.safetensors", {"net": nn.Linear(2, 3, key=1), "epoch": 0})["epoch"]
    7
    """
    with TensorFile(path) as file:
        if like is None:
            classes = classes if isinstance(classes, Mapping) or callable(classes) else list(classes)
            like = _described(file, classes, at)
        return _fill(file, like, at=at, cast=cast, classes=classes, strict=True)[0]


def load_partial(path: PathLike, like: T, *, at: str = "", cast: bool = False) -> tuple[T, Skipped]:
    """Load what fits, as `nn.load` would, and keep the values of `like` elsewhere.

    Returns the tree and what was skipped: the lists `.missing` (not in the file) and `.extra` (not in
    `like`), and the dict `.mismatched`, from path to how the two differ. What is skipped of an abstract
    `like` stays abstract.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     nn.save(f"{folder}/net.safetensors", nn.Linear(2, 3, key=0, use_bias=False))
    ...     model, skipped = nn.load_partial(f"{folder}/net.safetensors", nn.Linear(2, 3, key=1))
    >>> skipped
    Skipped(missing=['bias'], extra=[], mismatched={})
    """
    with TensorFile(path) as file:
        return _fill(file, like, at=at, cast=cast, strict=False)


def read_metadata(path: PathLike) -> dict[str, Any]:
    """The `metadata` that `nn.save` was given. Only the file's header is read.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     nn.save(f"{folder}/net.safetensors", nn.Dropout(0.1), metadata={"loss": 0.25})
    ...     nn.read_metadata(f"{folder}/net.safetensors")
    {'loss': 0.25}
    """
    with TensorFile(path) as file:
        return file.note("metadata", {}) if file.is_ours else file.metadata
