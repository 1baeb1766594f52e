"""The format of a row in the table of layers."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import nnlib as nn

BATCH = 4


@dataclasses.dataclass(frozen=True)
class Row:
    """One configuration of one layer, and what the contracts need to know to call it."""

    name: str  # The class's name, then "-variant" if it has several rows.
    build: Callable  # (key, **types) -> layer. `types` is dtype= and param_dtype=, or nothing.
    shape: tuple[int, ...]  # One example's shape, with no batch axis.
    call: Callable = lambda layer, x: layer(x)  # Returns one array that starts with x's batch axes.
    ids: int | None = None  # If set, the input is integers below this.
    typed: bool = True  # Whether the constructor takes dtype= and param_dtype=.
    mixes_batch: bool = False  # In training mode, an example's output depends on the others.
    draws: bool = False  # In training mode, it draws random keys.

    def layer(self, seed=0, **types):
        """The layer in training mode, with random non-zero values in every floating array."""
        rng = np.random.default_rng(seed)

        def randomise(path, leaf):
            if not jnp.issubdtype(leaf.dtype, jnp.floating):
                return leaf
            sign = 1 if "var" in jax.tree_util.keystr(path) else rng.choice([-1, 1], leaf.shape)
            return jax.device_put(np.asarray(sign * rng.uniform(0.1, 0.6, leaf.shape), leaf.dtype))

        return jax.tree.map_with_path(randomise, self.build(0, **(types if self.typed else {})))

    def input(self, batch=(BATCH,), seed=1, dtype=np.float32):
        """A random NumPy input with the leading axes `batch`."""
        rng = np.random.default_rng(seed)
        if self.ids is not None:
            return rng.integers(0, self.ids, (*batch, *self.shape), np.int32)
        return rng.normal(size=(*batch, *self.shape)).astype(dtype)

    def run(self, layer, x, rng=0):
        """`(output, layer)` of one call that may write and draw."""
        return nn.pure(self.call)(layer, x, rng=rng)
