"""What `export` promises: names, free axes, verification, safe writes and clear refusals."""

import functools
import inspect
import subprocess
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from jax import lax
from jax.extend.core import Primitive

import nnlib as nn
from nnlib.onnx import ExportError, export, register, registry, write
from nnlib.onnx.__main__ import main
from nnlib.onnx.verify import compare
from tests.onnx.support import Exported, normal

X = normal(2, 4)


class Net(nn.Module):
    def __init__(self, dtype=jnp.float32):
        self.first = nn.Linear(4, 4, key=0, param_dtype=dtype)
        self.again = self.first
        self.gain = nn.Param(jnp.asarray(1.5, dtype))
        self.drop = nn.Dropout(0.5)

    def encode(self, features):
        return jnp.tanh(self.first(features))

    def __call__(self, x):
        return self.drop(self.again(self.encode(x))) * self.gain


@pytest.fixture(scope="module")
def net():
    return nn.eval_mode(Net())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture(autouse=True)
def _private_registry(monkeypatch):
    monkeypatch.setattr(registry, "_handlers", {name: dict(row) for name, row in registry._handlers.items()})


def test_weights_are_named_by_path_and_shared_ones_are_stored_once(net):
    stored = Exported(net, X).check().initialisers
    assert stored.keys() == {"first.weight", "first.bias", "gain"}
    np.testing.assert_array_equal(stored["first.weight"], net.first.weight)


def test_methods_partials_closures_and_jitted_models_keep_their_names(net):
    for fn in (
        net.encode,
        functools.partial(Net.encode, net),
        lambda features: net.encode(features),
        jax.jit(net.encode),
    ):
        exported = Exported(fn, X).check()
        assert (list(exported.report.inputs), set(exported.initialisers)) == (
            ["features"],
            {"first.weight", "first.bias"},
        )


def test_a_shared_convolution_is_stored_once_and_not_scaled():
    conv = nn.eval_mode(nn.Conv(2, 2, (3,), key=0))
    exported = Exported(lambda x: conv(conv(x) * 2) * 3, normal(1, 5, 2)).check()
    assert [name for name, x in exported.initialisers.items() if x.size == 12] == ["weight"]


class Pair(NamedTuple):
    mean: jax.Array
    spread: jax.Array


def test_pytrees_get_readable_names():
    def fn(batch, scale):
        image = batch["image"]
        return {
            "stats": Pair(image.mean(1), image.std(1)),
            "same": [image, image],
            "scale": scale,
            "none": None,
        }

    report = Exported(fn, {"image": X, "unused": [X]}, np.float32(2), shapes=["n, _", None]).check().report
    assert report.inputs == {
        "batch.image": "float32[n, 4]",
        "batch.unused.0": "float32[n, 4]",
        "scale": "float32[]",
    }
    assert list(report.outputs) == ["same.0", "same.1", "scale_1", "stats.mean", "stats.spread"]
    assert list(Exported(lambda x: (x + 1, x + 1, 1), X).check().report.outputs) == [
        "output.0",
        "output.1",
        "output.2",
    ]


def test_sizes_are_computed_at_run_time():
    def fn(x, y):
        n, m = x.shape
        loop = lax.fori_loop(0, n, lambda i, total: total + x[i].sum() / m, 0.0)
        branch = lax.switch(n % 3, [lambda: x, lambda: x * m, lambda: jnp.tril(x)])
        return (
            x.reshape(-1, 2),
            x.T.reshape(n, m),
            x[::2, 1:],
            x[-1],
            jnp.concatenate([x[0], y]),
            x.var(0),
            loop,
            branch,
        )

    exported = Exported(fn, X, normal(3), shapes=["n, 2*k", "t + 1"])
    exported.check().check(normal(3, 2), normal(5)).check(normal(1, 6), normal(2))


