"""Scalar replacement: unrolls a row program's arrays into scalars, for each lane of a row."""

import abc
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pallas_ops._compiler.row_ir.ir import Node, Program
from pallas_ops._compiler.row_ir.maps import INT32

from .branching import Brancher
from .lanes import Codes, Lanes, Team, filled, in_memory, uniform, whole_port
from .scalars import BEFORE, STEP, ScalarLoop, Scalars

MOST_SELECTED = 32  # A table with more elements than this for each lane is indexed in memory.


class Store(NamedTuple):
    port: int  # among the program's results
    offset: int
    lane_offset: int  # This field and those below are scalars.
    value: int
    mask: int


@dataclass(frozen=True)
class Unrolled:
    """The scalar program of a loop, with the carries' initial values and the stores."""

    scalars: Scalars
    loop: ScalarLoop
    init: Sequence[int]
    stores: Sequence[Store]  # at each step
    last_stores: Sequence[Store]

    def live(self) -> set[int]:
        stores = *self.stores, *self.last_stores
        stored = [each for it in stores for each in (it.lane_offset, it.value, it.mask)]
        return self.scalars.ancestors([*self.loop.carries, *self.loop.nexts, *self.init, *stored])


class Scalariser[Kind: Lanes](abc.ABC):
    """Unrolls a program. A subclass chooses each array's layout, and implements reductions."""

    most_selected = MOST_SELECTED

    def __init__(
        self,
        program: Program,
        team: Team,
        lanes: Callable[..., Kind],
        strides: Sequence[Sequence[int]],
        reloaded: Collection[int] = (),
    ) -> None:
        """`strides` are those of each input's factors, then each result's.

        The consts in `reloaded` are read from memory at each step, to save registers.
        """
        self.program, self.strides, self.reloaded = program, strides, reloaded
        self.ports = [*program.inputs, *program.results]
        self.scalars = Scalars()
        self.scalars.may_fuse = not program.is_reproducible
        self.lanes = lanes(self.scalars, team, self._load)
        self.codes: dict[Node, Codes] = {}
        # By port, the strides at which neighbouring lanes access it.
        self.gaps = defaultdict[int, Counter[int]](Counter)
        self.results: dict[Node, list[Codes]] = {}
        self.brancher = Brancher(self.lanes, self.codes, self.results, self._follow)
        self._constants: dict[tuple, Codes] = {}

    @abc.abstractmethod
    def _positions(self, node: Node, *operands: Codes) -> np.ndarray:
        """A node's layout: for each of its scalars, which element is in each lane, or in all."""

    @abc.abstractmethod
    def _stored_positions(self, node: Node) -> np.ndarray:
        """The layout in which a node is written to memory."""

    @abc.abstractmethod
    def _reduce(self, node: Node, codes: Codes) -> Codes: ...

    def _map(self, node: Node, *operands: int) -> int:
        s = self.scalars
        if node.detail in ("is_active", "vote"):
            return operands[0]
        if node.detail == "logistic":
            one = s.constant(1, node.dtype)
            return s.map("div", one, s.map("add", s.map("exp", s.map("neg", *operands)), one))
        return s.map(node.detail, *operands, dtype=node.dtype)

    def run(self) -> Unrolled:
        program, count = self.program, len(self.program.carries)
        for number, port in enumerate(program.inputs):
            if port.node.home is not None:
                self.codes[port.node] = uniform([self.scalars.constant(0)])
            elif port.node in program.read_by_element:
                self.codes[port.node] = in_memory(number, port.node.shape)
        carries = [each.node for each in program.carries]
        layouts = list(map(self._layout, carries))
        init = self._fetch_all(carries, layouts)
        carried = self._carry(carries, layouts)
        ys = [each.node for each in program.ys]
        self._unroll(program.nodes, [*program.nexts, *ys])
        nexts = self._fetch_all(program.nexts, layouts)
        stores = self._stores(count, ys, list(map(self._stored_positions, ys)))
        last = self._stores(0, carries, layouts)
        loop = ScalarLoop(carried, tuple(self.scalars.blocks[STEP]), nexts, 0)
        return Unrolled(self.scalars, loop, init, stores, last)

    def _unroll(
        self, nodes: Sequence[Node], roots: Sequence[Node], going: Sequence[Node] = ()
    ) -> None:
        self.brancher.unroll(nodes, roots, going)

    def _layout(self, carry: Node) -> np.ndarray:
        """A carry's layout. A global array is carried as one scalar, its version."""
        return self._positions(carry) if carry.home is None else np.zeros((1, 1), int)

    def _held(self, carry: Node, scalars: Sequence[int], layout: np.ndarray) -> Codes:
        return self.lanes.held(scalars, layout, carry.shape if carry.home is None else (1,))

    def _fetch_all(self, nodes: Sequence[Node], layouts: Sequence[np.ndarray]) -> tuple[int, ...]:
        pairs = zip(nodes, layouts, strict=True)
        return tuple(each for node, at in pairs for each in self.lanes.fetch(self.codes[node], at))

    def _carry(self, nodes: Sequence[Node], layouts: Sequence[np.ndarray]) -> tuple[int, ...]:
        carried = []
        for node, at in zip(nodes, layouts, strict=True):
            scalars = [self.scalars.carried(node.dtype if node.home is None else INT32) for _ in at]
            self.codes[node] = self._held(node, scalars, at)
            carried += scalars
        return tuple(carried)

    def _follow(self, node: Node) -> None:
        if node.op == "loop":
            self.results[node] = self._loop(node)
        elif node.op == "result":
            self.codes[node] = self.results[node.args[0]][node.detail]
        else:
            self.codes[node] = self._value(node)

    def _value(self, node: Node) -> Codes:
        args = [self.codes[each] for each in node.args]
        match node.op:
            case "constant":
                return self._constant(node)
            case "move":
                return np.asarray(np.concatenate([each.ravel() for each in args])[node.detail])
            case "map":
                at = self._positions(node, *args)
                operands = zip(*(self.lanes.fetch(each, at) for each in args), strict=True)
                scalars = [self._map(node, *self.brancher.pinned(each)) for each in operands]
                return self.lanes.held(scalars, at, node.shape)
            case "reduce":
                return self._reduce(node, *args)
        return self._take(node, *args)

    def _constant(self, node: Node) -> Codes:
        key = node.dtype, node.shape, node.detail.tobytes()
        if key not in self._constants:
            bits = np.frombuffer(key[-1], f"u{node.dtype.itemsize}")
            distinct, which = np.unique(bits, return_inverse=True)
            scalars = [self.scalars.constant(it, node.dtype) for it in distinct.view(node.dtype)]
            self._constants[key] = uniform(scalars)[which].reshape(node.shape)
        return self._constants[key]

    def _take(self, node: Node, table: Codes, index: Codes) -> Codes:
        s, lanes, (base, offsets) = self.scalars, self.lanes, node.detail
        at, port = self._positions(node, index), whole_port(table)
        indices = lanes.fetch(index, at)
        is_stored = port is not None and (
            table.size > self.most_selected * lanes.count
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

        element, scalars = None if is_stored else lanes.lookup(table), []
        for i, positions in zip(indices, at, strict=True):
            if lanes.count > 1:  # a padding lane may hold any index
                i = s.map("min", s.map("max", i, s.constant(0)), s.constant(offsets[-1]))
            if element:
                starts = lanes.per_lane(base.ravel()[np.maximum(positions, 0)])
                scalars.append(element(s.map("add", i, starts)))
            else:
                assert port is not None
                own = base.ravel()[filled(positions, positions >= 0)]
                scalars.append(self._load_indexed(port, i, own))
        return lanes.held(scalars, at, node.shape)

    def _load_indexed(self, port: int, index: int, starts: np.ndarray) -> int:
        """Loads a port's element at a computed index, past a start that is known for each lane."""
        # Where addresses are linear, the loads of one index differ only in a constant offset.
        is_linear = [stride for _, stride in self._local_runs(port)] == [1]
        first = int(starts.min()) * is_linear
        position = self.scalars.map("add", index, self.lanes.per_lane(starts - first))
        return self._load_at(port, first, self._unravelled(port, position))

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
        layouts = list(map(self._layout, inner.carries))
        init = self._fetch_all(node.args[: len(layouts)], layouts)
        with s.inner_block() as body:
            carried = self._carry(inner.carries, layouts)
            # An open loop carries whether any of the row's predicates holds, and then those.
            self._unroll(inner.nodes, inner.nexts, inner.carries[: 2 * inner.is_open])
            nexts = self._fetch_all(inner.nexts, layouts)
        loop = ScalarLoop(carried, tuple(body), nexts, inner.length, inner.is_open)
        number = s.add("loop", init, INT32, loop, len(s.blocks) - 1)
        last = iter(
            [s.add("result", (number,), s.dtype(each), i) for i, each in enumerate(carried)]
        )
        return [
            self._held(each, [next(last) for _ in at], at)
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
        """Splits the elements' offsets in a port into a constant and a per-lane scalar."""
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
            if node.home is not None:
                continue
            for value, positions in zip(lanes.fetch(self.codes[node], at), at, strict=True):
                is_live = positions >= 0 if len(positions) > 1 else np.arange(lanes.count) == 0
                elements = np.where(positions < 0, positions[np.argmax(positions >= 0)], positions)
                offsets = self._offsets(len(self.program.inputs) + result, elements)
                stores.append(Store(result, *offsets, value, lanes.per_lane(is_live)))
        return stores
