"""Linear maps and lookup tables."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from nnlib.core import KeyLike, Keys, Module, label
from nnlib.kernels.linear import embedding, linear, linear_transposed
from nnlib.layers.checks import check_dtype, check_input, check_size, is_readable, weight_shape
from nnlib.layers.initial import Initializer, normal, parameter, weight_and_bias


class Linear(Module):
    """`y = x @ weight + bias`, from `(..., in_features)` to `(..., out_features)`.

    `weight` has shape `(in_features, out_features)`, the transpose of PyTorch's. It and `bias` start from
    U(-1/sqrt(in_features), 1/sqrt(in_features)), as in PyTorch; Flax starts from LeCun normal and zeros.

    >>> nn.Linear(4, 3, key=0)(jnp.ones((2, 5, 4))).shape
    (2, 5, 3)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        key: KeyLike,
        use_bias: bool = True,
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
    ) -> None:
        self.in_features = check_size(self, "in_features", in_features)
        self.out_features = check_size(self, "out_features", out_features)
        self.dtype = check_dtype(self, dtype)
        self.weight, self.bias = weight_and_bias(
            self,
            key,
            (self.in_features, self.out_features),
            (self.out_features,) if use_bias else None,
            fan_in=self.in_features,
            weight_init=weight_init,
            bias_init=bias_init,
            param_dtype=param_dtype,
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        check_input(self, x, weight_shape(self, 2)[0])
        return linear(x, self.weight, self.bias, self.dtype)


class Embedding(Module):
    """`y = weight[ids]`, from integers of any shape to `(..., features)`.

    `weight` has shape `(num_embeddings, features)` and starts from N(0, 1), as in PyTorch. An id that is
    negative or too large raises; under a JAX transform, where nothing can raise, its row is NaN.

    >>> embed = nn.Embedding(10, 4, key=0)
    >>> x = embed(jnp.array([1, 2, 9]))
    >>> x.shape, embed.attend(x).shape
    ((3, 4), (3, 10))
    """

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        key: KeyLike,
        weight_init: Initializer | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
    ) -> None:
        self.num_embeddings = check_size(self, "num_embeddings", num_embeddings)
        self.features = check_size(self, "features", features)
        self.dtype = check_dtype(self, dtype)
        init = normal(1.0) if weight_init is None else weight_init
        self.weight = parameter(self, init, Keys(key)(), (self.num_embeddings, self.features), param_dtype)

    def __call__(self, ids: jax.Array | int) -> jax.Array:
        rows = weight_shape(self, 2)[0]
        array = ids if isinstance(ids, jax.Array) else np.asarray(ids)
        if array.dtype.kind not in "iu":
            raise TypeError(f"{label(self)} takes integer ids, got {array.dtype}. Use ids.astype(int).")
        if is_readable(array) and array.size:
            values = np.asarray(array)
            if values.min() < 0 or values.max() >= rows:
                raise IndexError(
                    f"{label(self)} has ids 0 to {rows - 1}, got {values.min()} to {values.max()}. "
                    "Replace padding ids with a valid one, or raise num_embeddings."
                )
        return embedding(array, self.weight, self.dtype)

    def attend(self, x: jax.Array) -> jax.Array:
        """`x @ weight.T`: the logits of an output head that is tied to this table."""
        check_input(self, x, weight_shape(self, 2)[1])
        return linear_transposed(x, self.weight, self.dtype)
