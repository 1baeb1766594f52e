"""A model as a foldable tree, drawn by treescope. Import this file on use."""

import itertools
import textwrap
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import treescope
from treescope import rendering_parts as parts

from nnlib.core import Frozen, Module, Param, walk
from nnlib.core.compare import show_array
from nnlib.core.kinds import Kind, has_values, is_donated
from nnlib.core.layout import MODULE, STATIC, show_static
from nnlib.display import outline
from nnlib.display.views import optimizer_parts, show_sharding
from nnlib.optim.named import to_arrays

# These bound the time to build a view and the size of the page, whatever the size of the model.
_MOST_ROWS = 3000
_MOST_DRAWN = 150  # arrays
_MOST_READ = 2**18  # elements of one array; of a larger one only a corner leaves the device
_MOST_UNPACKED = 1000  # arrays of an Optimizer, since unpacking them compiles
_OPEN_ROWS = 30  # unfolded at first

_KIND_HUES = {"Param": 150, "Buffer": 70, "Frozen": 250}


def to_html(tree: Any) -> str:
    root = parts.build_full_line_with_annotations(render(tree))
    with treescope.theme.set_scoped("auto"):
        return treescope.lowering.render_to_html_as_root(root, compressed=True)


def render(tree: Any) -> Any:
    """A module or an Optimizer as a treescope part."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # it reads all NumPy's names
        treescope.type_registries.update_registries_for_imports()
    if isinstance(tree, Module):
        return _View(tree).node(0)
    values = (
        all(map(has_values, jax.tree.leaves(tree))) and len(to_arrays(tree, abstract=True)) <= _MOST_UNPACKED
    )
    rows = [_named(name, _View(part).whole()) for name, part in optimizer_parts(tree, values=values).items()]
    return _fold("Optimizer(", rows, ")", "" if values else "shapes only", True, _color(type(tree)))


class _View:
    def __init__(self, tree: Any) -> None:
        self.entries = entries = walk(tree, statics=True)
        self.sums = outline.totals(entries)
        self.below = {i: [j for j in js if self._is_shown(j)] for i, js in outline.children(entries).items()}
        self.opened = outline.opened(entries, self.below, _MOST_ROWS)
        submodules = {i: [j for j in js if entries[j].role == MODULE] for i, js in self.below.items()}
        self.unfolded = {
            i for i in outline.opened(entries, submodules, _OPEN_ROWS) if i == 0 or submodules[i]
        }
        self.drawn = 0

    def _is_shown(self, i: int) -> bool:
        """A module's mode shows only where it changes."""
        entry = self.entries[i]
        if entry.role != STATIC or entry.parent < 0 or self._name(i) != "training":
            return True
        above = self.entries[entry.parent].parent
        return entry.value != (above < 0 or self.entries[above].value.training)

    def _name(self, i: int) -> str:
        entry = self.entries[i]
        return (
            entry.path.removeprefix(self.entries[entry.parent].path + ".")
            if entry.parent >= 0
            else entry.path
        )

    def whole(self) -> Any:
        """The tree, which need not be a module."""
        if [self.entries[i].path for i in self.below[-1]] == [""]:
            return self.node(0)
        return _fold("{", self._rows(self.below[-1]), "}", f"{len(self.below[-1]):,} arrays")

    def node(self, i: int) -> Any:
        entry = self.entries[i]
        if entry.first != i:
            return parts.comment_color(parts.text(f"<shared with {self.entries[entry.first].path}>"))
        if type(entry.role) is Kind:
            return self._array(entry.value, entry.role if entry.parent >= 0 else None, entry.path)
        if entry.role != MODULE or not isinstance(entry.value, Module):
            return parts.text(show_static(entry.value))
        cls = type(entry.value)
        rows = self._rows(self.below[i]) if i in self.opened else []
        return _fold(
            cls.__name__ + "(",
            rows,
            ")",
            self._sizes([i]),
            i in self.unfolded,
            _color(cls),
            self._brief(i),
            entry.path,
        )

    def _rows(self, positions: Sequence[int]) -> list[Any]:
        """The settings, which run on, then a row for each array, submodule and item of a container."""
        settings = {i: None for i in positions if self.entries[i].role == STATIC and "." not in self._name(i)}
        head, hidden, tail = outline.abridge([i for i in positions if i not in settings])
        rows = [_named(self._name(i), self.node(i)) for i in (*head, *tail)]
        if hidden:
            note = f"... {len(hidden):,} more, from {self._name(hidden[0])}. {self._sizes(hidden)}"
            rows.insert(len(head), parts.comment_color(parts.text(note)))
        run_on = ", ".join(f"{self._name(i)}={show_static(self.entries[i].value)}" for i in settings)
        return [*map(parts.text, textwrap.wrap(run_on, 100)), *rows]

    def _brief(self, i: int) -> str:
        """What a folded module shows: the shapes of its own arrays, or else its settings."""
        for role in ((Param, Frozen), (STATIC,)):
            own = (j for j in self.below[i] if self.entries[j].role in role)
            texts = [f"{self._name(j)}={show_array(self.entries[j].value)}" for j in itertools.islice(own, 3)]
            if texts:
                return ", ".join(texts[:2]) + ", ..." * (len(self.below[i]) > len(texts[:2]))
        return "..." * bool(self.below[i])

    def _sizes(self, positions: Sequence[int]) -> str:
        total = sum((self.sums[i] for i in positions), Counter[Any]())
        trainable, frozen = total[Param], total[Frozen]
        counts = [f"{n:,} {word}" for n, word in ((trainable, "trainable"), (frozen, "frozen")) if n]
        return ", ".join([*counts, outline.show_size(total)]) if total["bytes"] else ""

    def _array(self, x: Any, kind: Kind | None, path: str) -> Any:
        label = [parts.text(show_array(x))]
        if kind:
            color = treescope.formatting_util.oklch_color(0.62, 0.15, _KIND_HUES[kind.name])
            label.insert(0, parts.custom_text_color(parts.text(f"{kind} "), color))
        sharding = outline.sharding_of(x)
        if isinstance(sharding, jax.sharding.NamedSharding):
            label.append(parts.abbreviation_color(parts.text(" " + show_sharding(sharding))))
        label.append(parts.build_copy_button(path))
        if not has_values(x):
            return parts.siblings(*label, parts.error_color(parts.text(" donated" * is_donated(x))))
        is_real = any(jnp.issubdtype(x.dtype, t) for t in (jnp.floating, jnp.integer, jnp.bool_))
        if not is_real or not x.size or self.drawn == _MOST_DRAWN:
            return parts.siblings(*label)
        self.drawn += 1
        values, is_whole = _read(x)
        label.append(parts.comment_color(parts.text("  # " + _statistics(values, is_whole))))
        if faults := values.size - np.count_nonzero(np.isfinite(values)):
            label.append(parts.error_color(parts.text(f" {faults:,} not finite")))
        if x.size == 1:
            return parts.siblings(*label)
        pictures = [treescope.render_array(values, truncate=True, maximum_size=2000, cutoff_size_per_axis=64)]
        if not x.is_fully_replicated and x.is_fully_addressable:
            pictures.append(treescope.render_array_sharding(x))
        drawing = parts.indented_children([picture.treescope_part for picture in pictures])
        return parts.build_custom_foldable_tree_node(
            label=parts.siblings(*label),
            contents=parts.fold_condition(expanded=drawing),
            expand_state=parts.ExpandState.EXPANDED,
        ).renderable