def test_loops_and_branches_nest_and_map():
    def collatz(n):
        def step(state):
            n, count = state
            return lax.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

        return lax.while_loop(lambda state: state[0] > 1, step, (n, 0))[1]

    exported = Exported(lambda n: (lax.map(collatz, n), jax.vmap(collatz)(n)), np.int32([6]), shapes="n")
    assert [y.tolist() for y in exported(np.int32([1, 6, 27]))] == [[0, 8, 111]] * 2
    assert {"Scan": 1, "Loop": 2, "If": 1}.items() <= exported.operators.items()


def test_everyday_numpy_functions():
    def fn(x):
        a, b = x
        searches = jnp.interp(a, jnp.sort(b), a), jnp.nonzero(x > 0, size=3), jnp.median(x), jnp.roll(x, 1, 1)
        return searches, jnp.diag(a), jnp.convolve(a, b), jnp.copysign(a, b), lax.associative_scan(jnp.add, a)

    Exported(fn, X).check()


def test_custom_derivatives_and_gradients_export():
    clipped = jax.custom_vjp(lambda x: jnp.sin(x))
    clipped.defvjp(lambda x: (jnp.sin(x), None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))
    Exported(lambda x: (clipped(x), jax.grad(lambda x: jnp.tanh(clipped(x) @ x.T).std())(x)), X).check()


def test_what_only_steers_jax_leaves_no_trace():
    def fn(x):
        jax.debug.print("{}", x.size)
        x = lax.optimization_barrier(lax.stop_gradient(jax.checkpoint(jnp.sin)(x)))
        return lax.platform_dependent(x, cpu=jnp.cos, default=jnp.tanh)

    assert Exported(fn, X).operators == {"Sin": 1, "Tanh": 1}


def test_jax_computes_constants_that_onnx_cannot():
    weight = jnp.asarray(normal(4, 4) + 3 * np.eye(4, dtype=np.float32))
    exported = Exported(
        lambda x: x @ jnp.linalg.inv(weight) + jax.random.uniform(jax.random.key(0), (1, 4)), X
    )
    assert exported.check().operators == {"Gemm": 1}


@pytest.mark.parametrize(
    ("fn", "operator"),
    [
        (jax.nn.softmax, "Softmax"),
        (jax.nn.log_softmax, "LogSoftmax"),
        (jax.nn.gelu, "Gelu"),
        (functools.partial(jax.nn.gelu, approximate=False), "Gelu"),
        (jax.nn.softplus, "Softplus"),
        (jax.nn.elu, "Elu"),
        (jax.nn.leaky_relu, "LeakyRelu"),
        (jax.nn.relu6, "Clip"),
        (
            lambda x: (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 0.1),
            "LayerNormalization",
        ),
    ],
)
def test_formulas_from_any_source_become_one_node(fn, operator):
    assert Exported(fn, X, shapes="n, _").check().operators == {operator: 1}


def test_near_misses_of_formulas_keep_their_meaning():
    @jax.jit
    def gelu(x):
        return 0.5 * x * (1 + lax.erf(x * 0.7))

    def fn(x):
        shifted = jnp.exp(x - x.max(1, keepdims=True))
        centred = x - x.mean(1, keepdims=True)
        unbiased = centred / jnp.sqrt(x.var(1, keepdims=True, ddof=1) + 0.1)
        by_row = centred * lax.rsqrt(jnp.square(centred).mean(1, keepdims=True) + 0.1) * x[0][:, None]
        return (
            gelu(x),
            shifted / shifted.sum(0, keepdims=True),
            shifted / shifted.sum(1)[None],
            unbiased,
            by_row,
        )

    assert not Exported(fn, normal(4, 4)).check().operators.keys() & {"Gelu", "Softmax"}


@pytest.mark.parametrize(("dtype", "stored"), [(jnp.bfloat16, "float32"), (jnp.float16, "float16")])
def test_half_precision(path, dtype, stored):
    report = export(nn.eval_mode(Net(dtype)), path, X.astype(dtype))
    assert (report.inputs, report.outputs) == ({"x": f"{stored}[2, 4]"}, {"output": f"{stored}[2, 4]"})


