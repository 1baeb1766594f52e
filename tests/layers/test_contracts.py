"""What every layer promises, checked for each row of the table."""

import functools
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import nnlib as nn
from nnlib.core.graph import arrays, walk
from nnlib.kernels.dispatch import plain_forms
from tests.layers.table import NOT_LAYERS, TABLE

every_row = pytest.mark.parametrize("row", TABLE, ids=lambda row: row.name)
close = functools.partial(chex.assert_trees_all_close, rtol=2e-4, atol=2e-5)


def scalar(y):
    """A loss with a different slope and curvature at each output."""
    return jnp.sin(y.astype(jnp.promote_types(y.dtype, jnp.float32)) + 1).sum()


def outcome(row, layer, x):
    """One call's output and buffers, and the gradients for the parameters and the input."""

    def loss(params, x):
        y, after = row.run(nn.with_state(layer, params), x)
        return scalar(y), (y, nn.state(after, nn.Buffer))

    grads, (y, buffers) = jax.grad(loss, 0 if row.ids else (0, 1), has_aux=True)(nn.state(layer, nn.Param), x)
    return {"y": y, "buffers": buffers, "grads": grads}


@functools.cache
def expected(row):
    """The outcome of the plain forms on one device."""
    with plain_forms():
        return jax.device_get(jax.jit(functools.partial(outcome, row))(row.layer(), row.input()))


def test_every_exported_layer_is_in_the_table():
    exported = {name for name in nn.layers.__all__ if isinstance(getattr(nn, name), type)}
    modules = {name for name in exported if issubclass(getattr(nn, name), nn.Module)}
    assert modules - NOT_LAYERS == {row.name.partition("-")[0] for row in TABLE}
    assert len({row.name for row in TABLE}) == len(TABLE)


@every_row
def test_eager_call_equals_the_jitted_plain_form(row):
    y, after = row.run(row.layer(), row.input())
    assert y.dtype == jnp.float32
    close((y, nn.state(after, nn.Buffer)), (expected(row)["y"], expected(row)["buffers"]))


@every_row
def test_other_seeds_and_later_calls_do_not_retrace(row):
    traces = []

    @jax.jit
    def step(layer, x):
        traces.append(None)
        return row.run(layer, x)[1]

    after = step.eval_shape(row.build(0), row.input())
    step.eval_shape(row.build(1), row.input())
    assert len(traces) == 1
    assert jax.tree.structure(after) == jax.tree.structure(row.build(0))
    chex.assert_trees_all_equal_shapes_and_dtypes(after, jax.eval_shape(row.build, 0))
    assert not any(leaf.weak_type for leaf in jax.tree.leaves((after, row.build(0))))


@every_row
def test_takes_any_batch_axes_and_vmaps_over_inputs_and_weights(row):
    layer, x = nn.eval_mode(row.layer()), row.input()

    @jax.jit
    def calls(layer, x):
        def call(layer, x):
            return row.run(layer, x)[0]

        # Each lane sees one example with no batch axis, and a layer of its own.
        ensemble = jax.tree.map(lambda leaf: jnp.stack([leaf] * len(x)), layer)
        return call(layer, x.reshape(2, 2, *row.shape)), jax.vmap(call)(ensemble, x)

    nested, mapped = calls(layer, x)
    close(np.reshape(nested, mapped.shape), mapped)
    assert nested.shape == (2, 2, *mapped.shape[1:])
    if not (row.mixes_batch or row.draws):
        assert mapped.shape == expected(row)["y"].shape


