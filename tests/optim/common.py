"""A small model and plain optax as the reference."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import nnlib as nn


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


class Weights(nn.Module):
    """Parameters given by name, with a loss whose gradient differs in every element."""

    def __init__(self, **arrays):
        for name, x in arrays.items():
            setattr(self, name, x if isinstance(x, nn.Module) else nn.Param(jax.device_put(x)))


def bowl(model):
    return sum(((x - 0.3) ** 2 * (1 + jnp.sin(x))).sum() for x in nn.state(model, nn.Param).values())


def train(opt, loss_fn, steps, *args, **kwargs):
    """`steps` steps in one compiled loop. Returns the Optimizer and the losses."""
    body = lambda opt, _: opt.step(loss_fn, *args, **kwargs)  # noqa: E731
    return jax.jit(lambda opt: jax.lax.scan(body, opt, length=steps))(opt)


def train_plain(params, tx, loss_fn, steps):
    """The same with optax alone. Returns the parameters and the state."""
    tx = optax.with_extra_args_support(tx)

    def body(carry, _):
        params, state = carry
        value, grads = jax.value_and_grad(loss_fn)(params)
        updates, state = tx.update(grads, state, params, value=value, grad=grads, value_fn=loss_fn)
        return (optax.apply_updates(params, updates), state), None

    return jax.jit(lambda params: jax.lax.scan(body, (params, tx.init(params)), length=steps)[0])(params)


def assert_close(actual, expected, tol=1e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (keys, x), y in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        if jax.dtypes.issubdtype(getattr(x, "dtype", float), jax.dtypes.prng_key):
            x, y = jax.random.key_data(x), jax.random.key_data(y)
        assert np.shape(x) == np.shape(y), keys
        x, y = (np.asarray(z).astype(np.complex128) for z in (x, y))
        np.testing.assert_allclose(x, y, rtol=tol, atol=tol, err_msg=jax.tree_util.keystr(keys))
