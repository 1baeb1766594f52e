"""Like modules as one module whose arrays have a leading axis, and back."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from nnlib.core.compare import first_difference, signature
from nnlib.core.graph import walk
from nnlib.core.layout import MODULE, join


def _run(fn: Callable[[Any], Any], tree: Any) -> Any:
    is_abstract = any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(tree))
    return jax.eval_shape(fn, tree) if is_abstract else fn(tree)


def stack_modules(modules: Sequence[Any]) -> Any:
    holder: dict[int, int] = {}
    for i, module in enumerate(modules):
        for e in walk(module):
            if e.role is MODULE and holder.setdefault(id(e.value), i) != i and jax.tree.leaves(e.value):
                raise ValueError(
                    f"Layers {holder[id(e.value)]} and {i} of a Stack cannot share the {type(e.value).__name__} at "
                    f"{join(str(i), e.path)!r}. Keep it outside, and pass it as an extra argument of the call."
                )
    expected = signature(modules[0])
    for i, module in enumerate(modules):
        if signature(module) != expected:
            raise ValueError(
                f"Layers 0 and {i} of a Stack differ: {first_difference(modules[0], module)}. "
                "Make that value a buffer, or use nn.Sequential."
            )
    return _run(lambda like: jax.tree.map(lambda *xs: jnp.stack(xs), *like), modules)


def unstack_module(module: Any, depth: int) -> list[Any]:
    def slices(stacked: Any) -> list[Any]:
        leaves, treedef = jax.tree.flatten(stacked)
        columns = [jnp.unstack(x) for x in leaves]
        return [treedef.unflatten([column[i] for column in columns]) for i in range(depth)]

    return _run(slices, module)