@every_row
def test_first_and_second_derivatives_match_finite_differences_in_float64(row):
    with jax.enable_x64():
        layer, other = (row.layer(seed, param_dtype=jnp.float64) for seed in (0, 1))
        start = nn.state(layer, nn.Param), row.input(dtype=np.float64)
        direction = nn.state(other, nn.Param), row.input(seed=2, dtype=np.float64)

        def loss(t):
            params, x = jax.tree.map(lambda a, b: a + t * b if a.dtype.kind == "f" else a, start, direction)
            y, _ = row.run(nn.with_state(layer, params), x)
            assert y.dtype == jnp.float64
            return scalar(y)

        # Forward over reverse: the tangent of the value is the jvp, and that of the gradient the curvature.
        derivatives = jax.jit(lambda t: jax.jvp(jax.value_and_grad(loss), (t,), (1.0,)))
        h = 1e-6
        ((_, grad), (jvp, second)), (above, _), (below, _) = jax.device_get(
            [derivatives(t) for t in (0.0, h, -h)]
        )
    slope, curvature = np.subtract(above, below) / (2 * h)
    np.testing.assert_allclose([grad, jvp, second], [slope, slope, curvature], rtol=1e-5, atol=1e-6)
    assert slope != 0


@every_row
def test_computes_in_bfloat16_and_keeps_float32_parameters(row):
    layer = row.layer(dtype=jnp.bfloat16)
    x = row.input(dtype=np.float32 if row.typed and nn.state(layer, nn.Param) else jnp.bfloat16)
    got = jax.jit(functools.partial(outcome, row))(layer, x)
    assert got["y"].dtype == jnp.bfloat16
    want = expected(row)["y"]
    np.testing.assert_allclose(np.float32(got["y"]), want, atol=0.05 * abs(want).max())
    assert all(param.dtype == jnp.float32 for param in nn.state(layer, nn.Param).values())
    assert all(np.isfinite(np.float32(grad)).all() for grad in jax.tree.leaves(got["grads"]))


@every_row
def test_follows_bfloat16_parameters_and_inputs(row):
    layer = jax.eval_shape(lambda: row.build(0, **({"param_dtype": jnp.bfloat16} if row.typed else {})))
    assert all(param.dtype == jnp.bfloat16 for param in nn.state(layer, nn.Param).values())
    y, _ = jax.eval_shape(row.run, layer, row.input(dtype=jnp.bfloat16))
    assert y.dtype == jnp.bfloat16


@every_row
def test_pickles(row):
    layer = row.layer()
    copy = pickle.loads(pickle.dumps(layer))
    assert jax.tree.structure(copy) == jax.tree.structure(layer)
    chex.assert_trees_all_equal(nn.state(copy), nn.state(layer))


def mesh_of(axis_type):
    return Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "model"), axis_types=(axis_type,) * 2)


def split_weights(mesh, layer):
    """Fully sharded on the first axis and tensor parallel on the last, where they divide. Depth stays whole."""
    placed = {}
    for entry in arrays(walk(layer)):
        shape = entry.value.shape[entry.stacked :]
        spec = [None] * len(shape)
        for axis, name in [(-1, "model"), (0, "data")]:
            if shape and shape[axis] % 2 == 0:
                spec[axis] = name
        placed[entry.path] = jax.device_put(
            entry.value, NamedSharding(mesh, P(*[None] * entry.stacked, *spec))
        )
    return nn.with_state(layer, placed)


@every_row
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_sharded_batch_and_weights_match_one_device(row, axis_type):
    mesh, layer, want = mesh_of(axis_type), row.layer(), expected(row)
    layer = split_weights(mesh, layer)
    with jax.set_mesh(mesh):
        got = jax.jit(functools.partial(outcome, row))(layer, jax.device_put(row.input(), P("data")))
    close(jax.device_get(got), want)
    if axis_type == AxisType.Explicit:
        assert got["y"].sharding.spec[0] == "data"


@every_row
def test_inside_shard_map_matches_one_device(row):
    # Each shard has its own batch statistics and masks, so those layers are compared in eval mode.
    local = row.mixes_batch or row.draws
    layer = nn.eval_mode(row.layer()) if local else row.layer()
    want = jax.jit(functools.partial(outcome, row))(layer, row.input()) if local else expected(row)
    specs = {"y": P("data"), "buffers": P(), "grads": P() if row.ids else (P(), P("data"))}
    mapped = jax.shard_map(
        functools.partial(outcome, row),
        mesh=mesh_of(AxisType.Auto),
        in_specs=(P(), P("data")),
        out_specs=specs,
    )
    close(*jax.device_get((jax.jit(mapped)(layer, row.input()), want)))
