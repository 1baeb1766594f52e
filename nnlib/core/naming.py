"""Which module is running and where it lies in its model, read from the Python stack."""

import sys
from collections.abc import Iterator
from typing import Any

from nnlib.core.graph import walk
from nnlib.core.layout import Node, join


def _frames() -> Iterator[tuple[Any, list[Any]]]:
    """For each Python frame, innermost first, the module whose method it runs and its local variables."""
    frame: Any = sys._getframe(2)
    while frame is not None:
        names = frame.f_locals
        first = names.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None
        is_method = "." in frame.f_code.co_qualname.rpartition("<locals>.")[2]
        owner = first if is_method else names.get("self")
        yield owner if issubclass(type(owner), Node) else None, list(names.values())
        frame = frame.f_back


def caller() -> Any:
    """The module whose method is running, if any."""
    return next((owner for owner, _ in _frames() if owner is not None), None)


def path_of(module: Node) -> str:
    """The path of `module` in the largest model that the running code holds.

    Modules do not know their parents, so this searches the Python stack. It is meant for errors alone.
    """
    path = ""
    for owner, values in _frames():
        for holder in values:
            if issubclass(type(holder), Node) and holder.__layout__ is not None and holder is not module:
                inside = [e for e in walk(holder)[1:] if isinstance(e.value, Node)]
                found = [e for e in inside if e.value is module]
                if not found and holder is owner:  # JAX has handed a body a copy, such as a slice
                    found = [e for e in inside if e.value.__layout__ is module.__layout__]
                    found = found if len(found) == 1 else []
                if found:
                    module, path = holder, join(found[0].path, path)
    return path


def label(module: Node | None) -> str:
    """A module's name for an error, such as `Linear at 'blocks.0.fc'`."""
    if module is None:
        return "A function"
    path = path_of(module)
    return type(module).__name__ + (f" at {path!r}" if path else "")
