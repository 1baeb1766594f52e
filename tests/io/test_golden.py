"""Files of format version 1, which every release must open whole."""

import json

import jax
import numpy as np
import pytest
import safetensors

import nnlib as nn
from tests.io import golden_cases as golden
from tests.io.helpers import assert_identical
from tests.io.test_descriptions import CLASSES
from tests.layers.table import TABLE


def path_of(name):
    return golden.FOLDER / f"{name}.safetensors"


def assert_close(got, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), got, expected)


@pytest.mark.parametrize("name", ["layers", "models"])
def test_old_layers_compute_what_they_did(name):
    saved = nn.load(path_of(name))
    assert_close(golden.results(saved["cases"]), saved["results"])
    assert nn.read_metadata(path_of(name)) == {"holds": name}


def test_old_layers_fit_those_that_todays_constructors_make():
    saved = nn.load(path_of("layers"))["cases"]
    for row in (row for row in TABLE if row.name in saved):
        like = jax.eval_shape(lambda row=row: row.build(0))
        loaded = nn.load(path_of("layers"), like, at=f"cases.{row.name}.layer")
        assert_identical(nn.state(loaded), nn.state(saved[row.name]["layer"]))


def test_an_old_run_goes_on():
    run = nn.load(path_of("training"), jax.eval_shape(lambda: golden.run(0)) | {"epoch": 0}, at="run")
    assert (run["epoch"], int(run["opt"].count)) == (1, 1)
    ema = nn.load(path_of("training"), at="run.ema")
    opt, ema = golden.step(run["opt"], ema)
    assert_close(
        {"params": opt.params, "average": dict(ema.average)}, nn.load(path_of("training"), at="after_a_step")
    )
    assert_identical(nn.state(nn.load(path_of("training"), at="run.opt")), nn.state(run["opt"].model))


def test_old_values_and_dtypes_mean_what_they_did():
    assert_identical(nn.load(path_of("values"), classes=CLASSES), golden.values())


def test_every_built_in_module_is_in_a_golden_file():
    types = set()
    for path in golden.FOLDER.glob("*.safetensors"):
        with safetensors.safe_open(path, "numpy") as file:
            types |= {m["type"] for m in json.loads(file.metadata()["nnlib.description"])["modules"].values()}
    public = [getattr(package, name) for package in (nn, nn.models) for name in package.__all__]
    assert {
        f"nnlib.{x.__name__}" for x in public if isinstance(x, type) and issubclass(x, nn.Module)
    } <= types
