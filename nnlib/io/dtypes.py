"""The names of dtypes in a file, and how each is held in one that safetensors knows."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnlib.core.kinds import is_key

_CODES = {
    "BOOL": "bool",
    "U8": "uint8",
    "U16": "uint16",
    "U32": "uint32",
    "U64": "uint64",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
}
BY_CODE = {code: np.dtype(getattr(jnp, name)) for code, name in _CODES.items()}
CODE_OF = {dtype: code for code, dtype in BY_CODE.items()}
# Every dtype of JAX, so that those of a later release need no change here.
BY_NAME = {np.dtype(t).name: np.dtype(t) for t in vars(jnp).values() if isinstance(t, type(jnp.float32))}

_KEY = "key:"
_ALIGNMENT = 64


def can_cast(source: Any, target: Any) -> bool:
    """Whether converting would at most round: never from float to integer, or to fewer integer bits."""
    if is_key(source) or is_key(target):
        return source == target
    if jnp.issubdtype(source, jnp.floating):
        return jnp.issubdtype(target, jnp.inexact)
    return np.can_cast(source, target, "same_kind" if source.kind == "c" else "safe")


@functools.cache
def dtype_name(dtype: Any) -> str:
    """Such as `bfloat16` or `key:threefry2x32`."""
    if is_key(dtype):
        names = []  # only a key tells its generator's name, and a traced one costs nothing
        jax.eval_shape(lambda key: names.append(jax.random.key_impl(key)), jax.ShapeDtypeStruct((), dtype))
        if isinstance(names[0], str):
            return _KEY + names[0]
    elif dtype in BY_NAME.values():
        return dtype.name
    raise TypeError(f"{dtype} is not one of JAX's dtypes")


def named_dtype(name: str) -> Any:
    """The inverse of `dtype_name`."""
    if name.startswith(_KEY):
        return jax.random.key_dtype(name.removeprefix(_KEY))
    if name not in BY_NAME:
        raise ValueError(f"this version of JAX has no dtype {name!r:.60}")
    return BY_NAME[name]


@functools.cache
def storage(dtype: Any) -> tuple[np.dtype, tuple[int, ...]]:
    """The dtype that a file holds `dtype` in, and the axes that this adds at the end."""
    if dtype in CODE_OF:
        return dtype, ()
    if is_key(dtype):
        data = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct((), dtype))
        return data.dtype, data.shape
    if dtype == np.complex128:
        return BY_CODE["F64"], (2,)
    return BY_CODE[f"U{8 * dtype.itemsize}"], ()  # NumPy gives even a 1-bit element a whole byte


def aligned_bytes(size: int) -> np.ndarray:
    """New memory that XLA's CPU backend will adopt. It copies any that is not aligned like this."""
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    skip = -memory.ctypes.data % _ALIGNMENT
    return memory[skip : skip + size]


def to_bytes(x: Any) -> np.ndarray:
    """The bytes of an array in row-major order. A contiguous array on the CPU is not copied."""
    return np.asarray(jax.random.key_data(x) if is_key(x.dtype) else x, order="C").reshape(-1).view(np.uint8)
