"""A stateless, functional neural-network library for JAX."""

import importlib as _importlib
import pkgutil as _pkgutil

__all__: list[str] = []
for _name in ["core", "transforms", "layers", "optim", "io", "display", "training"]:
    if _name in {m.name for m in _pkgutil.iter_modules(__path__)}:
        _package = _importlib.import_module(f"nnlib.{_name}")
        globals().update({n: getattr(_package, n) for n in _package.__all__})
        __all__ += _package.__all__


def __getattr__(name: str) -> object:
    if name in ("models", "onnx"):  # imported on use, to keep `import nnlib` quick
        return _importlib.import_module(f"nnlib.{name}")
    raise AttributeError(f"module 'nnlib' has no attribute {name!r}")


_importlib.import_module("nnlib.models")
