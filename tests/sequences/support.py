"""Random layers and inputs, and comparisons with PyTorch and with the plain forms."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np

import nnlib as nn
from nnlib.kernels.dispatch import plain_forms
from tests.layers.row import Row

close = functools.partial(chex.assert_trees_all_close, rtol=3e-4, atol=3e-5)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def randomised(build):
    """`build()` with random non-zero weights. Nothing is compiled."""
    shapes = jax.eval_shape(build)
    return Row("", lambda key: shapes, ()).layer()


def value_and_grads(call, layer, *inputs):
    """`call(layer, *inputs)`, and the gradients of the sum of its sines for the parameters and the inputs."""

    def loss(params, *inputs):
        out, _ = nn.pure(call)(nn.with_state(layer, params), *inputs, rng=0)
        return sum(jnp.sin(part).sum() for part in jax.tree.leaves(out)), out

    differentiate = jax.grad(loss, tuple(range(len(inputs) + 1)), has_aux=True)
    grads, out = jax.device_get(jax.jit(differentiate)(nn.state(layer, nn.Param), *inputs))
    return out, grads


def assert_matches_torch(call, layer, peer_call, peer, to_torch, *inputs):
    """Compare outputs and all gradients. `to_torch` maps our flat dict to PyTorch's names and layouts."""
    import torch

    weights = to_torch(jax.device_get(nn.state(layer)))
    peer.load_state_dict({name: torch.tensor(np.array(x)) for name, x in weights.items()})
    tensors = [torch.tensor(x, requires_grad=True) for x in inputs]
    theirs = jax.tree.leaves(peer_call(peer, *tensors))
    sum(part.sin().sum() for part in theirs).backward()

    out, (grads, *input_grads) = value_and_grads(call, layer, *inputs)
    close(jax.tree.leaves(out), [part.detach().numpy() for part in theirs])
    close(input_grads, [x.grad.numpy() for x in tensors])
    grads = to_torch(jax.device_get(nn.state(layer, nn.Buffer)) | grads)
    wanted = {name: weight.grad.numpy() for name, weight in peer.named_parameters()}
    close({name: grads[name] for name in wanted}, wanted)


def assert_forms_agree(fn, *args):
    """The tuned and the plain form of `fn` agree in value, gradient, jvp and second order, under vmap."""

    def loss(args):
        return sum(jnp.sin(part).sum() for part in jax.tree.leaves(fn(*args)))

    def derivatives(args):
        return jax.jvp(jax.value_and_grad(loss), (args,), (jax.tree.map(jnp.cos, args),))

    lanes = jax.tree.map(lambda x: np.stack([x, -0.5 * x]), jax.device_get(args))
    run = jax.jit(jax.vmap(derivatives))
    with plain_forms():
        plain = run(lanes)
    close(*jax.device_get((run(lanes), plain)), atol=2e-4)


def scratch_bytes(fn, *shapes):
    """The scratch space in XLA's plan for `fn`."""
    return jax.jit(fn).lower(*shapes).compile().memory_analysis().temp_size_in_bytes
