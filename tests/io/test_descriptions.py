import argparse
import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import json
import pathlib
import sys
import types
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nnlib as nn
from nnlib.io import limits
from tests.io.helpers import Dense, Holder, abstract, assert_identical


class Colour(enum.Enum):
    RED = 1


class Pair(NamedTuple):
    first: Any
    second: Any


@dataclasses.dataclass
class Settings:
    width: int
    sizes: list


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Moments:
    mean: Any
    name: str = dataclasses.field(metadata={"static": True})


def double(x):
    return 2 * x


CLASSES = [Holder, Dense, Colour, Pair, Settings, Moments, double]


def every_value():
    """A model with each type of value that a description holds. The golden files hold one too."""
    shared = Dense(0)
    ones = functools.partial(np.ones, dtype=np.float32)
    return Holder(
        atoms=(None, True, 1, 1.0, -0.0, 2**80, "é\n", b"\x00", 1 - 2j, ..., pathlib.Path("a/b")),
        odd_floats=[float("nan"), float("inf"), -float("inf")],
        scalars=(np.float32(0.1), np.int64(-3), np.bool_(True)),
        dtypes=(jnp.bfloat16, np.float32, np.dtype("int8"), float),
        sets=frozenset({1, "a"}),
        spans=(slice(1, None), range(0, 6, 2)),
        table={"z": 1, 2: "b", (1, 2): [], Colour.RED: {}},
        ordered=collections.OrderedDict(b=1, a=2),
        enums=(Colour.RED, jax.lax.Precision.HIGHEST),
        spec=jax.sharding.PartitionSpec(None, ("a", "b"), "c"),
        records=(Settings(3, [1]), argparse.Namespace(a=1), types.SimpleNamespace(b=Pair(1, 2))),
        functions=(jax.nn.relu, jnp.tanh, double, nn.LayerNorm, functools.partial(jax.nn.elu, alpha=0.5)),
        mixed={"z": shared, "a": [nn.Buffer(ones(2)), None, 0.5], "pair": Pair(nn.Frozen(ones(1)), shared)},
        moments=Moments(nn.Buffer(ones(3)), "m"),
        count=np.arange(3, dtype=np.int32),
        bare=nn.eval_mode(nn.Module()),
    )


def rebuilt(model, classes=CLASSES):
    return nn.from_config(json.dumps(nn.to_config(model), allow_nan=False), classes)


def assert_same_architecture(a, b):
    assert jax.tree.flatten(abstract(a)) == jax.tree.flatten(abstract(b))


def test_every_type_of_value_comes_back(file):
    model = every_value()
    assert_same_architecture(rebuilt(model), model)
    assert all(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(rebuilt(model)))
    nn.save(file, model)
    assert_identical(nn.load(file, classes=iter(CLASSES)), model)


def test_it_stays_true_after_surgery():
    model = nn.Sequential(Dense(0), nn.Dropout(0.1), Dense(1), jax.nn.gelu)
    model = nn.replace(model, {"layers.0.bias": None, "layers.1.rate": 0.3, "layers.2": Dense(2, 3, 9)})
    model = nn.eval_mode(nn.freeze(model, "layers.2.weight"), nn.Dropout)
    assert_same_architecture(rebuilt(model), model)


def test_a_tool_that_sorts_the_keys_changes_no_meaning(file):
    model = every_value()
    nn.save(file, model)
    loaded = nn.load(file, nn.from_config(json.dumps(nn.to_config(model), sort_keys=True), CLASSES))
    assert list(loaded.mixed) == ["z", "a", "pair"]
    assert loaded.mixed["z"] is loaded.mixed["pair"].second
    assert_identical(nn.state(loaded), nn.state(model))


def test_jax_activations_and_their_aliases_need_no_listing():
    model = nn.Sequential(
        jax.nn.swish, jax.nn.hard_swish, jax.nn.tanh, jax.nn.sigmoid, jax.nn.softmax, jnp.sin
    )
    assert_same_architecture(rebuilt(model, []), model)


