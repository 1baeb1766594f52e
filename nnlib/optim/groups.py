"""A transformation of its own for each group of parameters."""

import functools
from collections.abc import Mapping
from typing import Any

import optax

from nnlib.core import All, Filter, Param, select, walk
from nnlib.core.compare import show_paths
from nnlib.core.filters import nothing_to_do


def _labels(group_of: dict[str, int], params: Any) -> dict[str, int]:
    if not isinstance(params, Mapping):
        raise TypeError(
            f"nn.groups updates a flat dict of parameters, but got a {type(params).__name__}. "
            "Use it in nn.Optimizer, or on nn.state(model, nn.Param)."
        )
    if left := [path for path in params if path not in group_of]:
        raise ValueError(f"No filter of nn.groups takes {show_paths(left)}. Add `...: tx` as the last group.")
    return {path: group_of[path] for path in params}


def groups(
    model: Any, transforms: Mapping[Filter, optax.GradientTransformation]
) -> optax.GradientTransformationExtraArgs:
    """An optax transformation that gives each parameter to the first filter that takes it.

    A trained parameter that no filter takes is an error, and so is a filter that is left with none.

    >>> model = nn.Sequential(nn.Linear(4, 4, key=0), nn.LayerNorm(4))
    >>> no_decay, decay = optax.adam(1e-3), optax.adamw(1e-3, weight_decay=0.1)
    >>> tx = nn.groups(model, {("*.bias", nn.LayerNorm): no_decay, ...: decay})
    >>> opt = nn.Optimizer(model, optax.chain(optax.clip_by_global_norm(1.0), tx))
    """
    entries = walk(model)
    group_of: dict[str, int] = {}
    for i, where in enumerate(transforms):
        taken = [e.path for e in select(entries, All(Param, where)) if e.path not in group_of]
        if not taken and where is not ...:
            raise nothing_to_do("A group of nn.groups", where, "parameter that the groups before it left")
        group_of.update(dict.fromkeys(taken, i))
    return optax.partition(dict(enumerate(transforms.values())), functools.partial(_labels, group_of))
