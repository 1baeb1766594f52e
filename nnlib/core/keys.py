"""Random keys: what `key=` accepts, and the stream that constructors draw from."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from nnlib.core.cells import current_trace
from nnlib.core.compare import show_array
from nnlib.core.kinds import is_key
from nnlib.core.tasks import as_one_task

_KEYS_SALT = 0x6B657973  # "keys": the same seed gives apply and Optimizer other streams


@jax.jit  # an eager call is several times quicker under jit
def fold_in(key: jax.Array, number: Any) -> jax.Array:
    return as_one_task(lambda: jax.random.fold_in(key, number))


class Keys:
    """A stream of fresh keys for constructors. Pass it as `key=`, or call it to draw one.

    >>> keys = nn.Keys(0)
    >>> a, b = nn.Linear(2, 2, key=keys), nn.Linear(2, 2, key=keys)
    >>> jax.random.normal(keys(), (3,)).shape
    (3,)
    """

    __not_static__ = "an nn.Keys stream, which a frozen module cannot advance. In a call, use nn.next_key()."

    def __init__(self, key: "KeyLike") -> None:
        self._key = fold_in(as_key(key), _KEYS_SALT)
        self._count = 0
        self._trace = current_trace()

    def __call__(self) -> jax.Array:
        if self._trace != current_trace():
            raise RuntimeError(
                "An nn.Keys stream is drawn under another JAX trace than the one that made it, so its keys "
                "would repeat. Pass a key into the transform, and make nn.Keys(key) inside it."
            )
        self._count += 1
        return fold_in(self._key, self._count)


KeyLike: TypeAlias = int | np.integer | jax.Array | np.ndarray | Keys


def as_key(key: KeyLike) -> jax.Array:
    """One typed key from a seed, a typed or legacy key, or a stream."""
    if isinstance(key, Keys):
        return key()
    if isinstance(key, int | np.integer) and not isinstance(key, bool):
        high, low = divmod(int(key), 2**32)  # JAX would drop the high bits
        seeded = jax.random.key(np.uint32(low))
        return fold_in(seeded, np.uint32(high % 2**32)) if high else seeded
    array: Any = key
    if isinstance(key, jax.Array | np.ndarray):
        if key.shape == () and is_key(key.dtype):
            return array
        if key.shape == () and jax.dtypes.issubdtype(key.dtype, jnp.integer):
            return jax.random.key(array)
        if key.dtype == jnp.uint32 and key.shape == jax.eval_shape(jax.random.PRNGKey, 0).shape:
            return jax.random.wrap_key_data(array)
    raise TypeError(
        f"Expected one JAX key, an int seed or an nn.Keys stream, but got {show_array(key)}. "
        "For a batch of keys, use jax.vmap."
    )
