"""Writing a tree to one file."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from nnlib.core.kinds import is_donated
from nnlib.io.contents import Contents
from nnlib.io.describe import Describer, to_config
from nnlib.io.dtypes import dtype_name
from nnlib.io.tensors import PathLike, check_path, write_tensors


def _json_value(x: Any, place: str) -> Any:
    """`x` as JSON will give it back. `json.dumps` alone would turn the key 1 into "1" in silence."""
    if isinstance(x, jax.Array | np.ndarray | np.generic):
        x = x.tolist()
    if x is None or isinstance(x, bool | int | float | str):
        return x
    if isinstance(x, list | tuple):
        return [_json_value(item, f"{place}[{i}]") for i, item in enumerate(x)]
    if isinstance(x, Mapping) and all(isinstance(key, str) for key in x):
        return {key: _json_value(item, f"{place}[{key!r}]") for key, item in x.items()}
    raise TypeError(
        f"{place} is a {type(x).__name__}, which JSON cannot hold. "
        "Use numbers, strings, lists, and dicts whose keys are strings."
    )


def _check_array(path: str, x: Any) -> None:
    if path == "__metadata__":
        raise ValueError("safetensors reserves the path '__metadata__'. Rename that key.")
    if isinstance(x, jax.ShapeDtypeStruct):
        raise TypeError(
            f"Cannot save {path!r}, which is abstract. For a description alone, use nn.to_config."
        )
    if isinstance(x, np.ma.MaskedArray):
        raise TypeError(f"Cannot save {path!r} with its mask. Save its .data and its .mask.")
    if is_donated(x):
        raise ValueError(f"Cannot save {path!r}, which was donated. Save what the step returned.")
    if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
        raise ValueError(f"Cannot save {path!r}, which is split between processes. Use nn.save_sharded.")
    try:
        dtype_name(x.dtype)
    except TypeError as error:
        raise TypeError(f"Cannot save {path!r}: {error}. Cast it, or put it in `metadata`.") from None


def _values(values: Mapping[str, Any]) -> dict[str, Any]:
    describer = Describer()
    try:
        nodes = {path: describer.value(x, path) for path, x in values.items()}
        if describer.modules or describer.met_array:
            raise TypeError("it hides an array or a module in something that is not a pytree")
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"Cannot save {describer.path!r:.200}: {error}. Save its state as arrays and plain values."
        ) from None
    return nodes


def save(path: PathLike, tree: Any, *, metadata: Mapping[str, Any] | None = None) -> None:
    """Write a model, an Optimizer or any pytree of them to one safetensors file, keyed by dotted path.

    The save is atomic and durable: if it fails or is killed, an earlier file at `path` stays whole. Missing
    folders are made. The file also holds checksums, the tree's plain leaves (such as an epoch number), the
    models' description, and `metadata`, which is JSON for `nn.read_metadata`.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     nn.save(f"{folder}/net.safetensors", nn.Linear(2, 3, key=0))
    ...     nn.load(f"{folder}/net.safetensors").weight.shape
    (2, 3)
    """
    save_with_notes(path, tree, metadata, {})


def save_with_notes(path: PathLike, tree: Any, metadata: Any, notes: Mapping[str, Any]) -> None:
    """`save`, with more of nnlib's own entries in the header."""
    check_path(path)
    if not isinstance(metadata, Mapping | None):
        raise TypeError(f"`metadata` is a dict, but got a {type(metadata).__name__}.")
    contents = Contents(tree)
    for name, x in contents.arrays.items():
        _check_array(name, x)
    notes = {
        **notes,
        "metadata": _json_value(metadata or {}, "metadata"),
        "shared": contents.aliases,
        "optimizers": contents.optimizers,
        "values": _values(contents.values),
    }
    try:
        notes["description"] = to_config(contents.models)
    except ValueError as error:
        notes["no_description"] = str(error)
    write_tensors(path, contents.arrays, notes)
