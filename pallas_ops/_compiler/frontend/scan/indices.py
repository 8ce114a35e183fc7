"""Constant propagation into a step, for the indices with which it reads or writes a large state.

JAX hoists them out of a step when it differentiates it, and passes a table that the step closes
over as an operand. Only with their values can the compiler tell that `u.at[1:-1].set` is a stencil.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Var, jaxpr_as_fun

from pallas_ops._compat import compat, compat_trace
from pallas_ops._compiler.loop_ir import windows
from pallas_ops._compiler.loop_ir.loop import Loop, loop_of
from pallas_ops._compiler.loop_ir.ops import (
    CONSTANT,
    PLAIN_CALLS,
    Op,
    aval_of,
    called_jaxpr,
    free_variables,
    inline,
    like,
    needed,
)
from pallas_ops._compiler.row_ir.folding import known_indices
from pallas_ops._compiler.row_ir.indexing import RULES as INDEXING

_MOST_INDICES, _DEEPEST = 96, 40  # in an array, and operations that lead to it
_LARGE_STATE, _LARGE_WINDOW = 1024, 16  # elements


type _Elements = tuple[int, ...]


def with_known_indices(scan: Any, operands: Sequence[Any]) -> Any:
    """Returns a scan equation's jaxpr, with the values of its known indices written into it."""
    jaxpr, (consts, carries, *_) = scan.params["jaxpr"], compat.scan_layout(scan)
    given = enumerate(zip(operands[:consts], jaxpr.in_avals, strict=False))
    numbers = [number for number, (_, aval) in given if _is_index(aval)]
    if not numbers or jaxpr.effects:
        return jaxpr
    # Outside `jit`, the places of single points are usually data, and each would compile anew.
    least = 1 if compat_trace.is_building_a_jaxpr() else _LARGE_WINDOW
    history = _History()
    used = _indexing_consts(jaxpr, consts, carries, least).intersection(numbers)
    variables = {number: history.variable(operands[number]) for number in sorted(used)}
    known = known_indices(history.ops)
    chosen = tuple(
        (i, tuple(known[it].ravel().tolist())) for i, it in variables.items() if it in known
    )
    return _specialised(jaxpr, chosen) if chosen else jaxpr


def _is_index(aval: Any) -> bool:
    is_plain = isinstance(aval, jax.core.ShapedArray) and isinstance(aval.dtype, np.dtype)
    return is_plain and aval.dtype.kind in "biu" and aval.size in range(1, _MOST_INDICES + 1)


class _History:
    """Recovers the operations that led to some arrays, in the jaxpr that is being built."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self._variables: dict[Any, Var] = {}  # by that jaxpr's own

    def variable(self, value: Any, depth: int = _DEEPEST) -> Var:
        """Returns a variable for the array. It has no operation if the array is an argument."""
        var = Var(jax.typeof(value))
        if not (depth and _is_index(var.aval)):
            return var
        if (constant := compat_trace.constant_in(value)) is not None:
            self.ops.append(Op(CONSTANT, (), [var], {"value": constant}))
            return var
        own, eqn, operands = compat_trace.making_of(value) or (None, None, ())
        if eqn and own not in self._variables:
            args = [self.variable(each, depth - 1) for each in operands]
            if eqn.primitive.name in PLAIN_CALLS:
                results = inline(self.ops, called_jaxpr(eqn), args)
            else:
                results = list(map(like, eqn.outvars))
                self.ops.append(Op(eqn.primitive, args, results, eqn.params))
            self._variables.update(zip(eqn.outvars, results, strict=True))
        return self._variables.get(own, var)


@compat_trace.cached_by_jaxpr
def _indexing_consts(jaxpr: Any, consts: int, carries: int, least: int) -> set[int]:
    """The numbers of the consts that alone place a window of at least `least` elements."""
    loop, ends = loop_of(jaxpr, consts, carries, length=1)
    indices = [var for op in loop.ops for var in _indices(loop, op, least)]
    sources = set(free_variables(needed(loop.ops, indices), indices))
    return {number for number, var in enumerate(ends.inputs) if var in sources}


def _indices(loop: Loop, op: Op, least: int) -> Iterator[Var]:
    if op.name == "scan":
        used = _indexing_consts(op.params["jaxpr"], *compat.scan_layout(op)[:2], least)
        yield from filter(loop.is_fixed, map(op.invars.__getitem__, used))
    elif op.name in INDEXING and not loop.is_fixed(op.outvars[0]):
        is_read = op.name in ("gather", "dynamic_slice")
        part = op.outvars[0] if is_read else op.invars[windows.updates_position(op)]
        indices = [var for var in op.invars[1:] if var is not part]
        is_large = aval_of(op.invars[0]).size >= _LARGE_STATE and aval_of(part).size >= least
        yield from indices if is_large and all(map(loop.is_fixed, indices)) else ()


@compat_trace.cached_by_jaxpr
def _specialised(jaxpr: Any, known: tuple[tuple[int, _Elements], ...]) -> Any:
    def step(*args: Array) -> list[Array]:
        values = list(args)
        for number, elements in known:  # A jaxpr keeps only scalars as literals.
            parts = [lax.full((1,), each, args[number].dtype) for each in elements]
            array = lax.concatenate(parts, 0).reshape(args[number].shape)
            values[number] = compat_trace.with_weak_type_of(jaxpr.in_avals[number], array)
        return jaxpr_as_fun(jaxpr)(*values)

    return jax.make_jaxpr(step)(*jaxpr.in_avals)
