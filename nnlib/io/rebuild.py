"""Reading a description. It may come from anyone, so nothing in it is imported, called or allocated."""

import dataclasses
import enum
import functools
import inspect
import pathlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from nnlib.core import Buffer, Frozen, Module, Param, walk
from nnlib.core import readonly as records
from nnlib.core.kinds import Kind
from nnlib.core.layout import analyse
from nnlib.core.module import assemble
from nnlib.io.describe import (
    MAPPINGS,
    SEQUENCES,
    VERSION,
    below,
    is_attribute_name,
    is_named_tuple_class,
    is_record_class,
)
from nnlib.io.dtypes import named_dtype
from nnlib.io.limits import MAX_VALUES, Budget, check_module_count
from nnlib.io.names import Classes, Registry
from nnlib.io.tensors import MAX_HEADER, is_shape, parse_json

_KINDS = {"Param": Param, "Buffer": Buffer, "Frozen": Frozen}
# What Python and the core raise for values that are well formed but make no sense, such as a list as a key.
FAULTS = (TypeError, ValueError, AttributeError, OverflowError)


class Rebuilder:
    """The inverse of `Describer`. Arrays come back abstract."""

    def __init__(self, modules: Mapping[str, Any], registry: Registry) -> None:
        self.path = ""  # of the value in hand, for errors
        self._modules, self._registry = modules, registry
        self._budget = Budget()
        self._kinds: dict[int, tuple[Kind, Any]] = {}  # by the array's id; holding it keeps the id in use

    def value(self, node: Any, path: str, depth: int = 0) -> Any:
        self.path = path
        self._budget.spend(1, len(path), depth)
        if node is None or type(node) in (bool, int, float, str):
            return node
        if type(node) is not dict:
            raise ValueError(f"a {type(node).__name__} is not a value of a description")
        if len(node) == 1:
            ((tag, content),) = node.items()
            if type(content) is list:
                return self._collection(tag, content, path, depth)
            return self._single(tag, content, path, depth)
        match node, len(node):
            case {"array": str(kind), "dtype": str(dtype), "shape": shape}, 3 if is_shape(shape):
                return self._array(kind, named_dtype(dtype), tuple(shape))
            case {"record": str(name), "attributes": dict(attributes)}, 2:
                return self._record(self._class(name), self._attributes(attributes, path, depth))
            case {"enum": str(name), "member": str(member)}, 2:
                cls = self._class(name)
                if issubclass(cls, enum.Enum) and member in cls.__members__:
                    return cls[member]
                raise ValueError(f"{name} is not an enum with the member {member!r:.60}")
            case {"scalar": str(digits), "dtype": str(dtype)}, 2:
                return np.frombuffer(bytes.fromhex(digits), named_dtype(dtype)).reshape(())[()]
        raise _malformed(node)

    def _single(self, tag: str, content: Any, path: str, depth: int) -> Any:
        match tag, content:
            case "module", str(key):
                return self._budget.module(key, path, depth, lambda: self._module(key, path, depth))
            case "named", str(name):
                return self._registry.find(name)
            case "dtype", str(name):
                return np.dtype(named_dtype(name))
            case "float", "nan" | "inf" | "-inf":
                return float(content)
            case "int", str(digits):
                return int(digits, 16)
            case "bytes", str(digits):
                return bytes.fromhex(digits)
            case "path", str(text):
                return pathlib.Path(text)
            case "ellipsis", None:
                return ...
            case "partial", {"function": _, "args": {"tuple": _}, "keywords": {"dict": _}}:
                parts = self._attributes(content, path, depth)
                return functools.partial(parts["function"], *parts["args"], **parts["keywords"])
        raise _malformed([tag])

    def _collection(self, tag: str, content: list[Any], path: str, depth: int) -> Any:
        if len(content) > MAX_VALUES:
            self._budget.spend(len(content), 0, depth)  # refuses at once, without reading up to the limit
        if tag in MAPPINGS and all(type(pair) is list and len(pair) == 2 for pair in content):
            result = MAPPINGS[tag]()
            for node, item in content:
                key = self.value(node, path, depth + 1)
                result[_plain(key)] = self.value(item, below(path, key), depth + 1)
            return result
        match tag, content:
            case "complex", [str(real), str(imaginary)]:
                return complex(float(real), float(imaginary))
        values = [self.value(item, below(path, i), depth + 1) for i, item in enumerate(content)]
        self.path = path
        match tag, values:
            case "list", _:
                return values
            case "tuple", _:
                return tuple(values)
            case _ if tag in SEQUENCES:
                return SEQUENCES[tag](map(_plain, values))
            case "slice" | "range", [_, _, _]:
                return (slice if tag == "slice" else range)(*values)
            case "partition_spec", _:
                return jax.sharding.PartitionSpec(*map(_plain, values))
        raise _malformed([tag])

    def _array(self, kind: str, dtype: Any, shape: tuple[int, ...]) -> Any:
        if kind == "numpy":
            return np.broadcast_to(np.zeros((), dtype), shape)  # takes no memory
        array = jax.ShapeDtypeStruct(shape, dtype)
        if kind in _KINDS:
            self._kinds[id(array)] = _KINDS[kind], array
        elif kind != "jax":
            raise ValueError(f"{kind!r:.60} is not a kind of array")
        return array

    def _classify(self, path: str, array: Any) -> tuple[Kind, Any]:
        if id(array) not in self._kinds:
            raise ValueError(f"the array {path!r:.200} is not a Param, a Buffer or Frozen")
        return self._kinds[id(array)]

    def _class(self, name: str) -> type:
        if not isinstance(cls := self._registry.find(name), type):
            raise ValueError(f"{name} is not a class")
        return cls

    def _attributes(self, nodes: dict[str, Any], path: str, depth: int) -> dict[str, Any]:
        for name in nodes:
            if not is_attribute_name(name):
                raise ValueError(f"the attribute name {name!r:.60} is reserved")
        values = {name: self.value(node, below(path, name), depth + 1) for name, node in nodes.items()}
        self.path = path
        return values

    def _record(self, cls: Any, attributes: dict[str, Any]) -> Any:
        if is_named_tuple_class(cls):
            if attributes.keys() != set(cls._fields):
                raise ValueError(f"{cls.__name__} now has other fields than {list(attributes)!r:.200}")
            return tuple.__new__(cls, (attributes[name] for name in cls._fields))
        if not is_record_class(cls):
            raise ValueError(f"{cls.__name__} is not a dataclass, a named tuple or a namespace")
        record = records.assemble(cls, attributes, {})
        fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        if lacking := [field.name for field in fields if field.init and not hasattr(record, field.name)]:
            raise ValueError(f"it has no {lacking} for {cls.__name__}. Give those fields defaults")
        return record

    def _module(self, key: str, path: str, depth: int) -> Module:
        match self._modules.get(key):
            case {"type": str(name), "attributes": {"training": bool()} as nodes, **rest} if not rest:
                cls = self._class(name)
            case _:
                raise ValueError(f"the module {key!r:.200} needs a `type`, and `attributes` with `training`")
        if not issubclass(cls, Module) or inspect.isabstract(cls):
            raise ValueError(f"{name} is not a class of modules")
        values = self._attributes(nodes, path, depth)
        return assemble(cls, {n: analyse(cls.__name__, n, x, self._classify) for n, x in values.items()})


