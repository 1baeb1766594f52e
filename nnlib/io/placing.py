"""Putting arrays that were read on the host where the arrays that they replace are."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding

from nnlib.core.kinds import is_key


def check_width(path: str, like: Any) -> None:
    """Refuse a 64-bit array where JAX would keep only half of it."""
    if isinstance(like, np.ndarray) or is_key(like.dtype):
        return
    if jax.dtypes.canonicalize_dtype(like.dtype) != like.dtype:
        raise ValueError(
            f"{path!r} is {like.dtype}, which JAX would narrow. Turn on jax_enable_x64, or load into a 32-bit model."
        )


def _sharding(like: Any) -> Any:
    """Where `like` is, as `jax.device_put` takes it. None leaves an array free to move, as new ones are."""
    if isinstance(like, jax.Array) and not like.committed:
        return None
    sharding = like.sharding
    if (
        isinstance(like, jax.ShapeDtypeStruct)
        and sharding is not None
        and not isinstance(sharding, NamedSharding)
    ):
        is_default = sharding.device_set == {jax.local_devices()[0]} and sharding.memory_kind in (
            None,
            "device",
        )
        return None if is_default and jax.config.jax_default_device is None else sharding
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
        return None if sharding.mesh.empty else sharding.spec  # from jax.eval_shape: use the current mesh
    return sharding


def _put_one(host: np.ndarray, like: Any) -> Any:
    sharding = _sharding(like)
    data = jax.device_put(host, sharding)
    return jax.random.wrap_key_data(data, dtype=like.dtype) if is_key(like.dtype) else data


def place(hosts: Mapping[str, np.ndarray], likes: Mapping[str, Any]) -> dict[str, Any]:
    """Each of `hosts` as an array like the one of `likes` under its path. `hosts` must not be used again."""
    placed, plain = {}, {}
    for path, host in hosts.items():
        like = likes[path]
        if isinstance(like, np.ndarray):
            placed[path] = host
        elif is_key(like.dtype) or _sharding(like) is not None:
            placed[path] = _put_one(host, like)
        else:
            plain[path] = host
    return placed | dict(zip(plain, jax.device_put(list(plain.values())), strict=True))
