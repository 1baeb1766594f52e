"""One update of an Optimizer's stored arrays."""

from typing import Any

import jax
import jax.numpy as jnp

from nnlib.core.compare import signature
from nnlib.optim import scaling
from nnlib.optim.masters import master_of
from nnlib.optim.packing import Arrays, Store
from nnlib.optim.plan import Plan
from nnlib.optim.rule import Extra


def absorb(store: Store, arrays: Arrays) -> Store:
    """`store` with these arrays of the model in it. A half-precision weight that was edited resets its master."""
    named = {f"model.{path}": x for path, x in arrays.items()}
    specs = store.layout.specs
    return store.replace(
        {name: x if x.dtype == specs[name].dtype else master_of(x, store[name]) for name, x in named.items()}
    )


def advance(
    plan: Plan, store: Store, grads: Arrays, buffers: Arrays, extra: Extra, only_if: jax.Array | None = None
) -> tuple[Plan, Store]:
    """Apply the rule to `grads`, count the step and keep the model's new `buffers`, if `only_if` holds."""
    rule = plan.rule
    # JAX's gradient of a real loss in a complex parameter is the conjugate of the steepest ascent.
    grads = {path: jnp.conj(g) if jnp.iscomplexobj(g) else g for path, g in grads.items()}
    arrays = {f"model.{path}": x for path, x in buffers.items()} | {"count": store["count"] + 1}
    if traced := rule.trace(store.describe, extra):
        changed, whole = rule.run_traced(traced, store, grads, extra, only_if)
        new = store.replace(arrays | _apart(changed), whole)
    else:
        changed, state = rule.run_as_written(store, grads, extra)
        state = jax.tree.map(jnp.asarray, state)
        if signature(state) != signature(rule.state.types(store.describe)):
            return _relaid(plan, store, arrays | changed, state)
        new, whole = store.replace(arrays | _apart(changed | rule.state.arrays(state))), {}
    if scaling.is_on(plan.layout):
        new = scaling.unless_overflown(store, new, grads)
    return plan, new if only_if is None else new.chosen(only_if, store, settled=whole)


def _apart(arrays: Arrays) -> Arrays:
    """Left alone, XLA fuses the updates of all leaves into their concatenation, which is slow to compile."""
    return jax.lax.optimization_barrier(arrays) if arrays else arrays


def _relaid(plan: Plan, store: Store, arrays: Arrays, state: Any) -> tuple[Plan, Store]:
    """A new layout, for a transformation whose state changed type, as one that starts from the int 0 may."""
    if scaling.is_on(plan.layout):
        raise TypeError(
            "tx changed the type of its state, so loss scaling could not undo this step. "
            "Have tx.init return the shapes and dtypes that tx.update does."
        )
    old = plan.rule.state.positions()
    specs = {name: spec for name, spec in plan.layout.specs.items() if name not in old}
    plan = plan.with_state(state, specs)
    arrays = {name: store[name] for name in specs} | arrays | plan.rule.state.arrays(state)
    return plan, Store(plan.layout, [plan.layout.pack(names, arrays) for names in plan.layout.bins])
