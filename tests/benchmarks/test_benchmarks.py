"""The benchmarks run from end to end at tiny sizes. No test here depends on a time."""

import itertools
import shutil
from xml.etree import ElementTree

import jax
import numpy as np
import pytest

from benchmarks import (
    chart,
    first_step,
    harness,
    memory,
    overheads,
    publish,
    sides,
    spec,
    steps,
    targets,
    workloads,
)
from benchmarks.harness import Table
from benchmarks.sides.loop import Trainer

# The peers' own deprecations are no fault of the benchmarks.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

TINY = ["wide", "--size", "small", "--set", "batch=4", "width=4", "layers=1"]
CONV = [spec.Conv(4, 4, 3, stride=2, groups=4), spec.BatchNorm(4)]
EVERY_LAYER = {
    "images": (
        [spec.Residual([spec.MaxPool(3, 2, 1)], CONV), spec.ReLU(), spec.GlobalMean(), spec.Linear(4, 4)],
        (np.ones((2, 4, 4, 4), np.float32), np.zeros(2, np.int32)),
        36 + 8 + 20,
    ),
    "text": (
        [
            *[spec.Embedding(4, 4), spec.Positions(3, 4), spec.LSTM(4, 4), spec.GELU(), spec.Dropout(0.1)],
            *[spec.Stacked(spec.TransformerBlock(4, 2, 0.1), 2), spec.LayerNorm(4), spec.Linear(4, 4)],
        ],
        (np.ones((2, 3), np.int32), np.zeros((2, 3), np.int32)),
        16 + 12 + 144 + 2 * (8 + 80 + 8 + 80 + 68) + 8 + 20,
    ),
}


def check_without_compiling(loop, kind):
    model, batch, parameters = EVERY_LAYER[kind]

    def one_step():
        trainer = loop(spec.Workload(model, *batch))
        assert trainer.parameters == parameters
        assert trainer.step().shape == ()

    jax.eval_shape(one_step)


@pytest.mark.parametrize("name", ["nnlib", "flax", "equinox", "jax", "torch"])
@pytest.mark.parametrize("kind", EVERY_LAYER)
def test_each_library_builds_every_layer_with_the_same_parameters(name, kind):
    if not (loops := sides.loops([name])):
        pytest.skip(f"{name} cannot be imported")
    check_without_compiling(*loops.values(), kind)


def test_every_workload_has_a_label_for_each_example():
    for name, size in itertools.product(workloads.WORKLOADS, workloads.SIZES):
        model, x, y, _ = workloads.make(name, size)
        assert x.shape[: y.ndim] == y.shape and y.max() < model[-1].outputs


def test_steps_are_timed_saved_and_published(tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "RESULTS", tmp_path / "results")
    steps.main([*TINY, "--seconds", "0", "--matmul", "4", "--save", "--chart", str(tmp_path / "chart.svg")])
    _, (times, rates) = harness.load("steps")
    (row,) = times.rows.values()
    assert list(row) == list(sides.loops(steps.SIDES)) and len(rates.ratios("matmul")) == 1

    harness.report("unplaced", [Table("Something else", rows={"case": {"nnlib": [1.0]}})], save=True)
    page = shutil.copy(publish.DOCS / "performance.md", tmp_path / "performance.md")
    publish.publish(tmp_path)
    text = page.read_text("utf-8")
    assert times.markdown() in text and "Something else" in text and "Not measured." in text
    publish.publish(tmp_path)
    assert page.read_text("utf-8") == text


def test_sides_must_have_the_same_parameters_and_learn():
    def side(parameters, losses):
        return lambda workload: Trainer(lambda: next(losses), parameters)

    falling = side(3, itertools.count(0, -1))
    with pytest.raises(AssertionError, match="different numbers of parameters"):
        steps.train(None, {"a": falling, "b": side(4, itertools.count(0, -1))}, 0, 1, {})
    for stuck in [1.0, float("nan")]:
        with pytest.raises(AssertionError, match="b did not learn"):
            steps.train(None, {"a": falling, "b": side(3, itertools.repeat(stuck))}, 0, 1, {})


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["vgg"], "none of mlp"), (["mlp", "--set", "depth=3"], "mlp has no size 'depth', only batch")],
)
def test_a_wrong_selection_lists_the_choices(flags, message, capsys):
    with pytest.raises(SystemExit) as exit:
        steps.main(flags)
    assert message in capsys.readouterr().err + str(exit.value)


def test_planned_memory_holds_the_weights_and_both_moments():
    options = steps.selection("", [], ["nnlib"]).parse_args(TINY)
    (row,) = memory.measure(options)[0].rows.values()
    assert row["nnlib"][0] >= 3 * 4 * (20 + 50)


def test_overheads_are_measured(capsys, monkeypatch):
    monkeypatch.setattr(workloads, "make", lambda name, size: workloads.wide(batch=4, width=4, layers=1))
    overheads.main(["--only", "eager", "split", "--seconds", "0"])
    overheads.main(
        [
            "--only",
            "growth",
            "imports",
            "--sides",
            "nnlib",
            "--seconds",
            "0",
            "--modules",
            "1",
            "2",
            "3",
            "--imports",
            "1",
        ]
    )
    out = capsys.readouterr().out
    assert all(title in out for title in ["Eager forward call", "Split plus merge", "Growth", "Import time"])


def test_first_steps_compare_both_forms_with_flaxs_list():
    samples = {("nnlib", "list"): [4.0], ("nnlib", "stack"): [2.0], ("flax", "list"): [5.0]}
    table = first_step.tabulate(samples, layers=24)
    assert table.ratios("NNX, list") == {"list": 1.25, "Stack and fused_adamw": 2.5}
    lines = targets.markdown([table]).splitlines()[2:]
    assert ["missed" in line for line in lines] == [False, True]

    for library in filter(None, map(sides.load, ["nnlib", "flax"])):
        check_without_compiling(library.from_scratch, "text")


def test_the_chart_draws_gains_right_and_losses_left_of_equal_speed():
    rows = {"<gain>": {"nnlib": [1.0], "PyTorch": [4.0]}, "loss": {"nnlib": [2.0], "PyTorch": [1.0]}}
    svg = ElementTree.fromstring(chart.draw(Table("Step", against=steps.AGAINST, rows=rows)))
    _, (gain_x, gain), (loss_x, loss) = [
        (float(r.get("x")), float(r.get("width"))) for r in svg.findall("{*}rect")
    ]
    assert loss_x + loss == pytest.approx(gain_x, abs=0.2) and gain == pytest.approx(2 * loss, abs=0.2)
    assert {"<gain>", "4.00x", "0.50x"} <= set(svg.itertext())
