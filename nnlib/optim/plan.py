"""All that is static in an Optimizer, as one object that jit can compare by identity."""

import dataclasses
import weakref
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from nnlib.core import Buffer, fingerprint, walk
from nnlib.core.graph import arrays as array_entries
from nnlib.optim.packing import Layout, Spec
from nnlib.optim.program import literals
from nnlib.optim.rule import Extra, Rule
from nnlib.optim.views import View, depths_of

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
        order: dict[str | None, int] = {path: i for i, path in enumerate(shapes)}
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
        traced = rule.trace(
            lambda name: specs[name].struct(), Extra({}, jax.ShapeDtypeStruct((), jnp.float32))
        )
        alike = rule.groups(traced)
        groups: dict[str, Hashable] = {
            f"model.{p}": "fixed" for p, k in self.kinds.items() if k is not Buffer
        }
        groups |= {p.name: (p.role, alike[p.path]) for p in rule.outputs.pieces if p.path is not None}
        numbers = () if traced is None else tuple(dict.fromkeys(literals(traced.jaxpr)))
        return dataclasses.replace(self, rule=rule, layout=Layout(specs, groups), numbers=numbers).interned()


def _unpickle(*fields: Any) -> Plan:
    return Plan(*fields).interned()


def kinds_of(model: Any) -> dict[str, Any]:
    return {e.path: e.role for e in array_entries(walk(model))}
