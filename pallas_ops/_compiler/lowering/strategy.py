"""Chooses between teams and tiles for a loop, and the plan for its row program."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import replace

import jax
from jax.extend.core import Var

from pallas_ops._compiler.kernel_ir.target import Target
from pallas_ops._compiler.loop_ir import global_arrays
from pallas_ops._compiler.loop_ir.loop import Loop
from pallas_ops._compiler.loop_ir.ops import aval_of, dtype_of, free_variables, needed, shape_of
from pallas_ops._compiler.passes import products, split
from pallas_ops._compiler.passes.oversize import why_too_large
from pallas_ops._compiler.passes.partition import elements_in_row, inside_of
from pallas_ops._compiler.passes.strips.spreading import side_by_side
from pallas_ops._compiler.row_ir.axes import Axes
from pallas_ops._compiler.row_ir.build import Rows, build
from pallas_ops._compiler.row_ir.ir import Program, check
from pallas_ops._compiler.schedule.grids import search as grids
from pallas_ops._compiler.schedule.grids.plan import GridPlan
from pallas_ops._compiler.schedule.pieces.plan import in_pieces
from pallas_ops._compiler.schedule.teams import plan as teams
from pallas_ops._compiler.schedule.tiles import search as tiles
from pallas_ops._compiler.schedule.tiles.plan import TilePlan
from pallas_ops._runtime import sharding
from pallas_ops._runtime.failures import ObstacleError
from pallas_ops._runtime.sizes import needs_64_bits

type Plan = teams.TeamPlan | TilePlan | GridPlan

_TEAM_WEIGHTS = 16 * 1024  # elements for each row, beyond which a team cannot compete with tiles
_LONG_STEP = 4000  # operations
_TILE_HANDICAP = 1.2  # A near tie goes to a team, which multiplies in true float32.
_IDLE_CORES = 8  # for each row, at which draws cost next to nothing outside the loop
_FISSION_HANDICAP, _FISSION_SECONDS = 1.2, 1e-4  # what a second loop and its streams must earn


@functools.lru_cache(maxsize=64)
def choose(target: Target, loop: Loop) -> Loop:
    """Returns the part of the loop that stays in its kernel, under the best strategy.

    Raises an ObstacleError if no strategy fits.
    """
    found = products.by_weights(loop)
    has_while = not set(loop.open_loops).isdisjoint(loop.core)
    # Tiles are slow to search for a long step, and would gain little if its weights are few.
    held = sum(aval_of(op.invars[side]).size for op, side in found.items())
    is_minor = held < len(loop.owners) > _LONG_STEP and not target.wishes.is_for_tiles
    if not found or is_minor or (has_while and not products.outgrow_teams(loop, found)):
        return _on_teams(loop, target).loop
    try:
        on_tiles = _on_tiles(replace(loop, products=found), target)
    except ObstacleError:
        with contextlib.suppress(ObstacleError):
            return _on_teams(loop, target).loop
        raise
    weights = {product.args[1] for product in on_tiles.program.products}
    # A tile's rows all wait for the last to finish, and it keeps its buffers in registers.
    is_exact = all(product.detail.is_exact for product in on_tiles.program.products)
    most = _TEAM_WEIGHTS * (2 if is_exact else 1)  # True float32 takes a tile three products.
    is_clear = not has_while and sum(each.size for each in weights) > most
    if target.wishes.is_for_tiles or is_clear:
        return on_tiles.loop

    def beats_tiles(plan: Plan) -> bool:
        return bool(target.wishes.lanes) or cost(plan) < cost(plan_of(on_tiles, target))

    def cost(plan: Plan) -> tuple[int, float]:
        seconds = plan.startup_seconds + loop.length * plan.seconds
        seconds *= _TILE_HANDICAP if isinstance(plan, TilePlan) else 1
        return max(plan.scalars, target.wishes.quick_scalars), seconds

    with contextlib.suppress(ObstacleError):
        rows = _built(inside_of(loop))
        # A team is unrolled only if its estimate could win.
        hoped = teams.candidates(rows.program, explicit_shards(rows), target.wishes, target.device)
        if any(map(beats_tiles, hoped)) and beats_tiles(
            plan_of(rows_of(rows.loop, target), target)
        ):
            return rows.loop
    return on_tiles.loop


def _with_room(attempt: Callable[[Loop], Rows], loop: Loop) -> Rows:
    """Tries a strategy, and then again with all tables in global memory if that moves any."""
    try:
        return attempt(loop)
    except ObstacleError:
        roomy = replace(loop, has_large_tables=True)
        if global_arrays.of(roomy).versions != global_arrays.of(loop).versions:
            with contextlib.suppress(ObstacleError):
                return attempt(roomy)
        raise


def _on_tiles(loop: Loop, target: Target) -> Rows:
    return _with_room(lambda each: rows_of(inside_of(each), target), loop)


def _on_teams(loop: Loop, target: Target) -> Rows:
    return _with_room(functools.partial(_wide_or_lean, target), loop)


def _wide_or_lean(target: Target, loop: Loop) -> Rows:
    inside = inside_of(loop)
    try:
        return rows_of(side_by_side(inside), target)
    except ObstacleError:  # A row may have no room for, say, the gradient of pairwise weights.
        lean = inside_of(loop, is_lean=True)
        if len(lean.ops) == len(inside.ops):
            raise
    return rows_of(side_by_side(lean), target)


def check_whole(target: Target, loop: Loop) -> None:
    """Raises an ObstacleError for a loop that cannot run as one kernel, or is faster if split."""
    groups = split.components(loop)
    if len(groups) > 1 and products.by_weights(loop):
        cells = [piece for piece in split.separated(loop, groups) if products.by_weights(piece)]
        shapes = {shape_of(carry) for cell in cells for carry in cell.carries}
        others = {carry for carry in loop.carries if shape_of(carry) not in shapes}
        # The work between one cell and the next is better done for all steps at once.
        if others or sum(len(products.by_weights(cell)) for cell in cells[:1]) < len(
            products.by_weights(loop)
        ):
            raise ObstacleError("its cells are faster apart")
    if loop.carries:
        choose(target, loop)
    if len(groups) > 1 and _is_faster_without_its_keys(target, loop, groups):
        raise ObstacleError("its keys are faster apart")


def _is_faster_without_its_keys(target: Target, loop: Loop, groups: list[list[Var]]) -> bool:
    """Whether a chain of keys should run first, so that the idle GPU makes all draws at once."""

    def is_chain(group: list[Var]) -> bool:
        nexts = [loop.carries[each] for each in group]
        read = loop.carries.keys() & free_variables(needed(loop.ops, nexts), nexts)
        return read <= set(group) and all(dtype_of(each) == "uint32" for each in group)

    def planned(loop: Loop) -> Plan:
        plan = best_plan(rows_of(choose(target, loop), target).program, target, 1, loop.length)
        assert plan  # `rows_of` found one
        return plan

    keys = [each for group in groups if is_chain(group) for each in group]
    others = [each for each in loop.carries if each not in keys]
    if not (keys and others) or loop.grid or loop.is_reproducible or loop.maxima:
        return False
    whole, rows = planned(loop), rows_of(choose(target, loop), target).program.rows
    is_block = isinstance(whole, teams.TeamPlan) and whole.strategy == "block"
    if not is_block or _IDLE_CORES * math.prod(rows) > target.device.cores:
        return False
    with contextlib.suppress(ObstacleError):
        apart = sum(planned(each).seconds for each in split.separated(loop, [keys, others]))
        saved = loop.length * (whole.seconds - _FISSION_HANDICAP * apart)
        return saved > _FISSION_SECONDS
    return False


@functools.lru_cache(maxsize=64)
def rows_of(loop: Loop, target: Target) -> Rows:
    """Builds the loop's row program. Raises an ObstacleError if no plan fits it."""
    rows = _built(loop)
    if best_plan(rows.program, target, explicit_shards(rows), loop.length):
        return rows
    if loop.grid:
        raise ObstacleError("no plan for its grid fits")
    raise ObstacleError(*why_too_large(loop, rows.axes, elements_in_row))


