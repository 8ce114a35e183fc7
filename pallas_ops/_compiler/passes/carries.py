"""Passes that remove the carries that need no loop: invariants, counters, buffers and sums."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Var

from pallas_ops._compiler.loop_ir import sums, windows
from pallas_ops._compiler.loop_ir.loop import Kind, Loop, Results, Run, wide_dtype
from pallas_ops._compiler.loop_ir.ops import (
    Op,
    Values,
    apply,
    aval_of,
    bytes_of,
    dtype_of,
    evaluate,
    free_variables,
    like,
    needed,
    shape_of,
)
from pallas_ops._runtime import sharding

_ADDITIONS = ("add", "add_any", "sub")
_SMALL_BUFFER = 16  # positions. A buffer with no more is written more cheaply in registers.
_MANY_UNREAD = 12  # carries. Fewer cost a kernel less than the launches of one more step would.
_MOST_NUMBERED = 2**24  # steps
_MOST_REWRITES, _LARGEST_OUTPUT = 3, 2**31  # times a buffer's bytes, and bytes


class Term(NamedTuple):
    var: Var
    is_negated: bool


def unchanged(loop: Loop, values: Values, run: Run) -> Results:
    """Turns each loop-invariant carry into a const."""
    results = run(without_unchanged(loop), values)
    return results._replace(last={each: values[each] for each in loop.carries} | results.last)


def without_unchanged(loop: Loop) -> Loop:
    return loop.but(carries={var: after for var, after in loop.carries.items() if var is not after})


def unread(loop: Loop, values: Values, run: Run) -> Results:
    """Removes the carries that no step reads, and computes them by repeating the last step.

    A simulator's state has dozens of such derived fields, and the loop then keeps only its sources.
    """
    idle = [carry for carry in loop.carries if not loop.readers[carry]]
    live = {carry: after for carry, after in loop.carries.items() if carry not in idle}
    if len(idle) < max(_MANY_UNREAD, len(live)) or loop.length < 2:
        return run(loop, values)
    wanted = [loop.carries[carry] for carry in idle]
    read = set(free_variables(needed(loop.ops, wanted), wanted))
    earlier = {like(carry): carry for carry in live if carry in read}
    starts = {copy: values[carry] for copy, carry in earlier.items()}
    results = run(loop.but(carries=live | earlier), values | starts)
    known = values | {carry: results.last[copy] for copy, carry in earlier.items()}
    known |= {x: values[x][0 if loop.reverse else -1] for x in loop.xs}
    arrays = map(jnp.asarray, evaluate(loop.ops, wanted, known), map(dtype_of, idle))
    return results._replace(last=results.last | dict(zip(idle, arrays, strict=True)))


def counters(loop: Loop, values: Values, run: Run) -> Results:
    """Replaces each integer induction variable by its closed form in the step number."""
    number = Var(jax.core.ShapedArray((), jnp.int32))
    ops: list[Op] = []
    values, renamed, last = dict(values), {}, {}
    for carry in loop.carries:
        if not jnp.issubdtype(dtype_of(carry), jnp.integer):
            continue
        terms = terms_added(loop, carry, may_be_read=True)
        if not terms or any(loop.kinds[each.var] != Kind.FIXED for each in terms):
            continue
        amounts = evaluate(loop.ops, [each.var for each in terms], dict(values))
        stride = jnp.zeros_like(values[carry])
        for term, amount in zip(terms, amounts, strict=True):
            stride = lax.sub(stride, amount) if term.is_negated else lax.add(stride, amount)
        first, each_step = like(carry), Var(jax.typeof(stride))
        values |= {first: values[carry], each_step: stride}
        (renamed[carry],) = apply(ops, _counted, first, each_step, number)
        last[carry] = _counted(values[carry], stride, jnp.int32(loop.length))
    if not renamed:
        return run(loop, values)

    for carry, count in renamed.items():
        ops.append(Op(lax.copy_p, [count], [carry]))
    values[number] = step_numbers(loop)
    moving = {each: after for each, after in loop.carries.items() if each not in renamed}
    results = run(loop.but(ops=[*ops, *loop.ops], carries=moving, xs=[*loop.xs, number]), values)
    return results._replace(last=results.last | last)


def _counted(first: Array, stride: Array, steps: Array) -> Array:
    return first + stride * steps.astype(stride.dtype)


def step_numbers(loop: Loop) -> Array:
    """For each index along xs, how many steps come before it."""
    numbers = lax.iota(jnp.int32, loop.length)
    return loop.length - 1 - numbers if loop.reverse else numbers


def short_counters(loop: Loop, values: Values, run: Run) -> Results:
    """Applies `counters` if the array of step numbers is small, since no chunks bound it yet."""
    return counters(loop, values, run) if loop.length <= _MOST_NUMBERED else run(loop, values)


def buffers(loop: Loop, values: Values, run: Run) -> Results:
    """Fills each write-only carry, such as `buffer.at[t].set(v)`, by one scatter after the loop."""
    return _filled_afterwards(_private_writes(loop), loop, values, run)


def outputs_in_carries(loop: Loop, values: Values, run: Run) -> Results:
    """Applies `buffers` where that keeps derivatives, and takes about as much memory as it saves.

    That excludes a ring buffer, whose writes far exceed its size, and a maximum, whose ties share a
    gradient unequally.
    """

    def is_output(write: Op) -> bool:
        written = loop.length * sum(map(bytes_of, write.invars[1:]))
        is_small = written <= min(_MOST_REWRITES * bytes_of(write.invars[0]), _LARGEST_OUTPUT)
        return is_small and write.name in windows.OVERWRITES

    writes = {carry: op for carry, op in _private_writes(loop).items() if is_output(op)}
    return _filled_afterwards(writes, loop, values, run)


def _private_writes(loop: Loop) -> dict[Var, Op]:
    writes = {}
    for carry, after in loop.carries.items():
        op = loop.makers.get(after)
        if op and op.name in windows.WRITES and op.invars[0] is carry:
            is_private = loop.readers[carry] == [op] and loop.readers[after] == [None]
            if is_private and windows.choices(op) > min(_SMALL_BUFFER, loop.length - 1):
                writes[carry] = op
    return writes


def _filled_afterwards(writes: dict[Var, Op], loop: Loop, values: Values, run: Run) -> Results:
    if not writes:
        return run(loop, values)
    moving = {each: after for each, after in loop.carries.items() if each not in writes}
    written = [each for op in writes.values() for each in op.invars[1:]]
    results = run(loop.but(carries=moving, ys=[*loop.ys, *written]), values)
    for carry, op in writes.items():
        streams = [results.stacked[each] for each in op.invars[1:]]
        streams = [each[::-1] if loop.reverse else each for each in streams]
        fill = sharding.ignoring_types(functools.partial(windows.write_all, op), aval_of(carry))
        results.last[carry] = fill(values[carry], streams)
    return results


def running_sums(loop: Loop, values: Values, run: Run) -> Results:
    """Recognises reductions: a carry that is only added to becomes a sum, taken in any order.

    The terms of one step are added first, since they may cancel.
    """
    found = {each: terms for each in loop.carries if (terms := terms_added(loop, each))}
    ops, shares = list(loop.ops), {each: loop.share_of(each) for each in found}
    for carry, terms in found.items():
        if len(terms) > 1:
            net = functools.partial(_net, terms, wide_dtype(dtype_of(carry)), shares[carry])
            found[carry] = [Term(apply(ops, net, *(term.var for term in terms))[0], False)]
            shares[carry] **= 2  # The net is a share of the terms, and its total a share of that.
    moving = {each: after for each, after in loop.carries.items() if each not in found}
    summed = [*loop.sums, *(term.var for (term,) in found.values())]
    results = run(loop.but(ops=ops, carries=moving, sums=summed), values)
    for carry, terms in found.items():
        start, dtype = values[carry], dtype_of(carry)
        results.last[carry] = with_totals(start, dtype, terms, results.summed, shares[carry])
    return results


def _net(terms: list[Term], dtype: np.dtype, share: float, *arrays: Array) -> Array:
    pairs = zip(terms, (sums.scaled(each.astype(dtype), share) for each in arrays), strict=True)
    return functools.reduce(jnp.add, (-it if term.is_negated else it for term, it in pairs))


def with_totals(
    start: Array, dtype: np.dtype, terms: list[Term], totals: Values, share: float = 1
) -> Array:
    """The last value of a running sum, rounded once, from this share of each term's total."""
    total = jnp.asarray(start, wide_dtype(dtype))
    for var, is_negated in terms:
        total = sums.added(total, -totals[var] if is_negated else totals[var], share)
    return total.astype(dtype)


def terms_added(loop: Loop, carry: Var, may_be_read: bool = False) -> list[Term]:
    """The terms that each step adds to the carry, or none if it is updated in another way."""

    def paths(var: Var, terms: list[Term]) -> Iterator[tuple[Var, list[Term]]]:
        for op in loop.readers[var]:
            if op and op.name in _ADDITIONS and shape_of(op.outvars[0]) == shape_of(carry):
                side = int(op.invars[0] is not var)
                if not (side and op.name == "sub"):
                    yield op.outvars[0], [*terms, Term(op.invars[1 - side], op.name == "sub")]

    if dtype_of(carry) == jnp.bool:
        return []
    pending: list[tuple[Var, list[Term]]] = [(carry, [])]
    seen = set()
    while pending:
        var, terms = pending.pop()
        if var in seen or not (may_be_read or len(loop.readers[var]) == 1):
            continue
        if var is loop.carries[carry]:
            return terms
        seen.add(var)
        pending += paths(var, terms)
    return []
