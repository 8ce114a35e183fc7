"""Loop fission for one long series, into parts that each suit one way of running its steps.

A float counter or a chain of keys must run in sequence, and would hold back a filter beside it. A
resonant linear filter's pieces of time seldom match bit for bit, but alone the filter is affine.
"""

import itertools

from pallas_ops._compiler.kernel_ir.target import Target
from pallas_ops._compiler.loop_ir.loop import Loop, Results, Run
from pallas_ops._compiler.loop_ir.ops import Values, aval_of
from pallas_ops._compiler.passes import products, split
from pallas_ops._compiler.schedule.pieces import plan as pieces
from pallas_ops._compiler.schedule.teams.plan import TeamPlan
from pallas_ops._runtime.failures import ObstacleError

from . import strategy

_MOST_GROUPS, _MOST_ELEMENTS, _FEWEST_STEPS = 8, 2**14, 1000  # Past these, nothing is planned.
_LAUNCH_SECONDS = 1e-5
# The parts may take this multiple of the whole loop's time, not counting their failed passes.
_MOST_LOST = 1.02


def apart(target: Target, loop: Loop, values: Values, run: Run) -> Results:
    try:
        parts = _parts(target, loop)
    except ObstacleError:
        parts = []
    return split.run_in_turn(parts, values, run) if parts else run(loop, values)


def _parts(target: Target, loop: Loop) -> list[Loop]:
    """The loops to run in turn, or an empty list if the loop is better left whole."""
    is_short = loop.length < _FEWEST_STEPS and not target.wishes.pieces
    is_large = sum(aval_of(carry).size for carry in loop.carries) > _MOST_ELEMENTS
    if is_short or is_large or loop.open_loops or products.by_weights(loop):
        return []
    groups = split.components(loop)
    if not 1 < len(groups) <= _MOST_GROUPS:
        return []
    rows = strategy.rows_of(strategy.choose(target, loop), target)
    whole = strategy.plan_of(rows, target)
    assert isinstance(whole, TeamPlan)
    if _form(whole) == "affine" or not pieces.is_one_long_series(
        rows.program, whole, loop.length, target
    ):
        return []

    forms = [_form(_plan(target, part)) for part in split.separated(loop, groups)]
    runs = itertools.groupby(zip(forms, groups, strict=True), key=lambda pair: pair[0])
    merged = [[carry for _, group in pairs for carry in group] for _, pairs in runs]
    if len(merged) == 1:
        return []
    parts = split.separated(loop, merged)
    plans = [_plan(target, part) for part in parts]
    slowest = sum(
        _LAUNCH_SECONDS
        + (
            it.hoped_seconds
            if isinstance(it, pieces.PiecesPlan) and it.maps
            else loop.length * it.seconds
        )
        for it in plans
    )
    is_safe = target.wishes.pieces or slowest <= _MOST_LOST * loop.length * whole.seconds
    return parts if is_safe and any(isinstance(it, pieces.PiecesPlan) for it in plans) else []


def _plan(target: Target, loop: Loop) -> strategy.Plan:
    return strategy.plan_of(strategy.rows_of(strategy.choose(target, loop), target), target)


def _form(plan: strategy.Plan) -> str:
    return (
        "sequence" if not isinstance(plan, pieces.PiecesPlan) else "affine" if plan.maps else "bits"
    )
