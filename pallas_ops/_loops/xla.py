"""What a loop would cost if it were left to XLA, and whether its kernels are worth having."""

import math

from .._core import tuning
from .._core.device import Device
from . import kernel
from .loop import Kind, Loop
from .ops import aval_of, bytes_of, shape_of
from .passes import Compiled

# Each of these is a launch of its own, or ends a fused one.
_SOLVES = ("cholesky", "lu", "tri", "custom_linear")
_LAUNCHES = ("dot", "conv_", "reduce", "arg", "sort", "scatter", "cum", *_SOLVES)
_LOOPS = ("scan", "while", "cond", "pallas_ops")


def unroll_for(loop: Loop) -> int:
    """Unrolling spreads the loop's own launches over several steps, and fuses across them."""
    settings = tuning.lookup(__package__, "xla")
    moving = [each for each in loop.kinds if loop.kinds[each] != Kind.FIXED]
    is_small = len(loop.ops) <= settings["most_unrolled_operations"]
    is_small &= max(map(bytes_of, moving), default=0) <= settings["most_unrolled_bytes"]
    has_loops = any(op.name.startswith(_LOOPS) and op.name != "cond" for op in loop.ops)
    return settings["unroll"] if is_small and not has_loops else 1


def why_slower(loop: Loop, compiled: Compiled, device: Device) -> str | None:
    settings = tuning.lookup(__package__, "xla")
    shards = [kernel.explicit_shards(each) for each in compiled.kernels]
    plans = [kernel.plan_of(rows, device) for rows in compiled.kernels]
    if (scalars := sum(each.scalars for each in plans)) > kernel.most_scalars():
        return f"a step of {scalars} scalar operations would take too long to compile"
    bandwidth = settings["bytes_per_second"] * max(shards, default=1)
    moving = sum(map(bytes_of, [*loop.xs, *loop.ys])) / bandwidth
    ours = loop.length * max(sum(each.seconds for each in plans), moving)
    ours += compiled.chunks * (settings["fused_loop_seconds"] + 2 * compiled.held / bandwidth)
    theirs = loop.length * _step_seconds(loop, settings, bandwidth)
    if theirs < ours:
        return f"XLA's loop is faster over {loop.length} steps of this size"
    return None


def _step_seconds(loop: Loop, settings: dict[str, float], bandwidth: float) -> float:
    streamed = [*loop.carries, *loop.carries, *loop.xs, *loop.ys]
    seconds = settings["launch_seconds"] * (1 + len(loop.ys) / 2)
    seconds += sum(map(bytes_of, streamed)) / bandwidth
    for op in loop.ops:
        if loop.kind_of(op) == Kind.FIXED:
            continue
        if op.name in ("scan", "pallas_ops_loop"):
            length = op.params["length"] if op.name == "scan" else op.params["layout"].length
            seconds += settings["launch_seconds"] * length
        elif op.name.startswith((*_LAUNCHES, *_LOOPS)):
            moved = sum(map(bytes_of, (*op.invars, *op.outvars)))
            launches = 3 if op.name.startswith(("cum", *_SOLVES)) else 1
            seconds += launches * settings["launch_seconds"] + moved / bandwidth
        elif op.name in ("concatenate", "pad"):  # XLA stores some, so as not to repeat their work
            seconds += settings["launch_seconds"] / 4
        if op.name == "dot_general":
            summed = op.params["dimension_numbers"][0][0]
            depth = math.prod(shape_of(op.invars[0])[axis] for axis in summed)
            seconds += 2 * depth * aval_of(op.outvars[0]).size / settings["operations_per_second"]
    return seconds
