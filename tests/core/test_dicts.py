import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnlib as nn
from tests.parts import Box, Counter, Dense, assert_close, short_error


def make():
    shared = Dense(0)
    return Box(embed=shared, blocks=[Box(fc=Dense(1), n=Counter()), jax.nn.relu], head=Box(tied=shared))


EMBED, FC, COUNT = (
    ["embed.weight", "embed.bias"],
    ["blocks.0.fc.weight", "blocks.0.fc.bias"],
    ["blocks.0.n.count"],
)


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        (..., EMBED + FC + COUNT),
        (nn.Param, EMBED + FC),
        (nn.Buffer, COUNT),
        (nn.Frozen, []),
        (Counter, COUNT),
        ("*.bias", [EMBED[1], FC[1]]),
        ("blocks", FC + COUNT),
        ("blocks.0.fc", FC),
        ("b*t", FC[:1] + COUNT),
        ("head", EMBED),
        ("head.tied.bias", EMBED[1:]),
        (lambda path, x: x.ndim > 1, [EMBED[0], FC[0]]),
        ((Counter, "embed"), EMBED + COUNT),
        (nn.All(Dense, "blocks", nn.Not("*.bias")), FC[:1]),
        (nn.Not("head"), FC + COUNT),
    ],
)
def test_filters_select_arrays(where, expected):
    assert list(nn.state(make(), where)) == expected


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        (..., ["", "embed", "blocks.0", "blocks.0.fc", "blocks.0.n", "head"]),
        (Dense, ["embed", "blocks.0.fc"]),
        ("blocks", ["blocks.0"]),
        ("head.tied", ["embed"]),
        (nn.Buffer, ["blocks.0.n"]),
        (lambda path, module: hasattr(module, "fc"), ["blocks.0"]),
        (nn.All(Dense, nn.Not("blocks.0")), ["embed"]),
    ],
)
def test_filters_select_modules(where, expected):
    assert list(nn.modules(make(), where)) == expected


def test_a_glob_that_matches_nothing_lists_the_nearest_paths():
    with short_error(ValueError, r"'blocks\.0\.fx' matches nothing.*are 'blocks\.0\.fc'"):
        nn.state(make(), (nn.Param, "blocks.0.fx"))


@pytest.mark.parametrize("where", [3, None, int, Dense(0)])
def test_what_is_no_filter_is_refused(where):
    with short_error(TypeError, "is not a filter"):
        nn.state(make(), where)


def test_split_gives_plain_dicts_and_the_first_match_wins():
    _, biases, params, rest = nn.split(make(), "*.bias", nn.Param, ...)
    assert type(biases) is dict
    assert [list(d) for d in (biases, params, rest)] == [[EMBED[1], FC[1]], [EMBED[0], FC[0]], COUNT]
    with short_error(ValueError, r"No filter takes 'blocks\.0\.n\.count'.*\.\.\."):
        nn.split(make(), nn.Param)


def test_a_graphdef_is_a_hashable_jit_argument():
    graphdef, state = nn.split(make())
    assert len({graphdef, nn.split(make())[0]}) == 1
    assert jax.tree.leaves(graphdef) == []
    assert_close(jax.jit(nn.merge)(graphdef, state), make())


def test_merge_reports_missing_and_extra_paths_together():
    graphdef, state = nn.split(make())
    with short_error(ValueError, r"More than one dict holds 'embed\.weight'"):
        nn.merge(graphdef, state, state)
    state["embed.bais"] = state.pop("embed.bias")
    with short_error(ValueError, r"missing: 'embed\.bias'\n  extra: 'embed\.bais'"):
        nn.merge(graphdef, state)
    with short_error(TypeError, "graphdef from nn.split first"):
        nn.merge(state, graphdef)


def test_any_pytree_of_modules_splits():
    tree = {"nets": (Dense(0), None), "log_alpha": jnp.zeros(()), "step": jnp.zeros((), int), "name": "run"}
    graphdef, params, rest = nn.split(tree, nn.Param, ...)
    assert (list(params), list(rest)) == (["log_alpha", "nets.0.weight", "nets.0.bias"], ["step"])
    assert nn.merge(graphdef, params, rest)["name"] == "run"


def test_two_arrays_may_not_have_one_path():
    with short_error(ValueError, r"Two arrays have the path 'd\.a\.b'"):
        Box(d=nn.Param({"a.b": 1.0, "a": {"b": 2.0}}))


def test_with_state_checks_paths_and_shapes():
    model = make()
    new = nn.with_state(model, {"embed.bias": np.ones(2, "float32")})
    assert isinstance(new.embed.bias, jax.Array)
    assert_close(new.head.tied.bias, jnp.ones(2))
    assert_close(model, make())
    with short_error(
        ValueError,
        r"'embed\.bias' is float32\[2\], but got float32\[3\]\.\n.*'embed\.wieght'.*'embed\.weight'",
    ):
        nn.with_state(model, {"embed.bias": jnp.ones(3), "embed.wieght": jnp.ones((2, 2))})
    with short_error(TypeError, "Expected a dict"):
        nn.with_state(model, model)


def test_replace_swaps_any_attribute():
    model = Box(fc=Dense(0), bias=None, layers=[Box(rate=0.1), jax.nn.relu], sizes={"a": (1, 2)})
    changes = {"fc.weight": jnp.ones((3, 3)), "bias": nn.Param(jnp.ones(2)), "layers.0.rate": 0.5}
    new = nn.replace(model, changes | {"layers.1": Counter(), "sizes.a.1": 7, "fc.bias": None})
    assert list(nn.state(new, nn.Param)) == ["fc.weight", "bias"]
    assert (new.layers[0].rate, new.sizes, new.layers[1].count) == (0.5, {"a": (1, 7)}, 0)
    assert model.layers[0].rate == 0.1
    assert len(nn.replace(model, {"layers": model.layers[:1]}).layers) == 1
    assert nn.replace([model, 1], {"0.layers.0.rate": 0.2, "1": 2})[1] == 2


