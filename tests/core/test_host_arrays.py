"""A model keeps the values that a NumPy array had when it was given, whatever its owner does next."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnlib as nn
from nnlib.io.dtypes import aligned_bytes
from tests.parts import Box

SIZE = 1024


def layer(**options):
    return nn.Embedding(SIZE, SIZE, key=0, **options)


WAYS = {
    "Param": lambda _, x: Box(weight=nn.Param(x)),
    "initialiser": lambda _, x: layer(weight_init=lambda *_: x),
    "merge": lambda model, x: nn.merge(nn.split(model)[0], {"weight": x}),
    "with_state": lambda model, x: nn.with_state(model, {"weight": x}),
    "replace": lambda model, x: nn.replace(model, {"weight": x}),
    "Optimizer": lambda _, x: nn.Optimizer({"weight": x}, optax.sgd(1.0)).params,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_later_change_to_a_host_array_does_not_reach_the_model(way):
    model, x = layer(), aligned_bytes(4 * SIZE**2).view(np.float32).reshape(SIZE, SIZE)
    for value in [1, 2]:  # The first round compiles.
        x[:] = value
        busy = jnp.linalg.matrix_power(model.weight, 64)  # A copy that JAX makes would wait for this.
        given = WAYS[way](model, x)
        x[:] = 0
        assert (nn.state(given)["weight"] == value).all()
        busy.block_until_ready()
