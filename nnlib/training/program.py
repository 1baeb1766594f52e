"""The compiled part of `nn.fit`: several steps in one loop, which change nothing after a non-finite loss."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from nnlib.core import fingerprint
from nnlib.core.compare import show_array, signature
from nnlib.core.layout import dotted
from nnlib.optim import Optimizer
from nnlib.training.chunks import Chunk, Kind

_MOST_STEPS = 64  # in one dispatch
_MOST_BYTES = 2**22  # of its batches: past this, gathering them costs more than it saves
_MOST_STATE = 2**25  # bytes of an Optimizer: inside a loop, XLA's CPU backend copies more of its weights
_SMALL = 2**15  # elements of an array that one CPU core is through before a second has woken up
_ONE_CORE = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}


class Result(NamedTuple):
    opt: Optimizer[Any]
    is_healthy: Any  # False from the first non-finite loss on
    measures: dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class _Objective:
    loss_fn: Callable[..., Any] = dataclasses.field(compare=False)
    has_aux: bool
    microbatches: int
    identity: Hashable

    def step(self, opt: Optimizer[Any], is_healthy: jax.Array, batch: Any) -> Result:
        loss, aux, finish = opt._begin_step(self.loss_fn, batch, {}, self.has_aux, self.microbatches)
        measures = {"loss": jnp.asarray(loss)}
        for keys, x in jax.tree.leaves_with_path(aux if isinstance(aux, Mapping) else {"aux": aux}):
            name = dotted(keys)
            x = measures[name] = jnp.mean(x, 0) if self.microbatches > 1 else jnp.asarray(x)
            if x.ndim or name == "loss":
                raise TypeError(
                    f"nn.fit records aux as scalars beside 'loss', but it holds {show_array(x)} as {name!r}. "
                    + ("Reduce it, for example with .mean()." if x.ndim else "Rename it.")
                )
        is_healthy &= jnp.isfinite(loss)
        return Result(finish(is_healthy), is_healthy, measures)


def _equations(jaxpr: Any) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from _equations(inner)


def _plan(equations: list[Any], opt: Optimizer[Any], leaves: list[Any]) -> tuple[int, bool]:
    """A chunk's capacity, and whether its step is small. Neither depends on timing, so runs repeat exactly."""
    is_cpu = jax.default_backend() == "cpu"
    is_small = is_cpu and all(getattr(v.aval, "size", 0) <= _SMALL for eqn in equations for v in eqn.outvars)
    if jax.process_count() > 1:  # they could not agree on how full each dispatch is
        return 1, is_small
    if is_cpu and any(eqn.primitive.name == "conv_general_dilated" for eqn in equations):
        return 1, is_small  # inside a loop, XLA runs the gradient of a plain convolution ten times slower
    if is_cpu and sum(x.nbytes for x in jax.tree.leaves(opt)) > _MOST_STATE:
        return 1, is_small
    # What is on a device already is copied whether or not the chunk is full, so it counts for more.
    size = sum(getattr(x, "nbytes", 0) * (4 if isinstance(x, jax.Array) else 1) for x in leaves)
    return min(_MOST_STEPS, max(1, _MOST_BYTES // max(1, size))), is_small


class Program:
    """The steps of one loss function, on any Optimizer and batches."""

    def __init__(self, objective: _Objective) -> None:
        self._step = jax.jit(objective.step)  # so that its size, its types and its code come from one trace
        self._loops = {
            is_small: jax.jit(self._steps, donate_argnums=0, static_argnums=(3, 4), compiler_options=options)
            for is_small, options in ((False, None), (True, _ONE_CORE))
        }
        self._plans: dict[Hashable, tuple[int, bool]] = {}

    def chunk(self, opt: Optimizer[Any], is_healthy: Any, leaves: list[Any], kind: Kind) -> Chunk:
        """Room for as many batches like this one as it pays to train on in one dispatch."""
        key = jax.tree.structure(opt), kind
        if key not in self._plans:
            traced = self._step.trace(opt, is_healthy, kind[0].unflatten(leaves))
            self._plans[key] = _plan(list(_equations(traced.jaxpr.jaxpr)), opt, leaves)
        return Chunk(leaves, kind, *self._plans[key])

    def run(self, opt: Optimizer[Any], is_healthy: Any, chunk: Chunk) -> Result:
        """Start the chunk's steps, whose measures come stacked. This donates `opt`."""
        loop = self._loops[chunk.is_small]
        return loop(opt, is_healthy, np.int32(chunk.count), chunk.capacity, chunk.kind[0], chunk.columns)

    def _steps(
        self, opt: Optimizer[Any], is_healthy: Any, count: Any, capacity: int, treedef: Any, columns: Any
    ) -> Result:
        if capacity == 1:
            result = self._step(opt, is_healthy, treedef.unflatten([column[0] for column in columns]))
            return result._replace(measures=jax.tree.map(lambda x: x[None], result.measures))
        columns = [jnp.stack(column) if isinstance(column, list) else column for column in columns]

        def batch(i: Any) -> Any:
            return treedef.unflatten([jax.lax.dynamic_index_in_dim(x, i, keepdims=False) for x in columns])

        def advance(i: Any, before: Result) -> Result:
            after = self._step(before.opt, before.is_healthy, batch(i))
            measures = {name: x.at[i].set(after.measures[name]) for name, x in before.measures.items()}
            return after._replace(measures=measures)

        types = self._step.eval_shape(opt, is_healthy, batch(0))
        result = Result(opt, is_healthy, {k: jnp.zeros(capacity, x.dtype) for k, x in types.measures.items()})
        if signature(types.opt) == signature(opt):
            return jax.lax.fori_loop(0, count, advance, result)
        # Some transformations change the type of their state in the first step, which a loop's carry may not.
        return jax.lax.fori_loop(1, count, advance, advance(0, result))


_program = functools.lru_cache(maxsize=8)(Program)  # only a few: a loss function may close over large arrays


def program_for(loss_fn: Callable[..., Any], has_aux: bool, microbatches: int) -> Program:
    """A program that earlier runs may have compiled. It is new if a global that `loss_fn` names has changed."""
    return _program(_Objective(loss_fn, has_aux, microbatches, fingerprint(loss_fn)))