def _plain(key: Any) -> Any:
    """Refuse a module as a key or a member of a set, where no path would lead to it."""
    if any(isinstance(x, Module) for x in jax.tree.leaves(key, is_leaf=lambda x: isinstance(x, Module))):
        raise ValueError("a module is used as a key")
    return key


def _malformed(keys: Any) -> ValueError:
    return ValueError(f"the value with the keys {[str(k)[:30] for k in keys][:5]} is unknown or malformed")


def from_config(config: Mapping[str, Any] | str | bytes, classes: Classes = ()) -> Any:
    """Build the abstract model that `nn.to_config` described, from the dict or from its JSON text.

    The arrays are `jax.ShapeDtypeStruct`s, for `nn.load`, `nn.from_torch` or `nn.with_state` to fill.
    No `__init__` runs and nothing is imported. List your own classes and functions in `classes`, or map the
    names in the description to them. Built-in layers and JAX's activations need no listing.

    >>> model = nn.from_config(nn.to_config(nn.Sequential(nn.Linear(2, 3, key=0), jax.nn.relu)))
    >>> model.layers[0].weight
    ShapeDtypeStruct(shape=(2, 3), dtype=float32)
    """
    registry, place = Registry(classes), ""
    try:
        if isinstance(config, str | bytes):
            if len(config) > MAX_HEADER:
                raise ValueError(f"it is longer than {MAX_HEADER:,} characters")
            config = parse_json(config)
        match config:
            case {"version": int(version)} if version != VERSION:
                raise ValueError(
                    f"it has version {version}, and this nnlib reads version {VERSION}. Upgrade nnlib"
                )
            case {"version": int(), "tree": tree, "modules": dict() as modules}:
                check_module_count(len(modules))
            case _:
                raise ValueError(
                    "it needs an int `version`, a `tree` and `modules`. Pass what nn.to_config gave"
                )
        rebuilder = Rebuilder(modules, registry)
        try:
            model = rebuilder.value(tree, "")
        except FAULTS:
            place = f" at {rebuilder.path!r:.200}" if rebuilder.path else ""
            raise
        walk(model)  # refuses roots that share a module
    except FAULTS as error:
        raise ValueError(f"Cannot read the description{place}: {str(error).rstrip('.'):.600}.") from None
    return model
