"""Unrolls a row program for a team, with each array spread along one of its axes."""

from collections.abc import Collection, Sequence

import numpy as np

from .._rows.ir import Node, Program
from .._scalars.lanes import Codes, Team
from .._scalars.scalarise import Scalariser
from .lanes import TeamLanes, spread_axis
from .spreads import avoided_axes, best_axis


class TeamScalariser(Scalariser[TeamLanes]):
    def __init__(
        self,
        program: Program,
        team: Team,
        strides: Sequence[Sequence[int]],
        reloaded: Collection[int],
    ) -> None:
        super().__init__(program, team, TeamLanes, strides, reloaded)
        self.avoided = avoided_axes(program)

    def _axis(self, node: Node, *operands: Codes) -> int | None:
        """An array stays spread as its operands are."""
        if self.lanes.count > 1:
            for each in operands:
                if (axis := spread_axis(each, self.lanes.team.stripe)) is not None:
                    return axis
        return best_axis(node.shape, self.lanes.count, self.avoided[node])

    def _positions(self, node: Node, *operands: Codes) -> np.ndarray:
        return self.lanes.positions(node.shape, self._axis(node, *operands))

    def _stored_positions(self, node: Node) -> np.ndarray:
        return self._positions(node, self.codes[node])

    def _reduce(self, node: Node, codes: Codes) -> Codes:
        (combiner, axes), axis = node.detail, self._axis(node.args[0], codes)
        kept = [each for each in range(codes.ndim) if each not in axes]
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
        columns = zip(*(self.lanes.fetch(np.asarray(each), at) for each in terms), strict=True)
        return self.lanes.held(
            [self.lanes.combine(combiner, each) for each in columns], at, node.shape
        )
