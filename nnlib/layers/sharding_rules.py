"""Ready rules for `nn.shard`, and the memory that a placement takes."""

import math
from typing import Any

import jax
from jax.sharding import PartitionSpec

from nnlib.core import All, Filter
from nnlib.core.sharding import axes_of
from nnlib.layers.attention import MultiHeadAttention
from nnlib.layers.transformer import FeedForward

Axis = str | tuple[str, ...]

_NEGLIGIBLE = 1 << 14  # elements; to gather a smaller vector costs more than to keep it everywhere


def data_parallel() -> dict[Filter, Any]:
    """Rules for `nn.shard` that put the whole model on every device. Split the batch yourself.

    >>> nn.data_parallel()
    {Ellipsis: P()}
    """
    return {...: PartitionSpec()}


def fsdp(axis: Axis = "data") -> dict[Filter, Any]:
    """Rules for `nn.shard` that split each array over the mesh axis of the batch: fully sharded data parallelism.

    An array is split along the longest of its axes that the devices divide. Small vectors, and small arrays
    that nothing divides, stay whole; a large array that nothing divides is an error.

    >>> with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((4,), ("data",))):
    ...     layer = nn.shard(jax.eval_shape(lambda: nn.Linear(8, 50, key=0)), nn.fsdp())
    >>> layer.weight.sharding.spec, layer.bias.sharding.spec
    (P('data', None), P())
    """

    def longest(shape: tuple[int, ...], mesh: Any) -> PartitionSpec:
        parts = math.prod(mesh.shape.get(name, 1) for name in axes_of(axis))  # nn.shard names an unknown one
        fitting = [i for i, size in enumerate(shape) if size % parts == 0]
        if math.prod(shape) <= _NEGLIGIBLE and (len(shape) < 2 or not fitting):
            return PartitionSpec()
        chosen = max(fitting or range(len(shape)), key=shape.__getitem__)
        return PartitionSpec(*(axis if i == chosen else None for i in range(len(shape))))

    return {...: longest}


_fsdp = fsdp  # under a name that tensor_parallel's argument does not hide


def _projections(names: tuple[str, ...], leaf: str) -> Filter:
    """This array of these projections in a block, also through a wrapper such as LoRA."""
    endings = tuple(f".{name}{wrapper}.{leaf}" for name in names for wrapper in ("", ".layer"))
    return All((MultiHeadAttention, FeedForward), lambda path, _: f".{path}".endswith(endings))


def tensor_parallel(axis: Axis = "model", *, fsdp: Axis | None = None) -> dict[Filter, Any]:
    """Rules for `nn.shard` that split attention heads and feed-forward units over a mesh axis, as Megatron does.

    `query`, `key`, `value`, `up` and `gate` are split by output, and `out` and `down` by input, so each branch
    of a `TransformerBlock` ends in one sum across devices. All else stays whole. With `fsdp`, the other axis of
    those weights and all other arrays are split over that mesh axis.

    >>> with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((2, 4), ("data", "model"))):
    ...     block = jax.eval_shape(lambda: nn.TransformerBlock(16, 4, key=0))
    ...     block = nn.shard(block, nn.tensor_parallel(fsdp="data"))
    >>> block.mlp.up.weight.sharding.spec, block.mlp.down.weight.sharding.spec
    (P('data', 'model'), P('model', 'data'))
    """
    widening = ("query", "key", "value", "up", "gate")

    def by_output(shape: tuple[int, ...], mesh: Any) -> PartitionSpec:
        return PartitionSpec(fsdp, axis) if len(shape) == 2 else PartitionSpec(axis)

    return {
        (_projections(widening, "weight"), _projections(widening, "bias")): by_output,
        _projections(("out", "down"), "weight"): PartitionSpec(axis, fsdp),
        **(data_parallel() if fsdp is None else _fsdp(fsdp)),
    }


def bytes_per_device(tree: Any) -> int:
    """How much of `tree`, such as a model or an Optimizer, each device holds. It may be abstract.

    >>> nn.bytes_per_device(nn.Linear(3, 2, key=0))
    32
    """
    total = 0
    for x in jax.tree.leaves(tree):
        if hasattr(x, "shape"):
            sharding = getattr(x, "sharding", None)
            total += (
                math.prod(x.shape if sharding is None else sharding.shard_shape(x.shape)) * x.dtype.itemsize
            )
    return total
