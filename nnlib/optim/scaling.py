"""Dynamic loss scaling, which keeps float16 gradients from underflowing."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp

from nnlib.optim.packing import Arrays, Layout, Store, join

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


NAMES = tuple(f"loss_scale.{field}" for field in LossScale._fields)


def initial(settings: LossScale | bool | None, modules: Iterable[Any]) -> Arrays:
    """The arrays to store. With no settings, scaling is on if one of the modules computes in float16."""
    if settings is None:
        settings = any(
            vars(m).get("dtype") is t for m in modules for t in (jnp.dtype("float16"), jnp.float16)
        )
    if isinstance(settings, bool):
        return initial(LossScale(), ()) if settings else {}
    if not isinstance(settings, LossScale):
        raise TypeError(f"loss_scale takes an nn.LossScale, True or False, but got {settings!r}.")
    scale, *counts = settings
    if any(isinstance(x, int | float) and not 0 < x < math.inf for x in (scale, settings.growth_interval)):
        raise ValueError(f"nn.LossScale needs a positive scale and growth_interval, but got {settings}.")
    return dict(zip(NAMES, (jnp.float32(scale), *map(jnp.int32, counts)), strict=True))


def is_on(layout: Layout) -> bool:
    return NAMES[0] in layout.specs


def read(arrays: Store | Arrays) -> LossScale:
    return LossScale(*(arrays[name] for name in NAMES))


def unless_overflown(old: Store, new: Store, grads: Arrays) -> Store:
    """`new` if every gradient is finite and `old` if not, with the scale for the next step."""
    bins = dict.fromkeys(old.layout.bin_of[f"model.{path}"] for path in grads)
    packed = (join([grads[name.removeprefix("model.")] for name in names]) for names in bins)
    is_finite = jnp.stack([jnp.isfinite(g).all() for g in packed]).all()
    kept = new.chosen(is_finite, old)

    scale, interval, skipped, streak = read(old)
    streak = jnp.where(is_finite, streak + 1, 0)
    grows = streak >= interval
    scale = jnp.clip(scale * jnp.where(is_finite, jnp.where(grows, 2.0, 1.0), 0.5), _SMALLEST, _LARGEST)
    state = LossScale(
        scale, interval, jnp.where(is_finite, skipped, skipped + 1), jnp.where(grows, 0, streak)
    )
    return kept.replace(dict(zip(NAMES, state, strict=True)))
