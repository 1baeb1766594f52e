"""Dynamic loss scaling, which keeps float16 gradients from underflowing."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

# A scale that reached zero or infinity could never come back.
_SMALLEST, _LARGEST = 2.0**-24, 2.0**64


class LossScale(NamedTuple):
    """Dynamic loss scaling: pass it to `nn.Optimizer(..., loss_scale=)`, and read it as `opt.loss_scale`.

    The loss is multiplied by `scale` before the backward pass, and the gradients are divided by it in
    float32. A step whose gradients are not all finite halves the scale, adds one to `skipped`, and changes
    nothing else. When `streak`, the run of finite steps, reaches `growth_interval`, the scale doubles.

    >>> opt = nn.Optimizer(nn.Linear(1, 1, key=0), optax.sgd(0.1), loss_scale=nn.LossScale(1024))
    >>> opt, loss = opt.step(lambda model: model(jnp.array([jnp.inf])).sum())
    >>> float(opt.loss_scale.scale), int(opt.loss_scale.skipped), int(opt.count)
    (512.0, 1, 0)
    """

    scale: Any = 2.0**15
    growth_interval: Any = 2000
    skipped: Any = 0
    streak: Any = 0


def initial(settings: LossScale) -> LossScale:
    """`settings` checked, as arrays."""
    if not isinstance(settings, LossScale):
        raise TypeError(f"loss_scale takes an nn.LossScale, True or False, but got {settings!r}.")
    scale, *counts = settings
    if any(
        isinstance(x, int | float) and not 0 < x < float("inf") for x in (scale, settings.growth_interval)
    ):
        raise ValueError(f"nn.LossScale needs a positive scale and growth_interval, but got {settings}.")
    return LossScale(jnp.float32(scale), *map(jnp.int32, counts))


def adjusted(old: LossScale, is_finite: jax.Array) -> LossScale:
    """The state after one step."""
    streak = jnp.where(is_finite, old.streak + 1, 0)
    grows = streak >= old.growth_interval
    scale = old.scale * jnp.where(is_finite, jnp.where(grows, 2.0, 1.0), 0.5)
    return old._replace(
        scale=jnp.clip(scale, _SMALLEST, _LARGEST),
        skipped=old.skipped + ~is_finite,
        streak=jnp.where(grows, 0, streak),
    )