def _read(x: jax.Array) -> tuple[np.ndarray, bool]:
    """The values of `x` or of a corner of it, and whether they are all."""
    is_whole = x.size <= _MOST_READ and (x.is_fully_addressable or x.is_fully_replicated)
    if not is_whole:
        x = x.addressable_data(0)
        edge = int(2000 ** (1 / max(1, x.ndim)))
        with jax.set_mesh(None):  # a shard lies on one device
            x = x[(slice(edge),) * x.ndim]
    is_narrow = x.dtype.itemsize < 4 and jnp.issubdtype(x.dtype, jnp.floating)
    return np.array(x, np.float32 if is_narrow else None), is_whole


def _statistics(values: np.ndarray, is_whole: bool) -> str:
    if values.size == 1:
        return str(values.flat[0])
    finite = values[np.isfinite(values)].astype(np.float64)
    if not finite.size:
        return ""
    text = f"{finite.mean():.2g} ± {finite.std():.2g}, from {finite.min():.2g} to {finite.max():.2g}"
    return text if is_whole else f"one corner: {text}"


def _color(cls: type) -> str:
    return treescope.formatting_util.color_from_string(cls.__name__, lightness=0.87, chroma=0.07)


def _named(name: str, part: Any) -> Any:
    return parts.siblings(f"{name}=", part)


def _fold(
    opening: str,
    rows: list[Any],
    closing: str,
    note: str = "",
    is_open: bool = False,
    color: str | None = None,
    brief: str = "...",
    path: str = "",
) -> Any:
    """Folded, a node is one short line, however much it holds."""
    label = parts.text(opening)
    if color:
        label = parts.build_one_line_tree_node(label, background_color=color).renderable
    # The button copies the dotted path, which filters and `nn.replace` take.
    comment = parts.siblings(
        parts.build_copy_button(path), parts.comment_color(parts.text(note and f"  # {note}"))
    )
    folded = parts.siblings(brief + closing, comment)
    if not rows:
        return parts.siblings(label, folded)
    return parts.build_custom_foldable_tree_node(
        label=label,
        contents=parts.fold_condition(
            collapsed=folded, expanded=parts.siblings(comment, parts.indented_children(rows), closing)
        ),
        expand_state=parts.ExpandState.EXPANDED if is_open else parts.ExpandState.COLLAPSED,
    ).renderable
