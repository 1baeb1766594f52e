"""Where two trees differ, in words short enough for an error."""

import difflib
from collections.abc import Iterable, Iterator
from typing import Any

import jax

from nnlib.core.graph import walk
from nnlib.core.kinds import ARRAY_TYPES
from nnlib.core.layout import MODULE, STATIC, dotted, is_item, join, show_static


def show_type(x: Any) -> str:
    """Such as `float32[3,4]`."""
    return f"{x.dtype}[{','.join(map(str, x.shape))}]"


def show_array(x: Any) -> str:
    """An array's type. Other leaves, such as shardings, show as themselves."""
    return show_type(x) if isinstance(x, ARRAY_TYPES) else show_static(x)


def show_paths(paths: Iterable[str], most: int = 8) -> str:
    paths = list(paths)
    return ", ".join(map(repr, paths[:most])) + (
        f" and {len(paths) - most} more" if len(paths) > most else ""
    )


def nearest(path: str, paths: Iterable[str]) -> str:
    """A sentence that offers the paths most like `path`."""
    close = difflib.get_close_matches(path, [p for p in dict.fromkeys(paths) if p], n=4, cutoff=0)
    return f"The nearest paths are {show_paths(close)}." if close else "The tree has no paths."


def signature(tree: Any) -> tuple[Any, list[Any]]:
    """A tree's structure, shapes and dtypes: a quick test of sameness, where `differences` says what differs."""
    leaves, treedef = jax.tree.flatten(tree)
    return treedef, [(x.shape, x.dtype) for x in leaves]


def _facts(tree: Any, shapes: bool) -> dict[str, tuple[Any, str]]:
    """For each path, something to compare and how to say it."""
    facts: dict[str, tuple[Any, str]] = {}
    for keys, root in jax.tree.leaves_with_path(tree, is_leaf=is_item):
        base = dotted(keys)
        if root is None or not is_item(root):
            facts[base] = (None, "None") if root is None else _array_fact(root, "", shapes)
            continue
        entries = walk(root, statics=True)
        keys_of = {}
        for i, e in enumerate(entries):
            path = join(base, e.path)
            if e.first != i:
                first = join(base, entries[e.first].path)
                facts[path] = first, f"shared with {first!r}"
            elif e.role == MODULE:
                facts[path] = type(e.value), f"a {type(e.value).__name__}"
                fields = getattr(getattr(e.value, "__layout__", None), "fields", ())
                keys_of.update({join(e.path, s.path): s.key for f in fields for s in f.slots})
            elif e.role == STATIC:
                facts[path] = keys_of[e.path], show_static(e.value)
            else:
                facts[path] = _array_fact(e.value, f"{e.role} ", shapes)
    return facts


def _array_fact(x: Any, kind: str, shapes: bool) -> tuple[Any, str]:
    if shapes and isinstance(x, int | float | complex):
        x = jax.ShapeDtypeStruct((), jax.dtypes.result_type(x))
    text = kind + (show_array(x) if shapes else "array")
    return text, text


def differences(a: Any, b: Any, *, shapes: bool = True) -> Iterator[tuple[str, str, str]]:
    """Yield `(path, what a has, what b has)` wherever the structures differ, but not below such a place.

    With `shapes`, the arrays' shapes and dtypes count as well.
    """
    left, right = _facts(a, shapes), _facts(b, shapes)
    absent, reported = (..., "absent"), None
    for path in left | right:
        (x, x_text), (y, y_text) = left.get(path, absent), right.get(path, absent)
        if x != y and (reported is None or not path.startswith(reported)):
            reported = path + "." if path else ""
            yield path, x_text, y_text + (" (another definition)" if x_text == y_text else "")
    if reported is None and jax.tree.structure(a) != jax.tree.structure(b):
        yield _other_container(a, b, "")


def _other_container(a: Any, b: Any, path: str) -> tuple[str, str, str]:
    """Find a difference that paths do not show: the type of a container, or the order of its keys."""
    xs, x_def = jax.tree.flatten_with_path(a, is_leaf=lambda x: x is not a)
    ys, y_def = jax.tree.flatten_with_path(b, is_leaf=lambda y: y is not b)
    for (keys, x), (_, y) in zip(xs, ys, strict=False):
        if type(a) is type(b) and jax.tree.structure(x) != jax.tree.structure(y):
            return _other_container(x, y, join(path, dotted(keys)))
    return path, show_static(x_def), show_static(y_def)


def first_difference(a: Any, b: Any, *, shapes: bool = True) -> str | None:
    """A phrase such as `'drop.rate' is 0.1 in one and 0.2 in the other`, or None if there is no difference."""
    for path, x, y in differences(a, b, shapes=shapes):
        return f"{repr(path) if path else 'the value'} is {x} in one and {y} in the other"
    return None
