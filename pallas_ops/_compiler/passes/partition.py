"""Code motion by minimum cut: puts each operation before, inside or after the loop, by its cost."""

import math
from collections.abc import Callable, Collection, Sequence, Set

import jax.numpy as jnp
from jax.extend.core import Var

from pallas_ops._compiler.loop_ir import global_arrays, hints, matmuls, windows
from pallas_ops._compiler.loop_ir.loop import Kind, Loop, Results, Run
from pallas_ops._compiler.loop_ir.ops import (
    ALIASES,
    Op,
    Values,
    aval_of,
    bytes_of,
    dtype_of,
    free_variables,
    needed,
    shape_of,
)
from pallas_ops._compiler.row_ir import elementwise
from pallas_ops._compiler.row_ir.axes import MOST_REPEATED_ROWS, Axes, state_fits
from pallas_ops._compiler.row_ir.rules import instructions, obstacles
from pallas_ops._runtime.device import CYCLE_SECONDS
from pallas_ops._runtime.failures import ObstacleError

from .cut import cheapest_cut
from .outside import Outside, terms_of
from .oversize import why_too_large
from .products import is_gemm, weights_of

_BYTES_PER_SECOND, _LAUNCH_SECONDS, _THREADS = 2.5e12, 2e-6, 132 * 128
_BYTES_PER_CYCLE = 32  # the bandwidth of one multiprocessor, and so of one row
_STREAM_INSTRUCTIONS = 8  # the rough cost of a streamed element's address, access and registers
_SMALL_VALUE, _SMALL_TABLE = 256, 64  # elements of a row
_LARGEST_VALUE = 128 * 128 * 4
_WHILE_LAUNCHES = 100  # the cost of XLA's `while_loop`, since the host reads each predicate
_TILE_LANES = 64  # threads for each row, in a typical tile
# A tile has too few warps to hide work on its inputs. In a backward loop that work saves streams.
_TILE_SLOWNESS = 3
_EXCHANGE_CYCLES, _SHORT_REDUCTION = 150, 8  # A longer reduction needs an exchange.


def partition(choose: Callable[[Loop], Loop], loop: Loop, values: Values, run: Run) -> Results:
    """Runs the loop and the work moved out. `choose` is `inside_of` for the best strategy."""
    if loop.grid:  # Its own pass has moved its work out.
        return run(loop, values)
    outside = Outside(loop, values)
    last: Values = {}
    if loop.carries:
        inner = choose(loop)
        given = {each: outside.value(each) for each in (*inner.consts, *inner.xs)}
        last, stacked, outside.totals = run(inner, values | given)
        outside.known |= stacked
    summed = {each: outside.total(each) for each in loop.sums}
    return Results(last, {each: outside.stacked(each) for each in loop.ys}, summed)


