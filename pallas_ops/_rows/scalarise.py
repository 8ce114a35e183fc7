"""Unrolls a row program into scalars, for a row that some number of lanes share."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .cells import TooManyCellsError
from .ir import Node, Port, Program
from .lanes import Codes, Lanes, Team, in_memory, spread_axis, uniform, whole_port
from .maps import INT32
from .scalars import BEFORE, STEP, ScalarLoop, Scalars
from .spreads import avoided_axes, best_axis

MOST_SELECTED = 32  # elements of a table in each lane. A larger one is read where it is stored


class Store(NamedTuple):
    port: int  # among the program's results
    offset: int
    lane_offset: int  # this and the others are scalars
    value: int
    mask: int


@dataclass(frozen=True)
class Threads:
    """What each thread runs."""

    scalars: Scalars
    loop: ScalarLoop
    init: Sequence[int]
    stores: Sequence[Store]  # at each step
    last_stores: Sequence[Store]
    cells: range  # of shared memory, for each row
    gaps: dict[int, Counter[int]]  # by port, the strides at which neighbouring lanes access it


def scalarise(
    program: Program, team: Team, strides: Sequence[Sequence[int]], reloaded: Collection[int] = ()
) -> Threads:
    """`strides` are those of each input's factors, then each result's.

    The consts in `reloaded` are read from memory at each step, so as to take no registers.
    """
    return _Scalariser(program, team, strides, reloaded).run()


def fits_shared_memory(program: Program, team: Team, reloaded: Collection[int]) -> bool:
    ports = *program.inputs, *program.results
    try:
        scalarise(
            program, team, [strides_of(port, range(len(port.shape))) for port in ports], reloaded
        )
    except TooManyCellsError:
        return False
    return True


class _Scalariser:
    def __init__(
        self,
        program: Program,
        team: Team,
        strides: Sequence[Sequence[int]],
        reloaded: Collection[int],
    ) -> None:
        self.program, self.strides, self.reloaded = program, strides, reloaded
        self.ports = [*program.inputs, *program.results]
        self.scalars = Scalars()
        self.lanes = Lanes(self.scalars, team, self._load)
        self.avoided = avoided_axes(program)
        self.codes: dict[Node, Codes] = {}
        self.gaps = defaultdict[int, Counter[int]](Counter)
        self.results: dict[Node, list[Codes]] = {}

    def run(self) -> Threads:
        program, count = self.program, len(self.program.carries)
        for number, port in enumerate(program.inputs):
            self.codes[port.node] = in_memory(number, port.node.shape)
        carries = [each.node for each in program.carries]
        layouts = [self._positions(each) for each in carries]
        init = self._fetch_all(carries, layouts)
        carried = self._carry(carries, layouts)
        self._follow(program.nodes)
        nexts = self._fetch_all(program.nexts, layouts)
        ys = [each.node for each in program.ys]
        stores = self._stores(count, ys, [self._positions(each, self.codes[each]) for each in ys])
        last = self._stores(0, carries, layouts)
        loop = ScalarLoop(carried, tuple(self.scalars.blocks[STEP]), nexts, 0)
        cells = range(-self.lanes.cells.below, self.lanes.cells.above)
        return Threads(self.scalars, loop, init, stores, last, cells, self.gaps)

    def _axis(self, node: Node, *operands: Codes) -> int | None:
        """An array stays spread as its operands are."""
        if self.lanes.count > 1:
            for each in operands:
                if (axis := spread_axis(each, self.lanes.team.stripe)) is not None:
                    return axis
        return best_axis(node.shape, self.lanes.count, self.avoided[node])

    def _positions(self, node: Node, *operands: Codes) -> np.ndarray:
        return self.lanes.positions(node.shape, self._axis(node, *operands))

    def _fetch_all(self, nodes: Sequence[Node], layouts: Sequence[np.ndarray]) -> tuple[int, ...]:
        pairs = zip(nodes, layouts, strict=True)
        return tuple(each for node, at in pairs for each in self.lanes.fetch(self.codes[node], at))

    def _carry(self, nodes: Sequence[Node], layouts: Sequence[np.ndarray]) -> tuple[int, ...]:
        carried = []
        for node, at in zip(nodes, layouts, strict=True):
            scalars = [self.scalars.carried(node.dtype) for _ in at]
            self.codes[node] = self.lanes.held(scalars, at, node.shape)
            carried += scalars
        return tuple(carried)

    def _follow(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if node.op == "loop":
                self.results[node] = self._loop(node)
            elif node.op == "result":
                self.codes[node] = self.results[node.args[0]][node.detail]
            else:
                self.codes[node] = self._value(node, *(self.codes[each] for each in node.args))

    def _value(self, node: Node, *args: Codes) -> Codes:
        s = self.scalars
        match node.op:
            case "constant":
                bits = np.ascontiguousarray(node.detail).view(f"u{node.dtype.itemsize}")
                distinct, which = np.unique(bits, return_inverse=True)
                scalars = [s.constant(each, node.dtype) for each in distinct.view(node.dtype)]
                return uniform(scalars)[which].reshape(node.shape)
            case "move":
                return np.asarray(np.concatenate([each.ravel() for each in args])[node.detail])
            case "map":
                at = self._positions(node, *args)
                operands = zip(*(self.lanes.fetch(each, at) for each in args), strict=True)
                scalars = [s.map(node.detail, *each, dtype=node.dtype) for each in operands]
                return self.lanes.held(scalars, at, node.shape)
            case "reduce":
                return self._reduce(node, *args)
        return self._take(node, *args)

    def _reduce(self, node: Node, codes: Codes) -> Codes:
        (combiner, axes), axis = node.detail, self._axis(node.args[0], codes)
        kept = [each for each in range(codes.ndim) if each not in axes]
        if axis is not None and axis in axes:
            order = [*kept, *(each for each in axes if each != axis), axis]
            rows = codes.transpose(order).reshape(node.size, -1, codes.shape[axis])
            terms = self.lanes.reduce(combiner, rows, node.dtype).T.reshape(-1, *node.shape)
            if len(terms) == 1:
                return np.asarray(terms[0])
            at = self._positions(node)
        else:
            terms = codes.transpose([*axes, *kept]).reshape(-1, *node.shape)
            at = self.lanes.positions(node.shape, None if axis is None else kept.index(axis))
        columns = zip(*(self.lanes.fetch(np.asarray(each), at) for each in terms), strict=True)
        return self.lanes.held(
            [self.lanes.combine(combiner, each) for each in columns], at, node.shape
        )

    def _take(self, node: Node, table: Codes, index: Codes) -> Codes:
        s, lanes, (base, offsets) = self.scalars, self.lanes, node.detail
        at, port = self._positions(node, index), whole_port(table)
        indices = lanes.fetch(index, at)
        is_stored = port is not None and (
            table.size > MOST_SELECTED * lanes.count
            or (port < len(self.program.consts) and len(offsets) > 4)
        )
        if not is_stored and (lanes.count == 1 or len(offsets) <= 4):
            cases = zip(
                *(lanes.fetch(np.asarray(table.ravel()[base + each]), at) for each in offsets),
                strict=True,
            )
            scalars = [
                self._select(i, offsets, each) for i, each in zip(indices, cases, strict=True)
            ]
            return lanes.held(scalars, at, node.shape)

        def stored(position: int) -> int:
            assert port is not None
            return self._load_at(port, 0, self._unravelled(port, position))

        element, scalars = stored if is_stored else lanes.lookup(table), []
        for i, positions in zip(indices, at, strict=True):
            if lanes.count > 1:  # a padding lane may hold any index
                i = s.map("min", s.map("max", i, s.constant(0)), s.constant(offsets[-1]))
            starts = lanes.per_lane(base.ravel()[np.maximum(positions, 0)])
            scalars.append(element(s.map("add", i, starts)))
        return lanes.held(scalars, at, node.shape)

    def _select(self, index: int, offsets: np.ndarray, cases: Sequence[int]) -> int:
        if len(cases) == 1:
            return cases[0]
        s, half = self.scalars, len(cases) // 2
        return s.map(
            "select",
            s.map("lt", index, s.constant(offsets[half])),
            self._select(index, offsets[:half], cases[:half]),
            self._select(index, offsets[half:], cases[half:]),
        )

    def _loop(self, node: Node) -> list[Codes]:
        s, inner = self.scalars, node.detail
        layouts = [self._positions(each) for each in inner.carries]
        init = self._fetch_all(node.args[: len(layouts)], layouts)
        with s.inner_block() as body:
            carried = self._carry(inner.carries, layouts)
            self._follow(inner.nodes)
            nexts = self._fetch_all(inner.nexts, layouts)
        loop = ScalarLoop(carried, tuple(body), nexts, inner.length)
        number = s.add("loop", init, INT32, loop, len(s.blocks) - 1)
        last = iter(
            [s.add("result", (number,), s.dtype(each), i) for i, each in enumerate(carried)]
        )
        return [
            self.lanes.held([next(last) for _ in at], at, each.shape)
            for each, at in zip(inner.carries, layouts, strict=True)
        ]

    def _local_runs(self, port: int) -> list[tuple[int, int]]:
        """The sizes and strides of a port's local axes, innermost first, merged if adjacent."""
        runs = [(1, 1)]
        for (size, axis), stride in reversed(
            list(zip(self.ports[port].factors, self.strides[port], strict=True))
        ):
            if axis is None and stride == math.prod(runs[-1]):
                runs[-1] = size * runs[-1][0], runs[-1][1]
            elif axis is None:
                runs.append((size, stride))
        return [each for each in runs if each[0] > 1]

    def _offsets(self, port: int, elements: np.ndarray) -> tuple[int, int]:
        """As a number, and a scalar for what each lane adds to it."""
        offsets = np.zeros_like(elements)
        for size, stride in self._local_runs(port):
            elements, position = np.divmod(elements, size)
            offsets += position * stride
        self.gaps[port].update(np.ediff1d(offsets[:2] // self.lanes.team.stripe).tolist())
        return int(offsets.min()), self.lanes.per_lane(offsets - offsets.min())

    def _unravelled(self, port: int, element: int) -> int:
        s, offset, runs = self.scalars, self.scalars.constant(0), self._local_runs(port)
        for number, (size, stride) in enumerate(runs, 1):
            position = element if number == len(runs) else s.map("rem", element, s.constant(size))
            offset = s.map("add", offset, s.map("mul", position, s.constant(stride)))
            element = s.map("div", element, s.constant(size))
        return offset

    def _load(self, port: int, elements: np.ndarray) -> int:
        return self._load_at(port, *self._offsets(port, elements))

    def _load_at(self, port: int, offset: int, lane_offset: int) -> int:
        is_stream = port >= len(self.program.consts) + len(self.program.carries)
        depth = STEP if is_stream or port in self.reloaded else BEFORE
        dtype = self.ports[port].node.dtype
        return self.scalars.add("load", (lane_offset,), dtype, (port, offset), depth)

    def _stores(
        self, first: int, nodes: Sequence[Node], layouts: Sequence[np.ndarray]
    ) -> list[Store]:
        lanes, stores = self.lanes, []
        for result, (node, at) in enumerate(zip(nodes, layouts, strict=True), first):
            for value, positions in zip(lanes.fetch(self.codes[node], at), at, strict=True):
                is_live = positions >= 0 if len(positions) > 1 else np.arange(lanes.count) == 0
                elements = np.where(positions < 0, positions[0], positions)
                offsets = self._offsets(len(self.program.inputs) + result, elements)
                stores.append(Store(result, *offsets, value, lanes.per_lane(is_live)))
        return stores


def strides_of(port: Port, order: Sequence[int]) -> list[int]:
    """For an array that keeps the port's factors in this order."""
    sizes = [port.shape[each] for each in order]
    return [math.prod(sizes[order.index(each) + 1 :]) for each in range(len(order))]
