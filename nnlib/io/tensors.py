"""The safetensors container, with checksums.

The `safetensors` package is not used: it cannot read fp8, and it copies each tensor. Here a tensor is read
once, into memory that JAX adopts, and is hashed while it is still in the processor's cache.
"""

import json
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np
import xxhash

from nnlib.core.kinds import is_key
from nnlib.io.atomic import replacing, start_flush
from nnlib.io.dtypes import BY_CODE, CODE_OF, aligned_bytes, dtype_name, named_dtype, storage, to_bytes

PathLike = str | os.PathLike[str]

VERSION = 1
MAX_HEADER = 100_000_000  # bytes, as in safetensors
MAX_RANK = 64  # as in NumPy

_OPENING = b'{"__metadata__":{"nnlib.checksum":"'
_DIGITS = 16
_CHUNK = 1 << 19  # fits in a core's cache
_FLUSH_EVERY = 1 << 23


class DamagedFileError(ValueError):
    """A file that is cut short, altered or no safetensors file at all."""


class Tensor(NamedTuple):
    dtype: Any
    shape: tuple[int, ...]
    start: int
    size: int
    checksum: str | None = None


def check_path(path: Any) -> None:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"The path comes first, then the tree, but got a {type(path).__name__}.")


def compact_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def parse_json(text: str | bytes) -> Any:
    """`json.loads`, which raises nothing but ValueError."""
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not plain JSON at line {error.lineno}, column {error.colno}") from None


def is_shape(shape: Any) -> bool:
    """Whether NumPy could index an array of this shape, even where an axis of 0 leaves it empty."""
    return (
        type(shape) is list
        and len(shape) <= MAX_RANK
        and all(type(n) is int and 0 <= n < 2**56 for n in shape)
        and math.prod(filter(None, shape)) < 2**56
    )


def _write_data(file: BinaryIO, arrays: Iterable[Any]) -> Iterator[str]:
    """Write each array, and yield its checksum."""
    waiting = 0
    for x in arrays:
        data, digest = to_bytes(x).data, xxhash.xxh3_64()
        for at in range(0, len(data), _CHUNK):
            digest.update(data[at : at + _CHUNK])
            waiting += file.write(data[at : at + _CHUNK])
            if waiting >= _FLUSH_EVERY:
                start_flush(file)
                waiting = 0
        yield digest.hexdigest()


def write_tensors(path: PathLike, arrays: Mapping[str, Any], notes: Mapping[str, Any]) -> None:
    """Write `arrays` atomically. Each of `notes` becomes JSON text under `nnlib.NAME` in the metadata."""
    # With the widest elements first, every tensor is aligned for readers that map the file.
    names = sorted(arrays, key=lambda name: -storage(arrays[name].dtype)[0].itemsize)
    entries, dtypes, end = {}, {}, 0
    for name in names:
        x = arrays[name]
        stored, axes = storage(x.dtype)
        if x.dtype not in CODE_OF:
            dtypes[name] = dtype_name(x.dtype)
        shape = (*x.shape, *axes)
        start, end = end, end + math.prod(shape) * stored.itemsize
        entries[name] = {"dtype": CODE_OF[stored], "shape": shape, "data_offsets": (start, end)}
    notes = {"version": VERSION, "dtypes": dtypes, **notes}
    metadata = compact_json({f"nnlib.{name}": compact_json(note) for name, note in notes.items()})
    rest = f'",{metadata[1:]}{"," if entries else ""}{compact_json(entries)[1:]}'.encode()
    middle = b'","nnlib.checksums":"'
    size = len(_OPENING) + len(middle) + _DIGITS * (1 + len(names)) + len(rest)
    padding = b" " * (-size % 8)
    if size > MAX_HEADER:
        raise ValueError(
            f"The header of {os.fspath(path)!r} would take {size:,} bytes, and safetensors allows "
            f"{MAX_HEADER:,}. Keep large data in arrays, not in metadata or static values."
        )
    with replacing(path) as file:
        # The header holds the checksums, so it is written last. One array at a time comes to the host.
        file.seek(8 + size + len(padding))
        checksums = "".join(_write_data(file, (arrays[name] for name in names)))
        covered = middle + checksums.encode() + rest + padding
        header = _OPENING + xxhash.xxh3_64_hexdigest(covered).encode() + covered
        file.seek(0)
        file.write(len(header).to_bytes(8, "little") + header)


