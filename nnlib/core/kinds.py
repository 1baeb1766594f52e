"""The three kinds of array, and the marks that carry a kind from `Param(x)` to a module's layout."""

import weakref
from typing import Any, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np

T = TypeVar("T")

ARRAY_TYPES = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)

# `Param(x)` returns a bare array, so its kind waits here, under the array's id, until a module takes it.
_marks: dict[int, list["Kind"]] = {}


class Kind:
    """Marks arrays when called, and selects them when used as a filter."""

    def __init__(self, name: str, doc: str) -> None:
        self.name = name
        self.__doc__ = doc

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name

    @overload
    def __call__(self, value: complex | np.ndarray | np.generic) -> jax.Array: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, value: T) -> T: ...
    def __call__(self, value: Any) -> Any:
        if type(value) is dict:  # JAX would sort the keys
            return {key: self(item) for key, item in value.items()}
        if hasattr(type(value), "__layout__") or jax.tree_util.all_leaves([value]):
            return self._mark(value)
        return jax.tree.map(self, value, is_leaf=lambda x: x is not value)

    def _mark(self, x: Any) -> Any:
        if not isinstance(x, (*ARRAY_TYPES, int, float, complex, np.generic)):
            raise TypeError(
                f"nn.{self} takes arrays or a pytree of them, but got {type(x).__name__}. "
                "Assign modules and plain values without it."
            )
        x = x if isinstance(x, jax.Array) else as_array(x)
        if self is Param and not is_inexact(x):
            raise TypeError(f"nn.Param needs a floating array, but got {x.dtype}. Cast it, or use nn.Buffer.")
        # One object cannot wait under two kinds. Two `Param`s stay one object, which a module then refuses.
        if _marks.get(id(x)) and not (self is Param is _marks[id(x)][0]):
            x = copy_array(x)
        if id(x) not in _marks:
            weakref.finalize(x, _marks.pop, id(x), None).atexit = False
        _marks.setdefault(id(x), []).append(self)
        return x


Param = Kind(
    "Param",
    """Mark an array, or each array of a pytree, as trainable, and return it bare. Also a filter.

    >>> class Scale(nn.Module):
    ...     def __init__(self):
    ...         self.weight = nn.Param(jnp.ones(3))
    >>> list(nn.state(Scale(), nn.Param))
    ['weight']
    """,
)
Buffer = Kind(
    "Buffer",
    """Mark an array, or each array of a pytree, as state that no optimizer touches. Also a filter.

    A layer may rewrite its buffers inside `nn.apply`. Integer, bool and key arrays are buffers unmarked.
    """,
)
Frozen = Kind(
    "Frozen",
    """Mark an array as a parameter that is not trained, as `nn.freeze` does. Also a filter.""",
)


def take_mark(x: Any) -> Kind | None:
    """Use up one mark of the array `x`."""
    marks = _marks.get(id(x))
    return marks.pop() if marks else None


def is_inexact(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jnp.inexact)


def is_key(dtype: Any) -> bool:
    return not isinstance(dtype, np.dtype) and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def is_concrete(x: Any) -> bool:
    """Whether `x` is a JAX array and no tracer."""
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)


def is_donated(x: Any) -> bool:
    return is_concrete(x) and x.is_deleted()


def has_values(x: Any) -> bool:
    return is_concrete(x) and not x.is_deleted()


def as_array(x: Any) -> Any:
    """`x` as a JAX array without a weak type, which would change on the first update and retrace the step."""
    if isinstance(x, jax.ShapeDtypeStruct):
        return x
    if isinstance(x, np.ndarray) and x.dtype.kind in "iu":
        narrow = x.astype(jax.dtypes.canonicalize_dtype(x.dtype))
        if (narrow != x).any():
            raise OverflowError(
                f"An integer array of shape {x.shape} does not fit {narrow.dtype}. Enable jax_enable_x64."
            )
    if isinstance(x, np.ndarray):
        x = jnp.asarray(x.copy())  # Even `jnp.array` reads it only later, when its owner may have changed it.
    elif not isinstance(x, jax.Array):
        x = jnp.array(x)
    return x.astype(x.dtype) if getattr(x, "weak_type", False) else x


def from_host(x: Any) -> Any:
    """A NumPy array or scalar as a JAX array of its own, and anything else as it is."""
    return as_array(x) if isinstance(x, np.ndarray | np.generic) else x


def copy_array(x: Any) -> Any:
    return x.update() if isinstance(x, jax.ShapeDtypeStruct) else x.copy()
