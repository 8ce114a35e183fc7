"""Scalar replacement for a tile. It adds one operation to the scalar program.

multiply   a `Multiplication` of a buffer. Each task starts at one of its other arguments
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_ops._compiler.kernel_ir import hardware
from pallas_ops._compiler.kernel_ir.in_place import InPlaceScalariser
from pallas_ops._compiler.kernel_ir.lanes import (
    EVERY_LANE,
    LEAST_DEALT,
    NOWHERE,
    Codes,
    Team,
    filled,
    in_every_lane,
    lanes_of,
)
from pallas_ops._compiler.kernel_ir.wishes import MOST_SCALARS
from pallas_ops._compiler.row_ir.ir import Node, Program, nested
from pallas_ops._compiler.row_ir.maps import FLOAT32, INT32, MAPS
from pallas_ops._runtime.device import Device

from .arrangement import LANES_IN_WARP, Arrangement
from .buffers import Format
from .lanes import MOST_UNIFORM, Delivery, TileLanes
from .places import places_of, reduced_terms
from .products import Sharer, Sharing, halves_of
from .weights import Weights


class Multiplication(NamedTuple):
    """The detail of a `multiply`, which has two results for each task."""

    weights: Weights
    tasks: tuple[int, ...]  # for each task, which of the weights' distinct tasks it uses
    offsets: tuple[int, ...]  # for each task, an offset in the buffer to add to its argument
    is_precise: bool  # whether it is the leading term of a product in true float32


class _PartProduct(NamedTuple):
    """One of the products that add up to a whole one."""

    vectors: list[int]
    by_remainder: bool = False  # whether it takes the bits of the weights that TF32 drops
    is_precise: bool = False


class TooManyScalarsError(Exception):
    """A step is far too long to compile."""


def hopeless_bytes(device: Device) -> int:
    """The shared memory beyond which no small change of a tile's arrangement would make it fit."""
    return 2 * device.card.shared_bytes


def _is_uniform(operands: Sequence[Codes]) -> bool:
    """Whether some elements of the operands are uniform, and none is held by a single lane."""
    return min((lanes_of(each).min() for each in operands), default=0) == EVERY_LANE


