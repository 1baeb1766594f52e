"""Running a model with a function around each module's call.

`nn.capture` sees what a module returns. Counting work and placing blame also need to see it begin.
"""

import contextlib
import contextvars
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from nnlib.core.calls import nodes, share_cells
from nnlib.core.graph import rebuild
from nnlib.core.layout import Layout, build

Around = Callable[[str, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""`around(path, call, args, kwargs)`, which returns `call(*args, **kwargs)`."""

_around: contextvars.ContextVar[Around] = contextvars.ContextVar("around")
_uses = itertools.count()


@functools.cache
def _probed(cls: Any) -> type:
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _around.get()(self.__probe__[0], functools.partial(cls.__call__, self), args, kwargs)

    return type(cls)(cls.__name__, (cls,), {"__call__": __call__, "__module__": __name__})


@contextlib.contextmanager
def probed(model: Any, around: Around) -> Iterator[Any]:
    """A view of `model` whose calls go through `around`."""
    paths = {id(node): path for path, node in nodes(model)}
    use = next(_uses)  # in each treedef, so that no cached trace can skip `around`

    def make(old: Any, layout: Layout, values: list[Any]) -> Any:
        if callable(old):
            fields = layout.with_static("__probe__", (paths[id(old)], use)).fields
            layout = Layout.of(_probed(layout.cls), fields)
        return build(layout, values)

    token = _around.set(around)
    try:
        yield share_cells(rebuild(model, make), model)
    finally:
        _around.reset(token)
