"""Makes a loop fit the GPU: as it is, as several loops, in strips, or as a grid."""

import contextlib
import functools
import math
from typing import NamedTuple

from pallas_ops._compiler.kernel_ir.target import Target
from pallas_ops._compiler.loop_ir.loop import Loop, Results, Run
from pallas_ops._compiler.loop_ir.ops import Values
from pallas_ops._compiler.passes import split, tables
from pallas_ops._compiler.passes.strips import mining
from pallas_ops._compiler.row_ir.rules import obstacles
from pallas_ops._compiler.schedule.teams.plan import TeamPlan
from pallas_ops._runtime.device import CYCLE_SECONDS
from pallas_ops._runtime.failures import ObstacleError

from . import grids, strategy, xla

_CROWDED_LANES, _CROWDED_SCALARS = 64, 16_000  # the latter for all of a team's lanes
_GRID_HANDICAP, _STRIPS_HANDICAP = 1.3, 1.1
_MOST_IN_A_STRIP, _LEAST_IN_A_STRIP = 32 * 1024, 1024  # elements of a row, in any one value
_MOST_IN_ALL_STRIPS = 2**22  # Planning takes eight bytes for each of these elements.
_MOST_SPILLED = 300  # registers. Fewer cost less than the barriers that strips add.
_INSTRUCTIONS_IN_A_CYCLE = 48  # of a block's lanes at best, beside its loads and barriers
_STRIP_SIZES = 3  # that are tried, since each plans the whole loop again


class _Fit(NamedTuple):
    """The loops that stand for a loop, each with the plan of its kernel if it has one."""

    loops: list[Loop]
    plans: list[strategy.Plan]
    rows: int  # the most in any kernel

    @property
    def seconds(self) -> float:
        """The time of one step, with its share of what the kernels take to start."""
        starting = sum(each.startup_seconds for each in self.plans) / self.loops[0].length
        return starting + sum(map(strategy.step_seconds, self.plans))


def fitted(target: Target, loop: Loop, values: Values, run: Run) -> Results:
    if target.wishes.points and (form := grids.best_form(target, loop, math.inf)):
        return form.run(values, run)
    try:
        whole = _fit(target, loop)
    except ObstacleError:
        if fit := _with_tables_in_place(target, loop):
            return split.run_in_turn(fit.loops, values, run)
        fit = _in_strips(target, loop, None)
        if form := grids.best_form(target, loop, loop.length * fit.seconds if fit else math.inf):
            return form.run(values, run)
        if not fit:
            raise
        return split.run_in_turn(fit.loops, values, run)
    fit = _in_strips(target, loop, whole) or whole
    most = loop.length * fit.seconds / _GRID_HANDICAP
    form = grids.best_form(target, loop, most) if _is_crowded(target, whole) else None
    return form.run(values, run) if form else split.run_in_turn(fit.loops, values, run)


def _fit(target: Target, loop: Loop) -> _Fit:
    """Splits a loop into the fewest whose rows fit."""
    loops = split.pieces(loop, functools.partial(strategy.check_whole, target))
    kernels = [strategy.rows_of(strategy.choose(target, it), target) for it in loops if it.carries]
    plans = (strategy.best_plan(it.program, target, 1, loop.length) for it in kernels)
    rows = max((math.prod(each.program.rows) for each in kernels), default=0)
    return _Fit(loops, list(filter(None, plans)), rows)


def _with_tables_in_place(target: Target, loop: Loop) -> _Fit | None:
    with contextlib.suppress(ObstacleError):
        if (rewritten := tables.updated_in_place(loop)) is not loop:
            return _fit(target, rewritten)
    return None


def _is_crowded(target: Target, fit: _Fit) -> bool:
    """Whether each row of a lone loop keeps a block busy, while most of the GPU is idle."""
    plan = fit.plans[0] if len(fit.loops) == len(fit.plans) == 1 else None
    if not isinstance(plan, TeamPlan) or target.wishes.lanes:
        return False
    is_busy = plan.lanes >= _CROWDED_LANES and plan.lanes * plan.scalars > _CROWDED_SCALARS
    return is_busy and 2 * fit.rows <= target.device.cores


def _is_strained(target: Target, fit: _Fit | None, spilled: int) -> bool:
    """Whether no plan fits, or a team spills more than so many registers or compiles slowly."""
    teams = (each for each in fit.plans if isinstance(each, TeamPlan)) if fit else ()
    most = target.wishes.most_quick
    return not fit or any(it.spilled > spilled or it.scalars > most(it.nodes) for it in teams)


def _in_strips(target: Target, loop: Loop, whole: _Fit | None) -> _Fit | None:
    """The loop's fastest form in strips, if that beats running it `whole`."""
    is_wished = bool(target.wishes.strip)
    if not (is_wished or _is_strained(target, whole, 0)):
        return None
    if loop.is_reproducible or not loop.carries or any(map(obstacles, loop.core)):
        return None
    found = [] if is_wished and not target.wishes.spread else _side_by_side(target, loop)
    if not found and (is_wished or _is_strained(target, whole, _MOST_SPILLED)):
        found = _in_turn(target, loop)
    best = min(found, key=lambda each: each.seconds, default=None)
    is_faster = not (best and whole) or _STRIPS_HANDICAP * best.seconds < whole.seconds
    return best if is_faster or is_wished else None


def _side_by_side(target: Target, loop: Loop) -> list[_Fit]:
    """Tries ever fewer blocks, while that is faster."""
    found = list[_Fit]()
    if grids.is_possible(loop) and target.wishes.spread is not False:
        with contextlib.suppress(ObstacleError):
            for cut in mining.for_blocks(loop, target.device.cores, _MOST_IN_A_STRIP):
                found.append(_fit(target, cut))
                if found[-1].seconds > min(each.seconds for each in found):
                    break
    return found


def _in_turn(target: Target, loop: Loop) -> list[_Fit]:
    """Tries ever smaller strips, until one is easy for a team."""
    found, (largest, instructions, rows) = list[_Fit](), mining.work_of(loop)
    # Planning is slow, so it is not begun where one block would surely lose to XLA.
    turns = loop.length * math.ceil(rows / target.device.cores)
    least = turns * instructions * CYCLE_SECONDS / _INSTRUCTIONS_IN_A_CYCLE
    theirs = xla.Model(target.device.card)
    may_gain = 0 < largest <= _MOST_IN_ALL_STRIPS and least < theirs.loop(loop)
    first = min(largest // 2, _MOST_IN_A_STRIP) * may_gain
    sizes = [it for it in (first >> i for i in range(_STRIP_SIZES)) if it >= _LEAST_IN_A_STRIP]
    for most in [target.wishes.strip] if target.wishes.strip else sizes:
        with contextlib.suppress(ObstacleError):
            if (cut := mining.in_strips(loop, most)) is loop:
                break
            found.append(_fit(target, cut))
            if not _is_strained(target, found[-1], 0):
                break
    return found
