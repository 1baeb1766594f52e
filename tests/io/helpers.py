import json

import jax
import numpy as np

import nnlib as nn
from nnlib.core.kinds import is_key


def bits(x):
    return np.asarray(jax.random.key_data(x) if is_key(x.dtype) else x).tobytes()


def assert_identical(a, b):
    """One structure, and arrays equal in dtype, shape and every bit."""
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        if hasattr(x, "shape"):
            assert (x.dtype, x.shape, bits(x)) == (y.dtype, y.shape, bits(y))
        else:
            assert (type(x), x) == (type(y), y)


def abstract(tree):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def raw_file(path, header, data=b""):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


class Dense(nn.Module):
    """A layer that compiles nothing when it is constructed."""

    def __init__(self, seed, rows=2, columns=3):
        rng = np.random.default_rng(seed)
        self.weight = nn.Param(jax.device_put(rng.normal(size=(rows, columns)).astype(np.float32)))
        self.bias = nn.Param(jax.device_put(rng.normal(size=columns).astype(np.float32)))

    def __call__(self, x):
        return x @ self.weight + self.bias[None]


class Holder(nn.Module):
    def __init__(self, **attributes):
        for name, value in attributes.items():
            setattr(self, name, value)
