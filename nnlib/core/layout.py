"""A module's layout: all there is to know about it except its arrays and submodules."""

import dataclasses
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, MappingView
from typing import Any, ClassVar

import jax
from jax import tree_util

from nnlib.core.cells import Cell
from nnlib.core.kinds import ARRAY_TYPES, Buffer, Kind
from nnlib.core.readonly import lock
from nnlib.core.static import fingerprint, picklable, snapshot

MODULE, STATIC = "module", "static"
Role = Kind | str


class Node:
    """What the graph algorithms need of a module. `Module` adds the behaviour."""

    __layout__: "Layout" = None  # type: ignore[assignment]  # None until the constructor returns
    __cells__: dict[str, Cell] | None = None  # during a call, the buffers live here and not in __dict__
    __ties__: Any = None  # where submodules are shared; None until first needed
    __stacked__: ClassVar[bool] = False  # whether the submodules' arrays have a leading axis of `self.depth`


_ITEMS = (Node, Iterator, MappingView)  # JAX warns about the last two before we could refuse them


def is_node(value: Any) -> bool:
    return isinstance(value, Node)


def is_item(value: Any) -> bool:
    """Where the flattening of a container stops. None is an item so that it has a path."""
    return value is None or isinstance(value, _ITEMS)


def join(*paths: str) -> str:
    return ".".join(filter(None, paths))


def dotted(keys: Iterable[Any]) -> str:
    """A JAX key path as a dotted path."""
    return tree_util.keystr(tuple(keys), simple=True, separator=".")


@dataclasses.dataclass(frozen=True)
class Slot:
    """One place in a module: an attribute, or an item of a container in an attribute."""

    path: str
    role: Role
    key: Hashable = dataclasses.field(default=None, repr=False)
    value: Any = dataclasses.field(default=None, compare=False)  # for a static slot

    @staticmethod
    def static(path: str, value: Any, owner: str = "") -> "Slot":
        value = snapshot(value, join(owner, path))
        return Slot(path, STATIC, fingerprint(value), value)

    def __reduce__(self) -> Any:
        if self.role != STATIC:
            return _unpickled_slot, (self.path, None if self.role is MODULE else self.role)
        return Slot.static, (self.path, picklable(self.value))


def _unpickled_slot(path: str, kind: Kind | None) -> Slot:
    return Slot(path, kind or MODULE)  # roles compare by identity, which a pickled string loses


# Among the children of a container a static slot is no leaf, and it unflattens to its value.
tree_util.register_pytree_node(Slot, lambda slot: ((), slot), lambda slot, _: slot.value)


@dataclasses.dataclass(frozen=True)
class Field:
    """One attribute. It has a `treedef` if it is a container with arrays or modules in it."""

    name: str
    slots: tuple[Slot, ...]
    treedef: Any = None

    def split(self, value: Any) -> list[Any]:
        return [value] if self.treedef is None else self.treedef.flatten_up_to(value)

    def combine(self, items: Iterator[Any]) -> Any:
        """Take this field's items from `items`."""
        return (
            next(items) if self.treedef is None else self.treedef.unflatten([next(items) for _ in self.slots])
        )

    def __reduce__(self) -> Any:
        # The read-only classes in a treedef do not pickle, but their instances do.
        return _unpickled_field, (self.name, self.slots, self.combine(iter(range(len(self.slots)))))


def _unpickled_field(name: str, slots: tuple[Slot, ...], skeleton: Any) -> Field:
    return Field(name, slots, None if type(skeleton) is int else jax.tree.structure(lock(skeleton, is_item)))


def analyse(
    owner: str, name: str, value: Any, classify: Callable[[str, Any], tuple[Kind, Any]]
) -> tuple[Field, Any]:
    """The field for an attribute, and the value to store. `classify(path, array)` gives an array's kind and form."""
    locked = lock(value, is_item)
    found, treedef = jax.tree.flatten_with_path(locked, is_leaf=is_item)
    if not any(isinstance(item, (Node, *ARRAY_TYPES)) for _, item in found):
        slot = Slot.static(name, value, owner)
        return Field(name, (slot,)), slot.value
    slots, items = [], []
    for keys, item in found:
        path = join(name, dotted(keys))
        if isinstance(item, Node):
            if item.__layout__ is None:
                raise TypeError(
                    f"{join(owner, path)} is a {type(item).__name__} whose __init__ still runs, which makes a "
                    "cycle. Pass a submodule what it needs from its parent when you call it."
                )
            slots.append(Slot(path, MODULE))
        elif isinstance(item, ARRAY_TYPES):
            kind, item = classify(path, item)
            slots.append(Slot(path, kind))
        else:
            slots.append(Slot.static(path, item, owner))
            item = slots[-1].value
        items.append(item)
    field = Field(name, tuple(slots), treedef if found[0][0] else None)
    return field, field.combine(iter(items))


