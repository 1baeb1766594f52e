"""The Optimizer, parameter groups, fused Adam and loss scaling."""

from nnlib.optim.adam import fused_adam, fused_adamw
from nnlib.optim.groups import groups
from nnlib.optim.optimizer import Optimizer
from nnlib.optim.scaling import LossScale

__all__ = ["LossScale", "Optimizer", "fused_adam", "fused_adamw", "groups"]
