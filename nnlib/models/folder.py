"""The files of a published model: its configuration and its weights, in a folder or on the hub."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from nnlib.io.tensors import MAX_HEADER, PathLike, TensorFile, parse_json

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def _read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_HEADER:
            raise ValueError(f"it has more than {MAX_HEADER:,} bytes")
        if not isinstance(value := parse_json(path.read_bytes()), dict):
            raise ValueError("it is not a JSON object")
    except ValueError as error:
        raise ValueError(f"Cannot read {str(path)!r}: {error}.") from None
    return value


class Folder:
    """Finds a model's files by name. From the hub, it downloads each one when it is asked for."""

    def __init__(self, name: PathLike, revision: str | None) -> None:
        self.name, self._revision = os.fspath(name), revision
        self._is_local = Path(name).is_dir()
        is_repository = isinstance(name, str) and name.count("/") <= 1 and name[:1].isalnum()
        if not self._is_local and (Path(name).exists() or not is_repository):
            raise FileNotFoundError(
                f"{self.name!r} is not a folder. Give the folder that holds config.json, or a name on the hub."
            )
        if self._is_local and revision is not None:
            raise ValueError(f"{self.name!r} is a folder, which has no revisions. Leave out revision=.")

    def find(self, name: str) -> Path | None:
        if self._is_local:
            return path if (path := Path(self.name, name)).is_file() else None
        try:
            import huggingface_hub
        except ImportError:
            raise ImportError(
                f"{self.name!r} is not a folder, and downloading it needs the package huggingface_hub."
            ) from None
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, name, revision=self._revision))
        except huggingface_hub.errors.EntryNotFoundError as error:
            if name == "config.json":  # the first to be asked for, so the hub's own reason is the best
                raise FileNotFoundError(f"Cannot get config.json of {self.name!r}: {error}") from error
            return None

    def require(self, name: str) -> Path:
        if (path := self.find(name)) is None:
            raise FileNotFoundError(f"{self.name!r} has no {name}. Copy or download the whole model.")
        return path

    def config(self) -> dict[str, Any]:
        return _read_json(self.require("config.json"))

    def _weight_files(self) -> list[Path]:
        if path := self.find(_WEIGHTS):
            return [path]
        if not (index := self.find(_INDEX)):
            raise FileNotFoundError(
                f"{self.name!r} has neither {_WEIGHTS} nor {_INDEX}. Pickled weights are never read: "
                "convert them, or use nn.from_torch(model, torch.load(path))."
            )
        places = _read_json(index).get("weight_map")
        if not isinstance(places, dict):
            raise ValueError(f"{_INDEX} of {self.name!r} has no weight_map.")
        for name in places.values():
            # Windows' rules are the stricter: they take both slashes and a drive for a path.
            if (
                not isinstance(name, str)
                or PureWindowsPath(name).name != name
                or not name.endswith(".safetensors")
            ):
                raise ValueError(
                    f"{_INDEX} of {self.name!r} names {name!r:.200}. It may name only safetensors files beside it."
                )
        return [self.require(name) for name in dict.fromkeys(places.values())]

    @contextlib.contextmanager
    def weights(self) -> Iterator["Weights"]:
        with contextlib.ExitStack() as stack:
            holders: dict[str, TensorFile] = {}
            for path in self._weight_files():
                file = stack.enter_context(TensorFile(path))
                for name in file.tensors:
                    if holders.setdefault(name, file) is not file:
                        raise ValueError(f"Both {holders[name].path!r} and {file.path!r} hold {name!r:.200}.")
            yield Weights(holders)


class Weights(Mapping[str, np.ndarray]):
    """The tensors of some open files. Each is read when it is looked up, so a load peaks near one model."""

    def __init__(self, holders: dict[str, TensorFile]) -> None:
        self._holders = holders
        self.convert: Callable[[str, np.ndarray], np.ndarray] = lambda name, x: x
        self.elements = sum(int(np.prod(file.tensors[name].shape)) for name, file in holders.items())

    def drop(self, name: str) -> None:
        del self._holders[name]

    def __contains__(self, name: object) -> bool:
        return name in self._holders

    def __getitem__(self, name: str) -> np.ndarray:
        return self.convert(name, self._holders[name].read(name))

    def __iter__(self) -> Iterator[str]:
        return iter(self._holders)

    def __len__(self) -> int:
        return len(self._holders)