def test_double_precision(path):
    with jax.enable_x64():
        report = export(
            lambda x: jax.nn.softmax(x @ x.T)[x.argmax(1)], path, X.astype(np.float64), tolerance=1e-12
        )
    assert report.outputs == {"output": "float64[2, 2]"}


def test_jax_is_left_as_it_was(net, path):
    def snapshot():
        return [dict(vars(module)) for module in (jax, jnp, lax, jax.nn)], dict(jax.config.values)

    before = snapshot()
    export(net, path, X, shapes="n, _")
    assert snapshot() == before
    assert nn.kernels.dispatch.tuned_for(jax.default_backend())


def test_each_free_axis_is_verified_at_a_second_size(path):
    report = export(jnp.tanh, path, normal(4, 4), shapes="a, b")
    assert report.verified_sizes == [{"a": 4, "b": 4}, {"a": 5, "b": 6}]
    assert str(report).splitlines()[1:] == ["  in   x: float32[a, b]", "  out  output: float32[a, b]"]
    table = jnp.arange(4.0)
    report = export(lambda x: x + table[: x.shape[0]], path, normal(4), shapes="n", constraints=["n <= 4"])
    assert report.verified_sizes == [{"n": 4}, {"n": 3}]


@pytest.mark.parametrize("earlier", [None, b"an earlier export"])
def test_a_mismatch_at_the_second_size_writes_nothing(path, earlier):
    if earlier:
        path.write_bytes(earlier)
    with pytest.raises(ExportError, match=r"disagree on 'output' with \{'n': 3\}: .* against .* at \["):
        export(lambda x: -x if x.shape[0] == 3 else x, path, X, shapes="n, _")
    assert [file.read_bytes() for file in path.parent.iterdir()] == ([earlier] if earlier else [])


def test_comparison_sees_past_masks_and_nan():
    expected = np.float32([-1e30, -1e30, -1e30, np.nan, np.inf, 1.0])
    assert compare(expected.copy(), expected)[0] == 0
    assert compare(expected + np.float32(0.01), expected)[0] == pytest.approx(0.01, rel=1e-3)
    assert compare(np.nan_to_num(expected, posinf=np.inf), expected) == (np.inf, "0.0 against nan at [3]")


def test_a_graph_that_the_runtime_rejects_writes_nothing(path):
    register("sin")(lambda g, eqn, x: g.op("Sine", x, domain="com.example"))
    with pytest.raises(ExportError, match=r"(?s)onnxruntime cannot run.*verify=False"):
        export(jnp.sin, path, X)
    assert not path.exists()
    assert export(jnp.sin, path, X, verify=False).error is None


def test_large_models_use_external_data_and_replace_their_own(path, monkeypatch):
    monkeypatch.setattr(write, "LARGEST_INLINE", 1000)
    bystander = path.with_name("model.onnx.0123abcd.data")
    bystander.write_bytes(b"of another model")
    for seed in range(2):
        a, b = normal(4, 301, seed=seed), normal(301, 2, seed=seed)
        export(lambda x, a=a, b=b: jnp.tanh(x @ a) @ b, path, X)
        assert len(list(path.parent.iterdir())) == 3
        assert path.stat().st_size < 1000
        (y,) = onnxruntime.InferenceSession(path).run(None, {"x": X})
        np.testing.assert_allclose(y, np.tanh(X @ a) @ b, atol=1e-4)
    export(jnp.sin, path, X)
    assert set(path.parent.iterdir()) == {path, bystander}


def test_a_failed_write_keeps_the_earlier_export(path, monkeypatch):
    monkeypatch.setattr(write, "LARGEST_INLINE", 1000)
    weight = normal(4, 301)
    export(lambda x: x @ weight, path, X, verify=False)
    before, replacing = {file: file.read_bytes() for file in path.parent.iterdir()}, write.replacing

    def full_disk(target):
        if target == path:
            raise OSError("No space left on device")
        return replacing(target)

    monkeypatch.setattr(write, "replacing", full_disk)
    with pytest.raises(OSError, match="No space"):
        export(lambda x: x @ -weight, path, X, verify=False)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


