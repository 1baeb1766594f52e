"""What a causal attention layer remembers while it decodes."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnlib.core import Buffer, Module
from nnlib.kernels.cache import append
from nnlib.layers.checks import check_choice, check_dtype, check_size
from nnlib.layers.tokens import check_cached_batch
from nnlib.transforms.checks import fail_if


class KeyValueCache(Module):
    """The buffers in which a causal attention layer remembers its tokens. `nn.with_cache` makes them.

    `keys` and `values` are `(*batch_shape, heads, max_length, head_dim)`. `mask` `(*batch_shape, max_length)`
    is True where a real token is stored, and `length` counts the slots used, padding included.
    A call appends new keys, values and their mask, and returns all that is stored.

    >>> attn = nn.with_cache(nn.MultiHeadAttention(8, 2, key=0, causal=True), (3,), 16)
    >>> attn.cache.keys.shape, int(attn.cache.length)
    ((3, 2, 16, 4), 0)
    """

    def __init__(
        self,
        batch_shape: tuple[int, ...],
        heads: int,
        max_length: int,
        head_dim: int,
        *,
        on_full: str = "raise",
        param_dtype: DTypeLike = jnp.float32,
    ) -> None:
        batch = [check_size(self, "each entry of batch_shape", size) for size in batch_shape]
        shape = (*batch, heads, check_size(self, "max_length", max_length), head_dim)
        self.on_full = check_choice(self, "on_full", on_full, ("raise", "nan"))
        self.keys = Buffer(jnp.zeros(shape, check_dtype(self, param_dtype)))
        self.values = Buffer(jnp.zeros(shape, param_dtype))
        self.mask = jnp.zeros((*batch, max_length), bool)
        self.length = jnp.zeros((), jnp.int32)

    def __call__(
        self, keys: jax.Array, values: jax.Array, mask: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        *batch, slots = self.mask.shape
        time = keys.shape[-2]
        check_cached_batch(self, tuple(batch), keys.shape[:-3])
        is_too_long = not jax.export.is_symbolic_dim(time) and time > slots
        if is_too_long or self.on_full == "raise":
            fail_if(
                is_too_long or self.length + time > slots,
                f"A KeyValueCache is full: its {slots} slots cannot take {time} more. "
                "Pass a larger max_length to nn.with_cache.",
            )
        new = keys, values, jnp.ones((*batch, time), bool) if mask is None else mask
        self.keys, self.values, self.mask = append((self.keys, self.values, self.mask), new, self.length)
        self.length = self.length + time
        return self.keys, self.values, self.mask
