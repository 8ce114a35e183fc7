"""Unrolls the branches that `branches.py` finds, as nested blocks of a scalar program."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from pallas_ops._compiler.row_ir.ir import Node
from pallas_ops._compiler.row_ir.maps import BOOL, INT32

from .branches import Branch, Guard, Item, with_branches
from .lanes import (
    EVERY_LANE,
    Codes,
    Lanes,
    distinct,
    in_every_lane,
    lanes_of,
    owners_of,
    with_scalars,
)
from .scalars import STEP, ScalarBranch


class Brancher:
    def __init__(
        self,
        lanes: Lanes,
        codes: dict[Node, Codes],
        results: dict[Node, list[Codes]],
        follow: Callable[[Node], None],
    ) -> None:
        """`follow(node)` unrolls one node, into `codes`, or for a loop into `results`."""
        self.lanes, self.scalars, self._follow = lanes, lanes.scalars, follow
        self.codes, self.results = codes, results
        self.issued: Mapping[Node, float] = {}  # Each node's cost. With none, nothing branches.
        self._settled = frozenset[Guard]()  # guards already known to hold for some row
        # The innermost branch's depth, and its parameter for each scalar from outside.
        self._branch_depth, self._parameters = STEP, dict[int, int]()

    def unroll(
        self, nodes: Sequence[Node], roots: Sequence[Node], going: Sequence[Node] = ()
    ) -> None:
        """Unrolls a step that computes `roots`. `going` are the flags that keep it running."""
        outer = self._settled
        self._settled |= {Guard(flag, 1, True) for flag in going}
        self._follow_items(with_branches(nodes, roots, self.issued, self._settled))
        self._settled = outer

    def _follow_items(self, items: Sequence[Item]) -> None:
        for item in items:
            if isinstance(item, Branch):
                self._branch(item)
            else:
                self._follow(item)

    def _branch(self, branch: Branch) -> None:
        s, flag = self.scalars, self._flag(branch.guard)
        outer = self._branch_depth, self._parameters, self._settled
        with s.inner_block() as body, self.lanes.in_branch():
            depth, parameters = len(s.blocks) - 1, dict[int, int]()
            self._branch_depth, self._parameters = depth, parameters
            self._settled |= {branch.guard}
            self._follow_items(branch.items)
        self._branch_depth, self._parameters, self._settled = outer

        # A loop's node has no value of its own, so its results leave the branch instead.
        leaving = [it for node in branch.results for it in self._results_of(node)]
        held = (owners_of(it)[lanes_of(it) <= EVERY_LANE] for it in leaving)
        results = [it for it in distinct(np.concatenate(list(held))) if s.depths[it] == depth]
        detail = ScalarBranch(tuple(parameters.values()), tuple(body), tuple(results))
        number = s.add("branch", (flag, *parameters), INT32, detail, len(s.blocks) - 1)
        self.lanes.after_branch(number)
        outside = {it: s.add("result", (number,), s.dtype(it), i) for i, it in enumerate(results)}
        for node in branch.results:
            codes = [with_scalars(it, lambda n: outside.get(n, n)) for it in self._results_of(node)]
            if node.op == "loop":
                self.results[node] = codes
            else:
                (self.codes[node],) = codes

    def _results_of(self, node: Node) -> list[Codes]:
        return self.results[node] if node.op == "loop" else [self.codes[node]]

    def _flag(self, guard: Guard) -> int:
        s, (source, least, holds) = self.scalars, guard
        (flag,) = self.lanes.fetch(self.codes[source], in_every_lane(1))
        if source.dtype != BOOL:
            flag = s.map("ge", flag, s.constant(least, source.dtype))
        return flag if holds else s.map("xor", flag, s.constant(True, BOOL))

    def pinned(self, operands: Sequence[int]) -> Sequence[int]:
        """Routes an operand through a branch parameter, so code motion cannot hoist its user."""
        s, latest = self.scalars, max(operands, key=self.scalars.depths.__getitem__)
        if not STEP <= s.depths[latest] < self._branch_depth:
            return operands
        if latest not in self._parameters:
            self._parameters[latest] = s.carried(s.dtype(latest), self._branch_depth)
        return [self._parameters[latest] if each == latest else each for each in operands]
