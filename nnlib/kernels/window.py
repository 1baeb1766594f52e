"""The geometry of a sliding window, for convolutions and pools of any rank."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

Pads = tuple[tuple[int, int], ...]

# Paddings that repeat the input instead of adding a constant, and NumPy's name for each.
REPEATING = {"circular": "wrap", "reflect": "reflect", "replicate": "edge"}
PADDINGS = ("same", "valid", "causal", *REPEATING)


class Window(NamedTuple):
    """A window over the axes just before the last. `padding` is one of `PADDINGS`, or (before, after) pairs."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: str | Pads
    dilation: tuple[int, ...]

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def extent(self) -> tuple[int, ...]:
        """How many input positions the window spans on each axis."""
        return tuple((size - 1) * gap + 1 for size, gap in zip(self.size, self.dilation, strict=True))

    def spatial(self, x: jax.Array) -> tuple[int, ...]:
        """The lengths of the axes of `x` that the window slides over."""
        return x.shape[-self.rank - 1 : -1]

    def pads(self, lengths: tuple[int, ...]) -> Pads:
        """How much to add before and after each axis of an input with these lengths."""
        if not isinstance(self.padding, str):
            return self.padding
        totals = [0 if self.padding == "valid" else extent - 1 for extent in self.extent]
        if self.padding == "causal":
            return tuple((total, 0) for total in totals)
        if self.padding == "same":
            for axis, (length, stride) in enumerate(zip(lengths, self.stride, strict=True)):
                # Written so that a length may be symbolic, unless the stride is longer than the window.
                needed = totals[axis] - (length - 1) % stride
                totals[axis] = needed if totals[axis] >= stride - 1 else max(needed, 0)
        return tuple((total // 2, total - total // 2) for total in totals)

    def outputs(self, lengths: tuple[int, ...]) -> tuple[int, ...]:
        """How many times the window fits on each axis."""
        axes = zip(lengths, self.pads(lengths), self.extent, self.stride, strict=True)
        return tuple((length + sum(pads) - extent) // stride + 1 for length, pads, extent, stride in axes)

    def along(self, axis: int) -> "Window":
        """This window on one of its axes, with every other left as it is. The padding must be pairs."""

        def only(values: Any, other: Any) -> Any:
            return tuple(value if index == axis else other for index, value in enumerate(values))

        return Window(only(self.size, 1), only(self.stride, 1), only(self.padding, (0, 0)), self.dilation)

    def with_pairs(self, lengths: tuple[int, ...]) -> "Window":
        """This window with its padding spelled out for an input with these lengths."""
        return self._replace(padding=self.pads(lengths))

    def repeat_edges(self, x: jax.Array) -> tuple[jax.Array, "Window"]:
        """`x` with any of the `REPEATING` paddings applied, and this window with the padding that is left."""
        if self.padding not in REPEATING:
            return x, self
        widths = [(0, 0)] * (x.ndim - self.rank - 1) + [*self.pads(self.spatial(x)), (0, 0)]
        return jnp.pad(x, widths, REPEATING[self.padding]), self._replace(padding="valid")
