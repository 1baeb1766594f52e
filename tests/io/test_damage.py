import errno
import os
import signal
import stat
import subprocess
import sys
import time
import tracemalloc

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nnlib as nn
from nnlib.io import tensors
from tests.io.helpers import Dense, Holder, assert_identical, raw_file

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals, limits and modes")


def test_every_flipped_byte_and_every_cut_is_reported_with_the_name(file):
    tree = {"net": Holder(layer=Dense(0), rate=0.25, key=jax.random.key(0)), "epoch": 3}
    nn.save(file, tree, metadata={"loss": 1.5})
    whole = file.read_bytes()
    with open(file, "r+b", buffering=0) as raw:
        for at, byte in enumerate(whole):
            raw.seek(at)
            raw.write(bytes([byte ^ (1 << at % 8)]))
            with pytest.raises(ValueError, match=r"model.safetensors' is damaged"):
                nn.load(file, tree)
            raw.seek(at)
            raw.write(bytes([byte]))
        for size in [len(whole) + 1, *range(len(whole) - 1, 10, -7), *range(10, -1, -1)]:
            raw.truncate(size)
            with pytest.raises(ValueError, match=r"model.safetensors' is damaged"):
                nn.load(file, tree)


def test_damage_in_a_large_tensor_names_it(file):
    model = Holder(a=Dense(0, 600, 600), b=Dense(1, 600, 600))
    nn.save(file, model)
    data = bytearray(file.read_bytes())
    data[-10_000] ^= 1
    file.write_bytes(data)
    with pytest.raises(ValueError, match=r"model.safetensors' is damaged: the tensor 'b.weight' fails its"):
        nn.load(file, model)


def test_a_file_from_torch_save_is_recognised_as_foreign(file):
    file.write_bytes(b"PK\x03\x04" + bytes(100))
    with pytest.raises(ValueError, match=r"not a safetensors file.*nn.from_torch"):
        nn.load(file)


def test_a_later_format_asks_for_an_upgrade(file, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tensors, "VERSION", 2)
        nn.save(file, Dense(0))
    with pytest.raises(ValueError, match=r"format version 2.*Upgrade nnlib"):
        nn.load(file, Dense(0))


def entry(shape, start, end, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"x": entry([2**40], 0, 2**42)}, "and its header declares 4,398"),
        ({"x": entry([2**40], 0, 8)}, "do not give its size"),
        ({"x": entry([-1, -2], 0, 8)}, "malformed"),
        ({"x": entry([0, 2**50, 2**50], 0, 0)}, "malformed"),
        ({"x": entry([1] * 65, 0, 4)}, "malformed"),
        ({"x": entry([2], -8, 0)}, "overlap or leave a gap"),
        ({"x": entry([2], 0, 8), "y": entry([2], 0, 8)}, "overlap or leave a gap"),
        ({"x": entry([16], 0, 8, "F4")}, "as 'F4', which this JAX has no dtype for"),
        ({"x": entry([2], 0, 8), "__metadata__": {"a": 1}}, "not a table of strings"),
    ],
)
def test_declared_sizes_are_checked_before_anything_is_allocated(file, header, message):
    with pytest.raises(ValueError, match=message):
        nn.load(raw_file(file, header, bytes(8)), {"x": jax.ShapeDtypeStruct((2**40,), np.float32)})


def test_a_huge_or_deep_header_is_refused(file):
    with open(file, "wb") as raw:
        raw.write((200_000_000).to_bytes(8, "little") + b"{")
        raw.truncate(300_000_000)  # sparse
    with pytest.raises(ValueError, match="declares a header of 200,000,000 bytes"):
        nn.load(file)
    text = b'{"x":' + b"[" * 500_000
    file.write_bytes(len(text).to_bytes(8, "little") + text)
    with pytest.raises(ValueError, match="nested too deeply"):
        nn.load(file)


def test_a_header_that_could_not_be_read_is_not_written(file, monkeypatch):
    monkeypatch.setattr(tensors, "MAX_HEADER", 1000)
    with pytest.raises(ValueError, match="Keep large data in arrays"):
        nn.save(file, {}, metadata={"log": "x" * 1000})


