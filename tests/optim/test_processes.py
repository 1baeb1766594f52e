"""Sharded checkpoints, on other meshes and between real processes."""

import os
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import nnlib as nn
from nnlib.optim.named import to_arrays
from tests.optim.common import assert_close, bowl, normal, train
from tests.optim.test_sharding import AUTO, EXPLICIT, on_mesh

pytest.importorskip("orbax.checkpoint")


class Odd(nn.Module):
    def __init__(self, seed):
        self.a = self.b = nn.Linear(8, 8, key=seed, param_dtype=jnp.bfloat16)
        self.empty, self.flag = nn.Buffer(np.zeros((0, 2), "f")), jnp.array(True)
        self.key, self.table = jax.random.key(seed), nn.Param(normal(seed, 8, 4))


def build(model, spec):
    return nn.Optimizer(nn.shard(model, {("*.weight", "table"): spec}), nn.fused_adam(0.1), rng=0)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("sharded") / "step-2", Odd(0)
    with on_mesh(EXPLICIT, data=8):
        opt, _ = train(build(model, P("data")), bowl, 2)
        nn.save_sharded(folder, {"opt": opt, "epoch": 3, "order": np.arange(3)})
    return folder, opt


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_a_checkpoint_is_restored_on_another_mesh(saved, kind):
    folder, opt = saved
    model = jax.eval_shape(lambda: Odd(1))
    with on_mesh(kind, x=2, y=2):
        make = lambda model: build(model, P("x", "y"))  # noqa: E731
        like = make(model) if kind == AUTO else jax.eval_shape(make, model)
        loaded = nn.load_sharded(folder, {"opt": like, "epoch": 0, "order": np.zeros(3, int)})
        arrays = to_arrays(loaded["opt"])
        step = jax.jit(lambda opt: opt.step(bowl)[0])
        assert step(step(loaded["opt"])).count == 4
        assert step._cache_size() == 1
    assert (loaded["epoch"], loaded["order"].tolist()) == (3, [0, 1, 2])
    assert_close(arrays, to_arrays(opt), tol=0)
    assert arrays["opt_state.mu.a.weight"].addressable_shards[0].data.shape == (4, 4)


def test_the_model_alone_is_restored_on_one_device(saved):
    folder, opt = saved
    model = nn.load_sharded(folder, {"opt": Odd(1), "epoch": 0, "order": np.zeros(3, int)})["opt"]
    assert model.a is model.b
    assert len(model.table.sharding.device_set) == 1
    assert_close(model, opt.model, tol=0)


def test_misuse_is_named_and_loses_nothing(saved, tmp_path):
    folder, opt = saved
    files = sorted(folder.rglob("*"))
    with pytest.raises(FileExistsError, match="Use a new folder"):
        nn.save_sharded(folder, opt)
    assert sorted(folder.rglob("*")) == files
    with pytest.raises(
        ValueError, match=r"(?s)does not fit.*missing \(2\): opt.weight, opt.bias.*extra.*epoch"
    ):
        nn.load_sharded(folder, {"opt": nn.Linear(8, 8, key=0)})
    with on_mesh(AUTO, x=2), pytest.raises(ValueError, match="hides a placement on Auto axes"):
        nn.load_sharded(folder, {"opt": jax.eval_shape(lambda: Odd(0)), "epoch": 0, "order": np.arange(3)})
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(FileNotFoundError, match=r"not a folder that nn\.save_sharded wrote"):
            nn.load_sharded(path, opt)
    with pytest.raises(ValueError, match="'w', which is abstract"):
        nn.save_sharded(tmp_path / "new", {"w": jax.ShapeDtypeStruct((), "float32")})
    with pytest.raises(TypeError, match="'names', which is a set"):
        nn.save_sharded(tmp_path / "new", {"names": {"a"}})
    with pytest.raises(TypeError, match="path comes first"):
        nn.save_sharded(opt, tmp_path / "new")


def run(processes, devices, *arguments):
    """Start Python with these arguments in each process, on loopback. Returns what the first printed."""
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    env |= {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(devices),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    with socket.create_server(("127.0.0.1", 0)) as free:
        cluster = ["--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--processes", str(processes)]
    started = [
        subprocess.Popen(
            [
                sys.executable,
                *map(str, arguments),
                *([*cluster, "--process-id", str(i)] if processes > 1 else []),
            ],
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for i in range(processes)
    ]
    try:
        outputs = [process.communicate(timeout=600)[0] for process in started]
    finally:
        for process in started:
            process.kill()
    assert not any(process.returncode for process in started), outputs
    return outputs[0]


def losses(text):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+)", text)}


def test_two_processes_train_and_save_and_one_goes_on_with_the_same_losses(tmp_path, capsys):
    from nnlib.demo.distributed import main

    first = losses(run(2, 2, "-m", "nnlib.demo.distributed", "--steps", 3, "--checkpoints", tmp_path))
    main(["--steps", "6", "--checkpoints", str(tmp_path)])
    second = losses(capsys.readouterr().out)
    main(["--steps", "6"])
    unbroken = losses(capsys.readouterr().out)
    assert (list(first), list(second)) == ([1, 2, 3], [4, 5, 6])
    assert first | second == pytest.approx(unbroken, abs=1e-4)
    assert unbroken[6] < unbroken[1] - 0.3
