"""Calls in which layers may write their buffers and draw keys."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax

from nnlib.core.cells import BORN_IN_CALL, NO_CALL, RAW_TRANSFORM, Cell, running, scope
from nnlib.core.compare import first_difference
from nnlib.core.graph import rebuild, walk
from nnlib.core.keys import KeyLike, as_key, fold_in
from nnlib.core.layout import MODULE, Node, attach, join
from nnlib.core.module import write_buffer
from nnlib.core.naming import caller, label

T = TypeVar("T")
M = TypeVar("M")

_APPLY_SALT = 0x63616C6C  # "call"


class Stream(NamedTuple):
    """Draw number n of a call is `fold_in(key, n)`, whichever transforms it happens in."""

    key: jax.Array
    draws: Cell


def nodes(tree: Any) -> list[tuple[str, Any]]:
    """Each module of `tree` once, with its path."""
    return [(e.path, e.value) for i, e in enumerate(walk(tree)) if e.role == MODULE and e.first == i]


def give_cells(path: str, node: Node) -> list[Cell]:
    """Move the buffers of a module that no one else holds yet into new cells."""
    cells = {f.name: Cell(join(path, f.name), getattr(node, f.name)) for f in node.__layout__.buffers}
    attach(node, cells)
    return list(cells.values())


def share_cells(view: T, original: Any) -> T:
    """Make the fresh copy `view` read and write the buffers of `original`."""
    if running.cells:
        for (_, new), (_, old) in zip(nodes(view), nodes(original), strict=True):
            attach(new, old.__cells__)
    return view


def run_pure(fn: Callable[[M], T], model: M, key: jax.Array | None) -> tuple[T, M]:
    """Call `fn` on a private copy of `model`. It draws from `key`, or else from the enclosing call."""
    private = rebuild(model)
    cells = [cell for path, node in nodes(private) for cell in give_cells(path, node)]
    stream = running.stream
    if key is not None:
        stream = Stream(key, Cell("<key count>", 0))
        cells.append(stream.draws)
    with scope(cells, stream=stream, depth=running.depth + 1):
        return fn(private), rebuild(private)


def pure(fn: Callable[..., T]) -> Callable[..., tuple[T, Any]]:
    """Turn `fn(model, *args)` into `(model, *args, rng=None) -> (out, model)`, as `nn.apply` does for a call.

    With no `rng`, a nested `pure` draws from the call around it.

    >>> def twice(model, x):
    ...     return model(model(x))
    >>> out, model = nn.pure(twice)(nn.Dropout(0.5), jnp.ones(4), rng=0)
    """

    def pure_fn(model: Any, /, *args: Any, rng: KeyLike | None = None, **kwargs: Any) -> tuple[T, Any]:
        key = None if rng is None else fold_in(as_key(rng), _APPLY_SALT)
        return run_pure(lambda private: fn(private, *args, **kwargs), model, key)

    return named_like(fn, pure_fn)


def named_like(fn: Any, wrapper: T) -> T:
    """Give `wrapper` the name and the docstring of `fn`, which may be a module, and nothing else."""
    functools.update_wrapper(wrapper, fn, updated=())  # type: ignore[arg-type]
    return wrapper


def apply(model: Any, /, *args: Any, rng: KeyLike | None = None, **kwargs: Any) -> tuple[Any, Any]:
    """Call a module, or a bound method of one, and return `(out, model)` with the buffers that it wrote.

    The call runs on a private copy, so the input never changes. `rng` feeds `nn.next_key`.

    >>> out, model = nn.apply(nn.BatchNorm(1), jnp.array([[1.0], [3.0]]))
    >>> model.running_mean
    Array([0.2], dtype=float32)
    """
    if inspect.ismethod(model) and isinstance(model.__self__, Node):
        return pure(model.__func__)(model.__self__, *args, rng=rng, **kwargs)
    if not isinstance(model, Node):
        raise TypeError(
            f"nn.apply takes a module or a bound method of one, but got {type(model).__name__}. "
            "For a function of a model, use nn.pure(fn)(model, ...)."
        )
    return pure(_call)(model, *args, rng=rng, **kwargs)


def _call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    return model(*args, **kwargs)


def next_key() -> jax.Array:
    """A fresh key, from the `rng` of the enclosing `nn.apply`, `nn.pure` or `Optimizer`.

    >>> class Noise(nn.Module):
    ...     def __call__(self, x):
    ...         return x + jax.random.normal(nn.next_key(), x.shape)
    >>> out, _ = nn.apply(Noise(), jnp.zeros(2), rng=0)
    """
    stream = running.stream
    if not running.depth:
        why = NO_CALL
    elif running.born and id(caller()) in running.born:
        why = BORN_IN_CALL
    elif stream is None:
        why = "but the call has no rng. Pass rng= to nn.apply or nn.Optimizer, or use nn.eval_mode(model)."
    elif not stream.draws.is_writable():
        why = RAW_TRANSFORM
    else:
        stream.draws.write(stream.draws.value + 1)
        return fold_in(stream.key, stream.draws.value)
    raise RuntimeError(f"{label(caller())} draws a random key {why}")


def assign(module: M, new: M) -> None:
    """Inside a call, write the buffers of `new` into `module`. Parameters are not copied.

    This brings back the result of an `nn.pure` that ran inside a raw JAX transform.

    >>> def forward(model, x):
    ...     out, new = jax.jit(nn.apply)(model, x)
    ...     nn.assign(model, new)
    ...     return out
    >>> out, model = nn.pure(forward)(nn.BatchNorm(1), jnp.array([[1.0], [3.0]]))
    >>> model.running_mean
    Array([0.2], dtype=float32)
    """
    if difference := first_difference(module, new):
        raise ValueError(
            f"nn.assign needs two modules of one structure, but {difference}. Pass what nn.pure returned."
        )
    for (_, target), (_, source) in zip(nodes(module), nodes(new), strict=True):
        for field in target.__layout__.buffers:
            write_buffer(target, field.name, getattr(source, field.name))
