"""Holds a row's arrays across the lanes that share the row, and moves elements among them.

An array is a NumPy array of codes, each of which says where one element is: in a scalar that all
lanes hold alike, in one lane of a scalar, or still in memory. So a move costs nothing until its
result is used. With one lane, every element is a scalar of its own, and nothing is exchanged.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .cells import Cells, TooManyCellsError
from .ir import Shape
from .maps import BOOL, FLOAT32, HALVES, INT32, identity
from .scalars import Scalars
from .spreads import LEAST_SPREAD

WARP = 32
NOWHERE = -1  # the code of a padding lane, whose value nothing may depend on
_EVERY_LANE, _IN_MEMORY, _PLACE = 2**31 - 1, 2**31, 2**32 - 1
_MOST_SHUFFLES = 4  # of one scalar. Shared memory serves more readers with fewer instructions
_INT64 = np.dtype("int64")

type Codes = np.ndarray


def uniform(scalars: Sequence[int] | int) -> Codes:
    return np.asarray(scalars, np.int64) << 32 | _EVERY_LANE


def in_memory(port: int, shape: Shape) -> Codes:
    return (port << 32 | _IN_MEMORY | np.arange(math.prod(shape))).reshape(shape)


def whole_port(codes: Codes) -> int | None:
    """The port whose first elements these are, in order and all still in memory."""
    port = int(codes.flat[0] >> 32)
    return port if np.array_equal(codes, in_memory(port, codes.shape)) else None


def spread_axis(codes: Codes, stripe: int) -> int | None:
    """The axis along which lanes hold its elements, if they hold most of them so already."""
    places = codes & _PLACE
    held = places < _EVERY_LANE
    if 2 * len(np.unique(codes[held])) <= codes.size or max(codes.shape, default=0) < LEAST_SPREAD:
        return None
    changes = [
        np.count_nonzero(np.diff(places, axis=axis)) / codes.size for axis in range(codes.ndim)
    ]
    return max(
        range(codes.ndim), key=lambda axis: (changes[axis] > 0.4 / stripe, codes.shape[axis], axis)
    )


class Team(NamedTuple):
    """The threads that share a row, and how an axis is dealt out to them."""

    lanes: int
    stripe: int = 1  # neighbouring elements that go to one lane, so that a shift stays within it

    def scalars(self, size: int) -> int:
        """How many an axis takes in each lane."""
        turns, rest = divmod(size, self.lanes * self.stripe)
        return turns * self.stripe + min(rest, self.stripe)

    def deal(self, size: int) -> np.ndarray:
        """For each scalar that an axis takes, which of its elements is in each lane."""
        turn = self.lanes * self.stripe
        elements = np.pad(np.arange(size), (0, -size % turn), constant_values=NOWHERE)
        dealt = elements.reshape(-1, self.lanes, self.stripe).swapaxes(1, 2).reshape(-1, self.lanes)
        return dealt[dealt[:, 0] != NOWHERE]


class Lanes:
    def __init__(
        self, scalars: Scalars, team: Team, load: Callable[[int, np.ndarray], int]
    ) -> None:
        """`load(port, elements)` gives a scalar with one of a port's elements in each lane."""
        self.scalars, self.team, self.count, self._load = scalars, team, team.lanes, load
        self.cells = Cells(scalars, self.count, max(WARP // self.count, 1))
        self._published: dict[int, list[int]] = {}
        self._shuffles = Counter[int]()
        self._gathered: dict[bytes, int] = {}

    def positions(self, shape: Shape, axis: int | None) -> np.ndarray:
        """For each scalar that an array takes, which element is in each lane, or in all."""
        flat = np.arange(math.prod(shape))
        if axis is None:
            return flat[:, None]
        rows = np.moveaxis(flat.reshape(shape), axis, -1).reshape(-1, shape[axis])
        dealt = self.team.deal(shape[axis])
        return np.where(dealt == NOWHERE, NOWHERE, rows[:, dealt]).reshape(-1, self.count)

    def fetch(self, codes: Codes, positions: np.ndarray, padding: int = NOWHERE) -> list[int]:
        rows = np.where(positions < 0, padding, codes.ravel()[positions])
        if positions.shape[1] == 1 and ((rows & _PLACE) == _EVERY_LANE).all():
            return (rows[:, 0] >> 32).tolist()
        return [self._gather(each) for each in rows]

    def held(self, scalars: Sequence[int], positions: np.ndarray, shape: Shape) -> Codes:
        """The inverse of `fetch`."""
        if positions.shape[1] == 1:
            return uniform(scalars).reshape(shape)
        codes = np.empty(math.prod(shape), np.int64)
        places = np.asarray(scalars, np.int64)[:, None] << 32 | np.arange(self.count)
        codes[positions[positions >= 0]] = places[positions >= 0]
        return codes.reshape(shape)

    def per_lane(self, values: np.ndarray) -> int:
        """A scalar with these 32-bit integers or booleans in its lanes."""
        s, lanes = self.scalars, np.arange(len(values))
        if (values == values[0]).all():
            return s.constant(values[0], BOOL if values.dtype == BOOL else INT32)
        lane = s.add("lane", (), INT32)
        if values.dtype == BOOL:
            first, end = np.flatnonzero(values)[[0, -1]] + [0, 1]
            for name, bound in ("eq", first), ("ge", first), ("lt", end):
                if np.array_equal(values, getattr(lanes, f"__{name}__")(bound)):
                    return s.map(name, lane, s.constant(bound))
            return s.map("ne", self.per_lane(values.astype(int)), s.constant(0))
        stride = int(values[1]) - int(values[0])
        if abs(stride) < 2**31 and np.array_equal(values, values[0] + stride * lanes):
            return s.map("add", s.map("mul", lane, s.constant(stride)), s.constant(values[0]))
        return s.add("table", (), INT32, tuple(values.tolist()))

    def _gather(self, codes: Codes) -> int:
        key = codes.tobytes()
        if key not in self._gathered:
            sources = self._sources(codes)
            result = sources[0][1]
            for lanes, scalar in sources[1:]:
                result = self.scalars.map("select", self.per_lane(lanes), scalar, result)
            self._gathered[key] = result
        return self._gathered[key]

    def _sources(self, codes: Codes) -> list[tuple[np.ndarray, int]]:
        """Scalars that between them have every element in its lane, and which lanes each has."""
        s, owners, places, wanted = self.scalars, codes >> 32, codes & _PLACE, codes >= 0
        stored, alike = wanted & (places >= _IN_MEMORY), wanted & (places == _EVERY_LANE)
        spread, sources = wanted & (places < _EVERY_LANE), []
        if spread.any():
            sources.append((spread, self._exchange(_filled(codes, spread), spread)))
        for port in np.unique(owners[stored]).tolist():
            lanes = stored & (owners == port)
            sources.append((lanes, self._load(port, _filled(places - _IN_MEMORY, lanes))))
        scalars = np.unique(owners[alike]).tolist()
        constants = {each: s.known(each) for each in scalars if s.known(each) is not None}
        if len(constants) > 2 and s.dtype(scalars[0]) in (INT32, FLOAT32):
            lanes, dtype = alike & np.isin(owners, list(constants)), s.dtype(scalars[0])
            words = np.array([constants[each] for each in _filled(owners, lanes)]).view(INT32)
            sources.append((lanes, self._from_words([self.per_lane(words.astype(int))], dtype)))
            scalars = [each for each in scalars if each not in constants]
        return sources + [(alike & (owners == each), each) for each in scalars]

    def _exchange(self, codes: Codes, wanted: np.ndarray) -> int:
        s, owners, lanes = self.scalars, codes >> 32, codes & _PLACE
        scalars = np.unique(owners).tolist()
        if len(scalars) == 1:
            if len(codes) > 1 and (lanes == np.arange(len(codes)))[wanted].all():
                return scalars[0]
            self._shuffles[scalars[0]] += 1
            if self.count <= WARP and self._shuffles[scalars[0]] <= _MOST_SHUFFLES:
                source = self.per_lane(lanes)
                return self._by_words(
                    scalars[0], lambda word: s.add("shuffle", (word, source), INT32)
                )
        writes = self._publish(scalars)
        cells = np.array([self.cells.cell_of(writes[each][0]) for each in owners.tolist()]) + lanes
        awaited, first = [write for each in scalars for write in writes[each]], int(cells.min())
        return self._read(self.per_lane(cells - first), first, awaited, s.dtype(scalars[0]))

    def _publish(self, scalars: Sequence[int]) -> dict[int, list[int]]:
        """Has all of them in shared memory at once, though each may overwrite another."""
        for _ in range(3):
            for each in scalars:
                if not self.cells.holds(self._published.get(each, ())):
                    self._published[each] = self.cells.publish(self._words(each))
            if all(self.cells.holds(self._published[each]) for each in scalars):
                return self._published
        raise TooManyCellsError

    def _read(self, address: int, first: int, awaited: Sequence[int], dtype: np.dtype) -> int:
        planes = range(first, first + _word_count(dtype) * self.count, self.count)
        return self._from_words([self.cells.read(address, each, awaited) for each in planes], dtype)

    def lookup(self, table: Codes) -> Callable[[int], int]:
        """Puts a table in shared memory. Returns a function from an index to its element."""
        s, scalars = self.scalars, self.fetch(table, Team(self.count).deal(table.size))
        awaited = self.cells.publish([word for each in scalars for word in self._words(each)])
        first, dtype = self.cells.cell_of(awaited[0]), s.dtype(scalars[0])

        def element(index: int) -> int:
            if _word_count(dtype) > 1:
                index = s.map("add", index, s.map("and", index, s.constant(-self.count)))
            return self._read(index, first, awaited, dtype)

        return element

    def combine(self, combiner: str, scalars: Sequence[int]) -> int:
        """In a few chains, which overlap, and in which an addition fuses with a product."""
        chains = list(scalars[: 4 if len(scalars) > 8 else 1])
        for i, each in enumerate(scalars[len(chains) :]):
            chains[i % len(chains)] = self.scalars.map(combiner, chains[i % len(chains)], each)
        while len(chains) > 1:
            chains = [
                self.scalars.map(combiner, *pair)
                for pair in zip(chains[::2], chains[1::2], strict=True)
            ]
        return chains[0]

    def reduce(self, combiner: str, codes: Codes, dtype: np.dtype) -> Codes:
        """From (results, terms, n), spread along n, to (results, warps): a value in each warp."""
        s, width = self.scalars, min(self.count, WARP)
        positions = self.positions(codes.shape[1:], 1)
        padding = int(uniform(s.constant(identity(combiner, dtype), dtype)))
        parts = [self.combine(combiner, self.fetch(each, positions, padding)) for each in codes]
        # Many results take turns in the lanes, so that each exchange serves two of them.
        is_dealt = len(parts) >= LEAST_SPREAD
        for bit in (1 << i for i in range(width.bit_length() - 1)):
            pairs = [parts[i : i + 2] for i in range(0, len(parts), 2)] if is_dealt else zip(parts)
            is_odd = s.map(
                "ne", s.map("and", s.add("lane", (), INT32), s.constant(bit)), s.constant(0)
            )
            parts = [
                self._with_partner(
                    combiner,
                    s.map("select", is_odd, pair[-1], pair[0]),
                    s.map("select", is_odd, pair[0], pair[-1]),
                    bit,
                )
                for pair in pairs
            ]
        if not is_dealt and self.count <= WARP:
            return uniform(parts)[:, None]
        scalar, lane = np.divmod(np.arange(len(codes)), width if is_dealt else 1)
        return (np.array(parts, np.int64)[scalar] << 32 | lane)[:, None] + np.arange(
            0, self.count, WARP
        )

    def _with_partner(self, combiner: str, kept: int, sent: int, bit: int) -> int:
        s = self.scalars
        received = self._by_words(sent, lambda word: s.add("butterfly", (word,), INT32, bit))
        if combiner == "add" and s.dtype(kept).kind == "f":  # both lanes must round alike
            return s.add("lone_add", (kept, received), s.dtype(kept))
        return s.map(combiner, kept, received)

    def _by_words(self, scalar: int, move: Callable[[int], int]) -> int:
        return self._from_words(list(map(move, self._words(scalar))), self.scalars.dtype(scalar))

    def _words(self, scalar: int) -> list[int]:
        s, dtype = self.scalars, self.scalars.dtype(scalar)
        if dtype == BOOL:
            return [s.map("select", scalar, s.constant(1), s.constant(0))]
        if dtype in HALVES:
            return self._words(s.map("convert", scalar, dtype=FLOAT32))
        if dtype.itemsize < 8:
            return [self._cast("bitcast" if dtype.itemsize == 4 else "convert", scalar, INT32)]
        bits = self._cast("bitcast", scalar, _INT64)
        high = s.map("shift_right", bits, s.constant(32, _INT64))
        return [s.map("convert", each, dtype=INT32) for each in (bits, high)]

    def _from_words(self, words: Sequence[int], dtype: np.dtype) -> int:
        s = self.scalars
        if dtype == BOOL:
            return s.map("ne", words[0], s.constant(0))
        if dtype in HALVES:
            return s.map("convert", self._from_words(words, FLOAT32), dtype=dtype)
        if dtype.itemsize < 8:
            return self._cast("bitcast" if dtype.itemsize == 4 else "convert", words[0], dtype)
        low, high = (s.map("convert", each, dtype=_INT64) for each in words)
        low = s.map("and", low, s.constant(2**32 - 1, _INT64))
        bits = s.map("or", low, s.map("shift_left", high, s.constant(32, _INT64)))
        return self._cast("bitcast", bits, dtype)

    def _cast(self, name: str, scalar: int, dtype: np.dtype) -> int:
        return (
            scalar
            if self.scalars.dtype(scalar) == dtype
            else self.scalars.map(name, scalar, dtype=dtype)
        )


def _word_count(dtype: np.dtype) -> int:
    return 2 if dtype.itemsize == 8 else 1


def _filled(values: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The other lanes repeat a wanted one, so that every address is valid."""
    nearest = np.maximum.accumulate(np.where(wanted, np.arange(len(wanted)), np.argmax(wanted)))
    return values[nearest]
