"""Decides whether to cut a team's loop into pieces of time, into how many, and for how many passes.

The passes may take only a small share of the sequential time, since failed speculation wastes it.
"""

import functools
import itertools
import math
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

from pallas_ops._compiler.kernel_ir.target import Target
from pallas_ops._compiler.row_ir.ir import Program
from pallas_ops._compiler.schedule.teams import plan as teams
from pallas_ops._runtime import tuning
from pallas_ops._runtime.device import CYCLE_SECONDS, WARP
from pallas_ops._runtime.sizes import ceil_div

from . import affine, state

_PERIODS = 12  # This divides a piece's steps, in case a part of the state is in a short cycle.
_FORCED_PASSES = (1, 1, 2, 4)
_PASSES_IN_AFFINE = 2.5  # The affine form takes each piece's steps twice, once in float64.


class Planned(NamedTuple):
    program: Program
    plan: teams.TeamPlan


@dataclass(frozen=True, kw_only=True)
class PiecesPlan(teams.TeamPlan):
    """A team's plan in pieces. Its inherited times are still those of the steps in sequence."""

    count: int
    steps: int  # of a piece, at least
    passes: tuple[int, ...]  # for each pass, the length of its runs, in pieces
    hoped_seconds: float  # for the whole loop, if the ends meet as soon as they can
    repeats: bool = False  # Its state reads no xs, so its passes search for a cycle.
    maps: Planned | None = None  # This and the next are the affine form's other kernels.
    chain: Planned | None = None

    @property
    def strategy(self) -> str:
        return f"{super().strategy} in {'affine ' if self.maps else ''}pieces"


@functools.lru_cache(maxsize=64)
def in_pieces(
    program: Program, plan: teams.TeamPlan, length: int, is_backward: bool, target: Target
) -> teams.TeamPlan:
    """Returns a plan in pieces, or the given plan if pieces would gain nothing."""
    planner = _Planner(program, plan, length, target)
    if not planner.is_one_long_series() or (sums := state.sums_in(program)).are_endless:
        return plan
    # A gradient's terms may add up in any order.
    composed = planner.affine(not is_backward) if is_backward or not sums.are_reset else None
    return composed or (planner.guessed if state.reads_xs(program) else planner.repeated)() or plan


def is_one_long_series(program: Program, plan: teams.TeamPlan, length: int, target: Target) -> bool:
    return _Planner(program, plan, length, target).is_one_long_series()


