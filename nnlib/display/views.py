"""How the views describe an Optimizer and a sharding."""

from typing import Any

import jax

from nnlib.core import with_state
from nnlib.display.outline import sharding_of
from nnlib.optim import Optimizer
from nnlib.optim.named import to_arrays


def optimizer_parts(opt: Optimizer[Any], *, values: bool) -> dict[str, Any]:
    """What an Optimizer holds, unpacked, under the names that its files use. No large array is copied."""
    abstract = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding_of(x)), opt)
    parts: dict[str, Any] = {"count": None, "model": {}}
    for name, x in to_arrays(opt if values else abstract).items():
        group, _, path = name.partition(".")
        if path:
            parts.setdefault(group, {})[path] = x
        else:
            parts[group] = x
    return parts | {"model": with_state(abstract.model, parts["model"])}


def show_sharding(sharding: Any) -> str:
    """Such as `P('data', None) on data=4, model=2`."""
    if isinstance(sharding, jax.sharding.NamedSharding):
        mesh = ", ".join(f"{name}={size}" for name, size in sharding.mesh.shape.items())
        return f"{f'P{tuple(sharding.spec)}' if any(sharding.spec) else 'replicated'} on {mesh}"
    return "on " + ", ".join(sorted(map(str, sharding.device_set)))
