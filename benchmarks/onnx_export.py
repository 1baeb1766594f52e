"""Export to ONNX: time and graph size beside jax2onnx, and onnxruntime's latency beside PyTorch's export.

    python -m benchmarks.onnx_export [--only first|export|latency] [--models resnet ...] [--save]

It needs the `onnx` extra. A peer that is not installed (jax2onnx with Flax, or PyTorch) is left out.
"""

import contextlib
import functools
import gc
import io
import multiprocessing
import tempfile
from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import numpy as np

import nnlib as nn
from benchmarks import workloads
from benchmarks.harness import Table, arguments, optional, report, time_calls, time_sides
from benchmarks.sides import with_nnlib
from benchmarks.spec import Workload

MODELS: dict[str, tuple[str, Callable[[], Workload]]] = {
    "mlp": ("MLP, 32 x 784", lambda: workloads.mlp(32, 784, 256)),
    "resnet": ("ResNet-18, one 224 x 224 image", lambda: workloads.resnet(1, 224, 64)),
    "depthwise": ("depthwise CNN, one 128 x 128 image", lambda: workloads.depthwise(1, 128, 32, 6)),
    "transformer": (
        "transformer, 4 x 256, 128 tokens",
        lambda: workloads.transformer(1, 128, 256, 4, 4, 4096),
    ),
    "lstm": ("LSTM, 256 wide, 8 x 64 tokens", lambda: workloads.lstm(8, 64, 256, 96)),
    "gpt2": ("GPT-2's shape, 128 tokens", lambda: workloads.transformer(1, 128, 768, 12, 12, 50257)),
    "stack": ("transformer in a Stack", lambda: workloads.transformer(1, 128, 256, 4, 4, 4096, stacked=True)),
}
DEFAULT_MODELS = ["resnet", "mlp", "depthwise", "transformer", "lstm"]
ROUNDS = 5
AGAINST = {"jax2onnx": ["jax2onnx"]}


def randomised(model: Any) -> Any:
    """Trained weights are not zeros and ones, which an exporter could drop or merge."""
    rng = np.random.default_rng(0)

    def fill(path: Any, leaf: Any) -> Any:
        if leaf.dtype != np.float32:
            return leaf
        low = 1 if "var" in jax.tree_util.keystr(path) else 0
        return jax.device_put(low + 0.05 * (rng.random(leaf.shape, np.float32) - 0.5))

    return jax.tree.map_with_path(fill, model)


def nnlib_exporter(workload: Workload, verify: bool = False) -> Callable[[Path], Any]:
    model = nn.eval_mode(randomised(jax.eval_shape(lambda: with_nnlib.build(workload.model, nn.Keys(0)))))
    return lambda path: nn.onnx.export(model, path, workload.x, shapes="batch, ...", verify=verify)


def scan_cell(cell: Any, x: jax.Array) -> jax.Array:
    zeros = jax.numpy.zeros((x.shape[0], cell.hidden_features))
    return jax.lax.scan(lambda state, row: cell(state, row), (zeros, zeros), x.swapaxes(0, 1))[1].swapaxes(
        0, 1
    )


def jax2onnx_exporter(workload: Workload) -> Callable[[Path], Any]:
    from flax import nnx

    from benchmarks.sides import with_flax

    model = randomised(with_flax.make(workload))
    model.eval()
    for i, layer in enumerate(model.layers):
        if isinstance(layer, nnx.RNN):  # jax2onnx fails on nnx.RNN itself
            model.layers[i] = functools.partial(scan_cell, layer.cell)
    inputs = [jax.ShapeDtypeStruct(("batch", *workload.x.shape[1:]), workload.x.dtype)]
    return lambda path: import_module("jax2onnx").to_onnx(
        model, inputs, return_mode="file", output_path=str(path)
    )


def exporter(side: str, name: str) -> Callable[[Path], Any]:
    """A call that imports the side's exporter and writes a model, which is built by then."""
    workload = MODELS[name][1]()
    return (
        jax2onnx_exporter(workload)
        if side == "jax2onnx"
        else nnlib_exporter(workload, side == "nnlib, verified")
    )


def first_export(side: str, name: str, path: Path) -> float:
    return time_calls(functools.partial(exporter(side, name), path))


