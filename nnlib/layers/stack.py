"""Like layers, stored stacked and traced once."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from nnlib.core import Module, fingerprint, first_difference, label
from nnlib.core.kinds import ARRAY_TYPES
from nnlib.core.layout import STATIC, Slot, is_node
from nnlib.core.stacking import stack_modules, unstack_module
from nnlib.transforms import remat, scan
from nnlib.transforms.effects import is_idle


class Stack(Module):
    """`x = layer(x, *args, **kwargs)` for each of `layers` in turn, traced once at any depth.

    The layers must have one structure, and must keep the shape of `x`. Their arrays are copied
    into `.layers`, one module whose arrays have a leading axis of `depth`, so paths have no index. Each
    layer has its own buffers and draws the keys that it would in a `Sequential`. With `remat`, only each
    layer's input is kept for the backward pass. If the layers change the dtype of `x`, the wider of the two
    is what passes between them.

    >>> stack = nn.Stack([nn.Linear(4, 4, key=seed) for seed in range(3)])
    >>> nn.state(stack)["layers.weight"].shape, stack(jnp.ones(4)).shape
    ((3, 4, 4), (4,))
    """

    __stacked__ = True

    def __init__(self, layers: Iterable[Module], *, remat: bool = False) -> None:
        layers = [layers] if isinstance(layers, Module) else list(layers)
        if not layers or not all(isinstance(layer, Module) for layer in layers):
            raise TypeError(
                "Stack takes a list of one or more modules. Put plain functions inside those modules."
            )
        self.layers: Any = stack_modules(layers)
        self.depth = len(layers)
        self.remat = remat

    def __call__(self, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_idle():
            return _run(self, x, args, kwargs)
        # Nothing can be written or drawn, so a cached trace is safe, and eager calls compile only once.
        return _run_cached(self, x, *jax.tree.map(_untraced, (args, kwargs), is_leaf=is_node))


def _untraced(x: Any) -> Any:
    return x if isinstance(x, (Module, *ARRAY_TYPES)) else Slot("", STATIC, fingerprint(x), x)


class _Widened(Exception):
    """A layer returns a wider dtype than it was given, so the loop must carry that one."""


def _cast(tree: Any, dtypes: list[Any]) -> Any:
    leaves, treedef = jax.tree.flatten(tree)
    return treedef.unflatten(jax.lax.convert_element_type(*pair) for pair in zip(leaves, dtypes, strict=True))


def _dtypes(tree: Any) -> list[Any]:
    return [jax.typeof(x).dtype for x in jax.tree.leaves(tree)]


def _placed_like(y: Any, x: Any) -> Any:
    """On an Explicit mesh a sharding is part of the type, which a loop must keep."""
    before, after = jax.typeof(x).sharding, jax.typeof(y).sharding
    if before.spec == after.spec or not after.mesh.explicit_axes:
        return y
    return jax.sharding.reshard(y, after.update(spec=before.spec))


def _run(self: Stack, x: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    narrower: list[Any] = []

    def step(x: Any, layer: Any) -> tuple[Any, None]:
        y = (remat(layer, prevent_cse=False) if self.remat else layer)(x, *args, **kwargs)
        if difference := first_difference(x, y, shapes=False) or _other_shape(x, y):
            raise TypeError(
                f"The layers of {label(self)} must return what they take, but {difference}. "
                "Move the layer that changes it out of the Stack."
            )
        y = jax.tree.map(_placed_like, y, x)
        if _dtypes(x) == _dtypes(y):
            return y, None
        wide = list(map(jnp.promote_types, _dtypes(x), _dtypes(y)))
        if wide != _dtypes(x):
            raise _Widened(wide)
        narrower[:] = _dtypes(y)
        return _cast(y, wide), None

    try:
        out = scan(step, x, self.layers, length=self.depth)[0]
    except _Widened as widened:
        return _run(self, _cast(x, widened.args[0]), args, kwargs)
    return _cast(out, narrower) if narrower else out


def _other_shape(x: Any, y: Any) -> str | None:
    pairs = zip(map(jnp.shape, jax.tree.leaves(x)), map(jnp.shape, jax.tree.leaves(y)), strict=True)
    return next((f"they turn the shape {a} into {b}" for a, b in pairs if a != b), None)


_run_cached = jax.jit(_run)


def unstack(stack: Stack) -> list[Any]:
    """The layers of a `Stack`, each with arrays of its own.

    >>> [layer.weight.shape for layer in nn.unstack(nn.Stack([nn.Linear(4, 4, key=0), nn.Linear(4, 4, key=1)]))]
    [(4, 4), (4, 4)]
    """
    if not isinstance(stack, Stack):
        raise TypeError(f"nn.unstack takes an nn.Stack, but got {type(stack).__name__}.")
    return unstack_module(stack.layers, stack.depth)
