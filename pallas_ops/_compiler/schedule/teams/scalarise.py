"""Scalar replacement for a team, with each array dealt to the lanes along one of its axes."""

import contextlib
import functools
from collections.abc import Collection, Sequence

import numpy as np

from pallas_ops._compiler.kernel_ir import hardware
from pallas_ops._compiler.kernel_ir.branches import has_branches
from pallas_ops._compiler.kernel_ir.in_place import InPlaceScalariser
from pallas_ops._compiler.kernel_ir.lanes import (
    Codes,
    Team,
)
from pallas_ops._compiler.kernel_ir.scalarise import Unrolled
from pallas_ops._compiler.row_ir.ir import Node, Program
from pallas_ops._compiler.row_ir.maps import FLOAT32
from pallas_ops._runtime import device
from pallas_ops._runtime.device import register_limit

from . import fragments
from .cells import RING_CELLS, Room, TooManyCellsError
from .costs import Costs
from .distribution import avoided_axes, best_axis, is_in_one_lane
from .lanes import TeamLanes, dealt_axis
from .matmul import Multiplier, panel_cells
from .ordering import ordered, peak_registers

_LONG_BODY = 4000  # nodes


@functools.lru_cache(maxsize=8)
def scalarised(
    program: Program,
    team: Team,
    strides: tuple[tuple[int, ...], ...],
    reloaded: frozenset[int],
    room: Room,
    may_branch: bool,
) -> tuple["TeamScalariser", Unrolled]:
    """Unrolls a step. It is cached, since the planner does so to check it, and the launch again."""
    start = functools.partial(TeamScalariser, program, team, strides, reloaded, room.most)
    if may_branch:
        issued = {} if program.matmuls else Costs(program, team, device.target()).issued_by
        if has_branches(program, issued):
            # What a branch reads from outside takes cells that are never reused, so it may not fit.
            with contextlib.suppress(TooManyCellsError):
                scalariser = start(_rings(program, team.lanes, room)[0])
                scalariser.brancher.issued = issued
                return scalariser, scalariser.run()
        return scalarised(program, team, strides, reloaded, room, False)
    *larger, least = _rings(program, team.lanes, room)
    for ring in larger:
        with contextlib.suppress(TooManyCellsError):
            return (scalariser := start(ring)), scalariser.run()
    return (scalariser := start(least)), scalariser.run()


def _rings(program: Program, lanes: int, room: Room) -> list[int]:
    """Lists the sizes of ring to try, largest first. A large one spares scarce registers."""
    if not program.matmuls:
        # A long step may have so many words that outlive a step, that a whole ring does not fit.
        rings = [RING_CELLS, RING_CELLS // 2]
        return rings[1:] if room.is_crowded else rings[: 1 + (program.size > _LONG_BODY)]
    need, most = max(panel_cells(node, lanes) for node in program.matmuls), room.most
    is_short = peak_registers(program, lanes) > register_limit(lanes)
    first = most - 4 * lanes if is_short else min(2 * need, most - 4 * lanes)
    sizes = first, min(first, most * 2 // 3), need
    return sorted({max(each, need, RING_CELLS) for each in sizes}, reverse=True)


class TeamScalariser(InPlaceScalariser[TeamLanes]):
    def __init__(
        self,
        program: Program,
        team: Team,
        strides: Sequence[Sequence[int]],
        reloaded: Collection[int],
        most_cells: int,
        ring: int = RING_CELLS,
    ) -> None:
        lanes = functools.partial(TeamLanes, most_cells=most_cells, ring=ring)
        super().__init__(program, team, lanes, strides, reloaded)
        self.avoided = avoided_axes(program)
        self.multiplier = Multiplier(program, self.lanes, device.target())

    def _in_fragments(self, node: Node) -> fragments.Layout | None:
        return fragments.layout(node.shape, self.lanes.count) if self.program.matmuls else None

    def _axis(self, node: Node, *operands: Codes) -> int | None:
        """The axis along which to deal a node. It follows the operands where it can."""
        if self.lanes.count > 1:
            for each in operands:
                if (axis := dealt_axis(each, self.lanes.team.stripe)) is not None:
                    return axis
        return best_axis(node.shape, self.lanes.count, self.avoided[node])

    def _positions(self, node: Node, *operands: Codes) -> np.ndarray:
        if layout := self._in_fragments(node):
            return layout.positions
        return self.lanes.positions(node.shape, self._axis(node, *operands))

    def _stored_positions(self, node: Node) -> np.ndarray:
        return self._positions(node, self.codes[node])

    def _map(self, node: Node, *operands: int) -> int:
        if node.detail == "vote":
            return self.scalars.add("vote", operands, node.dtype)
        if self.program.matmuls and node.dtype == FLOAT32 and node.detail in hardware.SIGMOIDS:
            return hardware.sigmoid(self.scalars, node.detail, *operands)
        return super()._map(node, *operands)

    def _unroll(
        self, nodes: Sequence[Node], roots: Sequence[Node], going: Sequence[Node] = ()
    ) -> None:
        # The accesses to a global array must keep their order.
        if self.program.matmuls and not self.program.global_arrays:
            nodes = ordered(nodes, roots, self.lanes.count).nodes
        super()._unroll(nodes, roots, going)

    def _loop(self, node: Node) -> list[Codes]:
        is_long = len(node.detail.nodes) > _LONG_BODY and not node.detail.is_open
        if not (self.program.matmuls or is_long):
            return super()._loop(node)
        with self.lanes.cells.lending():  # Its words or panels would not all fit side by side.
            results = super()._loop(node)
        body = reversed(self.scalars.blocks[-1])
        self.lanes.cells.free_after(next(it for it in body if self.scalars.values[it].op == "loop"))
        return results

    def _value(self, node: Node) -> Codes:
        if node.op == "matmul":
            return self.multiplier.multiply(node, *(self.codes[each] for each in node.args))
        return super()._value(node)

    def _reduce(self, node: Node, codes: Codes) -> Codes:
        if self._in_fragments(node.args[0]):
            terms = fragments.reduced(self.lanes, codes, node.detail, node.dtype)
            return (
                self._combined(node, terms, self._positions(node))
                if terms[1:].size
                else terms[0, ...]
            )
        (combiner, axes), axis = node.detail, self._axis(node.args[0], codes)
        kept = [each for each in range(codes.ndim) if each not in axes]
        if axis is not None and axis in axes and is_in_one_lane(self.program, node):
            axis = None if (own := self._axis(node)) is None else kept[own]
        if axis is not None and axis in axes:
            order = [*kept, *(each for each in axes if each != axis), axis]
            rows = codes.transpose(order).reshape(node.size, -1, codes.shape[axis])
            terms = self.lanes.reduce(combiner, rows, node.dtype).T.reshape(-1, *node.shape)
            if len(terms) == 1:
                return np.asarray(terms[0])
            at = self._positions(node)
        else:
            terms = codes.transpose([*axes, *kept]).reshape(-1, *node.shape)
            at = self.lanes.positions(node.shape, None if axis is None else kept.index(axis))
        return self._combined(node, terms, at)

    def _combined(self, node: Node, terms: Codes, at: np.ndarray) -> Codes:
        columns = zip(*(self.lanes.fetch(np.asarray(each), at) for each in terms), strict=True)
        scalars = [self.lanes.combine(node.detail.combiner, each) for each in columns]
        return self.lanes.held(scalars, at, node.shape)
