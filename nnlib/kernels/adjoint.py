"""A linear map with a hand-written transpose, for the tangents of a `jax.custom_jvp`.

It gives reverse mode a backward pass of our choosing, as `jax.custom_vjp` would, and keeps forward mode and higher
orders working, as that would not. Under any transform but transposition, it is simply its forward function.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


class _Map(NamedTuple):
    push: Callable[[Any, Any], Any]
    pull: Callable[[Any, Any], Any]
    inputs: Any  # the treedef of (known, tangents)
    outputs: Any
    types: tuple[Any, ...]  # of the outputs


def linear_map(
    push: Callable[[Any, Any], Any], pull: Callable[[Any, Any], Any], known: Any, tangents: Any, like: Any
) -> Any:
    """`push(known, tangents)`, which has the types of `like`. Its transpose is `pull(known, cotangents)`."""
    leaves, inputs = jax.tree.flatten((known, tangents))
    results, outputs = jax.tree.flatten(like)
    types = tuple(map(jax.typeof, results))
    return outputs.unflatten(_primitive.bind(*leaves, fn=_Map(push, pull, inputs, outputs, types)))


def _push(*leaves: Any, fn: _Map) -> list[jax.Array]:
    return jax.tree.leaves(fn.push(*fn.inputs.unflatten(leaves)))


def _transpose(cotangents: Any, *leaves: Any, fn: _Map) -> list[Any]:
    known, _ = fn.inputs.unflatten(leaves)
    pulled = jax.tree.leaves(fn.pull(known, fn.outputs.unflatten(map(ad.instantiate_zeros, cotangents))))
    pulled = [None] * (len(leaves) - len(pulled)) + pulled
    return [x if ad.is_undefined_primal(leaf) else None for x, leaf in zip(pulled, leaves, strict=True)]


def _jvp(primals: Any, tangents: Any, *, fn: _Map) -> Any:
    return jax.jvp(partial(_push, fn=fn), list(primals), list(map(ad.instantiate_zeros, tangents)))


def _batch(leaves: Any, axes: Any, *, fn: _Map) -> Any:
    return jax.vmap(partial(_push, fn=fn), tuple(axes))(*leaves), [0] * len(fn.types)


_primitive = Primitive("nnlib_linear_map")
_primitive.multiple_results = True
_primitive.def_impl(_push)
_primitive.def_abstract_eval(lambda *_, fn: fn.types)
ad.primitive_transposes[_primitive] = _transpose
ad.primitive_jvps[_primitive] = _jvp
batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, mlir.lower_fun(_push, multiple_results=True))
