"""Temporal blocking with ghost zones, for steps in which each point reads only nearby points.

A block takes a *zone* of the grid with a margin around it, and runs several steps in one launch.
Each step spoils more of the margin, and only the zone is written. No block waits for another.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_ops._compiler.kernel_ir import arrays
from pallas_ops._compiler.kernel_ir.code import Kernel
from pallas_ops._compiler.kernel_ir.target import Target
from pallas_ops._compiler.row_ir.ir import Node, Port, Program, Shape
from pallas_ops._compiler.row_ir.maps import INT32
from pallas_ops._compiler.schedule.teams.launch import steps_ahead
from pallas_ops._compiler.schedule.teams.writer import Pace, Turns
from pallas_ops._runtime import tuning
from pallas_ops._runtime.backends import REFERENCE_SCOPE
from pallas_ops._runtime.sizes import ceil_div

from .jam import Jam
from .plan import Arranged, GridPlan, GridStep, batch_of
from .scalarise import Multiple
from .writer import GridWriter, Point


class Zoning(NamedTuple):
    """How a block's threads cover its part of the grid. Each tuple has an entry for each axis."""

    threads: Shape
    patch: Shape  # the neighbouring points that one thread holds
    steps: int  # in a launch
    margin: Shape  # before the zone
    zone: Shape

    def runs(self, grid: Shape) -> Shape:
        """The lengths of the runs of a patch's points that never straddle an edge of anything."""
        return tuple(map(math.gcd, self.patch, self.margin, self.zone, grid))

    def counts(self, grid: Shape) -> Shape:
        return tuple(map(ceil_div, grid, self.zone))


def source_of(threads: Shape, patch: Shape, point: int, shifts: Shape) -> tuple[int, int]:
    """Where a point's neighbour is: how many threads further on, and which point of that thread."""
    others, places = np.divmod(np.unravel_index(point, patch) + np.array(shifts), patch)
    # What lies beyond the block is in its margin, so any value will do.
    others *= np.array(threads) > 1
    apart = sum(int(it) * math.prod(threads[axis + 1 :]) for axis, it in enumerate(others))
    return apart, int(np.ravel_multi_index(places, patch))


@dataclass(frozen=True, eq=False)
class GhostPlan(GridPlan):
    zoning: Zoning
    registers: int  # the most for each thread

    @property
    def strategy(self) -> str:
        return "ghost zones"

    def run(self, target: Target, length: int, reverse: bool, *operands: Array) -> list[Array]:
        arranged, steps = Arranged(self, length), self.zoning.steps
        program, given = _with_clock(arranged.program), arranged.operands(operands)
        step = GridStep(self, _Jam(program, self.zoning), length, 1, self.registers, True)
        ahead = next(
            (n for n in range(steps_ahead(step, step.plan, steps), 0, -1) if steps % n == 0), 0
        )
        writer = _Writer(step, Pace(length, reverse, self.threads, ahead), self.zoning)
        writer.run()
        blocks = math.prod(batch_of(program).values()) * writer.zones
        settings: dict[str, Any] = {"updated": len(program.ys), "registers": self.registers}
        kernel = Kernel(writer.code, blocks, 1, self.threads, writer.shared.end, **settings)
        consts, carries = len(program.consts), len(program.carries)
        init, xs = given[consts : consts + carries - 1], given[consts + carries - 1 :]

        @jax.jit
        def launch(fixed: Sequence[Array], state: list[Array], xs: Sequence[Array]) -> list[Array]:
            inputs, tables = [*fixed, *state[:carries], *xs], step.tables.arrays()
            return arrays.launch(target.emit, kernel, step.arrays, inputs, tables, state[carries:])

        ys = [lax.empty((length, *port.shape), port.node.dtype) for port in program.ys]
        unroll = tuning.lookup(__package__, "ghosts")["launches_at_once"]
        with jax.named_scope(REFERENCE_SCOPE):
            last, _ = lax.scan(
                lambda state, _: (launch(given[:consts], state, xs), None),
                [*init, jnp.int32(0), *ys],
                length=ceil_div(length, steps),
                unroll=unroll,
            )
        return arranged.results([*last[: carries - 1], *last[carries:]])


def _with_clock(program: Program) -> Program:
    """Adds a last carry that counts the steps, which tells each launch where to start."""
    clock, one = Node("input", (), INT32, ()), Node("constant", (), INT32, (), np.array(1, INT32))
    later = Node("map", (clock, one), INT32, (), "add")
    carries, nodes = (*program.carries, Port(clock, ())), (*program.nodes, one, later)
    return replace(program, carries=carries, nodes=nodes, nexts=(*program.nexts, later))


