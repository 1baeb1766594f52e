"""How kernels run on Explicit meshes and inside `jax.shard_map`."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec


def spec_of(x: jax.Array) -> tuple[Any, ...]:
    """The Explicit mesh axes that each axis of `x` is split over; None where it is whole."""
    spec = tuple(jax.typeof(x).sharding.spec)
    return spec + (None,) * (x.ndim - len(spec))


def joined(*entries: Any) -> PartitionSpec:
    """A spec of `entries` in which each mesh axis goes to the first entry that asks for it."""
    taken: set[Any] = set()
    spec = []
    for entry in entries:
        names = entry if isinstance(entry, tuple) else (entry,)
        free = tuple(name for name in names if name is not None and name not in taken)
        taken.update(free)
        spec.append(free or None)
    return PartitionSpec(*spec)


def partitioned(fn: Callable[..., Any], out_specs: Any, *arrays: Any) -> Any:
    """`fn(*arrays)`, with its results split as the pytree `out_specs` says on an Explicit mesh.

    An Explicit mesh refuses any operation whose result's placement is ambiguous. Stating the placement once
    and leaving the inside to XLA's partitioner lets one form serve data, tensor and fully sharded parallelism.
    """
    mesh = next((mesh for mesh in _meshes(arrays) if mesh.explicit_axes), None)
    if mesh is None:
        return fn(*arrays)
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), out_specs)
    return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=shardings)(*arrays)


def may_be_split(*arrays: jax.Array) -> bool:
    """Whether XLA's partitioner may split these arrays between devices."""
    return any(mesh.shape[axis] > 1 for mesh in _meshes(arrays) for axis in mesh.auto_axes)


def _meshes(arrays: Any) -> list[Any]:
    return [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays))]


def over_spatial_axes(fn: Callable[[jax.Array], jax.Array], x: jax.Array, rank: int) -> jax.Array:
    """`fn(x)`, which resizes the `rank` axes before the last, with the other axes split as those of `x` are."""
    spec = spec_of(x)
    return partitioned(fn, joined(*spec[: -rank - 1], *[None] * rank, spec[-1]), x)


def varying_axes(x: jax.Array) -> frozenset[Any]:
    """The axes of an enclosing `jax.shard_map` along which `x` differs between devices."""
    return jax.typeof(x).manual_axis_type.varying


def vary_alike(*arrays: jax.Array) -> list[jax.Array]:
    """Mark each array as varying wherever any of them does, as JAX's own operations do to their operands."""
    everywhere = frozenset().union(*map(varying_axes, arrays))
    missing = [tuple(sorted(everywhere - varying_axes(x))) for x in arrays]
    return [
        jax.lax.pcast(x, axes, to="varying") if axes else x for x, axes in zip(arrays, missing, strict=True)
    ]
