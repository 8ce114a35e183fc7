"""What a loop would cost if it were left to XLA, and whether its kernels are worth having."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from .._core import compat, tuning
from .._core.purity import nested
from .._rows.build import Rows
from .._threads.target import Target
from . import fusion, products, strategy
from .allowance import Allowance
from .loop import TYPICAL_TURNS, Kind, Loop
from .ops import Op, aval_of, bytes_of, is_exact, product_dtype, shape_of

if TYPE_CHECKING:
    from .passes import Compiled

# Each of these is a launch of its own, or ends a fused one.
_SOLVES = ("cholesky", "lu", "tri", "custom_linear")
_LAUNCHES = ("dot", "conv_", "reduce", "arg", "sort", "scatter", "cum", *_SOLVES)
_LOOPS = ("scan", "while", "cond", "pallas_ops")
_SLACK = 100 * 2**20  # bytes


def most_unrolled_operations() -> int:
    return tuning.lookup(__package__, "xla")["most_unrolled_operations"]


def unroll_for(loop: Loop) -> int:
    """Unrolling spreads the loop's own launches over several steps, and fuses across them."""
    settings = tuning.lookup(__package__, "xla")
    moving = [each for each in loop.kinds if loop.kinds[each] != Kind.FIXED]
    is_small = len(loop.ops) <= most_unrolled_operations()
    is_small &= max(map(bytes_of, moving), default=0) <= settings["most_unrolled_bytes"]
    has_loops = any(op.name.startswith(_LOOPS) and op.name != "cond" for op in loop.ops)
    unroll = settings["unroll"] if is_small and not has_loops else 1
    # JAX copies every stream of a loop whose length its unroll does not divide.
    streamed = compat.mapped_copies() * loop.length * sum(map(bytes_of, [*loop.xs, *loop.ys]))
    if streamed > settings["most_copied_bytes"]:
        return max(each for each in range(1, unroll + 1) if loop.length % each == 0)
    return unroll


def why_larger(loop: Loop, compiled: "Compiled", allowance: Allowance) -> str | None:
    """Chunks bound what is held for each step, but not what is held once for the whole loop."""
    theirs = fusion.peak_bytes(loop.ops, loop.outputs) + sum(map(bytes_of, loop.carries))
    if compiled.held <= 1.25 * theirs + allowance.spare + _SLACK:
        return None
    return f"its kernels would hold {compiled.held / 1e6:,.0f} MB, far more than XLA's loop"


def why_slower(loop: Loop, compiled: "Compiled", target: Target, devices: int = 1) -> str | None:
    """`devices` is how many XLA may yet split the rows over."""
    has_tiles = any(rows.loop.products for rows in compiled.kernels)
    shards = max([devices if has_tiles else 1, *map(strategy.explicit_shards, compiled.kernels)])
    plans = [strategy.plan_of(rows, target, shards) for rows in compiled.kernels]
    is_lone_while = loop.length == 1 and any(rows.loop.open_loops for rows in compiled.kernels)
    most = target.wishes.quick_scalars
    if is_lone_while and all(map(_is_one_block, compiled.kernels, plans)):
        most = tuning.lookup(__package__, "xla")["most_scalars_in_one_block"]
    if (scalars := sum(plan.scalars for plan in plans)) > most:
        return f"a step of {scalars} scalar operations would take too long to compile"
    if is_faster(loop, plans, shards, compiled.chunks, compiled.held):
        steps = "steps" if is_lone_while else f"{loop.length} steps"
        return f"XLA's loop is faster over {steps} of this size"
    return None


def _is_one_block(rows: Rows, plan: strategy.Plan) -> bool:
    return math.prod(rows.program.rows) == 1 and plan.strategy == "block"


def is_faster(
    loop: Loop, plans: Sequence[strategy.Plan], shards: int, chunks: int = 1, held: int = 0
) -> bool:
    settings = tuning.lookup(__package__, "xla")
    bandwidth = settings["bytes_per_second"] * shards
    moving = sum(map(bytes_of, [*loop.xs, *loop.ys])) / bandwidth
    ours = loop.length * max(sum(plan.seconds for plan in plans), moving)
    startup = settings["fused_loop_seconds"] + sum(plan.startup_seconds for plan in plans)
    ours += chunks * (startup + 2 * held / bandwidth)
    return loop.length * _step_seconds(loop, settings, shards) < ours


def _step_seconds(loop: Loop, settings: dict[str, float], shards: int) -> float:
    streamed = [*loop.carries, *loop.carries, *loop.xs, *loop.ys]
    bandwidth = settings["bytes_per_second"] * shards
    seconds = settings["launch_seconds"] * (1 + len(loop.ys) / 2)
    seconds += sum(map(bytes_of, streamed)) / bandwidth
    for op in loop.ops:
        if loop.kind_of(op) == Kind.FIXED:
            continue
        if op.name in ("scan", "pallas_ops_loop"):
            length = op.params["length"] if op.name == "scan" else op.params["layout"].length
            seconds += settings["launch_seconds"] * length
        elif products.is_gemm(loop, op):
            seconds += _gemm_seconds(op, settings, shards)
        elif op.name.startswith((*_LAUNCHES, *_LOOPS)):
            moved = sum(map(bytes_of, (*op.invars, *op.outvars)))
            launches = 3 if op.name.startswith(("cum", *_SOLVES)) else 1
            seconds += launches * settings["launch_seconds"]
            seconds += max(moved / bandwidth, _multiplying(op, settings) / shards)
        elif op.name in ("concatenate", "pad"):  # XLA stores some, so as not to repeat their work
            seconds += settings["launch_seconds"] / 4
        for eqn in (each for each in nested([op]) if each.primitive.name == "while"):
            moved = 2 * sum(map(bytes_of, eqn.outvars))
            seconds += TYPICAL_TURNS * (settings["predicate_seconds"] + moved / bandwidth)
    return seconds


def _depth_bytes(dot: Op) -> int:
    summed = dot.params["dimension_numbers"][0][0]
    return math.prod(shape_of(dot.invars[0])[it] for it in summed) * product_dtype(dot).itemsize


def _multiplying(op: Op, settings: dict[str, float]) -> float:
    if op.name != "dot_general":
        return 0
    size = _depth_bytes(op) * aval_of(op.outvars[0]).size
    return size / settings["multiplied_bytes_per_second"]


def _gemm_seconds(dot: Op, settings: dict[str, float], shards: int) -> float:
    """Its operands are in L2. It is too small for its loads to hide behind its products."""
    moved = sum(map(bytes_of, (*dot.invars, *dot.outvars))) / settings["cached_bytes_per_second"]
    seconds = settings["launch_seconds"] + moved / shards
    if min(map(bytes_of, dot.invars)) <= _depth_bytes(dot):
        return seconds  # by one vector, it is a reduction
    depth = min(_depth_bytes(dot), settings["deepest_bytes"]) * settings["depth_byte_seconds"]
    slowness = settings["true_float32_slowness"] if is_exact(dot) else 1
    return seconds + slowness * (depth + _multiplying(dot, settings) / shards)
