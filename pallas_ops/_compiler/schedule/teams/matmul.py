"""Multiplies two of a row's matrices on tensor cores. It adds two operations to the scalar program.

    matrices   four words for each lane, by `ldmatrix` from cell `detail[0]` plus its first
               argument. The others are the writes that it awaits
    mma        four sums, from a fragment of each operand and the sums so far

An operand goes through shared memory as a *panel*, with the summed axis contiguous, unless it is
the left one and each warp already has its own rows.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pallas_ops._compiler.kernel_ir import hardware
from pallas_ops._compiler.kernel_ir.lanes import (
    EVERY_LANE,
    NOWHERE,
    Codes,
    in_lanes,
    lanes_of,
    uniform,
)
from pallas_ops._compiler.row_ir.ir import Node, Program, nested
from pallas_ops._compiler.row_ir.maps import FLOAT32, INT32
from pallas_ops._runtime.device import WARP, Device
from pallas_ops._runtime.sizes import ceil_div

from .cells import TooManyCellsError
from .fragments import HEIGHT, WIDTH, Deal, coordinates, deal, flat_positions
from .lanes import TeamLanes

_BANKS, _PIECE = 32, 4  # words
_EXACT_STEPS = 4  # of a sum in true float32 that tensor cores add up, since they truncate
_LEAST_CHAINS = 2  # of sums in a warp, so that one's latency hides another's

type Words = Callable[[int], list[int]]  # gives a warp's words for one step along the summed axis


class Shares(NamedTuple):
    """How the warps share a matmul, whose result has its longer side as rows."""

    rows: int
    columns: int
    depth: int
    repeats: int  # such products in the node
    dealt: Deal

    @property
    def has_its_rows(self) -> bool:
        """Whether the left operand's own layout is the one that the product needs."""
        return self.dealt.warps_across == 1 and self.rows >= self.depth

    @property
    def steps(self) -> int:
        return ceil_div(self.depth, WIDTH)


def shares_of(node: Node, lanes: int) -> Shares:
    (stack, terms, _, depth), (columns, rows) = node.args[0].shape, sorted(node.shape[1:])
    return Shares(rows, columns, depth, stack * terms, deal(rows, columns, lanes))


def panel_cells(node: Node, lanes: int) -> int:
    """A bound on the cells that the two panels of a matmul take."""
    shares = shares_of(node, lanes)
    return sum(
        max(_extent((side, shares.depth), lanes, is_turned)[1] for is_turned in (False, True))
        for side in (shares.rows, shares.columns)[shares.has_its_rows :]
    )


def _extent(shape: tuple[int, ...], lanes: int, is_turned: bool) -> tuple[int, int]:
    """A panel's stride, which starts eight rows in different banks, and its number of cells."""
    dealt = deal(*shape[:: -1 if is_turned else 1], lanes)
    sides = HEIGHT * dealt.down * dealt.warps_down, WIDTH * dealt.across * dealt.warps_across
    rows, depth = sides[:: -1 if is_turned else 1]
    stride = _BANKS * ceil_div(depth, _BANKS) + _PIECE
    return stride, lanes * ceil_div(rows * stride, lanes)


def _swizzled(column: np.ndarray) -> np.ndarray:
    """Where a panel keeps a column. This order spares a transposed write any bank conflict."""
    piece = column // _PIECE % 8
    return column // _BANKS * _BANKS + _PIECE * (piece // 2 + 4 * (piece % 2)) + column % _PIECE


class _Panel(NamedTuple):
    writes: Sequence[int]
    stride: int


