"""Barrier insertion: tracks hazards among a row's lanes, as a kernel is written in order."""

import itertools
from collections.abc import Iterable, Set
from typing import NamedTuple


class _Access(NamedTuple):
    cells: Set[int]
    is_write: bool


class Barriers:
    """Records accesses to cells. A write and a read, in either order, need a barrier between."""

    def __init__(self) -> None:
        self._events: list[_Access | None] = []  # None is a barrier
        self._open: dict[bool, set[int]] = {False: set(), True: set()}  # since the last barrier

    def add(self) -> None:
        self._events.append(None)
        self._open = {False: set(), True: set()}

    def note(self, cells: Set[int], is_write: bool) -> None:
        self._events.append(_Access(cells, is_write))
        self._open[is_write] |= cells

    def must_wait(self, cells: Set[int], is_write: bool) -> bool:
        return not self._open[not is_write].isdisjoint(cells)

    def has_writes(self) -> bool:
        return bool(self._open[True])

    def has_accesses(self) -> bool:
        return any(self._open.values())

    def mark(self) -> int:
        return len(self._events)

    def may_not_repeat(self, mark: int) -> bool:
        """Whether a loop that starts at the mark needs a barrier before it goes round again."""
        first: Iterable = itertools.takewhile(bool, self._events[mark:])
        return any(self.must_wait(*access) for access in first)
