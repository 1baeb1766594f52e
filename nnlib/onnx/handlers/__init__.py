"""The built-in handlers, one file per family. Importing a file registers them."""

from nnlib.onnx.handlers import (
    control,
    elementwise,
    fused,
    indexing,
    linear,
    reductions,
    shapes,
    special,
    windows,
)

__all__ = [
    "control",
    "elementwise",
    "fused",
    "indexing",
    "linear",
    "reductions",
    "shapes",
    "special",
    "windows",
]
