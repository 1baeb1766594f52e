"""A model with all that is needed to train it, as one immutable value."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from nnlib.core import (
    All,
    Buffer,
    Filter,
    KeyLike,
    Param,
    as_key,
    check_untied,
    first_difference,
    merge,
    select,
    split,
    walk,
)
from nnlib.core.compare import show_array, show_paths
from nnlib.core.filters import nothing_to_do
from nnlib.core.graph import arrays as array_entries
from nnlib.core.keys import fold_in
from nnlib.core.layout import MODULE, is_node
from nnlib.optim import scaling
from nnlib.optim.gradients import Objective
from nnlib.optim.packing import Arrays, Store, join
from nnlib.optim.plan import Plan, start
from nnlib.optim.rule import signature
from nnlib.optim.scaling import LossScale

M = TypeVar("M")

_OPTIMIZER_SALT = 0x73746570  # "step": the same seed gives Keys and apply other streams
_SCALE_NAMES = tuple(f"loss_scale.{field}" for field in LossScale._fields)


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
        if loss_scale is None:
            loss_scale = any(_computes_in_float16(e.value) for e in entries if e.role == MODULE)
        if loss_scale is not False:
            settings = scaling.initial(LossScale() if loss_scale is True else loss_scale)
            extras.update(zip(_SCALE_NAMES, settings, strict=True))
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
        return self._scale(self._read(_SCALE_NAMES)) if self._is_scaled else None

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
        store = self._unbatched_store("step")
        objective, params = self._objective(store, loss_fn, args, kwargs, has_aux, microbatches)
        loss, aux, grads, buffers = objective.value_and_grad(
            params, self._scale(store).scale if self._is_scaled else None
        )

        def value_fn(masters: Arrays) -> jax.Array:
            return _widened(
                objective.value({p: masters[f"model.{p}"].astype(x.dtype) for p, x in params.items()})
            )

        opt = self._advance(store, grads, buffers, {}, _widened(loss), value_fn)
        return opt, (loss, aux) if has_aux else loss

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
        objective, params = self._objective(store, loss_fn, args, kwargs, has_aux, microbatches)
        loss, aux, grads, buffers = objective.value_and_grad(
            params, self._scale(store).scale if self._is_scaled else None
        )
        model = merge(self._plan.graphdef, params, objective.fixed, buffers)
        return ((loss, aux) if has_aux else loss, grads), model

    def update(self, model: M, grads: Any, /, **extra: Any) -> "Optimizer[M]":
        """The Optimizer after applying `grads`, a flat dict or a model of gradients, to `model`.

        `extra` goes to optax. The gradients of what is not trained are ignored.
        """
        store = self._unbatched_store("update")
        plan, arrays = self._fit(model, "update")
        buffers = {path: arrays.pop(path) for path, kind in plan.kinds.items() if kind is Buffer}
        store = store.replace(_absorbed(plan, store, arrays))
        return _make(plan, ())._advance(store, _checked_grads(plan, grads), buffers, extra, None, None)

    def with_model(self, model: M) -> "Optimizer[M]":
        """This Optimizer around an edited model. Values, modes and rates may differ, but not the arrays' types."""
        plan, arrays = self._fit(model, "with_model")
        return _with_model(_make(plan, self._buffers), arrays)

    def with_opt_state(self, state: Any) -> "Optimizer[M]":
        """This Optimizer around an edited optax state of the same structure, as `optax.tree.set` gives."""
        store, view = self._store(), self._plan.rule.state
        old = view.tree({name: store.describe(name) for name in view.positions()}, len(store.batch))
        if jax.tree.structure(state) == view.treedef:
            state = jax.tree.map(
                lambda x, like: jnp.full(like.shape, x, like.dtype) if isinstance(x, int | float) else x,
                state,
                old,
            )
        if difference := first_difference(old, state):
            raise ValueError(
                f"opt.with_opt_state needs a state like opt.opt_state, but {difference}. "
                "For another transformation, build a new nn.Optimizer."
            )
        return _with_arrays(self, view.arrays(state, len(store.batch)))

    def __repr__(self) -> str:
        plan = self._plan
        sizes = {path: math.prod(plan.layout.specs[f"model.{path}"].shape) for path in plan.kinds}
        name = plan.graphdef.treedef.node_data()[0].__name__ if plan.graphdef.treedef.node_data() else "Array"
        text = f"{name}, {sum(sizes[path] for path in plan.rule.shapes):,} of {sum(sizes.values()):,} values trained"
        if all(
            isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and not x.is_deleted()
            for x in self._buffers
        ):
            text += (
                f", count={int(self.count.max())}"
                if self.count.size and self.count.is_fully_replicated
                else ""
            )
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

    @property
    def _is_scaled(self) -> bool:
        return _SCALE_NAMES[0] in self._plan.layout.specs

    @staticmethod
    def _scale(arrays: Any) -> LossScale:
        return LossScale(*(arrays[name] for name in _SCALE_NAMES))

    def _objective(self, store: Store, *call: Any) -> tuple[Objective, Arrays]:
        """The loss of this step, and the parameters to take it at."""
        plan, key = self._plan, None
        if "key" in plan.layout.specs:
            key = fold_in(
                store["key"], store["count"] + (self._scale(store).skipped if self._is_scaled else 0)
            )
        fixed = {path: cast(store[f"model.{path}"], dtype) for path, dtype in plan.dtypes.items()}
        params = {path: fixed.pop(path) for path in plan.rule.shapes}
        buffers = {path: fixed.pop(path) for path, kind in plan.kinds.items() if kind is Buffer}
        return Objective(*call, plan.graphdef, fixed, buffers, key), params

    def _advance(
        self, store: Store, grads: Arrays, buffers: Arrays, extra: dict[str, Any], value: Any, value_fn: Any
    ) -> "Optimizer[M]":
        """Apply `tx`, and store the model's new `buffers`."""
        plan, rule = self._plan, self._plan.rule
        # JAX's gradient of a real loss in a complex parameter is the conjugate of the steepest ascent.
        grads = {path: jnp.conj(g) if jnp.iscomplexobj(g) else g for path, g in grads.items()}
        arrays = {f"model.{path}": x for path, x in buffers.items()} | {"count": store["count"] + 1}
        whole: dict[Any, Any] = {}
        if traced := rule.trace(
            store.describe, extra, None if value is None else jax.ShapeDtypeStruct((), value.dtype)
        ):
            changed, whole = rule.run_traced(traced, store, grads, (extra, value))
        else:
            changed, state = rule.run_as_written(store, grads, extra, value, value_fn)
            state = jax.tree.map(jnp.asarray, state)
            if signature(state) != signature(
                rule.state.tree({n: store.describe(n) for n in rule.state.positions()})
            ):
                return self._relaid(store, arrays | changed, state)
            changed |= rule.state.arrays(state)
        new = store.replace(arrays | changed, whole)
        if self._is_scaled:
            bins = dict.fromkeys(plan.layout.bin_of[f"model.{path}"] for path in grads)
            joined = (join([grads[name.removeprefix("model.")] for name in names]) for names in bins)
            is_finite = functools.reduce(operator.and_, (jnp.isfinite(g).all() for g in joined))
            kept = {names: jnp.where(is_finite, x, store.buffers[names]) for names, x in new.buffers.items()}
            scale = scaling.adjusted(self._scale(store), is_finite)
            new = store.replace({}, kept).replace(dict(zip(_SCALE_NAMES, scale, strict=True)))
        return _make(plan, new.copies())

    def _relaid(self, store: Store, arrays: Arrays, state: Any) -> "Optimizer[M]":
        """The Optimizer for a `tx` whose state changed type, as one that starts from the int 0 may."""
        if self._is_scaled:
            raise TypeError(
                "tx changed the type of its state, so loss scaling could not undo this step. "
                "Have tx.init return the shapes and dtypes that tx.update does."
            )
        old = self._plan.rule.state.positions()
        specs = {name: spec for name, spec in store.layout.specs.items() if name not in old}
        plan = self._plan.with_state(state, specs)
        arrays = {name: store[name] for name in specs} | arrays | plan.rule.state.arrays(state)
        return _make(plan, [jnp.copy(plan.layout.pack(names, arrays)) for names in plan.layout.bins])

    def _fit(self, model: Any, action: str) -> tuple[Plan, Arrays]:
        """The plan for an edited model, and its arrays."""
        plan, batch = self._plan, self._store().batch
        graphdef, arrays = split(model)
        kinds = {e.path: e.role for e in array_entries(walk(model))}
        for path in plan.kinds | kinds:
            old = new = "absent"
            if path in plan.kinds:
                like = jax.ShapeDtypeStruct(
                    batch + plan.layout.specs[f"model.{path}"].shape, plan.dtypes[path]
                )
                old = f"{plan.kinds[path]} {show_array(like)}"
            if path in kinds:
                new = f"{kinds[path]} {show_array(arrays[path])}"
            if old != new:
                raise ValueError(
                    f"opt.{action} needs a model with the arrays of opt.model, but {path!r} is {new}, not {old}. "
                    "After changing the structure or what is trained, build a new nn.Optimizer."
                )
        return plan if graphdef == plan.graphdef else dataclasses.replace(
            plan, graphdef=graphdef
        ).interned(), arrays


