"""`vmap` for functions that write buffers and draw keys."""

from collections.abc import Callable, Hashable
from typing import Any

import jax

from nnlib.core.calls import Stream, named_like
from nnlib.core.cells import Cell, running, scope
from nnlib.core.keys import fold_in
from nnlib.transforms.effects import Effects, Outcome, is_idle

_LANE = "nnlib_lane"  # the axis's name where the user gave none


def _check_same_in_each_lane(path: str, value: Any, axis_name: Hashable) -> None:
    # A batching rule is the public way to learn what is batched. The lane's index makes this vmap call it.
    probe = jax.custom_batching.custom_vmap(lambda lane, _: lane)

    @probe.def_vmap
    def _(size: int, is_batched: list[Any], lane: jax.Array, _: Any) -> tuple[jax.Array, bool]:
        if any(jax.tree.leaves(is_batched[1])):
            raise ValueError(
                f"nn.vmap would give the buffer {path!r} another value in each lane. Reduce it across a named "
                "axis (as BatchNorm's axis_name does), map the module too, or call it on the whole batch."
            )
        return lane, is_batched[0]

    probe(jax.lax.axis_index(axis_name), value)


def vmap(
    fun: Callable[..., Any],
    in_axes: Any = 0,
    out_axes: Any = 0,
    axis_name: Hashable | None = None,
    axis_size: int | None = None,
    spmd_axis_name: Any = None,
) -> Callable[..., Any]:
    """`jax.vmap`, with a key for each lane. A mapped module's buffers are written lane by lane.

    The buffers of a module that is closed over, or not mapped, must come out the same in every lane.

    >>> ys, _ = nn.pure(lambda drop, xs: nn.vmap(drop)(xs))(nn.Dropout(0.5), jnp.ones((2, 64)), rng=0)
    >>> bool((ys[0] != ys[1]).any())
    True
    """
    own = jax.vmap(fun, in_axes, out_axes, axis_name, axis_size, spmd_axis_name)

    def mapped(*args: Any, **kwargs: Any) -> Any:
        axes = tuple(in_axes) if isinstance(in_axes, tuple | list) else (in_axes,) * len(args)
        if is_idle() or len(axes) != len(args):
            return own(*args, **kwargs)
        # What is not mapped goes round JAX, so that the function writes to the very objects that were passed.
        passed = tuple(None if axis is None else arg for arg, axis in zip(args, axes, strict=True)), kwargs
        effects = Effects("nn.vmap", passed)
        stream = running.stream if running.stream and running.stream.draws.is_writable() else None
        name = _LANE if axis_name is None else axis_name

        def call(lane: Any) -> Any:
            lane_args = [arg if axis is None else x for arg, axis, x in zip(args, axes, lane[0], strict=True)]
            if stream is None:
                return fun(*lane_args, **lane[1])
            key = fold_in(fold_in(stream.key, stream.draws.value + 1), jax.lax.axis_index(name))
            count = Cell(stream.draws.path, 0)
            with scope([count], stream=Stream(key, count)):
                out = fun(*lane_args, **lane[1])
            if count.written:
                stream.draws.write(stream.draws.value + 1)
            return out

        axis_of = {}
        if any(effects.places):
            axis_of = effects.buffers(jax.tree.broadcast((axes, 0), passed, is_leaf=lambda x: x is None))

        def body(*lane_args: Any, **lane_kwargs: Any) -> Outcome:
            outcome = effects.run(call, (lane_args, lane_kwargs))
            unmapped = {key: x for key, x in outcome.passed.items() if axis_of[key] is None}
            for key, value in (outcome.closed | unmapped).items():
                _check_same_in_each_lane(effects.cells[key].path, value, name)
            return outcome._replace(passed=effects.buffers((lane_args, lane_kwargs)) | outcome.passed)

        all_axes = Outcome(out_axes, None, axis_of, 0)  # type: ignore[arg-type]
        result = jax.vmap(body, axes, all_axes, name, axis_size, spmd_axis_name)(*passed[0], **kwargs)
        effects.commit(result.passed | result.closed, result.captured)
        return result.out

    return named_like(fun, mapped)
