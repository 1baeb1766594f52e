import abc
import collections
import copy
import dataclasses
import functools
import gc
import inspect
import pickle
import typing
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnlib as nn
from tests.parts import Box, Counter, Dense, assert_close, normal, short_error

Pair = collections.namedtuple("Pair", "left right")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Record:
    array: jax.Array
    scale: float


def kinds(tree):
    return {path: kind for kind in (nn.Param, nn.Buffer, nn.Frozen) for path in nn.state(tree, kind)}


def test_module_has_no_public_name_but_training():
    assert [name for name in dir(nn.Module) if not name.startswith("_")] == ["training"]


def test_marks_give_bare_arrays_at_once_also_in_containers():
    class Model(nn.Module):
        def __init__(self):
            self.w = nn.Param(np.ones(2, "float32"))
            self.ws = []
            self.ws.append(nn.Param(jnp.ones(3)))
            self.stats = nn.Buffer({"mean": 0.0, "pair": Pair(jnp.ones(1), jnp.ones(1))})
            assert isinstance(self.w, jax.Array)
            assert isinstance(self.ws[0], jax.Array)
            self.steps, self.mask, self.key = jnp.arange(2), np.ones(2, bool), jax.random.key(0)
            self.fixed = nn.Frozen(jnp.ones(1))

    model = Model()
    buffers = ["stats.mean", "stats.pair.left", "stats.pair.right", "steps", "mask", "key"]
    assert kinds(model) == {"w": nn.Param, "ws.0": nn.Param, "fixed": nn.Frozen} | dict.fromkeys(
        buffers, nn.Buffer
    )
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(model))


def test_one_array_may_start_a_parameter_and_a_buffer():
    x = jnp.ones(2)
    assert kinds(Box(w=nn.Param(x), w0=nn.Buffer(x))) == {"w": nn.Param, "w0": nn.Buffer}


def test_a_mark_is_used_up():
    x = jnp.ones(2)
    Box(w=nn.Buffer(x))
    with short_error(TypeError, r"Box\.items\.1 is a floating array.*nn\.Param.*nn\.Buffer"):
        Box(items=[1, x])


@pytest.mark.parametrize(
    ("value", "match"), [(Dense(0), "got Dense"), ("a", "got str"), (np.arange(2), "floating")]
)
def test_param_refuses_what_cannot_be_trained(value, match):
    with short_error(TypeError, match):
        nn.Param(value)


def test_key_paths_are_attributes():
    model = Box(blocks=[jax.nn.relu, {"fc": Dense(0)}])
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(model)]
    assert paths == [".blocks[1]['fc'].weight", ".blocks[1]['fc'].bias"]


def test_a_module_freezes_when_the_outermost_constructor_returns():
    class Child(Dense):
        def __init__(self):
            super().__init__(0)
            self.extra = 1

    model = Box(child=Child())
    with short_error(AttributeError, r"frozen.*nn\.replace\(model, \{'child\.extra'"):
        model.child.extra = 2
    with short_error(AttributeError, "'weight' of Child at 'child'"):
        del model.child.weight
    with short_error(AttributeError, r"nn\.eval_mode"):
        model.training = False
    assert model.child.extra == 1


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: m.layers.append(1),
        lambda m: m.layers.__setitem__(0, 1),
        lambda m: m.heads.pop("b"),
        lambda m: m.heads["a"].clear(),
        lambda m: m.sizes.sort(),
        lambda m: setattr(m.record, "scale", 3.0),
    ],
)
def test_containers_are_read_only_before_and_after_a_round_trip(edit):
    record = Record(nn.Param(jnp.ones(1)), 2.0)
    model = Box(layers=[Dense(0)], heads={"b": Dense(1), "a": [Dense(2)]}, sizes=[2, 1], record=record)
    for version in (model, jax.tree.map(lambda x: x, model), pickle.loads(pickle.dumps(model))):
        assert jax.tree.structure(version) == jax.tree.structure(model)
        with short_error(TypeError, r"read-only.*nn\.replace"):
            edit(version)


def test_the_callers_list_is_not_the_modules():
    layers = [Dense(0)]
    model = Box(layers=layers)
    layers.append(Dense(1))
    assert len(model.layers) == 1


