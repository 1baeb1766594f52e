"""The plan and the first buffers of a new Optimizer."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from nnlib.core import split
from nnlib.core.kinds import from_host
from nnlib.core.sharding import constrain, is_known, sharding_of
from nnlib.optim.evaluation import Evaluation
from nnlib.optim.masters import cast, full_precision
from nnlib.optim.packing import Arrays, Layout, Spec
from nnlib.optim.plan import Plan, kinds_of
from nnlib.optim.program import Program
from nnlib.optim.rule import Rule, as_traced
from nnlib.optim.views import Shape, View, per_layer, take


def start(
    model: Any, trained: list[Any], tx: optax.GradientTransformation, extras: Arrays
) -> tuple[Plan, tuple[Any, ...]]:
    """The plan and the first buffers of an Optimizer. `trained` are the entries of the trainable parameters."""
    graphdef, arrays = split(model)
    arrays = {path: from_host(x) for path, x in arrays.items()}
    given = {f"model.{path}": x for path, x in arrays.items()} | extras
    specs = {name: Spec(x.shape, jax.typeof(x).dtype, sharding_of(x)) for name, x in given.items()}
    dtypes = {path: specs[f"model.{path}"].dtype for path in arrays}
    shapes = {e.path: Shape(e.value.shape[: e.stacked], e.value.shape[e.stacked :]) for e in trained}
    params = {}
    for path, shape in shapes.items():
        spec = specs[f"model.{path}"] = specs[f"model.{path}"]._replace(dtype=full_precision(dtypes[path]))
        params[path] = per_layer(take(as_traced(spec.struct()), (0,) * len(shape.depths)), shape.depths)
    closed, state = jax.make_jaxpr(lambda params: tx.init(params), return_shape=True)(params)
    takes_extra = isinstance(tx, optax.GradientTransformationExtraArgs)
    rule = Rule(tx.update, takes_extra, shapes, View(None, ()))
    plan = Plan(graphdef, kinds_of(model), dtypes, rule, Layout({}, {}), ()).with_state(state, specs)
    program, constants = Program.of(closed, plan.rule.params.pieces)
    if not any(isinstance(x, jax.ShapeDtypeStruct) for x in arrays.values()):
        return plan, _initial_buffers(plan, program, constants, given)
    return plan, _abstract_buffers(plan, functools.partial(_initial_buffers, plan, program, constants), given)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _initial_buffers(plan: Plan, init: Program, constants: list[Any], given: Arrays) -> tuple[Any, ...]:
    """One small program makes every buffer where it will live. A new learning rate is only a new constant."""
    layout, rule = plan.layout, plan.rule
    arrays = {name: cast(x, layout.specs[name].dtype) for name, x in given.items()}
    run = Evaluation(layout, rule.params.pieces, constants, arrays.__getitem__, {})
    state, whole = run.results(rule.state, init.outputs)
    arrays |= state
    owners = {p.name: f"model.{p.path}" for p in rule.state.pieces if p.path is not None}
    buffers = []
    for names in layout.bins:
        x = whole[names] if names in whole else layout.pack(names, arrays)
        sharding = layout.sharding(names)
        if sharding is not None and is_known(sharding):
            x = constrain(x, sharding)
        elif sharding is not None and names[0] in owners:
            # The parameter's placement is unknown here, but XLA gives it to what is computed from it.
            x = jnp.where(True, constrain(x, sharding), arrays[owners[names[0]]].real.astype(x.dtype))
        buffers.append(jnp.copy(x).astype(x.dtype))  # neither an alias nor a weak type
    return tuple(buffers)


def _abstract_buffers(plan: Plan, make: Callable[[Arrays], Any], given: Arrays) -> tuple[Any, ...]:
    """`jax.eval_shape` would forget the devices, and any placement on Auto axes."""
    meshes = [x.sharding.mesh for x in given.values() if sharding_of(x) is not None]
    shardings = map(plan.layout.sharding, plan.layout.bins)
    return tuple(
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding and sharding.update(mesh=meshes[0]))
        for x, sharding in zip(jax.eval_shape(make, given), shardings, strict=True)
    )
