"""Continuing token sequences with a causal model."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from nnlib.core import KeyLike, as_key, eval_mode, merge, modules, pure, split
from nnlib.core.kinds import Buffer
from nnlib.kernels.sharding import spec_of
from nnlib.layers.decoding import with_cache
from nnlib.layers.positions import LearnedPositions
from nnlib.models.language import LanguageModel
from nnlib.models.sampling import choose

_FAILED = -1  # the token that logits of NaN give


def _last_logits(model: Any, tokens: jax.Array, key_mask: jax.Array | None) -> jax.Array:
    options: dict[str, Any] = {} if key_mask is None else {"key_mask": key_mask}
    if isinstance(model, LanguageModel) and type(model).__call__ is LanguageModel.__call__:
        return model.logits(model.hidden(tokens, **options)[..., -1, :])  # the head is the largest layer
    logits = model(tokens, **options)
    if getattr(logits, "shape", ())[:-1] != tokens.shape:
        raise TypeError(
            f"generate needs a model that maps tokens {tokens.shape} to one array of logits for each."
        )
    return logits[..., -1, :]


@partial(jax.jit, static_argnames=("room", "top_k"))
def _continue(
    model: Any, prompt: Any, key_mask: Any, count: Any, key: Any, stops: Any, temperature: Any, top_p: Any,
    *, room: int, top_k: int | None,
) -> jax.Array:  # fmt: skip
    """`room` tokens for each prompt, of which the first `count` are generated."""
    batch = prompt.shape[:-1]
    model = with_cache(eval_mode(model), batch, prompt.shape[-1] + room - 1, on_full="nan")
    logits, model = pure(_last_logits)(model, prompt, key_mask)
    graphdef, buffers, weights = split(model, Buffer, ...)  # only the buffers need to go round the loop

    def pick(logits: jax.Array, step: Any) -> jax.Array:
        *rows, vocabulary = spec_of(logits)
        if vocabulary is not None:  # on an Explicit mesh, top_k refuses a split axis
            logits = jax.reshard(logits, jax.P(*rows, None))
        token = choose(
            logits, None if key is None else jax.random.fold_in(key, step), temperature, top_k, top_p
        )
        return jnp.where(jnp.isnan(logits).any(-1), _FAILED, token).astype(jnp.int32)

    def is_over(token: jax.Array) -> jax.Array:
        return (token == _FAILED) | jnp.isin(token, stops)

    def advance(carry: Any) -> Any:
        step, token, out, buffers = carry
        logits, new = pure(_last_logits)(merge(graphdef, buffers, weights), token[..., None], None)
        token = jnp.where(is_over(token), token, pick(logits, step))
        return step + 1, token, out.at[..., step].set(token), split(new, Buffer, ...)[1]

    first = pick(logits, 0)
    start = np.int32(1), first, jnp.repeat(first[..., None], room, -1), buffers
    step, last, out, _ = lax.while_loop(lambda c: (c[0] < count) & ~is_over(c[1]).all(), advance, start)
    return jnp.where(lax.broadcasted_iota(jnp.int32, out.shape, len(batch)) < step, out, last[..., None])


def _round_up(size: int) -> int:
    """16, 32, 64, then a multiple of a quarter of the next power of two."""
    step = max(16, 2 ** (size - 1).bit_length() // (4 if size > 64 else 1))
    return math.ceil(size / step) * step


def _check_options(count: Any, temperature: Any, top_k: Any, top_p: Any) -> None:
    if not isinstance(count, int | np.integer) or count < 0:
        raise ValueError(f"generate needs max_new_tokens to be an int of 0 or more, but got {count!r}.")
    if temperature is not None and not 0 <= temperature < math.inf:
        raise ValueError(f"generate needs a temperature of 0 or more, but got {temperature!r}.")
    if top_k is not None and (not isinstance(top_k, int | np.integer) or top_k < 1):
        raise ValueError(f"generate needs top_k to be an int of 1 or more, or None, but got {top_k!r}.")
    if top_p is not None and not 0 < top_p <= 1:
        raise ValueError(f"generate needs top_p to be above 0 and at most 1, but got {top_p!r}.")


def _array(x: Any) -> Any:
    """NumPy where the values are known: it compiles nothing for a new shape."""
    return x if isinstance(x, jax.core.Tracer) else np.asarray(x)


def _numpy_for(*arrays: Any) -> Any:
    return jnp if any(isinstance(x, jax.core.Tracer) for x in arrays) else np


def _check_prompt(tokens: Any, key_mask: Any) -> None:
    if tokens.ndim == 0 or tokens.size == 0 or tokens.dtype.kind not in "iu":
        raise ValueError(
            f"generate needs integer tokens (..., time) with at least one, but got {tokens.dtype}{list(tokens.shape)}."
        )
    if key_mask is not None and (key_mask.shape, key_mask.dtype) != (tokens.shape, bool):
        raise ValueError(
            f"generate needs key_mask to be bool{list(tokens.shape)}, but got {key_mask.dtype}{list(key_mask.shape)}. "
            "Pass attention_mask == 1."
        )
    if isinstance(key_mask, np.ndarray) and not key_mask[..., -1].all():
        raise ValueError("generate continues from the last token, but key_mask hides one. Pad on the left.")


def generate(
    model: Any,
    tokens: ArrayLike | list[Any],
    max_new_tokens: int,
    *,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    rng: KeyLike | None = None,
    eos_id: int | list[int] | tuple[int, ...] | None = None,
    key_mask: ArrayLike | None = None,
) -> jax.Array:
    """The prompt `tokens` `(..., time)` followed by `max_new_tokens` more, from one compiled loop on a cache.

    It is greedy by default. With `temperature`, `top_k` or `top_p`, applied in that order, it samples, and
    needs `rng`. A sequence that gives one of `eos_id` repeats it to the end, and the loop stops once all have.
    For prompts of several lengths, pad on the left and pass `key_mask`, False at the padding.

    `model` maps tokens to logits, and runs in eval mode. A model of your own must get all that it knows of
    earlier tokens and of positions from layers that `nn.with_cache` serves.

    >>> model = nn.models.GPT2(50, features=8, depth=1, num_heads=2, max_length=16, key=0)
    >>> nn.models.generate(model, [[1, 2, 3]], 4).shape
    (1, 7)
    """
    _check_options(max_new_tokens, temperature, top_k, top_p)
    prompt = given = _array(tokens)
    mask = None if key_mask is None else _array(key_mask)
    _check_prompt(prompt, mask)
    if temperature is None and (top_k is not None or top_p is not None):
        temperature = 1.0
    if temperature and rng is None:
        raise ValueError(
            "generate samples when given a temperature, top_k or top_p, so pass rng=, such as a seed."
        )
    if max_new_tokens == 0:
        return jnp.asarray(given, jnp.int32)

    time, room = prompt.shape[-1], int(max_new_tokens)
    limit = min((layer.max_length for layer in modules(model, LearnedPositions).values()), default=math.inf)
    if time + room - 1 > limit:
        raise ValueError(
            f"generate cannot add {room} tokens to {time}: the model has {limit} positions. Ask for fewer."
        )
    # Rounded sizes let one compiled program serve many calls. Only our own models are known to take padding.
    if isinstance(model, LanguageModel) and _round_up(time) + room - 1 <= limit:
        xp, widths = _numpy_for(prompt, mask), [(0, 0)] * (prompt.ndim - 1) + [(_round_up(time) - time, 0)]
        mask = xp.pad(np.ones(prompt.shape, bool) if mask is None else mask, widths)
        prompt = xp.pad(prompt, widths)
    room = int(min(_round_up(room), limit + 1 - prompt.shape[-1]))

    stops = np.array(() if eos_id is None else eos_id, np.int32).reshape(-1)
    sampling = (
        (as_key(rng), stops, float(temperature)) if temperature and rng is not None else (None, stops, None)
    )
    top_p = float(top_p) if temperature and top_p is not None and top_p < 1 else None
    new = _array(
        _continue(model, prompt, mask, int(max_new_tokens), *sampling, top_p, room=room, top_k=top_k)
    )
    if isinstance(new, np.ndarray) and (new == _FAILED).any():
        raise ValueError(
            "generate got logits of NaN. Check that every token, padding too, is in the vocabulary, "
            "and that the weights are finite."
        )
    return jax.device_put(
        _numpy_for(new, given).concatenate([given.astype(np.int32), new[..., :max_new_tokens]], -1)
    )
