"""A loss and its gradients, over a whole batch or accumulated over microbatches."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from nnlib.core import Buffer, merge, run_pure, state
from nnlib.core.compare import show_array
from nnlib.core.keys import fold_in
from nnlib.core.layout import dotted, is_node
from nnlib.optim.masters import full_precision
from nnlib.optim.packing import Arrays
from nnlib.transforms.gradients import split_aux


def _microbatches(args: tuple[Any, ...], count: int) -> tuple[Any, ...]:
    def part(keys: Any, x: Any) -> jax.Array:
        if is_node(x) or not getattr(x, "shape", None) or x.shape[0] % count:
            what = f"a {type(x).__name__}" if is_node(x) else show_array(x)
            raise ValueError(
                f"microbatches={count} must divide the first axis of each positional argument, but argument "
                f"{dotted(keys)} is {what}. Pass it by keyword to keep it whole, or choose another count."
            )
        sharding = jax.typeof(x).sharding
        placed = sharding.update(spec=jax.P(None, *sharding.spec)) if sharding.mesh.explicit_axes else None
        return jax.lax.reshape(x, (count, x.shape[0] // count, *x.shape[1:]), out_sharding=placed)

    if not jax.tree.leaves(args):
        raise ValueError(
            f"microbatches={count} has nothing to split. Pass the batch as positional arguments."
        )
    return jax.tree.map_with_path(part, args, is_leaf=is_node)


def widened(loss: Any) -> jax.Array:
    """The loss as optax gets it: in at least float32, and with no weak type."""
    return jnp.asarray(loss, jnp.promote_types(jnp.result_type(loss), jnp.float32))


@dataclasses.dataclass
class Objective:
    """A loss function with its batch, and the model in three parts: trained, fixed, and buffers."""

    graphdef: Any
    params: Arrays
    fixed: Arrays
    buffers: Arrays
    key: jax.Array | None
    scale: jax.Array | None
    loss_fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    has_aux: bool
    microbatches: int

    def __post_init__(self) -> None:
        if type(self.microbatches) is not int or self.microbatches < 1:
            raise ValueError(
                f"microbatches must be a positive Python int, but got {self.microbatches!r}. Under jit, make it static."
            )

    def value(self, masters: Arrays) -> jax.Array:
        """The loss at other parameters, with the same keys, for a line search."""
        params = {path: masters[path].astype(x.dtype) for path, x in self.params.items()}

        def body(*inputs: Any) -> tuple[None, jax.Array, Any, Arrays]:
            return None, *self._forward(params, *inputs)

        return widened(self._accumulate(body, None)[1])

    def value_and_grad(self) -> tuple[Any, Any, Arrays, Arrays]:
        """The loss, its aux, the gradients in full precision and the buffers after the call."""

        def scaled(params: Arrays, *inputs: Any) -> tuple[Any, Any]:
            outcome = self._forward(params, *inputs)
            return outcome[0] if self.scale is None else outcome[0] * self.scale, outcome

        def body(*inputs: Any) -> tuple[Arrays, jax.Array, Any, Arrays]:
            grads, (loss, aux, buffers) = jax.grad(scaled, has_aux=True)(self.params, *inputs)
            return {path: g.astype(full_precision(g.dtype)) for path, g in grads.items()}, loss, aux, buffers

        grads, loss, aux, buffers = self._accumulate(body, self.params)
        if self.scale is not None or self.microbatches > 1:
            divisor = self.microbatches * (1 if self.scale is None else self.scale)
            grads = {path: g / divisor for path, g in grads.items()}
        return loss, aux, {path: grads[path] for path in self.params}, buffers

    def _forward(self, params: Arrays, buffers: Arrays, args: Any, key: Any) -> tuple[Any, Any, Arrays]:
        model = merge(self.graphdef, params, self.fixed, buffers)
        out, model = run_pure(lambda private: self.loss_fn(private, *args, **self.kwargs), model, key)
        loss, aux = split_aux(out, self.has_aux)
        if isinstance(loss, tuple):
            raise TypeError(
                "The loss function must return a scalar, but returned a tuple. Pass has_aux=True."
            )
        if not isinstance(loss, float) and getattr(loss, "shape", None) != ():
            raise TypeError(
                f"The loss function must return a scalar, but returned {show_array(loss)}. Reduce it, as with .mean()."
            )
        return loss, aux, state(model, Buffer)

    def _accumulate(self, body: Callable[..., Any], like: Arrays | None) -> tuple[Any, Any, Any, Arrays]:
        """Run `body(buffers, args, key) -> (addend, loss, aux, buffers)` on each microbatch in turn.

        Returns the sum of the addends, which are shaped as `like`, the mean loss, each aux and the last buffers.
        """
        if self.microbatches == 1:
            return body(self.buffers, self.args, self.key)

        def step(carry: Any, inputs: Any) -> tuple[Any, Any]:
            (total, buffers), (i, args) = carry, inputs
            addend, loss, aux, buffers = body(
                buffers, args, None if self.key is None else fold_in(self.key, i)
            )
            return (jax.tree.map(jnp.add, total, addend), buffers), (loss, aux)

        zeros = jax.tree.map(lambda x: jnp.zeros_like(x, full_precision(x.dtype)), like)
        batches = jnp.arange(self.microbatches), _microbatches(self.args, self.microbatches)
        (total, buffers), (losses, aux) = jax.lax.scan(step, (zeros, self.buffers), batches)
        return total, losses.mean(), aux, buffers
