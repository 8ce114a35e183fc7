"""Translates a scalar program's arithmetic and control flow into a thread program.

Teams and tiles each extend this with their own order of work, exchanges and prefetching.
"""

import abc
import functools
from collections.abc import Callable, Sequence

import jax

from . import ptx
from .arrays import Tables
from .barriers import READ, WRITE, Barriers
from .code import Code
from .scalars import Scalar


class ThreadWriter(abc.ABC):
    lane_threads = 1  # the threads of a lane, each of which has other rows
    # These two are values of the thread program.
    lane: int
    first_thread: int  # in its warp, the thread that has this one's rows in the first lane

    def __init__(self, tables: Tables) -> None:
        self.code, self._tables = Code(), tables
        self.counters: dict[int, int] = {}  # values that every loop and branch passes on

    @abc.abstractmethod
    def _table_pointer(self) -> int: ...

    @abc.abstractmethod
    def _vote(self, flags: Sequence[int]) -> int:
        """Whether any row that waits with this thread's has its flag set. Each row has one."""

    def _arithmetic(self, value: Scalar, *args: int) -> int:
        """Writes, for one row, a scalar that needs no barrier."""
        code = self.code
        match value.op:
            case "lane":
                return self.lane
            case "table":
                return self._tables.entry(code, self._table_pointer(), value.detail, self.lane)
            case "hardware":
                return ptx.on_floats(code, value.detail, *args)
            case "butterfly":
                return ptx.butterfly(code, args[0], value.detail * self.lane_threads)
            case "shuffle":
                past = code.op("mul", args[1], by=self.lane_threads)
                return ptx.shuffle(code, args[0], code.map("add", self.first_thread, past))
            case "blank" | "claim":  # A version has no value.
                return code.constant(0)
        return code.add(value.op, args, value.dtype, value.detail)

    def _before_access(self, barriers: Barriers, value: Scalar) -> None:
        """Awaits the lanes that may conflict with a `fetch` or a `claim` of a global array."""
        barriers.before({("array", value.detail[0])}, READ, *[WRITE] * (value.op == "claim"))

    def _counted[Tree](
        self, start: int, stop: int, init: Tree, turn: Callable[[int, Tree], Tree]
    ) -> Tree:
        """Writes a counted loop. Like the two below, it passes on any tree of values."""
        return self._carrying(functools.partial(self.code.loop, start, stop), init, turn)

    def _while_any[Value](
        self, init: list[Value], turn: Callable[[list[Value]], list[Value]]
    ) -> list[Value]:
        """Writes a loop that runs while its first value is true in any row that votes."""

        def voted(values: list[Value]) -> tuple[int, list[Value]]:
            return self._vote(jax.tree.leaves(values[0])), values

        return self._carrying(self.code.repeat, voted(init), lambda it: voted(turn(it[1])))[1]

    def _if_any[Value](
        self, flag: Value, operands: list[Value], taken: Callable[[list[Value]], list[Value]]
    ) -> list[Value]:
        """Writes a branch, which gives zeros unless the flag is true in any row that votes."""
        code, (values, given), made = self.code, jax.tree.flatten(operands), []
        is_taken, before = self._vote(jax.tree.leaves(flag)), dict(self.counters)

        def flat(*args: int) -> list[int]:
            results, tree = jax.tree.flatten(taken(jax.tree.unflatten(given, args)))
            made.append(tree)
            return [*map(self.counters.__getitem__, before), *results]

        found = code.branch(is_taken, values, flat)
        for (name, old), new in zip(before.items(), found, strict=False):
            self.counters[name] = code.map("select", is_taken, new, old)
        return jax.tree.unflatten(made[0], found[len(before) :])

    def _carrying[Tree](
        self, write: Callable[..., list[int]], init: Tree, turn: Callable[..., Tree]
    ) -> Tree:
        values, tree = jax.tree.flatten((init, self.counters))

        def flat(*args: int) -> list[int]:
            count = len(args) - len(values)
            state, self.counters = jax.tree.unflatten(tree, args[count:])
            return jax.tree.leaves((turn(*args[:count], state), self.counters))

        last, self.counters = jax.tree.unflatten(tree, write(values, flat))
        return last
