"""Collecting and editing the outputs of submodules."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax

from nnlib.core.calls import named_like, nodes, share_cells
from nnlib.core.cells import current_trace, running, scope
from nnlib.core.compare import nearest
from nnlib.core.filters import Filter, glob_matcher, nothing_to_do, select_modules
from nnlib.core.graph import Entry, rebuild, walk
from nnlib.core.layout import Layout, build, is_node, join
from nnlib.core.naming import caller

T = TypeVar("T")

# Part of the key of JAX's trace caches, so a trace made outside a capture cannot skip a tap inside one.
_tapes_open = jax.make_user_context(0)


class _Selection:
    """The modules that a filter takes. Its globs may also take taps, whose paths only a run shows."""

    def __init__(self, entries: list[Entry], where: Filter) -> None:
        self.where, self.modules, self.globs, self.unmatched = where, set(), {}, set()
        for part in where if isinstance(where, tuple | list) else [where]:
            try:
                found = select_modules(entries, part)
            except ValueError:
                if not isinstance(part, str):
                    raise
                found = []
                self.unmatched.add(part)
            self.modules |= {entries[e.first].path for e in found if callable(e.value)}
            if isinstance(part, str):
                self.globs[part] = glob_matcher(part)
        self.is_used = bool(self.modules)

    def takes(self, path: str, is_tap: bool) -> bool:
        if not is_tap:
            return path in self.modules
        matched = {glob for glob, matches in self.globs.items() if matches(path)}
        self.unmatched -= matched
        self.is_used |= bool(matched)
        return bool(matched)

    def check(self, paths: list[str]) -> None:
        for glob in sorted(self.unmatched):
            raise ValueError(f"The filter {glob!r} matches no module and no tap. {nearest(glob, paths)}")
        if not self.is_used:
            raise nothing_to_do("nn.capture", self.where, "callable module and no tap")


class _Tape:
    """The record of one `capture`."""

    def __init__(self, wanted: _Selection, edits: list[tuple[_Selection, Callable[[Any], Any]]]) -> None:
        self.wanted, self.edits = wanted, edits
        self.level = len(running.tapes)
        # Each module's path is a static attribute, which survives slicing, jit and eval_mode.
        self.mark = f"__path{self.level}__"
        self.trace = current_trace()
        self.values: dict[str, list[Any]] = {}

    def record(self, path: str, value: Any, is_tap: bool) -> Any:
        for selection, edit in self.edits:
            value = edit(value) if selection.takes(path, is_tap) else value
        if self.wanted.takes(path, is_tap) or is_tap:
            if self.trace != current_trace():
                raise RuntimeError(
                    f"nn.capture cannot collect {path!r} from inside a raw JAX transform. Use nn.scan, nn.vmap, "
                    "nn.remat or nn.grad in its place, or put the transform around nn.capture."
                )
            self.values.setdefault(path, []).append(value)
        return value


@functools.cache
def _watched(cls: Any, level: int) -> type:
    """A subclass of `cls` that reports its outputs to the tape at `level`."""

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        out = cls.__call__(self, *args, **kwargs)
        for tape in running.tapes[level : level + 1]:
            out = tape.record(getattr(self, tape.mark), out, is_tap=False)
        return out

    return type(cls)(
        cls.__name__, (cls,), {"__call__": __call__, "__watched__": level, "__module__": __name__}
    )


def _watch(model: T, tape: _Tape) -> T:
    paths = {id(node): path for path, node in nodes(model)}
    watched = tape.wanted.modules.union(*(selection.modules for selection, _ in tape.edits))

    def make(old: Any, layout: Layout, values: list[Any]) -> Any:
        layout = layout.with_static(tape.mark, paths[id(old)])
        if paths[id(old)] in watched:
            layout = Layout.of(_watched(layout.cls, tape.level), layout.fields)
        return build(layout, values)

    return share_cells(rebuild(model, make), model)


def _unwatch(out: T, tape: _Tape) -> T:
    def make(old: Any, layout: Layout, values: list[Any]) -> Any:
        cls = layout.cls.__base__ if vars(layout.cls).get("__watched__") == tape.level else layout.cls
        return build(Layout.of(cls, (f for f in layout.fields if f.name != tape.mark)), values)

    return jax.tree.map(lambda x: rebuild(x, make) if is_node(x) else x, out, is_leaf=is_node)


def capture(
    fn: Callable[..., T],
    where: Filter | None = None,
    edit: Mapping[Filter, Callable[[Any], Any]] | None = None,
) -> Callable[..., tuple[T, dict[str, list[Any]]]]:
    """Turn `fn(model, *args)` into a function that returns `(out, {path: [one value per call]})`.

    The values are the outputs of the submodules that `where` takes, and all that passed through `nn.tap`.
    Under `nn.scan`, a `Stack` or `nn.vmap` they gain a leading axis. `edit` maps a filter to a function
    that patches those outputs; a glob also takes the taps that it matches. All of it is differentiable.

    >>> model = nn.Sequential(nn.Linear(2, 3, key=0), nn.Linear(3, 1, key=1))
    >>> out, values = nn.capture(lambda m, x: m(x), nn.Linear)(model, jnp.ones(2))
    >>> {path: [v.shape for v in calls] for path, calls in values.items()}
    {'layers.0': [(3,)], 'layers.1': [(1,)]}
    """

    def captured(model: Any, /, *args: Any, **kwargs: Any) -> tuple[T, dict[str, list[Any]]]:
        entries = walk(model)
        wanted = _Selection(entries, () if where is None else where)
        tape = _Tape(wanted, [(_Selection(entries, key), patch) for key, patch in (edit or {}).items()])
        tape.values = {e.path: [] for e in entries if e.path in wanted.modules}
        with scope([], tapes=(*running.tapes, tape)), _tapes_open(tape.level + 1):
            out = fn(_watch(model, tape), *args, **kwargs)
        paths = [e.path for e in entries] + list(tape.values)
        for selection in [wanted] * (where is not None) + [selection for selection, _ in tape.edits]:
            selection.check(paths)
        if not tape.edits and not any(tape.values.values()):
            raise ValueError(
                "nn.capture has nothing to do: no selected module was called and nothing was tapped. "
                "The function must call the model that it is given, not one that it closes over."
            )
        return _unwatch(out, tape), tape.values

    return named_like(fn, captured)


def tap(name: str, x: T) -> T:
    """Offer `x` to any enclosing `nn.capture`, as `name` under the calling module's path. It returns `x`.

    >>> class Router(nn.Module):
    ...     def __call__(self, x):
    ...         return nn.tap("gates", jax.nn.softmax(x))
    >>> _, values = nn.capture(lambda m, x: m(x))(nn.Sequential(Router()), jnp.ones(2))
    >>> list(values)
    ['layers.0.gates']
    """
    for tape in reversed(running.tapes):
        x = tape.record(join(getattr(caller(), tape.mark, ""), name), x, is_tap=True)
    return x
