"""Tracks which lane holds each element of a row's arrays, and moves elements between lanes.

An array is represented by a NumPy array of codes. A code says where one element is: in a scalar
that is uniform across lanes, in one lane of a scalar, or still in memory. So a move only permutes
codes, and costs nothing until its result is used. With one lane, nothing is ever exchanged.

A layout is an array of `positions`: `positions[scalar, lane]` is the flat index of the element held
there, or NOWHERE. A layout with a single column gives every lane every element.
"""

import abc
import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pallas_ops._compiler.row_ir.ir import Shape
from pallas_ops._compiler.row_ir.maps import BOOL, FLOAT32, HALVES, INT32, INT64

from .scalars import Scalars

LEAST_DEALT = 5  # A shorter axis is replicated in every lane, and so needs no exchange.
NOWHERE = -1  # the code of a padding lane, whose value nothing may depend on
EVERY_LANE, _IN_MEMORY, _LANE_BITS = 2**31 - 1, 2**31, 2**32 - 1

type Codes = np.ndarray


def uniform(scalars: Sequence[int] | int) -> Codes:
    return np.asarray(scalars, np.int64) << 32 | EVERY_LANE


@functools.lru_cache(maxsize=256)
def in_every_lane(size: int) -> np.ndarray:
    """The positions that replicate an array in every lane, with a scalar for each element."""
    return np.arange(size)[:, None]


def in_memory(port: int, shape: Shape) -> Codes:
    return (port << 32 | _IN_MEMORY | np.arange(math.prod(shape))).reshape(shape)


def owners_of(codes: Codes) -> np.ndarray:
    """The scalar or the port that each element is in."""
    return codes >> 32


def lanes_of(codes: Codes) -> np.ndarray:
    """Each element's lane. EVERY_LANE or more means that no one lane holds it."""
    return codes & _LANE_BITS


def with_scalars(codes: Codes, replace: Callable[[int], int]) -> Codes:
    """Renames the scalars in `codes` by `replace`. Elements in memory are unchanged."""
    owners, is_held = owners_of(codes).ravel(), lanes_of(codes).ravel() <= EVERY_LANE
    old, which = np.unique(owners[is_held], return_inverse=True)
    owners[is_held] = np.array(list(map(replace, old.tolist())), np.int64)[which]
    return np.asarray(in_lanes(owners.reshape(codes.shape), lanes_of(codes)))


def in_lanes(scalars: np.ndarray, lanes: np.ndarray) -> Codes:
    return np.asarray(scalars, np.int64) << 32 | lanes


def whole_port(codes: Codes) -> int | None:
    """The port in memory whose leading elements `codes` lists in order, or None."""
    port = int(codes.flat[0] >> 32)
    return port if np.array_equal(codes, in_memory(port, codes.shape)) else None


class Team(NamedTuple):
    """The threads that share a row, and how an axis is dealt out to them."""

    lanes: int
    stripe: int = 1  # neighbouring elements that go to one lane, so that a shift stays within it

    def scalars(self, size: int) -> int:
        """The number of scalars that an axis of this size takes in each lane."""
        turns, rest = divmod(size, self.lanes * self.stripe)
        return turns * self.stripe + min(rest, self.stripe)

    def deal(self, size: int) -> np.ndarray:
        """The positions of an axis of this size, dealt block-cyclically to the lanes."""
        turn = self.lanes * self.stripe
        elements = np.pad(np.arange(size), (0, -size % turn), constant_values=NOWHERE)
        dealt = elements.reshape(-1, self.lanes, self.stripe).swapaxes(1, 2).reshape(-1, self.lanes)
        return dealt[dealt[:, 0] != NOWHERE]


class _Made(NamedTuple):
    """The layout in which an array was computed, cached since most readers want the same one."""

    codes: Codes  # The cache is keyed by `id(codes)`, which this reference keeps unique.
    positions: np.ndarray
    scalars: Sequence[int]