def export_with_torch(workload: Workload, path: Path) -> np.ndarray:
    """Write PyTorch's export, and return the input in its layout."""
    import torch

    from benchmarks.sides import with_torch

    x = np.ascontiguousarray(workload.x.transpose(0, 3, 1, 2)) if workload.x.ndim == 4 else workload.x
    model = with_torch.build(workload.model).eval()
    for parameter in model.parameters():
        parameter.data.uniform_(-0.025, 0.025)
    example = torch.from_numpy(np.concatenate([x, x]))  # PyTorch would fix an axis of size 1
    shapes = [{0: torch.export.Dim.DYNAMIC}]
    with contextlib.redirect_stderr(io.StringIO()):
        torch.onnx.export(model, (example,), path, dynamic_shapes=shapes, external_data=False, verbose=False)
    return x


def export_sides() -> list[str]:
    return ["nnlib", "nnlib, verified"] + (
        ["jax2onnx"] if find_spec("jax2onnx") and optional("flax.nnx") else []
    )


def first_table(names: list[str], folder: Path) -> Iterator[Table]:
    sides = export_sides()
    first = Table(
        "First export to ONNX in a process",
        "From the model to the file with a free batch axis, the exporter's imports included. jax2onnx gets the same "
        "model in Flax NNX. It verifies nothing, so the ratio is without verification.",
        AGAINST,
    )
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
        times = {side: [fresh.apply(first_export, (side, names[0], folder / "first.onnx"))] for side in sides}
    first.rows[MODELS[names[0]][0]] = times
    yield first


def export_tables(names: list[str], folder: Path) -> Iterator[Table]:
    import onnx_ir

    sides = export_sides()
    later = Table(
        "Later exports to ONNX",
        "As a first export, but in a warm process with JAX's caches cleared.",
        AGAINST,
    )
    nodes = Table("Nodes in the exported graph", "Subgraphs are included.", AGAINST, unit="nodes")
    for name in names:
        title, paths = MODELS[name][0], {side: folder / f"{side}.onnx" for side in sides}
        calls = {side: functools.partial(exporter(side, name), paths[side]) for side in sides}
        later.rows[title] = {side: [] for side in sides}
        for turn in range(ROUNDS):
            for side in sides:
                if turn == 0 and name == names[0]:
                    calls[side]()
                if turn == 0 or side != "nnlib, verified":  # verification compiles, which is slow and steady
                    jax.clear_caches()
                    gc.collect()
                    later.rows[title][side].append(time_calls(calls[side]))
        graphs = {side: onnx_ir.load(paths[side]).graph for side in sides if side != "nnlib, verified"}
        nodes.rows[title] = {side: [len(list(graph.all_nodes()))] for side, graph in graphs.items()}
    yield from (later, nodes)


def runner(path: Path, x: np.ndarray) -> Callable[[], Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry(
        "session.force_spinning_stop", "1"
    )  # or idle threads slow the other side
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return functools.partial(session.run, None, {session.get_inputs()[0].name: x})


def latency_table(names: list[str], folder: Path) -> Iterator[Table]:
    table = Table(
        "Latency of the exported model",
        "One call in onnxruntime on the CPU, beside torch.onnx.export of the same model. Both have a free batch axis.",
        {"PyTorch": ["PyTorch"]},
    )
    has_peer = optional("torch")
    for name in names:
        title, workload = MODELS[name][0], MODELS[name][1]()
        nnlib_exporter(workload)(folder / "ours.onnx")
        sides = {"nnlib": runner(folder / "ours.onnx", workload.x)}
        if has_peer:
            sides["PyTorch"] = runner(
                folder / "torch.onnx", export_with_torch(workload, folder / "torch.onnx")
            )
        table.rows[title] = time_sides(sides, seconds=0.5, rounds=9)
    yield table


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--only", choices=["first", "export", "latency"])
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=DEFAULT_MODELS)
    args = parser.parse_args()
    parts = {"first": first_table, "export": export_tables, "latency": latency_table}
    with tempfile.TemporaryDirectory() as folder:
        for part in [args.only] if args.only else parts:
            report(f"onnx_{part}", parts[part](args.models, Path(folder)), save=args.save)


if __name__ == "__main__":
    main()
