"""Checkpoints, descriptions of models, and weights from PyTorch."""

from nnlib.io.checkpoints import Checkpoints
from nnlib.io.describe import to_config
from nnlib.io.loading import load, load_partial, read_metadata
from nnlib.io.rebuild import from_config
from nnlib.io.saving import save
from nnlib.io.sharded import load_sharded, save_sharded
from nnlib.io.torch_import import from_torch

__all__ = [
    "Checkpoints",
    "from_config",
    "from_torch",
    "load",
    "load_partial",
    "load_sharded",
    "read_metadata",
    "save",
    "save_sharded",
    "to_config",
]
