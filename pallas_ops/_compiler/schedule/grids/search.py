"""Picks the fastest plan for a grid, among ghost zones and a grid that is spread."""

import functools
import itertools
import math

from pallas_ops._compiler.kernel_ir.target import Target
from pallas_ops._compiler.row_ir.ir import Program
from pallas_ops._compiler.schedule.teams.cells import TooManyCellsError
from pallas_ops._runtime.device import WARP

from . import spread, zoning
from .plan import GridPlan

_MOST_UNROLLED = 3  # plans, in search of one whose teams' exchanges fit


@functools.lru_cache(maxsize=32)
def best_plan(program: Program, length: int, target: Target) -> GridPlan | None:
    """The fastest plan that compiles soon enough, among those nearest to what a tactic asks for."""
    wishes = target.wishes

    def rank(plan: GridPlan) -> tuple[float, ...]:
        sizes = plan.count, plan.costs.lanes, plan.threads // WARP
        pairs = zip((wishes.points, wishes.lanes, wishes.warps), sizes, strict=True)
        unmet = sum(abs(math.log(wish / made)) for wish, made in pairs if wish)
        is_other = wishes.spread not in (None, isinstance(plan, spread.SpreadPlan))
        seconds = plan.startup_seconds + length * plan.seconds * (1 + plan.scalars / 20_000)
        return is_other, unmet, max(plan.scalars, wishes.quick_scalars), seconds

    # Almost any loop can be spread, so such a plan is offered only if it compiles quickly.
    most = math.inf if wishes.points else wishes.quick_scalars
    spreads = (it for it in spread.plans(program, length, target) if it.scalars <= most)
    found = [*zoning.plans(program, length, target), *spreads]
    return next(filter(_fits, itertools.islice(sorted(found, key=rank), _MOST_UNROLLED)), None)


def _fits(plan: GridPlan) -> bool:
    try:
        if isinstance(plan, spread.SpreadPlan) and plan.costs.lanes > 1:
            plan.unrolled(1)
    except TooManyCellsError:
        return False
    return True
