"""Handlers against JAX on random shapes, paddings, strides and orders of axes."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st
from jax import lax

from tests.onnx.support import Exported, normal


def several(strategy, count):
    return st.tuples(*[strategy] * count)


@given(
    several(st.tuples(st.integers(-3, 3), st.integers(-3, 3), st.integers(0, 2)), 2),
    several(st.integers(1, 4), 2),
)
def test_padding_of_either_sign_and_between_elements(config, shape):
    assume(
        all(low + high + n + (n - 1) * gap >= 0 for n, (low, high, gap) in zip(shape, config, strict=True))
    )
    Exported(lambda x: lax.pad(x, x[0, 0], config), normal(*shape)).check()


def test_padding_modes():
    modes = ("constant", "edge", "reflect", "symmetric", "wrap")
    Exported(lambda x: [jnp.pad(x, ((1, 2), (3, 0)), mode) for mode in modes], normal(3, 4)).check()


@given(st.data())
def test_convolutions(data):
    rank, groups = data.draw(st.integers(1, 2)), data.draw(st.integers(1, 2))
    window, strides, spacing, dilation = (data.draw(several(st.integers(1, n), rank)) for n in (3, 2, 3, 2))
    strides = data.draw(st.sampled_from([strides, (1,) * rank]))
    padding = data.draw(several(several(st.integers(-1, 4), 2), rank))
    orders = [data.draw(st.permutations(range(rank + 2))) for _ in range(3)]
    x = normal(2, 2 * groups, *[6] * rank).transpose(np.argsort(orders[0]))
    kernel = normal(4, 2, *window).transpose(np.argsort(orders[1]))
    numbers = lax.ConvDimensionNumbers(*map(tuple, orders))

    def conv(x):
        return [
            lax.conv_general_dilated(x, kernel, strides, padding, s, dilation, numbers, groups)
            for s in (spacing, None)
        ]

    Exported(conv, x).check()


@given(st.data())
def test_windows(data):
    rank = data.draw(st.integers(1, 4))
    pooled = data.draw(several(st.booleans(), rank))

    def per_axis(strategy, otherwise):
        return [data.draw(strategy) if on else otherwise for on in pooled]

    window, strides = per_axis(st.integers(1, 3), 1), per_axis(st.integers(1, 3), 1)
    padding = per_axis(several(st.integers(0, 2), 2), (0, 0))
    spacing, dilation = (
        data.draw(st.sampled_from([None, None, per_axis(st.integers(1, 2), 1)])) for _ in "ab"
    )

    def pools(x):
        def pool(x, start, op):
            return lax.reduce_window(x, start, op, window, strides, padding, spacing, dilation)

        total = pool(x, 0.0, lax.add)
        # Of a window with nothing in it, onnxruntime's maximum is finite.
        extremes = jnp.maximum(pool(x, -np.inf, lax.max), -9), jnp.minimum(pool(x, np.inf, lax.min), 9)
        return extremes, total, total / int(np.prod(window)), total / pool(jnp.ones_like(x), 0.0, lax.add)

    Exported(pools, normal(*[5] * rank)).check()


def test_windows_and_reductions_with_any_function():
    def fn(x):
        product = lax.reduce_window(x, 1.0, lax.mul, (2, 2), (1, 2), "SAME")
        whole = lax.reduce_window(x.astype(jnp.int32), -99, lax.max, (2, 1), (2, 1), "VALID")
        return product, whole, lax.reduce((x, x), (0.0, 1.0), lambda a, b: (a[0] + b[0], a[1] * b[1]), [1])

    Exported(fn, 3 * normal(4, 5)).check()


@given(st.data())
def test_contractions(data):
    batch, summed, left, right = (
        letters[: data.draw(st.integers(0, 2))] for letters in ("ab", "cd", "ef", "gh")
    )
    a, b, out = (
        "".join(data.draw(st.permutations(s)))
        for s in (batch + summed + left, batch + summed + right, batch + left + right)
    )
    sizes = {letter: data.draw(st.integers(1, 3)) for letter in batch + summed + left + right}
    x, y = (normal(*(sizes[letter] for letter in axes), seed=len(axes)) for axes in (a, b))
    Exported(lambda x, y: jnp.einsum(f"{a},{b}->{out}", x, y), x, y).check()


@given(reverse=st.booleans(), length=st.integers(0, 3), scanned=st.booleans())
def test_scans_in_both_directions(reverse, length, scanned):
    def fn(x, xs):
        def step(carry, row):
            total, count = carry
            total = jnp.tanh(total * x + (row[0] * row[1] if scanned else count))
            return (total, count + 1), (total, count, x)

        return lax.scan(step, (x, 0), (xs, xs[:, 0]) if scanned else None, length, reverse)

    Exported(fn, normal(3), normal(length, 3)).check()


STEPS = {
    "relu": jax.nn.relu,
    "scale": lambda x: x * normal(1, 1, 1, x.shape[-1]) + 1,
    "by_row": lambda x: x - normal(1, x.shape[1], 1, 1),
    "gate": lambda x: x * jax.nn.sigmoid(x.mean((1, 2), keepdims=True)),
    "channel_sum": lambda x: x + x.sum(-1, keepdims=True),
    "pad": lambda x: jnp.pad(x, ((0, 0), (1, 0), (0, 2), (0, 1))),
    "crop": lambda x: x[:, ::-1, :2],
    "concat": lambda x: jnp.concatenate([x, -x], -1),
    "split": lambda x: jnp.multiply(*jnp.split(jnp.concatenate([x, x + 1], 2), 2, 2)),
    "repeat": lambda x: jnp.repeat(x, 2, 1),
    "take": lambda x: x[:, :, np.array([0, 0, -1])],
    "merge": lambda x: x.reshape(x.shape[0], -1, 1, x.shape[-1]),
    "mix": lambda x: x.reshape(x.shape[0], x.shape[1], x.shape[3], x.shape[2]),
    "swap": lambda x: x.swapaxes(1, 2),
    "softmax": jax.nn.softmax,
    "extra_axis": lambda x: jax.nn.softmax(x[:, None] * normal(1, 1, x.shape[1], 1, 1), 2)[:, 0],
    "fewer_axes": lambda x: (x[:, :1].squeeze(1) + normal(x.shape[0], 1, x.shape[3]))[:, :, None],
}


@given(
    st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=4),
    st.sampled_from([1, 2]),
    st.sampled_from([1, 3]),
)
def test_moving_transposes_changes_no_result(steps, batch, features):
    def conv(x):
        kernel = normal(2, 2, x.shape[-1], features) / 2
        return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))

    def fn(x):
        x = conv(x)
        for step in steps:
            x = STEPS[step](x)
        return conv(x)

    Exported(fn, normal(batch, 3, 4, 2)).check(atol=1e-4)
