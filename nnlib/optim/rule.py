"""An optax update applied to stored arrays: as a program where it can be traced, and as written otherwise."""

import collections
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import optax

from nnlib.optim.evaluation import Evaluation, common_form
from nnlib.optim.packing import Arrays, Bin, Store
from nnlib.optim.program import Program
from nnlib.optim.views import Piece, Shape, View, per_layer


def param_tree(shapes: Mapping[str, Shape], layer: Callable[[str], Any]) -> dict[str, Any]:
    """The parameters as optax sees them, with `layer(path)` for each layer."""
    return {path: per_layer(layer(path), shape.depths) for path, shape in shapes.items()}


class Traced(NamedTuple):
    """An update as a program. Its outputs are the new parameters, then the new state."""

    program: Program
    constants: list[Any]
    inputs: tuple[Piece, ...]
    jaxpr: Any


class _Inputs(collections.ChainMap[str, Any]):
    def __init__(self, arrays: Arrays, store: Store) -> None:
        super().__init__(arrays)
        self.store = store

    def __missing__(self, name: str) -> Any:
        return self.store[name]


def _apply(update: Callable[..., Any], params: Any, state: Any, grads: Any, extra: Any) -> tuple[Any, Any]:
    updates, state = update(grads, state, params, **extra)
    return optax.apply_updates(params, updates), state


def _no_value_fn(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError  # the loss belongs to one step, so an update that calls it is not traced ahead


class Rule:
    """`update` with the views of the trees that it takes."""

    def __init__(
        self, update: Callable[..., Any], takes_extra: bool, shapes: Mapping[str, Shape], state: View
    ):
        self.update, self.takes_extra, self.shapes, self.state = update, takes_extra, dict(shapes), state
        layers = param_tree(shapes, lambda path: jax.ShapeDtypeStruct(shapes[path].layer, jnp.float32))
        self.params, self.grads = View.of("model", layers, shapes), View.of("grad", layers, shapes)

        def apply(params: Any, state: Any, grads: Any, extra: Any, value: Any) -> tuple[Any, Any]:
            own = {} if value is None else {"value": value, "grad": grads, "value_fn": _no_value_fn}
            return _apply(update, params, state, grads, extra | own)

        self._jitted = jax.jit(apply)  # never compiled: JAX's cache knows when a trace is still good
        self._program = functools.lru_cache(maxsize=4)(Program.of)

    def __reduce__(self) -> Any:
        return Rule, (self.update, self.takes_extra, self.shapes, self.state)

    def trace(self, describe: Callable[[str], Any], extra: dict[str, Any], value: Any) -> Traced | None:
        """The update as a program, or None if it must run as written."""
        if jax.sharding.get_abstract_mesh().manual_axes:
            return None
        names = dict.fromkeys(p.name for p in self.params.pieces + self.state.pieces)
        types = {name: as_traced(describe(name)) for name in names}
        params, state = self.params.tree(types), self.state.tree(types)
        try:
            traced = self._jitted.trace(
                params, state, params, *((extra, value) if self.takes_extra else ({}, None))
            )
        except (
            Exception
        ):  # it needs the loss, a named axis or a concrete value; a real fault recurs as written
            return None
        closed: Any = traced.jaxpr
        if closed.effects or signature(traced.out_info) != signature((params, state)):
            return None
        inputs = self.params.pieces + self.state.pieces + self.grads.pieces
        inputs += tuple(Piece(f"extra.{i}") for i in range(len(closed.jaxpr.invars) - len(inputs)))
        return Traced(*self._program(closed, inputs), inputs, closed.jaxpr)

    def groups(self, traced: Traced | None) -> dict[str, Hashable]:
        """For each parameter, a key that it shares with those whose value and state change in the same way."""
        forms: dict[Any, list[Any]] = {path: [] for path in self.shapes}
        if traced is not None:
            both = View(None, self.params.pieces + self.state.pieces)
            for pieces, nodes in both.grouped(traced.program.outputs).values():
                if pieces[0].path is not None:
                    forms[pieces[0].path].append((pieces[0].role, common_form(pieces, nodes)))
        # Parameters that are each one of a kind, as under a trust ratio, still gain from one buffer.
        counts = collections.Counter(map(tuple, forms.values()))
        return {path: tuple(found) if counts[tuple(found)] > 1 else None for path, found in forms.items()}

    def run_traced(
        self, traced: Traced, store: Store, grads: Arrays, extra: Any
    ) -> tuple[Arrays, dict[Bin, jax.Array]]:
        """The new parameters and state: some by name, and some as whole buffers."""
        given = {f"grad.{path}": x for path, x in grads.items()}
        given |= {f"extra.{i}": x for i, x in enumerate(jax.tree.leaves(extra))}
        run = Evaluation(store.layout, traced.inputs, traced.constants, _Inputs(given, store), store.buffers)
        return run.results(View(None, self.params.pieces + self.state.pieces), traced.program.outputs)

    def run_as_written(
        self, store: Store, grads: Arrays, extra: dict[str, Any], value: Any, value_fn: Any
    ) -> tuple[Arrays, Any]:
        """The new parameters by name, and the new state as optax returned it."""
        grad = self.grads.tree({f"grad.{path}": x for path, x in grads.items()})
        if value is not None:
            extra = {
                "value": value,
                "grad": grad,
                "value_fn": lambda tree: value_fn(self.params.arrays(tree)),
            }
        trees = self.params.tree(store), self.state.tree(store), grad
        params, state = _apply(self.update, *trees, extra if self.takes_extra else {})
        return self.params.arrays(params), state


def as_traced(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """Only an Explicit sharding is part of a type."""
    is_explicit = isinstance(x.sharding, jax.NamedSharding) and x.sharding.mesh.explicit_axes
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.typeof(x).sharding if is_explicit else None)


def signature(tree: Any) -> tuple[Any, list[Any]]:
    """A tree's structure, shapes and dtypes."""
    leaves, treedef = jax.tree.flatten(tree)
    return treedef, [(x.shape, x.dtype) for x in leaves]
