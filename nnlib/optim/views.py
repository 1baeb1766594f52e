"""The trees that optax sees, in which an array of a Stack is a tuple of per-layer arrays."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import DictKey, SequenceKey

from nnlib.core.layout import dotted

Index = tuple[int, ...]


class Shape(NamedTuple):
    """A parameter's shape, parted into the depths of the Stacks around it and one layer's shape."""

    depths: tuple[int, ...]
    layer: tuple[int, ...]


class Piece(NamedTuple):
    """One leaf of a tree that optax sees: the layer `index` of the stored array `name`."""

    name: str
    index: Index = ()  # type: ignore[assignment]
    path: str | None = None  # the parameter that it matches element for element, if any
    role: str | None = None  # what it is to that parameter: its value, its gradient, its first moment...


def per_layer(layer: Any, depths: tuple[int, ...]) -> Any:
    """`layer` repeated in nested tuples of these lengths."""
    return (per_layer(layer, depths[1:]),) * depths[0] if depths else layer


def depths_of(pieces: Sequence[Piece]) -> tuple[int, ...]:
    """The leading axes of the array that these pieces make up."""
    return tuple(i + 1 for i in pieces[-1].index)


def take(x: Any, index: Index, axis: int = 0) -> Any:
    """One layer of a stacked array."""
    for i in index:
        if isinstance(x, jax.ShapeDtypeStruct):
            sharding = x.sharding
            if isinstance(sharding, jax.NamedSharding):
                spec = tuple(sharding.spec)
                sharding = sharding.update(spec=jax.P(*spec[:axis], *spec[axis + 1 :]))
            x = x.update(shape=x.shape[:axis] + x.shape[axis + 1 :], sharding=sharding)
        else:
            x = jax.lax.index_in_dim(x, i, axis, keepdims=False)
    return x


def stack(layers: Sequence[Any], depths: tuple[int, ...], axis: int = 0) -> Any:
    """The inverse of taking each layer in turn."""
    if not depths:
        return layers[0]
    n = len(layers) // depths[0]
    return jnp.stack([stack(layers[i : i + n], depths[1:], axis) for i in range(0, len(layers), n)], axis)


def _locate(prefix: str, keys: Any, leaf: Any, shapes: Mapping[str, Shape]) -> Piece:
    """Optax keeps per-parameter state in trees like the parameters', so a leaf's keys name its parameter."""
    for i, key in enumerate(keys):
        if isinstance(key, DictKey) and key.key in shapes:
            depths, layer = shapes[key.key]
            end = i + 1 + len(depths)
            index = tuple(k.idx for k in keys[i + 1 : end] if isinstance(k, SequenceKey))
            if len(index) == len(depths):
                name = f"{prefix}.{dotted(keys[: i + 1] + keys[end:])}"
                role = ".".join([prefix, dotted(keys[:i]), dotted(keys[end:])])
                return Piece(name, index, key.key, role) if leaf.shape == layer else Piece(name, index)
    return Piece(f"{prefix}.{dotted(keys)}")


class View(NamedTuple):
    """How the leaves of a tree map to named arrays."""

    treedef: Any
    pieces: tuple[Piece, ...]

    @staticmethod
    def of(prefix: str, tree: Any, shapes: Mapping[str, Shape]) -> "View":
        leaves, treedef = jax.tree.flatten_with_path(tree)
        pieces = [_locate(prefix, keys, leaf, shapes) for keys, leaf in leaves]
        for positions in View(treedef, tuple(pieces)).positions().values():
            layers = [pieces[i] for i in positions]
            depths = depths_of(layers) if layers[0].path is None else shapes[layers[0].path].depths
            is_full = len(layers) == math.prod(depths) and [p.index for p in layers] == list(
                np.ndindex(depths)
            )
            # A mask may leave some layers of a Stack without this state. Those that have it stay apart.
            if not is_full or len({(leaves[i][1].shape, leaves[i][1].dtype) for i in positions}) > 1:
                for i in positions:
                    pieces[i] = Piece(f"{prefix}.{dotted(leaves[i][0])}")
        return View(treedef, tuple(pieces))

    def positions(self) -> dict[str, list[int]]:
        """For each array, which leaves are its layers."""
        found: dict[str, list[int]] = {}
        for i, piece in enumerate(self.pieces):
            found.setdefault(piece.name, []).append(i)
        return found

    def grouped(self, leaves: Iterable[Any]) -> dict[str, tuple[list[Piece], list[Any]]]:
        """For each array, its pieces and their leaves."""
        leaves = list(leaves)
        return {
            name: ([self.pieces[i] for i in positions], [leaves[i] for i in positions])
            for name, positions in self.positions().items()
        }

    def tree(self, arrays: Any, axis: int = 0) -> Any:
        return self.treedef.unflatten([take(arrays[p.name], p.index, axis) for p in self.pieces])

    def types(self, describe: Callable[[str], jax.ShapeDtypeStruct], axis: int = 0) -> Any:
        """The abstract tree, from a function that gives each array's type."""
        return self.tree({name: describe(name) for name in self.positions()}, axis)

    def arrays(self, tree: Any, axis: int = 0) -> dict[str, Any]:
        groups = self.grouped(self.treedef.flatten_up_to(tree))
        return {name: stack(layers, depths_of(pieces), axis) for name, (pieces, layers) in groups.items()}
