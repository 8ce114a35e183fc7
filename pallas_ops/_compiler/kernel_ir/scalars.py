"""The scalar program: what each lane of a row computes. A value is known by its number.

Besides the maps, its operations are these, and those that a strategy adds for its exchanges.

    constant   `detail` is its bytes
    lane       which of its row's lanes this is
    table      `detail[lane]`
    load       from port `detail[0]`, at `detail[1]` plus its argument past the row's start
    carried    a carry of a loop, or a parameter of a branch
    butterfly  a word of the lane whose number differs by the bits of `detail`, in one warp
    shuffle    a word of the lane that its second argument names, in one warp
    lone_add   an addition that is never fused with a product
    loop       a `ScalarLoop`, whose carries start as its arguments
    branch     a `ScalarBranch`, which takes a flag and its operands. If skipped, it gives zeros
    result     number `detail` among the results of its argument
"""

import contextlib
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pallas_ops._compiler.row_ir.maps import BOOL, FLOAT32, HALVES, INT32, MAPS

BEFORE, STEP = 0, 1  # depths: before the loop, and in it


class Scalar(NamedTuple):
    op: str
    args: tuple[int, ...]
    dtype: np.dtype
    detail: Any = None


class ScalarLoop(NamedTuple):
    carries: tuple[int, ...]
    body: tuple[int, ...]
    nexts: tuple[int, ...]
    length: int
    is_open: bool = False  # see `Inner`


class ScalarBranch(NamedTuple):
    """A body that runs if the flag is set for any row that shares a warp or a barrier."""

    # These are named as a loop's, since it is scheduled as a loop of at most one turn.
    carries: tuple[int, ...]  # its parameters
    body: tuple[int, ...]
    nexts: tuple[int, ...]  # its results


class Scalars:
    """Builds a program with value numbering, constant folding and loop-invariant code motion.

    Each value goes into the outermost block in which all of its arguments are defined.
    """

    def __init__(self) -> None:
        self.values: list[Scalar] = []
        self.depths: list[int] = []
        self.blocks: list[list[int]] = [[], []]
        self.may_fuse = True  # whether a float addition may fuse with a product
        self._numbers: dict[tuple, int] = {}
        self._known: dict[int, Any] = {}  # the value of each constant

    def add(
        self, op: str, args: Iterable[int], dtype: np.dtype, detail: Hashable = None, depth: int = 0
    ) -> int:
        fields, depths = (op, tuple(args), dtype, detail), self.depths
        number = self._numbers.setdefault(fields, len(depths))
        if number == len(depths):
            for each in fields[1]:
                if depths[each] > depth:
                    depth = depths[each]
            self.values.append(Scalar._make(fields))
            depths.append(depth)
            self.blocks[depth].append(number)
            if isinstance(detail, bytes) and op == "constant":
                self._known[number] = np.frombuffer(detail, dtype)[0]
        return number

    def constant(self, value: Any, dtype: np.dtype = INT32) -> int:
        return self.add("constant", (), dtype, np.asarray(value, dtype).tobytes())

    def known(self, number: int) -> Any:
        """The value of a constant, or None for any other scalar."""
        return self._known.get(number)

    def dtype(self, number: int) -> np.dtype:
        return self.values[number].dtype

    def carried(self, dtype: np.dtype, depth: int = 0) -> int:
        """Adds a parameter to the block at that depth, or by default to the innermost."""
        return self.add("carried", (), dtype, len(self.values), depth or len(self.blocks) - 1)

    @contextlib.contextmanager
    def inner_block(self) -> Iterator[list[int]]:
        self.blocks.append([])
        yield self.blocks[-1]
        self.blocks.pop()

    def map(self, name: str, *args: int, dtype: np.dtype | None = None) -> int:
        function, known = MAPS[name], list(map(self._known.get, args))
        if dtype is None:
            dtype = BOOL if function.kind == "comparison" else self.dtype(args[-1])
        if name == "select" and (known[0] is not None or args[1] == args[2]):
            return args[1] if known[0] else args[2]
        if function.fold and all(map(self._known.__contains__, args)):
            with np.errstate(all="ignore"):
                more = [dtype] * (function.kind == "cast")
                return self.constant(function.fold(*map(np.asarray, known), *more), dtype)
        # Like XLA, this folds x + 0 to x, although that is inexact for -0.
        neutral = _NEUTRAL.get(name, np.nan)
        if known[-1] is not None and known[-1] == neutral:
            return args[0]
        if name in _COMMUTATIVE:
            if known[0] is not None and known[0] == neutral:
                return args[1]
            args = tuple(sorted(args))
        if name in ("add", "sub") and dtype.kind == "f" and not self.may_fuse:
            second = args[1] if name == "add" else self.map("neg", args[1])
            return self.add("lone_add", (args[0], second), dtype)
        source = self.values[args[0]]
        is_narrowed = name == source.op == "convert" and dtype in HALVES and source.dtype == FLOAT32
        if is_narrowed and self.dtype(source.args[0]) == dtype:
            return source.args[0]
        return self.add(name, args, dtype)

    def cast(self, name: str, number: int, dtype: np.dtype) -> int:
        """Changes a scalar's dtype. `name` is "convert" or "bitcast"."""
        source = self.values[number]
        if source.op == name == "bitcast" and self.dtype(source.args[0]) == dtype:
            return source.args[0]
        return number if source.dtype == dtype else self.map(name, number, dtype=dtype)

    def ancestors(self, roots: Iterable[int]) -> set[int]:
        found, pending = set(), list(roots)
        while pending:
            if (number := pending.pop()) not in found:
                found.add(number)
                value = self.values[number]
                pending += value.args
                if isinstance(value.detail, ScalarLoop | ScalarBranch):
                    pending += [*value.detail.carries, *value.detail.nexts]
        return found


_NEUTRAL = {
    "add": 0,
    "sub": 0,
    "mul": 1,
    "div": 1,
    "or": 0,
    "xor": 0,
    "shift_left": 0,
    "shift_right": 0,
}
_COMMUTATIVE = frozenset({"add", "mul", "and", "or", "xor"})
