"""An exponential moving average of a model's weights."""

import math
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from nnlib.core import Buffer, Filter, Module, Param, label, state, with_state
from nnlib.core.compare import show_paths
from nnlib.kernels.arrays import widened
from nnlib.layers.checks import check_choice, check_number

T = TypeVar("T")
Arrays = dict[str, jax.Array]


class EMA(Module):
    """`average = decay * average + (1 - decay) * weight` for the floating arrays that `where` takes.

    `average` maps their paths to buffers of at least float32, in which small steps are not rounded away.
    It starts at the weights of `model`. With `debias`, those have no share after the first update.

    >>> model = nn.Linear(2, 2, key=0)
    >>> ema = nn.EMA(model, 0.99)
    >>> ema = ema.update(model)
    >>> ema.averaged(model)(jnp.ones(2)).shape, int(ema.count)
    ((2,), 1)
    """

    def __init__(
        self, model: Any, decay: float = 0.999, *, where: Filter = Param, debias: bool = False
    ) -> None:
        self.decay = check_number(self, "decay", decay, 0, 1)
        self.debias = check_choice(self, "debias", debias, (False, True))
        if debias and decay == 1:
            raise ValueError(f"{label(self)}: debias needs a decay below 1.")
        arrays = {path: x for path, x in state(model, where).items() if jnp.issubdtype(x.dtype, jnp.inexact)}
        if not arrays:
            raise ValueError(f"{label(self)}: the filter {where!r} takes no floating array of the model.")
        # Copies, so that donating the model or the average leaves the other alive.
        self.average = Buffer({path: widened(x).copy() for path, x in arrays.items()})
        self.count = jnp.zeros((), jnp.int32)

    def update(self, model: Any) -> "EMA":
        """The average after one more step. `model` may also be a flat dict, such as `opt.params`."""
        return _updated(self, _tracked(self, model))

    def averaged(self, model: T) -> T:
        """`model` with the averages, in its own types, in the place of the arrays that they follow."""
        weights = _tracked(self, model)
        return with_state(
            model, {path: self.average[path].astype(x.dtype).copy() for path, x in weights.items()}
        )


def _tracked(ema: EMA, model: Any) -> Arrays:
    """The arrays of `model` that `ema` follows."""
    arrays = state(model)
    wrong = [path for path, x in ema.average.items() if path not in arrays or arrays[path].shape != x.shape]
    if wrong:
        raise ValueError(
            f"{label(ema)} follows arrays that this model lacks or has in another shape: {show_paths(wrong)}. "
            "Make a new nn.EMA after changing the model."
        )
    return {path: arrays[path] for path in ema.average}


@jax.jit
def _updated(ema: EMA, weights: Arrays) -> EMA:
    count = ema.count + 1
    rate: Any = 1 - ema.decay
    if ema.debias and ema.decay:
        rate = jnp.where(count == 1, 1, rate / -jnp.expm1(count * math.log(ema.decay)))
    moved = {
        f"average.{path}": x + rate * (weights[path].astype(x.dtype) - x) for path, x in ema.average.items()
    }
    return with_state(ema, moved, {"count": count})
