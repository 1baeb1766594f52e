"""Filling a model from a PyTorch state dict."""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from nnlib.core import walk, with_state
from nnlib.core.compare import show_type
from nnlib.core.graph import Entry
from nnlib.core.kinds import Kind
from nnlib.core.layout import join
from nnlib.io.dtypes import aligned_bytes, can_cast, named_dtype
from nnlib.io.matching import Skipped
from nnlib.io.placing import check_width, place
from nnlib.io.torch_layouts import INDEX, Source, sources_in
from nnlib.layers.norm import BatchNorm

T = TypeVar("T")
Rename = Mapping[str, str | None] | Callable[[str], str | None]

# What torch.compile, activation checkpointing and FSDP put around the modules that they wrap.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


class _MisfitError(Exception):
    pass


def _renamer(rename: Rename) -> Callable[[str], str | None]:
    if callable(rename):
        return rename
    longest_first = sorted(rename, key=len, reverse=True)
    parts = re.compile(rf"(?<![^.])({'|'.join(map(re.escape, longest_first))})(?![^.])")

    def renamed(key: str) -> str | None:
        if any(rename[part] is None for part in parts.findall(key)):
            return None
        return join(*parts.sub(lambda found: rename[found[0]] or "", key).split("."))

    return renamed if rename else str


def _keys(state_dict: Mapping[str, Any], rename: Rename, known: set[str]) -> dict[str, str]:
    """From each key as the model knows it to the key in `state_dict`."""
    cleaned = {key: _WRAPPERS.sub("", key) for key in state_dict}
    renamed = _renamer(rename)
    # DataParallel adds "module.", which can also be an attribute of the model.
    while cleaned and all(key.startswith("module.") for key in cleaned.values()):
        if any(renamed(key) in known for key in cleaned.values()):
            break
        cleaned = {old: key.removeprefix("module.") for old, key in cleaned.items()}
    keys: dict[str, str] = {}
    for old, key in cleaned.items():
        if (new := renamed(key)) is not None and keys.setdefault(new, old) != old:
            raise ValueError(
                f"nn.from_torch would rename both {keys[new]!r} and {old!r} to {new!r}. Keep them apart."
            )
    return keys


def _sources(entries: list[Entry], entry: Entry, name: str = "") -> tuple[list[Source], tuple[int, ...]]:
    """Where an array may come from, and the depths of the Stacks around it."""
    sources, depths = [Source(name)], list[int]()
    while entry.parent >= 0:
        holder = entries[entry.parent]
        step = entry.path.removeprefix(holder.path + "." if holder.path else "")
        sources = sources_in(holder.value, [s._replace(key=join(step, s.key)) for s in sources])
        if holder.value.__stacked__:
            depths.insert(0, holder.value.depth)
        entry = holder
    return [s._replace(key=join(entry.path, s.key)) for s in sources], tuple(depths)


def _numbered(key: str, index: tuple[int, ...]) -> str:
    for i in index:
        key = key.replace(INDEX, str(i), 1)
    return key


def _to_numpy(key: str, x: Any) -> np.ndarray:
    if hasattr(x, "detach"):
        import torch

        if x.is_meta or x.is_quantized or x.layout != torch.strided:
            raise _MisfitError(f"{key} is a meta, quantized or sparse tensor; make it a dense one")
        x = x.detach().cpu().resolve_conj()
        if x.is_floating_point() and x.itemsize <= 2:  # NumPy has bfloat16 and fp8 only through JAX
            bits = x.view(torch.int16 if x.itemsize == 2 else torch.uint8)
            return bits.numpy().view(named_dtype(str(x.dtype).removeprefix("torch.")))
        return x.numpy()
    if not hasattr(x, "shape"):
        raise _MisfitError(f"{key} is a {type(x).__name__}, not a tensor")
    return np.asarray(x)


