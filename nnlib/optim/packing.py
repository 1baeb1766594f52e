"""Named arrays stored in few buffers. JAX's dispatch costs time for each buffer, whatever its size."""

import functools
import itertools
import math
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from nnlib.core.kinds import is_key
from nnlib.core.sharding import constrain, is_known
from nnlib.core.tasks import map_in_tasks

LARGEST_PACKED = 1 << 14  # elements; copying a larger array in and out costs more than its own buffer does

Arrays = dict[str, Any]
Bin = tuple[str, ...]  # the names of the arrays in one buffer; one that is alone keeps its shape


class _Names(tuple[str, ...]):
    """A `Bin` that hashes once, since it is looked up for each of its members."""

    @functools.cached_property
    def _hash(self) -> int:
        return super().__hash__()

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> Any:
        return _Names, (tuple(self),)  # a string's hash differs between processes


class Spec(NamedTuple):
    """What is known of an array before it exists."""

    shape: tuple[int, ...]
    dtype: Any
    sharding: NamedSharding | None  # on an abstract mesh

    @property
    def is_key(self) -> bool:
        return is_key(self.dtype)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.shape + _key_shape(self.dtype) if self.is_key else self.shape

    @property
    def is_packable(self) -> bool:
        is_whole = self.sharding is None or all(entry is None for entry in self.sharding.spec)
        return is_whole and math.prod(self.shape) <= LARGEST_PACKED

    def struct(self) -> jax.ShapeDtypeStruct:
        sharding = self.sharding
        if sharding is not None:
            known = (None if entry is PartitionSpec.UNCONSTRAINED else entry for entry in sharding.spec)
            sharding = sharding.update(spec=PartitionSpec(*known))
        return jax.ShapeDtypeStruct(self.shape, self.dtype, sharding=sharding)


@functools.cache
def _key_shape(dtype: Any) -> tuple[int, ...]:
    return jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct((), dtype)).shape


def join(arrays: Sequence[jax.Array], batch: tuple[int, ...] = ()) -> jax.Array:
    """The arrays as a buffer holds them. `batch` is the leading axes that a vmap left on each."""
    if len(arrays) == 1:
        return arrays[0]
    flat = [lax.reshape(x, (*batch, math.prod(x.shape[len(batch) :]))) for x in arrays]
    # XLA would fuse the concatenation into each of its users, which is slow to compile and to run.
    return lax.optimization_barrier(lax.concatenate(flat, len(batch)))


class Layout:
    """Which buffer holds each array. Small arrays of one group and one dtype share a buffer."""

    def __init__(self, specs: Mapping[str, Spec], groups: Mapping[str, Hashable]) -> None:
        members: dict[Hashable, list[str]] = {}
        for name, spec in specs.items():
            dtype = jnp.dtype("int32") if spec.is_key else spec.dtype
            members.setdefault((groups.get(name), dtype) if spec.is_packable else name, []).append(name)
        self.specs = dict(specs)
        self.bins: tuple[Bin, ...] = tuple(map(_Names, members.values()))
        self.bin_of = {name: names for names in self.bins for name in names}

    def sharding(self, names: Bin) -> NamedSharding | None:
        sharding = self.specs[names[0]].sharding
        return sharding if sharding is None or len(names) == 1 else sharding.update(spec=PartitionSpec())

    def shape(self, names: Bin) -> tuple[int, ...]:
        shapes = [self.specs[name].stored_shape for name in names]
        return shapes[0] if len(names) == 1 else (sum(map(math.prod, shapes)),)

    def pack(self, names: Bin, arrays: Mapping[str, Any], batch: tuple[int, ...] = ()) -> jax.Array:
        def stored(name: str) -> jax.Array:
            # Typed keys dispatch slowly and cannot cross processes. As int32 they share the counts' buffer.
            if self.specs[name].is_key:
                return lax.bitcast_convert_type(jax.random.key_data(arrays[name]), jnp.int32)
            return jnp.asarray(arrays[name], self.specs[name].dtype)

        return join([stored(name) for name in names], batch)

    def unpack(self, names: Bin, buffer: jax.Array) -> Arrays:
        if len(names) == 1:
            return {names[0]: self._typed(names[0], buffer)}
        parts = lax.split(
            buffer, [math.prod(self.specs[name].stored_shape) for name in names], buffer.ndim - 1
        )
        return {name: self._shaped(name, part) for name, part in zip(names, parts, strict=True)}

    def unpack_one(self, name: str, buffer: jax.Array) -> jax.Array:
        if len(self.bin_of[name]) == 1:
            return self._typed(name, buffer)
        return self._shaped(name, lax.slice_in_dim(buffer, *self._spans[name], axis=-1))

    def _shaped(self, name: str, flat: jax.Array) -> jax.Array:
        return self._typed(name, lax.reshape(flat, flat.shape[:-1] + self.specs[name].stored_shape))

    def _typed(self, name: str, x: jax.Array) -> jax.Array:
        if self.specs[name].is_key:
            return jax.random.wrap_key_data(
                lax.bitcast_convert_type(x, jnp.uint32), dtype=self.specs[name].dtype
            )
        return x

    @functools.cached_property
    def _spans(self) -> dict[str, tuple[int, int]]:
        spans: dict[str, tuple[int, int]] = {}
        for names in self.bins:
            ends = itertools.accumulate(
                (math.prod(self.specs[name].stored_shape) for name in names), initial=0
            )
            spans.update(zip(names, itertools.pairwise(ends), strict=True))
        return spans


