"""Small modules and checks that the tests of the core and the transforms share."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnlib as nn


class Box(nn.Module):
    def __init__(self, **attributes):
        for name, value in attributes.items():
            setattr(self, name, value)


class Counter(nn.Module):
    def __init__(self, start=0.0):
        self.count = nn.Buffer(start)

    def __call__(self, x):
        self.count += 1
        return x


class Noise(nn.Module):
    def __call__(self, x):
        return x + jax.random.uniform(nn.next_key(), jnp.shape(x))


class Dense(nn.Module):
    def __init__(self, seed, size=2):
        rng = np.random.default_rng(seed)
        self.weight = nn.Param(rng.normal(size=(size, size)).astype("float32"))
        self.bias = nn.Param(rng.normal(size=size).astype("float32"))

    def __call__(self, x):
        return jnp.tanh(x @ self.weight + jnp.broadcast_to(self.bias, x.shape))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def assert_close(a, b, tol=1e-5):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        np.testing.assert_allclose(x, y, rtol=tol, atol=tol)


def all_differ(rows):
    return len({np.asarray(row).tobytes() for row in rows}) == len(rows)


@contextlib.contextmanager
def short_error(kind, match):
    with pytest.raises(kind, match=match) as caught:
        yield
    text = str(caught.value)
    assert len(text.splitlines()) < 10, text
    assert len(text) < 1000, text
