"""Running a `Program` on whole buffers where it is elementwise, and leaf by leaf elsewhere."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from nnlib.optim.packing import Arrays, Bin, Layout, join
from nnlib.optim.program import Node, Role
from nnlib.optim.views import Piece, View, depths_of, stack, take

Paths = tuple[Any, ...]


def common_form(pieces: Sequence[Piece], nodes: Sequence[Node]) -> Any:
    """The one form that gives each of `pieces` from its own parameter, or None."""
    pairs = zip(pieces, nodes, strict=True)
    is_own = all(p.path is not None and node.owner in (None, (p.path, p.index)) for p, node in pairs)
    return nodes[0].form if is_own and all(node.form == nodes[0].form for node in nodes) else None


class Evaluation:
    """One run of a program. `read` gives its inputs by name, and `buffers` those that are packed."""

    def __init__(
        self,
        layout: Layout,
        inputs: Sequence[Piece],
        constants: Sequence[Any],
        read: Callable[[str], jax.Array],
        buffers: Mapping[Bin, jax.Array],
    ) -> None:
        self.layout, self.constants, self.read, self.buffers = layout, constants, read, dict(buffers)
        self.names = {(p.role, p.path): p.name for p in inputs if p.path is not None}
        self.paths = {p.name: p.path for p in inputs if p.path is not None}
        self.layers: dict[str, set[Any]] = {}
        for p in inputs:
            if p.path is not None:
                self.layers.setdefault(p.path, set()).add((p.path, p.index))
        self._values: dict[Node, Any] = {}
        self._wholes: dict[tuple[Any, Paths], Any] = {}

    def results(
        self, view: View, nodes: Sequence[Node], only_if: jax.Array | None = None
    ) -> tuple[Arrays, dict[Bin, jax.Array]]:
        """The arrays of `view`, whose leaves are `nodes`: as whole buffers where possible, else by name.

        Unless `only_if` holds, the whole buffers stay as they were, and the other arrays mean nothing.
        """
        groups = view.grouped(nodes)
        forms = {name: common_form(*group) for name, group in groups.items()}
        arrays, buffers = {}, {}
        for names in dict.fromkeys(self.layout.bin_of[name] for name in reversed(groups)):
            form = forms.get(names[0])
            if form is not None and all(forms.get(name) == form for name in names):
                paths = tuple(groups[name][0][0].path for name in names)
                buffers[names] = jnp.broadcast_to(self._whole(form, paths), self.layout.shape(names))
                if only_if is not None:
                    # The state comes first, and its parameter goes on from the chosen value. From the other,
                    # XLA would compute the state twice, and could no longer write it in place.
                    chosen = jnp.where(only_if, buffers[names], self.buffers[names])
                    buffers[names] = self._wholes[form, paths] = chosen
                continue
            for name in (name for name in names if name in groups):
                pieces, layers = groups[name]
                if forms[name] is not None:
                    whole = self._whole(forms[name], (pieces[0].path,))
                    arrays[name] = jnp.broadcast_to(whole, self.layout.specs[name].shape)
                else:
                    arrays[name] = stack([self._value(node) for node in layers], depths_of(pieces))
        return arrays, buffers

    def _whole(self, form: Any, paths: Paths) -> Any:
        """A form's value for all these parameters at once, laid out as a buffer of them is."""
        if isinstance(form, Node):
            return self._value(form)
        if (form, paths) not in self._wholes:
            if isinstance(form, Role):
                names = tuple(self.names[form.name, path] for path in paths)
                value = self.buffers[names] if names in self.buffers else join([self.read(n) for n in names])
            else:
                args = [self._whole(operand, paths) for operand in form.operands]
                if form.op.primitive.name in ("select_n", "clamp"):  # these take no mix of scalars and arrays
                    like = max(args, key=jnp.ndim)
                    args = [
                        x if jnp.ndim(x) else jax.lax.full_like(like, x, jnp.result_type(x)) for x in args
                    ]
                value = form.op(*args)
            self._wholes[form, paths] = value
        return self._wholes[form, paths]

    def _value(self, root: Node) -> Any:
        """One node's value, just as it was traced. A loop, since a chain may be as long as the model."""
        values, todo = self._values, [root]
        while todo:
            node = todo.pop()
            if node in values:
                continue
            if isinstance(node.op, Piece):
                values[node] = take(self.read(node.op.name), node.op.index)
            elif isinstance(node.op, int):
                values[node] = self.constants[node.op]
            elif _adds_a_sum(node):
                values[node] = self._total(node)
            elif missing := [x for x in node.operands if x not in values]:
                todo += [node, *missing]
            else:
                values[node] = node.op(*(values[x] for x in node.operands))
        return values[root]

    def _total(self, node: Node) -> Any:
        """A total of per-parameter sums, as in a global norm, with one sum for each buffer that it covers."""
        sums = []
        while _adds_a_sum(node):
            node, term = node.operands
            sums.append(term)
        total, sums = self._value(node), sums[::-1]
        by_form: dict[Any, dict[Any, int]] = {}
        for i, term in enumerate(sums):
            if (summed := term.operands[0]).owner is not None:
                by_form.setdefault(summed.form, {})[summed.owner] = i
        left = set(range(len(sums)))
        bins = [
            tuple(self.paths[name] for name in names) for names in self.layout.bins if names[0] in self.paths
        ]
        for form, positions in by_form.items():
            for paths in dict.fromkeys(bins):
                if all(self.layers[path] <= positions.keys() for path in paths):
                    left -= {positions.pop(owner) for path in paths for owner in self.layers[path]}
                    total = total + self._whole(form, paths).sum(dtype=jnp.result_type(total))
        return sum((self._value(sums[i]) for i in sorted(left)), total)


def _adds_a_sum(node: Node) -> bool:
    return node.shape == () and node.is_a("add") and node.operands[1].is_a("reduce_sum")
