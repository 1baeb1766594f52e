"""The built-in layers, one file per family."""

import importlib as _importlib
import pkgutil as _pkgutil

__all__: list[str] = []
for _found in _pkgutil.iter_modules(__path__):
    _family = _importlib.import_module(f"{__name__}.{_found.name}")
    globals().update({n: getattr(_family, n) for n in getattr(_family, "__all__", [])})
    __all__ += getattr(_family, "__all__", [])
