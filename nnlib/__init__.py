"""A stateless, functional neural-network library for JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from nnlib.core import *
from nnlib.display import *
from nnlib.optim import *
from nnlib.transforms import *

if TYPE_CHECKING:
    from nnlib import models as models
    from nnlib import onnx as onnx
    from nnlib.io import *
    from nnlib.layers import *
    from nnlib.training import *
else:
    # The rest is imported on first use, which keeps `import nnlib` quick.
    _PACKAGES = ("core", "transforms", "optim", "display", "layers", "io", "training")

    def _package(name: str) -> Any:
        if name in ("io", "training"):  # loading imports nothing, so a saved GPT2 needs its class defined
            importlib.import_module("nnlib.models")
        return importlib.import_module(f"nnlib.{name}")

    def __getattr__(name: str) -> Any:
        if name == "__all__":
            return [public for package in map(_package, _PACKAGES) for public in package.__all__]
        if name in (*_PACKAGES, "models", "onnx"):
            return _package(name)
        for package in map(_package, () if name.startswith("_") else _PACKAGES):
            if name in package.__all__:
                return globals().setdefault(name, getattr(package, name))
        raise AttributeError(f"module 'nnlib' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "models", "onnx"]