class Store:
    """A layout with its buffers. It unpacks a buffer when an array in it is first read."""

    def __init__(self, layout: Layout, buffers: Sequence[Any]) -> None:
        self.layout = layout
        self.buffers = dict(zip(layout.bins, buffers, strict=True))
        self._read: Arrays = {}

    def __getitem__(self, name: str) -> jax.Array:
        if name not in self._read:
            names = self.layout.bin_of[name]
            for member, x in self.layout.unpack(names, self.buffers[names]).items():
                self._read.setdefault(member, x)
        return self._read[name]

    def unpack(self, name: str) -> jax.Array:
        """An array that is not remembered, so that it may belong to an inner trace."""
        return self.layout.unpack_one(name, self.buffers[self.layout.bin_of[name]])

    def read_matrices(self, names: Iterable[str]) -> None:
        """Unpack ahead those that XLA will copy out. A vector's slice it fuses into the operation that reads it."""
        layout = self.layout
        packed = [name for name in names if len(layout.bin_of[name]) > 1 < len(layout.specs[name].shape)]
        self._read.update(zip(packed, map_in_tasks(self.unpack, packed), strict=True))

    @functools.cached_property
    def batch(self) -> tuple[int, ...]:
        """The leading axes of buffers that came out of a vmap or a scan."""
        names, buffer = next(iter(self.buffers.items()))
        return buffer.shape[: buffer.ndim - len(self.layout.shape(names))]

    def describe(self, name: str) -> jax.ShapeDtypeStruct:
        """The type and the placement of an array, also when the buffers are abstract."""
        names, spec = self.layout.bin_of[name], self.layout.specs[name]
        buffer, shape = self.buffers[names], self.batch + spec.shape
        sharding = jax.typeof(buffer).sharding if isinstance(buffer, jax.core.Tracer) else buffer.sharding
        if isinstance(sharding, NamedSharding):
            kept = tuple(sharding.spec)[: len(shape if len(names) == 1 else self.batch)]
            sharding = None if sharding.mesh.empty else sharding.update(spec=PartitionSpec(*kept))
        return jax.ShapeDtypeStruct(shape, spec.dtype, sharding=sharding)

    def replace(self, arrays: Mapping[str, Any], buffers: Mapping[Bin, jax.Array] | None = None) -> "Store":
        """A store with some arrays, and some whole buffers, swapped."""
        new = self.buffers | dict(buffers or {})
        for names in dict.fromkeys(self.layout.bin_of[name] for name in arrays):
            members = {name: arrays[name] if name in arrays else self[name] for name in names}
            new[names] = self.layout.pack(names, members, self.batch)
        for names, old in self.buffers.items():
            sharding = self.layout.sharding(names)
            # Left alone, XLA may return a buffer placed otherwise than it came, and the step compiles again.
            if sharding is None or not is_known(sharding) or new[names] is old or self.batch:
                continue
            if jax.typeof(old).sharding.mesh == sharding.mesh:
                new[names] = constrain(new[names], sharding)
        return Store(self.layout, list(new.values()))

    def chosen(self, flag: jax.Array, old: "Store", settled: Container[Bin] = ()) -> "Store":
        """This store if `flag` holds, and `old` if not. The `settled` buffers are this store's either way."""
        pairs = ((names, x, old.buffers[names]) for names, x in self.buffers.items())
        return old.replace(
            {}, {names: x if x is y or names in settled else jnp.where(flag, x, y) for names, x, y in pairs}
        )

    def copies(self) -> tuple[jax.Array, ...]:
        """Buffers that alias nothing, so that donating them is safe. Under jit the copies cost nothing."""
        return tuple(map(jnp.copy, self.buffers.values()))
