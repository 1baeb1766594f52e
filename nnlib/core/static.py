"""Static values: a private, read-only snapshot of each, and a fingerprint that compares them by value."""

import builtins
import dataclasses
import dis
import enum
import functools
import pkgutil
import random
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MappingView
from typing import Any

import numpy as np

from nnlib.core.kinds import ARRAY_TYPES
from nnlib.core.readonly import assemble, contents, read_only

_ATOMS = frozenset({type(None), bool, int, str, bytes})
_CHANGING = Iterator | MappingView | random.Random | np.random.Generator | np.random.RandomState
_LIBRARIES = sys.stdlib_module_names | {"jax", "jaxlib", "ml_dtypes", "nnlib", "numpy", "optax"}

Parts = dict[Any, Any]


class _Identity:
    """Compares an object by identity, and keeps it alive so that its id is not reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value


def is_importable(value: Any) -> bool:
    """Whether `value` is what its module holds under its name."""
    found = sys.modules.get(getattr(value, "__module__", None) or "")
    for name in getattr(value, "__qualname__", "?").split("."):
        found = getattr(found, name, None)
    return found is value


def from_library(value: Any) -> bool:
    return (value.__module__ or "").partition(".")[0] in _LIBRARIES


def _is_module(value: Any) -> bool:
    return hasattr(type(value), "__layout__")


def _is_record(value: Any) -> bool:
    """Whether `value` is a list, a dict or a config object: nothing more than its attributes and items."""
    if isinstance(value, type | enum.Enum):
        return False
    if isinstance(value, list | dict | types.SimpleNamespace) or dataclasses.is_dataclass(value):
        return True
    if type(value).__new__ is not object.__new__ or (
        from_library(type(value)) and isinstance(value, Hashable)
    ):
        return False
    # An object with nothing in it is a sentinel, whose identity is all that matters.
    return callable(value) or any(not name.startswith("__") for name in dir(value))


def _open_function(fn: Any) -> tuple[Parts, Callable[[Parts], Any]]:
    cells = dict(zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True))
    parts = {name: cell.cell_contents for name, cell in cells.items() if cell != types.CellType()}

    def close(new: Parts) -> Any:
        if not (cells or fn.__defaults__ or fn.__kwdefaults__):
            return fn
        closure = tuple(types.CellType(new[name]) if name in new else cell for name, cell in cells.items())
        copy = types.FunctionType(fn.__code__, fn.__globals__, fn.__name__, new["__defaults__"], closure)
        copy.__kwdefaults__, copy.__qualname__ = new["__kwdefaults__"], fn.__qualname__
        vars(copy).update(vars(fn))
        return copy

    return {**parts, "__defaults__": fn.__defaults__, "__kwdefaults__": fn.__kwdefaults__}, close


def _open(value: Any) -> tuple[Parts, Callable[[Parts], Any]] | None:
    """The parts of a compound value and a function that makes a read-only one from such parts."""
    if isinstance(value, types.FunctionType):
        return None if is_importable(value) else _open_function(value)
    if isinstance(value, types.MethodType):
        return {"func": value.__func__, "self": value.__self__}, lambda p: types.MethodType(*p.values())
    if isinstance(value, functools.partial):
        parts: Parts = {"func": value.func, "args": value.args, "keywords": value.keywords}
        return parts, lambda p: type(value)(p["func"], *p["args"], **p["keywords"])
    if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_fields")):
        return dict(enumerate(value)), lambda p: tuple.__new__(type(value), p.values())
    if _is_record(value):
        attributes, items = contents(value)
        cls: Any = type(value)
        parts = attributes | {(fingerprint(key),): item for key, item in items.items()}
        return parts, lambda p: assemble(
            read_only(cls), {k: p[k] for k in attributes}, {k: p[(fingerprint(k),)] for k in items}
        )
    return None


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    names = [op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"]
    inner = [n for const in code.co_consts if isinstance(const, types.CodeType) for n in _global_names(const)]
    return tuple(dict.fromkeys(names + inner))


def _globals(fn: Any) -> Parts:
    if not isinstance(fn, types.FunctionType) or from_library(fn):
        return {}
    # A name that is not defined yet will mean whatever this namespace comes to hold.
    names = [n for n in _global_names(fn.__code__) if n in fn.__globals__ or not hasattr(builtins, n)]
    return {name: fn.__globals__.get(name, _Identity(fn.__globals__)) for name in names}


def _held(value: Any) -> Iterable[Any]:
    """What a value that cannot be opened is known to hold: `jax.jit(layer)` its layer, `array.dot` its array."""
    if isinstance(value, tuple | Mapping):
        return value.values() if isinstance(value, Mapping) else value
    if callable(value) and not is_importable(value):
        return getattr(value, "__wrapped__", None), getattr(value, "__self__", None)
    return ()


def snapshot(value: Any, place: str, _done: dict[int, Any] | None = None) -> Any:
    """A deep copy of `value` that no one can edit. `place` names it in errors."""
    if type(value) in _ATOMS or type(value) is float:
        return value
    done = {} if _done is None else _done
    if id(value) in done:
        return done[id(value)][1]
    if isinstance(value, ARRAY_TYPES) or _is_module(value):
        what = f"a {type(value).__name__} module" if _is_module(value) else "an array"
        raise TypeError(
            f"{place} hides {what} inside a static value, where it would never be trained, traced or saved. "
            "Make it an attribute of a module, and use it from that module's __call__."
        )
    if reason := getattr(type(value), "__not_static__", None):
        raise TypeError(f"{place} is {reason}")
    done[id(value)] = value, value
    opened = _open(value)
    if opened is None:
        if isinstance(value, set | frozenset):
            return frozenset(snapshot(item, place, done) for item in value)
        for held in _held(value):
            snapshot(held, place, done)  # only to look for arrays and modules
        if isinstance(value, _CHANGING) or not isinstance(value, Hashable | slice):
            raise TypeError(
                f"{place} is a {type(value).__name__}, which can be neither compared nor made read-only. "
                "Use a list, a dict or a dataclass, and nn.next_key() for random numbers."
            )
        return value
    for key in value if isinstance(value, dict) else ():
        snapshot(key, place, done)
    for name, named in _globals(value).items():
        if _is_module(named):
            snapshot(named, f"{place} (global {name!r})")
    parts, close = opened
    copy = close({k: snapshot(v, place + _mention(k), done) for k, v in parts.items()})
    done[id(value)] = value, copy
    return copy


def _mention(part: Any) -> str:
    return f" ({part})" if isinstance(part, str) and not part.startswith("__") else ""


def fingerprint(value: Any, _open_ids: tuple[int, ...] = ()) -> Any:
    """A hashable key that is equal for values of the same type and content, as they are now."""
    cls = type(value)
    if cls in _ATOMS:
        return cls, value
    if isinstance(value, float | complex | np.generic | slice):
        return cls, repr(value)  # NaN equals NaN, and -0.0 differs from 0.0
    if id(value) in _open_ids:
        return "cycle", _open_ids.index(id(value))
    if isinstance(value, ARRAY_TYPES) or _is_module(value):
        return _Identity(value)
    inside = (*_open_ids, id(value))
    if isinstance(value, set | frozenset):
        return frozenset(fingerprint(item, inside) for item in value)
    opened = _open(value)
    parts = opened[0] if opened else {}
    tag: Any = value.__class__
    if isinstance(value, types.FunctionType):
        parts = {**parts, **{("global", name): named for name, named in _globals(value).items()}}
        tag = value.__code__, None if opened else value
    elif opened is None:
        try:
            hash(value)
        except TypeError:
            return _Identity(value)
        return cls, value
    return tag, *((name, fingerprint(part, inside)) for name, part in parts.items())


class _ByName(_Identity):
    def __call__(self) -> None:
        """Never called: functools.partial only checks that it could be."""

    def __reduce__(self) -> Any:
        return pkgutil.resolve_name, (f"{self.value.__module__}:{self.value.__qualname__}",)


def picklable(value: Any, _open_ids: tuple[int, ...] = ()) -> Any:
    """What to pickle for `value`. Pickle cannot find wrapped functions such as `jax.nn.relu` by itself."""
    if isinstance(value, types.FunctionType | types.MethodType | type) or id(value) in _open_ids:
        return value
    if callable(value) and is_importable(value):
        return _ByName(value)
    if opened := _open(value):
        parts, close = opened
        return close({name: picklable(part, (*_open_ids, id(value))) for name, part in parts.items()})
    return value
