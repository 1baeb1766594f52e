import math

import jax.numpy as jnp
import pytest

import nnlib as nn
from tests.io.helpers import Dense, assert_identical


def damage(path):
    path.write_bytes(path.read_bytes()[:-1] + b"?")


@pytest.mark.parametrize(("best", "kept"), [("min", [2, 6, 7]), ("max", [4, 6, 7])])
def test_it_keeps_the_last_and_the_best_across_restarts(tmp_path, best, kept):
    for step, metric in enumerate([math.nan, 3, jnp.float32(1), 1, 9, None, 5, math.nan]):
        nn.Checkpoints(tmp_path, keep=2, best=best).save(
            step, Dense(step), metric=metric, metadata={"n": step}
        )
    checkpoints = nn.Checkpoints(tmp_path, best=best)
    assert checkpoints.steps() == kept
    assert nn.read_metadata(checkpoints.best()) == {"n": kept[0]}
    assert checkpoints.latest() == tmp_path / "step-00000007.safetensors"
    assert_identical(checkpoints.resume(Dense(0)), (Dense(7), 7))


def test_a_new_folder_resumes_from_the_start(tmp_path):
    checkpoints, like = nn.Checkpoints(tmp_path / "a" / "b", keep=None), Dense(0)
    assert checkpoints.resume(like) == (like, 0)
    assert checkpoints.latest() is checkpoints.best() is None
    for step in [jnp.int32(1), 1, 2, 99_999_999, 100_000_000]:
        checkpoints.save(step, like)
    assert checkpoints.steps() == [1, 2, 99_999_999, 100_000_000]


def test_it_deletes_only_its_own_files(tmp_path):
    others = {"notes.txt", "step-1.safetensors", "step-00000001.safetensors.bak", ".other.1.nnlib-tmp"}
    for name in [*others, ".step-00000001.safetensors.0a.nnlib-tmp"]:
        (tmp_path / name).touch()
    for step in range(3):
        nn.Checkpoints(tmp_path, keep=1).save(step, Dense(0))
    assert {path.name for path in tmp_path.iterdir()} == {*others, "step-00000002.safetensors"}


def test_it_resumes_from_the_latest_whole_file(tmp_path):
    checkpoints = nn.Checkpoints(tmp_path)
    paths = [checkpoints.save(step, Dense(step), metric=-step) for step in (10, 20, 30)]
    damage(paths[1])
    paths[2].write_bytes(b"")
    with pytest.warns(UserWarning, match="is damaged.*Resuming from step 10"):
        assert_identical(checkpoints.resume(Dense(0)), (Dense(10), 10))
    checkpoints.save(11, Dense(11))
    assert checkpoints.steps() == [10, 11]
    assert len(list(tmp_path.glob("*.damaged"))) == 2


def test_it_never_starts_afresh_in_silence(tmp_path):
    checkpoints = nn.Checkpoints(tmp_path)
    path = checkpoints.save(5, Dense(0))
    with pytest.raises(ValueError, match="does not fit"):
        checkpoints.resume(Dense(0, 4))
    with pytest.raises(ValueError, match=r"already holds step 5, so step 1 would not be kept"):
        checkpoints.save(1, Dense(0))
    damage(path)
    with pytest.raises(ValueError, match=r"No checkpoint in the folder is whole.*step-00000005"):
        checkpoints.resume(Dense(0))
    assert list(tmp_path.iterdir()) == [path]


def test_a_failed_save_deletes_nothing(tmp_path):
    checkpoints = nn.Checkpoints(tmp_path, keep=1)
    checkpoints.save(1, Dense(0))
    with pytest.raises(TypeError, match="Cannot save"):
        checkpoints.save(2, {"x": object()})
    assert checkpoints.steps() == [1]


def test_bad_settings_are_refused(tmp_path):
    with pytest.raises(ValueError, match="keep to be at least 1"):
        nn.Checkpoints(tmp_path, keep=0)
    with pytest.raises(ValueError, match="'min' or 'max'"):
        nn.Checkpoints(tmp_path, best="loss")
    with pytest.raises(ValueError, match="cannot be negative"):
        nn.Checkpoints(tmp_path).save(-1, {})