class Multiplier:
    def __init__(self, program: Program, lanes: TeamLanes, device: Device) -> None:
        self.lanes, self.scalars, self.device = lanes, lanes.scalars, device
        self._panels: dict[Hashable, _Panel] = {}
        self._transposed = set(_transposed_results(program))

    def multiply(self, node: Node, *operands: Codes) -> Codes:
        shares = shares_of(node, self.lanes.count)
        is_turned = node.shape[1] < shares.rows or (
            shares.rows == shares.columns and node in self._transposed
        )
        positions = flat_positions(coordinates(shares.dealt), (shares.rows, shares.columns))
        positions = positions.reshape(-1, self.lanes.count)
        stack = np.empty((len(operands[0]), shares.rows * shares.columns), np.int64)
        for result, *terms in zip(stack, *operands[:: -1 if is_turned else 1], strict=True):
            products = [self._product(shares, node.detail, *it) for it in zip(*terms, strict=True)]
            sums = [self.lanes.combine("add", each) for each in zip(*products, strict=True)]
            held = in_lanes(np.array(sums)[:, None], np.arange(self.lanes.count))
            result[positions[positions >= 0]] = held[positions >= 0]
        codes = stack.reshape(-1, shares.rows, shares.columns)
        return codes.swapaxes(1, 2) if is_turned else codes

    def _product(self, shares: Shares, is_exact: bool, left: Codes, right: Codes) -> list[int]:
        """Computes `left @ right.T`, as the scalars of the result's fragments."""
        s, dealt = self.scalars, shares.dealt
        lefts, rights = self._operands(shares, is_exact, left, right)
        places = list(itertools.product(range(dealt.down), range(dealt.across)))
        chains = ceil_div(_LEAST_CHAINS, len(places))
        zeros = [s.constant(0, FLOAT32)] * 4
        sums: dict[tuple[int, int], dict[int, list[int]]] = {place: {} for place in places}
        corrections = dict.fromkeys(places, zeros)
        for step in range(shares.steps):
            a, b = ([each(step) for each in side] for side in (lefts, rights))
            for down, across in places:
                pair, own = (a[down], b[across]), sums[down, across]
                if is_exact:  # Three TF32 products make up one in true float32.
                    (high, low), (other_high, other_low) = map(self._split, pair)
                    correction = self._mma(low, other_high, corrections[down, across])
                    corrections[down, across] = self._mma(high, other_low, correction)
                    pair = high, other_high
                chain = step // _EXACT_STEPS if is_exact else step % chains
                own[chain] = self._mma(*pair, own.get(chain, zeros))
        totals = [
            self.lanes.combine("add", each)
            for place in places
            for each in zip(*sums[place].values(), strict=True)
        ]
        small = itertools.chain(*corrections.values())
        return list(map(self._corrected, totals, small)) if is_exact else totals

    def _mma(self, left: Sequence[int], right: Sequence[int], sums: Sequence[int]) -> list[int]:
        s = self.scalars
        words = (s.cast("bitcast", each, INT32) for each in (*left, *right))
        number = s.add("mma", (*words, *sums), INT32)
        return [s.add("result", (number,), FLOAT32, i) for i in range(4)]

    def _split(self, scalars: Sequence[int]) -> tuple[list[int], list[int]]:
        s = self.scalars
        high = [hardware.as_tf32(s, self.device, each) for each in scalars]
        return high, [s.map("sub", *pair) for pair in zip(scalars, high, strict=True)]

    def _corrected(self, total: int, correction: int) -> int:
        """Adds the correction to a finite total. An infinite operand would make it NaN."""
        s = self.scalars
        is_finite = s.map("lt", s.map("abs", total), s.constant(np.inf, FLOAT32))
        return s.map("select", is_finite, s.map("add", total, correction), total)

    def _operands(
        self, shares: Shares, is_exact: bool, left: Codes, right: Codes
    ) -> tuple[list[Words], list[Words]]:
        """The words of the left operand for each fragment down, and the right's for each across."""
        is_in_place = shares.has_its_rows and not _is_turned(left)
        panels = self._published([left, right][is_in_place:], is_exact)
        rows, columns = coordinates(shares.dealt)
        lane = np.arange(self.lanes.count)
        first, matrix, line = lane // WARP * WARP, lane % WARP // 8, lane % 8

        def of_right(across: int, step: int) -> list[int]:
            # This order of the columns leaves the result where the next left operand must be.
            column = columns[0, across, 0, first] + line // 2 + 4 * (line % 2)
            start = np.minimum(2 * WIDTH * (step // 2) + _PIECE * matrix, WIDTH * shares.steps - 4)
            words = read(-1, np.minimum(column, shares.columns - 1).tobytes(), start.tobytes())
            return words[2 * (step % 2) :][:2]

        def of_left(down: int, step: int) -> list[int]:
            if is_in_place:
                return [held[down, step, scalar].item() for scalar in (0, 2, 1, 3)]
            row = np.minimum(rows[down, 0, 0, first] + 8 * (matrix % 2) + line, shares.rows - 1)
            return read(0, row.tobytes(), (WIDTH * step + _PIECE * (matrix // 2)).tobytes())

        @functools.cache
        def read(side: int, lines: bytes, starts: bytes) -> list[int]:
            line, start = (np.frombuffer(each, int) for each in (lines, starts))
            return self._matrices(panels[side], line * panels[side].stride + _swizzled(start))

        if is_in_place:
            held = self._fetched(left, coordinates(deal(*left.shape, self.lanes.count)), is_exact)
        return (
            [functools.partial(of_left, down) for down in range(shares.dealt.down)],
            [functools.partial(of_right, across) for across in range(shares.dealt.across)],
        )

    def _matrices(self, panel: _Panel, offsets: np.ndarray) -> list[int]:
        s, cells, least = self.scalars, self.lanes.cells, int(offsets.min())
        first = cells.cell_of(panel.writes[0]) + least
        number = cells.read_matrices(self.lanes.per_lane(offsets - least), first, panel.writes)
        return [s.cast("bitcast", s.add("result", (number,), INT32, i), FLOAT32) for i in range(4)]

    def _fetched(self, matrix: Codes, indices: Sequence[np.ndarray], is_exact: bool) -> np.ndarray:
        """The scalars that hold a matrix at these indices, with zeros past its ends."""
        s, positions = self.scalars, flat_positions(indices, matrix.shape)
        zero = s.constant(0, FLOAT32)
        padding = NOWHERE if positions.min() >= 0 else int(uniform(zero))
        scalars = self.lanes.fetch(matrix, positions.reshape(-1, self.lanes.count), padding)
        if not is_exact:
            scalars = [hardware.as_tf32(s, self.device, each) for each in scalars]
        return np.reshape(scalars, positions.shape[:-1])

    def _published(self, matrices: Sequence[Codes], is_exact: bool) -> list[_Panel]:
        """Writes the panels until all are in shared memory, since one may evict another."""
        # An inner loop's ring is its own, so it may not read the panels from before it.
        block = self.lanes.cells.owner
        keys = [(each.shape, each.tobytes(), is_exact, block) for each in matrices]

        def is_held(key: Hashable) -> bool:
            # The ring is filled upwards, so a panel's first cell is the first to go.
            return key in self._panels and self.lanes.cells.holds(self._panels[key].writes[:1])

        for _ in range(4):
            for key, matrix in zip(keys, matrices, strict=True):
                if not is_held(key):
                    self._panels[key] = self._panel(matrix, is_exact)
            if all(map(is_held, keys)):
                return [self._panels[key] for key in keys]
        raise TooManyCellsError

    def _panel(self, matrix: Codes, is_exact: bool) -> _Panel:
        lanes, is_turned = self.lanes, _is_turned(matrix)
        way = slice(None, None, -1 if is_turned else 1)
        rows, columns = coordinates(deal(*matrix.shape[way], lanes.count))[way]
        stride, size = _extent(matrix.shape, lanes.count, is_turned)
        scalars = self._fetched(matrix, (rows, columns), is_exact).ravel().tolist()
        offsets = (rows * stride + _swizzled(columns)).reshape(-1, lanes.count)
        words = [self.scalars.cast("bitcast", each, INT32) for each in scalars]
        places = [(int(each.min()), lanes.per_lane(each - each.min())) for each in offsets]
        return _Panel(lanes.cells.scatter(words, places, size), stride)


def _is_turned(matrix: Codes) -> bool:
    """Whether the lanes hold a matrix with its columns as the rows of its fragments."""
    first, beside = lanes_of(matrix[0, :2])
    is_dealt = max(first, beside) < EVERY_LANE and beside - first in (1, 4)
    return bool(beside - first == 4) if is_dealt else matrix.shape[0] < matrix.shape[1]


def _transposed_results(program: Program) -> Iterator[Node]:
    """Yields the matmuls whose result is read transposed, as a weight's gradient usually is."""
    moved: dict[Node, tuple[Node, np.ndarray]] = {}
    for node in nested(program.nodes):
        if node.op == "matmul":
            moved[node] = node, np.arange(node.size)
        elif node.op == "move" and node.args[0] in moved and node.args[1:] == ():
            matmul, table = moved[node.args[0]]
            moved[node] = matmul, table[node.detail.ravel()]
        else:
            for matmul, table in (moved[each] for each in node.args if each in moved):
                yield from [matmul] * bool(np.ediff1d(table[:2]).sum() == matmul.shape[-1])
