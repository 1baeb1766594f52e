"""A JAX primitive that lets a convolution and each of its gradients have a form of its own.

`sum(conv(x, weight) * y)` is linear in each of `x`, `weight` and `y`. Its derivative in any one of them is a
product of the other two: the input's gradient, the weight's gradient, or the convolution itself. The three
transpose into one another, so one primitive serves every order of both modes, which `custom_vjp` would not.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from nnlib.kernels import conv_cpu
from nnlib.kernels.arrays import one_batch_axis
from nnlib.kernels.conv_cpu import Geometry
from nnlib.kernels.sharding import vary_alike

INPUT, WEIGHT, OUTPUT = range(3)


def product(a: jax.Array, b: jax.Array, *, role: int, geometry: Geometry) -> jax.Array:
    """The array in `role`, from those in the other two roles, in order."""
    return _product.bind(*vary_alike(a, b), role=role, geometry=geometry)


def _compute(a: jax.Array, b: jax.Array, *, role: int, geometry: Geometry) -> jax.Array:
    if role == OUTPUT:
        return conv_cpu.output(a, b, geometry)
    if role == INPUT:
        return conv_cpu.input_gradient(b, a, geometry)
    return conv_cpu.weight_gradient(a, b, geometry)


def _result_type(a: Any, b: Any, *, role: int, geometry: Geometry) -> Any:
    window, groups, lengths, _ = geometry
    if role == OUTPUT:
        shape = (a.shape[0], *window.outputs(lengths), b.shape[-1])
    elif role == INPUT:
        shape = (b.shape[0], *lengths, a.shape[-2] * groups)
    else:
        shape = (*window.size, a.shape[-1] // groups, b.shape[-1])
    return a.update(shape=shape, weak_type=False)


def _transpose(
    operand: int, cotangent: jax.Array, a: Any, b: Any, *, role: int, geometry: Geometry
) -> jax.Array:
    arrays = [a, b]
    arrays.insert(role, cotangent)
    wanted = operand + (operand >= role)
    del arrays[wanted]
    return product(*arrays, role=wanted, geometry=geometry)


def _batch(arrays: Any, axes: Any, *, role: int, geometry: Geometry) -> tuple[jax.Array, int]:
    image = {OUTPUT: 0, INPUT: 1}.get(role)
    if image is None or axes[1 - image] is not None:
        return jax.vmap(partial(_compute, role=role, geometry=geometry), tuple(axes))(*arrays), 0
    # With one weight for all lanes, the lanes are just more batch.
    images = jnp.moveaxis(arrays[image], axes[image], 0)
    operands = list(arrays)
    operands[image] = one_batch_axis(images, images.ndim - 2)
    result = product(*operands, role=role, geometry=geometry)
    return result.reshape(*images.shape[:2], *result.shape[1:]), 0


_product = Primitive("nnlib_conv")
_product.def_impl(_compute)
_product.def_abstract_eval(_result_type)
ad.defbilinear(_product, partial(_transpose, 0), partial(_transpose, 1))
batching.primitive_batchers[_product] = _batch
mlir.register_lowering(_product, mlir.lower_fun(_compute, multiple_results=False))
