"""A loss and its gradients, over a whole batch or accumulated over microbatches."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from nnlib.core import Buffer, merge, run_pure, state
from nnlib.core.compare import show_array
from nnlib.core.keys import fold_in
from nnlib.core.layout import dotted, is_node
from nnlib.optim.packing import Arrays


def full_precision(dtype: Any) -> Any:
    """The dtype of a parameter's master weight, gradient and moments."""
    return jnp.dtype("float32") if jnp.finfo(dtype).bits < 32 else dtype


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


class Objective:
    """A loss function with its batch, as a function of the trainable parameters."""

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        has_aux: bool,
        microbatches: int,
        graphdef: Any,
        fixed: Arrays,
        buffers: Arrays,
        key: jax.Array | None,
    ) -> None:
        if type(microbatches) is not int or microbatches < 1:
            raise ValueError(
                f"microbatches must be a positive Python int, but got {microbatches!r}. Under jit, make it static."
            )
        self.loss_fn, self.kwargs, self.has_aux, self.count = loss_fn, kwargs, has_aux, microbatches
        self.args = args if microbatches == 1 else _microbatches(args, microbatches)
        self.graphdef, self.fixed, self.buffers, self.key = graphdef, fixed, buffers, key

    def _forward(
        self, params: Arrays, buffers: Arrays, args: Any, key: Any
    ) -> tuple[Any, tuple[Any, Arrays]]:
        model = merge(self.graphdef, params, self.fixed, buffers)
        out, model = run_pure(lambda private: self.loss_fn(private, *args, **self.kwargs), model, key)
        if self.has_aux and not (isinstance(out, tuple | list) and len(out) == 2):
            raise TypeError("With has_aux=True the loss function must return a pair (loss, aux).")
        loss, aux = out if self.has_aux else (out, None)
        if getattr(loss, "shape", () if isinstance(loss, float) else None) != ():
            fix = "Pass has_aux=True." if isinstance(loss, tuple) else "Reduce it, for example with .mean()."
            what = "a tuple" if isinstance(loss, tuple) else show_array(loss)
            raise TypeError(f"The loss function must return a scalar, but returned {what}. {fix}")
        return loss, (aux, state(model, Buffer))

    def _scan(self, body: Callable[..., Any], total: Any) -> tuple[Any, Any, Arrays]:
        """Run `body(buffers, args, key) -> (addend, output, buffers)` on each microbatch."""

        def step(carry: Any, inputs: Any) -> tuple[Any, Any]:
            (total, buffers), (i, args) = carry, inputs
            addend, output, buffers = body(buffers, args, None if self.key is None else fold_in(self.key, i))
            return (jax.tree.map(jnp.add, total, addend), buffers), output

        batches = jnp.arange(self.count), self.args
        (total, buffers), outputs = jax.lax.scan(step, (total, self.buffers), batches)
        return total, outputs, buffers

    def value(self, params: Arrays) -> jax.Array:
        """The loss alone, with the same keys, for a line search."""
        if self.count == 1:
            return self._forward(params, self.buffers, self.args, self.key)[0]

        def body(*inputs: Any) -> tuple[None, jax.Array, Arrays]:
            loss, (_, buffers) = self._forward(params, *inputs)
            return None, loss, buffers

        return self._scan(body, None)[1].mean()

    def value_and_grad(self, params: Arrays, scale: jax.Array | None) -> tuple[Any, Any, Arrays, Arrays]:
        """The loss, its aux, the gradients in full precision and the buffers after the call."""

        def scaled(params: Arrays, *inputs: Any) -> tuple[Any, Any]:
            loss, rest = self._forward(params, *inputs)
            return loss if scale is None else loss * scale, (loss, *rest)

        def body(*inputs: Any) -> tuple[Arrays, tuple[Any, Any], Arrays]:
            grads, (loss, aux, buffers) = jax.grad(scaled, has_aux=True)(params, *inputs)
            return {path: grads[path].astype(dtypes[path]) for path in params}, (loss, aux), buffers

        dtypes = {path: full_precision(x.dtype) for path, x in params.items()}
        divisor: Any = scale
        if self.count == 1:
            grads, (loss, aux), buffers = body(self.buffers, self.args, self.key)
        else:
            zeros = {path: jnp.zeros_like(x, dtypes[path]) for path, x in params.items()}
            grads, (losses, aux), buffers = self._scan(body, zeros)
            loss, divisor = losses.mean(), self.count if scale is None else self.count * scale
        return (
            loss,
            aux,
            grads if divisor is None else {path: grads[path] / divisor for path in params},
            buffers,
        )