def inside_of(loop: Loop, is_lean: bool = False) -> Loop:
    """The loop that remains after code motion.

    It reads hoisted work as xs and consts, and feeds sunk work by ys and sums. With `is_lean`, it
    keeps no movable work that is much larger than its state.
    """
    if reasons := [reason for op in loop.core for reason in obstacles(op)]:
        raise ObstacleError(*reasons)
    loop = _with_weights_given(loop)
    core = part_of(loop, loop.core, (), ())
    base = Axes(core)
    _check_size(core, base)
    sizes = (elements_in_row(loop, op, base) for op in loop.core)
    largest = 2 * max(map(base.local_size, loop.carries) if is_lean else sizes, default=0)
    widest, axes = _widest(loop, base, max(largest, _SMALL_VALUE))
    costs = _Costs(widest, axes)

    # The work after the recurrence is cut first, since that decides which inputs the loop needs.
    in_core = set(loop.core)
    after = [op for op in widest.ops if widest.kind_of(op) == Kind.LOOPED and op not in in_core]
    # Rows that each kept a total of their own would lose what cancels among them at every step.
    streamed = {
        *widest.ys,
        *(it for it in widest.sums if axes.partial(it) and not loop.is_backward),
    }

    def leaving(var: Var) -> float:
        if widest.kinds[var] != Kind.LOOPED or (var in widest.sums and var not in streamed):
            return 0
        return costs.stream(var, passes=1 if var in loop.ys else 2)

    cut = cheapest_cut(after, [*widest.ys, *widest.sums], leaving, costs.inside, costs.outside)
    looped = [each for each in widest.kinds if each in cut and widest.kinds[each] == Kind.LOOPED]
    sums = [each for each in looped if each in widest.sums and each not in streamed]
    # A sum's term that later work also reads is needed at every step, and is added up there.
    later = needed(after, [*widest.ys, *widest.sums], cut)
    read = set(free_variables(later))
    sums = [each for each in sums if each not in read]
    kept = widest.but(ys=[each for each in looped if each not in sums], sums=sums)

    before = [op for op in kept.ops if kept.kind_of(op) != Kind.LOOPED]
    inside = [op for op in kept.ops if kept.kind_of(op) == Kind.LOOPED]
    wanted = [each for each in free_variables(inside, kept.outputs) if each not in loop.carries]
    given = {*loop.xs, *loop.consts}
    cut = cheapest_cut(
        before,
        wanted,
        lambda var: costs.stream(var, passes=1 if var in given else 2),
        costs.outside,
        costs.inside,
    )
    ops = needed(kept.ops, kept.outputs, cut)
    # An output that the loop computes anyway, such as a random draw, is not computed twice.
    made = {each for op in ops for each in op.outvars if loop.kinds[each] == Kind.STEPPED}
    shared = [each for each in loop.ys if each in made and each not in cut]
    return part_of(loop, ops, [*kept.ys, *shared], kept.sums)


def _with_weights_given(loop: Loop) -> Loop:
    weights = {weights_of(loop, op) for op in loop.products}
    return loop.but(ops=[op for op in loop.ops if weights.isdisjoint(op.outvars)])


def part_of(loop: Loop, ops: Sequence[Op], ys: Sequence[Var], sums: Sequence[Var]) -> Loop:
    read = free_variables(ops, [*loop.carries.values(), *ys, *sums])
    xs = [each for each in read if loop.kinds[each] == Kind.STEPPED]
    return loop.but(ops=ops, xs=xs, ys=ys, sums=sums)


def _widest(loop: Loop, base: Axes, largest: int) -> tuple[Loop, Axes]:
    """The loop with every operation that can stay inside without making its rows large."""
    core = set(loop.core)
    allowed = {op for op in loop.ops if not obstacles(op) and not is_gemm(loop, op)}
    # A product by weights that change would need them written out at every step.
    looped = (op for op in loop.ops if loop.kind_of(op) == Kind.LOOPED)
    allowed |= {op for op in looped if matmuls.is_matmul(loop, op, shape_of)}
    allowed = core | allowed.difference(loop.open_loops if loop.products else ())
    broadcasts = (op.outvars[0] for op in core if op.name == "broadcast_in_dim")
    repeated = {each for each in broadcasts if base.local_size(each) > largest}
    while True:
        trial = cut_down(loop, allowed, repeated)
        axes = Axes(trial)
        misfits = _coupling_too_much(trial, base, axes, core)
        misfits = misfits or {op for op in trial.ops if _is_misfit(trial, op, axes, largest)} - core
        if not misfits:
            return trial, axes
        allowed -= misfits


def cut_down(loop: Loop, allowed: Collection[Op], repeated: Set[Var]) -> Loop:
    """Cuts the loop down to `allowed` operations. Later work rematerialises `repeated` values."""
    ops, reached = [], set(loop.carries)
    for op in loop.ops:
        looped = [each for each in op.invars if loop.kinds[each] == Kind.LOOPED]
        if op in allowed and reached.issuperset(looped):
            ops.append(op)
            reached.update(op.outvars if looped else ())
    reached -= repeated
    wanted, sums = list(loop.ys), []
    for each in loop.sums:
        totals, stacked = terms_of(loop, each, reached.__contains__)
        sums += totals
        wanted += stacked
    leaving = free_variables(needed(loop.ops, wanted, reached), wanted)
    return part_of(loop, ops, [each for each in leaving if each in reached], sums)