@functools.lru_cache(maxsize=1)
def _built(loop: Loop) -> Rows:
    axes = Axes(loop)
    rows = build(loop, axes)
    check(rows.program)
    ports = (*rows.program.inputs, *rows.program.ys)
    if any(map(needs_64_bits, (math.prod(axes.rows), *(math.prod(each.shape) for each in ports)))):
        raise ObstacleError("one step has an array of 2^31 elements. Run it in smaller batches")
    return rows


def best_plan(program: Program, target: Target, shards: int, length: int) -> Plan | None:
    """The best plan for one of `shards` shares of the rows. If none fits, none does for any."""
    # Tracing and lowering can share one search, and for a team so can both emitters.
    backend = target.backend if program.products else "triton"
    target = replace(target, backend=backend, may_decline=False)
    return (
        grids.best_plan(program, length, target)
        if program.points
        else _searched(program, target, shards)
    )


@functools.lru_cache(maxsize=64)
def _searched(program: Program, target: Target, shards: int) -> Plan | None:
    return (tiles.best_plan if program.products else teams.best_plan)(program, shards, target)


def plan_of(rows: Rows, target: Target, shards: int = 1) -> Plan:
    """The plan for one device's rows, split as their types say or into `shards` if that is more."""
    plan = best_plan(rows.program, target, max(explicit_shards(rows), shards), rows.loop.length)
    assert plan  # `rows_of` found one
    return over_time(rows.program, plan, rows.loop, target)


def over_time(program: Program, plan: Plan, loop: Loop, target: Target) -> Plan:
    """The plan, with its steps cut into pieces of time where that may gain."""
    if not isinstance(plan, teams.TeamPlan):
        return plan
    shared = replace(target, backend="triton", may_decline=False)
    return in_pieces(program, plan, loop.length, loop.is_backward, shared)


def step_seconds(plan: Plan) -> float:
    """Estimates one step's time under a plan, with what a team loses to its long code."""
    return plan.seconds * (plan.slowness if isinstance(plan, teams.TeamPlan) else 1)


def explicit_shards(rows: Rows) -> int:
    mesh = sharding.mesh_of(list(map(aval_of, rows.loop.inputs)))
    return math.prod(mesh.shape[name] for name in jax.tree.leaves(list(rows.mesh_axes().values())))
