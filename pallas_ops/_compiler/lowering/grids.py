"""Decides whether a loop keeps its own rows, or runs with the points of a grid as its rows."""

import contextlib
import functools
import math

from pallas_ops._compiler.kernel_ir.target import Target
from pallas_ops._compiler.loop_ir import matmuls
from pallas_ops._compiler.loop_ir.loop import Loop, Results, Run
from pallas_ops._compiler.loop_ir.ops import Values, aval_of
from pallas_ops._compiler.passes import products, split
from pallas_ops._compiler.passes.grids.form import Form, forms
from pallas_ops._compiler.schedule.grids.ghosts import GhostPlan
from pallas_ops._compiler.schedule.teams.plan import TeamPlan
from pallas_ops._runtime import sharding
from pallas_ops._runtime.failures import ObstacleError

from . import strategy, xla

_MOST_OPERATIONS = 3000  # Each is traced again for each grid that is tried.
_CROWDED_LANES, _CROWDED_SCALARS = 64, 16_000  # the latter for all of a team's lanes
_CLEAR_GAIN = 1.3
_WIDE_LAYER, _OUTPUTS_FOR_EACH = 2048, 4  # weights, and results for each of them


def split_or_on_points(target: Target, loop: Loop, values: Values, run: Run) -> Results:
    """Runs a loop as the fewest loops whose rows fit, or else as a grid."""
    if target.wishes.points and (form := _best_form(target, loop, math.inf)):
        return form.run(values, run)
    try:
        pieces = split.pieces(loop, functools.partial(strategy.check_whole, target))
    except ObstacleError:
        if not (form := _best_form(target, loop, math.inf)):
            raise
        return form.run(values, run)
    seconds = _crowded_seconds(target, loop) if len(pieces) == 1 and loop.carries else None
    form = _best_form(target, loop, seconds / _CLEAR_GAIN) if seconds else None
    return form.run(values, run) if form else split.run_in_turn(pieces, values, run)


def _crowded_seconds(target: Target, loop: Loop) -> float | None:
    """The loop's time, if each row keeps a block busy while most of the GPU has nothing to do."""
    rows = strategy.rows_of(strategy.choose(target, loop), target)
    plan = strategy.best_plan(rows.program, target, 1, loop.length)
    if not isinstance(plan, TeamPlan) or target.wishes.lanes:
        return None
    is_busy = plan.lanes >= _CROWDED_LANES and plan.lanes * plan.scalars > _CROWDED_SCALARS
    is_few = 2 * math.prod(rows.program.rows) <= target.device.cores
    return loop.length * plan.seconds * plan.slowness if is_busy and is_few else None


@functools.lru_cache(maxsize=16)
def _best_form(target: Target, loop: Loop, seconds: float) -> Form | None:
    """The loop's fastest form as a grid, if that takes less than `seconds`."""
    mesh, best = sharding.mesh_of(list(map(aval_of, loop.inputs))), None
    is_split = mesh.explicit_axes or (mesh.manual_axes and mesh.auto_axes)
    if is_split or loop.is_reproducible or loop.maxima or len(loop.owners) > _MOST_OPERATIONS:
        return None
    if not target.wishes.points and _is_a_network(loop):
        return None  # The search would take seconds.
    for form in forms(loop):
        with contextlib.suppress(ObstacleError):
            plan = strategy.plan_of(strategy.rows_of(form.loop, target), target)
            own = plan.startup_seconds + loop.length * plan.seconds
            if own < seconds and (isinstance(plan, GhostPlan) or _is_sensible(target, loop, plan)):
                best, seconds = form, own
            if isinstance(plan, GhostPlan):
                break
    return best


def _is_a_network(loop: Loop) -> bool:
    """Whether a loop trains a model, or applies a wide layer at many points."""
    layers = ((op, op.invars[side]) for op, side in products.by_weights(loop).items())
    sizes = ((aval_of(op.outvars[0]).size, aval_of(weights).size) for op, weights in layers)
    is_wide = any(made > _OUTPUTS_FOR_EACH * own and own >= _WIDE_LAYER for made, own in sizes)
    return is_wide or matmuls.changes_weights(loop)


def _is_sensible(target: Target, loop: Loop, plan: strategy.Plan) -> bool:
    """Whether a spread grid beats XLA. If not, the user is told why the loop's rows do not fit."""
    is_faster = loop.length * plan.seconds < xla.Model(target.device.card).loop(loop)
    return bool(target.wishes.points) or is_faster
