"""Like batches, gathered on the host so that one dispatch can train on many."""

import math
from typing import Any

import jax
import numpy as np

from nnlib.io.dtypes import aligned_bytes

_SCALARS = (bool, int, float, complex)

Kind = tuple[Any, ...]
"""A batch's treedef, then all about each leaf that `jax.jit` would compile anew for."""


def open_batch(batch: Any) -> tuple[list[Any], Kind]:
    leaves, treedef = jax.tree.flatten(tuple(batch) if isinstance(batch, tuple | list) else (batch,))
    kind = [treedef]
    for i, x in enumerate(leaves):
        if type(x) in _SCALARS:
            kind.append(type(x))
        elif type(x) is not np.ndarray and isinstance(x, jax.Array):
            kind.append((jax.typeof(x), x.sharding))
        else:
            x = leaves[i] = np.asarray(x)  # a PyTorch tensor, for one
            kind.append((x.shape, x.dtype))
    return leaves, tuple(kind)


def _empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    return aligned_bytes(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


class Chunk:
    """Room for `capacity` batches of one kind, of which `count` are filled.

    Each leaf has a column. Host arrays are copied into one array, since JAX reads them later and a loader may reuse
    its memory. What lies on a device already, and Python numbers, whose types are weak, stay a list.
    """

    def __init__(self, leaves: list[Any], kind: Kind, capacity: int, is_small: bool) -> None:
        self.kind, self.capacity, self.is_small, self.count = kind, capacity, is_small, 0
        self.columns: list[Any] = [
            _empty((capacity, *x.shape), x.dtype) if type(x) is np.ndarray else [x] * capacity for x in leaves
        ]

    def add(self, leaves: list[Any]) -> None:
        for column, x in zip(self.columns, leaves, strict=True):
            column[self.count] = x
        self.count += 1

    def batch(self, index: int) -> tuple[Any, ...]:
        return self.kind[0].unflatten([column[index] for column in self.columns])