def test_replace_keeps_makes_and_breaks_ties():
    model = make()
    edited = nn.replace(model, {"head.tied.bias": None})
    assert edited.embed is edited.head.tied
    assert edited.embed.bias is None
    tied = nn.replace(model, {"blocks.0.fc": Box(inner=model.embed)})
    assert tied.blocks[0].fc.inner is tied.embed
    assert len(nn.state(nn.replace(model, {"head.tied": Dense(5)}), nn.Param)) == 6


@pytest.mark.parametrize(
    ("changes", "kind", "match"),
    [
        (
            lambda m: {"blocks.0.fc.wieght": 1},
            ValueError,
            r"nothing at 'blocks\.0\.fc\.wieght'.*'blocks\.0\.fc\.weight'",
        ),
        (lambda m: {"blocks.5": 1}, ValueError, r"nothing at 'blocks\.5'"),
        (lambda m: {"embed": Dense(1), "embed.bias": None}, ValueError, "inside it"),
        (lambda m: {"blocks.1": jnp.ones(2)}, TypeError, r"blocks\.1 is a floating array"),
        (lambda m: {"blocks.0.fc.weight": m.embed.weight}, ValueError, "one array"),
        (lambda m: {"blocks.0.fc": m}, ValueError, "cycle"),
    ],
)
def test_replace_refuses_bad_changes(changes, kind, match):
    model = make()
    with short_error(kind, match):
        nn.replace(model, changes(model))
    assert_close(model, make())


def test_map_modules_passes_a_shared_module_once_and_keeps_it_shared():
    seen = []
    new = nn.map_modules(lambda m: seen.append(m) or Box(base=m), make(), Dense)
    assert len(seen) == 2
    assert new.embed is new.head.tied
    assert_close(new.embed.base, Dense(0))
    assert nn.map_modules(lambda m: jax.nn.relu, make(), Counter).blocks[0].n is jax.nn.relu
    assert isinstance(nn.map_modules(lambda m: Box(base=m), Dense(0), Dense), Box)


def test_editing_the_holders_of_a_shared_module_keeps_it_shared():
    shared = Box(fc=Dense(0), n=Counter())
    model = Box(blocks=[Box(common=shared, rate=0.1) for _ in range(2)])
    new = nn.map_modules(lambda block: nn.replace(block, {"rate": 0.2}), model, "blocks")
    assert new.blocks[0].common is new.blocks[1].common
    assert new.blocks[1].rate == 0.2


def test_a_new_module_takes_its_parents_mode():
    model = nn.eval_mode(make(), "blocks")
    new = nn.replace(model, {"blocks.0.fc": Box(inner=Counter()), "embed": nn.eval_mode(Counter())})
    assert (new.blocks[0].fc.inner.training, new.embed.training) == (False, True)
    wrapped = nn.map_modules(lambda m: Box(base=m), nn.eval_mode(make(), Counter), Counter).blocks[0].n
    assert (wrapped.training, wrapped.base.training) == (True, False)


def test_modes_switch_below_what_the_filter_takes():
    def training(tree):
        return [path for path, module in nn.modules(tree).items() if module.training]

    assert training(nn.eval_mode(make())) == []
    assert training(nn.eval_mode(make(), nn.Not(Counter))) == ["blocks.0.n"]
    assert training(nn.train_mode(nn.eval_mode(make()), "head")) == ["embed", "head"]
    with short_error(ValueError, "takes no module"):
        nn.eval_mode(make(), "*.bias")


def test_freeze_changes_kinds_and_no_paths():
    frozen = nn.freeze(make(), "head")
    assert list(nn.state(frozen)) == list(nn.state(make()))
    assert list(nn.state(frozen, nn.Frozen)) == EMBED
    assert jax.tree.structure(nn.unfreeze(frozen)) == jax.tree.structure(make())
    with short_error(ValueError, "no module holds"):
        nn.freeze({"w": jnp.ones(1)})


@pytest.mark.parametrize(
    "idle", [lambda m: nn.freeze(m, Counter), nn.unfreeze, lambda m: nn.map_modules(id, m, "*.bias")]
)
def test_a_filter_that_leaves_nothing_to_do_is_an_error(idle):
    with short_error(ValueError, "nothing to do"):
        idle(make())


def test_a_clone_outlives_its_original():
    model = make()
    copy = nn.clone(model)
    jax.tree.map(lambda x: x.delete(), model)
    assert_close(copy, make())


@pytest.mark.parametrize("odd", [Box(fc=Dense(0), rate=0.2), Box(fc=Dense(0, size=3), rate=0.1), jax.nn.gelu])
def test_two_deep_models_that_differ_in_one_place_give_a_short_error(odd):
    a = Box(layers=[Box(fc=Dense(0), rate=0.1) for _ in range(100)])
    b = nn.replace(a, {"layers.57": odd})
    with short_error(ValueError, r"layers\.57"):
        nn.pure(lambda m: nn.assign(m, b))(a)
    with short_error(TypeError, r"layers(\.57|\[57\])"):
        jax.lax.scan(lambda m, _: (b, None), a, length=1)
    if not hasattr(odd, "fc") or odd.rate == 0.2:
        with pytest.raises(ValueError, match=r"layers(\.57|\[57\])") as caught:
            jax.tree.map(jnp.add, a, b)
        assert len(str(caught.value)) < 1500
