"""Activations that have parameters or a faster form than `jax.nn`'s. Use `jax.nn` for the others."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnlib.core import Module
from nnlib.kernels.activation import gelu, gelu_tanh, prelu
from nnlib.layers.checks import check_choice, check_dtype, check_input, check_number, check_size, weight_shape
from nnlib.layers.initial import constant


class GELU(Module):
    """`y = x * Phi(x)`, where `Phi` is the standard normal distribution function.

    Exact by default, as in PyTorch and unlike `jax.nn.gelu`. `approximate=True` is the tanh form that GPT-2 uses.

    >>> round(float(nn.GELU()(jnp.array(1.0))), 4)
    0.8413
    """

    def __init__(self, approximate: bool = False) -> None:
        self.approximate = check_choice(self, "approximate", approximate, (False, True))

    def __call__(self, x: jax.Array) -> jax.Array:
        return gelu_tanh(x) if self.approximate else gelu(x)


class PReLU(Module):
    """`y = x if x > 0 else weight * x`, with a learned slope that starts at `init`.

    `weight` has shape `(features,)`: one slope for each entry of the last axis, or by default one for all.

    >>> nn.PReLU()(jnp.array([-4.0, 2.0])).tolist()
    [-1.0, 2.0]
    """

    def __init__(
        self,
        features: int = 1,
        *,
        init: float = 0.25,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
    ) -> None:
        self.features = check_size(self, "features", features)
        self.dtype = check_dtype(self, dtype)
        self.weight = constant(
            self, check_number(self, "init", init, -jnp.inf), (self.features,), param_dtype
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        if (slopes := weight_shape(self, 1)[0]) > 1:
            check_input(self, x, slopes)
        return prelu(x, self.weight, self.dtype)
