"""Placing a model's arrays on a mesh of devices."""

import math
import weakref
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec

from nnlib.core.compare import show_array
from nnlib.core.dicts import merge, split
from nnlib.core.filters import Filter, nothing_to_do, select
from nnlib.core.graph import Entry, walk

T = TypeVar("T")

# A tracer does not show its placement on Auto axes, so what `shard` gave it waits here, under its id.
_placed: dict[int, NamedSharding] = {}


def axes_of(entry: Any) -> tuple[str, ...]:
    """The mesh axes that one entry of a PartitionSpec names."""
    if entry is None or entry is PartitionSpec.UNCONSTRAINED:
        return ()
    return entry if isinstance(entry, tuple) else (entry,)


def sharding_of(x: Any) -> NamedSharding | None:
    """How `x` lies on an abstract mesh, or None if on none. What a tracer does not show is UNCONSTRAINED."""
    if not isinstance(x, jax.core.Tracer) or id(x) in _placed:
        sharding = _placed.get(id(x)) or getattr(x, "sharding", None)
        if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
            return None
        return _spelled(sharding.mesh.abstract_mesh, sharding.spec, x.ndim, None)
    sharding = jax.typeof(x).sharding
    mesh = jax.sharding.get_abstract_mesh() if sharding.mesh.empty else sharding.mesh
    if mesh.empty or mesh.manual_axes:
        return None
    return _spelled(mesh, sharding.spec, x.ndim, PartitionSpec.UNCONSTRAINED if mesh.auto_axes else None)


def is_known(sharding: NamedSharding) -> bool:
    return PartitionSpec.UNCONSTRAINED not in tuple(sharding.spec)


def _spelled(mesh: Any, spec: PartitionSpec, ndim: int, blank: Any) -> NamedSharding:
    """The sharding as JAX writes that of a result. To jit, another spelling is another placement."""
    entries = [blank if entry is None else entry for entry in [*spec, *[None] * ndim][:ndim]]
    while entries and entries[-1] is None and not mesh.explicit_axes:
        entries.pop()
    return NamedSharding(mesh, PartitionSpec(*entries))


def constrain(x: jax.Array, sharding: NamedSharding) -> jax.Array:
    """`x` with this sharding, under a trace too, whether the mesh's axes are Explicit, Auto or both."""
    mesh = sharding.mesh

    def over(axes: tuple[str, ...], unknown: Any) -> NamedSharding:
        entries = (
            unknown if e is PartitionSpec.UNCONSTRAINED else tuple(a for a in axes_of(e) if a in axes) or None
            for e in sharding.spec
        )
        return NamedSharding(mesh, PartitionSpec(*entries))

    if mesh.explicit_axes:
        x = jax.reshard(x, over(mesh.explicit_axes, None))
    if mesh.auto_axes:
        x = jax.lax.with_sharding_constraint(x, over(mesh.auto_axes, PartitionSpec.UNCONSTRAINED))
    return x


def _spec_for(entry: Entry, rule: Any, mesh: Any) -> PartitionSpec:
    """The checked spec of a whole array. A rule speaks of one layer, so a Stack's axes come before it."""
    shape = entry.value.shape[entry.stacked :]
    spec = rule(shape, mesh) if callable(rule) else rule
    start = f"nn.shard cannot place {entry.path!r} ({show_array(entry.value)}) as {spec}:"
    if not isinstance(spec, PartitionSpec):
        raise TypeError(f"{start} a rule must give a PartitionSpec, such as jax.P('data', None).")
    if len(spec) > len(shape):
        inside = " in each layer of its Stack, whose depth a spec leaves out" if entry.stacked else ""
        raise ValueError(f"{start} it has {len(shape)} axes{inside}. Shorten the spec, or narrow the filter.")
    names = [name for axes in spec for name in axes_of(axes)]
    for name in names:
        if name not in mesh.shape:
            raise ValueError(f"{start} the mesh has no axis {name!r}. Use one of {mesh.axis_names}.")
        if names.count(name) > 1:
            raise ValueError(f"{start} the mesh axis {name!r} appears twice. Give it to one array axis.")
    for size, axes in zip(shape, spec, strict=False):
        parts = math.prod(mesh.shape[name] for name in axes_of(axes))
        if size % parts:
            raise ValueError(
                f"{start} the {parts} devices of {axes!r} do not divide an axis of {size}. "
                "Split another axis, or give this array jax.P() in an earlier rule."
            )
    return PartitionSpec(*[None] * entry.stacked, *spec)


def _place_traced(x: Any, sharding: NamedSharding) -> jax.Array:
    x = constrain(x, sharding)
    _placed[id(x)] = sharding
    weakref.finalize(x, _placed.pop, id(x), None)
    return x


def _place(x: Any, spec: PartitionSpec) -> Any:
    abstract = jax.sharding.get_abstract_mesh()
    if isinstance(x, jax.core.Tracer):
        return _place_traced(x, NamedSharding(abstract, spec))
    try:
        mesh = jax.sharding.get_mesh()
    except ValueError:  # a concrete array under jit, where JAX shows only the abstract mesh
        return _place_traced(x, NamedSharding(abstract, spec))
    if isinstance(x, jax.ShapeDtypeStruct):
        return x.update(sharding=NamedSharding(abstract if mesh.empty else mesh, spec))
    return jax.device_put(x, NamedSharding(mesh, spec))


def shard(tree: T, rules: Mapping[Filter, Any]) -> T:
    """`tree` placed on the current mesh by `{filter: PartitionSpec}`.

    The first rule that takes an array wins, and an array that none takes is copied to every device. A spec
    describes one layer, also in a `Stack`. In place of a spec, a rule may hold a function
    `(shape, mesh) -> spec`. Under `jax.jit`, `nn.shard(Model(key), rules)` makes each array where it will
    live, so the model never has to fit on one device. `nn.Optimizer` and `nn.load` keep the placement.

    >>> with jax.set_mesh(jax.make_mesh((1,), ("model",))):
    ...     layer = nn.shard(nn.Linear(4, 8, key=0), {"weight": jax.P(None, "model")})
    >>> layer.weight.sharding.spec
    P(None, 'model')
    """
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        raise ValueError("nn.shard needs a mesh. Call it inside `with jax.set_mesh(jax.make_mesh(...)):`.")
    if not isinstance(rules, Mapping):
        raise TypeError(
            f"nn.shard takes a dict from filter to PartitionSpec, but got {type(rules).__name__}."
        )
    entries = walk(tree)
    specs: dict[str, PartitionSpec] = {}
    for where, rule in rules.items():
        taken = select(entries, where)
        if not taken and where is not ...:
            raise nothing_to_do("A rule of nn.shard", where, "array")
        specs |= {e.path: _spec_for(e, rule, mesh) for e in taken if e.path not in specs}
    graphdef, arrays = split(tree)
    return merge(graphdef, {path: _place(x, specs.get(path, PartitionSpec())) for path, x in arrays.items()})
