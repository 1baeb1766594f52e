"""The table from a primitive and an opset to the handler that lowers it."""

from collections.abc import Callable
from typing import Any, TypeVar

from jax.extend.core import Primitive

OPSETS = range(18, 24)
DEFAULT_OPSET = 20  # the first with Gelu

Handler = Callable[..., Any]
H = TypeVar("H", bound=Handler)

_handlers: dict[str, dict[int, Handler]] = {}


def register(*targets: str | Primitive | Callable[..., Any], opset: int = OPSETS[0]) -> Callable[[H], H]:
    """Return a decorator that makes `handler(g, eqn, *inputs)` the lowering of each target.

    A target is a primitive, a primitive's name, or a function under `jax.jit`, whose calls are then lowered
    whole, by name. The handler serves from `opset` on, until one for a later opset takes over, and replaces
    any earlier handler for the same target and opset.

    It gets the graph under construction, the equation (`eqn.params`, and `.shape` and `.dtype` of each of
    `eqn.inputs` and `eqn.outputs`) and one graph value per input. It returns a value, or a list of them:

    - `g.op("Name", *inputs, **attributes)` adds an ONNX node;
    - `g.call(fn, *inputs)` lowers a JAX function in place, and gives a list.

    ```pycon
    >>> from nnlib.onnx import register
    >>> @jax.jit
    ... def my_softsign(x):
    ...     return x / (1 + abs(x))
    >>> @register(my_softsign)
    ... def _(g, eqn, x):
    ...     return g.op("Softsign", x)

    ```
    """

    def decorate(handler: H) -> H:
        for target in targets:
            if isinstance(target, Primitive):
                target = target.name
            name = target if isinstance(target, str) else call_name(target.__name__)
            _handlers.setdefault(name, {})[opset] = handler
        return handler

    return decorate


def call_name(function_name: str) -> str:
    """The key for calls of a jitted function, which no primitive's name can equal."""
    return f"jit({function_name})"


def lookup(name: str, opset: int) -> Handler | None:
    """The newest handler for `name` that `opset` allows."""
    versions = _handlers.get(name, {})
    usable = [since for since in versions if since <= opset]
    return versions[max(usable)] if usable else None
