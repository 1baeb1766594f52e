"""Linear maps over several axes."""

import functools
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnlib.kernels.arrays import compute_type, trailing
from nnlib.kernels.sharding import joined, partitioned, spec_of


class Axes(NamedTuple):
    """The letters of an equation. The input and the output also have any number of leading axes."""

    input: str
    weight: str
    output: str


@functools.cache
def parse(equation: str) -> Axes | None:
    """The axes of "input,weight->output", or None if it has another form."""
    found = re.fullmatch(r"(\.\.\.|)([a-zA-Z]*),([a-zA-Z]+)->\1([a-zA-Z]*)", equation.replace(" ", ""))
    return found and Axes(*found.groups()[1:])


@functools.partial(jax.jit, static_argnums=(0, 4))
def einsum(
    axes: Axes, x: jax.Array, weight: jax.Array, bias: jax.Array | None, dtype: DTypeLike | None
) -> jax.Array:
    """The contraction plus `bias`, which spans those axes of the output that the weight has."""
    dtype = compute_type(dtype, x, weight, bias)
    batch = x.ndim - len(axes.input)

    def contract(x: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
        y = jnp.einsum("...{},{}->...{}".format(*axes), x.astype(dtype), weight.astype(dtype))
        if bias is None:
            return y
        others = [i for i, letter in enumerate(axes.output) if letter not in axes.weight]
        return y + trailing(jnp.expand_dims(bias, others), y)

    placed = dict(zip(axes.weight + axes.input, spec_of(weight) + spec_of(x)[batch:], strict=True))
    spec = joined(*spec_of(x)[:batch], *(placed[letter] for letter in axes.output))
    return partitioned(contract, spec, x, weight, bias)