def _coupling_too_much(trial: Loop, base: Axes, axes: Axes, core: set[Op]) -> set[Op]:
    couplings = [each for var in trial.carries for each in axes.couplings(var)]
    optional = [
        (size, ops)
        for size, ops in couplings
        if ops and core.isdisjoint(map(trial.owners.get, ops))
    ]
    # A table's gradient would join all rows of a batch, which may be on several devices.
    if writes := {
        trial.owners[op] for _, ops in optional for op in ops if op.name in windows.WRITES
    }:
        return writes
    before, after = ([each.local_size(var) for var in trial.carries] for each in (base, axes))
    if state_fits(before, after):
        return set()
    if not optional:
        return set(trial.ops) - core
    return {trial.owners[op] for op in max(optional, key=lambda each: each[0])[1]}


def _is_misfit(loop: Loop, op: Op, axes: Axes, largest: int) -> bool:
    if not op.invars:  # A constant or an iota that varies by row is read like any other array.
        return axes.differs_by_row(op) or elements_in_row(loop, op, axes) > largest
    is_float = jnp.issubdtype(dtype_of(op.outvars[0]), jnp.floating)  # Masks fold to constants.
    if loop.kind_of(op) == Kind.FIXED and is_float and instructions(op):  # Its code would be long.
        return elements_in_row(loop, op, axes) > _SMALL_VALUE
    if is_gemm(loop, op) and not matmuls.is_matmul(loop, op, axes.local_shape):
        return True
    if op.name in ("gather", "dynamic_slice") and loop.kinds[op.invars[0]] != Kind.LOOPED:
        # With its indices known beforehand, a lookup is better as a stream, which loads ahead.
        is_known = loop.kind_of(op) != Kind.LOOPED
        is_large = axes.local_size(op.invars[0]) > _SMALL_TABLE
        return (is_known and is_large) or axes.local_size(op.outvars[0]) > largest
    return elements_in_row(loop, op, axes) > largest


def elements_in_row(loop: Loop, op: Op, axes: Axes) -> int:
    """The most elements that `op` works on in one row."""
    if op.name in elementwise.RULES:
        return max(axes.local_size(op.outvars[0]), 1)
    stored = global_arrays.of(loop)
    if op.outvars[0] in stored.versions and op.name in windows.WRITES:
        return axes.local_size(op.invars[windows.updates_position(op)])
    if op.name == "broadcast_in_dim" and op.outvars[0] in stored.starts:
        return axes.local_size(op.invars[0])
    if op in loop.products:
        return max(map(axes.local_size, [op.invars[1 - loop.products[op]], *op.outvars]))
    if op.name == "dot_general" and not matmuls.is_matmul(loop, op, axes.local_shape):
        shape = axes.local_shape(op.invars[0])
        depth = math.prod(shape[axis] for axis in op.params["dimension_numbers"][0][0])
        return depth * axes.local_size(op.outvars[0])
    if op.name in windows.WRITES:  # Each update is tested against every position it may go to.
        updates = op.invars[windows.updates_position(op)]
        return max(axes.local_size(op.outvars[0]), axes.local_size(updates) * windows.choices(op))
    inner = op.params["loop"].ops if op.name == "inner_loop" else ()
    variables = op.outvars if op.name in ("gather", "dynamic_slice") else (*op.invars, *op.outvars)
    weights = {weights_of(loop, each) for each in loop.products} if inner else ()
    if inner:
        in_memory = {*stored.versions, *stored.starts, *_read_in_strips(op)}
        variables = [it for it in variables if it not in in_memory]
    variables = [each for each in variables if each not in weights]
    return max(
        [
            1,
            *map(axes.local_size, variables),
            *(elements_in_row(loop, each, axes) for each in inner),
        ]
    )


def _read_in_strips(op: Op) -> list[Var]:
    """The operands of an inner loop of which it reads one strip at a time, at any depth."""
    inner: Loop = op.params["loop"]
    deeper = (it for each in inner.ops if each.name == "inner_loop" for it in _read_in_strips(each))
    names = set(inner.xs if inner.is_in_strips else deeper)
    return [var for name, var in zip(inner.inputs, op.invars, strict=True) if name in names]


