"""An Optimizer as named arrays and back, for checkpoints. Packing does not show in the names."""

import functools
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from nnlib.optim.masters import cast, master_of
from nnlib.optim.optimizer import Optimizer
from nnlib.optim.packing import Arrays, Bin, Layout

M = TypeVar("M")


def to_arrays(opt: Optimizer[Any], *, abstract: bool = False) -> Arrays:
    """`model.<path>`, `master.<path>`, `opt_state.<path>`, `count`, `key` and `loss_scale.<field>`.

    Large arrays are not copied, so donating `opt` deletes them. With `abstract`, or if `opt` is abstract, the
    values are `jax.ShapeDtypeStruct`s with their shardings.
    """
    plan, store = opt._plan, opt._store()
    specs = plan.layout.specs
    if abstract:
        arrays = {name: store.describe(name) for name in specs}
    else:
        arrays = {ns[0]: x for ns, x in store.buffers.items() if len(ns) == 1 and not specs[ns[0]].is_key}
        arrays |= opt._read(name for name in specs if name not in arrays)
    named = {name: arrays[name] for name in specs}
    for path, dtype in plan.dtypes.items():
        if (master := named[f"model.{path}"]).dtype != dtype:
            named[f"model.{path}"], named[f"master.{path}"] = cast(master, dtype), master
    return named


def from_arrays(like: Optimizer[M], arrays: Mapping[str, Any]) -> Optimizer[M]:
    """The inverse of `to_arrays`, for arrays that are already checked and placed. It takes them for its own."""
    layout, store, arrays = like._plan.layout, like._store(), dict(arrays)
    for path in like._plan.dtypes:
        if f"master.{path}" in arrays:
            arrays[f"model.{path}"] = master_of(arrays[f"model.{path}"], arrays[f"master.{path}"])
    buffers = [
        jnp.asarray(arrays[names[0]])
        if len(names) == 1 and not layout.specs[names[0]].is_key
        else _pack(layout, names, store.batch, {name: arrays[name] for name in names})
        for names in layout.bins
    ]
    return jax.tree.structure(like).unflatten(buffers)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _pack(layout: Layout, names: Bin, batch: tuple[int, ...], arrays: Arrays) -> jax.Array:
    return layout.pack(names, arrays, batch)
