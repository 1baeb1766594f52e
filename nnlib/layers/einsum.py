"""A linear map over several axes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnlib.core import KeyLike, Module, label
from nnlib.kernels.einsum import Axes, einsum, parse
from nnlib.layers.checks import check_dtype, check_input, check_size, weight_shape
from nnlib.layers.initial import Initializer, weight_and_bias


class Einsum(Module):
    """`y = einsum(equation, x, weight) + bias`, for an equation "input,weight->output" and a weight of `shape`.

    Leading batch axes need no letters. `bias` spans the output's axes that the weight has. Both start as in
    `Linear`, with the product of the summed axes as the number of inputs.

    >>> heads = nn.Einsum("d,dhk->hk", (8, 2, 4), key=0)
    >>> heads(jnp.ones((3, 5, 8))).shape, heads.bias.shape
    ((3, 5, 2, 4), (2, 4))
    """

    def __init__(
        self,
        equation: str,
        shape: tuple[int, ...],
        *,
        key: KeyLike,
        use_bias: bool = True,
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
    ) -> None:
        self.equation = equation
        self.dtype = check_dtype(self, dtype)
        axes = _axes(self, equation)
        if not isinstance(shape, tuple | list) or len(shape) != len(axes.weight):
            raise ValueError(f"{label(self)}: shape needs a size for each of {axes.weight!r}, got {shape!r}.")
        sizes = {
            a: check_size(self, f"the size of {a!r}", n) for a, n in zip(axes.weight, shape, strict=True)
        }
        self.weight, self.bias = weight_and_bias(
            self,
            key,
            tuple(sizes.values()),
            tuple(sizes[a] for a in axes.output if a in sizes) if use_bias else None,
            fan_in=math.prod(n for a, n in sizes.items() if a not in axes.output),
            weight_init=weight_init,
            bias_init=bias_init,
            param_dtype=param_dtype,
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        check_input(self, x)
        axes = _axes(self, self.equation)
        sizes = dict(zip(axes.weight, weight_shape(self, len(axes.weight)), strict=True))
        found = zip(reversed(axes.input), reversed(x.shape), strict=False)
        if x.ndim < len(axes.input) or any(sizes.get(a, n) != n for a, n in found):
            wanted = ", ".join(str(sizes.get(a, a)) for a in axes.input)
            raise ValueError(
                f"{label(self)} expects shape (..., {wanted}) for {self.equation!r}, got {x.shape}."
            )
        return einsum(axes, x, self.weight, self.bias, self.dtype)


def _axes(layer: Module, equation: Any) -> Axes:
    axes = parse(equation) if isinstance(equation, str) else None
    if axes is None or any(len(set(part)) != len(part) for part in axes):
        problem = "must read 'input,weight->output', such as 'd,dhk->hk', with no letter twice in a part"
    elif lone := (set(axes.output) ^ set(axes.weight)) - set(axes.input):
        problem = f"has {min(lone)!r} in one part alone. Each axis must reach the output or meet the input"
    else:
        return axes
    raise ValueError(f"{label(layer)}: the equation {equation!r} {problem}.")
