"""`grad`, `value_and_grad` and `remat` for functions that write buffers and draw keys."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from nnlib.core import Param, merge, split
from nnlib.core.calls import named_like, share_cells
from nnlib.core.layout import is_node
from nnlib.transforms.effects import Effects

T = TypeVar("T")


def _variables(arg: Any) -> tuple[Any, Callable[[Any], Any]]:
    """What JAX differentiates for an argument, and the way from that back to the argument."""
    if not any(map(is_node, jax.tree.leaves(arg, is_leaf=is_node))):
        return arg, lambda same: same
    graphdef, params, rest = split(arg, Param, ...)
    return params, lambda traced: share_cells(merge(graphdef, traced, rest), arg)


def split_aux(out: Any, has_aux: bool) -> tuple[Any, Any]:
    """A loss function's result as `(loss, aux)`."""
    if has_aux and not (isinstance(out, tuple | list) and len(out) == 2):
        raise TypeError("With has_aux=True the loss function must return a pair (loss, aux).")
    return tuple(out) if has_aux else (out, None)


def value_and_grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[..., tuple[Any, Any]]:
    """`jax.value_and_grad`, for a function that may write buffers and draw keys.

    For an argument with modules in it, the gradient is a flat dict over the trainable parameters.

    >>> loss_fn = lambda model, x: (model(x) ** 2).mean()
    >>> (loss, grads), model = nn.pure(nn.value_and_grad(loss_fn))(nn.BatchNorm(2), jnp.eye(2))
    >>> sorted(grads)
    ['bias', 'weight']
    """
    positions = [argnums] if isinstance(argnums, int) else list(argnums)

    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if not all(-len(args) <= i < len(args) for i in positions):
            raise TypeError(
                f"nn.grad has argnums={argnums}, but the call has {len(args)} positional arguments."
            )
        variables, restores = zip(*(_variables(args[i]) for i in positions), strict=True)
        effects = Effects("nn.grad")

        def call(traced: tuple[Any, ...]) -> Any:
            inner = list(args)
            for i, restore, x in zip(positions, restores, traced, strict=True):
                inner[i] = restore(x)
            return fun(*inner, **kwargs)

        def body(*traced: Any) -> tuple[Any, Any]:
            outcome = effects.run(lambda _: call(traced))
            loss, aux = split_aux(outcome.out, has_aux)
            return loss, outcome._replace(out=aux)

        every = tuple(range(len(positions)))
        (loss, result), grads = jax.value_and_grad(body, every, True, holomorphic, allow_int)(*variables)
        effects.commit(result.closed, result.captured)
        return (loss, result.out) if has_aux else loss, grads[0] if isinstance(argnums, int) else grads

    return named_like(fun, differentiated)


def grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[..., Any]:
    """`jax.grad`, for a function that may write buffers and draw keys. See `nn.value_and_grad`.

    >>> nn.grad(lambda model, x: model(x).sum())(nn.Linear(2, 1, key=0), jnp.ones(2))["bias"]
    Array([1.], dtype=float32)
    """
    both = value_and_grad(fun, argnums, has_aux, holomorphic, allow_int)

    def differentiated(*args: Any, **kwargs: Any) -> Any:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return named_like(fun, differentiated)


def remat(
    fun: Callable[..., T],
    *,
    prevent_cse: bool = True,
    policy: Callable[..., bool] | None = None,
    static_argnums: int | tuple[int, ...] = (),
) -> Callable[..., T]:
    """`jax.checkpoint`, with the same keys and the same single write as `fun` alone.

    Arguments reach `fun` as they are, so a Python bool or a string works with or without `static_argnums`.

    >>> layer = nn.Linear(2, 2, key=0)
    >>> jax.grad(lambda x: nn.remat(layer)(x).sum())(jnp.ones(2)).shape
    (2,)
    """

    def checkpointed(*args: Any, **kwargs: Any) -> T:
        effects = Effects("nn.remat")
        body = jax.checkpoint(
            lambda: effects.run(lambda _: fun(*args, **kwargs)), prevent_cse=prevent_cse, policy=policy
        )
        result = body()
        effects.commit(result.closed, result.captured)
        return result.out

    return named_like(fun, checkpointed)
