"""Finds the fastest form of a loop in which the points of a grid are its rows."""

import contextlib
import functools

from pallas_ops._compiler.kernel_ir.target import Target
from pallas_ops._compiler.loop_ir import matmuls
from pallas_ops._compiler.loop_ir.loop import Loop
from pallas_ops._compiler.loop_ir.ops import aval_of
from pallas_ops._compiler.passes import products
from pallas_ops._compiler.passes.grids.form import Form, forms
from pallas_ops._compiler.schedule.grids.ghosts import GhostPlan
from pallas_ops._runtime import sharding
from pallas_ops._runtime.failures import ObstacleError

from . import strategy, xla

_MOST_OPERATIONS = 3000  # Each is traced again for each grid that is tried.
_WIDE_LAYER, _OUTPUTS_FOR_EACH = 2048, 4  # weights, and results for each of them


def is_possible(loop: Loop) -> bool:
    """Whether the loop's rows may share blocks in a grid's way, and stay on one device."""
    mesh = sharding.mesh_of(list(map(aval_of, loop.inputs)))
    is_split = mesh.explicit_axes or (mesh.manual_axes and mesh.auto_axes)
    return not (is_split or loop.is_reproducible or loop.maxima)


@functools.lru_cache(maxsize=16)
def best_form(target: Target, loop: Loop, seconds: float) -> Form | None:
    """The loop's fastest form as a grid, if that takes less than `seconds`."""
    if not is_possible(loop) or len(loop.owners) > _MOST_OPERATIONS:
        return None
    best = None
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