class _Planner:
    def __init__(self, program: Program, plan: teams.TeamPlan, length: int, target: Target) -> None:
        self.program, self.plan, self.length, self.target = program, plan, length, target
        self.settings = tuning.lookup(__package__, "pieces")
        self.threads = math.prod(program.rows) * plan.lanes
        self.most = target.device.cores * self.settings["warps"] * WARP // self.threads
        self.wished = min(target.wishes.pieces, self.most)
        self.budget = self.settings["wasted_share"] * length * plan.seconds

    @functools.cached_property
    def size(self) -> int:
        return sum(self.program.carries[it].node.size for it in state.state_of(self.program))

    def is_one_long_series(self) -> bool:
        """Whether the GPU has room for pieces, and a wrong guess at its state would be harmless."""
        wished, program = self.target.wishes.pieces, self.program
        is_long = self.budget > 2 * self.settings["pass_seconds"]
        if not (wished or is_long) or min(wished or 2, self.most) < 2 or wished > self.length:
            return False
        is_harmless = not (program.has_while or program.global_arrays or program.is_reproducible)
        return (
            is_harmless and not program.matmuls and 0 < self.size <= self.settings["largest_state"]
        )

    def guessed(self) -> PiecesPlan | None:
        """Plans passes over ever longer pieces. The first pieces take as long as a launch does."""
        overhead = self.settings["pass_seconds"]
        count, steps = self._cut(overhead / self.plan.seconds)

        def seconds(joined: int) -> float:
            return overhead + joined * steps * self._step_seconds(ceil_div(count, joined))

        passes, left = [], self.budget
        for joined in itertools.chain([1], (2**i for i in range(count.bit_length()))):
            fitting = [it for it in (joined, joined // 2) if it and seconds(it) <= left]
            if not fitting:
                break
            passes.append(fitting[0])
            left -= seconds(fitting[0])
            if fitting[0] < joined:
                break
        if len(passes) < 2 and not self.wished:
            return None
        chosen = _FORCED_PASSES if self.wished else tuple(passes)
        return self._with(count, steps, chosen, 2 * seconds(1) + overhead * len(chosen[1:]))

    def repeated(self) -> PiecesPlan | None:
        """Plans ever longer searches for a cycle, each with a pass that checks what it found."""
        overhead = self.settings["pass_seconds"]
        count, steps = self._cut(overhead / self.plan.seconds)
        check = 2 * overhead + steps * self._step_seconds(count)

        passes, left = list[int](), self.budget
        for joined in (4**i for i in range(1, count.bit_length())):
            affordable = min(joined, int((left - check) / (steps * self.plan.seconds)))
            if affordable <= max(passes, default=0):
                break
            passes.append(affordable)
            left -= check + affordable * steps * self.plan.seconds
        if not (chosen := (1, 2) if self.wished else tuple(passes)):
            return None
        seconds = len(chosen) * check + chosen[0] * steps * self.plan.seconds
        count = min(
            max(count, chosen[-1] * steps + 1), self.most
        )  # A search needs a piece for each step.
        return replace(self._with(count, steps, chosen, seconds), repeats=True)

    def affine(self, keeps_sums: bool) -> PiecesPlan | None:
        if self.size > self.settings["largest_affine"]:
            return None
        if not (maps := affine.maps_program(self.program, keeps_sums)):
            return None
        if not (chain := self._planned(affine.chain_program(self.program))):
            return None
        # The chain takes the pieces in sequence, and the other kernels take a piece's steps.
        ratio = chain.plan.seconds / (_PASSES_IN_AFFINE * self.plan.seconds)
        count, steps = self._cut(math.sqrt(self.length * ratio))
        if not (mapped := self._planned(state.with_pieces(maps, count))):
            return None
        seconds = self.settings["affine_seconds"] + count * chain.plan.seconds
        step = self._step_seconds(count)
        seconds += steps * (step + max(step, mapped.plan.seconds * mapped.plan.slowness))
        is_cheap = self.wished or seconds <= self.budget
        return self._with(count, steps, (1,), seconds, mapped, chain) if is_cheap else None

    def _planned(self, program: Program) -> Planned | None:
        """Plans a helper program on teams. Returns None unless it is quick to compile."""
        wishes = self.target.wishes._replace(lanes=0, stripe=0)
        plan = teams.best_plan(program, 1, replace(self.target, wishes=wishes))
        return Planned(program, plan) if plan and 2 * plan.scalars <= wishes.quick_scalars else None

    def _cut(self, steps: float) -> tuple[int, int]:
        """Returns the number of pieces and the steps in each, for pieces of about `steps`."""
        if self.wished:
            return self.wished, ceil_div(self.length, self.wished)
        whole = _PERIODS * math.ceil(max(steps, self.length / self.most) / _PERIODS)
        return max(ceil_div(self.length, whole), 2), whole

    def _step_seconds(self, pieces: int) -> float:
        """The time for a step of that many pieces, each of which reads its own cache lines."""
        device, streams = self.target.device, (*self.program.xs, *self.program.ys)
        lines = sum(ceil_div(math.prod(it.shape), min(self.threads, WARP)) for it in streams)
        queued = lines * ceil_div(pieces, device.cores) / ceil_div(self.threads, WARP)
        moved = pieces * sum(math.prod(it.shape) * it.node.dtype.itemsize for it in streams)
        cycles = queued * self.settings["line_cycles"]
        return max(self.plan.seconds, cycles * CYCLE_SECONDS, moved / device.card.bytes_per_second)

    def _with(
        self,
        count: int,
        steps: int,
        passes: tuple[int, ...],
        seconds: float,
        maps: Planned | None = None,
        chain: Planned | None = None,
    ) -> PiecesPlan:
        team = {each.name: getattr(self.plan, each.name) for each in fields(teams.TeamPlan)}
        own = {"count": count, "steps": steps, "passes": passes, "hoped_seconds": seconds}
        return PiecesPlan(**team, **own, maps=maps, chain=chain)  # type: ignore[arg-type]
