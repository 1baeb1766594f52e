import argparse
import collections
import copy
import dataclasses
import enum
import functools
import logging
import pathlib
import pickle
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnlib as nn
from tests.parts import Box, Dense, short_error


@dataclasses.dataclass
class Config:
    scale: float = 2.0
    sizes: list = dataclasses.field(default_factory=lambda: [1, 2])


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 2.0


class Plain:
    def __init__(self):
        self.scale = 2.0

    def times(self, x):
        return x * self.scale


class Defaults:
    scale = 2.0


class AttrDict(dict):
    def __init__(self):
        super().__init__(scale=2.0)
        self.__dict__ = self


def structure(value):
    return jax.tree.structure(Box(value=value))


CONFIGS = [
    Config,
    Slotted,
    Plain,
    Defaults,
    AttrDict,
    lambda: argparse.Namespace(scale=2.0),
    lambda: types.SimpleNamespace(scale=2.0),
]


@pytest.mark.parametrize("make", CONFIGS)
def test_editing_a_config_never_parts_eager_from_jit(make):
    config = make()
    model = Box(config=config, act=lambda x: x * config.scale)
    assert structure(config) == structure(make())
    config.scale = 5.0
    with short_error(TypeError, r"read-only.*nn\.replace"):
        model.config.scale = 7.0
    assert model.config.scale == model.act(1) == 2.0
    assert isinstance(model.config, type(config))
    assert structure(config) != structure(model.config) == structure(make())
    assert structure(pickle.loads(pickle.dumps(Box(c=model.config))).c) == structure(make())
    editable = copy.deepcopy(model.config)
    editable.scale = 3.0
    assert nn.replace(model, {"config": editable}).config.scale == 3.0


def test_a_snapshot_acts_as_the_original_at_every_depth():
    model = Box(config={"inner": Config(), "tags": {"a"}})
    assert model.config == {"inner": Config(), "tags": {"a"}}
    assert dataclasses.asdict(model.config["inner"]) == {"scale": 2.0, "sizes": [1, 2]}
    assert dataclasses.replace(model.config["inner"], scale=1.0).scale == 1.0
    with short_error(TypeError, "read-only"):
        model.config["inner"].sizes.append(3)


@pytest.mark.parametrize("wrap", [lambda v: v, lambda v: (v,)])
def test_one_jitted_function_tells_int_from_float_from_bool(wrap):
    read = jax.jit(lambda m: jnp.asarray(m.value))
    assert [read(Box(value=wrap(v))).dtype for v in (1, 1.0, True)] == [jnp.int32, jnp.float32, jnp.bool_]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda v: {"k": v},
        lambda v: {v: 0},
        lambda v: {v},
        Config,
        lambda v: lambda: v,
        lambda v: [Dense(0), v],
    ],
)
def test_values_compare_by_type_and_value_at_any_depth(wrap):
    values = [1, 1.0, True, np.float32(1), 0.0, -0.0, "1", None]
    assert len({structure(wrap(v)) for v in values + values}) == len(values)


def test_nan_equals_nan():
    assert structure((float("nan"), np.float32("nan"))) == structure((float("nan"), np.float32("nan")))


def test_objects_that_are_values_already_stay_themselves():
    class Missing: ...

    for value in [
        Missing(),
        object(),
        enum.Enum("E", "a").a,
        logging.getLogger("x"),
        jnp.float32,
        jax.nn.relu,
        len,
    ]:
        assert Box(value=value).value is value
    for value in [
        pathlib.Path("a"),
        np.dtype("f4"),
        slice(1, None),
        jax.sharding.PartitionSpec("x"),
        range(2),
    ]:
        assert Box(value=value).value == value


def test_five_seeds_give_one_treedef_and_one_trace():
    def make(seed, slope=0.1):
        init = jax.nn.initializers.normal(0.02)
        return Box(
            fc=Dense(seed), act=lambda x: jnp.maximum(x, slope * x), init=init, f=functools.partial(max, 1)
        )

    traces = []
    call = jax.jit(lambda m: (traces.append(1), m.act(m.fc.bias))[1])
    for seed in range(5):
        call(make(seed))
    assert len(traces) == 1
    assert jax.tree.structure(make(0)) != jax.tree.structure(make(0, slope=0.2))


@pytest.mark.parametrize(
    "attribute", ["lambda x: outer(x)", "outer", "lambda x: [helper(v) for v in [x]][0]"]
)
def test_redefining_a_helper_gives_the_new_result(attribute):
    names, call = {"Box": Box, "__name__": "cell"}, jax.jit(lambda m: m.act(1.0))
    exec(f"def outer(x): return helper(x)\ndef make(): return Box(act={attribute})", names)
    for factor in (2, 3):
        exec(f"def helper(x): return x * {factor}", names)
        assert call(names["make"]()) == factor


def test_a_closure_keeps_the_values_that_it_had_at_construction():
    models = [Box(act=lambda x: x * scale) for scale in (2, 3)]  # noqa: B023
    assert [m.act(1) for m in models] == [jax.jit(lambda m: m.act(1))(m) for m in models] == [2, 3]


def test_a_function_may_call_itself():
    def power(n):
        return 1 if n == 0 else 2 * power(n - 1)

    assert Box(f=power).f(3) == 8


def test_a_bound_method_keeps_its_object_as_it_was():
    plain = Plain()
    model = Box(act=plain.times)
    plain.scale = 5.0
    assert model.act(1) == 2.0


@pytest.mark.parametrize(
    "hide",
    [
        lambda x: lambda: x,
        lambda x: lambda y=x: y,
        lambda x: functools.partial(max, x),
        lambda x: functools.partial(max, key=[x]),
        lambda x: Config(sizes=[x]),
        lambda x: argparse.Namespace(inner=Config(scale=x)),
        lambda x: types.MethodType(Plain.times, x),
        lambda x: jax.jit(lambda: x),
        lambda x: jax.vmap(lambda y: x),
        lambda x: [Dense(1), lambda: x],
        lambda x: types.MappingProxyType({"a": x}),
        lambda x: type("Row", (tuple,), {})([x]),
        lambda x: x.__call__ if callable(x) else x.dot,
    ],
)
@pytest.mark.parametrize("hidden", [np.ones(2), jnp.arange(2), Dense(0)], ids=["numpy", "jax", "module"])
def test_an_array_or_module_hidden_in_a_static_value_is_an_error(hide, hidden):
    with short_error(TypeError, r"Box\.value.* hides (an array|a Dense module).*attribute"):
        Box(value=hide(hidden))


def test_a_global_module_is_hidden_too_but_an_attribute_of_that_name_is_not():
    names = {"layer": Dense(0)}
    with short_error(TypeError, "global 'layer'"):
        Box(value=eval("lambda x: layer(x)", names))
    assert Box(value=eval("lambda x: x.layer", names)).value(Box(layer=1)) == 1


def test_a_value_that_cannot_be_compared_is_refused():
    for value in [collections.deque(), map(Dense, [0]), {"a": Dense(0)}.values(), np.random.default_rng(0)]:
        with short_error(TypeError, rf"Box\.value is a {type(value).__name__}"):
            Box(value=value)
    with short_error(TypeError, "hides a Dense"):
        Box(value={Dense(0): 1})
    with short_error(TypeError, r"Box\.keys is an nn\.Keys stream.*next_key"):
        Box(keys=nn.Keys(0))
