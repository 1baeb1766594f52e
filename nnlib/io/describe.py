"""Writing the description of a model: JSON from a closed set of value types."""

import argparse
import dataclasses
import enum
import functools
import math
import pathlib
import types
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from nnlib.core import Module
from nnlib.core.kinds import ARRAY_TYPES
from nnlib.core.layout import MODULE, STATIC, items, show_static
from nnlib.core.readonly import contents
from nnlib.io.dtypes import dtype_name
from nnlib.io.limits import Budget
from nnlib.io.names import name_of

VERSION = 1
SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
MAPPINGS: dict[str, Any] = {"dict": dict, "ordered_dict": OrderedDict}


def is_record_class(cls: type) -> bool:
    """Whether instances of `cls` are nothing more than their attributes."""
    if issubclass(cls, Module | list | dict | tuple):
        return False
    return dataclasses.is_dataclass(cls) or issubclass(cls, argparse.Namespace | types.SimpleNamespace)


def is_named_tuple_class(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def is_attribute_name(name: Any) -> bool:
    """Python and nnlib give meaning to names such as `__class__`, so a description may not set them."""
    return type(name) is str and name != "" and not (name.startswith("__") and name.endswith("__"))


def below(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)


class _Marked:
    """An array, with the kind that its module gives it."""

    def __init__(self, kind: Any, array: Any) -> None:
        self.kind, self.array = kind, array


class Describer:
    """Turns values into JSON. It collects the modules that it meets, and what it had to name."""

    def __init__(self) -> None:
        self.modules: dict[str, Any] = {}
        self.named: dict[str, Any] = {}
        self.met_array = False
        self.path = ""  # of the value in hand, for errors
        self._names: dict[int, str] = {}
        self._budget = Budget()

    def value(self, x: Any, path: str, depth: int = 0) -> Any:
        self.path = path
        self._budget.spend(1, len(path), depth)
        cls = x.__class__  # the original's, for a read-only container
        if x is None or cls is bool or cls is str or (cls is int and abs(x) < 2**63):
            return x
        if cls is float:
            return x if math.isfinite(x) else {"float": repr(x)}
        if cls is _Marked:
            return self._array(str(x.kind), x.array)
        if isinstance(x, Module):
            return {"module": self._budget.module(id(x), path, depth, lambda: self._module(x, path, depth))}
        if isinstance(x, ARRAY_TYPES):
            return self._array("numpy" if isinstance(x, np.ndarray) else "jax", x)
        return self._compound(x, cls, path, depth) or self._atom(x, cls)

    def _compound(self, x: Any, cls: type, path: str, depth: int) -> Any:
        def each(values: Iterable[Any]) -> list[Any]:
            return [self.value(item, below(path, i), depth + 1) for i, item in enumerate(values)]

        if cls is list:
            return {"list": each(x)}
        if cls in SEQUENCES.values():
            return {cls.__name__: each(x if cls is tuple else sorted(x, key=repr))}
        if cls in MAPPINGS.values():
            pairs = [
                [self.value(k, path, depth + 1), self.value(v, below(path, k), depth + 1)]
                for k, v in x.items()
            ]
            return {"dict" if cls is dict else "ordered_dict": pairs}
        if cls is slice or cls is range:
            return {cls.__name__: each((x.start, x.stop, x.step))}
        if cls is jax.sharding.PartitionSpec and not (x.reduced or x.unreduced):
            return {"partition_spec": each(x)}
        if cls is functools.partial:
            parts = {"function": x.func, "args": x.args, "keywords": x.keywords}
            return {"partial": self._attributes(parts, path, depth)}
        if is_named_tuple_class(cls) or is_record_class(cls):
            attributes = x._asdict() if is_named_tuple_class(cls) else contents(x)[0]
            return {"record": self._name(cls), "attributes": self._attributes(attributes, path, depth)}
        return None

    def _atom(self, x: Any, cls: type) -> Any:
        if isinstance(x, enum.Enum) and x.name in type(x).__members__:
            return {"enum": self._name(cls), "member": x.name}
        if isinstance(x, np.dtype):
            return {"dtype": dtype_name(x)}
        if isinstance(x, np.generic):
            return {"scalar": x.tobytes().hex(), "dtype": dtype_name(x.dtype)}
        if isinstance(x, pathlib.Path):
            return {"path": x.as_posix()}
        if cls is int:
            return {"int": hex(x)}
        if cls is complex:
            return {"complex": [repr(x.real), repr(x.imag)]}
        if cls is bytes:
            return {"bytes": x.hex()}
        return {"ellipsis": None} if x is ... else {"named": self._name(x)}

    def _name(self, x: Any) -> str:
        if id(x) not in self._names:
            if (name := name_of(x)) is None:
                kind = "a function with no top-level name" if callable(x) else f"a {type(x).__name__}"
                raise TypeError(f"it is {kind} ({show_static(x)})")
            if self.named.setdefault(name, x) is not x:
                raise TypeError(
                    f"it uses a second definition of {name}, which a name cannot tell from the first"
                )
            self._names[id(x)] = name
        return self._names[id(x)]

    def _array(self, kind: str, x: Any) -> Any:
        if not isinstance(x, ARRAY_TYPES):
            raise TypeError(f"it is {show_static(x)}, where an array belongs")
        self.met_array = True
        return {"array": kind, "dtype": dtype_name(x.dtype), "shape": list(x.shape)}

    def _attributes(self, attributes: dict[str, Any], path: str, depth: int) -> dict[str, Any]:
        for name in attributes:
            if not is_attribute_name(name):
                self.path = below(path, name)
                raise TypeError("its name is reserved")
        return {name: self.value(x, below(path, name), depth + 1) for name, x in attributes.items()}

    def _module(self, module: Module, path: str, depth: int) -> str:
        layout = module.__layout__
        pairs = zip(layout.slots, items(module), strict=True)
        marked = (x if slot.role in (MODULE, STATIC) else _Marked(slot.role, x) for slot, x in pairs)
        values = layout.statics | {field.name: field.combine(marked) for field in layout.dynamic}
        key = path
        while key in self.modules:  # dict keys such as 1 and "1" give two modules one path
            key += "'"
        self.modules[key] = entry = {"type": self._name(layout.cls)}
        entry["attributes"] = self._attributes({f.name: values[f.name] for f in layout.fields}, path, depth)  # type: ignore[assignment]
        return key


def to_config(model: Any) -> dict[str, Any]:
    """Describe a model, or a pytree of models, as a dict that `json.dumps` takes.

    The description lists each module's type and attributes, each array's kind, shape and dtype, and what is
    shared. It is read from the model as it is now, so it stays true after surgery. It holds no weights.

    >>> nn.to_config(nn.Dropout(0.1))["modules"]
    {'': {'type': 'nnlib.Dropout', 'attributes': {'rate': 0.1, 'training': True}}}
    """
    describer = Describer()
    try:
        tree = describer.value(model, "")
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"Cannot describe {describer.path or 'the model'!r:.200}: {error}. A description holds modules, "
            "plain values, dataclasses, top-level functions and functools.partial of them."
        ) from None
    return {"version": VERSION, "tree": tree, "modules": describer.modules}
