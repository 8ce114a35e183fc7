"""Loop-invariant code motion for large values, such as `softmax(weights)`.

Once they are differentiated outside, the loop need only add up their cotangents.
"""

import jax.numpy as jnp
from jax.extend import core

from pallas_ops._compiler.loop_ir.loop import Kind, Loop, Results, Run, wide_dtype
from pallas_ops._compiler.loop_ir.ops import Op, Values, aval_of, dtype_of, evaluate

_SMALL = 256  # elements. A kernel finishes anything smaller before XLA could launch it.


def hoist(loop: Loop, values: Values, run: Run) -> Results:
    # For each value that could move, the size of the largest const that it comes from.
    sources = {var: aval_of(var).size for var in loop.consts}
    for op in loop.ops:
        if loop.kind_of(op) == Kind.FIXED and _may_move(op) and sources.keys() >= set(op.invars):
            source = max(map(sources.__getitem__, op.invars), default=1)
            if all(aval_of(var).size <= max(source, _SMALL) for var in op.outvars):
                sources |= dict.fromkeys(op.outvars, source)
    moved = {op for op in loop.ops if sources.get(op.outvars[0], 0) > _SMALL}
    inner = loop.but(ops=[op for op in loop.ops if op not in moved])
    values = dict(values)
    evaluate(loop.ops, inner.consts, values)
    return run(inner, values)


def _may_move(op: Op) -> bool:
    """Whether hoisting `op` keeps its derivative.

    A custom rule must act at every step, and a total of 16-bit cotangents would be rounded.
    """
    has_rule = op.name == "custom_lin" or any(core.jaxprs_in_params(op.params))
    floats = [each for each in map(dtype_of, op.outvars) if jnp.issubdtype(each, jnp.floating)]
    return not has_rule and all(wide_dtype(each) == each for each in floats)
