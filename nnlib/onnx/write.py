"""Stage 5: write the model so that the destination only ever holds a whole file."""

import glob
import secrets
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from nnlib.io.atomic import replacing

# A protobuf message holds under 2 GiB, and the graph itself needs some of that.
LARGEST_INLINE = 2**31 - 2**26
_SMALLEST_EXTERNAL = 1024  # runtimes read shapes and axes from the graph's own file
_ALIGNMENT = 2**16  # lets any system map a weight straight from the file


class Serialised(NamedTuple):
    message: bytes
    data_name: str
    external: dict[str, tuple[int, np.ndarray]]  # the offset and contents of each weight left out of `message`


def serialise(model: ir.Model, path: Path) -> Serialised:
    """The bytes of the file. Weights that would not fit in it are moved out of `model`."""
    # Each export has its own data file, so one rename switches the graph and its weights together.
    data_name, external, end = f"{path.name}.{secrets.token_hex(4)}.data", {}, 0
    weights: dict[str, Any] = dict(model.graph.initializers)
    if sum(x.const_value.nbytes for x in weights.values()) > LARGEST_INLINE:
        for name, x in weights.items():
            if (size := x.const_value.nbytes) >= _SMALLEST_EXTERNAL:
                offset = end + -end % (_ALIGNMENT if size >= 16 * _ALIGNMENT else 64)
                external[name], end = (offset, np.ascontiguousarray(x.const_value.numpy())), offset + size
                x.const_value = ir.ExternalTensor(data_name, offset, size, x.dtype, shape=x.shape, name=name)
    return Serialised(ir.to_proto(model).SerializeToString(), data_name, external)


def write(serialised: Serialised, path: Path) -> None:
    message, data_name, external = serialised
    data, superseded = path.with_name(data_name), _data_files(path)
    try:
        if external:
            with replacing(data) as file:
                if path.exists():
                    shutil.copymode(path, file.name)
                for offset, array in external.values():
                    file.seek(offset)
                    file.write(array.data)
        with replacing(path) as file:
            file.write(message)
    except OSError:
        if external:
            data.unlink(missing_ok=True)
        raise
    for old in superseded:
        old.unlink()


def _data_files(path: Path) -> list[Path]:
    """The data file that an earlier export to `path` made, if the model there still uses it."""
    candidates = path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * 8}.data")
    return [data for data in candidates if path.exists() and data.name.encode() in path.read_bytes()]
