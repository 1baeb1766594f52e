"""Switching a built model's compute type."""

from typing import Any, TypeVar

import jax.numpy as jnp
from jax.typing import DTypeLike

from nnlib.core import Filter, select_modules, walk
from nnlib.core.filters import nothing_to_do
from nnlib.core.graph import rebuild
from nnlib.core.layout import Layout, build

T = TypeVar("T")


def _is_floating(dtype: Any) -> bool:
    try:
        return jnp.issubdtype(dtype, jnp.floating)
    except TypeError:
        return False


def _has_compute_type(module: Any) -> bool:
    dtype = module.__layout__.statics.get("dtype", int)
    return dtype is None or _is_floating(dtype)


def mixed_precision(tree: T, dtype: DTypeLike | None, where: Filter = ...) -> T:
    """`tree` computing in `dtype`, in the modules that `where` takes and in all below them.

    It sets each layer's `dtype` attribute, as `dtype=` does at construction, and so also that of your own
    modules. Weights and buffers keep their types, and statistics and softmax stay in float32. None switches
    back. For float16, `nn.Optimizer` scales the loss.

    >>> model = nn.mixed_precision(nn.MLP(4, 8, 2, key=0), jnp.bfloat16)
    >>> model(jnp.ones(4)).dtype, model.layers[0].weight.dtype
    (dtype(bfloat16), dtype('float32'))
    """
    if dtype is not None and not _is_floating(dtype):
        raise TypeError(f"nn.mixed_precision takes a floating type such as jnp.bfloat16, but got {dtype!r}.")
    chosen = {
        id(e.value) for e in select_modules(walk(tree), where, below=True) if _has_compute_type(e.value)
    }
    if not chosen:
        raise nothing_to_do("nn.mixed_precision", where, "module with a `dtype` attribute")
    value = None if dtype is None else jnp.dtype(dtype)

    def make(old: Any, layout: Layout, values: list[Any]) -> Any:
        return build(layout.with_static("dtype", value) if id(old) in chosen else layout, values)

    return rebuild(tree, make)