def test_dicts_keep_their_order_under_jit():
    model = Box(heads={"z": Dense(0), 3: Dense(1), "a": "text"})
    assert list(jax.jit(lambda m: m)(model).heads) == ["z", 3, "a"]


@pytest.mark.parametrize("leaf", [None, "label", (2, 3), jax.sharding.PartitionSpec("x"), object()])
def test_unflatten_takes_any_leaves_and_runs_no_user_code(leaf):
    class Once(nn.Module):
        def __init__(self, shared):
            self.layers = [shared, jax.nn.relu, shared]
            self.w = nn.Param(jnp.ones(1))

    model = Once(Dense(0))
    Once.__init__ = Once.__setattr__ = None
    mapped = jax.tree.map(lambda _: leaf, model)
    assert mapped.w is leaf
    assert mapped.layers[0] is mapped.layers[2]
    assert mapped.layers[1] is jax.nn.relu
    assert "Once" in repr(mapped)


def test_static_values_pass_jit_scan_and_optax():
    model = Box(fc=Dense(0), act=jax.nn.relu, name="net", flag=True, drop=nn.Dropout(0.1))
    assert jax.jit(lambda m: m)(model).name == "net"
    carried, _ = jax.lax.scan(lambda m, _: (m, None), model, length=2)
    assert carried.flag is True
    assert optax.adam(1e-3).init(model)[0].mu.drop.rate == 0.1


def test_modules_are_functions_to_jax():
    layer, x = Dense(0), normal(2)
    assert_close(jax.jit(layer)(x), layer(x))

    class Cell(nn.Module):
        def __call__(self, carry, x):
            return carry + x, carry

    assert jax.lax.scan(Cell(), 0.0, jnp.ones(3))[0] == 3


def test_sharing_survives_every_round_trip():
    shared = Dense(0)
    model = Box(encoder=Box(embed=shared), decoder=Box(layers=[Box(embed=shared)]))
    assert len(jax.tree.leaves(model)) == len(jax.tree.leaves(model.decoder)) == 2
    copies = [jax.jit(lambda m: m), copy.deepcopy, nn.clone, nn.eval_mode, lambda m: nn.merge(*nn.split(m))]
    for version in [make(model) for make in copies]:
        assert version.encoder.embed is version.decoder.layers[0].embed
        assert len(jax.tree.leaves(version.decoder)) == 2


def test_a_shared_layer_gets_the_summed_gradient():
    shared, x = Dense(0), normal(2)
    tied = jax.grad(lambda m: m.b(m.a(x)).sum())(Box(a=shared, b=shared))
    free = jax.grad(lambda m: m.b(m.a(x)).sum())(Box(a=shared, b=nn.clone(shared)))
    assert_close(tied.a.weight, free.a.weight + free.b.weight)


def test_a_cut_tie_says_so_when_called():
    shared = Dense(0)
    _, second = jax.tree.leaves(Box(a=shared, b=Box(c=shared)), is_leaf=lambda x: not hasattr(x, "a"))
    with short_error(TypeError, "shared with 'a'"):
        second.c(normal(2))


def test_a_cycle_is_an_error():
    class Parent(nn.Module):
        def __init__(self, direct):
            self.child = self if direct else Box(parent=self)

    with short_error(TypeError, r"Box\.parent.*Parent.*cycle"):
        Parent(direct=False)
    with short_error(TypeError, r"Parent\.child.*cycle"):
        Parent(direct=True)


def test_one_array_in_two_trainable_slots_is_an_error():
    layer, x = Dense(0), jnp.full(2, 1.0)
    with short_error(ValueError, r"Box\.embed\.weight and Box\.head are one array.*share the module"):
        Box(embed=layer, head=nn.Param(layer.weight))
    with short_error(ValueError, r"Box\.a and Box\.b"):
        Box(a=nn.Param(x), b=nn.Param(x))
    assert len(nn.state(Box(online=layer, target=nn.freeze(layer)))) == 4


@pytest.mark.parametrize("use", [nn.split, nn.eval_mode, nn.clone, nn.pure(lambda m: 0)])
def test_roots_of_a_plain_container_may_not_share(use):
    shared = Dense(0)
    with short_error(ValueError, r"'actor\.body' and 'critic\.body'.*parent module"):
        use({"actor": Box(body=shared), "critic": Box(body=shared)})


