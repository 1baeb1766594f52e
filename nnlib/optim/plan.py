"""All that is static in an Optimizer, as one object that jit can compare by identity."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec

from nnlib.core import Buffer, fingerprint, split, walk
from nnlib.core.graph import arrays as array_entries
from nnlib.core.sharding import constrain, sharding_of
from nnlib.optim.evaluation import Evaluation
from nnlib.optim.gradients import full_precision
from nnlib.optim.packing import Arrays, Layout, Spec
from nnlib.optim.program import Program, literals
from nnlib.optim.rule import Rule, as_traced
from nnlib.optim.views import Shape, View, depths_of, per_layer, take

_plans: "weakref.WeakValueDictionary[Hashable, Plan]" = weakref.WeakValueDictionary()


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """The model's structure, the update rule and the layout of the arrays.

    Arrays are named `model.<path>`, `opt_state.<path>`, `count`, `key` and `loss_scale.<field>`. A trainable
    parameter is stored in full precision alone, and cast to its dtype in the model when it is read.
    """

    graphdef: Any
    kinds: dict[str, Any]
    dtypes: dict[str, Any]
    rule: Rule
    layout: Layout
    # The numbers in the traced update. A fingerprint overlooks a learning rate that fused_adam keeps in its
    # state, which is wrong if some wrapper makes that state afresh during an update.
    numbers: tuple[Hashable, ...]

    def interned(self) -> "Plan":
        rule, layout = self.rule, self.layout
        model = self.graphdef, tuple(self.dtypes.values()), tuple(rule.shapes.items())
        update = fingerprint(rule.update), rule.takes_extra, rule.state, self.numbers
        return _plans.setdefault((model, update, tuple(layout.specs.items()), layout.bins), self)

    def __reduce__(self) -> Any:
        return _unpickle, tuple(vars(self).values())

    def __repr__(self) -> str:
        return f"Plan({len(self.kinds)} model arrays, {len(self.rule.shapes)} trained, at {id(self):#x})"

    def with_state(self, state: Any, specs: Mapping[str, Spec]) -> "Plan":
        """This plan for an optax state of these types. `specs` describes the arrays that are not part of it."""
        shapes = self.rule.shapes
        rule = Rule(self.rule.update, self.rule.takes_extra, shapes, View.of("opt_state", state, shapes))
        mesh = next((spec.sharding for spec in specs.values() if spec.sharding is not None), None)
        order = {path: i for i, path in enumerate(shapes)}
        found = rule.state.grouped(jax.tree.leaves(state)).values()
        specs = dict(specs)
        for pieces, layers in sorted(found, key=lambda group: order.get(group[0][0].path, -1)):
            sharding = None if pieces[0].path is None else specs[f"model.{pieces[0].path}"].sharding
            specs[pieces[0].name] = Spec(depths_of(pieces) + layers[0].shape, layers[0].dtype, sharding)
        if mesh is not None:  # a count that is left off the mesh makes the step compile twice
            everywhere = mesh.update(spec=PartitionSpec())
            specs = {
                name: spec._replace(sharding=spec.sharding or everywhere) for name, spec in specs.items()
            }
        traced = rule.trace(lambda name: _struct(specs[name]), {}, jax.ShapeDtypeStruct((), jnp.float32))
        alike = rule.groups(traced)
        groups: dict[str, Hashable] = {
            f"model.{p}": "fixed" for p, k in self.kinds.items() if k is not Buffer
        }
        groups |= {
            p.name: (p.role, alike[p.path])
            for p in rule.params.pieces + rule.state.pieces
            if p.path is not None
        }
        numbers = () if traced is None else tuple(dict.fromkeys(literals(traced.jaxpr)))
        return dataclasses.replace(self, rule=rule, layout=Layout(specs, groups), numbers=numbers).interned()


def _unpickle(*fields: Any) -> Plan:
    return Plan(*fields).interned()


def _struct(spec: Spec) -> jax.ShapeDtypeStruct:
    sharding = spec.sharding
    if sharding is not None:
        sharding = sharding.update(
            spec=jax.P(*(None if e is jax.P.UNCONSTRAINED else e for e in sharding.spec))
        )
    return jax.ShapeDtypeStruct(spec.shape, spec.dtype, sharding=sharding)


def start(
    model: Any, trained: list[Any], tx: optax.GradientTransformation, extras: Arrays
) -> tuple[Plan, tuple[Any, ...]]:
    """The plan and the first buffers of an Optimizer. `trained` are the entries of the trainable parameters."""
    graphdef, arrays = split(model)
    given = {f"model.{path}": x for path, x in arrays.items()} | extras
    specs = {name: Spec(x.shape, jax.typeof(x).dtype, sharding_of(x)) for name, x in given.items()}
    dtypes = {path: specs[f"model.{path}"].dtype for path in arrays}
    shapes = {e.path: Shape(e.value.shape[: e.stacked], e.value.shape[e.stacked :]) for e in trained}
    params = {}
    for path, shape in shapes.items():
        spec = specs[f"model.{path}"] = specs[f"model.{path}"]._replace(dtype=full_precision(dtypes[path]))
        params[path] = per_layer(take(as_traced(_struct(spec)), (0,) * len(shape.depths)), shape.depths)
    closed, state = jax.make_jaxpr(lambda params: tx.init(params), return_shape=True)(params)
    kinds = {e.path: e.role for e in array_entries(walk(model))}
    takes_extra = isinstance(tx, optax.GradientTransformationExtraArgs)
    rule = Rule(tx.update, takes_extra, shapes, View(None, ()))
    plan = Plan(graphdef, kinds, dtypes, rule, Layout({}, {}), ()).with_state(state, specs)
    program, constants = Program.of(closed, plan.rule.params.pieces)
    if not any(isinstance(x, jax.ShapeDtypeStruct) for x in arrays.values()):
        return plan, _initial_buffers(plan, program, constants, given)
    return plan, _abstract_buffers(plan, functools.partial(_initial_buffers, plan, program, constants), given)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _initial_buffers(plan: Plan, init: Program, constants: list[Any], given: Arrays) -> tuple[Any, ...]:
    """One small program makes every buffer where it will live. A new learning rate is only a new constant."""
    layout, rule = plan.layout, plan.rule
    arrays = {
        name: x if layout.specs[name].is_key else x.astype(layout.specs[name].dtype)
        for name, x in given.items()
    }
    state, whole = Evaluation(layout, rule.params.pieces, constants, arrays, {}).results(
        rule.state, init.outputs
    )
    state |= arrays
    owners = {p.name: p.path for p in rule.state.pieces if p.path is not None}
    buffers = []
    for names in layout.bins:
        x = whole[names] if names in whole else layout.pack(names, state)
        if (sharding := layout.sharding(names)) is not None:
            x = constrain(x, sharding)
            if names[0] in owners and PartitionSpec.UNCONSTRAINED in tuple(sharding.spec):
                # The parameter's placement is unknown here, but XLA gives it to what is computed from it.
                x = jnp.where(True, x, arrays[f"model.{owners[names[0]]}"].real.astype(x.dtype))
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