@pytest.mark.parametrize("value", [lambda x: x, jax.jit(double), object(), collections.defaultdict(int)])
def test_a_model_that_cannot_be_described_still_saves_and_says_why(file, value):
    model = Holder(blocks=[Holder(layer=Dense(0), act=value)])
    with pytest.raises(ValueError, match=r"Cannot describe 'blocks.0.act': it is a"):
        nn.to_config(model)
    nn.save(file, model)
    assert_identical(nn.load(file, abstract(model)), model)
    with pytest.raises(ValueError, match=r"pass a model as `like`. Cannot describe 'blocks.0.act'"):
        nn.load(file, classes=CLASSES)


def test_an_unlisted_class_is_named_with_the_fix(file):
    nn.save(file, Holder(layer=Dense(0)))
    with pytest.raises(ValueError, match=r"model.safetensors.* at 'layer'.*helpers.Dense.*classes=\[Dense\]"):
        nn.load(file, classes=[Holder])
    with pytest.raises(TypeError, match=r"such as classes=\[Net\]"):
        nn.load(file, classes=Holder)
    with pytest.raises(TypeError, match="classes and functions, but got a Dense"):
        nn.load(file, classes=[Dense(0)])


def a_class(name, module):
    return type(nn.Module)(name, (nn.Module,), {"__module__": module})


def test_classes_may_move_and_be_renamed_but_are_never_confused():
    one, two, moved = a_class("Block", "one"), a_class("Block", "two"), a_class("Block", "moved")
    assert type(rebuilt(one(), [moved])) is moved
    assert type(rebuilt(one(), {"Block": Holder})) is Holder
    both = [one(), two()]
    assert [type(m) for m in rebuilt(both, [two, one])] == [one, two]
    assert [type(m) for m in rebuilt(both, {"one.Block": moved, "two.Block": two})] == [moved, two]
    for model, classes in (both, [one]), (both, [moved]), (moved(), [one, two]):
        with pytest.raises(ValueError, match="more than one thing is called 'Block'"):
            rebuilt(model, classes)


def test_two_definitions_under_one_name_are_not_taken_for_one():
    with pytest.raises(ValueError, match=r"Cannot describe '1': it uses a second definition of one.Block"):
        nn.to_config([a_class("Block", "one")(), a_class("Block", "one")()])


def test_a_dataclass_that_gained_a_field_needs_a_default():
    gained = dataclasses.make_dataclass("Settings", ["width", "sizes", "depth"])
    with pytest.raises(ValueError, match=r"no \['depth'\] for Settings. Give those fields defaults"):
        rebuilt(Settings(1, []), [gained])
    gained = dataclasses.make_dataclass("Settings", ["width", "sizes", ("depth", int, 2)])
    assert rebuilt(Settings(1, []), [gained]) == gained(1, [], 2)


def test_a_users_class_and_a_built_in_of_one_name_stay_apart():
    mine = a_class("Dropout", "mine")
    assert [type(m) for m in rebuilt([mine(), nn.Dropout(0.1)], [mine])] == [mine, nn.Dropout]
    with pytest.raises(ValueError, match=r"it needs 'mine.Dropout'"):
        rebuilt(mine(), [nn.Dropout])


def config_of(tree, **modules):
    modules = {k: {"type": "nnlib.Module", "attributes": {"training": True, **v}} for k, v in modules.items()}
    return {"version": 1, "tree": tree, "modules": modules}


ARRAY = {"array": "jax", "dtype": "float32", "shape": [1]}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (config_of({"named": "this.s"}), "it needs 'this.s'"),
        (config_of({"named": "builtins.eval"}), "it needs 'builtins.eval'"),
        (config_of({"named": "jax.numpy.load"}), "it needs 'jax.numpy.load'"),
        (config_of({"named": "nnlib.save"}), "this nnlib has no 'nnlib.save'"),
        (config_of({"record": "nnlib.Linear", "attributes": {}}), "Linear is not a dataclass"),
        (config_of({"record": "jax.nn.relu", "attributes": {}}), "not a class"),
        (config_of({"enum": "jax.lax.Precision", "member": "__class__"}), "not an enum with the member"),
        (config_of({"dtype": "object"}), "no dtype 'object'"),
        (config_of({**ARRAY, "shape": [2**60]}), "unknown or malformed"),
        (config_of({"module": "a"}, a={"__class__": 1}), "'__class__' is reserved"),
        (config_of({"module": "a"}, a={"w": ARRAY}), "'w' is not a Param, a Buffer or Frozen"),
        (config_of({"module": "a"}, a={"b": {"module": "a"}}), "at 'b': a module holds itself"),
        (config_of({"module": "a"}), "the module 'a' needs a `type`"),
        (config_of({"list": [{"module": "a"}] * 2}, a={}), "no module holds both"),
        (config_of({"dict": [[{"module": "a"}, 1]]}, a={}), "a module is used as a key"),
        ({"version": 2}, "version 2.*Upgrade nnlib"),
        ({"model_type": "gpt2"}, "Pass what nn.to_config gave"),
        ("net.json", "not plain JSON at line 1, column 1"),
        ("[" * 500_000, "nested too deeply"),
    ],
    ids=lambda x: x[:30] if isinstance(x, str) else "",
)
def test_a_bad_description_is_refused_and_imports_nothing(config, message):
    with pytest.raises(ValueError, match=message):
        nn.from_config(config)
    assert "this" not in sys.modules


