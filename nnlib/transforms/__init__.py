"""JAX's control flow and gradients for code that writes buffers and draws keys, and `capture`."""

from nnlib.transforms.branches import cond, switch
from nnlib.transforms.gradients import grad, remat, value_and_grad
from nnlib.transforms.lanes import vmap
from nnlib.transforms.loops import scan, while_loop
from nnlib.transforms.recording import capture, tap

__all__ = [
    "capture",
    "cond",
    "grad",
    "remat",
    "scan",
    "switch",
    "tap",
    "value_and_grad",
    "vmap",
    "while_loop",
]