def test_all_unsupported_primitives_are_reported_with_their_lines(path):
    def fn(x):
        a = jnp.linalg.cholesky(x)
        b = lax.scan(lambda c, row: (lax.nextafter(c, row), None), x[0], x)[0]
        c = jnp.linalg.cholesky(x + 1)
        return a, b, c, lax.bitcast_convert_type(x, jnp.int32)

    with pytest.raises(ExportError, match=r"nnlib\.onnx\.register") as caught:
        export(fn, path, normal(2, 2))
    line = inspect.getsourcelines(fn)[1]
    assert str(caught.value).splitlines()[1:-1] == [
        f"  {__file__}:{line + 1} (fn): cholesky",
        f"  {__file__}:{line + 2} (<lambda>): nextafter",
        f"  {__file__}:{line + 3} (fn): cholesky",
        f"  {__file__}:{line + 4} (fn): bitcast_convert_type (from float32 to int32)",
    ]
    assert not path.exists()


def test_users_add_handlers_by_primitive_and_opset():
    double = Primitive("double")
    double.def_abstract_eval(lambda x: x)
    register(double)(lambda g, eqn, x: g.call(lambda x: x + x, x))
    register("double", opset=21)(lambda g, eqn, x: g.op("Mul", x, 2))
    for opset, operator in ((20, "Add"), (22, "Mul")):
        exported = Exported(double.bind, X, opset=opset)
        assert exported.operators == {operator: 1}
        np.testing.assert_array_equal(exported(X)[0], 2 * X)


def test_users_lower_a_jitted_function_whole(path):
    @jax.jit
    def determinant(x):
        return jnp.linalg.det(x)

    register(determinant)(lambda g, eqn, x: g.op("Det", x))
    assert export(lambda x: determinant(x) + 1, path, normal(4, 4)).operators == {"Det": 1, "Add": 1}
    register(determinant)(lambda g, eqn, x: x)
    with pytest.raises(ExportError, match=r"its handler gave float32\[4, 4\] for float32\[\]"):
        export(determinant, path, normal(4, 4))


def test_training_mode_is_refused_with_the_fix(net, path):
    with pytest.raises(ExportError, match=r"Net is in training mode. Export nn.eval_mode\(model\)"):
        export(nn.train_mode(net), path, X)
    partly = nn.train_mode(net, nn.Dropout)
    for fn in (partly.encode, lambda x: partly(x)):
        with pytest.raises(ExportError, match="Dropout at 'drop' is in training mode"):
            export(fn, path, X)


@pytest.mark.parametrize(
    ("fn", "inputs", "options", "message"),
    [
        (jnp.sin, [X], {"shapes": ["a", "b"]}, "one entry for each of the 1 example inputs"),
        (jnp.sin, [X], {"shapes": ["a, b, c"]}, "does not fit inputs of shapes"),
        (jnp.sin, [X], {"shapes": ["a"]}, "does not fit"),
        (jnp.sin, [X], {"shapes": ["a; b"]}, "does not fit inputs of shapes"),
        (jnp.sin, [X], {"shapes": ["a, a"]}, "Axes of one name need one size"),
        (jnp.sin, [X], {"shapes": ["a*b, _"]}, "No input axis gives the size of 'a', 'b'"),
        (jnp.sin, [X], {"shapes": "a, _", "constraints": ["a >= 3"]}, "break the constraint"),
        (jnp.sin, [X], {"shapes": "a, _", "constraints": ["b >= 3"]}, "names 'b', which is no free axis"),
        (jnp.sin, [X], {"constraints": "a >= 3"}, "takes a list"),
        (lambda x: x if x.shape[0] > 5 else -x, [X], {"shapes": "a, _"}, r"State its range"),
        (jnp.sin, ["text"], {}, "The input 'x' is str"),
        (jnp.sin, [X.astype(np.complex64)], {}, "The input 'x' is complex64"),
        (lambda x: jnp.fft.fft(x).real, [X], {}, "on complex64, fft, real"),
        (jnp.sin, [X], {"opset": 9}, "from 18 to 23"),
        (jnp.sin, [X], {"tolerance": float("nan")}, "at least 0"),
        (X, [X], {}, "a model, a method or a function"),
    ],
)
def test_bad_arguments_are_refused(path, fn, inputs, options, message):
    with pytest.raises(ExportError, match=message):
        export(fn, path, *inputs, **options)


