"""`nn.find_nan`: the first layer that produces a NaN."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nnlib.core import KeyLike, Module, modules, pure, walk
from nnlib.core.graph import arrays
from nnlib.core.kinds import is_inexact
from nnlib.core.layout import is_node
from nnlib.display.probes import probed
from nnlib.kernels.dispatch import plain_forms
from nnlib.optim import Optimizer
from nnlib.transforms import value_and_grad


class Finding(NamedTuple):
    """What `nn.find_nan` returns. `path` is None where no module is to blame."""

    path: str | None
    message: str

    def __repr__(self) -> str:
        return self.message


def find_nan(
    model: Module | Optimizer[Any],
    /,
    *args: Any,
    loss_fn: Callable[..., Any] | None = None,
    rng: KeyLike = 0,
    **kwargs: Any,
) -> Finding | None:
    """Name the first layer that produces a NaN in `model(*args, **kwargs)`, or return None.

    With `loss_fn` it runs `loss_fn(model, *args, **kwargs)` instead, and then the backward pass. If there is
    no NaN but the result is infinite, it names the first layer that produces an infinity. The call runs op by
    op, in the model's present mode, and changes nothing. The result has a `path` and a `message`. Given an
    Optimizer and a `loss_fn`, it repeats that Optimizer's next step, with the same keys.

    >>> model = nn.Sequential(nn.Linear(1, 1, key=0), nn.LayerNorm(1, eps=0.0), nn.Linear(1, 1, key=1))
    >>> nn.find_nan(model, jnp.ones(1))
    LayerNorm at 'layers.1' produces the first NaN.
    """
    opt = model if isinstance(model, Optimizer) and loss_fn is not None else None
    module = model.model if isinstance(model, Optimizer) else model
    if not isinstance(module, Module):
        raise TypeError(
            f"nn.find_nan takes a module or an Optimizer, but got {type(module).__name__}. "
            "For a function of a model, pass the model, and the function as loss_fn=."
        )

    def run(search: _Search, model: Any) -> Any:
        with probed(model, search.around) as view:
            out = loss_fn(view, *args, **kwargs) if loss_fn else view(*args, **kwargs)
        return search.watch(out, None, "")

    def loss_and_grads(search: _Search) -> tuple[Any, dict[str, Any]]:
        def loss(model: Any) -> Any:
            return jax.tree.leaves(run(search, model))[0]

        return (pure(value_and_grad(loss))(module, rng=rng) if opt is None else opt.grad(loss))[0]

    # With no jit, loops and branches run in Python, so the watches report in order.
    with jax.disable_jit(), plain_forms():
        search = _Search(module)
        search.note(_floats((args, kwargs)), None, "The inputs already hold {}.".format)
        grads: dict[str, Any] = {}
        if loss_fn is None:
            out, _ = pure(functools.partial(run, search))(module, rng=rng)
        else:
            out, grads = loss_and_grads(search)
        if search.nan or not all(np.isfinite(x).all() for x in _floats(out)):
            return search.nan or search.infinity
        # Watching the backward pass forbids forward-mode derivatives, so it waits until there is a need.
        faulty = [path for path, g in grads.items() if np.isnan(g).any()]
        if not faulty:
            return None
        loss_and_grads(search := _Search(module, backward=True))
    entries = walk(module)
    owner = next(entries[e.parent].path for e in entries if e.path == faulty[0])
    message = f"{search.name(owner)} produces the first NaN, in the gradient of {faulty[0]!r}."
    return search.nan or Finding(owner, message)


def _is_float(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray) and is_inexact(x)


def _floats(tree: Any) -> list[Any]:
    return [x for x in jax.tree.leaves(tree, is_leaf=is_node) if _is_float(x)]


class _Search:
    """Watches what enters and leaves each module. A value is the work of the code that last held it."""

    def __init__(self, model: Module, backward: bool = False) -> None:
        self.modules, self.backward = modules(model), backward
        self.nan: Finding | None = None
        self.infinity: Finding | None = None
        self.running: list[str | None] = [None]
        self.calls = Counter[str]()

    def name(self, path: str | None) -> str:
        if path is None:
            return "The loss function"
        return type(self.modules[path]).__name__ + (f" at {path!r}" if path else "")

    def around(self, path: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.calls[path] += 1
        caller = self.running[-1]
        again = f", in call {self.calls[path]}" if self.calls[path] > 1 else ""
        place = repr(path) if path else "the model"
        before, after = (
            (caller, f", before it calls {place}{again}"),
            (caller, f", after it calls {place}{again}"),
        )
        args, kwargs = self.watch((args, kwargs), *((path, again) if self.backward else before))
        self.running.append(path)
        out = call(*args, **kwargs)
        self.running.pop()
        return self.watch(out, *(after if self.backward else (path, again)))

    def watch(self, tree: Any, path: str | None, when: str) -> Any:
        """Blame `path` for what `tree` holds, or on a backward search for what its gradient will hold."""
        direction = " in the backward pass" if self.backward else ""

        def say(what: str) -> str:
            return f"{self.name(path)} produces the first {what}{direction}{when}."

        def report(x: Any) -> Any:
            jax.debug.callback(lambda x: self.note([x], path, say), x)
            return x

        if not self.backward:
            for x in _floats(tree):
                report(x)
            return tree
        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), lambda _, g: (report(g),))
        return jax.tree.map(lambda x: identity(jnp.asarray(x)) if _is_float(x) else x, tree, is_leaf=is_node)

    def note(self, values: list[Any], path: str | None, say: Callable[[str], str]) -> None:
        for x in map(np.asarray, () if self.nan else values):
            if np.isnan(x).any():
                self.nan = Finding(path, say("NaN") + self._cause(path))
                return
            if not self.infinity and np.isinf(x).any():
                self.infinity = Finding(path, say("infinity"))

    def _cause(self, path: str | None) -> str:
        own = [] if path is None else [e for e in arrays(walk(self.modules[path])) if e.parent == 0]
        for e in own:
            if _is_float(e.value) and not np.isfinite(e.value).all():
                return f" Its {e.path} is not finite."
        return f" Before that: {self.infinity}" if self.infinity else ""
