"""A tile's cost model: estimates the cycles and the registers that a step takes."""

from collections.abc import Iterable, Mapping

import numpy as np

from pallas_ops._compiler.kernel_ir.lanes import in_memory
from pallas_ops._compiler.kernel_ir.scalars import BEFORE
from pallas_ops._compiler.row_ir.ir import Program, nested
from pallas_ops._compiler.row_ir.maps import MAPS
from pallas_ops._runtime.device import SCHEDULERS

from .arrangement import Arrangement
from .cycles import Cycles, overlapped
from .memory import Residence
from .scalarise import Multiplication
from .schedule import Compute, Schedule, Wait
from .step import TileStep
from .weights import FRAGMENT_BYTES, Weights

_DEPENDENT = 5  # cycles from an instruction to one that uses its result
# For operations other than maps: the cycles to issue for one row, and the latency.
_OTHERS: dict[str, tuple[float, float]] = {
    "hardware": (6, 22),
    "butterfly": (2, 26),
    "shuffle": (2, 26),
    "read": (2, 30),
    "fetch": (4, 500),
    "put": (4, 0),
}
_HIDDEN_LOADS = 40  # shared loads of fragments that overlap the products of those in registers
_LOOKUP = 150  # cycles for a load whose address the step computes


def chains_of(product: Multiplication, bands: int) -> int:
    """How many independent accumulators a task gets, to hide the matrix instruction's latency.

    Each takes registers and an addition, so only a deep product with few weights gets many.
    """
    depth, count = product.weights.depth, len(product.tasks) * bands
    wanted = 8 if depth >= 16 and count * depth <= 32 else 4
    return min(max(wanted // count, 1), 4, depth)


class Timer:
    def __init__(
        self,
        step: TileStep,
        arrangement: Arrangement,
        cycles: Cycles,
        residences: Mapping[Weights, Residence],
    ) -> None:
        self.step, self.arrangement, self.cycles, self.residences = (
            step,
            arrangement,
            cycles,
            residences,
        )

    def of_step(self) -> float:
        step, (_, warps, bands, *_) = self.step, self.arrangement
        sectors = 8 * bands * warps * len(step.stores)
        return overlapped(self._of_turn(step.main), self.cycles.sector * sectors)

    def _of_turn(self, schedule: Schedule) -> float:
        """A turn's cycles. Turns repeat, so work after the last wait joins that at the start."""
        actions, total = schedule.actions, 0.0
        cut = max((i + 1 for i, each in enumerate(actions) if isinstance(each, Wait)), default=0)
        urgent: list[Compute] = []
        spare: list[Compute] = []
        for action in (*actions[cut:], *actions[:cut]):
            if isinstance(action, Compute):
                spare.append(action)
                if self.step.values[action.scalar].op == "publish":
                    urgent, spare = [*urgent, *spare], []
            elif isinstance(action, Wait):
                traffic = action.exchange.traffic
                sent = traffic.sum(1).reshape(self.arrangement.blocks, -1).sum(1)
                size = self.arrangement.bands * max(sent.max(), traffic.sum(0).max())
                meanwhile = self._of_work(schedule, spare)
                total += self._of_work(schedule, urgent)
                if action.exchange.is_remote and self.arrangement.is_spread:
                    # The copy starts only once all blocks have arrived.
                    total += overlapped(self.cycles.flight, meanwhile)
                    total += self.cycles.sent_byte * size
                elif action.exchange.is_remote:
                    total += overlapped(self.cycles.of_sending(size), meanwhile)
                else:
                    total += self.cycles.barrier + meanwhile
                urgent, spare = [], []
        return total + self._of_work(schedule, spare)

    def _of_work(self, schedule: Schedule, items: Iterable[Compute]) -> float:
        issued, alone, ready = 0.0, 0.0, dict[Compute, float]()
        for item in items:
            value = self.step.values[item.scalar]
            issue, latency = _OTHERS.get(value.op, (0, 0))
            if value.op in MAPS:
                issue = MAPS[value.op].instructions
                latency = _DEPENDENT * issue
            elif value.op == "multiply":
                alone += self._of_product(value.detail, value.args[1:])
            elif value.op == "branch":
                alone += self._of_turn(self.step.inner[item.scalar])
            elif value.op == "loop":
                alone += value.detail.length * self._of_turn(self.step.inner[item.scalar])
            elif value.op == "claim":  # It waits before its writes, and the turn after them.
                alone += 2 * (
                    self.cycles.flight if self.arrangement.blocks > 1 else self.cycles.barrier
                )
            elif value.op == "publish":
                issue = len(value.detail.writes)
            elif item.scalar in self.step.runs:
                issue = self.cycles.access / self.step.runs[item.scalar].size
            elif value.op in ("load", "store"):
                issue, latency = self.cycles.access, _LOOKUP * (value.op == "load")
            issued += issue
            before = (ready.get(each, 0) for each in schedule.dependencies(item))
            ready[item] = max(before, default=0) + latency
        issued *= 2 * self.arrangement.bands * self.arrangement.warps / SCHEDULERS
        return alone + overlapped(issued, max(ready.values(), default=0))

    def _of_product(self, product: Multiplication, starts: Iterable[int]) -> float:
        (_, warps, bands, *_), weights = self.arrangement, product.weights
        held, shared, _ = self.residences.get(weights, (weights.fragments, 0, 0))
        loads = bands * len(set(zip(starts, product.offsets, strict=True))) * weights.depth / 2
        count = bands * len(product.tasks) * weights.depth
        streamed = (weights.fragments - held - shared) * warps * FRAGMENT_BYTES
        on_chip = self.cycles.of_product(warps, count, loads + shared)
        # A scheduler with one warp has no other work while weights come from shared memory.
        on_chip += self.cycles.lone_load * max(shared - _HIDDEN_LOADS, 0) * (warps == SCHEDULERS)
        return on_chip + self.cycles.streamed_byte * streamed


def least_registers(program: Program) -> int:
    """A lower bound on the registers of all lanes together, found without unrolling.

    Each element of a const takes one throughout. The carries are all held at once, and so are the
    results of a map, with a register for each of a thread's two rows.
    """
    read = (it for it in enumerate(program.consts) if it[1].node in program.read_by_element)
    stored = {port.node: in_memory(number, port.node.shape).ravel() for number, port in read}
    moving, held = {port.node for port in program.carries}, [np.zeros(0, int)]
    widest = sum(node.size for node in moving if node.home is None)
    for node in nested(program.nodes):
        if not moving.isdisjoint(node.args):
            moving.add(node)
            held += [stored[arg] for arg in node.args if arg in stored and node.op == "map"]
            if node.op == "map" and any(arg.op == "map" for arg in node.args):  # No broadcast.
                widest = max(widest, node.size)
        elif node.op == "move" and all(arg in stored for arg in node.args):
            stored[node] = np.concatenate([stored[arg] for arg in node.args])[node.detail.ravel()]
    return 2 * widest + len(np.unique(np.hstack(held)))


def registers_of(step: TileStep, bands: int) -> int:
    """A thread's peak register pressure, by liveness analysis, not counting the weights."""
    main, values, rows = step.main, step.values, 2 * bands
    items = [each for each in main.actions if isinstance(each, Compute)]
    last_reads = {arg: i for i, item in enumerate(items) for arg in main.dependencies(item)}
    last_reads |= {Compute(each): len(items) for each in step.unrolled.loop.nexts}
    last_reads |= {Compute(each, True): len(items) for each in main.kept}
    last_reads |= {
        Compute(each): len(items) for store in main.late_stores for each in values[store].args
    }
    fixed = {it.scalar for it in last_reads if step.scalars.depths[it.scalar] == BEFORE}
    fixed = {each for each in fixed if values[each].op != "constant"}
    ports = {
        values[it.scalar].detail[0] for it in items if values[it.scalar].op in ("load", "store")
    }
    changes, births = [0] * (len(items) + 1), {item: i for i, item in enumerate(items)}
    for item, end in last_reads.items():
        value = values[item.scalar]
        if value.op == "multiply":
            sums = 4 * bands * len(value.detail.tasks) * (chains_of(value.detail, bands) - 1)
            changes[births[item]] += sums + 12 * bands
            changes[end] -= sums + 12 * bands
        elif step.scalars.depths[item.scalar] != BEFORE and value.op != "publish":
            # The halves of a word share its register until they are used.
            size = rows // 2 if value.op == "load" and value.dtype.itemsize < 4 else rows
            changes[births.get(item, 0)] += size
            changes[end] -= size
    most = live = 0
    for change in changes:
        live += change
        most = max(most, live)
    return most + len(fixed) + 2 * bands * len(ports)