def _check_size(core: Loop, axes: Axes) -> None:
    if any(elements_in_row(core, op, axes) > _LARGEST_VALUE for op in core.ops):
        raise ObstacleError(*why_too_large(core, axes, elements_in_row))
    held = max(
        (
            math.prod(size for size, axis in axes.factors(each) if axis is not None)
            for each in core.state
        ),
        default=1,
    )
    if math.prod(axes.rows) > max(held, MOST_REPEATED_ROWS):
        raise ObstacleError(
            f"its carries have unrelated batch axes, of sizes {axes.rows}, and a kernel would "
            "run the step for every combination of them"
        )


class _Costs:
    """The cost model for the cuts, in seconds for each step."""

    def __init__(self, loop: Loop, axes: Axes) -> None:
        self.loop, self.axes = loop, axes
        largest = max((elements_in_row(loop, op, axes) for op in loop.core), default=1)
        state = max(
            map(axes.local_size, loop.carries.keys() - global_arrays.of(loop).versions), default=1
        )
        lanes = 1 if state <= 16 else 128 if state > 64 and largest > _SMALL_VALUE else 32
        lanes = _TILE_LANES if loop.products else lanes
        waves = max(math.prod(axes.rows) * lanes / _THREADS, 1)
        # Work off the recurrent path partly fills the time in which that path waits.
        self.instruction = CYCLE_SECONDS * (waves - 0.5) / lanes
        self.launch = _LAUNCH_SECONDS / loop.length

    def stream(self, var: Var, passes: int) -> float:
        access = _STREAM_INSTRUCTIONS * self.instruction * self.axes.local_size(var)
        if self.loop.is_fixed(var):
            return access / _STREAM_INSTRUCTIONS + (passes - 1) * self.launch
        local_bytes = self.axes.local_size(var) * dtype_of(var).itemsize
        access = max(access, CYCLE_SECONDS * local_bytes / _BYTES_PER_CYCLE)
        copies = math.prod(self.axes.rows[each] for each in self.axes.partial(var))
        passes = 2 if copies > 1 else passes
        moved = passes * copies * bytes_of(var) / _BYTES_PER_SECOND
        return moved + access + (passes - 1) * self.launch

    def inside(self, op: Op) -> float:
        work = instructions(op) * elements_in_row(self.loop, op, self.axes) * self.instruction
        if self.loop.products and op.name.startswith("reduce"):
            before, after = map(self.axes.local_size, (*op.invars, *op.outvars))
            work += _EXCHANGE_CYCLES * CYCLE_SECONDS * (before > _SHORT_REDUCTION * after)
        if self.loop.products and self.loop.kind_of(op) == Kind.STEPPED:
            work *= 1 if self.loop.is_backward else _TILE_SLOWNESS
        return work / self.loop.length if self.loop.kind_of(op) == Kind.FIXED else work

    def outside(self, op: Op) -> float:
        if op.name == hints.ACTIVE:
            return math.inf
        if self.loop.kind_of(op) == Kind.FIXED:
            return 0
        size = max(aval_of(each).size for each in (*op.invars, *op.outvars))
        work = instructions(op) * size * CYCLE_SECONDS / _THREADS
        work += _WHILE_LAUNCHES * self.launch * (op in self.loop.open_loops)
        if op.name.startswith(
            ("dot", "reduce", "gather", "scatter", "inner")
        ):  # These end a fusion.
            moving = [
                each for each in (*op.invars, *op.outvars) if self.loop.kinds[each] != Kind.FIXED
            ]
            return work + self.launch + sum(map(bytes_of, moving)) / _BYTES_PER_SECOND
        if self.loop.products and op.name not in ALIASES:  # A GEMM reads only what is in memory.
            written = [each for each in op.outvars if each in self.loop.ys]
            return work + 2 * sum(map(bytes_of, written)) / _BYTES_PER_SECOND
        return work
