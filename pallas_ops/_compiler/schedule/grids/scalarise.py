"""Scalar replacement for a jammed program. It adds these operations to a team's scalar program.

place, half   as in `jam.py`
post          writes a word to the `DoubleBuffer` in `detail`, given a half, an index and a mask
collect       reads such a word, given a half and an index. It awaits its other arguments
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pallas_ops._compiler.kernel_ir.lanes import (
    Codes,
    Team,
    filled,
    in_every_lane,
    in_memory,
    owners_of,
    uniform,
    word_count,
)
from pallas_ops._compiler.kernel_ir.scalarise import Store
from pallas_ops._compiler.row_ir.ir import Factor, Node, Port, Program
from pallas_ops._compiler.row_ir.maps import BOOL, INT32, identity
from pallas_ops._compiler.schedule.teams.scalarise import TeamScalariser
from pallas_ops._runtime.device import WARP
from pallas_ops._runtime.sizes import round_up

MOST_SELECTED = 2  # elements of a table. Each point would repeat the selects among more.


@dataclass(frozen=True, eq=False)
class DoubleBuffer:
    """A double buffer of words, in a block's shared memory or in the mailbox of all blocks."""

    words: int
    is_mailed: bool


class Multiple(NamedTuple):
    """What is known of a `place`: it is a multiple of `of`, at least 0 and less than `below`."""

    of: int
    below: int


class _Posted(NamedTuple):
    """A value that has been written, with a buffer for each of its words."""

    half: int
    buffers: Sequence[DoubleBuffer]
    writes: Sequence[int]
    dtype: np.dtype


