"""Stage 4: run the model's bytes in onnxruntime, and compare it with the model as JAX runs it."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime

from nnlib.onnx.builder import stored_dtype
from nnlib.onnx.errors import ExportError
from nnlib.onnx.sizes import evaluate
from nnlib.onnx.trace import Traced
from nnlib.onnx.write import Serialised

_CANDIDATES = 4096


def default_tolerance(dtypes: Iterable[Any]) -> float:
    """1e-4, or what the least precise type in the model allows."""
    return max([1e-4, *(8 * float(jnp.finfo(d).eps) for d in dtypes if jnp.issubdtype(d, jnp.floating))])


def verify(serialised: Serialised, traced: Traced, tolerance: float) -> tuple[float, list[dict[str, int]]]:
    """The largest error, and the sizes of the free axes in each run."""
    runs = [traced.free_sizes, *_other_sizes(traced)]
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # failures come back as exceptions
    options.add_session_config_entry("session.disable_prepacking", "1")  # it does not pay for two runs
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    weights = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for _, array in serialised.external.values()]
    if weights:
        options.add_external_initializers(list(serialised.external), weights)
    session = _in_runtime(
        onnxruntime.InferenceSession, b"".join(serialised.chunks), options, providers=["CPUExecutionProvider"]
    )
    worst = 0.0
    for sizes in runs:
        inputs = _resized(traced, sizes)
        feed = {
            arg.name: x.astype(stored_dtype(x.dtype))
            for arg, x in zip(session.get_inputs(), inputs, strict=True)
        }
        results = _in_runtime(session.run, None, feed)
        for arg, result, expected in zip(
            session.get_outputs(), results, _in_jax(traced, inputs), strict=True
        ):
            error, difference = compare(result, np.asarray(expected, stored_dtype(expected.dtype)))
            if error > (tolerance if result.dtype.kind == "f" else 0):
                raise ExportError(
                    f"onnxruntime and JAX disagree on {arg.name!r}{f' with {sizes}' if sizes else ''}: {difference}. "
                    f"Nothing was written. If rounding explains it, pass a `tolerance` above {tolerance:g}, "
                    "or for integers verify=False."
                )
            worst = max(worst, error)
    return worst, runs


def _in_runtime(call: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return call(*args, **kwargs)
    except Exception as error:  # onnxruntime's exceptions share no other base
        raise ExportError(
            f"onnxruntime cannot run the exported graph: {error}\n"
            "Nothing was written. To export for another runtime, pass verify=False."
        ) from None


def _in_jax(traced: Traced, inputs: list[np.ndarray]) -> list[Any]:
    """The model with its tuned kernels. Weights go in as arguments, which XLA need not compile."""
    with jax.default_matmul_precision("highest"):
        closed = jax.make_jaxpr(traced.function)(*inputs)
        return jax.jit(functools.partial(jax.core.eval_jaxpr, closed.jaxpr))(closed.consts, *inputs)


def compare(result: np.ndarray, expected: np.ndarray) -> tuple[float, str]:
    """The largest error and where it is. An error is relative to the entry, a typical entry or 1, whichever is most."""
    if (result.shape, result.dtype) != (expected.shape, expected.dtype):
        return np.inf, f"{result.dtype}{list(result.shape)} against {expected.dtype}{list(expected.shape)}"
    differs = (result != expected) & ((result == result) | (expected == expected))
    if not differs.any():
        return 0.0, ""
    if expected.dtype.kind == "f":
        size = np.abs(expected, dtype=np.promote_types(expected.dtype, np.float32))
        # Zeros, and the huge values that stand for a mask, say nothing of the scale.
        sample = size.flat[:: 1 + size.size // 10_000]
        sample = sample[(sample > 0) & (sample < 1e8)]
        with np.errstate(all="ignore"):
            errors = np.abs(result - expected) / np.maximum(
                size, max(1, np.median(sample) if sample.size else 0)
            )
        errors = np.where(differs, np.where(np.isnan(errors), np.inf, errors), 0)
    else:
        errors = differs
    where = tuple(map(int, np.unravel_index(np.argmax(errors), expected.shape)))
    return float(errors[where]), f"{result[where]!s} against {expected[where]!s} at {list(where)}"


def _other_sizes(traced: Traced) -> Iterator[dict[str, int]]:
    """Further sizes that meet the constraints, so that each free axis that can change does so once."""
    start, pending = traced.free_sizes, set(traced.free_sizes)
    # Each axis steps by its own amount, so that a mix-up of two equal axes shows.
    options = [
        [n + step, n - step, 2 * n, n // 2, n + 1, n - 1, n] for step, n in enumerate(start.values(), 1)
    ]
    for values in itertools.islice(itertools.product(*options), _CANDIDATES) if start else ():
        sizes = dict(zip(start, values, strict=True))
        if min(values) >= 1 and all(evaluate(constraint, sizes) for constraint in traced.constraints):
            changed = {name for name in pending if sizes[name] != start[name]}
            if changed and _accepts(traced, sizes):
                pending -= changed
                yield sizes
        if not pending:
            return


def _accepts(traced: Traced, sizes: dict[str, int]) -> bool:
    """Whether the model takes these sizes. It may have a limit, such as a longest sequence."""
    try:
        jax.eval_shape(traced.function, *_resized(traced, sizes))
    except ValueError:
        return False
    return True


def _resized(traced: Traced, sizes: dict[str, int]) -> list[np.ndarray]:
    """The examples, cropped or repeated along their free axes, which keeps their values valid."""
    inputs = []
    for x, aval in zip(traced.examples, traced.jaxpr.in_avals, strict=True):
        for axis, size in enumerate(aval.shape):
            if (length := evaluate(size, sizes)) != x.shape[axis]:
                x = x.take(np.arange(length), axis, mode="wrap")
        inputs.append(x)
    return inputs
