"""Living in IPython: classes that change in place, as under `%autoreload`, and tab completion."""

import contextlib
import types
import weakref
from collections.abc import Iterator
from typing import Any

import jax

from nnlib.core import Module
from nnlib.core.static import from_library

_code_seen: weakref.WeakKeyDictionary[type, set[types.CodeType]] = weakref.WeakKeyDictionary()


def _subclasses(cls: Any) -> Iterator[type]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _names(code: types.CodeType) -> list[str]:
    inner = (const for const in code.co_consts if isinstance(const, types.CodeType))
    return [*code.co_names, *(name for const in inner for name in _names(const))]


def _code_of(cls: type) -> set[types.CodeType]:
    """The code of the methods of `cls`, and of the user's functions that they name, directly or not."""
    found, pending = set(), list(vars(cls).values())
    while pending:
        fn = pending.pop()
        fn = fn.fget if isinstance(fn, property) else fn.__func__ if isinstance(fn, staticmethod) else fn
        if isinstance(fn, types.FunctionType) and not from_library(fn) and fn.__code__ not in found:
            found.add(fn.__code__)
            names = _names(fn.__code__)
            named = [fn.__globals__.get(name) for name in names]
            named += [vars(m).get(name) for m in named if isinstance(m, types.ModuleType) for name in names]
            pending += [*named, getattr(fn, "__wrapped__", None)]
    return found


def _drop_stale_traces(*_: Any) -> None:
    """JAX keys a trace on the class, not on its code, so it would go on running the old code."""
    now = {cls: _code_of(cls) for cls in _subclasses(Module) if not from_library(cls)}
    if any(not _code_seen.get(cls, code) <= code for cls, code in now.items()):
        jax.clear_caches()
    _code_seen.update(now)


def follow_edits(shell: Any) -> None:
    """Look for edits around each cell that this IPython shell runs."""

    def move_behind_autoreload() -> None:
        shell.events.unregister("pre_run_cell", _drop_stale_traces)
        shell.events.register("pre_run_cell", _drop_stale_traces)

    shell.events.register("pre_run_cell", _drop_stale_traces)
    shell.events.register("post_run_cell", _drop_stale_traces)
    shell.events.register("pre_execute", move_behind_autoreload)


def allow_completion() -> None:
    """Without Jedi, IPython completes through no `__getattr__` that it does not know. Ours only reads."""
    with contextlib.suppress(ImportError):  # before 8.8, IPython has no such guard
        from IPython.core.guarded_eval import EVALUATION_POLICIES

        policy: Any = EVALUATION_POLICIES["limited"]
        policy.allowed_getattr_external.add(("nnlib", "Module"))
