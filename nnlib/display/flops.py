"""Counting the operations of matrix products and convolutions in a jaxpr."""

import math
from collections import Counter
from typing import Any

SCOPE = "nnlib.module."  # a `jax.named_scope` with this prefix collects what runs inside it


def _own(eqn: Any) -> int:
    """Two operations for each multiply-add of one equation."""
    name, params = eqn.primitive.name, eqn.params
    if name == "conv_general_dilated":
        kernel = eqn.invars[1].aval.shape
        taps = math.prod(kernel) // max(1, kernel[params["dimension_numbers"].rhs_spec[0]])
        # A transposed convolution skips the zeros between its inputs.
        return 2 * eqn.outvars[0].aval.size * taps // math.prod(params["lhs_dilation"])
    if name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
    elif name == "ragged_dot_general":
        (contracted, _), _ = params["ragged_dot_dimension_numbers"].dot_dimension_numbers
    else:
        return 0
    return 2 * eqn.outvars[0].aval.size * math.prod(eqn.invars[0].aval.shape[i] for i in contracted)


def count_flops(jaxpr: Any) -> Counter[tuple[str, ...]]:
    """The operations under each nesting of scopes.

    A scan counts each step, a branch its dearest arm, and a while loop one pass.
    """
    from jax.extend.core import jaxprs_in_params  # on use, as it is slow to import

    counts: Counter[tuple[str, ...]] = Counter()
    for eqn in jaxpr.eqns:
        parts = [count_flops(inner) for inner in jaxprs_in_params(eqn.params)]
        times = 1
        if eqn.primitive.name == "cond":
            parts = [max(parts, key=Counter.total)]
        elif eqn.primitive.name == "scan":
            times = eqn.params["length"]
        elif eqn.primitive.name == "shard_map":
            times = eqn.params["mesh"].size
        if found := sum(parts, Counter({(): _own(eqn)})):
            names = (scope.name for scope in eqn.source_info.name_stack.stack)
            scopes = tuple(name.removeprefix(SCOPE) for name in names if name.startswith(SCOPE))
            for inner_scopes, count in found.items():
                counts[scopes + inner_scopes] += times * count
    return counts
