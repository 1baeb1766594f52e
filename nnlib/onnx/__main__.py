"""Export a checkpoint of built-in layers, as written by nn.save, to ONNX.

python -m nnlib.onnx model.safetensors model.onnx --input "batch, 28, 28, 1"
"""

import argparse
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import nnlib.models  # noqa: F401 (a checkpoint may name its classes)
from nnlib.core import eval_mode
from nnlib.io import load
from nnlib.onnx import export
from nnlib.onnx.registry import DEFAULT_OPSET

_AXIS = re.compile(r"([1-9]\d*|0)|([A-Za-z_]\w*)(?:=([1-9]\d*))?")
_DTYPES = ("float32", "float16", "int32", "uint8", "bool")
_FREE_SIZE = 8
_LARGEST_EXAMPLE = 2**28


def _parse_input(text: str) -> tuple[np.ndarray, str]:
    """An example input and its entry in `shapes`, from text such as `batch, time=16:int32`."""
    axes, _, dtype = text.partition(":")
    dtype = dtype.strip() or "float32"
    matches = [_AXIS.fullmatch(axis.strip()) for axis in axes.split(",") if axes.strip()]
    found = [match.groups() for match in matches if match]
    if len(found) < len(matches) or dtype not in _DTYPES:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not like 'batch, 28, 28, 1' or 'batch, time=16:int32'. The types are {', '.join(_DTYPES)}."
        )
    shape = [int(fixed or size or _FREE_SIZE) for fixed, _, size in found]
    if math.prod(shape) > _LARGEST_EXAMPLE:
        raise argparse.ArgumentTypeError(f"{text!r} has over {_LARGEST_EXAMPLE} elements. Make an axis free.")
    rng = np.random.default_rng(0)
    # 0 and 1 are valid as token ids and as a mask.
    values = rng.normal(size=shape) if dtype.startswith("float") else rng.integers(0, 2, shape)
    return values.astype(dtype), ", ".join(fixed or name for fixed, name, _ in found)


def _load(checkpoint: Path) -> Any:
    try:
        saved = load(checkpoint)
    except ValueError as error:
        hint = "The shell rebuilds only built-in layers. For others, call nn.load and nnlib.onnx.export in Python."
        raise ValueError(f"{error}\n{hint}") from None
    return eval_mode(saved)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m nnlib.onnx", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkpoint", type=Path, help="the file that nn.save wrote")
    parser.add_argument("output", type=Path, help="the ONNX file to write")
    parser.add_argument(
        "--input",
        type=_parse_input,
        action="append",
        required=True,
        metavar="AXES[:TYPE]",
        help=f"one for each input. A name is a free axis, checked at size {_FREE_SIZE} unless given as name=size",
    )
    parser.add_argument("--constraint", action="append", default=[], help="such as 'time <= 1024'")
    parser.add_argument("--opset", type=int, default=DEFAULT_OPSET, help="default: %(default)s")
    parser.add_argument("--tolerance", type=float, help="the largest error allowed against JAX")
    parser.add_argument("--no-verify", action="store_true", help="skip the comparison with JAX")
    args = parser.parse_args(argv)
    if args.output.resolve() == args.checkpoint.resolve():
        parser.error("the output would overwrite the checkpoint")
    examples, shapes = zip(*args.input, strict=True)
    try:
        model = _load(args.checkpoint)
        report = export(
            model,
            args.output,
            *examples,
            shapes=shapes,
            constraints=args.constraint,
            opset=args.opset,
            verify=not args.no_verify,
            tolerance=args.tolerance,
        )
    except (OSError, TypeError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    print(report)


if __name__ == "__main__":
    main()
