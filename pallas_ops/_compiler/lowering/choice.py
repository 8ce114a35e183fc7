"""Decides between a loop's kernels and XLA's loop, by a cost model.

XLA's side is costed as a whole loop nest, with each inner loop at the better of its own two
choices. So a nest is cut where that is fastest, and a loop that is left to XLA offers its inner
loops to the compiler.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from pallas_ops._compiler.loop_ir.loop import Loop
from pallas_ops._compiler.loop_ir.ops import Op, bytes_of
from pallas_ops._compiler.passes import adjoints, fusion, products
from pallas_ops._compiler.passes.allowance import Allowance
from pallas_ops._compiler.row_ir.axes import Axes
from pallas_ops._compiler.row_ir.build import Rows
from pallas_ops._compiler.row_ir.ir import Node
from pallas_ops._compiler.schedule.pieces.plan import PiecesPlan
from pallas_ops._compiler.schedule.teams.plan import TeamPlan
from pallas_ops._runtime import tuning
from pallas_ops._runtime.device import Card
from pallas_ops._runtime.purity import nested

from . import strategy, xla

if TYPE_CHECKING:
    from .pipeline import Compiled

HOLDS_A_LOOP = "it holds a loop that runs better by itself"
_BELOW_ROUNDING = 1 - 1e-12
_SLACK = 100 * 2**20  # bytes


class InnerLoops(NamedTuple):
    """The alternative that compiles only the inner loops: that outer loop, and each one's time."""

    loop: Callable[[], Loop]
    seconds: Callable[[Op], float | None]


class Candidate(NamedTuple):
    """One way to run a loop."""

    plans: Sequence[strategy.Plan]
    card: Card  # one device's
    compiled: "Compiled | None" = None  # the whole program, if the work around the kernels counts

    def seconds(self, loop: Loop, shards: int, is_hopeful: bool = False) -> float:
        """Estimates the time of the whole loop.

        `is_hopeful` assumes that the ends of its pieces of time match as soon as they can. No
        decision may count on that.
        """

        def step_of(plan: strategy.Plan) -> float:
            if is_hopeful and isinstance(plan, PiecesPlan):
                return plan.hoped_seconds / loop.length
            return strategy.step_seconds(plan)

        card = self.card.times(shards)
        moving = sum(map(bytes_of, [*loop.xs, *loop.ys])) / card.bytes_per_second
        step = sum(map(step_of, self.plans))
        steps = loop.length * max(step, moving)
        startup = card.kernel_seconds + sum(plan.startup_seconds for plan in self.plans)
        if not self.compiled:
            return steps + startup
        jaxpr, chunks, held = self.compiled.jaxpr, self.compiled.chunks, self.compiled.held
        around = max(
            xla.Model(card).around_kernels(jaxpr), 2 * chunks * held / card.bytes_per_second
        )
        return steps + chunks * startup + around


def kernels_of(compiled: "Compiled", devices: int = 1) -> tuple[Candidate, int]:
    """Returns the planned kernels, and the number of shards of their rows.

    `devices` is how many devices XLA may yet split the rows over.
    """
    has_tiles = any(rows.loop.products for rows in compiled.kernels)
    shards = max([devices if has_tiles else 1, *map(strategy.explicit_shards, compiled.kernels)])
    plans = [strategy.plan_of(rows, compiled.target, shards) for rows in compiled.kernels]
    return Candidate(plans, compiled.target.device.card, compiled), shards


def why_larger(loop: Loop, compiled: "Compiled", allowance: Allowance) -> str | None:
    """A reason to decline, if the kernels would need far more memory than XLA's loop.

    Chunks bound what is held for each step, but not what is held once for the whole loop.
    """
    theirs = fusion.peak_bytes(loop.ops, loop.outputs) + sum(map(bytes_of, loop.carries))
    if compiled.held <= 1.25 * theirs + allowance.spare + _SLACK:
        return None
    return f"its kernels would hold {compiled.held / 1e6:,.0f} MB, far more than XLA's loop"


