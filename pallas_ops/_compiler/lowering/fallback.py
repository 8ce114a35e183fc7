"""Runs a backward loop on XLA, with the GEMMs of its weights' gradients sunk out of the loop.

This serves a loop for which a kernel was planned and then passed over.
"""

import functools
from typing import NamedTuple

from jax.extend.core import Var

from pallas_ops._compiler.loop_ir.loop import Kind, Loop, Results, Run, chain, scan
from pallas_ops._compiler.loop_ir.ops import Values, bytes_of, dtype_of
from pallas_ops._compiler.passes import carries, chunks, products
from pallas_ops._compiler.passes.outside import Outside, linear_operands

_FEWEST_STEPS = 4  # With fewer steps in one GEMM, stacking its operands does not pay.


class _Gradient(NamedTuple):
    """A carry to which each step only adds GEMMs, as it does to the gradient of some weights."""

    terms: list[carries.Term]
    operands: list[Var]


def run(loop: Loop, values: Values, unroll: int, spare: int) -> Results:
    """Runs the loop, in chunks if the GEMMs' stacked operands would exceed `spare` bytes."""
    plain = functools.partial(scan, unroll=unroll)
    stacked = {var for each in _gradients(loop).values() for var in each.operands} - {*loop.xs}
    held = loop.length * sum(map(bytes_of, stacked))
    steps = chunks.chunk_length(loop.length, held, spare)
    if steps < _FEWEST_STEPS:
        return plain(loop, values)
    return chunks.in_chunks(
        steps, loop, values, chain([products.narrowed, _gradients_after], plain)
    )


def _gradients_after(loop: Loop, values: Values, run: Run) -> Results:
    """Replaces each gradient's GEMM in every step by one GEMM after the loop."""
    found = _gradients(loop)
    operands = [var for each in found.values() for var in each.operands if var not in loop.xs]
    moving = {carry: after for carry, after in loop.carries.items() if carry not in found}
    results = run(loop.but(carries=moving, ys=[*loop.ys, *operands]), values)
    outside = Outside(loop, values)
    outside.known |= {var: results.stacked[var] for var in operands}
    for carry, (terms, _) in found.items():
        totals = {term.var: outside.total(term.var) for term in terms}
        results.last[carry] = carries.with_totals(values[carry], dtype_of(carry), terms, totals)
    return results


def _gradients(loop: Loop) -> dict[Var, _Gradient]:
    found = {}
    for carry in loop.carries:
        terms = carries.terms_added(loop, carry)
        dots = [loop.makers.get(end) for end in _ends(loop, terms)]
        if dots and all(dot and products.is_gemm(loop, dot) for dot in dots):
            operands = [var for dot in dots if dot for var in dot.invars]
            if all(loop.kinds[var] != Kind.FIXED for var in operands):
                found[carry] = _Gradient(terms, operands)
    return found


def _ends(loop: Loop, terms: list[carries.Term]) -> list[Var]:
    """Follows the terms back through linear operations other than products, to their sources."""
    ends = dict.fromkeys(term.var for term in terms)
    for op in reversed(loop.ops):
        if op.name != "dot_general" and any(var in ends for var in op.outvars):
            moving = [i for i, var in enumerate(op.invars) if loop.kinds[var] != Kind.FIXED]
            if moving and set(moving) <= set(linear_operands(loop, op)):
                ends = {var: None for var in ends if var not in op.outvars}
                ends |= dict.fromkeys(op.invars[i] for i in moving)
    return list(ends)
