"""An optax update applied to stored arrays: as a program where it can be traced, and as written otherwise."""

import collections
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import optax

from nnlib.core.compare import signature
from nnlib.optim.evaluation import Evaluation, common_form
from nnlib.optim.packing import Arrays, Bin, Store
from nnlib.optim.program import Program
from nnlib.optim.views import Piece, Shape, View, per_layer


class Extra(NamedTuple):
    """What optax gets by keyword: the user's arguments to `opt.update`, or the loss of `opt.step`."""

    given: dict[str, Any]
    value: Any = None
    value_fn: Callable[[Arrays], jax.Array] | None = None  # of the parameters by path


class Traced(NamedTuple):
    """An update as a program. Its outputs are the new parameters, then the new state."""

    program: Program
    constants: list[Any]
    inputs: tuple[Piece, ...]
    jaxpr: Any


def _no_value_fn(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError  # the loss belongs to one step, so an update that calls it is not traced ahead


class Rule:
    """`update` with the views of the trees that it takes."""

    def __init__(
        self, update: Callable[..., Any], takes_extra: bool, shapes: Mapping[str, Shape], state: View
    ) -> None:
        self.update, self.takes_extra, self.shapes, self.state = update, takes_extra, dict(shapes), state
        tree = {
            path: per_layer(jax.ShapeDtypeStruct(s.layer, jnp.float32), s.depths)
            for path, s in shapes.items()
        }
        self.params, self.grads = View.of("model", tree, shapes), View.of("grad", tree, shapes)
        self.outputs = View(None, self.params.pieces + state.pieces)

        def apply(
            params: Any, state: Any, grads: Any, given: Any, value: Any, value_fn: Any = _no_value_fn
        ) -> Any:
            extra = given if value is None else {"value": value, "grad": grads, "value_fn": value_fn}
            updates, state = update(grads, state, params, **(extra if takes_extra else {}))
            return optax.apply_updates(params, updates), state

        self._apply = apply  # one function object, so that JAX's cache can reuse its trace
        self._program = functools.lru_cache(maxsize=4)(Program.of)

    def __reduce__(self) -> Any:
        return Rule, (self.update, self.takes_extra, self.shapes, self.state)

    def trace(self, describe: Callable[[str], jax.ShapeDtypeStruct], extra: Extra) -> Traced | None:
        """The update as a program, or None if it must run as written."""
        if jax.sharding.get_abstract_mesh().manual_axes:
            return None
        params, state = (
            view.types(lambda name: as_traced(describe(name))) for view in (self.params, self.state)
        )
        value = None if extra.value is None else jax.ShapeDtypeStruct((), extra.value.dtype)
        try:
            closed, results = jax.make_jaxpr(self._apply, return_shape=True)(
                params, state, params, extra.given, value
            )
        except Exception:
            # It needs the loss, a named axis or a concrete value. A real fault recurs when it runs as written.
            return None
        if closed.effects or signature(results) != signature((params, state)):
            return None
        others = tuple(Piece(f"extra.{i}") for i, _ in enumerate(jax.tree.leaves(extra[:2])))
        inputs = self.outputs.pieces + self.grads.pieces + others
        return Traced(*self._program(closed, inputs), inputs, closed.jaxpr)

    def groups(self, traced: Traced | None) -> dict[str, Hashable]:
        """For each parameter, a key that it shares with those whose value and state change in the same way."""
        forms: dict[Any, list[Any]] = {path: [] for path in self.shapes}
        if traced is not None:
            for pieces, nodes in self.outputs.grouped(traced.program.outputs).values():
                if pieces[0].path is not None:
                    forms[pieces[0].path].append((pieces[0].role, common_form(pieces, nodes)))
        # Parameters that are each one of a kind, as under a trust ratio, still gain from one buffer.
        counts = collections.Counter(map(tuple, forms.values()))
        return {path: tuple(found) if counts[tuple(found)] > 1 else None for path, found in forms.items()}

    def run_traced(
        self, traced: Traced, store: Store, grads: Arrays, extra: Extra, only_if: jax.Array | None
    ) -> tuple[Arrays, dict[Bin, jax.Array]]:
        """The new parameters and state: some by name, and some as whole buffers."""
        given = {f"grad.{path}": x for path, x in grads.items()}
        given |= {f"extra.{i}": x for i, x in enumerate(jax.tree.leaves(extra[:2]))}

        def read(name: str) -> jax.Array:
            return given[name] if name in given else store[name]

        run = Evaluation(store.layout, traced.inputs, traced.constants, read, store.buffers)
        return run.results(self.outputs, traced.program.outputs, only_if)

    def run_as_written(self, store: Store, grads: Arrays, extra: Extra) -> tuple[Arrays, Any]:
        """The new parameters by name, and the new state as optax returned it."""

        def value_fn(tree: Any) -> jax.Array:
            assert extra.value_fn is not None
            return extra.value_fn(
                {name.removeprefix("model."): x for name, x in self.params.arrays(tree).items()}
            )

        grad = self.grads.tree({f"grad.{path}": x for path, x in grads.items()})
        params, state = self._apply(
            self.params.tree(store), self.state.tree(store), grad, *extra[:2], value_fn
        )
        return self.params.arrays(params), state


def as_traced(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """Only an Explicit sharding is part of a type."""
    is_explicit = isinstance(x.sharding, jax.NamedSharding) and x.sharding.mesh.explicit_axes
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.typeof(x).sharding if is_explicit else None)
