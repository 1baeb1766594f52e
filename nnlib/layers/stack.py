"""Like layers, stored stacked and traced once."""

from collections.abc import Iterable
from typing import Any

import jax

from nnlib.core import Module, fingerprint
from nnlib.core.kinds import ARRAY_TYPES
from nnlib.core.layout import STATIC, Slot, is_node
from nnlib.core.stacking import stack_modules, unstack_module
from nnlib.transforms import remat, scan
from nnlib.transforms.effects import is_idle

__all__ = ["Stack", "unstack"]


class Stack(Module):
    """`x = layer(x, *args, **kwargs)` for each of `layers` in turn, traced once at any depth.

    The layers must have one structure, and must keep the shape and dtype of `x`. Their arrays are copied
    into `.layers`, one module whose arrays have a leading axis of `depth`, so paths have no index. Each
    layer has its own buffers and draws the keys that it would in a `Sequential`. With `remat`, only each
    layer's input is kept for the backward pass.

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


def _run(self: Stack, x: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def step(x: Any, layer: Any) -> tuple[Any, None]:
        call = remat(layer, prevent_cse=False) if self.remat else layer
        return call(x, *args, **kwargs), None

    return scan(step, x, self.layers, length=self.depth)[0]


_run_cached = jax.jit(_run)


def unstack(stack: Stack) -> list[Any]:
    """The layers of a `Stack`, each with arrays of its own.

    >>> [layer.weight.shape for layer in nn.unstack(nn.Stack([nn.Linear(4, 4, key=0), nn.Linear(4, 4, key=1)]))]
    [(4, 4), (4, 4)]
    """
    if not isinstance(stack, Stack):
        raise TypeError(f"nn.unstack takes an nn.Stack, but got {type(stack).__name__}.")
    return unstack_module(stack.layers, stack.depth)
