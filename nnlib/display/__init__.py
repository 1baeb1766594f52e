"""Looking at models: the notebook view, `summary`, `diff` and `find_nan`."""

import sys
from typing import Any

from nnlib.core import Module
from nnlib.display.diffs import diff
from nnlib.display.ipython import allow_completion, follow_edits
from nnlib.display.nans import find_nan
from nnlib.display.summaries import summary
from nnlib.optim import Optimizer

__all__ = ["diff", "find_nan", "summary"]


def _repr_html_(self: Any) -> str:
    from nnlib.display.tree import to_html

    return to_html(self)


def _treescope_repr(self: Any, path: str | None, subtree_renderer: Any) -> Any:
    from nnlib.display.tree import render

    return render(self)


# The packages below this one cannot import it, so their classes get their views from here.
_shown: Any
for _shown in (Module, Optimizer):
    _shown._repr_html_, _shown.__treescope_repr__ = _repr_html_, _treescope_repr

if "IPython" in sys.modules and (_shell := sys.modules["IPython"].get_ipython()):
    follow_edits(_shell)
    allow_completion()
