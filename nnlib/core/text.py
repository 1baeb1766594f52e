"""The `repr` of a module: shapes, kinds and sharing, never values."""

import itertools
from typing import Any

from nnlib.core.compare import show_array
from nnlib.core.layout import MODULE, STATIC, Field, Node, attributes, join, show_static

WIDTH = 100
MOST_ROWS = 40  # of one container, after like neighbours are folded


def _enclose(opening: str, parts: list[tuple[str, bool]], closing: str) -> str:
    """Each part comes with whether it wants rows of its own, as submodules do. The others run on."""
    line = opening + ", ".join(text for text, _ in parts) + closing
    if len(line) <= WIDTH and "\n" not in line and sum(is_block for _, is_block in parts) < 2:
        return line
    rows, is_open = [""], False
    for text, is_block in parts:
        if is_open and not is_block and len(rows[-1]) + len(text) < WIDTH - 10:
            rows[-1] += f" {text},"
        else:
            rows.append(f"{text},")
        is_open = not is_block
    return opening + "\n".join(rows).replace("\n", "\n  ") + "\n" + closing


def _container(field: Field, texts: list[str]) -> str:
    rows = []
    keys = [slot.path[len(field.name) + 1 :] for slot in field.slots]
    for text, group in itertools.groupby(zip(keys, texts, strict=True), key=lambda pair: pair[1]):
        run = [key for key, _ in group]
        if len(run) > 1 and all(key.isdigit() for key in run) and int(run[-1]) - int(run[0]) == len(run) - 1:
            run = [f"{run[0]}-{run[-1]}"]
        rows += [f"{key}: {text}" for key in run]
    if len(rows) > MOST_ROWS:
        rows[MOST_ROWS - 4 : -3] = [f"...: {len(rows) - MOST_ROWS + 1} more"]
    return _enclose("[", [(row, True) for row in rows], "]")


def _show(role: Any, value: Any, path: str, training: bool, seen: dict[int, str]) -> str:
    if role == STATIC or (role == MODULE and not isinstance(value, Node)):
        return show_static(value)
    if role != MODULE:
        return f"{role} {show_array(value)}"
    name, layout = type(value).__name__, value.__layout__
    if layout is None:
        return f"<{name}, under construction>"
    if seen.setdefault(id(value), path) != path:
        return f"<shared with {seen[id(value)]}>"
    current = layout.statics | dict(zip(layout.names, attributes(value), strict=True))
    parts = []
    for field in layout.fields:
        if field.name.startswith("__") or (field.name == "training" and value.training == training):
            continue
        pairs = zip(field.slots, field.split(current[field.name]), strict=True)
        texts = [_show(slot.role, item, join(path, slot.path), value.training, seen) for slot, item in pairs]
        text = texts[0] if field.treedef is None else _container(field, texts)
        parts.append((f"{field.name}={text}", field.treedef is not None or field.slots[0].role is MODULE))
    return _enclose(name + "(", parts, ")")


def show_module(root: Node) -> str:
    return _show(MODULE, root, "", True, {})
