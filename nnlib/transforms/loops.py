"""`scan` and `while_loop` for bodies that write buffers and draw keys."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from nnlib.transforms.checks import any_lane, fail_if
from nnlib.transforms.effects import Effects, Outcome, Values, is_idle

C = TypeVar("C")

_FAN_OUT = 16  # the most steps at one level of a bounded loop


class _State(NamedTuple):
    """The names appear in the paths of JAX's errors."""

    value: Any
    buffers: Values


def _carried(effects: Effects, outcome: Outcome, before: Any, after: Any) -> set[str]:
    """The keys of the buffers that the body wrote in its carry, which it must then have returned."""
    if not outcome.passed or jax.tree.structure(before) != jax.tree.structure(after):
        return set()  # JAX reports the mismatch
    returned = effects.buffers(after)
    for key in outcome.passed.keys() & returned.keys():
        pairs = zip(jax.tree.leaves(outcome.passed[key]), jax.tree.leaves(returned[key]), strict=True)
        if any(written is not kept for written, kept in pairs):
            raise RuntimeError(
                f"The body of {effects.name} writes {effects.cells[key].path!r} in its carry but returns another "
                "value there, so the write would be lost. Return the module that it was given."
            )
    return outcome.passed.keys() & returned.keys()


def scan(
    f: Callable[[C, Any], tuple[C, Any]],
    init: C,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[C, Any]:
    """`jax.lax.scan`, with a body that may write buffers and draw keys just as a Python loop would.

    A module that the body closes over or carries is written at each step. One in `xs` is written per slice.

    >>> def forward(drop, xs):
    ...     return nn.scan(lambda _, x: (None, drop(x)), None, xs)[1]
    >>> ys, _ = nn.pure(forward)(nn.Dropout(0.5), jnp.ones((2, 64)), rng=0)
    >>> bool((ys[0] != ys[1]).any())
    True
    """
    if is_idle():
        return jax.lax.scan(f, init, xs, length, reverse, unroll)
    effects, in_carry = Effects("nn.scan", (init, xs)), set()

    def body(carry: _State, x: Any) -> tuple[_State, Any]:
        outcome = effects.run(lambda passed: f(*passed), (carry.value, x), carry.buffers)
        if not isinstance(outcome.out, tuple | list) or len(outcome.out) != 2:
            raise TypeError(
                f"The body of nn.scan must return a pair (carry, y), not a {type(outcome.out).__name__}."
            )
        value, y = outcome.out
        in_carry.update(_carried(effects, outcome, carry.value, value))
        sliced = {key: new for key, new in outcome.passed.items() if key not in in_carry}
        return _State(value, carry.buffers | outcome.closed), (y, sliced, outcome.captured)

    last, (ys, sliced, captured) = jax.lax.scan(
        body, _State(init, effects.values()), xs, length, reverse, unroll
    )
    carried = effects.buffers(last.value)
    effects.commit(last.buffers | sliced | {key: carried[key] for key in in_carry}, captured)
    return last.value, ys


def while_loop(
    cond_fun: Callable[[C], Any], body_fun: Callable[[C], C], init_val: C, *, max_steps: int | None = None
) -> C:
    """`jax.lax.while_loop`, with a body that may write buffers and draw keys. The predicate may do neither.

    With `max_steps` the loop is reverse-differentiable, in memory that grows as `log(max_steps)`. If the
    predicate still holds after that many steps it raises, under jit when the result is computed.

    >>> halve = lambda x: nn.while_loop(lambda v: v > 1, lambda v: v / 2, x, max_steps=100)
    >>> float(jax.grad(halve)(8.0))
    0.125
    """
    if max_steps is not None and (type(max_steps) is not int or max_steps < 1):
        raise ValueError(f"nn.while_loop needs a positive Python int for max_steps, but got {max_steps!r}.")
    if is_idle() and max_steps is None:
        return jax.lax.while_loop(cond_fun, body_fun, init_val)
    effects, in_carry = Effects("nn.while_loop", init_val), set()

    def run(fn: Callable[[C], Any], carry: _State) -> Outcome:
        outcome = effects.run(fn, *carry)
        for path in (path for found in outcome.captured for path in found):
            raise RuntimeError(
                f"nn.capture cannot collect {path!r} inside nn.while_loop, whose number of steps is unknown. "
                "Use nn.scan, or keep the value in the carry."
            )
        return outcome

    def predicate(carry: _State) -> Any:
        outcome = run(cond_fun, carry)
        for key in outcome.closed | outcome.passed:
            raise RuntimeError(
                f"The predicate of nn.while_loop may not write or draw, but it changes {effects.cells[key].path!r}. "
                "Do that in the body, and keep the result in the carry."
            )
        return outcome.out

    def body(carry: _State) -> _State:
        outcome = run(body_fun, carry)
        in_carry.update(_carried(effects, outcome, carry.value, outcome.out))
        return _State(outcome.out, carry.buffers | outcome.closed)

    first = _State(init_val, effects.values())
    if max_steps is None:
        last = jax.lax.while_loop(predicate, body, first)
    else:
        last = _bounded_while(predicate, body, first, max_steps)
    carried = effects.buffers(last.value)
    effects.commit(last.buffers | {key: carried[key] for key in in_carry}, [])
    return last.value


def _bounded_while(predicate: Callable[[C], Any], body: Callable[[C], C], first: C, max_steps: int) -> C:
    """A tree of short scans. Each keeps only its own carries, and is skipped once the loop has ended."""
    levels = max(1, math.ceil(math.log(max_steps, _FAN_OUT)))
    width = next(w for w in range(1, _FAN_OUT + 2) if w**levels >= max_steps)

    def step(state: Any) -> Any:
        steps, _, carry = state
        carry = body(carry)
        return steps + 1, jnp.asarray(predicate(carry), bool), carry

    def advance(level: int, state: Any) -> Any:
        steps, unfinished, _ = state
        go = unfinished & (steps < max_steps)
        if level == 0:
            return jax.lax.cond(go, step, lambda same: same, state)
        inner = jax.checkpoint(lambda s, _: (advance(level - 1, s), None), prevent_cse=False)
        return jax.lax.cond(
            any_lane(go), lambda s: jax.lax.scan(inner, s, length=width)[0], lambda same: same, state
        )

    unfinished = jnp.asarray(predicate(first), bool)
    _, unfinished, last = advance(levels, (jnp.zeros_like(unfinished, jnp.int32), unfinished, first))
    fail_if(
        unfinished,
        f"nn.while_loop ran out of steps: its predicate still holds after {max_steps}. Raise max_steps.",
    )
    return last
