"""Comparing a kernel's tuned form with its plain form."""

import chex
import jax
import jax.numpy as jnp
import numpy as np

from nnlib.kernels.dispatch import plain_forms


def normal(*shapes):
    rng = np.random.default_rng(0)
    return tuple(rng.normal(size=shape).astype(np.float32) for shape in shapes)


def first_order(fn, args):
    y, pull_back = jax.vjp(fn, *args)
    return y, pull_back(jnp.cos(y))


def second_order(fn, args):
    """The value and the gradients, and the jvp of both."""
    return jax.jvp(lambda *args: first_order(fn, args), args, tuple(a[::-1] for a in args))


def assert_close(got, want):
    for a, b in zip(*map(jax.tree.leaves, jax.device_get((got, want))), strict=True):
        chex.assert_equal_shape([a, b])
        np.testing.assert_allclose(a, b, atol=2e-4 * max(1, abs(b).max()))


def assert_forms_agree(check, fn, args):
    with plain_forms():
        want = jax.jit(lambda args: check(fn, args))(args)
    assert_close(jax.jit(lambda args: check(fn, args))(args), want)


def reverse_twice(fn, args):
    """The gradient of the gradients' squares."""
    return jax.grad(lambda args: sum((g**2).sum() for g in jax.tree.leaves(first_order(fn, args)[1])))(args)


def forward_twice(fn, args):
    return jax.jvp(lambda *args: jax.jvp(fn, args, args), args, tuple(a[::-1] for a in args))


def through_vmap(fn, args):
    """Gradients taken outside a vmap: of an ensemble of two, and of one model on two inputs."""
    pairs = tuple(jnp.stack([a, a[::-1]], -1) for a in args)
    shared = jax.vmap(fn, (-1, *[None] * (len(args) - 1)))
    return first_order(jax.vmap(fn, -1), pairs), first_order(shared, (pairs[0], *args[1:]))


CHECKS = [first_order, second_order, reverse_twice, forward_twice, through_vmap]