def test_pickle_handles_jax_activations_wherever_they_are():
    model = Box(
        a=jax.nn.relu, b=[Dense(0), jax.nn.silu], c=(jax.nn.relu, jnp.tanh), d=functools.partial(jax.nn.relu)
    )
    assert jax.tree.structure(pickle.loads(pickle.dumps(model))) == jax.tree.structure(model)


def test_deepcopy_works_where_pickle_cannot():
    model = Box(fc=Dense(0), act=lambda x: x)
    assert_close(copy.deepcopy(model), model)


def test_construction_under_jit_vmap_and_eval_shape():
    def make(key):
        keys = nn.Keys(key)
        return Box(w=nn.Param(jax.random.normal(keys(), (3,))), n=Counter(), mask=np.ones(2, bool))

    assert_close(jax.jit(make)(1), make(1))
    assert_close(jax.vmap(make)(jnp.arange(2)).w[1], make(1).w)
    assert jax.eval_shape(make, 0).w.shape == (3,)


def test_python_features_work_on_modules():
    T = typing.TypeVar("T")

    class Base(nn.Module, abc.ABC, typing.Generic[T]):
        @abc.abstractmethod
        def __call__(self): ...

        @property
        def broken(self):
            return self.misspelt

    class Model(Base[T]):
        def __init__(self, size: int = 3):
            self.size = size

        def __call__(self): ...

    assert list(inspect.signature(Model).parameters) == ["size"]
    with pytest.raises(TypeError, match="abstract"):
        Base()
    with pytest.raises(AttributeError, match="misspelt"):
        _ = Model[int]().broken


def test_a_dataclass_is_a_module_like_any_other():
    @dataclasses.dataclass
    class Scale(nn.Module):
        weight: jax.Array

        def __call__(self, x):
            return self.weight * x

    assert jax.jit(Scale(nn.Param(2.0)))(3.0) == 6


def test_a_cached_property_is_refused():
    with short_error(TypeError, r"Model\.total is a cached_property"):
        type(Box)("Model", (Box,), {"total": functools.cached_property(lambda self: 0)})


def test_integers_are_never_cut_short():
    with short_error(OverflowError, "does not fit int32"):
        Box(ids=np.array([2**40]))


@pytest.mark.parametrize(
    "use",
    [
        repr,
        nn.split,
        nn.eval_mode,
        nn.clone,
        lambda m: nn.replace(m, {"n": None}),
        lambda m: nn.map_modules(lambda fc: Box(fc=fc), m, Dense),
        nn.pure(lambda m: m.n(0)),
    ],
)
def test_arrays_are_freed_without_the_garbage_collector(use):
    gc.disable()
    try:
        model = Box(layers=[Dense(0)] * 2, n=Counter())
        weight = weakref.ref(model.layers[0].weight)
        use(model)
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_a_buffer_may_not_hide_a_class_attribute():
    class Model(Counter):
        count = None

    with short_error(TypeError, r"Model\.count hides a class attribute"):
        Model()


def test_repr_shows_shapes_kinds_and_sharing():
    shared = Dense(0)
    model = Box(a=shared, b=shared, blocks=[Counter() for _ in range(3)] + [jax.nn.relu])
    assert repr(nn.eval_mode(nn.freeze(model, "*.bias"), "blocks.2")) == (
        "Box(\n"
        "  a=Dense(weight=Param float32[2,2], bias=Frozen float32[2]),\n"
        "  b=<shared with a>,\n"
        "  blocks=[\n"
        "    0-1: Counter(count=Buffer float32[]),\n"
        "    2: Counter(count=Buffer float32[], training=False),\n"
        "    3: relu,\n"
        "  ],\n"
        ")"
    )
    assert len(repr(Box(layers=[Box(i=i) for i in range(1000)])).splitlines()) < 50


def test_repr_is_the_same_for_real_abstract_traced_and_donated_models():
    model, traced = Dense(0), []
    real, abstract = repr(model), repr(jax.eval_shape(lambda: Dense(0)))
    jax.jit(lambda m: (traced.append(repr(m)), jax.tree.map(jnp.negative, m))[1], donate_argnums=0)(model)
    assert model.weight.is_deleted()
    assert (
        real
        == abstract
        == traced[0]
        == repr(model)
        == "Dense(weight=Param float32[2,2], bias=Param float32[2])"
    )
