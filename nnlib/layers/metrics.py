"""Metrics that accumulate over batches, in buffers."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from nnlib.core import Buffer, Module, label
from nnlib.kernels.moments import accumulate
from nnlib.layers.checks import check_input, check_number


class Mean(Module):
    """The mean of all the values that it has been called with, as `value`; NaN before the first.

    A call writes buffers, so make it through `nn.apply` or inside a model. It returns the new `value`.
    `weights` is a number, or a mask or weights of the values' rank. With `axis_name`, a call also sums over that
    axis of `jax.shard_map` or `nn.vmap`. Sums carry their rounding errors, so long streams stay exact to float32.

    >>> _, mean = nn.apply(nn.Mean(), jnp.array([1.0, 2.0]))
    >>> _, mean = nn.apply(mean, 6.0)
    >>> float(mean.value)
    3.0
    """

    def __init__(self, *, axis_name: Hashable = None) -> None:
        self.axis_name = axis_name
        self.count, self.total = _empty_sum(), _empty_sum()

    @property
    def value(self) -> jax.Array:
        return self.total[..., 0] / self.count[..., 0]

    def __call__(self, values: ArrayLike, *, weights: ArrayLike | None = None) -> jax.Array:
        _check_weights(self, values, weights)
        self.count, self.total = accumulate((self.count, self.total), values, weights, self.axis_name)
        return self.value


class Accuracy(Mean):
    """The share of `labels` `(...)` that have the largest of `logits` `(..., classes)`. It is used as `Mean` is.

    With a `threshold` the task is binary: `logits` has the shape of `labels`, and predicts 1 above the threshold.
    NaN logits count as wrong.

    >>> accuracy, _ = nn.apply(nn.Accuracy(), jnp.array([[0.0, 1.0], [2.0, 1.0]]), jnp.array([1, 1]))
    >>> float(accuracy)
    0.5
    """

    def __init__(self, *, threshold: float | None = None, axis_name: Hashable = None) -> None:
        super().__init__(axis_name=axis_name)
        self.threshold = None if threshold is None else check_number(self, "threshold", threshold, -jnp.inf)

    def __call__(  # type: ignore[override]
        self, logits: jax.Array, labels: jax.Array, *, weights: ArrayLike | None = None
    ) -> jax.Array:
        if self.threshold is not None:
            guesses = jnp.where(jnp.isnan(logits), jnp.nan, logits > self.threshold)
        else:
            check_input(self, logits)
            guesses = jnp.where(jnp.isnan(logits).any(-1), jnp.nan, logits.argmax(-1))
        if jnp.shape(labels) != guesses.shape or (self.threshold is None and logits.shape[-1] == 1):
            raise ValueError(
                f"{label(self)} got logits {jnp.shape(logits)} and labels {jnp.shape(labels)}. Pass a logit for "
                "each class and one label for them, or for one logit per label, build it with threshold=0."
            )
        return super().__call__(guesses == labels, weights=weights)


class Variance(Module):
    """The variance of all the values that it has been called with, as `value`. It is used as `Mean` is.

    It is the sum of squared deviations from `mean` over `count - ddof`, and is accurate far from zero too.

    >>> _, spread = nn.apply(nn.Variance(), jnp.array([1.0, 3.0]))
    >>> float(spread.value), float(spread.mean)
    (1.0, 2.0)
    """

    def __init__(self, *, ddof: float = 0, axis_name: Hashable = None) -> None:
        self.ddof = check_number(self, "ddof", ddof)
        self.axis_name = axis_name
        self.count, self.total, self.squares = _empty_sum(), _empty_sum(), _empty_sum()

    @property
    def mean(self) -> jax.Array:
        return self.total[..., 0] / self.count[..., 0]

    @property
    def value(self) -> jax.Array:
        return self.squares[..., 0] / jnp.maximum(self.count[..., 0] - self.ddof, 0)

    def __call__(self, values: ArrayLike, *, weights: ArrayLike | None = None) -> jax.Array:
        _check_weights(self, values, weights)
        sums = self.count, self.total, self.squares
        self.count, self.total, self.squares = accumulate(sums, values, weights, self.axis_name)
        return self.value


def _empty_sum() -> jax.Array:
    return Buffer(jnp.zeros(2, float))


def _check_weights(metric: Module, values: Any, weights: Any) -> None:
    shape, theirs = jnp.shape(values), () if weights is None else jnp.shape(weights)
    if theirs and (
        len(theirs) != len(shape) or any(n not in (1, m) for n, m in zip(theirs, shape, strict=True))
    ):
        raise ValueError(
            f"{label(metric)}: weights must be a number or have shape {shape}, where any axis may be 1, "
            f"got {theirs}."
        )
