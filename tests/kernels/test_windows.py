"""Tuned convolutions and pools equal their plain forms, with every derivative and under vmap."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

from nnlib.kernels.conv import conv, conv_transpose, transposed_lengths
from nnlib.kernels.dispatch import plain_forms
from nnlib.kernels.pool import avg_pool, max_pool
from nnlib.kernels.taps import gather_taps, scatter_taps
from nnlib.kernels.window import PADDINGS, Window
from tests.kernels.forms import (
    CHECKS,
    assert_close,
    assert_forms_agree,
    first_order,
    normal,
    reverse_twice,
    second_order,
)
from tests.sequences.support import scratch_bytes


@st.composite
def windows(draw, dilated=True):
    """A window, and spatial lengths that it fits in."""
    rank = draw(st.sampled_from([2, 1, 2, 3]))

    def each(values):
        return draw(st.tuples(*[values] * rank))

    pairs = st.tuples(*[st.tuples(st.integers(0, 1), st.integers(0, 1))] * rank)
    size = each(st.sampled_from([3, 2, 1] if rank == 3 else [3, 2, 4, 1]))
    stride = size if draw(st.integers(0, 3)) == 3 else each(st.integers(1, 3))
    padding = draw(st.sampled_from(PADDINGS) | pairs)
    window = Window(size, stride, padding, each(st.integers(1, 2 if dilated else 1)))
    lengths = each(st.sampled_from([7, 4, 9, 2, 12]))
    assume(min(window.outputs(lengths)) > 0)
    return window, lengths


FEATURES = st.sampled_from([(9, 4, 1), (2, 3, 1), (3, 3, 3), (2, 4, 2), (4, 6, 2)])


@settings(max_examples=12)
@given(windows(), FEATURES)
def test_conv_on_random_shapes(drawn, features):
    (window, lengths), (inputs, outputs, groups) = drawn, features
    args = normal((2, *lengths, inputs), (*window.size, inputs // groups, outputs))
    assert_forms_agree(first_order, lambda x, w: conv(x, w, None, window, groups), args)


@settings(max_examples=6)
@given(windows(), FEATURES)
def test_conv_transpose_on_random_shapes(drawn, features):
    (window, lengths), (outputs, inputs, groups) = drawn, features
    sizes, pads = transposed_lengths(window, lengths, (0,) * window.rank)
    assume(min(sizes) > 0)
    args = normal((2, *lengths, inputs), (*window.size, outputs // groups, inputs))
    window = window._replace(padding=pads)
    assert_forms_agree(first_order, lambda x, w: conv_transpose(x, w, None, window, groups, sizes), args)


@settings(max_examples=10)
@given(windows(dilated=False))
def test_pools_on_random_shapes(drawn):
    window, lengths = drawn
    assume(all(max(pads) < size for pads, size in zip(window.pads(lengths), window.size, strict=True)))

    def pools(x):
        return jnp.stack([max_pool(x, window), avg_pool(x, window, False)])

    assert_forms_agree(first_order, pools, normal((2, *lengths, 3)))


def test_conv_equals_its_definition():
    window = Window((3, 2), (2, 1), ((1, 0), (2, 1)), (1, 2))
    x, w = normal((2, 7, 6, 9), (3, 2, 9, 4))
    padded, want = np.pad(np.float64(x), [(0, 0), *window.padding, (0, 0)]), np.zeros((2, 3, 7, 4))
    for row, column, i, j in itertools.product(range(3), range(7), range(3), range(2)):
        want[:, row, column] += padded[:, 2 * row + i, column + 2 * j] @ w[i, j]
    assert_close(conv(x, w, None, window), want)


def same(*size, stride=1):
    return Window(size, (stride,) * len(size), "same", (1,) * len(size))


# One for each family of forms: (input shape, weight shape, window, groups).
CONVS = {
    "patches": ((4, 3, 3, 2), (2, 2, 2, 4), same(2, 2), 1),
    "patches made twice": ((4, 9000, 8), (4, 8, 2), same(4), 1),
    "dense": ((4, 5, 6, 10), (2, 2, 10, 4), same(2, 2), 1),
    "depthwise": ((4, 6, 4), (3, 1, 4), same(3, stride=2), 4),
    "grouped": ((4, 6, 4), (3, 2, 4), same(3), 2),
}
LARGE_CONVS = {
    "too many patches to cache": ((2, 64, 64, 32), (3, 3, 32, 2), same(3, 3), 1),
    "strided, with too many patches": ((2, 64, 64, 32), (3, 3, 32, 2), same(3, 3, stride=2), 1),
    "too many taps": ((2, 12, 12, 2), (9, 9, 2, 3), same(9, 9, stride=2), 1),
    "kernel longer than the input": ((2, 2, 20, 5), (3, 3, 5, 2), same(3, 3), 1),
}


def conv_case(case):
    x, weight, window, groups = case
    x, weight = normal(x, weight)
    return lambda x, w: conv(x, w, None, window, groups), (x, weight / math.sqrt(weight[..., 0].size))


@pytest.mark.parametrize("name", LARGE_CONVS)
def test_conv_beyond_each_limit(name):
    assert_forms_agree(first_order, *conv_case(LARGE_CONVS[name]))


@pytest.mark.parametrize("check", [second_order, reverse_twice])
@pytest.mark.parametrize("name", CONVS)
def test_conv_second_order(name, check):
    assert_forms_agree(check, *conv_case(CONVS[name]))


@pytest.mark.parametrize("name", CONVS)
def test_conv_gradients_per_example_and_through_an_ensemble(name):
    def check(fn, args):
        x, w = args
        per_example = jax.vmap(lambda x: first_order(fn, (x, w)))(x)
        return per_example, first_order(jax.vmap(fn, (None, -1)), (x, jnp.stack([w, w[::-1]], -1)))

    assert_forms_agree(check, *conv_case(CONVS[name]))


@pytest.mark.parametrize("name", ["dense", "grouped", "patches made twice"])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_conv_sharded_on_batch_and_features_inside_a_loop(name, axis_type):
    fn, (x, w) = conv_case(CONVS[name])
    want = jax.jit(lambda *args: first_order(fn, args))(x, w)
    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "model"), axis_types=(axis_type,) * 2)
    with jax.set_mesh(mesh):
        x, w = jax.device_put((x[None], w), (P(None, "data"), P(*[None] * (w.ndim - 1), "model")))
        got = jax.jit(lambda x, w: jax.lax.map(lambda x: first_order(fn, (x, w)), x))(x, w)
    assert_close(jax.tree.map(lambda a: a[0], jax.device_get(got)), want)


def test_large_patches_are_not_kept_for_the_backward_pass():
    fn, (x, w) = conv_case(((4, 9000, 8), (4, 8, 8), same(4), 1))

    def loss(weights, x):
        return functools.reduce(lambda x, w: jnp.tanh(fn(x, w)), weights, x).sum()

    depth, patches = 8, 4 * x.nbytes
    assert scratch_bytes(jax.grad(loss), [w] * depth, x) < depth * patches


def test_the_plain_form_is_made_of_ordinary_primitives():
    fn, args = conv_case(CONVS["dense"])
    assert "nnlib_conv" in str(jax.make_jaxpr(fn)(*args))
    with plain_forms():
        assert "nnlib_conv" not in str(jax.make_jaxpr(fn)(*args))


@pytest.mark.parametrize("window", [same(2, 2, stride=2), same(4, 3, stride=2)])
def test_max_pool_second_order_under_vmap(window):
    assert_forms_agree(second_order, jax.vmap(lambda x: max_pool(x, window), -1), normal((5, 6, 2, 3)))


@pytest.mark.parametrize("check", CHECKS)
def test_overlapping_max_pool_in_every_order(check):
    assert_forms_agree(check, lambda x: max_pool(x, same(3, 3, stride=2)) ** 2, normal((2, 7, 6, 3)))


@settings(max_examples=25)
@given(windows(), st.sampled_from([(), (2,), (2, 1)]))
def test_gathering_taps_equals_scattering_them(drawn, batch):
    window, lengths = drawn
    y, weight = normal((*batch, *window.outputs(lengths), 2), (math.prod(window.size),))

    @jax.jit
    def both(y, weight):
        gathered = gather_taps(lambda tap, y: jnp.where(tap < 0, 0, y * weight[tap]), [y], window, lengths)
        return gathered, scatter_taps([y * w for w in weight], window, lengths)

    assert_close(*both(y, weight))
