"""Redefinition, autoreload, completion and display, in a real IPython kernel."""

import os
import textwrap
from pathlib import Path

import pytest

import nnlib as nn

manager = pytest.importorskip("jupyter_client.manager")
pytest.importorskip("ipykernel")
pytestmark = pytest.mark.notebook

BLOCK = """
import jax.numpy as jnp
import nnlib as nn
{extra}
def scale(x):
    return {scale} * x

class Block(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.weight = nn.Param(jnp.full(1, value))

    def __call__(self, x):
        return scale(x) * self.weight + {shift}
"""


class Kernel:
    def __init__(self, process, client, folder):
        self.process, self.client, self.folder = process, client, folder

    def run(self, code):
        """Run a cell, and return its result in each format."""
        messages = []
        reply = self.client.execute_interactive(
            textwrap.dedent(code), output_hook=messages.append, timeout=600
        )["content"]
        assert reply["status"] == "ok", "\n".join(reply["traceback"])
        errors = [m["content"]["text"] for m in messages if m["content"].get("name") == "stderr"]
        assert not [text for text in errors if "Traceback" in text]
        return next((m["content"]["data"] for m in messages if m["msg_type"] == "execute_result"), None)

    def complete(self, code):
        return {
            m.rpartition(".")[2]
            for m in self.client.complete(code, reply=True, timeout=600)["content"]["matches"]
        }

    def write(self, name, source):
        file = self.folder / name
        later = file.stat().st_mtime + 5 if file.exists() else None
        file.write_text(source)
        if later:
            os.utime(file, (later, later))


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    env = os.environ | {
        "PYTHONPATH": str(Path(nn.__file__).parents[1]),
        "IPYTHONDIR": str(folder / "ipython"),
    }
    process, client = manager.start_new_kernel(cwd=str(folder), env=env)
    try:
        kernel = Kernel(process, client, folder)
        kernel.run("""
            import jax, jax.numpy as jnp, optax
            import nnlib as nn
            %load_ext autoreload
            %autoreload 2
            x = jnp.ones(1)
            call = jax.jit(lambda model, x: model(x))
            def loss_fn(model, x):
                return model(x).sum()
        """)
        yield kernel
    finally:
        client.stop_channels()
        process.shutdown_kernel(now=True)


def test_old_and_new_instances_work_after_a_class_is_redefined(kernel):
    kernel.run(BLOCK.format(extra="", scale=1, shift=0) + "old = Block(2.0); assert call(old, x) == 2")
    kernel.run(BLOCK.format(extra="", scale=1, shift=10) + "new = Block(3.0)")
    kernel.run("""
        assert (old(x), call(old, x), new(x), call(new, x)) == (2, 2, 13, 13)
        assert "another definition" in repr(nn.diff(old, new))
        nn.save("old.safetensors", old), nn.save("new.safetensors", new)
        assert nn.load("old.safetensors", new)(x) == nn.load("old.safetensors", classes=[Block])(x) == 12
        assert nn.load("new.safetensors", old)(x) == 3
    """)


@pytest.mark.parametrize(
    ("name", "extra"), [("patched", ""), ("reloaded", "if True:\n    pass")], ids=["in place", "whole file"]
)
def test_autoreload_reaches_old_instances_and_cached_traces(kernel, name, extra):
    kernel.write(f"{name}.py", BLOCK.format(extra="", scale=1, shift=0))
    kernel.run(f"import {name} as source")
    kernel.run("""
        Before = source.Block
        old = source.Block(2.0)
        stack = nn.Stack([source.Block(2.0), source.Block(2.0)])
        assert (call(old, x), stack(x)) == (2, 4)
        opt = nn.Optimizer(old, optax.sgd(0.1))
        assert nn.fit(opt, loss_fn, [x])[1]["loss"] == 2
        nn.save("opt.safetensors", opt)
    """)
    kernel.write(f"{name}.py", BLOCK.format(extra=extra, scale=1, shift=10))
    kernel.run(f"""
        assert (source.Block is not Before) == {bool(extra)}
        new = source.Block(3.0)
        assert (old(x), call(old, x), stack(x), call(new, x)) == (12, 12, 34, 13)
        assert isinstance(old, source.Block) and list(nn.modules(stack, source.Block)) == ["layers"]
        jax.lax.scan(lambda model, _: (model, None), old, length=2)
        jax.tree.map(jnp.add, old, jax.grad(loss_fn)(old, x))
        assert nn.fit(opt.with_model(old), loss_fn, [x])[1]["loss"] == 12
        assert nn.load("opt.safetensors", nn.Optimizer(new, optax.sgd(0.1))).model(x) == 12
        nn.save("old.safetensors", old)
        assert nn.load("old.safetensors", classes=[source.Block])(x) == 12
    """)
    kernel.write(f"{name}.py", BLOCK.format(extra=extra + "\n" + extra, scale=5, shift=10))
    kernel.run("assert (old(x), call(old, x), call(new, x)) == (20, 20, 25)")


def test_a_cell_that_edits_no_model_keeps_the_traces(kernel):
    kernel.run("""
        traces = []
        class Counted(nn.Module):
            def __call__(self, x):
                traces.append(1)
                return x
        call(Counted(), x)
    """)
    kernel.run("def loss_fn(model, x): return model(x).mean()")
    kernel.run("call(Counted(), x); assert len(traces) == 1")


@pytest.mark.parametrize("jedi", [True, False])
def test_tab_completion_finds_attributes_and_public_names(kernel, jedi):
    kernel.run(f"""
        %config Completer.use_jedi = {jedi}
        model = nn.MLP(2, 3, 1, key=0)
    """)
    assert {"layers", "training"} <= kernel.complete("model.")
    assert {"weight", "bias"} <= kernel.complete("model.layers[0].")
    if jedi:  # IPython's own completer reads no property
        kernel.run("opt = nn.Optimizer(model, optax.sgd(0.1))")
        assert "layers" in kernel.complete("opt.model.")
    assert {"summary", "Linear", "Module"} <= kernel.complete("nn.")


def test_models_and_tables_show_as_html_and_as_text(kernel):
    model = kernel.run("nn.Linear(2, 3, key=0)")
    assert "treescope" in model["text/html"] and "float32[2,3]" in model["text/plain"]
    assert "treescope" in kernel.run("nn.Optimizer(nn.Linear(2, 3, key=0), optax.sgd(0.1))")["text/html"]
    for code in ["nn.summary(nn.Linear(2, 3, key=0))", "nn.diff(nn.Dropout(0.1), nn.Dropout(0.2))"]:
        table = kernel.run(code)
        assert "<table" in table["text/html"] and table["text/plain"].startswith("Path")


def test_the_stop_button_makes_fit_return_its_work(kernel):
    def stop_once_it_runs(message):
        if "running" in message["content"].get("text", ""):
            kernel.process.interrupt_kernel()

    code = """
        def forever():
            yield from [x] * 100
            print("running", flush=True)
            while True:
                yield x
        opt, history = nn.fit(nn.Optimizer(nn.Linear(1, 1, key=0), optax.sgd(0.1)), loss_fn, forever())
    """
    kernel.client.execute_interactive(textwrap.dedent(code), output_hook=stop_once_it_runs, timeout=600)
    kernel.run("assert history.interrupted and opt.count == len(history['loss']) >= 100")