class Lanes(abc.ABC):
    def __init__(
        self, scalars: Scalars, team: Team, load: Callable[[int, np.ndarray], int]
    ) -> None:
        """`load(port, elements)` gives a scalar with one of a port's elements in each lane."""
        self.scalars, self.team, self.count, self._load = scalars, team, team.lanes, load
        self.by_lane: dict[int, np.ndarray] = {}  # the values of what `per_lane` made
        self._made: dict[int, _Made] = {}
        self._gathered: dict[bytes, int] = {}
        self._per_lane: dict[tuple[np.dtype, bytes], int] = {}

    @abc.abstractmethod
    def _exchange(self, codes: Codes, wanted: np.ndarray) -> int:
        """Returns a scalar that has element `codes[i]` in each wanted lane i, from any lane."""

    @abc.abstractmethod
    def lookup(self, table: Codes) -> Callable[[int], int]:
        """Puts a table in shared memory. Returns a function from an index to its element."""

    def in_branch(self) -> contextlib.AbstractContextManager[None]:
        """The context in which a branch's body is unrolled."""
        return contextlib.nullcontext()

    def after_branch(self, branch: int) -> None:
        """Notes the scalar that stands for the branch whose body was just unrolled."""
        return

    def fetch(self, codes: Codes, positions: np.ndarray, padding: int = NOWHERE) -> list[int]:
        """Returns scalars that hold an array at `positions`, loading or exchanging as needed."""
        made = self._made.get(id(codes))
        if made and made.positions is positions and padding == NOWHERE:
            return list(made.scalars)
        rows = np.where(positions < 0, padding, codes.ravel()[positions])
        if positions.shape[1] == 1:
            listed = enumerate(rows[:, 0].tolist())
            return [
                it >> 32 if it & _LANE_BITS == EVERY_LANE else self._gather(rows[i])
                for i, it in listed
            ]
        # Usually an existing scalar serves: it is uniform, or has each element in the right lane.
        last, is_padding = rows.max(1, keepdims=True), rows < 0
        in_place = in_lanes(owners_of(last), np.arange(rows.shape[1]))
        expected = np.where(lanes_of(last) == EVERY_LANE, last, in_place)
        is_ready = ((rows == expected) | is_padding).all(1)
        found = zip(rows, owners_of(last[:, 0]).tolist(), is_ready.tolist(), strict=True)
        return [scalar if is_whole else self._gather(row) for row, scalar, is_whole in found]

    def held(self, scalars: Sequence[int], positions: np.ndarray, shape: Shape) -> Codes:
        """The codes of an array that `scalars` hold at `positions`. The inverse of `fetch`."""
        if positions.shape[1] == 1:
            codes = uniform(scalars)
        else:
            codes, is_used = np.empty(math.prod(shape), np.int64), positions >= 0
            held_in = np.asarray(scalars, np.int64)[:, None] << 32 | np.arange(self.count)
            codes[positions[is_used]] = held_in[is_used]
        codes = codes.reshape(shape)
        self._made[id(codes)] = _Made(codes, positions, scalars)
        return codes

    def per_lane(self, values: np.ndarray) -> int:
        """A scalar with these 32-bit integers or booleans in its lanes."""
        key = values.dtype, values.tobytes()
        if (scalar := self._per_lane.get(key)) is None:
            scalar = self._per_lane[key] = self._computed_per_lane(values)
        self.by_lane[scalar] = values
        return scalar

    def _computed_per_lane(self, values: np.ndarray) -> int:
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
            self._gathered[key] = self.merged(self._sources(codes))
        return self._gathered[key]

    def merged(self, sources: Sequence[tuple[np.ndarray, int]]) -> int:
        """Merges (lanes, scalar) pairs into one scalar, by selecting on the lane."""
        result = sources[0][1]
        for lanes, scalar in sources[1:]:
            result = self.scalars.map("select", self.per_lane(lanes), scalar, result)
        return result

    def _sources(self, codes: Codes) -> list[tuple[np.ndarray, int]]:
        """Returns (lanes, scalar) pairs that together put each element in its wanted lane."""
        s, owners, held_in, wanted = self.scalars, codes >> 32, codes & _LANE_BITS, codes >= 0
        stored, alike = wanted & (held_in >= _IN_MEMORY), wanted & (held_in == EVERY_LANE)
        dealt_out, sources = wanted & (held_in < EVERY_LANE), []
        if dealt_out.any():
            sources.append((dealt_out, self._exchange(filled(codes, dealt_out), dealt_out)))
        for port in distinct(owners[stored]):
            lanes = stored & (owners == port)
            sources.append((lanes, self._load(port, filled(held_in - _IN_MEMORY, lanes))))
        scalars = distinct(owners[alike])
        constants = {each: s.known(each) for each in scalars if s.known(each) is not None}
        if len(constants) > 2 and s.dtype(scalars[0]) in (INT32, FLOAT32):
            lanes, dtype = alike & np.isin(owners, list(constants)), s.dtype(scalars[0])
            words = np.array([constants[each] for each in filled(owners, lanes)]).view(INT32)
            sources.append((lanes, self.from_words([self.per_lane(words.astype(int))], dtype)))
            scalars = [each for each in scalars if each not in constants]
        return sources + [(alike & (owners == each), each) for each in scalars]

    def combine(self, combiner: str, scalars: Sequence[int]) -> int:
        """Reduces scalars in a few chains, whose latencies overlap and whose adds can be FMAs."""
        chains = list(scalars[: 4 if len(scalars) > 8 else 1])
        for i, each in enumerate(scalars[len(chains) :]):
            chains[i % len(chains)] = self.scalars.map(combiner, chains[i % len(chains)], each)
        while len(chains) > 1:
            chains = [
                self.scalars.map(combiner, *pair)
                for pair in zip(chains[::2], chains[1::2], strict=True)
            ]
        return chains[0]

    def halved(self, combiner: str, even: int, odd: int, bit: int) -> int:
        """One step of a reduce-scatter. Lanes with this bit end with `odd`, and others `even`."""
        s = self.scalars
        is_odd = s.map("ne", s.map("and", s.add("lane", (), INT32), s.constant(bit)), s.constant(0))
        kept, sent = s.map("select", is_odd, odd, even), s.map("select", is_odd, even, odd)
        return self.with_partner(combiner, kept, sent, bit)

    def with_partner(self, combiner: str, kept: int, sent: int, bit: int) -> int:
        s = self.scalars
        received = self.by_words(sent, lambda word: s.add("butterfly", (word,), INT32, bit))
        if combiner == "add" and s.dtype(kept).kind == "f":  # both lanes must round alike
            return s.add("lone_add", (kept, received), s.dtype(kept))
        return s.map(combiner, kept, received)

    def by_words(self, scalar: int, move: Callable[[int], int]) -> int:
        return self.from_words(list(map(move, self.words(scalar))), self.scalars.dtype(scalar))

    def words(self, scalar: int) -> list[int]:
        s, dtype = self.scalars, self.scalars.dtype(scalar)
        if dtype == BOOL:
            return [s.map("select", scalar, s.constant(1), s.constant(0))]
        if dtype in HALVES:
            return self.words(s.map("convert", scalar, dtype=FLOAT32))
        if dtype.itemsize < 8:
            return [s.cast("bitcast" if dtype.itemsize == 4 else "convert", scalar, INT32)]
        bits = s.cast("bitcast", scalar, INT64)
        high = s.map("shift_right", bits, s.constant(32, INT64))
        return [s.map("convert", each, dtype=INT32) for each in (bits, high)]

    def from_words(self, words: Sequence[int], dtype: np.dtype) -> int:
        s = self.scalars
        if dtype == BOOL:
            return s.map("ne", words[0], s.constant(0))
        if dtype in HALVES:
            return s.map("convert", self.from_words(words, FLOAT32), dtype=dtype)
        if dtype.itemsize < 8:
            return s.cast("bitcast" if dtype.itemsize == 4 else "convert", words[0], dtype)
        low, high = (s.map("convert", each, dtype=INT64) for each in words)
        low = s.map("and", low, s.constant(2**32 - 1, INT64))
        bits = s.map("or", low, s.map("shift_left", high, s.constant(32, INT64)))
        return s.cast("bitcast", bits, dtype)


def distinct(numbers: np.ndarray) -> list[int]:
    """The sorted unique numbers, with a fast path for the common case that all are equal."""
    if len(numbers) and not np.count_nonzero(numbers != numbers[0]):
        return [int(numbers[0])]
    return sorted(set(numbers.tolist()))


def word_count(dtype: np.dtype) -> int:
    return 2 if dtype.itemsize == 8 else 1


def filled(values: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Gives each unwanted lane the value of a wanted one, so that every address is valid."""
    if np.count_nonzero(wanted) == len(wanted):
        return values
    nearest = np.maximum.accumulate(np.where(wanted, np.arange(len(wanted)), np.argmax(wanted)))
    return values[nearest]