def test_a_description_cannot_claim_more_memory_than_the_file_has(file):
    config = nn.to_config({"a": jax.ShapeDtypeStruct((2**40,), np.float32), "b": np.zeros(1)})
    config["tree"]["dict"][1][1]["shape"] = [2**40]
    tensors.write_tensors(file, {"a": np.zeros(1, np.float32), "b": np.zeros(1)}, {"description": config})
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"mismatched \(2\)"):
            nn.load(file)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


words = st.sampled_from(
    ["", "weight", "bias", "model", "n", "int4", "key:rbg", "complex128", "module", "list"]
)
junk = st.recursive(
    st.none() | st.integers(-1, 3) | words,
    lambda x: st.lists(x, max_size=2) | st.dictionaries(words, x, max_size=2),
)


@settings(max_examples=150)
@given(st.sampled_from(["dtypes", "shared", "optimizers", "values", "description", "no_description"]), junk)
def test_nonsense_under_a_valid_checksum_is_a_value_error(tmp_path_factory, name, note):
    file = tmp_path_factory.getbasetemp() / "junk.safetensors"
    tree = {"weight": np.ones(2, np.uint8), "n": 1}
    tensors.write_tensors(file, {"weight": tree["weight"]}, {"values": {"n": 1}, name: note})
    for like in tree, None:
        try:
            nn.load(file, like)
        except ValueError as error:
            assert "junk.safetensors" in str(error)


KILLED = """
import os, signal, sys
import numpy as np
import nnlib as nn
from nnlib.io import tensors

def to_bytes(x, original=tensors.to_bytes):
    if x[0] == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    return original(x)

tensors.to_bytes = to_bytes
nn.Checkpoints(sys.argv[1], keep=1).save(1, [np.full(2**18, i, np.float32) for i in range(4)])
"""


@posix
def test_a_process_killed_in_the_middle_of_a_save_leaves_the_old_file_whole(tmp_path):
    checkpoints = nn.Checkpoints(tmp_path, keep=1)
    file = checkpoints.save(1, Dense(0))
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path]).returncode == -signal.SIGKILL
    (leftover,) = set(tmp_path.iterdir()) - {file}
    assert leftover.stat().st_size > 2**20
    assert_identical(checkpoints.resume(Dense(1)), (Dense(0), 1))

    nn.save(file, Dense(2))
    assert leftover.exists(), "it may belong to a save that still runs"
    os.utime(leftover, (0, time.time() - 3600))
    nn.save(file, Dense(2))
    assert list(tmp_path.iterdir()) == [file]


@posix
def test_a_write_that_the_system_cuts_short_leaves_the_old_file_whole(file):
    import resource

    nn.save(file, Dense(0))
    large = {"x": np.ones(2**20, np.float32)}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, limits[1]))
    try:
        with pytest.raises(OSError, match=r"any earlier file is unchanged: .*model.safetensors"):
            nn.save(file, large)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(file.parent.iterdir()) == [file]
    assert_identical(nn.load(file, Dense(1)), Dense(0))


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_full_disk_or_an_interrupt_at_the_flush_leaves_the_old_file_whole(file, monkeypatch, error):
    def fail(descriptor):
        raise error

    nn.save(file, Dense(0))
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(error)) as raised:
        nn.save(file, Dense(1))
    assert getattr(raised.value, "errno", errno.ENOSPC) == errno.ENOSPC
    assert list(file.parent.iterdir()) == [file]
    assert_identical(nn.load(file, Dense(1)), Dense(0))


@posix
def test_the_data_reaches_the_disk_before_the_name_and_the_name_before_the_return(tmp_path, monkeypatch):
    file, synced = tmp_path / "new" / "model.safetensors", []
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor).st_ino, file.exists()))
    )
    nn.save(file, Dense(0))
    assert synced == [(path.stat().st_ino, path != file) for path in (file, file.parent, tmp_path)]


@posix
def test_links_modes_and_long_names_are_respected(tmp_path):
    file, link, plain = tmp_path / ("[x]" * 84), tmp_path / "latest", tmp_path / "plain"
    nn.save(file, Dense(0))
    plain.touch()
    assert file.stat().st_mode == plain.stat().st_mode
    file.chmod(0o600)
    link.symlink_to(file)
    nn.save(link, Dense(1))
    assert link.is_symlink()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert_identical(nn.load(file, Dense(0)), Dense(1))
    with pytest.raises(ValueError, match="which is not a file"):
        nn.save(tmp_path, Dense(0))