def _copy(target: np.ndarray, found: list[tuple[str, Source]], state_dict: Mapping[str, Any]) -> None:
    """Fill `target` from the first of `found`. Any others are tied weights, and must agree with it."""
    views = []
    for key, source in found:
        x = _to_numpy(key, state_dict[key])
        try:
            view = source.convert(x)
        except ValueError:
            raise _MisfitError(f"{key} is {show_type(x)}, which cannot give {show_type(target)}") from None
        are_integers = x.dtype.kind in "iu" and target.dtype.kind in "iu"  # PyTorch counts in int64
        if view.shape != target.shape or not (are_integers or can_cast(x.dtype, target.dtype)):
            raise _MisfitError(
                f"{key} is {show_type(x)}, which gives {show_type(view)}, not {show_type(target)}"
            )
        views.append(view)
        if len(views) > 1 and not np.array_equal(view, views[0]):
            raise _MisfitError(f"it is one array here, but {found[0][0]} and {key} differ")
    with np.errstate(over="ignore"):
        target[...] = view
    if target.itemsize < x.itemsize or (target.itemsize == x.itemsize and target.dtype != x.dtype):
        lost = target != view if are_integers else np.isfinite(view) & ~np.isfinite(target)
        if lost.any():
            raise _MisfitError(f"{key} has values too large for {target.dtype}")


def from_torch(model: T, state_dict: Mapping[str, Any], *, rename: Rename | None = None) -> T:
    """`model` with the weights of a PyTorch state dict, in nnlib's layouts and the model's dtypes.

    Keys are matched to paths, with PyTorch's own names understood inside each built-in layer. Arrays of your
    own modules are copied as they are. The values may be tensors or arrays, and `model` may be abstract.
    `module.` and `_orig_mod.` are dropped. Every missing, unused and misshapen key is listed in one error.

    `rename` maps whole dotted parts of keys, as in `{"fc1": "hidden", "lm_head": None}`, or is a function of
    the key. None drops a key.

    >>> weights = {"module.fc.weight": jnp.ones((3, 2)), "module.fc.bias": jnp.zeros(3)}
    >>> nn.from_torch(nn.Sequential(nn.Linear(2, 3, key=0)), weights, rename={"fc": "0"})[0].weight.shape
    (2, 3)
    """
    if not isinstance(state_dict, Mapping) or not all(isinstance(key, str) for key in state_dict):
        raise TypeError(
            f"nn.from_torch takes the model, then a dict from name to tensor, but got a "
            f"{type(state_dict).__name__}. Pass torch_model.state_dict()."
        )
    entries = walk(model)
    # For each array, and each layer of the Stacks that it is in, every key that it may come from.
    wanted: dict[int, dict[tuple[int, ...], dict[str, Source]]] = {}
    counters = set()
    for entry in entries:
        if type(entry.role) is Kind:
            sources, depths = _sources(entries, entry)
            for index in np.ndindex(depths):
                choices = wanted.setdefault(entry.first, {}).setdefault(index, {})
                choices.update({_numbered(s.key, index): s for s in sources})
        elif isinstance(entry.value, BatchNorm):
            sources, depths = _sources(entries, entry, "num_batches_tracked")
            counters |= {_numbered(s.key, index) for s in sources for index in np.ndindex(depths)}
    known = {key for slices in wanted.values() for choices in slices.values() for key in choices}
    keys = _keys(state_dict, rename or {}, known)
    unused = [
        old if old == new else f"{old} (as {new})"
        for new, old in keys.items()
        if new not in known and new not in counters
    ]
    skipped, arrays = Skipped([], unused, {}), dict[str, Any]()
    for first, slices in wanted.items():
        path, like = entries[first].path, entries[first].value
        check_width(path, like)
        host = aligned_bytes(like.size * like.dtype.itemsize).view(like.dtype).reshape(like.shape)
        for index, choices in slices.items():
            name = f"{path}{list(index) or ''}"
            if not (found := [(keys[key], source) for key, source in choices.items() if key in keys]):
                usual = next(iter(choices))
                skipped.missing.append(usual if usual == name else f"{usual} (for {name})")
                continue
            try:
                _copy(host[(*index, ...)], found, state_dict)
            except _MisfitError as error:
                skipped.mismatched[name] = str(error)
        if not skipped:
            arrays |= place({path: host}, {path: like})
    if skipped:
        raise ValueError(
            f"The state dict does not fit the model. Map or drop keys with rename=.{skipped.report()}"
        )
    return with_state(model, arrays)
