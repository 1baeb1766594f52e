"""How the views describe an Optimizer and a sharding."""

from typing import Any

import jax


def public_form(tree: Any) -> Any:
    return tree


def show_sharding(sharding: Any) -> str:
    """Such as `P('data', None) on data=4, model=2`."""
    if isinstance(sharding, jax.sharding.NamedSharding):
        mesh = ", ".join(f"{name}={size}" for name, size in sharding.mesh.shape.items())
        return f"{f'P{tuple(sharding.spec)}' if any(sharding.spec) else 'replicated'} on {mesh}"
    return "on " + ", ".join(sorted(map(str, sharding.device_set)))