def test_no_constructor_runs(monkeypatch):
    config = nn.to_config(Holder(layer=Dense(0), settings=Settings(1, [])))
    for cls in Holder, Dense, Settings:
        monkeypatch.setattr(cls, "__init__", None)
    assert nn.from_config(config, CLASSES).settings.width == 1


def chain(length, *names):
    links = {f"m{i}": {name: {"module": f"m{i + 1}"} for name in names} for i in range(length)}
    return config_of({"module": "m0"}, **links, **{f"m{length}": {}})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (lambda: chain(5000, "a"), "nested more than 64 deep"),
        (lambda: chain(40, "a", "b"), "more than 1,000,000 values, counting a shared one once per path"),
        (lambda: chain(12, "a" * 10_000, "b"), "paths have more than 100,000,000 characters"),
        (lambda: config_of({"list": [0] * 1_000_001}), "more than 1,000,000 values"),
        (lambda: {**config_of(None), "modules": dict.fromkeys(range(100_001))}, "more than 100,000 modules"),
    ],
)
def test_size_and_nesting_are_limited(config, message):
    with pytest.raises(ValueError, match=message):
        nn.from_config(config())


def test_depth_is_counted_through_a_shared_module():
    config = chain(40, "a")
    deep = functools.reduce(lambda node, _: {"list": [node]}, range(40), {"module": "m0"})
    with pytest.raises(ValueError, match="nested more than 64 deep"):
        nn.from_config({**config, "tree": {"list": [{"module": "m0"}, deep]}})


def test_what_is_written_is_within_the_limits_of_the_reader(monkeypatch):
    model = every_value()
    config = nn.to_config(model)

    def passes(call):
        with contextlib.suppress(ValueError):
            return call() is not None
        return False

    outcomes = set()
    for most in range(90, 130):
        monkeypatch.setattr(limits, "MAX_VALUES", most)
        outcomes.add((passes(lambda: nn.to_config(model)), passes(lambda: nn.from_config(config, CLASSES))))
    assert outcomes == {(False, False), (True, True)}


def places(node):
    """Every `(container, key)` of some JSON."""
    keys = list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    return [place for key in keys for place in [(node, key), *places(node[key])]]


@functools.cache
def sample_text():
    return json.dumps(nn.to_config(every_value()))


@settings(max_examples=400)
@given(st.randoms(use_true_random=True))
def test_a_mutated_description_gives_a_model_or_a_short_value_error(random):
    config = json.loads(sample_text())
    spots = places(config)
    keys = [key for _, key in spots if isinstance(key, str)]
    parts = [node[key] for node, key in spots] + [-1, 2**70, 1e400, "", "key:rbg", "x" * 10_000, [], {}]
    for node, key in random.sample(spots, random.randint(1, 2)):
        with contextlib.suppress(LookupError):
            match random.randrange(4):
                case 0:
                    del node[key]
                case 1 if isinstance(node, dict):
                    node[random.choice(keys)] = node.pop(key)
                case _:
                    node[key] = copy.deepcopy(random.choice(parts))
    try:
        model = nn.from_config(config, CLASSES)
    except ValueError as error:
        assert str(error).startswith("Cannot read the description")
        assert len(str(error)) < 1000
    else:
        jax.tree.map(lambda x: x, model)
        repr(model)
