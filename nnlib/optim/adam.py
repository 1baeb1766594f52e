"""Adam and AdamW with the mathematics of PyTorch's fused optimizers."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nnlib.core.layout import is_node
from nnlib.optim.masters import full_precision


class FusedAdamState(NamedTuple):
    """`learning_rate` is None under a schedule, and `nu_max` without AMSGrad."""

    count: jax.Array  # type: ignore[assignment]  # optax's name, which hides tuple.count
    learning_rate: jax.Array | None
    mu: Any
    nu: Any
    nu_max: Any


class _Rate:
    """A learning rate that `init` moves into the state. After that its value is no reason to compile again."""

    def __init__(self, value: Any) -> None:
        self.value, self.is_stored = value, False

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, _Rate) and self.is_stored and other.is_stored)


class _Options(NamedTuple):
    rate: _Rate | Callable[[jax.Array], Any]
    b1: Any
    b2: Any
    eps: Any
    weight_decay: Any
    amsgrad: bool
    maximize: bool
    mask: Any
    decoupled: bool


def _init(options: _Options, params: Any) -> FusedAdamState:
    def zeros() -> Any:
        return jax.tree.map(lambda p: jnp.zeros_like(p, full_precision(p.dtype)), params)

    rate = None
    if isinstance(options.rate, _Rate):
        rate, options.rate.is_stored = jnp.asarray(options.rate.value, jnp.result_type(float)), True
    return FusedAdamState(
        jnp.zeros((), jnp.int32), rate, zeros(), zeros(), zeros() if options.amsgrad else None
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _step(decay: str | None, maximize: bool, scalars: Any, g: Any, p: Any, mu: Any, nu: Any, top: Any) -> Any:
    """One parameter's `(update, mu, nu, nu_max)`. It is jitted so that each shape is traced only once."""
    if jnp.iscomplexobj(mu):  # as in PyTorch, a complex number is two real ones
        parts = (jax.tree.map(part, (g, p, mu, nu, top)) for part in (jnp.real, jnp.imag))
        return jax.tree.map(jax.lax.complex, *(_step(decay, maximize, scalars, *part) for part in parts))
    rate, step_size, root_correction, new1, b2, new2, eps, weight_decay = (
        x.astype(mu.dtype) for x in scalars
    )
    g = -g.astype(mu.dtype) if maximize else g.astype(mu.dtype)
    if decay == "coupled":
        g = g + weight_decay * p.astype(mu.dtype)
    mu = mu + new1 * (g - mu)
    nu = b2 * nu + new2 * g * g
    top = None if top is None else jnp.maximum(top, nu)
    update = -step_size * mu / (jnp.sqrt(nu if top is None else top) / root_correction + eps)
    if decay == "decoupled":
        update = update - rate * weight_decay * p.astype(mu.dtype)
    return update, mu, nu, top


def _update(
    options: _Options, grads: Any, state: FusedAdamState, params: Any = None, **_: Any
) -> tuple[Any, FusedAdamState]:
    stored = state.learning_rate
    if not isinstance(options.rate, _Rate):
        rate = options.rate(state.count)
    elif options.rate.is_stored and stored is not None:
        rate = stored
    else:  # another transformation made this state, as under optax.inject_hyperparams
        rate = options.rate.value
        stored = None if stored is None else jnp.asarray(rate, stored.dtype)
    count = optax.safe_increment(state.count)
    new1, new2 = 1 - options.b1, 1 - options.b2
    # 1 - b**count, without the cancellation that costs float32 four digits at b = 0.999.
    correction1, correction2 = (-jnp.expm1(count * jnp.log1p(-1.0 * new)) for new in (new1, new2))
    scalars: Any = (
        rate,
        rate / correction1,
        jnp.sqrt(correction2),
        new1,
        options.b2,
        new2,
        options.eps,
        options.weight_decay,
    )
    scalars = tuple(map(jnp.asarray, scalars))

    decays = not (isinstance(options.weight_decay, int | float) and options.weight_decay == 0)
    if decays and params is None:
        raise ValueError("Weight decay needs the parameters. Call tx.update(grads, state, params).")
    leaves, treedef = jax.tree.flatten(grads)
    mask = True if options.mask is None or not decays else options.mask
    mask = mask(params) if callable(mask) and not is_node(mask) else mask
    kind = ("decoupled" if options.decoupled else "coupled") if decays else None
    others = (
        [None] * len(leaves) if tree is None else treedef.flatten_up_to(tree)
        for tree in (params, state.mu, state.nu, state.nu_max)
    )
    results = [
        _step(kind if is_decayed else None, options.maximize, scalars, *arrays)
        for is_decayed, *arrays in zip(
            jax.tree.leaves(jax.tree.broadcast(mask, grads)), leaves, *others, strict=True
        )
    ]
    updates, mu, nu, top = (treedef.unflatten([result[i] for result in results]) for i in range(4))
    return updates, FusedAdamState(count, stored, mu, nu, top if options.amsgrad else None)