def test_a_symbolic_size_used_as_a_number_gets_a_hint(path):
    with pytest.raises(TypeError, match="The sizes n are symbols during the export"):
        export(lambda x: sum(x[i] for i in range(x.shape[0])), path, X, shapes="n, _")


def test_a_decoding_step_passes_its_cache_in_and_out():
    layer = nn.with_cache(nn.eval_mode(nn.MultiHeadAttention(4, 2, key=0, causal=True)), (), 3)

    def step(cache, x):
        y, after = nn.apply(nn.with_state(layer, cache), x)
        return y, nn.state(after, nn.Buffer)

    cache = nn.state(layer, nn.Buffer)
    exported = Exported(step, cache, X[:1])
    _, *after = exported(cache, X[:1])
    exported.check(dict(zip(sorted(cache), after, strict=True)), X[1:])


def test_bad_paths_are_refused(tmp_path):
    with pytest.raises(ExportError, match="is not a file"):
        export(jnp.sin, tmp_path, X)
    with pytest.raises(ExportError, match="The path comes second"):
        export(jnp.sin, X, tmp_path / "model.onnx")


def test_the_shell_exports_a_checkpoint(path, capsys):
    model = nn.Sequential(nn.Embedding(5, 4, key=0), nn.Dropout(0.5), nn.Linear(4, 4, key=0), jax.nn.relu)
    nn.save(checkpoint := path.with_suffix(".safetensors"), model)
    main([str(checkpoint), str(path), "--input", "batch, time=3:int32"])
    assert "out  output: float32[batch, time, 4]" in capsys.readouterr().out
    (y,) = onnxruntime.InferenceSession(path).run(None, {"x": (ids := np.int32([[4, 0]]))})
    np.testing.assert_allclose(y, jax.jit(nn.eval_mode(model))(ids), atol=1e-5)


def test_a_fresh_process_exports_a_saved_language_model(path):
    shapes = jax.eval_shape(
        lambda: nn.models.GPT2(20, features=8, depth=1, num_heads=2, max_length=16, key=0)
    )
    nn.save(checkpoint := path.with_suffix(".safetensors"), jax.tree.map(lambda x: normal(*x.shape), shapes))
    command = [sys.executable, "-m", "nnlib.onnx", checkpoint, path, "--input", "batch, time:int32"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "output: float32[batch, time, 20]" in result.stdout, result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["net", "out", "--input", "batch, 4"], "nnlib.onnx.export"),
        (["absent", "out", "--input", "4"], "absent"),
        (["net", "net", "--input", "4"], "would overwrite the checkpoint"),
        (["net", "out", "--input", "4 x 4"], "is not like 'batch, 28, 28, 1'"),
        (["net", "out", "--input", "99999, 99999"], "Make an axis free"),
    ],
)
def test_the_shell_fails_briefly(net, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    nn.save("net", net)
    with pytest.raises(SystemExit) as caught:
        main(arguments)
    assert caught.value.code
    assert message in capsys.readouterr().err
    assert [file.name for file in tmp_path.iterdir()] == ["net"]


def test_the_extra_is_imported_on_use_and_named_if_missing():
    code = "import sys, nnlib; assert 'onnx_ir' not in sys.modules; sys.modules['onnx_ir'] = None; import nnlib.onnx"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stderr.endswith("needs more packages. Run: pip install onnx-ir\n")