def why_no_adjoint(forward: "Compiled") -> str | None:
    device = forward.target.device
    pairs = zip(forward.kernels, kernels_of(forward)[0].plans, strict=True)
    if all(adjoints.backward_may_fit(rows.program, plan.scalars, device) for rows, plan in pairs):
        return None
    return "its backward pass may be too large for a kernel, and both must round alike"


def why_slower(
    loop: Loop, compiled: "Compiled", devices: int = 1, offer: InnerLoops | None = None
) -> str | None:
    kernels, shards = kernels_of(compiled, devices)
    most = compiled.target.wishes.most_quick(sum(1 for _ in nested(loop.ops)))
    if (scalars := sum(plan.scalars for plan in kernels.plans)) > most:
        return (
            f"its kernel would take too long to compile, with {scalars:,} operations for each "
            f"GPU thread. To compile it anyway, pass backend={compiled.target.backend!r}"
        )
    if devices > 1 and any(rows.program.points for rows in compiled.kernels):
        return (
            "a grid's kernel runs on one device. Give each device its own grids with jax.shard_map"
        )
    if not kernels.plans and _fills_the_gpu(loop):
        return "no step waits for another, and each already fills the GPU"
    if xla_is_faster(loop, kernels, shards):
        steps = "steps" if _is_while(loop) else f"{loop.length} steps"
        return f"XLA's loop is faster over {steps} of this size"
    return HOLDS_A_LOOP if offer and xla_is_faster(loop, kernels, shards, offer) else None


def xla_is_faster(
    loop: Loop, kernels: Candidate, shards: int, offer: InnerLoops | None = None
) -> bool:
    card, ours = kernels.card.times(shards), kernels.seconds(loop, shards)
    if not offer:
        return xla.Model(card).loop(loop) < ours
    # A lower bound on the inner loops often settles this, and then none of them is compiled.
    beside = ours * _BELOW_ROUNDING - _seconds_in_inner_loops(kernels, loop)
    if loop.length * card.launch_seconds >= beside:
        return False
    offered, least = offer.loop(), xla.Model(card, functools.partial(_launch_alone, card))
    if least.loop(offered) >= beside:
        return False
    return xla.Model(card, offer.seconds).loop(offered) < ours


def _seconds_in_inner_loops(kernels: Candidate, loop: Loop) -> float:
    """The time in inner loops that separate kernels would not save, having no more threads."""
    programs = kernels.compiled.kernels if kernels.compiled else ()
    return loop.length * sum(
        plan.seconds * plan.slowness * _inner_share(rows, _is_while(loop))
        for rows, plan in zip(programs, kernels.plans, strict=False)
        if isinstance(plan, TeamPlan)
    )


def _inner_share(rows: Rows, is_while: bool) -> float:
    step, nodes = rows.loop, rows.program.nodes
    if is_while and step.open_loops:  # The `while_loop` itself is the step's first open loop.
        step = step.open_loops[0].params["loop"]
        nodes = next((node.detail.nodes for node in nodes if node.op == "loop"), ())
    inner = [op.params["loop"] for op in step.ops if op.name == "inner_loop"]
    if any(products.by_weights(each) for each in inner if not each.is_open):
        return 0  # Compiled alone, that inner loop could use tensor cores.
    most_rows = max((math.prod(Axes(each).rows) for each in inner), default=1)
    share = _work([node for node in nodes if node.op == "loop"]) / max(_work(nodes), 1)
    return share * min(math.prod(rows.program.rows) / most_rows, 1)


def _work(nodes: Sequence[Node]) -> int:
    loops = sum(it.detail.length * _work(it.detail.nodes) for it in nodes if it.op == "loop")
    return loops + sum(node.size for node in nodes if node.op == "map")


def _is_while(loop: Loop) -> bool:
    return loop.length == 1 and any(op.name == "while" for op in loop.ops)


def _launch_alone(card: Card, op: Op) -> float | None:
    return card.kernel_seconds if op.name == "pallas_ops_loop" else None


def _fills_the_gpu(loop: Loop) -> bool:
    """Whether one step already fills the GPU, so that batching the steps would only cost memory."""
    largest = max((bytes_of(var) for var, kind in loop.kinds.items() if kind), default=0)
    return largest > tuning.lookup(__package__, "xla")["filling_bytes"]
