"""Export to ONNX, in five stages that each have a file: trace, lower, optimise, verify and write."""

from importlib.util import find_spec as _find_spec

_missing = [name for name in ("onnx", "onnx_ir", "onnxscript", "onnxruntime") if _find_spec(name) is None]
if _missing:
    raise ModuleNotFoundError(
        f"Export to ONNX needs more packages. Run: pip install {' '.join(_missing).replace('_', '-')}",
        name=_missing[0],
    )

from nnlib.onnx.errors import ExportError  # noqa: E402
from nnlib.onnx.pipeline import Report, export  # noqa: E402
from nnlib.onnx.registry import register  # noqa: E402

__all__ = ["ExportError", "Report", "export", "register"]
