"""Finds the arrays that a kernel keeps in global memory and updates in place.

Registers have no addresses, so a write at a computed index costs a select for every element. A long
buffer, such as a solver's saved states or its checkpoints, is far cheaper in memory. That needs
linear use: once a write has made an array's next version, nothing reads the one before.

Memory is slow to read back, and a tile must wait for all its blocks at each write. So a short table
that is read back, and any table of a tile, stays in registers unless the loop `has_large_tables`.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from jax.extend.core import Var

from . import windows
from .loop import Loop
from .ops import Op, shape_of

READS = ("gather", "dynamic_slice")
# An array leaves the registers if a write to it may choose among more positions than this.
MANY_CHOICES, MANY_CHOICES_IF_READ_BACK = 16, 1024


class GlobalArrays(NamedTuple):
    versions: set[Var]  # every version of such an array, in inner loops too
    last_uses: set[tuple[Op, Var]]  # operations, each with an operand that it may update in place
    starts: set[Var]  # ordinary values that are copied in to initialise such an array


class _Update(NamedTuple):
    op: Op  # a write, or an inner loop that carries the array
    before: Var
    after: Var


@functools.lru_cache(maxsize=64)
def of(loop: Loop) -> GlobalArrays:
    found = GlobalArrays(set(), set(), set())
    if not loop.grid and (loop.has_large_tables or not loop.products):
        _find(loop, found, loop.has_large_tables)
    return found


def _find(loop: Loop, found: GlobalArrays, is_eager: bool) -> None:
    for carry in loop.carries:
        if carry not in found.versions and _is_worth_it(loop, carry, is_eager):
            _add(loop, carry, found)
    for op in (each for each in loop.ops if each.name == "inner_loop"):
        inner = op.params["loop"]
        _find(inner, found, is_eager)
        for carry, before, after in carried(op):
            if carry in found.versions:
                found.versions.add(after)
                if before not in found.versions:
                    found.starts.add(before)
                elif _is_last_use(loop, op, before):
                    found.last_uses.add((op, before))


def _add(loop: Loop, carry: Var, found: GlobalArrays) -> None:
    found.versions.add(carry)
    for op, before, after in updates(loop, carry) or ():
        found.versions.add(after)
        found.last_uses.add((op, before))
        if op.name == "inner_loop":
            _add(op.params["loop"], carry_giving(op, after), found)


def carried(op: Op) -> Iterator[tuple[Var, Var, Var]]:
    """Each carry of an inner loop, with the operand that starts it and the result that ends it."""
    inner = op.params["loop"]
    return zip(inner.carries, op.invars[len(inner.consts) :], op.outvars, strict=False)


def carry_giving(op: Op, result: Var) -> Var:
    return list(op.params["loop"].carries)[op.outvars.index(result)]


def updates(loop: Loop, carry: Var) -> list[_Update] | None:
    """The in-place updates from a carry to its next value, last first, or None if it needs more."""
    found, after = [], loop.carries[carry]
    while after is not carry:
        op = loop.makers.get(after)
        before = operand_updated(op, after) if op else None
        if not (op and before and _is_last_use(loop, op, before)):
            return None
        if op.name == "inner_loop" and updates(op.params["loop"], carry_giving(op, after)) is None:
            return None
        found.append(_Update(op, before, after))
        after = before
    is_alone = list(loop.carries.values()).count(loop.carries[carry]) == 1
    return found if is_alone else None


def operand_updated(op: Op, result: Var) -> Var | None:
    """The previous version of `result`, if `op` writes one window or is a loop that carries it."""
    if op.name == "inner_loop":
        return next((before for _, before, after in carried(op) if after is result), None)
    return op.invars[0] if op.name in windows.WRITES and windows.is_single(op) else None


def _is_last_use(loop: Loop, op: Op, var: Var) -> bool:
    readers = loop.readers[var]
    return var not in (*loop.consts, *loop.xs) and readers[-1] is op and readers.count(op) == 1


def _is_worth_it(loop: Loop, carry: Var, is_eager: bool) -> bool:
    """Whether the carry can live in global memory, and is long enough to gain from that.

    Reading memory back is slow, but a `while_loop`'s buffer seldom holds up the next turn.
    """
    if len(shape_of(carry)) == 0 or not updates(loop, carry):
        return False
    uses = list(_uses(loop, carry))
    if not all(
        op and op.name in (*READS, *windows.WRITES) and op.invars[0] is var for _, op, var in uses
    ):
        return False
    choices = max(
        (windows.choices(op) for _, op, _ in uses if op and op.name in windows.WRITES), default=0
    )
    is_read_back = any(
        op and op.name in READS and not keeps_old_values(it, op) for it, op, _ in uses
    )
    is_open = any(each.is_open for each, *_ in uses)
    is_hot = is_read_back or not any(op and op.name in READS for _, op, _ in uses)
    return choices > (
        MANY_CHOICES if is_eager or is_open or not is_hot else MANY_CHOICES_IF_READ_BACK
    )


def _uses(loop: Loop, first: Var) -> Iterator[tuple[Loop, Op | None, Var]]:
    """Yields (loop, reader, version) for each use of any version of an input, at any depth."""
    later = [each.after for each in updates(loop, first) or ()] if first in loop.carries else []
    for var in first, *later:
        readers = list(loop.readers[var])
        if var is loop.carries.get(first):
            readers.remove(None)
        for op in dict.fromkeys(readers):
            if op and op.name == "inner_loop":
                inner = op.params["loop"]
                for name, operand in zip(inner.inputs, op.invars, strict=True):
                    if operand is var:
                        yield from [(loop, None, var)] if name in inner.xs else _uses(inner, name)
            else:
                yield loop, op, var


def keeps_old_values(loop: Loop, read: Op) -> bool:
    """Whether `read` only fetches the old values for a masked write. A kernel skips such a read."""

    def is_written_back(op: Op | None) -> bool:
        if op is None or op.name in windows.WRITES:
            return op is not None
        is_passed_on = op.name in ("select_n", "broadcast_in_dim", "reshape", "squeeze")
        return is_passed_on and all(map(is_written_back, loop.readers[op.outvars[0]]))

    return all(map(is_written_back, loop.readers[read.outvars[0]]))
