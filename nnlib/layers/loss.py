"""The loss of a language model's head."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnlib.kernels import cross_entropy


def linear_cross_entropy(
    x: jax.Array,
    weight: jax.Array,
    labels: jax.Array,
    bias: jax.Array | None = None,
    *,
    mask: jax.Array | None = None,
    per_token: bool = False,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """The mean softmax cross-entropy of the logits `x @ weight + bias`, which are never all in memory.

    `x` is `(..., features)`, `weight` is `(features, classes)`, and `labels` and `mask` are `(...)`. For a tied
    head, pass `embedding.weight.T`. Tokens where `mask` is False do not count, whatever their labels; with none
    left, the mean is 0. Any other label outside the classes makes the loss NaN. The product runs in `dtype`,
    and the softmax in at least float32.

    `per_token` returns each token's loss. Its backward pass computes the logits a second time.

    >>> head, x, labels = nn.Linear(4, 100, key=0), jnp.ones((2, 5, 4)), jnp.zeros((2, 5), int)
    >>> loss = nn.linear_cross_entropy(x, head.weight, labels, head.bias)
    >>> bool(jnp.allclose(loss, optax.softmax_cross_entropy_with_integer_labels(head(x), labels).mean()))
    True
    """
    if not hasattr(weight, "shape"):
        problem = f"weight must be an array, got a {type(weight).__name__}. Pass head.weight"
    elif weight.ndim != 2 or x.shape[-1:] != weight.shape[:1]:
        problem = (
            f"x {x.shape} needs a weight (features, classes), got {weight.shape}. Transpose an embedding"
        )
    elif bias is not None and bias.shape != weight.shape[1:]:
        problem = f"bias must have shape {weight.shape[1:]}, got {bias.shape}"
    elif labels.shape != x.shape[:-1] or not jnp.issubdtype(labels.dtype, jnp.integer):
        problem = f"labels must be integers of shape {x.shape[:-1]}, got {labels.dtype} {labels.shape}"
    elif mask is not None and (mask.shape != labels.shape or mask.dtype != bool):
        problem = f"mask must be booleans of shape {labels.shape}, got {mask.dtype} {mask.shape}"
    else:
        return cross_entropy.linear_cross_entropy(x, weight, labels, bias, mask, per_token, dtype)
    raise ValueError(f"nn.linear_cross_entropy: {problem}.")