def _make(plan: Plan, buffers: Iterable[Any]) -> Any:
    opt = object.__new__(Optimizer)
    opt._plan, opt._buffers = plan, tuple(buffers)
    return opt


jax.tree_util.register_pytree_node(Optimizer, operator.attrgetter("_buffers", "_plan"), _make)


def _computes_in_float16(module: Any) -> bool:
    return any(vars(module).get("dtype") is half for half in (jnp.dtype("float16"), jnp.float16))


def _widened(loss: Any) -> jax.Array:
    return jnp.asarray(loss, jnp.promote_types(jnp.result_type(loss), jnp.float32))


def cast(x: Any, dtype: Any) -> Any:
    """`x` in this dtype, also when it is abstract."""
    if x.dtype == dtype:
        return x
    return x.update(dtype=dtype) if isinstance(x, jax.ShapeDtypeStruct) else x.astype(dtype)


def master_of(weight: jax.Array, master: jax.Array) -> jax.Array:
    """`master` wherever it still rounds to `weight`, and `weight` wherever that was edited."""
    # Compared as bits, since XLA may skip a rounding that is followed by floating-point arithmetic.
    bits = jnp.dtype(f"uint{8 * weight.dtype.itemsize}")
    return jnp.where(
        master.astype(weight.dtype).view(bits) == weight.view(bits), master, weight.astype(master.dtype)
    )


def _absorbed(plan: Plan, store: Store, arrays: Arrays) -> Arrays:
    """A model's arrays as they are stored."""
    named = {f"model.{path}": x for path, x in arrays.items()}
    return {
        name: x if x.dtype == plan.layout.specs[name].dtype else master_of(x, store[name])
        for name, x in named.items()
    }


def _checked_grads(plan: Plan, grads: Any) -> Arrays:
    is_flat = isinstance(grads, Mapping) and not any(
        is_node(g) or isinstance(g, Mapping | list | tuple) for g in grads.values()
    )
    given = grads if is_flat else split(grads)[1]
    given = {str(path): g for path, g in given.items()}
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


@functools.partial(jax.jit, static_argnums=1)
def _copies(opt: Optimizer[Any], names: tuple[str, ...]) -> Arrays:
    store = opt._store()
    return {name: jnp.copy(store[name]) for name in names}


@jax.jit
def _with_arrays(opt: Optimizer[M], arrays: Arrays) -> Optimizer[M]:
    return _make(opt._plan, opt._store().replace(arrays).copies())


@jax.jit
def _with_model(opt: Optimizer[M], arrays: Arrays) -> Optimizer[M]:
    return _with_arrays(opt, _absorbed(opt._plan, opt._store(), arrays))
