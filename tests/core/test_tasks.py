"""Grouping operations into tasks changes how they are scheduled, and nothing else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nnlib.core.keys import fold_in
from nnlib.core.tasks import map_in_tasks


def rows(x):
    return map_in_tasks(lambda i: jnp.where(x[i] > 0, x[i], 0) * i, range(len(x)))


@pytest.mark.parametrize("count", [0, 1, 8, 9, 70])
def test_items_keep_their_order_under_any_transform(count):
    x = np.arange(1.0, 2 * count + 1, dtype=np.float32).reshape(count, 2)
    scales = np.arange(count)[:, None] + 0 * x
    for run in (rows, jax.jit(rows), jax.jit(jax.vmap(rows, 1))):
        np.testing.assert_array_equal(np.reshape(run(x), x.shape), x * scales)
    gradient = jax.jit(jax.grad(lambda x: sum(map(jnp.sum, rows(x)), 0.0)))(x)
    np.testing.assert_array_equal(gradient, scales)


def test_xla_keeps_each_task_and_inlines_the_calls_inside_it():
    compiled = jax.jit(rows).lower(jnp.ones((20, 2))).compile().as_text()
    assert compiled.count(" call(") == 1 + 3


def test_keys_are_those_of_jax():
    key = jax.random.key(3)
    assert fold_in(key, 7) == jax.jit(lambda key: fold_in(key, 7))(key) == jax.random.fold_in(key, 7)
