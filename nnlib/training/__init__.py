"""The training loop in one line."""

from nnlib.training.history import History as History
from nnlib.training.loop import fit

__all__ = ["fit"]