class TileScalariser(InPlaceScalariser[TileLanes]):
    def __init__(
        self,
        program: Program,
        arrangement: Arrangement,
        strides: Sequence[Sequence[int]],
        device: Device,
    ) -> None:
        lanes = functools.partial(TileLanes, arrangement, hopeless_bytes(device))
        super().__init__(program, Team(arrangement.lanes), lanes, strides)
        self.arrangement, self.device = arrangement, device
        self.places = places_of(program)
        self._weights: dict[tuple, Weights] = {}
        if not arrangement.is_spread:  # Its blocks might disagree, once a wait has given up.
            self.brancher.issued = {node: self._issued(node) for node in nested(program.nodes)}

    def _issued(self, node: Node) -> float:
        """Roughly how many instructions a node takes in a thread, which has two rows or more."""
        if node.op == "loop":
            return node.detail.length * sum(map(self._issued, node.detail.nodes))
        if node.op not in ("map", "reduce", "take"):
            return 0
        size = node.args[0].size if node.op == "reduce" else node.size
        scalars = size if size < LEAST_DEALT else math.ceil(size / self.arrangement.lanes)
        return 2 * scalars * (MAPS[node.detail].instructions if node.op == "map" else 4)

    def _positions(self, node: Node, *operands: Codes) -> np.ndarray:
        if node.size < LEAST_DEALT or (node.size <= MOST_UNIFORM and _is_uniform(operands)):
            return in_every_lane(node.size)
        return self.places.positions(node, self.arrangement)

    def _stored_positions(self, node: Node) -> np.ndarray:
        is_narrow = node.size < LEAST_DEALT
        return self._positions(node) if is_narrow else self.lanes.as_held(self.codes[node])

    def _reduce(self, node: Node, codes: Codes) -> Codes:
        lanes, combiner, (source,) = self.lanes, node.detail.combiner, node.args
        if source.size >= LEAST_DEALT and (lanes_of(codes) > EVERY_LANE).all():
            # Load the source in the layout of the first map that reads it, so it loads only once.
            maps = (each for each in self.program.nodes if each.op == "map" and source in each.args)
            at = self.places.positions(next(maps, source), self.arrangement)
            codes = lanes.held(lanes.fetch(codes, at), at, source.shape)
        terms = codes.ravel()[reduced_terms(node)]
        if not (lanes_of(terms) == lanes_of(terms[:, :1])).all():
            terms = lanes.reduce(combiner, terms, node.dtype)
        at = self._positions(node, terms)
        columns = zip(*(lanes.fetch(column, at) for column in terms.T), strict=True)
        return lanes.held([lanes.combine(combiner, each) for each in columns], at, node.shape)

    def _map(self, node: Node, *operands: int) -> int:
        source = self.scalars.values[operands[0]]
        if (
            node.dtype == FLOAT32
            and node.detail == source.op == "convert"
            and source.dtype == jnp.bfloat16
        ):
            # The paired conversion is several times quicker, and a zero low half gives a float32.
            zero = self.scalars.constant(0, FLOAT32)
            return hardware.instruction(self.scalars, "cvt.rn.bf16x2.f32", *source.args, zero)
        if node.dtype == FLOAT32 and node.detail in hardware.SIGMOIDS:
            return hardware.sigmoid(self.scalars, node.detail, *operands)
        return super()._map(node, *operands)

    def _value(self, node: Node) -> Codes:
        if len(self.scalars.values) > MOST_SCALARS:  # A plan counts each twice, for two rows.
            raise TooManyScalarsError
        return self._product(node) if node.op == "product" else super()._value(node)

    def _product(self, node: Node) -> Codes:
        s, lanes, codes = self.scalars, self.lanes, self.codes[node.args[0]]
        given, wanted = lanes.as_held(codes), self.places.positions(node, self.arrangement)
        sharer = Sharer(node, given, wanted, self.arrangement)
        way, vectors = sharer.best(), lanes.fetch(codes, given)
        terms = [self._multiply(node, way, it) for it in self._terms(vectors, node.detail.is_exact)]
        made = [lanes.combine("add", each) for each in zip(*terms, strict=True)]
        if not way.is_scattered:
            return lanes.held(made, halves_of(way), node.shape)
        sums = sharer.sums(way)
        words = [s.cast("bitcast", each, INT32) for each in made]
        deliveries = map(Delivery, zip(words), sums.positions, sums.blocks)
        used = [each for each, at in zip(deliveries, halves_of(way), strict=True) if at.max() >= 0]
        buffer, totals = lanes.publish(used, sums.terms * sums.stride), []
        for firsts, at in zip(sums.firsts, wanted, strict=True):
            places = (filled(firsts, at >= 0) + term * sums.stride for term in range(sums.terms))
            partials = [s.cast("bitcast", lanes.read(buffer, each), FLOAT32) for each in places]
            totals.append(lanes.combine("add", partials))
        return lanes.held(totals, wanted, node.shape)

    def _terms(self, vectors: list[int], is_exact: bool) -> list[_PartProduct]:
        """Splits a product in true float32 into three in TF32, which is known as 3xTF32."""
        s = self.scalars
        if s.dtype(vectors[0]) != FLOAT32:
            return [_PartProduct(vectors)]
        rounded = [hardware.as_tf32(s, self.device, each) for each in vectors]
        if not is_exact:
            return [_PartProduct(rounded)]
        zero, infinity = s.constant(0, FLOAT32), s.constant(np.inf, FLOAT32)
        remainders, finite = [], []
        for whole, part in zip(vectors, rounded, strict=True):
            is_finite = s.map("lt", s.map("abs", part), infinity)
            rest = hardware.as_tf32(s, self.device, s.map("sub", whole, part))
            remainders.append(s.map("select", is_finite, rest, zero))
            finite.append(s.map("select", is_finite, part, zero))
        return [
            _PartProduct(remainders),
            _PartProduct(finite, by_remainder=True),
            _PartProduct(rounded, is_precise=True),
        ]

    def _multiply(self, node: Node, way: Sharing, term: _PartProduct) -> list:
        vectors, is_remainder, is_precise = term
        s, lanes, (elements, positions, blocks, run) = self.scalars, self.lanes, way.segments
        deliveries = map(Delivery, itertools.batched(vectors, run), positions[::run], blocks[::run])
        buffer = lanes.publish(list(deliveries), elements[0].size)
        (_, heads, depth), dtype = node.args[0].shape, node.args[0].dtype
        rows = np.where(way.results < 0, NOWHERE, way.results % (heads * node.shape[-1]) * depth)
        columns = elements[lanes.blocks[::LANES_IN_WARP], way.segment]
        tables = np.concatenate([rows, np.where(columns < 0, NOWHERE, columns % depth)], -1)
        distinct = {table.tobytes(): table for table in tables}
        key = node.args[1], node.detail.axes, dtype, is_remainder, *distinct
        if key not in self._weights:
            rows, columns = np.split(np.stack(list(distinct.values())), [rows.shape[-1]], -1)
            self._weights[key] = Weights(
                node.args[1], node.detail.axes, dtype, rows, columns, is_remainder
            )
        size = elements.shape[-1] * Format(dtype).position_bytes
        starts = [lanes.split(np.repeat(each * size, LANES_IN_WARP)) for each in way.segment]
        tasks = tuple(list(distinct).index(table.tobytes()) for table in tables)
        offsets, args = zip(*starts, strict=True)
        detail = Multiplication(self._weights[key], tasks, offsets, is_precise)
        product = s.add("multiply", (buffer, *args), FLOAT32, detail)
        return [s.add("result", (product,), FLOAT32, i) for i in range(2 * len(tasks))]
