"""Barrier insertion, by tracking hazards as a thread program is written in order.

A writer says which cells of memory each access touches. A cell is any hashable name. A write and a
read of one cell, in either order, get a barrier between them.
"""

import contextlib
import itertools
from collections.abc import Hashable, Iterable, Iterator, Set
from typing import NamedTuple

from . import ptx
from .code import Code
from .instructions import Scope

READ, WRITE = False, True


class _Access(NamedTuple):
    cells: Set[Hashable]
    is_write: bool


class Barriers:
    def __init__(self, code: Code, scope: Scope) -> None:
        """`scope` holds all threads that share a cell."""
        self.code, self.scope = code, scope
        self._events: list[_Access | None] = []  # None is a barrier.
        self._open: dict[bool, set[Hashable]] = {READ: set(), WRITE: set()}  # since the last one

    def place(self, is_needed: bool = True) -> None:
        if is_needed:
            self._events.append(None)
            self._open = {READ: set(), WRITE: set()}
            ptx.barrier(self.code, self.scope)

    def before(self, cells: Set[Hashable], *kinds: bool) -> None:
        """Call this before an access, which is a READ, a WRITE or both."""
        self.place(any(self._conflicts(_Access(cells, is_write)) for is_write in kinds))
        for is_write in kinds:
            self._events.append(_Access(cells, is_write))
            self._open[is_write] |= cells

    def filling(self, buffer: Hashable) -> None:
        """Notes a write to a double buffer, which cannot disturb the readers of its other half."""
        self._open[WRITE].add(buffer)

    def finish_writes(self) -> None:
        self.place(bool(self._open[WRITE]))

    def finish_accesses(self) -> None:
        self.place(any(self._open.values()))

    @contextlib.contextmanager
    def repeating(self) -> Iterator[None]:
        """Encloses a loop's body. It ends with a barrier if its next turn could race with it."""
        start = len(self._events)
        yield
        first: Iterable = itertools.takewhile(bool, self._events[start:])
        self.place(any(map(self._conflicts, first)))

    @contextlib.contextmanager
    def skippable(self) -> Iterator[None]:
        """Encloses a body that may not run, so that no access outside relies on its barriers."""
        outer = self._events, self._open
        self._events, self._open = [], {READ: set(), WRITE: set()}
        yield
        self._events, self._open = outer

    def _conflicts(self, access: _Access) -> bool:
        return not self._open[not access.is_write].isdisjoint(access.cells)
