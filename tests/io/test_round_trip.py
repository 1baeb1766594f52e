import dataclasses
import json
import os
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import nnlib as nn
from nnlib.io.dtypes import BY_NAME
from tests.io.helpers import Dense, Holder, abstract, assert_identical


def every_bit_pattern(dtype, shape):
    """Random bits, so NaNs with payloads and subnormals too."""
    raw = np.random.default_rng(0).integers(0, 256, (*shape, dtype.itemsize), np.uint8)
    return raw & np.uint8(1 if dtype == np.bool_ else 2 ** min(jax.dtypes.itemsize_bits(dtype), 8) - 1)


def test_every_dtype_and_odd_shape_comes_back_bit_for_bit(file):
    assert {"bool", "bfloat16", "int4", "float8_e3m4", "complex128", "uint64"} < BY_NAME.keys()
    hosts = {
        f"{name}{shape}": every_bit_pattern(dtype, shape).view(dtype).reshape(shape)
        for name, dtype in BY_NAME.items()
        for shape in [(), (0, 3), (5, 7)]
    }
    with jax.enable_x64():
        no_cpu = ("float6", "complex32", "bcomplex32")
        on_device = {name: jax.device_put(x) for name, x in hosts.items() if not name.startswith(no_cpu)}
        tree = {"jax": on_device, "numpy": hosts}
        nn.save(file, tree)
        assert_identical(nn.load(file), tree)
        assert_identical(nn.load(file, tree), tree)
    with safetensors.safe_open(file, "numpy") as other:
        assert len(other.keys()) == len(on_device) + len(hosts)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_typed_keys_keep_their_generator(file, impl):
    key = jax.random.key(5, impl=impl)
    model = Holder(key=key, keys=jax.random.split(key, 3), legacy=jax.random.PRNGKey(1))
    nn.save(file, model)
    assert_identical(nn.load(file, abstract(model)), model)
    assert_identical(nn.load(file, classes=[Holder]), model)


def test_strided_arrays_are_saved_in_row_major_order(file):
    x = np.arange(24.0).reshape(4, 6)
    tree = {"t": x.T, "step": x[::2, ::-3], "broadcast": np.broadcast_to(x[0], (2, 6)), "column": x[:, 0]}
    nn.save(file, tree)
    assert_identical(nn.load(file), tree)
    assert_identical(safetensors.numpy.load_file(file), tree)


def test_wide_values_are_never_narrowed_in_silence(file):
    with jax.enable_x64():
        nn.save(file, {"n": jax.device_put(np.int64(2**40))})
    with pytest.raises(ValueError, match=r"'n' is int64, which JAX would narrow"):
        nn.load(file)
    assert nn.load(file, {"n": np.zeros((), np.int64)})["n"] == 2**40


def test_other_tools_read_our_files_and_we_read_theirs(file):
    model = Holder(layers=[Dense(0), Dense(1)], table={"a": Dense(2)})
    nn.save(file, model, metadata={"note": "</script> é"})
    theirs = safetensors.numpy.load_file(file)
    assert_identical(theirs, nn.state(model))
    with safetensors.safe_open(file, "numpy") as other:
        assert other.metadata()["nnlib.version"] == "1"
        assert json.loads(other.metadata()["nnlib.metadata"]) == {"note": "</script> é"}
    safetensors.numpy.save_file(theirs, file, metadata={"format": "np"})
    assert_identical(nn.load(file, abstract(model)), model)
    assert nn.read_metadata(file) == {"format": "np"}
    with pytest.raises(
        ValueError, match=r"no description, so pass a model as `like`.*not written by nn.save"
    ):
        nn.load(file)


def test_metadata_is_json_and_takes_array_scalars(file):
    nn.save(file, {}, metadata={"loss": jnp.float32(0.5), "sizes": (np.int64(1), 2), "best": float("inf")})
    assert nn.read_metadata(file) == {"loss": 0.5, "sizes": [1, 2], "best": float("inf")}
    with pytest.raises(TypeError, match=r"metadata\['labels'\] is a dict, which JSON cannot hold"):
        nn.save(file, {}, metadata={"labels": {0: "cat"}})
    with pytest.raises(TypeError, match="`metadata` is a dict, but got a str"):
        nn.save(file, {}, metadata="note")


@dataclasses.dataclass
class Settings:
    rate: float


