"""Stage 5: write the model so that the destination only ever holds a whole, checked file."""

import contextlib
import glob
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

# A protobuf message holds under 2 GiB, and the graph itself needs some of that.
LARGEST_INLINE = 2**31 - 2**26


@contextlib.contextmanager
def draft(model: ir.Model, path: Path) -> Iterator[Path]:
    """Write the model into a hidden folder beside `path`, and move it there if the block ends well."""
    weights = sum(
        x.const_value.nbytes for x in model.graph.initializers.values() if x.const_value is not None
    )
    # Each export has its own data file, so one rename switches the graph and its weights together.
    data = f"{path.name}.{secrets.token_hex(4)}.data" if weights > LARGEST_INLINE else None
    with tempfile.TemporaryDirectory(prefix=".nnlib-", dir=path.parent) as folder:
        file = Path(folder, path.name)
        ir.save(model, file, format="protobuf", external_data=data, size_threshold_bytes=1024)
        yield file
        superseded = _data_files(path)
        if path.exists():
            for new in Path(folder).iterdir():
                shutil.copymode(path, new)
        for name in filter(None, (data, path.name)):
            with Path(folder, name).open("r+b") as stream:
                os.fsync(stream.fileno())
        try:
            if data:
                Path(folder, data).replace(path.parent / data)
            file.replace(path)
        except OSError:
            if data:
                (path.parent / data).unlink(missing_ok=True)
            raise
    for old in superseded:
        old.unlink()


def _data_files(path: Path) -> list[Path]:
    """The data file that an earlier export to `path` made, if the model there still uses it."""
    candidates = path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * 8}.data")
    return [data for data in candidates if path.exists() and data.name.encode() in path.read_bytes()]
