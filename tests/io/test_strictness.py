import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnlib as nn
from tests.io.helpers import Dense, Holder, abstract, assert_identical


def layers(count, seed=0):
    return Holder(blocks=[Dense(seed + i) for i in range(count)])


def test_twelve_layers_into_sixteen_lists_every_missing_path(file):
    nn.save(file, layers(12))
    with pytest.raises(ValueError, match=r"model.safetensors' does not fit.*nn.load_partial") as error:
        nn.load(file, layers(16))
    paths = [f"blocks.{i}.{name}" for i in range(12, 16) for name in ("weight", "bias")]
    assert str(error.value).endswith("missing (8): " + ", ".join(paths))


def test_missing_extra_and_misshapen_paths_come_in_one_error(file):
    nn.save(file, {"same": Dense(0), "old": Dense(1), "head": Dense(2, 2, 3), "epoch": 1})
    with pytest.raises(ValueError, match="does not fit") as error:
        nn.load(file, {"same": Dense(0), "new": Dense(1), "head": Dense(2, 4, 3), "step": 1})
    assert str(error.value).splitlines()[1:] == [
        "  missing (3): new.weight, new.bias, step",
        "  extra (3): old.weight, old.bias, epoch",
        "  mismatched (1): ",
        "    head.weight: float32[2,3] in the file, float32[4,3] here",
    ]


def test_reordering_two_like_attributes_swaps_no_weights(file):
    nn.save(file, Holder(a=Dense(0), b=Dense(1)))
    assert_identical(nn.load(file, Holder(b=Dense(2), a=Dense(3))), Holder(b=Dense(1), a=Dense(0)))


def test_reordering_shared_attributes_still_loads(file):
    saved, blank = Dense(0), Dense(1)
    nn.save(file, Holder(a=saved, b=saved))
    assert_identical(nn.load(file, Holder(b=blank, a=blank)), Holder(b=saved, a=saved))


def test_other_sharing_is_a_mismatch(file):
    one, other = Dense(0), Dense(1)
    nn.save(file, Holder(a=one, b=one, c=other))
    with pytest.raises(
        ValueError, match=r"b.weight: shared here, but the file holds a.weight and c.weight apart"
    ):
        nn.load(file, Holder(a=one, b=other, c=other))
    with pytest.raises(ValueError, match=r"b.weight: shared with a.weight in the file, but not here"):
        nn.load(file, Holder(a=one, b=Dense(2), c=other))


def test_another_dtype_needs_cast(file):
    model = Dense(0)
    half = jax.tree.map(lambda x: jax.device_put(np.asarray(x).astype(jnp.bfloat16)), model)
    nn.save(file, model)
    with pytest.raises(ValueError, match=r"float32\[2,3\] in the file, bfloat16\[2,3\] here \(cast=True"):
        nn.load(file, half)
    assert_identical(nn.load(file, abstract(half), cast=True), half)


@pytest.mark.parametrize("other", [np.zeros(2, np.int32), np.zeros(2, bool)])
def test_cast_never_turns_floats_into_integers(file, other):
    nn.save(file, [np.full(2, 0.5, np.float32)])
    with pytest.raises(ValueError, match=r"in the file, \w+\[2\] here$"):
        nn.load(file, [other], cast=True)


def test_a_partial_load_returns_what_it_skipped(file):
    nn.save(file, Holder(body=Dense(0), head=Dense(1, 3, 3), old=Dense(2)))
    like = Holder(body=Dense(3), head=Dense(4, 3, 5), new=Dense(5))
    model, skipped = nn.load_partial(file, like)
    assert_identical(model, Holder(body=Dense(0), head=like.head, new=like.new))
    assert (skipped.missing, skipped.extra) == (["new.weight", "new.bias"], ["old.weight", "old.bias"])
    assert skipped.mismatched["head.bias"] == "float32[3] in the file, float32[5] here"
    assert skipped
    assert not nn.load_partial(file, like.body, at="body")[1]


def test_like_gives_the_mode_the_kinds_and_the_static_values(file):
    nn.save(file, Holder(layer=Dense(0), rate=0.1))
    like = nn.eval_mode(nn.freeze(Holder(layer=Dense(1), rate=0.5)))
    assert_identical(nn.load(file, like), nn.eval_mode(nn.freeze(Holder(layer=Dense(0), rate=0.5))))


def test_at_names_a_whole_step_of_the_path(file):
    nn.save(file, {"net": Dense(0), "net2": Dense(1)})
    assert_identical(nn.load(file, Dense(2), at="net"), Dense(0))
    assert_identical(nn.load(file, classes=[Dense], at="net2.bias"), Dense(1).bias)
    with pytest.raises(ValueError, match=r"holds nothing at 'ne'. Its paths begin with \['net', 'net2'\]"):
        nn.load(file, Dense(2), at="ne")
    with pytest.raises(ValueError, match=r"describes nothing at 'net.w'. Next can come \['weight', 'bias'\]"):
        nn.load(file, classes=[Dense], at="net.w")
