"""Weights computed from other arrays."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from nnlib.kernels.arrays import widened
from nnlib.kernels.sharding import joined, partitioned, spec_of

_TINY = 1e-24  # the least squared norm: a zero weight stays zero and keeps a finite gradient


def _norm(x: jax.Array, axes: tuple[int, ...] | None = None) -> jax.Array:
    return jnp.sqrt(jnp.maximum((x * x.conj()).real.sum(axes, keepdims=True), _TINY))


def _others(weight: jax.Array, axis: int) -> tuple[int, ...]:
    return tuple(i for i in range(weight.ndim) if i != axis % weight.ndim)


@partial(jax.jit, static_argnums=1)
def slice_norms(weight: jax.Array, axis: int) -> jax.Array:
    """The Euclidean norm of each slice along `axis`."""
    others = _others(weight, axis)
    return _norm(widened(weight), others).squeeze(others).astype(weight.dtype)


@partial(jax.jit, static_argnums=2)
def with_norms(weight: jax.Array, norms: jax.Array, axis: int) -> jax.Array:
    """`weight` with each slice along `axis` scaled to its entry of `norms`."""

    def rescale(weight: jax.Array, norms: jax.Array) -> jax.Array:
        wide, others = widened(weight), _others(weight, axis)
        return (wide * (jnp.expand_dims(norms, others) / _norm(wide, others))).astype(weight.dtype)

    return partitioned(rescale, joined(*spec_of(weight)), weight, norms)


@partial(jax.jit, static_argnums=(3, 4))
def spectral_norm(
    weight: jax.Array, u: jax.Array, v: jax.Array, axis: int, iterations: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`weight` over its largest singular value, and the singular vectors after some power iterations.

    `u` runs along `axis`, and `v` has the shape of the other axes.
    """

    def normalise(weight: jax.Array, u: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        matrix = jnp.moveaxis(widened(weight), axis, -1).reshape(v.size, u.size)
        fixed = lax.stop_gradient(matrix)

        def unit(new: jax.Array, old: jax.Array) -> jax.Array:
            # A zero weight would zero the vectors, which could then never recover.
            return jnp.where(jnp.any(new != 0), new / _norm(new), old).astype(old.dtype)

        def iterate(_: int, vectors: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            u = unit((vectors[1][:, None] * fixed).sum(0), vectors[0])
            return u, unit((fixed.conj() * u[None]).sum(1), vectors[1])

        left, right = lax.fori_loop(
            0, iterations, iterate, lax.stop_gradient((u, v.ravel())), unroll=iterations < 3
        )
        sigma = ((matrix * left.conj()[None]).sum(1) * right).sum()
        return (weight / jnp.where(sigma == 0, 1, sigma)).astype(weight.dtype), left, right.reshape(v.shape)

    return partitioned(normalise, tuple(joined(*spec_of(x)) for x in (weight, u, v)), weight, u, v)


@partial(jax.jit, static_argnums=3)
def add_low_rank(weight: jax.Array, down: jax.Array, up: jax.Array, scale: float) -> jax.Array:
    """`weight + scale * down @ up`, in the shape and type of `weight`."""

    def add(weight: jax.Array, down: jax.Array, up: jax.Array) -> jax.Array:
        change = jnp.matmul(widened(down), widened(up), precision="highest")
        return (weight + scale * change.reshape(weight.shape)).astype(weight.dtype)

    return partitioned(add, joined(*spec_of(weight)), weight, down, up)
