"""Scalar replacement for a team, with each array dealt to the lanes along one of its axes.

This adds the operations below, for global arrays. A version is a token: a scalar with no value that
stands for an array's contents, and so orders the accesses to it. `detail` is as for a `load`.

    blank      the first version
    fetch      an element, from a version and an offset
    claim      the same version, once no lane still reads or writes it
    store      the next version, from a version, an offset, a value and a mask
"""

import contextlib
import functools
from collections.abc import Collection, Sequence

import numpy as np

from pallas_ops._compiler.kernel_ir import hardware
from pallas_ops._compiler.kernel_ir.branches import has_branches
from pallas_ops._compiler.kernel_ir.lanes import (
    Codes,
    Team,
    filled,
    owners_of,
    uniform,
)
from pallas_ops._compiler.kernel_ir.scalarise import Scalariser, Unrolled
from pallas_ops._compiler.row_ir.ir import Node, Program
from pallas_ops._compiler.row_ir.maps import BOOL, FLOAT32, INT32
from pallas_ops._runtime import device
from pallas_ops._runtime.device import register_limit

from . import fragments
from .cells import TooManyCellsError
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
    most_cells: int,
    may_branch: bool,
) -> tuple["TeamScalariser", Unrolled]:
    """Unrolls a step. It is cached, since the planner does so to check it, and the launch again."""
    if may_branch:
        issued = Costs(program, team, device.target()).issued_by
        if not program.matmuls and has_branches(program, issued):
            # What a branch reads from outside takes cells that are never reused, so it may not fit.
            with contextlib.suppress(TooManyCellsError):
                scalariser = TeamScalariser(program, team, strides, reloaded, most_cells)
                scalariser.brancher.issued = issued
                return scalariser, scalariser.run()
        return scalarised(program, team, strides, reloaded, most_cells, False)
    *larger, least = _rings(program, team.lanes, most_cells) if program.matmuls else [0]
    for ring in larger:
        with contextlib.suppress(TooManyCellsError):
            scalariser = TeamScalariser(program, team, strides, reloaded, most_cells, ring)
            return scalariser, scalariser.run()
    scalariser = TeamScalariser(program, team, strides, reloaded, most_cells, least)
    return scalariser, scalariser.run()


def _rings(program: Program, lanes: int, most: int) -> list[int]:
    """Lists the sizes of ring to try, largest first. A large one spares scarce registers."""
    need = max(panel_cells(node, lanes) for node in program.matmuls)
    is_short = peak_registers(program, lanes) > register_limit(lanes)
    first = most - 4 * lanes if is_short else min(2 * need, most - 4 * lanes)
    return sorted({max(it, need) for it in (first, min(first, most * 2 // 3), need)}, reverse=True)


class TeamScalariser(Scalariser[TeamLanes]):
    def __init__(
        self,
        program: Program,
        team: Team,
        strides: Sequence[Sequence[int]],
        reloaded: Collection[int],
        most_cells: int,
        least_ring: int = 0,
    ) -> None:
        lanes = functools.partial(TeamLanes, most_cells=most_cells, least_ring=least_ring)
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
        s = self.scalars
        if node.op == "matmul":
            return self.multiplier.multiply(node, *(self.codes[each] for each in node.args))
        if node.op == "blank":
            return uniform([s.add("blank", (), INT32, len(s.values), len(s.blocks) - 1)])
        if node.op == "put":
            return self._put(node)
        if node.op == "take" and node.args[0].home is not None:
            at = self._positions(node, self.codes[node.args[1]])
            found = [
                self._fetched(node, *where)
                for where in self._element_offsets(node, node.args[1], at)
            ]
            return self.lanes.held(found, at, node.shape)
        return super()._value(node)

    def _port_and_version(self, access: Node) -> tuple[int, int]:
        array = access.args[0]
        assert array.home is not None
        return len(self.program.consts) + array.home, owners_of(self.codes[array]).item()

    def _element_offsets(self, access: Node, index: Node, at: np.ndarray) -> list[tuple[int, int]]:
        """For each scalar of an access, its offset as a constant and a per-lane scalar."""
        s, (base, offsets), (port, _) = self.scalars, access.detail, self._port_and_version(access)
        places = []
        for i, positions in zip(self.lanes.fetch(self.codes[index], at), at, strict=True):
            if self.lanes.count > 1:  # A padding lane may hold any index.
                i = s.map("min", s.map("max", i, s.constant(0)), s.constant(offsets[-1]))
            offset, own = self._offsets(port, base.ravel()[filled(positions, positions >= 0)])
            places.append((offset, s.map("add", own, self._unravelled(port, i))))
        return places

    def _fetched(self, access: Node, offset: int, where: int) -> int:
        port, version = self._port_and_version(access)
        return self.scalars.add("fetch", (version, where), access.dtype, (port, offset))

    def _put(self, node: Node) -> Codes:
        s, lanes, (_, updates, index, mask) = self.scalars, self.lanes, node.args
        at, (port, version) = self._stored_positions(updates), self._port_and_version(node)
        values, masks = (lanes.fetch(self.codes[each], at) for each in (updates, mask))
        stores = []
        for (offset, where), value, inside, positions in zip(
            self._element_offsets(node, index, at), values, masks, at, strict=True
        ):
            is_live = positions >= 0 if len(positions) > 1 else np.arange(lanes.count) == 0
            value, flag = self._changes(value, inside, self._fetched(node, offset, where))
            stores.append((offset, where, value, s.map("and", flag, lanes.per_lane(is_live))))
        depth = len(s.blocks) - 1
        version = s.add("claim", (version,), INT32, (port, len(s.values)), depth)
        for offset, *args in stores:
            version = s.add("store", (version, *args), INT32, (port, offset))
        return uniform([version])

    def _changes(self, value: int, inside: int, old: int) -> tuple[int, int]:
        """Turns selects of the `old` element into a store mask. Returns the value and the mask.

        No lane then loads an element only to store it again.
        """
        s, mask = self.scalars, inside

        def is_old(number: int) -> bool:
            return number == old or s.values[number][:1] + s.values[number].args[:2] == (
                "select",
                inside,
                old,
            )

        while (select := s.values[value]).op == "select" and any(map(is_old, select.args[1:])):
            flag, value, other = select.args
            if is_old(value):
                flag, value = s.map("xor", flag, s.constant(True, BOOL)), other
            mask = s.map("and", mask, flag)
        return value, mask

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