class Layout:
    """A class and its fields. Equal layouts are one object, so treedefs compare by identity."""

    _interned: ClassVar[Any] = weakref.WeakValueDictionary()

    def __init__(self, cls: Any, fields: tuple[Field, ...]) -> None:
        self.cls, self.fields = cls, fields
        self.dynamic = tuple(f for f in fields if f.treedef is not None or f.slots[0].role != STATIC)
        self.names = tuple(f.name for f in self.dynamic)
        self.slots = tuple(slot for f in self.dynamic for slot in f.slots)
        self.submodules = tuple(i for i, slot in enumerate(self.slots) if slot.role == MODULE)
        # The attributes that a call may rewrite hold only buffers, and perhaps None.
        self.buffers = tuple(
            f
            for f in self.dynamic
            if all(s.role is Buffer or (s.role, s.value) == (STATIC, None) for s in f.slots)
        )
        self.mixed = tuple(
            (i, f) for i, f in enumerate(self.dynamic) if any(s.role == STATIC for s in f.slots)
        )
        self.has_containers = any(f.treedef is not None for f in self.dynamic)
        names = set(self.names)
        self.statics = {f.name: f.slots[0].value for f in fields if f.name not in names} | {
            "__layout__": self
        }

    @staticmethod
    def of(cls: Any, fields: Iterable[Field]) -> "Layout":
        key = cls, tuple(fields)
        return Layout._interned.get(key) or Layout._interned.setdefault(key, Layout(*key))

    def with_static(self, name: str, value: Any) -> "Layout":
        fields = {f.name: f for f in self.fields} | {name: Field(name, (Slot.static(name, value),))}
        return Layout.of(self.cls, fields.values())

    def __reduce__(self) -> Any:
        return Layout.of, (self.cls, self.fields)

    def __deepcopy__(self, memo: Any) -> "Layout":
        return self

    def __repr__(self) -> str:
        # JAX prints this when two models differ, so it is one line however long the containers are.
        return f"{self.cls.__name__}({', '.join(f'{f.name}={_summary(f)}' for f in self.fields)})"


def show_static(value: Any) -> str:
    """A short, one-line form of a static value."""
    text = getattr(value, "__name__", None) if callable(value) else None
    text = " ".join((text or repr(value)).split())
    return text if len(text) <= 120 else text[:117] + "..."


def _summary(field: Field) -> str:
    groups: dict[str, list[str]] = {}
    for slot in field.slots:
        groups.setdefault(show_static(slot.value) if slot.role == STATIC else str(slot.role), []).append(
            slot.path
        )
    if field.treedef is None:
        return next(iter(groups))
    parts = [
        f"{what} at {' '.join(at)}" if len(at) <= 3 else f"{len(at)} x {what}" for what, at in groups.items()
    ]
    return f"[{'; '.join(parts)}]"


def attributes(node: Node) -> list[Any]:
    """The current values of the attributes that hold arrays or modules."""
    if node.__layout__ is None:
        raise TypeError(
            f"{type(node).__name__} is not a pytree until its __init__ returns. Work on its submodules."
        )
    own, cells = node.__dict__, node.__cells__
    if cells is None:
        return [own[name] for name in node.__layout__.names]
    return [cells[name].get() if name in cells else own[name] for name in node.__layout__.names]


def items(node: Node) -> list[Any]:
    """The current value of each of `node.__layout__.slots`."""
    values, layout = attributes(node), node.__layout__
    if not layout.has_containers:
        return values
    return [item for field, value in zip(layout.dynamic, values, strict=True) for item in field.split(value)]


def from_attributes(layout: Layout, values: Iterable[Any]) -> Any:
    """The inverse of `attributes`. It runs no user code."""
    node = object.__new__(layout.cls)
    node.__dict__.update(layout.statics)
    node.__dict__.update(zip(layout.names, values, strict=False))
    return node


def build(layout: Layout, values: Iterable[Any]) -> Any:
    """The inverse of `items`."""
    if layout.has_containers:
        rest = iter(values)
        values = [field.combine(rest) for field in layout.dynamic]
    return from_attributes(layout, values)


def attach(node: Any, cells: dict[str, Cell] | None) -> Any:
    """Make a node that no one else holds yet keep its buffers in `cells`."""
    if cells:
        for name in cells:
            del node.__dict__[name]
        node.__dict__["__cells__"] = cells
    return node