class _Jam(Jam):
    def __init__(self, program: Program, zoning: Zoning) -> None:
        super().__init__(program, math.prod(zoning.patch))
        self._source = functools.cache(functools.partial(source_of, zoning.threads, zoning.patch))
        self._offers: dict[Node, Node] = {}
        self._patch, self._runs = zoning.patch, zoning.runs(self.shape)

    def _coordinate(self, point: int, axis: int) -> Node:
        """Counts from the start of the point's run, which lets most tests for a wall fold."""
        run, stride = self._runs[axis], math.prod(self._patch[axis + 1 :])
        position = point // stride % self._patch[axis]
        first = (position - position % run) * stride
        start = self.place("coordinate", first, axis, Multiple(run, self.shape[axis]))
        return self.builder.map("add", start, position % run)

    def _half(self) -> Node:
        return self.builder.map("and", self.copy(self.program.carries[-1].node, None), 1)

    def _sources(self, neighbour: Node) -> Iterator[tuple[int, Node]]:
        for point in range(self.count):
            apart, other = self._source(point, neighbour.detail)
            yield apart * (neighbour in self.differing), self.copy(neighbour.args[0], other)

    def _send(self, exchange: Node, half: Node) -> None:
        for apart, value in self._sources(exchange):
            if apart and value not in self._offers:
                self._offers[value] = self.builder.across("offer", [half, value], INT32, ())

    def _receive(self, exchange: Node, point: int | None) -> Node:
        apart, value = next(itertools.islice(self._sources(exchange), point, None))
        if not apart:
            return value
        return self.builder.across(
            "received", [self._offers[value]], value.dtype, value.shape, apart
        )


class _Writer(GridWriter):
    def __init__(self, step: GridStep, pace: Pace, zoning: Zoning) -> None:
        assert step.unjammed.points
        self.zoning, self.grid = zoning, step.unjammed.points.shape
        counts = zoning.counts(self.grid)
        self.zones = math.prod(counts)
        super().__init__(step, pace, self.zones)
        code = self.code
        zone = arrays.unravelled(code, self.share, dict(enumerate(counts)))
        thread = arrays.unravelled(code, self.thread, dict(enumerate(zoning.threads)))
        lines = [self._line(axis, zone[axis], thread[axis]) for axis in range(len(counts))]
        self.points = list(map(self._point, itertools.product(*lines)))
        self.speaks = code.both(self.is_first, code.op("eq", self.share, by=0))

    def _line(self, axis: int, zone: int, thread: int) -> Iterator[tuple[int, int, int]]:
        """Yields each coordinate of a patch on one axis, in two parts, and if it is in the zone."""
        code, size = self.code, self.grid[axis]
        patch, margin, width = (
            it[axis] for it in (self.zoning.patch, self.zoning.margin, self.zoning.zone)
        )
        run, start = self.zoning.runs(self.grid)[axis], code.op("mul", zone, by=width)
        for offset in range(patch):
            own = code.op(
                "add", code.op("mul", thread, by=patch), by=offset - offset % run - margin
            )
            unwrapped = code.map("add", start, own)
            is_inside = code.both(code.op("ge", own, by=0), code.op("lt", own, by=width))
            wrapped = code.op(
                "rem", code.op("add", unwrapped, by=ceil_div(margin, size) * size), by=size
            )
            yield wrapped, offset % run, code.both(is_inside, code.op("lt", unwrapped, by=size))

    def _point(self, along: Sequence[tuple[int, int, int]]) -> Point:
        code, first, past = self.code, self.code.constant(0), 0
        for size, (start, offset, _) in zip(self.grid, along, strict=True):
            first, past = (
                code.map("add", code.op("mul", first, by=size), start),
                past * size + offset,
            )
        is_own = functools.reduce(code.both, (flag for *_, flag in along))
        return Point(
            first, past, is_own, [code.op("add", start, by=offset) for start, offset, _ in along]
        )

    def _turns(self, count: int) -> Turns:
        code, length = self.code, self.pace.length
        start = self.known[self.step.unrolled.init[-1]]
        end = code.op("min", code.op("add", start, by=self.zoning.steps), by=length)
        first, last = (code.op("div", each, by=count) for each in (start, end))
        return Turns(first, last, code.constant(length - length % count), end)
