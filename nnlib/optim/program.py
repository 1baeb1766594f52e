"""A traced update as a graph, with a proof of which values are elementwise in one parameter.

Optax writes the same arithmetic out once per parameter. Each value of the trace becomes a `Node`, equal
computations becoming one node. A node's `form` is its expression with the parameter left out, so two
parameters with one form can be updated by a single evaluation on their concatenation.
"""

import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnlib.optim.views import Index, Piece

# Each element of the result depends on that element of each operand, and on nothing else.
_ELEMENTWISE = frozenset(
    """abs add and atan2 cbrt ceil clamp complex conj convert_element_type copy cos div eq erf exp exp2 expm1
    floor ge gt imag integer_pow is_finite le log log1p logistic lt max min mul ne neg not or pow real
    reduce_precision rem round rsqrt select_n sign sin sqrt square stop_gradient sub tanh xor""".split()  # noqa: SIM905
)


class Op(NamedTuple):
    """A JAX primitive with its parameters."""

    primitive: Any
    params: tuple[tuple[str, Any], ...]
    context: Any

    def __call__(self, *args: Any) -> Any:
        with self.context.manager:
            return self.primitive.bind(*args, **self.primitive.get_bind_params(dict(self.params)))


class Item(NamedTuple):
    """One result of a primitive that has several."""

    position: int

    def __call__(self, results: Sequence[Any]) -> Any:
        return results[self.position]


class Role(NamedTuple):
    """In a form, the parameter's own value, gradient or state."""

    name: str
    dtype: Any


class Form:
    """An elementwise operation on roles, other forms and scalar nodes. Equal forms are one object."""

    __slots__ = ("op", "operands")

    def __init__(self, op: Op, operands: tuple[Any, ...]) -> None:
        self.op, self.operands = op, operands


class Node:
    """One value. `op` is an `Op` or an `Item`, the `Piece` of an input, or the number of a constant.

    `form` is a `Form` or a `Role` if the value is elementwise in the one layer of a parameter that `owner`
    names, a scalar `Node` if every element equals that scalar, and None if neither is proven.
    """

    __slots__ = ("form", "op", "operands", "owner", "shape")

    def __init__(self, op: Any, operands: tuple["Node", ...], shape: tuple[int, ...] | None) -> None:
        self.op, self.operands, self.shape = op, operands, shape
        self.form: Any = self if shape == () else None
        self.owner: tuple[str, Index] | None = None

    def is_a(self, primitive: str) -> bool:
        return isinstance(self.op, Op) and self.op.primitive.name == primitive


class Program:
    """The graph of a jaxpr. Programs that differ only in the values of their constants are equal."""

    def __init__(self) -> None:
        self.outputs: list[Node] = []
        self._nodes: dict[Hashable, Node] = {}
        self._forms: dict[Hashable, Form] = {}

    @staticmethod
    def of(closed: Any, inputs: Sequence[Piece]) -> tuple["Program", list[Any]]:
        """The program of a closed jaxpr whose arguments are `inputs`, and the values of its constants."""
        program, constants = Program(), dict[Hashable, tuple[int, Any]]()
        arguments = [
            program._input(piece, v.aval) for piece, v in zip(inputs, closed.jaxpr.invars, strict=True)
        ]
        program.outputs = program._inline(closed, arguments, constants)
        return program, [value for _, value in constants.values()]

    def _input(self, piece: Piece, aval: Any) -> Node:
        node = self._node(piece, (), aval.shape)
        if piece.path is not None and piece.role is not None:
            node.form, node.owner = Role(piece.role, aval.dtype), (piece.path, piece.index)
        return node

    def _inline(self, closed: Any, arguments: list[Node], constants: dict[Any, Any]) -> list[Node]:
        def constant(key: Hashable, value: Any, aval: Any) -> Node:
            return self._node(constants.setdefault(key, (len(constants), value))[0], (), aval.shape)

        def read(v: Any) -> Node:
            return constant(_literal(v), v.val, v.aval) if _is_literal(v) else nodes[v]

        jaxpr = closed.jaxpr
        nodes = dict(zip(jaxpr.invars, arguments, strict=True))
        nodes.update(
            {v: constant(id(x), x, v.aval) for v, x in zip(jaxpr.constvars, closed.consts, strict=True)}
        )
        for eqn in jaxpr.eqns:
            operands = [read(v) for v in eqn.invars]
            if eqn.primitive.name == "jit":
                results = self._inline(eqn.params["jaxpr"], operands, constants)
            else:
                op = Op(eqn.primitive, tuple(eqn.params.items()), eqn.ctx)
                if eqn.primitive.multiple_results:
                    call = self._node(op, tuple(operands), None)
                    results = [self._node(Item(i), (call,), v.aval.shape) for i, v in enumerate(eqn.outvars)]
                else:
                    results = [self._node(op, tuple(operands), eqn.outvars[0].aval.shape)]
            nodes.update(zip(eqn.outvars, results, strict=True))
        return [read(v) for v in jaxpr.outvars]

    def _node(self, op: Any, operands: tuple[Node, ...], shape: tuple[int, ...] | None) -> Node:
        node = self._nodes.get((op, operands))
        if node is None:
            node = self._nodes[op, operands] = Node(op, operands, shape)
            if isinstance(op, Op) and all(x.form is not None for x in operands):
                self._prove(node)
        return node

    def _prove(self, node: Node) -> None:
        owners = {(x.owner, x.shape) for x in node.operands if x.owner is not None}
        forms = tuple(x.form for x in node.operands)
        if node.is_a("broadcast_in_dim") and not owners:
            node.form = forms[0]
        elif node.op.primitive.name in _ELEMENTWISE:
            # A conversion may carry a sharding, which holds for one rank only.
            op = node.op._replace(
                params=tuple((k, None if k == "sharding" else v) for k, v in node.op.params)
            )
            if not owners and node.shape != ():
                node.form = self._node(op, forms, ())
            elif len(owners) == 1 and next(iter(owners))[1] == node.shape:
                node.form = self._forms.setdefault((op, forms), Form(op, forms))
                node.owner = owners.pop()[0]

    @functools.cached_property
    def _structure(self) -> Hashable:
        number = {node: i for i, node in enumerate(self._nodes.values())}
        steps = tuple((node.op, node.shape, *(number[x] for x in node.operands)) for node in number)
        return steps, tuple(number[node] for node in self.outputs)

    def __hash__(self) -> int:
        return len(self._nodes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._structure == other._structure


def _is_literal(v: Any) -> bool:
    return hasattr(v, "val")


def _literal(v: Any) -> Hashable:
    return str(v.aval.dtype), v.aval.shape, v.aval.weak_type, np.asarray(v.val).tobytes()


def literals(jaxpr: Any) -> Iterator[Hashable]:
    """Each number that is written into a jaxpr, at any depth."""
    from jax.extend.core import subjaxprs  # not at the top, where it would double the time to import nnlib

    for atoms in (jaxpr.outvars, *(eqn.invars for eqn in jaxpr.eqns)):
        yield from (np.asarray(v.val).tobytes() for v in atoms if _is_literal(v))
    for inner in dict.fromkeys(subjaxprs(jaxpr)):
        yield from literals(inner)
