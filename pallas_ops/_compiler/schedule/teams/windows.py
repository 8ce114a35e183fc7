"""Lets a kernel's rows take different stretches of one loop's steps, as pieces of time do.

A program's last parallel axis numbers the pieces. A launch is given `first`, `stride` and `turns`.
Piece p then takes `turns` turns from turn `first + p * stride`, or as many of those as there are.
The steps that fill no turn go to piece 0, in a launch where it reaches them. Where the stride is
not `turns`, the pieces overlap, so they store no ys and leave those odd steps.
"""

import math
from collections.abc import Sequence

from pallas_ops._compiler.kernel_ir import ptx
from pallas_ops._compiler.kernel_ir.code import Code
from pallas_ops._compiler.kernel_ir.instructions import Scope
from pallas_ops._compiler.row_ir.ir import Shape
from pallas_ops._compiler.row_ir.maps import INT32, INT64
from pallas_ops._runtime.sizes import ceil_div

OPERANDS = ("first", "stride", "turns")  # Each is an array of one integer.


def slots_of(rows: Shape, piece_blocks: int, teams_in_block: int) -> int:
    """The number of slots for pieces, over `piece_blocks` blocks or more. Some stay empty."""
    *others, pieces = rows
    return piece_blocks * max(ceil_div(pieces, piece_blocks), teams_in_block // math.prod(others))


def shuffled_piece(code: Code, slot: int, slots: int, piece_blocks: int) -> int:
    """A slot's piece. Pieces go round-robin to blocks, since those of a warp queue for memory."""
    row, column = (code.op(name, slot, by=slots // piece_blocks) for name in ("rem", "div"))
    return code.map("add", code.op("mul", row, by=piece_blocks), column)


class Window:
    """The turns of one row, as values of a thread program."""

    def __init__(
        self, code: Code, exists: int, piece: int, all_turns: int, operands: Sequence[int]
    ) -> None:
        first, stride, turns = operands
        self._code, self._all_turns, self._is_apart = code, all_turns, code.map("eq", stride, turns)
        wide = [code.cast("convert", each, INT64) for each in (first, piece, stride)]
        start = code.map("add", wide[0], code.map("mul", *wide[1:]))
        start = code.cast("convert", code.op("min", start, by=all_turns), INT32)
        self._start = code.map("select", exists, start, code.constant(all_turns))
        self.turns = self._if_any(code.op("lt", self._start, by=all_turns), turns, code.constant(0))
        reaches_the_end = code.op("eq", code.map("add", first, turns), by=all_turns)
        is_first = code.both(exists, code.op("eq", piece, by=0))
        self.is_last = code.both(code.both(is_first, self._is_apart), reaches_the_end)

    def locate(self, turn: int) -> list[int]:
        """Returns an in-range turn to read, whether the row takes it, and whether it stores ys."""
        code, own = self._code, self._code.map("add", self._start, turn)
        is_inside = code.op("lt", own, by=self._all_turns)
        readable = code.op("min", own, by=self._all_turns - 1)
        return [readable, is_inside, code.both(is_inside, self._is_apart)]

    def in_the_last_block(self, value: int, otherwise: int) -> int:
        return self._if_any(self.is_last, value, otherwise)

    def _if_any(self, flag: int, value: int, otherwise: int) -> int:
        """Selects `value` if any thread of the block has the flag, so all take the same turns."""
        return self._code.map("select", ptx.vote(self._code, flag, Scope.BLOCK), value, otherwise)
