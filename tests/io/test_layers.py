"""The saved-layout contract, over the table of layers."""

import jax
import pytest
import safetensors.numpy

import nnlib as nn
from nnlib.io.names import Registry, name_of
from tests.io.golden_cases import filled
from tests.io.helpers import assert_identical
from tests.layers.table import TABLE


@pytest.mark.parametrize("row", TABLE, ids=lambda row: row.name)
def test_a_layer_is_saved_under_its_paths_and_loads_with_nothing_listed(file, row):
    layer = filled(lambda: row.build(0, **({"dtype": jax.numpy.bfloat16} if row.typed else {})))
    nn.save(file, layer)
    assert_identical(safetensors.numpy.load_file(file), nn.state(layer))
    assert_identical(nn.load(file), layer)


def test_each_built_in_class_has_a_name_of_its_own():
    public = [getattr(nn, name) for name in nn.layers.__all__] + [
        getattr(nn.models, name) for name in nn.models.__all__
    ]
    for cls in (x for x in public if isinstance(x, type)):
        assert name_of(cls) == f"nnlib.{cls.__name__}"
        assert Registry([]).find(name_of(cls)) is cls
