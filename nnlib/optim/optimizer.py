"""A model with all that is needed to train it, as one immutable value."""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from nnlib.core import All, Buffer, Filter, KeyLike, Param, as_key, check_untied, merge, select, walk
from nnlib.core.filters import nothing_to_do
from nnlib.core.keys import fold_in
from nnlib.core.kinds import has_values
from nnlib.core.layout import MODULE
from nnlib.core.tasks import as_one_task
from nnlib.optim import scaling
from nnlib.optim.advance import absorb, advance
from nnlib.optim.checks import checked_grads, checked_model, checked_state
from nnlib.optim.gradients import Objective, widened
from nnlib.optim.masters import cast
from nnlib.optim.packing import Arrays, Store
from nnlib.optim.plan import Plan
from nnlib.optim.rule import Extra
from nnlib.optim.scaling import LossScale
from nnlib.optim.start import start

M = TypeVar("M")

_OPTIMIZER_SALT = 0x73746570  # "step": the same seed gives Keys and apply other streams


class Optimizer(Generic[M]):
    """An immutable pytree that holds a model, optax's state, a step count and a key.

    `tx` is any optax transformation. It sees a flat dict of the parameters that `where` takes, in which a
    `Stack`'s parameter is a tuple of per-layer arrays; buffers and frozen weights never reach it. `rng` feeds
    the model's draws, with a new key at each step. Half-precision parameters get float32 master weights.
    `loss_scale` is an `nn.LossScale`, True or False; by default it is on if a layer computes in float16.

    Small arrays are stored packed, so `jax.tree.leaves(opt)` is private. The Optimizer owns its arrays:
    donating it harms neither the model that was passed in nor anything that was read from it.

    >>> opt = nn.Optimizer(nn.Linear(2, 1, key=0), optax.adamw(1e-3))
    >>> @jax.jit(donate_argnums=0)
    ... def step(opt, x):
    ...     return opt.step(lambda model, x: (model(x) ** 2).mean(), x)
    >>> opt, loss = step(opt, jnp.ones((4, 2)))
    >>> opt
    Optimizer(Linear, 3 of 3 values trained, count=1)
    """

    __slots__ = ("_buffers", "_plan")
    _buffers: tuple[Any, ...]
    _plan: Plan

    def __init__(
        self,
        model: M,
        tx: optax.GradientTransformation,
        *,
        rng: KeyLike | None = None,
        where: Filter = Param,
        loss_scale: LossScale | bool | None = None,
    ) -> None:
        if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
            raise TypeError(
                f"nn.Optimizer takes a model and an optax transformation, but got a {type(tx).__name__} as the "
                "second. Write, for example, nn.Optimizer(model, optax.adamw(1e-3))."
            )
        entries = walk(model)
        check_untied(entries)
        trained = select(entries, All(Param, where))
        if not trained:
            raise nothing_to_do("nn.Optimizer", where, "trainable parameter")
        extras: Arrays = {"count": np.zeros((), np.int32)}
        if rng is not None:
            extras["key"] = fold_in(as_key(rng), _OPTIMIZER_SALT)
        extras |= scaling.initial(loss_scale, (e.value for e in entries if e.role == MODULE))
        self._plan, self._buffers = start(model, trained, tx, extras)

    @property
    def model(self) -> M:
        """A copy of the model as it is now."""
        plan = self._plan
        arrays = self._read(f"model.{path}" for path in plan.kinds)
        return merge(
            plan.graphdef, {path: cast(arrays[f"model.{path}"], t) for path, t in plan.dtypes.items()}
        )

    @property
    def params(self) -> dict[str, jax.Array]:
        """The trainable parameters by dotted path, in full precision."""
        paths = self._plan.rule.shapes
        arrays = self._read(f"model.{path}" for path in paths)
        return {path: arrays[f"model.{path}"] for path in paths}

    @property
    def opt_state(self) -> Any:
        """Optax's state, just as `tx` sees it."""
        view = self._plan.rule.state
        return view.tree(self._read(view.positions()), len(self._store().batch))

    @property
    def count(self) -> jax.Array:
        """How many updates were applied. A step that loss scaling skipped is not one."""
        return self._read(["count"])["count"]

    @property
    def loss_scale(self) -> LossScale | None:
        """The current `scale` and the number of `skipped` steps, or None without loss scaling."""
        return scaling.read(self._read(scaling.NAMES)) if scaling.is_on(self._plan.layout) else None

    def step(
        self,
        loss_fn: Callable[..., Any],
        /,
        *args: Any,
        has_aux: bool = False,
        microbatches: int = 1,
        **kwargs: Any,
    ) -> "tuple[Optimizer[M], Any]":
        """One update on `loss_fn(model, *args, **kwargs)`. Returns `(opt, loss)`, or `(opt, (loss, aux))`.

        `microbatches` splits each positional argument along its first axis, and averages the losses and the
        gradients; `aux` then comes stacked, one entry per microbatch. Keyword arguments pass whole.
        `tx` is also given `value`, `grad` and `value_fn`, as L-BFGS needs.
        """
        loss, aux, finish = self._begin_step(loss_fn, args, kwargs, has_aux, microbatches)
        return finish(), (loss, aux) if has_aux else loss

    def grad(
        self,
        loss_fn: Callable[..., Any],
        /,
        *args: Any,
        has_aux: bool = False,
        microbatches: int = 1,
        **kwargs: Any,
    ) -> tuple[tuple[Any, dict[str, jax.Array]], M]:
        """`(loss, grads), model` with this step's key: the first half of `step`, with the same arguments.

        `grads` is a flat dict in full precision, free of any loss scale. `model` has the buffers that the call
        wrote. With `has_aux`, `(loss, aux)` stands in the place of `loss`.
        """
        store = Store(self._plan.layout, self._unbatched_store("grad").copies())
        objective = self._objective(store, loss_fn, args, kwargs, has_aux, microbatches)
        loss, aux, grads, buffers = objective.value_and_grad()
        model = merge(self._plan.graphdef, objective.params, objective.fixed, buffers)
        return ((loss, aux) if has_aux else loss, grads), model

    def update(self, model: M, grads: Any, /, **extra: Any) -> "Optimizer[M]":
        """The Optimizer after applying `grads`, a flat dict or a model of gradients, to `model`.

        `extra` goes to optax. The gradients of what is not trained are ignored.
        """
        store = self._unbatched_store("update")
        plan, arrays = checked_model(self._plan, store, model, "update")
        buffers = {path: arrays.pop(path) for path, kind in plan.kinds.items() if kind is Buffer}
        plan, store = advance(plan, absorb(store, arrays), checked_grads(plan, grads), buffers, Extra(extra))
        return _make(plan, store.copies())

    def with_model(self, model: M) -> "Optimizer[M]":
        """This Optimizer around an edited model. Values, modes and rates may differ, but not the arrays' types."""
        plan, arrays = checked_model(self._plan, self._store(), model, "with_model")
        return _with_model(_make(plan, self._buffers), arrays)

    def with_opt_state(self, state: Any) -> "Optimizer[M]":
        """This Optimizer around an edited optax state of the same structure, as `optax.tree.set` gives."""
        return _with_arrays(self, checked_state(self._plan, self._store(), state))

    def __repr__(self) -> str:
        plan = self._plan
        sizes = {path: math.prod(plan.layout.specs[f"model.{path}"].shape) for path in plan.kinds}
        cls = (plan.graphdef.treedef.node_data() or [jax.Array])[0]
        trained = sum(sizes[path] for path in plan.rule.shapes)
        text = f"{cls.__name__}, {trained:,} of {sum(sizes.values()):,} values trained"
        if all(has_values(x) and x.is_fully_addressable for x in self._buffers):
            batch = self._store().batch
            with jax.ensure_compile_time_eval():
                text += f", batch={batch}" if batch else f", count={self.count}"
        return f"Optimizer({text})"

    def __reduce__(self) -> Any:
        return _make, (self._plan, self._buffers)

    def _store(self) -> Store:
        return Store(self._plan.layout, self._buffers)

    def _unbatched_store(self, action: str) -> Store:
        store = self._store()
        if store.batch:
            raise ValueError(f"opt.{action} got a batch of {store.batch} Optimizers. Call it under jax.vmap.")
        return store

    def _read(self, names: Iterable[str]) -> Arrays:
        if isinstance(self._buffers[0], jax.ShapeDtypeStruct):
            store = self._store()
            return {name: store.describe(name) for name in names}
        return _copies(self, tuple(names))

    def _begin_step(self, *call: Any) -> "tuple[Any, Any, Callable[..., Optimizer[M]]]":
        """The loss, its aux and the rest of the step, which a training loop may make depend on a flag."""
        objective = self._objective(self._unbatched_store("step"), *call)
        loss, aux, grads, buffers = objective.value_and_grad()

        def finish(only_if: jax.Array | None = None) -> Optimizer[M]:
            extra = Extra({}, widened(loss), objective.value)
            plan, store = advance(self._plan, self._store(), grads, buffers, extra, only_if)
            return _make(plan, store.copies())

        return loss, aux, finish

    def _objective(self, store: Store, *call: Any) -> Objective:
        """The loss of this step, at the current parameters."""
        plan, key = self._plan, None
        scale = scaling.read(store) if scaling.is_on(plan.layout) else LossScale(scale=None)
        if "key" in plan.layout.specs:
            key = as_one_task(lambda: fold_in(store.unpack("key"), store.unpack("count") + scale.skipped))
        store.read_matrices(f"model.{path}" for path in plan.rule.shapes)
        fixed = {path: cast(store[f"model.{path}"], dtype) for path, dtype in plan.dtypes.items()}
        params = {path: fixed.pop(path) for path in plan.rule.shapes}
        buffers = {path: fixed.pop(path) for path, kind in plan.kinds.items() if kind is Buffer}
        return Objective(plan.graphdef, params, fixed, buffers, key, scale.scale, *call)


def _make(plan: Plan, buffers: Iterable[Any]) -> Any:
    opt = object.__new__(Optimizer)
    opt._plan, opt._buffers = plan, tuple(buffers)
    return opt


jax.tree_util.register_pytree_node(Optimizer, operator.attrgetter("_buffers", "_plan"), _make)


@functools.partial(jax.jit, static_argnums=1)
def _copies(opt: Optimizer[Any], names: tuple[str, ...]) -> Arrays:
    store = opt._store()
    return {name: jnp.copy(store[name]) for name in names}


@jax.jit
def _with_arrays(opt: Optimizer[M], arrays: Arrays) -> Optimizer[M]:
    return _make(opt._plan, opt._store().replace(arrays).copies())


@jax.jit
def _with_model(opt: Optimizer[M], arrays: Arrays) -> Optimizer[M]:
    return _make(opt._plan, absorb(opt._store(), arrays).copies())
