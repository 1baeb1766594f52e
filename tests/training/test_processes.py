import socket
import subprocess
import sys
from pathlib import Path

SCRIPT = """
import sys, jax, numpy as np, optax
import nnlib as nn

index, address = int(sys.argv[1]), sys.argv[2]
jax.distributed.initialize(address, 2, index, coordinator_bind_address=address, cluster_detection_method="deactivate")

class Point(nn.Module):
    def __init__(self):
        self.at = nn.Param(np.zeros(2, np.float32))

mesh = jax.make_mesh((2,), ("data",))
with jax.set_mesh(mesh):
    first = nn.Optimizer(jax.jit(lambda: nn.shard(Point(), {"at": jax.P("data")}))(), optax.sgd(0.5))
    target = jax.make_array_from_process_local_data(jax.NamedSharding(mesh, jax.P("data")), np.float32([2 * index]))
    opt, history = nn.fit(first, lambda point, x: ((point.at - x) ** 2).mean(), [target], 4, progress=False)
    assert history["loss"].tolist() == [2, 0.5, 0.125, 0.03125]
    assert (first.count, opt.count) == (0, 4)
"""


def test_two_processes_fit_one_sharded_model():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    root = Path(__file__).parents[2]
    processes = [subprocess.Popen([sys.executable, "-c", SCRIPT, index, address], cwd=root) for index in "01"]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
            process.wait()
