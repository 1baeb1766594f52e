"""Modules, filters, split and merge, keys and calls. This package imports nothing else of nnlib."""

from nnlib.core.calls import apply, assign, next_key, pure
from nnlib.core.calls import run_pure as run_pure
from nnlib.core.compare import first_difference as first_difference
from nnlib.core.dicts import merge, modules, split, state, with_state
from nnlib.core.filters import All, Not
from nnlib.core.filters import Filter as Filter
from nnlib.core.filters import select as select
from nnlib.core.filters import select_modules as select_modules
from nnlib.core.graph import check_untied as check_untied
from nnlib.core.graph import walk as walk
from nnlib.core.keys import KeyLike as KeyLike
from nnlib.core.keys import Keys
from nnlib.core.keys import as_key as as_key
from nnlib.core.kinds import Buffer, Frozen, Param
from nnlib.core.module import Module
from nnlib.core.naming import label as label
from nnlib.core.sharding import shard
from nnlib.core.static import fingerprint as fingerprint
from nnlib.core.surgery import map_modules, replace
from nnlib.core.switches import clone, eval_mode, freeze, train_mode, unfreeze

__all__ = [
    "All",
    "Buffer",
    "Frozen",
    "Keys",
    "Module",
    "Not",
    "Param",
    "apply",
    "assign",
    "clone",
    "eval_mode",
    "freeze",
    "map_modules",
    "merge",
    "modules",
    "next_key",
    "pure",
    "replace",
    "shard",
    "split",
    "state",
    "train_mode",
    "unfreeze",
    "with_state",
]
