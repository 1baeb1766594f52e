"""The one switch between a kernel's tuned form and its plain form."""

from contextlib import AbstractContextManager
from typing import Any

import jax

# A user context is part of every trace cache's key, so neither form is served for the other.
_plain = jax.make_user_context(False)


def plain_forms() -> AbstractContextManager[Any]:
    """Trace the plain form of every kernel inside this block, for tests and exporters."""
    return _plain(True)


def tuned_for(platform: str) -> bool:
    """Whether to trace the forms that were tuned for `platform` ("cpu" or "gpu")."""
    return not _plain.value and jax.default_backend() == platform


def tuned_for_old_cpu() -> bool:
    """Whether to trace the forms that work round the CPU backend of JAX 0.10, and would slow a later one."""
    return jax.__version_info__ < (0, 11) and tuned_for("cpu")