def _adam(
    name: str, learning_rate: optax.ScalarOrSchedule, *settings: Any
) -> optax.GradientTransformationExtraArgs:
    options = _Options(learning_rate if callable(learning_rate) else _Rate(learning_rate), *settings)
    limits = {"learning_rate": jnp.inf, "b1": 1, "b2": 1, "eps": jnp.inf, "weight_decay": jnp.inf}
    for (option, limit), value in zip(limits.items(), (learning_rate, *settings), strict=False):
        if isinstance(value, int | float) and not 0 <= value < limit:
            raise ValueError(f"nn.{name} needs {option} in [0, {limit}), but got {value}.")
        if (
            not (option == "learning_rate" and callable(value))
            and getattr(value, "shape", () if isinstance(value, int | float) else None) != ()
        ):
            raise TypeError(
                f"nn.{name} needs a scalar for {option}, but got {value!r}. For a sweep, use jax.vmap."
            )
    return optax.GradientTransformationExtraArgs(
        functools.partial(_init, options), functools.partial(_update, options)
    )


def fused_adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    *,
    amsgrad: bool = False,
    maximize: bool = False,
    mask: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """`torch.optim.Adam` as an optax transformation. At step `t`, for a parameter `p` with gradient `g`:

        g = (-g if maximize else g) + weight_decay * p
        mu = b1 * mu + (1 - b1) * g
        nu = b2 * nu + (1 - b2) * g**2
        p = p - learning_rate * mu / (1 - b1**t) / (sqrt(nu / (1 - b2**t)) + eps)

    `learning_rate` is a number, an array or a schedule. A number or an array lives in the state, so another
    one compiles nothing, and `optax.tree.set(state, learning_rate=...)` changes it. With `amsgrad`, the largest
    `nu` so far is used, taken before bias correction where optax takes it after. `mask` is a tree of bools, or
    a function of the parameters that returns one: True means decay. Arithmetic and moments are at least float32.

    >>> opt = nn.Optimizer(nn.Linear(2, 1, key=0), nn.fused_adam(1e-3, amsgrad=True))
    >>> opt = opt.with_opt_state(optax.tree.set(opt.opt_state, learning_rate=1e-4))
    """
    return _adam("fused_adam", learning_rate, b1, b2, eps, weight_decay, amsgrad, maximize, mask, False)


def fused_adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    *,
    amsgrad: bool = False,
    maximize: bool = False,
    mask: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """`torch.optim.AdamW`: `nn.fused_adam` with the decay `p = p - learning_rate * weight_decay * p` instead.

    The decay defaults to PyTorch's 1e-2, where optax's is 1e-4.

    >>> matrices = lambda params: jax.tree.map(lambda p: p.ndim > 1, params)
    >>> opt = nn.Optimizer(nn.Linear(2, 1, key=0), nn.fused_adamw(1e-3, weight_decay=0.1, mask=matrices))
    """
    return _adam("fused_adamw", learning_rate, b1, b2, eps, weight_decay, amsgrad, maximize, mask, True)
