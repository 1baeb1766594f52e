"""Stage 5: write the model so that the destination only ever holds a whole file."""

import glob
import secrets
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from nnlib.io.atomic import replacing

# A protobuf message holds under 2 GiB, and the graph itself needs some of that.
LARGEST_INLINE = 2**31 - 2**26
_SMALLEST_EXTERNAL = 1024  # runtimes read shapes and axes from the graph's own file
_ALIGNMENT = 2**16  # lets any system map a weight straight from the file


class Serialised(NamedTuple):
    chunks: list[Any]  # the file's bytes, in which each weight is a view of its array
    data_name: str
    external: dict[str, tuple[int, np.ndarray]]  # the offset and contents of each weight left out of the file


def serialise(model: ir.Model, path: Path) -> Serialised:
    """Encode the model, which gives up its weights.

    Protobuf would copy each weight three times. But a message is only its fields in a row, so the weights are
    appended to the encoded graph as they are.
    """
    # Each export has its own data file, so one rename switches the graph and its weights together.
    data_name, external, end = f"{path.name}.{secrets.token_hex(4)}.data", {}, 0
    weights: dict[str, Any] = dict(model.graph.initializers)
    too_large = sum(x.const_value.nbytes for x in weights.values()) > LARGEST_INLINE
    model.graph.initializers.clear()
    proto = ir.to_proto(model)
    graph = [proto.graph.SerializeToString()]
    for name, x in weights.items():
        array = np.asarray(x.const_value.numpy(), order="C")
        tensor, contents = onnx.TensorProto(name=name, data_type=x.dtype.value, dims=array.shape), []
        if too_large and array.nbytes >= _SMALLEST_EXTERNAL:
            offset = end + -end % (_ALIGNMENT if array.nbytes >= 16 * _ALIGNMENT else 64)
            external[name], end = (offset, array), offset + array.nbytes
            tensor = ir.to_proto(
                ir.ExternalTensor(data_name, offset, array.nbytes, x.dtype, shape=x.shape, name=name)
            )
        else:
            contents = _field(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, [array.reshape(-1).view(np.uint8).data])
        graph += _field(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, [tensor.SerializeToString(), *contents])
    proto.ClearField("graph")
    chunks = [proto.SerializeToString(), *_field(onnx.ModelProto.GRAPH_FIELD_NUMBER, graph)]
    return Serialised(chunks, data_name, external)


def _field(number: int, chunks: list[Any]) -> list[Any]:
    """A protobuf field of bytes: its tag, its length in groups of seven bits, and the chunks."""
    head, length = [number << 3 | 2], sum(map(len, chunks))
    while length >= 128:
        head.append(length & 127 | 128)
        length >>= 7
    return [bytes([*head, length]), *chunks]


def write(serialised: Serialised, path: Path) -> None:
    chunks, data_name, external = serialised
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
            file.writelines(chunks)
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
