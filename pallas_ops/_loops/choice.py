"""The one decision between a loop's kernels and XLA's loop.

XLA's side is a whole nest: each loop in the step counts at the better of its own two choices. So a
nest is cut where that is fastest, and a loop that is left to XLA offers its inner loops.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from .._core import tuning
from .._core.device import Card
from .._core.purity import nested
from .._threads.target import Target
from . import fusion, strategy, xla
from .allowance import Allowance
from .loop import Loop
from .ops import Op, bytes_of

if TYPE_CHECKING:
    from .passes import Compiled

HOLDS_A_LOOP = "it holds a loop that runs better by itself"
_SLACK = 100 * 2**20  # bytes


class Offer(NamedTuple):
    """The same loop with the loops in its step offered to the compiler, and the time of each."""

    loop: Callable[[], Loop]
    seconds: Callable[[Op], float | None]


class Kernels(NamedTuple):
    """One way to run a loop."""

    plans: Sequence[strategy.Plan]
    card: Card  # one device's
    compiled: "Compiled | None" = None  # with the work around them

    def seconds(self, loop: Loop, shards: int) -> float:
        card = self.card.times(shards)
        moving = sum(map(bytes_of, [*loop.xs, *loop.ys])) / card.bytes_per_second
        steps = loop.length * max(sum(plan.seconds for plan in self.plans), moving)
        startup = card.kernel_seconds + sum(plan.startup_seconds for plan in self.plans)
        if not self.compiled:
            return steps + startup
        jaxpr, chunks, held = self.compiled.jaxpr, self.compiled.chunks, self.compiled.held
        around = max(
            xla.Model(card).around_kernels(jaxpr), 2 * chunks * held / card.bytes_per_second
        )
        return steps + chunks * startup + around


def kernels_of(compiled: "Compiled", target: Target, devices: int = 1) -> tuple[Kernels, int]:
    """Also returns the shares of the rows. `devices` is how many XLA may yet split them over."""
    has_tiles = any(rows.loop.products for rows in compiled.kernels)
    shards = max([devices if has_tiles else 1, *map(strategy.explicit_shards, compiled.kernels)])
    plans = [strategy.plan_of(rows, target, shards) for rows in compiled.kernels]
    return Kernels(plans, target.device.card, compiled), shards


def why_larger(loop: Loop, compiled: "Compiled", allowance: Allowance) -> str | None:
    """Chunks bound what is held for each step, but not what is held once for the whole loop."""
    theirs = fusion.peak_bytes(loop.ops, loop.outputs) + sum(map(bytes_of, loop.carries))
    if compiled.held <= 1.25 * theirs + allowance.spare + _SLACK:
        return None
    return f"its kernels would hold {compiled.held / 1e6:,.0f} MB, far more than XLA's loop"


def why_slower(
    loop: Loop, compiled: "Compiled", target: Target, devices: int = 1, offer: Offer | None = None
) -> str | None:
    kernels, shards = kernels_of(compiled, target, devices)
    # XLA's own compilation takes longer as the step grows, so ours may too.
    most = target.wishes.quick_scalars + 2 * sum(1 for _ in nested(loop.ops))
    if (scalars := sum(plan.scalars for plan in kernels.plans)) > most:
        return f"a step of {scalars} scalar operations would take too long to compile"
    if not kernels.plans and _fills_the_gpu(loop):
        return "no step waits for another, and each already fills the GPU"
    if xla_is_faster(loop, kernels, shards):
        is_while = loop.length == 1 and any(op.name == "while" for op in loop.ops)
        return (
            f"XLA's loop is faster over {'' if is_while else f'{loop.length} '}steps of this size"
        )
    return HOLDS_A_LOOP if offer and xla_is_faster(loop, kernels, shards, offer) else None


def xla_is_faster(loop: Loop, kernels: Kernels, shards: int, offer: Offer | None = None) -> bool:
    card, ours = kernels.card.times(shards), kernels.seconds(loop, shards)
    if not offer:
        return xla.Model(card).loop(loop) < ours
    # An inner loop costs at least its launch, which often settles this before any is compiled.
    offered, least = offer.loop(), functools.partial(_launch_alone, card)
    return all(xla.Model(card, each).loop(offered) < ours for each in (least, offer.seconds))


def _launch_alone(card: Card, op: Op) -> float | None:
    return card.kernel_seconds if op.name == "pallas_ops_loop" else None


def _fills_the_gpu(loop: Loop) -> bool:
    """Work for all steps at once then saves no time, and takes memory."""
    largest = max((bytes_of(var) for var, kind in loop.kinds.items() if kind), default=0)
    return largest > tuning.lookup(__package__, "xla")["filling_bytes"]
