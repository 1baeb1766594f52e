"""`vmap` for functions that write buffers and draw keys."""

from collections.abc import Callable, Hashable
from typing import Any

import jax

from nnlib.core.calls import Stream, named_like
from nnlib.core.cells import Cell, running, scope
from nnlib.core.keys import fold_in
from nnlib.transforms.effects import Effects, Outcome, is_idle

_LANE = "nnlib_lane"  # the axis's name where the user gave none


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
        stream = running.stream if running.stream and running.stream.count.is_writable() else None
        name = _LANE if axis_name is None and stream else axis_name

        def call(lane: Any) -> Any:
            lane_args = [arg if axis is None else x for arg, axis, x in zip(args, axes, lane[0], strict=True)]
            if stream is None:
                return fun(*lane_args, **lane[1])
            key = fold_in(fold_in(stream.key, stream.count.value + 1), jax.lax.axis_index(name))
            count = Cell(stream.count.path, 0)
            with scope([count], stream=Stream(key, count)):
                out = fun(*lane_args, **lane[1])
            if count.written:
                stream.count.write(stream.count.value + 1)
            return out

        def body(*lane_args: Any, **lane_kwargs: Any) -> Outcome:
            outcome = effects.run(call, (lane_args, lane_kwargs))
            return outcome._replace(passed=effects.buffers((lane_args, lane_kwargs)) | outcome.passed)

        buffer_axes = {}
        if any(effects.places):
            buffer_axes = effects.buffers(jax.tree.broadcast((axes, 0), passed, is_leaf=lambda x: x is None))
        all_axes = Outcome(out_axes, None, buffer_axes, 0)  # type: ignore[arg-type]
        try:
            result = jax.vmap(body, axes, all_axes, name, axis_size, spmd_axis_name)(*passed[0], **kwargs)
        except ValueError as error:
            for key in (key for key in sorted(effects.written) if repr(key) in str(error)):
                raise ValueError(
                    f"nn.vmap would give the buffer {effects.cells[key].path!r} another value in each lane. "
                    "Reduce it across a named axis (as BatchNorm's axis_name does), map the module too, "
                    "or call the layer on the whole batch."
                ) from None
            raise
        effects.commit(result.passed | result.closed, result.captured)
        return result.out

    return named_like(fun, mapped)
