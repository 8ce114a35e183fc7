"""What the two ways of running a grid have in common: a plan, and the layout of its arrays."""

import abc
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jax import Array

from pallas_ops._compiler.kernel_ir import arrays
from pallas_ops._compiler.kernel_ir.arrays import TIME, Storage
from pallas_ops._compiler.kernel_ir.lanes import Team
from pallas_ops._compiler.kernel_ir.scalarise import Unrolled
from pallas_ops._compiler.kernel_ir.target import Target
from pallas_ops._compiler.row_ir.ir import Port, Program
from pallas_ops._compiler.schedule.teams.plan import TeamPlan
from pallas_ops._compiler.schedule.teams.writer import TeamStep
from pallas_ops._runtime.device import WARP

from .costs import SPARE_REGISTERS, PointCosts
from .jam import Jam
from .scalarise import GridScalariser


@dataclass(frozen=True, eq=False)
class GridPlan(abc.ABC):
    program: Program  # for one point
    costs: PointCosts
    threads: int  # in a block
    count: int  # of points for each team
    latency: float  # cycles from one step to the next
    seconds: float  # for a step of all rows
    startup_seconds: float

    @property
    @abc.abstractmethod
    def strategy(self) -> str: ...

    @abc.abstractmethod
    def run(self, target: Target, length: int, reverse: bool, *operands: Array) -> list[Array]: ...

    @property
    def scalars(self) -> int:
        return self.count * (self.costs.scalars + self.costs.state + self.costs.streams)

    def copied_bytes(self, length: int) -> int:
        """The bytes of the state's second copy, and of the arrays that are transposed."""
        program = self.program
        states = sum(math.prod(port.shape) * port.node.dtype.itemsize for port in program.carries)
        stored = arrays.storages(program, length, lambda port: [TIME, *self.order(port)])
        return 2 * states + sum(storage.size for storage in stored if storage.is_copy)

    def order(self, port: Port) -> list[int]:
        """A port's factors as they are stored. Neighbouring threads hold neighbouring points."""
        assert self.program.points
        is_point = [axis == self.program.points.axis for axis in port.axes]
        last = is_point if self.costs.lanes == 1 else [axis is None for axis in port.axes]
        return sorted(range(len(last)), key=last.__getitem__)


def batch_of(program: Program) -> dict[int, int]:
    """The sizes of the parallel axes along which there are several grids."""
    assert program.points
    return {axis: size for axis, size in enumerate(program.rows) if axis != program.points.axis}


def registers_needed(costs: PointCosts, count: int) -> float:
    return SPARE_REGISTERS + costs.temporaries + count * costs.registers


class Arranged:
    """A program whose arrays are transposed once, so that no launch need transpose them."""

    def __init__(self, plan: GridPlan, length: int) -> None:
        program = plan.program
        ports = *program.inputs, *program.results
        streams = [
            is_stream
            for part, is_stream in (
                (program.consts + program.carries, False),
                (program.xs, True),
                (program.carries, False),
                (program.ys, True),
            )
            for _ in part
        ]
        self._layouts = [
            Storage(port, length, [*[TIME] * is_stream, *plan.order(port)])
            for port, is_stream in zip(ports, streams, strict=True)
        ]

        def moved(ports: Sequence[Port]) -> tuple[Port, ...]:
            return tuple(
                Port(it.node, tuple(it.factors[i] for i in plan.order(it))) for it in ports
            )

        consts, carries, xs, ys = map(
            moved, (program.consts, program.carries, program.xs, program.ys)
        )
        self.program = replace(program, consts=consts, carries=carries, xs=xs, ys=ys)

    def operands(self, given: Sequence[Array]) -> list[Array]:
        return list(map(Storage.arranged, self._layouts, given))

    def results(self, made: Sequence[Array]) -> list[Array]:
        return list(map(Storage.restored, self._layouts[len(self.program.inputs) :], made))


@dataclass(frozen=True)
class _JammedPlan(TeamPlan):
    threads: int = 0
    blocks: int = 0

    def unrolled(
        self, program: Program, stored: Sequence[Storage], may_branch: bool = True
    ) -> tuple[GridScalariser, Unrolled]:
        """Unrolls the step with no branches, since no block may skip an exchange."""
        settings = self.reloaded, self.most_cells, self.threads, self.blocks
        scalariser = GridScalariser(program, self.team, [it.strides for it in stored], *settings)
        return scalariser, scalariser.run()


class GridStep(TeamStep):
    """A jammed program, unrolled into scalars. The copies of a port share its array."""

    def __init__(
        self, plan: GridPlan, jam: Jam, length: int, blocks: int, limit: int, is_updating: bool
    ) -> None:
        """A thread has `limit` registers. With `is_updating`, the ys are operands too."""
        (jammed, self.origins), costs, self.unjammed = jam.run(), plan.costs, jam.program
        self.arrays = arrays.storages(jam.program, length, lambda it: [TIME, *range(len(it.axes))])
        reloaded = frozenset(i for i, it in enumerate(self.origins) if it.port in costs.reloaded)
        free = int(limit - registers_needed(costs, plan.count) + 2 * plan.count * costs.streams)
        cells = (
            costs.device.card.shared_bytes // 8 // max(plan.threads // max(WARP, costs.lanes), 1)
        )
        figures = plan.scalars, plan.latency, plan.seconds, free, free, cells
        team = Team(costs.lanes)
        self.plan = _JammedPlan(team, reloaded, *figures, threads=plan.threads, blocks=blocks)
        super().__init__(jammed, self.plan, [self.arrays[it.port] for it in self.origins])
        extras = [*[None] * bool(self.tables), *["mailbox"] * (not is_updating)]
        numbers = arrays.pointer_numbers(jam.program, extras, updates_ys=is_updating)
        self.pointers = {each: numbers[each] for each in extras}
        self.pointers |= {i: numbers[it.port] for i, it in enumerate(self.origins)}