class TensorFile:
    """An open safetensors file, ours or another tool's, whose header has been checked against its size."""

    def __init__(self, path: PathLike) -> None:
        check_path(path)
        self.path = os.fspath(path)
        self._file = open(self.path, "rb", buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()
        try:
            self._read_header()
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._file.close()

    def damaged(self, why: str) -> DamagedFileError:
        return DamagedFileError(
            f"{self.path!r} is damaged: {why}. Restore it from a copy, or use an earlier file."
        )

    def note(self, name: str, default: Any) -> Any:
        """What `write_tensors` was given under `name`, which must have the type of `default`."""
        text = self.metadata.get(f"nnlib.{name}")
        try:
            value = default if text is None else parse_json(text)
        except ValueError as error:
            raise self.damaged(f"nnlib.{name} in its header cannot be read ({error})") from None
        if type(value) is not type(default):
            raise self.damaged(f"nnlib.{name} in its header is not a {type(default).__name__}")
        return value

    def _read_header(self) -> None:
        total = os.fstat(self._file.fileno()).st_size
        opening = self._file.read(9)
        size = int.from_bytes(opening[:8], "little")
        if opening == b"version h":
            raise DamagedFileError(f"{self.path!r} is a Git LFS pointer, not the file. Run `git lfs pull`.")
        if opening[8:] != b"{":
            raise DamagedFileError(
                f"{self.path!r} is damaged, or is not a safetensors file. For a file from torch.save, "
                "use nn.from_torch(model, torch.load(path))."
            )
        if size > min(total - 8, MAX_HEADER):
            raise self.damaged(f"it declares a header of {size:,} bytes, and has {total:,} bytes in all")
        text = bytearray(size)
        self._fill(memoryview(text), 8)
        try:
            entries = parse_json(text.decode())
        except ValueError as error:
            raise self.damaged(f"its header cannot be read ({error})") from None
        self.metadata = entries.pop("__metadata__", None) or {}
        if type(self.metadata) is not dict or not all(type(v) is str for v in self.metadata.values()):
            raise self.damaged("its metadata is not a table of strings")
        self.is_ours = any(key.startswith("nnlib.") for key in self.metadata)
        if self.is_ours:
            self._check_header(text)
        checksums = self.metadata.get("nnlib.checksums", "")
        dtypes = self.note("dtypes", {})
        self.tensors = {
            name: self._tensor(
                name, entry, 8 + size, dtypes.get(name), checksums[i * _DIGITS : (i + 1) * _DIGITS]
            )
            for i, (name, entry) in enumerate(entries.items())
        }
        end = 8 + size
        for start, length in sorted((t.start, t.size) for t in self.tensors.values()):
            if start != end:
                raise self.damaged("its tensors overlap or leave a gap")
            end += length
        if end != total:
            raise self.damaged(f"it has {total:,} bytes, and its header declares {end:,}")

    def _check_header(self, text: bytearray) -> None:
        end = len(_OPENING) + _DIGITS
        if text[:end] != _OPENING + xxhash.xxh3_64_hexdigest(memoryview(text)[end:]).encode():
            raise self.damaged("its header fails its checksum")
        if (version := self.note("version", 0)) != VERSION:
            raise ValueError(
                f"{self.path!r} has format version {version}, and this nnlib reads version {VERSION}. "
                "Upgrade nnlib."
            )

    def _tensor(self, name: str, entry: Any, base: int, own_dtype: Any, checksum: str) -> Tensor:
        match entry:
            case {"dtype": str(code), "shape": shape, "data_offsets": [int(start), int(end)]} if is_shape(
                shape
            ):
                pass
            case _:
                raise self.damaged(f"the entry for {name!r:.200} is malformed")
        try:
            dtype = BY_CODE[code] if own_dtype is None else named_dtype(str(own_dtype))
        except (KeyError, ValueError):
            raise ValueError(
                f"{self.path!r} holds {name!r:.200} as {own_dtype or code!r:.60}, which this JAX has no dtype "
                "for. Upgrade JAX, or convert the tensor."
            ) from None
        stored, axes = storage(dtype)
        rank = len(shape) - len(axes)
        if (CODE_OF[stored], axes, math.prod(shape) * stored.itemsize) != (
            code,
            (*shape[rank:],),
            end - start,
        ):
            raise self.damaged(f"the shape and dtype of {name!r:.200} do not give its size")
        return Tensor(
            dtype, tuple(shape[:rank]), base + start, end - start, checksum if self.is_ours else None
        )

    def _fill(self, buffer: memoryview, offset: int) -> None:
        while buffer:
            if hasattr(os, "preadv"):
                count = os.preadv(self._file.fileno(), [buffer], offset)
            else:  # Windows
                with self._lock:
                    self._file.seek(offset)
                    count = self._file.readinto(buffer)
            if not count:
                raise self.damaged("it was cut short while being read")
            buffer, offset = buffer[count:], offset + count

    def read(self, name: str) -> np.ndarray:
        """One tensor, checked against its checksum. A key comes as its data."""
        tensor = self.tensors[name]
        data, digest = aligned_bytes(tensor.size), xxhash.xxh3_64()
        for at in range(0, tensor.size, _CHUNK):
            chunk = data.data[at : at + _CHUNK]
            self._fill(chunk, tensor.start + at)
            digest.update(chunk)
        if tensor.checksum is not None and tensor.checksum != digest.hexdigest():
            raise self.damaged(f"the tensor {name!r:.200} fails its checksum")
        dtype, axes = storage(tensor.dtype) if is_key(tensor.dtype) else (tensor.dtype, ())
        return data.view(dtype).reshape((*tensor.shape, *axes))

    def read_many(
        self, names: Iterable[str], convert: Callable[[str, np.ndarray], Any]
    ) -> Iterator[dict[str, Any]]:
        """Yield `{name: convert(name, tensor)}` in batches, so that the host need not hold all at once."""

        def read(name: str) -> Any:
            return convert(name, self.read(name))

        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            for batch in self._batches(names):
                # Threads gain only on tensors that take longer to read than to hand over.
                large = {name: pool.submit(read, name) for name in batch if self.tensors[name].size >= _CHUNK}
                small = {name: read(name) for name in batch if name not in large}
                yield small | {name: future.result() for name, future in large.items()}

    def _batches(self, names: Iterable[str], most: int = 1 << 27) -> Iterator[list[str]]:
        batch, size = [], 0
        for name in sorted(names, key=lambda name: self.tensors[name].start):
            batch.append(name)
            size += self.tensors[name].size
            if size >= most:
                yield batch
                batch, size = [], 0
        yield batch