def test_plain_leaves_beside_the_model_are_restored(file):
    state = np.random.default_rng(3).bit_generator.state  # holds 128-bit integers
    tree = {"net": Dense(0), "epoch": 7, "best": 0.1, "data": state, "settings": Settings(0.5), "f": print}
    nn.save(file, tree)
    blank = np.random.default_rng(0).bit_generator.state
    like = {"net": Dense(1), "epoch": 0, "best": 0, "data": blank, "settings": Settings(1.0), "f": print}
    assert_identical(nn.load(file, like), tree)
    assert_identical(nn.load(file, classes=[Holder, Dense, Settings, print]), tree)


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        (lambda: {"rng": np.random.default_rng(0)}, r"Cannot save 'rng': it is a Generator"),
        (lambda: {"keys": nn.Keys(0)}, "Cannot save 'keys'"),
        (lambda: {"box": Settings(np.ones(2))}, "Cannot save 'box.rate': it hides an array"),
        (lambda: abstract(Dense(0)), "'weight', which is abstract"),
        (lambda: jax.tree.map(lambda _: None, Dense(0)), "'weight' is None, where an array belongs"),
        (lambda: {"words": np.array(["a"])}, "'words'.* is not one of JAX's dtypes"),
        (lambda: {"m": np.ma.array([1.0])}, "'m' with its mask"),
        (lambda: {"__metadata__": np.ones(1)}, "reserves the path"),
        (lambda: {"a.b": np.ones(1), "a": {"b": np.ones(1)}}, "Two arrays have the path 'a.b'"),
        (lambda: {"a.b": 1, "a": {"b": 2}}, "Two values have the path 'a.b'"),
    ],
)
def test_what_cannot_be_saved_is_refused_before_anything_is_written(file, tree, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nn.save(file, tree())
    assert not list(file.parent.iterdir())


def test_misuse_is_named(file):
    with pytest.raises(TypeError, match="path comes first"):
        nn.save(Dense(0), file)
    with pytest.raises(TypeError, match="path comes first"):
        nn.load(Dense(0), file)
    with pytest.raises(TypeError, match="'weight' is traced"):
        jax.eval_shape(lambda model: nn.save(file, model), Dense(0))
    model = Dense(0)
    model.weight.delete()
    with pytest.raises(ValueError, match="'weight', which was donated"):
        nn.save(file, model)
    nn.save(file, Dense(1))
    assert_identical(nn.load(file, model), Dense(1))


def test_a_shared_module_is_stored_once_and_stays_shared(file):
    shared = Dense(0)
    model = Holder(encoder=Holder(table=shared), decoder=[shared])
    nn.save(file, model)
    assert sorted(safetensors.numpy.load_file(file)) == ["encoder.table.bias", "encoder.table.weight"]
    for loaded in nn.load(file, abstract(model)), nn.load(file, classes=[Holder, Dense]):
        assert loaded.encoder.table is loaded.decoder[0]
        assert_identical(loaded, model)
    assert_identical(nn.load(file, Dense(1), at="decoder.0"), shared)
    assert_identical(nn.load(file, classes=[Holder, Dense], at="decoder.0"), shared)


def test_files_load_across_a_redefined_class(file):
    def define():
        class Net(nn.Module):
            def __init__(self, seed):
                self.layer = Dense(seed)

        return Net

    old, new = define(), define()
    for writer, reader in (old, new), (new, old):
        nn.save(file, writer(0))
        assert_identical(nn.load(file, reader(1)), reader(0))
        assert_identical(nn.load(file, classes=[reader, Dense]), reader(0))


def placed(model, count):
    mesh = Mesh(np.array(jax.devices()[:count]), ("x",))
    return jax.tree.map(lambda x: jax.device_put(x, NamedSharding(mesh, P("x") if x.ndim else P())), model)


def test_a_file_saved_on_eight_devices_loads_on_one_and_on_two(file):
    model = Holder(layer=Dense(0, 8, 16), key=jax.random.key(0), keys=jax.random.split(jax.random.key(1), 8))
    nn.save(file, model)
    plain = file.read_bytes()
    nn.save(file, placed(model, 8))
    assert file.read_bytes() == plain
    for like in model, placed(model, 2):
        loaded = nn.load(file, like)
        assert_identical(loaded, model)
        for got, wanted in zip(jax.tree.leaves(loaded), jax.tree.leaves(like), strict=True):
            assert got.sharding.is_equivalent_to(wanted.sharding, got.ndim)
            assert got.committed == wanted.committed


def test_an_abstract_like_places_arrays_on_the_current_mesh(file):
    model = Dense(0, 8, 16)
    nn.save(file, model)
    with jax.set_mesh(jax.make_mesh((2,), ("x",))):
        loaded = nn.load(file, jax.eval_shape(lambda: jax.reshard(Dense(1, 8, 16), P("x"))))
    assert loaded.weight.addressable_shards[0].data.shape == (4, 16)
    assert_identical(loaded, model)


def test_a_load_reads_into_the_memory_that_the_model_keeps(file):
    model = Holder(layers=[Dense(seed, 512, 512) for seed in range(4)])
    nn.save(file, model)
    tracemalloc.start()
    try:
        loaded = nn.load(file, abstract(model))
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 4 * 2**20 < kept <= peak < 4.4 * 2**20
    file.write_bytes(bytes(file.stat().st_size))
    assert_identical(loaded, model)


def test_large_tensors_load_where_the_system_has_no_positioned_read(file, monkeypatch):
    model = Holder(layers=[Dense(seed, 512, 300) for seed in range(3)])
    nn.save(file, model)
    monkeypatch.delattr(os, "preadv")
    assert_identical(nn.load(file, model), model)


leaves = st.builds(
    lambda shape, dtype: np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype),
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from(["float32", "int8", "bool", "float16", "complex64"]),
) | st.one_of(st.integers(), st.text(), st.booleans(), st.binary(), st.floats(allow_nan=False), st.none())
names = st.text(st.characters(exclude_characters=".", codec="utf-8"), min_size=1, max_size=4)


@given(
    st.recursive(leaves, lambda x: st.lists(x) | st.tuples(x, x) | st.dictionaries(names, x), max_leaves=8)
)
def test_any_pytree_comes_back(tmp_path_factory, tree):
    file = tmp_path_factory.getbasetemp() / "any.safetensors"
    nn.save(file, tree)
    assert_identical(nn.load(file), tree)
    assert len(safetensors.numpy.load_file(file)) == len(nn.state(tree))
