"""Read-only versions of the lists, dicts and config objects that a module holds."""

import dataclasses
import functools
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any, NoReturn

import jax
from jax import tree_util


def _refuse(self: Any, *args: Any, **kwargs: Any) -> NoReturn:
    raise TypeError(
        f"This {_original(self).__name__} belongs to a module, so it is read-only. "
        "Edit a copy.deepcopy of it and put that in with nn.replace(model, {path: copy})."
    )


_EDITS = "__setattr__ __delattr__ __setitem__ __delitem__ __iadd__ __imul__ __ior__"
_CONTAINER_EDITS = " append clear extend insert pop popitem remove reverse setdefault sort update"


class ReadOnly:
    """The base of every read-only class. Copies and pickles of an instance are editable again."""

    __slots__ = ()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return assemble, (_original(self), *contents(self))


def _original(value: Any) -> type:
    cls = type(value)
    return cls.__bases__[1] if issubclass(cls, ReadOnly) else cls


def contents(value: Any) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """The attributes and the items of a list, a dict or a plain Python object."""
    attributes = dict(getattr(value, "__dict__", {}))
    for cls in type(value).__mro__:
        slots = vars(cls).get("__slots__", ())
        for name in [slots] if isinstance(slots, str) else slots:
            if name not in ("__dict__", "__weakref__") and hasattr(value, name):
                attributes[name] = getattr(value, name)
    if isinstance(value, list):
        return attributes, dict(enumerate(value))
    return attributes, dict(value.items()) if isinstance(value, dict) else {}


def assemble(cls: type, attributes: dict[str, Any], items: dict[Any, Any]) -> Any:
    """The inverse of `contents`. It runs no `__init__` and passes any `__setattr__` by."""
    value: Any = cls.__new__(cls)  # type: ignore[call-overload]
    if isinstance(value, list):
        list.extend(value, items.values())
    elif isinstance(value, dict):
        for key, item in items.items():
            (OrderedDict if isinstance(value, OrderedDict) else dict).__setitem__(value, key, item)
    for name, attribute in attributes.items():
        object.__setattr__(value, name, attribute)
    return value


@functools.cache
def read_only(cls: type) -> type:
    """The subclass of `cls` that refuses edits, or `cls` itself where it does that already."""
    if issubclass(cls, ReadOnly) or getattr(getattr(cls, "__dataclass_params__", None), "frozen", False):
        return cls
    edits = (_EDITS + _CONTAINER_EDITS * issubclass(cls, list | dict)).split()
    namespace: dict[str, Any] = {name: _refuse for name in edits if hasattr(cls, name)}
    # Dataclasses compare, print and copy by `__class__`, so with this they still act as the original.
    namespace.update(__slots__=(), __module__=cls.__module__, __class__=property(lambda self: cls))
    return type(cls)(cls.__name__, (ReadOnly, cls), namespace)  # type: ignore[misc]


def _one_level(node: Any) -> tuple[list[tuple[Any, Any]], Any]:
    children, treedef = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
    return [(path[0], child) for path, child in children], treedef


@functools.cache
def _read_only_node(cls: type) -> type:
    """`read_only(cls)` for a pytree class, as a pytree with the same children."""
    locked = read_only(cls)
    if locked is not cls:
        tree_util.register_pytree_with_keys(
            locked,
            lambda node: _one_level(assemble(cls, *contents(node))),
            lambda treedef, children: assemble(locked, *contents(treedef.unflatten(children))),
        )
    return locked


ReadOnlyList: Any = read_only(list)
ReadOnlyDict: Any = read_only(dict)
# A pickled treedef finds its classes by name.
ReadOnlyList.__module__, ReadOnlyList.__qualname__ = __name__, "ReadOnlyList"
ReadOnlyDict.__module__, ReadOnlyDict.__qualname__ = __name__, "ReadOnlyDict"
tree_util.register_pytree_with_keys(
    ReadOnlyList,
    lambda xs: ([(tree_util.SequenceKey(i), x) for i, x in enumerate(xs)], None),
    lambda _, children: ReadOnlyList(children),
    lambda xs: (tuple(xs), None),
)
# JAX sorts the keys of a plain dict. These keep their order.
tree_util.register_pytree_with_keys(
    ReadOnlyDict,
    lambda d: ([(tree_util.DictKey(k), v) for k, v in d.items()], tuple(d)),
    lambda keys, children: ReadOnlyDict(zip(keys, children, strict=True)),
    lambda d: (tuple(d.values()), tuple(d)),
)


def lock(tree: Any, is_leaf: Callable[[Any], bool]) -> Any:
    """A copy of the pytree `tree` whose lists, dicts and dataclasses are read-only."""
    if is_leaf(tree) or tree_util.all_leaves([tree]):
        return tree
    if type(tree) in (list, ReadOnlyList):
        return ReadOnlyList(lock(x, is_leaf) for x in tree)
    if type(tree) in (dict, OrderedDict, defaultdict, ReadOnlyDict):
        return ReadOnlyDict((k, lock(v, is_leaf)) for k, v in tree.items())
    children, treedef = _one_level(tree)
    node = treedef.unflatten(lock(child, is_leaf) for _, child in children)
    cls: Any = type(node)
    return assemble(_read_only_node(cls), *contents(node)) if dataclasses.is_dataclass(node) else node
