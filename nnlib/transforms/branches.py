"""`cond` and `switch` for branches that write buffers and draw keys."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax

from nnlib.core.layout import is_node
from nnlib.transforms.effects import Effects, Values, is_idle

T = TypeVar("T")


class _Result(NamedTuple):
    """The names appear in the paths of JAX's errors."""

    out: Any
    buffers: Values
    captured: Any


def _choose(name: str, choose: Callable[..., Any], branches: Sequence[Callable[..., T]], operands: Any) -> T:
    """Run `choose(branches, *operands)`, which calls JAX's own `cond` or `switch`."""
    if is_idle():
        return choose(branches, *operands)
    effects = Effects(name)
    # Modules go round JAX, so that the branches write to the very objects that were passed.
    leaves, treedef = jax.tree.flatten(operands, is_leaf=is_node)
    calls: list[dict[str, int]] = []

    def wrap(branch: Callable[..., T]) -> Callable[..., _Result]:
        def run(traced: list[Any]) -> _Result:
            args = treedef.unflatten(x if is_node(x) else t for x, t in zip(leaves, traced, strict=True))
            outcome = effects.run(lambda _: branch(*args))
            calls.append({path: len(values) for found in outcome.captured for path, values in found.items()})
            for path, _ in sorted(calls[0].items() ^ calls[-1].items()):
                raise RuntimeError(
                    f"nn.capture cannot collect {path!r}, which not every branch of {name} produces equally often. "
                    "Return the value from the branches, and nn.tap it after them."
                )
            return _Result(outcome.out, effects.values() | outcome.closed, outcome.captured)

        return run

    result = choose([wrap(branch) for branch in branches], [None if is_node(x) else x for x in leaves])
    effects.commit(result.buffers, result.captured)
    return result.out


def cond(pred: Any, true_fun: Callable[..., T], false_fun: Callable[..., T], *operands: Any) -> T:
    """`jax.lax.cond`, with branches that may write buffers and draw keys. Only the taken branch's count.

    >>> def forward(norm, x, flag):
    ...     return nn.cond(flag, norm, lambda x: x, x)
    >>> _, norm = nn.pure(forward)(nn.BatchNorm(1), jnp.array([[1.0], [3.0]]), False)
    >>> norm.running_mean
    Array([0.], dtype=float32)
    """
    return _choose(
        "nn.cond", lambda fs, *xs: jax.lax.cond(pred, fs[0], fs[1], *xs), [true_fun, false_fun], operands
    )


def switch(index: Any, branches: Sequence[Callable[..., T]], *operands: Any) -> T:
    """`jax.lax.switch`, with branches that may write buffers and draw keys. The index is clamped, as in JAX.

    >>> float(nn.switch(1, [jnp.sin, jnp.cos], 0.0))
    1.0
    """
    return _choose("nn.switch", lambda fs, *xs: jax.lax.switch(index, fs, *xs), branches, operands)
