"""Random module graphs survive every round trip."""

import copy
import pickle

import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import nnlib as nn
from tests.core.test_module import Pair
from tests.parts import Box

STATICS = st.sampled_from([None, 1, 1.0, True, "text", (1, 2), jax.nn.relu])
ARRAYS = st.sampled_from(["Param", "Buffer", "Frozen"]).map(lambda kind: slice("array", kind))
EARLIER = st.integers(0, 7).map(lambda i: slice("module", i))
VALUES = st.recursive(
    st.one_of(EARLIER, ARRAYS, EARLIER, STATICS),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.builds(Pair, inner, inner),
        st.dictionaries(st.sampled_from("zyx"), inner, max_size=3),
    ),
    max_leaves=4,
)
PLANS = st.lists(st.dictionaries(st.sampled_from("cab"), VALUES, min_size=1), min_size=2, max_size=6)


def construct(plans):
    """Each module may hold any earlier one, any number of times. Also return each array's kind, by value."""
    made, kinds = [Box()], {}

    def realise(plan):
        if isinstance(plan, dict):
            return {key: realise(item) for key, item in plan.items()}
        if isinstance(plan, list | tuple):
            return getattr(type(plan), "_make", type(plan))(map(realise, plan))
        if not isinstance(plan, slice):
            return plan
        if plan.start == "module":
            return made[-1 - plan.stop % len(made)]
        kinds[len(kinds)] = getattr(nn, plan.stop)
        return getattr(nn, plan.stop)(np.float32(len(kinds) - 1))

    for plan in plans:
        made.append(Box(**realise(plan)))
    return made[-1], kinds


def describe(value, seen, arrays, path=""):
    """A plain description of a graph, made without nnlib. It fills `arrays` with {path: value}."""
    if isinstance(value, nn.Module):
        if id(value) in seen:
            return "shared", seen[id(value)]
        seen[id(value)] = path
        names = [name for name in "cab" if hasattr(value, name)]
        order = [name for name in vars(value) if name in names]
        # Arrays and modules keep their order of definition, which decides the first path.
        parts = {name: describe(getattr(value, name), seen, arrays, f"{path}{name}.") for name in order}
        return "module", parts
    if isinstance(value, dict | list | tuple):
        keys = value if isinstance(value, dict) else getattr(value, "_fields", range(len(value)))
        pairs = zip(keys, value.values() if isinstance(value, dict) else value, strict=True)
        return type(value).__name__, [(k, describe(v, seen, arrays, f"{path}{k}.")) for k, v in pairs]
    if isinstance(value, jax.Array):
        arrays[path[:-1]] = float(value)
        return float(value)
    return type(value), value


def check(model, kinds, versions):
    arrays = {}
    expected = describe(model, {}, arrays)
    assert [float(x) for x in jax.tree.leaves(model)] == list(arrays.values())
    for version in [model, *versions]:
        assert describe(version, {}, {}) == expected
        assert jax.tree.structure(version) == jax.tree.structure(model)
        for kind in (nn.Param, nn.Buffer, nn.Frozen):
            found = {path: float(x) for path, x in nn.state(version, kind).items()}
            assert found == {path: x for path, x in arrays.items() if kinds[x] is kind}
        for part in nn.modules(version).values():
            inside = {}
            describe(part, {}, inside)
            assert [float(x) for x in jax.tree.leaves(part)] == list(inside.values())


@settings(max_examples=150)
@given(PLANS)
def test_flatten_split_pickle_and_copy_round_trip(plans):
    model, kinds = construct(plans)
    leaves, treedef = jax.tree.flatten(model)
    graphdef, *dicts = nn.split(model, nn.Buffer, nn.Frozen, ...)
    versions = [
        treedef.unflatten(leaves),
        nn.merge(pickle.loads(pickle.dumps(graphdef)), *reversed(dicts)),
        pickle.loads(pickle.dumps(model)),
        copy.deepcopy(model),
        nn.train_mode(nn.eval_mode(model)),
        nn.map_modules(lambda m: m, model, ...),
        nn.pure(lambda m: None)(model)[1],
        construct(plans)[0],
    ]
    check(model, kinds, versions)


@given(PLANS)
def test_jit_round_trips(plans):
    model, kinds = construct(plans)
    check(model, kinds, [jax.jit(lambda m: m)(model)])
