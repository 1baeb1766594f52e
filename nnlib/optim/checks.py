"""Whether an edited model, an edited optax state or some gradients fit an Optimizer."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from nnlib.core import first_difference, split
from nnlib.core.compare import show_array, show_paths
from nnlib.optim.packing import Arrays, Store
from nnlib.optim.plan import Plan, kinds_of


def checked_model(plan: Plan, store: Store, model: Any, action: str) -> tuple[Plan, Arrays]:
    """The plan for an edited model, which may differ in its static values, and the model's arrays."""
    graphdef, arrays = split(model)
    kinds = kinds_of(model)
    for path in plan.kinds | kinds:
        old = new = "absent"
        if path in plan.kinds:
            shape = store.batch + plan.layout.specs[f"model.{path}"].shape
            old = f"{plan.kinds[path]} {show_array(jax.ShapeDtypeStruct(shape, plan.dtypes[path]))}"
        if path in kinds:
            new = f"{kinds[path]} {show_array(arrays[path])}"
        if old != new:
            raise ValueError(
                f"opt.{action} needs a model with the arrays of opt.model, but {path!r} is {new}, not {old}. "
                "After changing the structure or what is trained, build a new nn.Optimizer."
            )
    if graphdef != plan.graphdef:
        plan = dataclasses.replace(plan, graphdef=graphdef).interned()
    return plan, arrays


def checked_state(plan: Plan, store: Store, state: Any) -> Arrays:
    """The arrays of an edited optax state. A Python number takes the type of the array that it replaces."""

    def as_array(x: Any, like: Any) -> Any:
        return jnp.full(like.shape, x, like.dtype) if isinstance(x, int | float) else x

    view = plan.rule.state
    old = view.types(store.describe, len(store.batch))
    if jax.tree.structure(state) == view.treedef:
        state = jax.tree.map(as_array, state, old)
    if difference := first_difference(old, state):
        raise ValueError(
            f"opt.with_opt_state needs a state like opt.opt_state, but {difference}. "
            "For another transformation, build a new nn.Optimizer."
        )
    return view.arrays(state, len(store.batch))


def checked_grads(plan: Plan, grads: Any) -> Arrays:
    """The gradients of the trained parameters in full precision, from a flat dict or a model of them."""
    is_flat = isinstance(grads, Mapping) and grads.keys() <= plan.kinds.keys()
    given = grads if is_flat else split(grads)[1]
    missing = [path for path in plan.rule.shapes if given.get(path) is None]
    unknown = [path for path in given if path not in plan.kinds]
    if missing or unknown:
        fault = (
            f"lack {show_paths(missing)}" if missing else f"have {show_paths(unknown)}, which the model lacks"
        )
        raise ValueError(f"The gradients for opt.update {fault}. Pass what opt.grad or nn.grad returned.")
    specs = {path: plan.layout.specs[f"model.{path}"] for path in plan.rule.shapes}
    for path, spec in specs.items():
        if jnp.shape(given[path]) != spec.shape:
            raise ValueError(
                f"The gradient of {path!r} has shape {jnp.shape(given[path])}, but the parameter has {spec.shape}. "
                "Average per-example gradients before opt.update."
            )
    return {path: jnp.asarray(given[path], spec.dtype) for path, spec in specs.items()}
