"""Runs a loop speculatively, on the guess that none of its error checks fails.

Equinox's `error_if` is a `cond` around a callback that raises. In a kernel it becomes a trap, which
sets a flag and stops the row's `while_loop`s. XLA's loop then runs, and raises the very same error.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Var

from pallas_ops._compiler.loop_ir.loop import Loop
from pallas_ops._compiler.loop_ir.ops import Op, Pseudo, apply, like, shape_of

from . import motion
from .inner import with_body
from .votes import vote

# A trap takes the rows' flags, and then values that it passes on. It is dead if those values are.
TRAP = Pseudo("trap", lambda flags, *values: list(values))


def has_traps(ops: Sequence[Op]) -> bool:
    inner = (op.params["loop"].ops for op in ops if op.name == "inner_loop")
    return any(op.name == "trap" for op in ops) or any(map(has_traps, inner))


def with_flag(loop: Loop) -> tuple[Loop, Var]:
    """Replaces the traps by a carry that starts false, and tells whether any was sprung."""
    flag = Var(ShapedArray((), np.bool))
    ops, after = _threaded(loop.ops, flag)
    return loop.but(ops=ops, carries=loop.carries | {flag: after}, maxima=frozenset({flag})), flag


def _threaded(ops: Sequence[Op], flag: Var) -> tuple[list[Op], Var]:
    result: list[Op] = []
    for op in ops:
        if op.name == "trap":
            (flag,) = apply(result, _sprung, flag, op.invars[0])
            for source, copy in zip(op.invars[1:], op.outvars, strict=True):
                result.append(Op(lax.reshape_p, [source], [copy], _same_shape(copy)))
        elif op.name == "inner_loop":
            (is_sound,) = apply(result, jnp.logical_not, flag)
            *before, op = motion.predicated([op], is_sound)
            if has_traps([op]):
                op, flag = _carrying(op, flag)
            result += [*before, op]
        else:
            result.append(op)
    return result, flag


def _same_shape(var: Var) -> dict:
    return {"new_sizes": shape_of(var), "dimensions": None, "sharding": None}


def _sprung(flag: Array, flags: Array) -> Array:
    return flag | vote(flags, matters=False)


def _carrying(op: Op, flag: Var) -> tuple[Op, Var]:
    inner, own, result = op.params["loop"], like(flag), like(flag)
    ops, after = _threaded(inner.ops, own)
    carries = inner.carries | {own: after}
    if inner.is_open:
        goes = next(iter(carries))
        (carries[goes],) = apply(ops, lambda goes, stops: goes & ~stops, carries[goes], after)
    return with_body(op, inner.but(ops=ops, carries=carries), {own: flag}, {own: result}), result