class GridScalariser(TeamScalariser):
    most_selected = MOST_SELECTED

    def __init__(
        self,
        program: Program,
        team: Team,
        strides: Sequence[Sequence[int]],
        reloaded: Collection[int],
        most_cells: int,
        threads: int,
        blocks: int,
    ) -> None:
        """`blocks` is how many share a mailbox."""
        super().__init__(program, team, list(strides), reloaded, most_cells)
        self.threads, self.blocks = threads, blocks
        self._offers: dict[Node, list[_Posted]] = {}  # for each element
        self._gathered: dict[int, _Posted] = {}  # by the port that stands for it

    def _value(self, node: Node) -> Codes:
        s = self.scalars
        match node.op:
            case "place":
                return uniform(self._place(*node.detail, dtype=node.dtype))
            case "half":
                return uniform(s.add("half", (), INT32, len(s.values), len(s.blocks) - 1))
            case "offer":
                half, *values = (it for arg in node.args for it in self._elements(arg))
                self._offers[node] = [self._offered(half, it, node.detail) for it in values]
                return self.codes[node.args[0]]
            case "received":
                other = s.map("add", self._place("thread"), s.constant(node.detail))
                other = s.map("and", other, s.constant(self.threads - 1))
                found = [self._collected(it, other) for it in self._offers[node.args[0]]]
                return uniform(found).reshape(node.shape)
            case "total":
                combiner, offers = node.args[0].detail, self._offers[node.args[0]]
                found = [self._reduced(combiner, it, self.blocks) for it in offers]
                return uniform(found).reshape(node.shape)
            case "gathered":
                return self._gather(node)
            case "placed":  # Only `_stores` reads it.
                return self.codes[node.args[0]]
        return super()._value(node)

    def _map(self, node: Node, *operands: int) -> int:
        s = self.scalars
        if node.detail == "ge" and (flag := self._compared(*operands)) is not None:
            return flag
        if node.detail == "select":  # A case that selects by the same flag has only one side.
            cases = ((s.values[case], case) for case in operands[1:])
            operands = (
                operands[0],
                *(
                    it.args[side] if it.op == "select" and it.args[0] == operands[0] else case
                    for side, (it, case) in enumerate(cases, 1)
                ),
            )
        return super()._map(node, *operands)

    def _compared(self, index: int, bound: int) -> int | None:
        """Simplifies `index >= bound`, where the index is a `Multiple` plus a constant."""
        s, least = self.scalars, self.scalars.known(bound)
        while least is not None and s.values[index].op == "add":
            index, other = sorted(s.values[index].args, key=lambda it: s.known(it) is not None)
            least = None if s.known(other) is None else int(least) - int(s.known(other))
        value = s.values[index]
        if (
            least is None
            or value.op != "place"
            or not isinstance(known := value.detail[-1], Multiple)
        ):
            return None
        least = round_up(int(least), known.of)
        if 0 < least < known.below:
            return s.map("ge", index, s.constant(least))
        return s.constant(least <= 0, BOOL)

    def _place(self, *name: object, dtype: np.dtype = INT32) -> int:
        return self.scalars.add("place", (), dtype, name)

    def _elements(self, node: Node) -> list[int]:
        return self.lanes.fetch(self.codes[node], in_every_lane(node.size))

    def _posted(
        self, half: int, size: int, is_mailed: bool, parts: Sequence[tuple[int, int, int]]
    ) -> _Posted:
        """Writes (index, mask, value) triples to new buffers of `size` words."""
        s, dtype = self.scalars, self.scalars.dtype(parts[0][2])
        buffers = [DoubleBuffer(size, is_mailed) for _ in range(word_count(dtype))]
        writes = [
            s.add("post", (half, index, mask, word), INT32, buffer)
            for index, mask, value in parts
            for buffer, word in zip(buffers, self.lanes.words(value), strict=True)
        ]
        return _Posted(half, buffers, writes, dtype)

    def _collected(self, posted: _Posted, index: int) -> int:
        args = posted.half, index, *posted.writes
        words = [self.scalars.add("collect", args, INT32, buffer) for buffer in posted.buffers]
        return self.lanes.from_words(words, posted.dtype)

    def _offered(self, half: int, value: int, combiner: str | None) -> _Posted:
        """Posts a value for the block's threads, or with a `combiner` the block's total for all."""
        s, thread = self.scalars, self._place("thread")
        if not combiner:
            return self._posted(
                half, self.threads, False, [(thread, s.constant(True, BOOL), value)]
            )

        def starts(group: int) -> int:
            return s.map("eq", s.map("and", thread, s.constant(group - 1)), s.constant(0))

        warps, warp = self.threads // WARP, s.map("div", thread, s.constant(WARP))
        value = self._where(starts(self.lanes.count), value, combiner)
        part = warp, starts(WARP), self._in_warp(combiner, value, WARP)
        total = self._reduced(combiner, self._posted(half, warps, False, [part]), warps)
        return self._posted(
            half, self.blocks, True, [(self._place("rank"), starts(self.threads), total)]
        )

    def _where(self, flag: int, value: int, combiner: str) -> int:
        s, dtype = self.scalars, self.scalars.dtype(value)
        return s.map("select", flag, value, s.constant(identity(combiner, dtype), dtype))

    def _in_warp(self, combiner: str, value: int, width: int) -> int:
        for bit in range(width.bit_length() - 1):
            value = self.lanes.with_partner(combiner, value, value, 1 << bit)
        return value

    def _reduced(self, combiner: str, posted: _Posted, count: int) -> int:
        """Reduces `count` posted values. Every warp takes the same order, so all round alike."""
        s, width, terms = self.scalars, min(1 << (count - 1).bit_length(), WARP), []
        lane = s.map("and", self._place("thread"), s.constant(width - 1))
        for first in range(0, count, width):
            index = s.map("add", lane, s.constant(first))
            term = self._collected(posted, s.map("min", index, s.constant(count - 1)))
            is_inside = s.map("lt", index, s.constant(count))
            terms.append(term if first + width <= count else self._where(is_inside, term, combiner))
        return self._in_warp(combiner, self.lanes.combine(combiner, terms), width)

    def _gather(self, node: Node) -> Codes:
        """Posts the team's points. The result is read from the mailbox, as if it were a port."""
        s, (half, *values), parts = self.scalars, node.args, []
        for point, value in enumerate(values):
            first = s.map("mul", self._place("index", point), s.constant(value.size))
            for scalar, elements, is_live in self._laid_out(value):
                mask = s.map("and", self._place("exists", point, dtype=BOOL), is_live)
                parts.append((s.map("add", first, self.lanes.per_lane(elements)), mask, scalar))
        port = len(self.ports)
        self.ports.append(Port(node, (Factor(node.size, None),)))
        self.strides = [*self.strides, [1]]
        self._gathered[port] = self._posted(
            owners_of(self.codes[half]).item(), node.size, True, parts
        )
        return in_memory(port, node.shape)

    def _laid_out(self, node: Node) -> list[tuple[int, np.ndarray, int]]:
        """A node's scalars, each with its lanes' elements, and whether a lane writes it."""
        lanes, at, found = self.lanes, self._stored_positions(node), []
        for scalar, positions in zip(lanes.fetch(self.codes[node], at), at, strict=True):
            is_live = positions >= 0 if len(positions) > 1 else np.arange(lanes.count) == 0
            found.append((scalar, filled(positions, positions >= 0), lanes.per_lane(is_live)))
        return found

    def _load_at(self, port: int, offset: int, lane_offset: int) -> int:
        if port not in self._gathered:
            return super()._load_at(port, offset, lane_offset)
        index = self.scalars.map("add", lane_offset, self.scalars.constant(offset))
        return self._collected(self._gathered[port], index)

    def _stores(
        self, first: int, nodes: Sequence[Node], layouts: Sequence[np.ndarray]
    ) -> list[Store]:
        s, stores = self.scalars, []
        for result, (node, at) in enumerate(zip(nodes, layouts, strict=True), first):
            if node.op != "placed":
                stores += super()._stores(result, [node], [at])
                continue
            values, slots = node.args
            found = self.lanes.fetch(self.codes[slots], self._stored_positions(values))
            for (value, _, is_live), slot in zip(self._laid_out(values), found, strict=True):
                is_placed = s.map("and", s.map("ge", slot, s.constant(0)), is_live)
                if s.known(slot) != -1:
                    stores.append(Store(result, 0, slot, value, is_placed))
        return stores

    def _stored_positions(self, node: Node) -> np.ndarray:
        return super()._stored_positions(node.args[0] if node.op == "placed" else node)
