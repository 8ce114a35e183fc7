"""The thread program: a whole kernel, in SSA form with structured control flow.

Teams and tiles both write one, `checks.py` verifies it, and either emitter translates it. Besides
constants and the maps, these are its operations.

    thread     its number in the block
    cluster    the number of its cluster, or of its spread tile. It may be one block
    rank       its block's number in the cluster
    pointer    the address of array `detail`, among the operands and then the results
    shared     the address of the block's shared memory
    lone_add   an addition that is never fused with a product
    assembly   one of `instructions.py`: a load, a store, a barrier, a vote and the like
    carried    a parameter of a `Body`
    loop       a `Body` for each number from its first argument up to its second. The rest start it
    repeat     a `Body`, from its arguments and for as long as the first of its values holds
    branch     a `Body` if its first argument holds. The rest are its parameters' values, and then
               the results if it does not
    call       a `Body`, once
    result     number `detail` among the results of an assembly or of a `Body`

All threads of a block take the same turns of a loop. A repeat or a branch follows a vote.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from pallas_ops._compiler.row_ir.maps import INT32, INT64

from .instructions import Instruction, Ptx
from .scalars import Scalars


class Assembly(NamedTuple):
    instruction: Instruction
    results: tuple[np.dtype, ...]
    effect: int | None  # tells it from an equal one. None if it may be moved, merged or dropped

    @property
    def text(self) -> str:
        return self.instruction.text

    @property
    def is_collective(self) -> bool:
        """Whether a warp's threads must come to it together, and so not by separate branches."""
        return ".sync" in self.text or ".aligned" in self.text


@dataclass(frozen=True, eq=False)
class Body:
    parameters: Sequence[int]  # in a loop, the first counts the turns
    statements: Sequence[int]
    results: Sequence[int]


class Code(Scalars):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = [[]]
        self._effects: list[int] = []

    def op(self, name: str, *args: int, by: int) -> int:
        """A map whose last argument is the number `by`."""
        return self.map(name, *args, self.constant(by, self.dtype(args[-1])))

    def both(self, first: int, second: int) -> int:
        if self.known(first) or self.known(second):
            return second if self.known(first) else first
        return self.map("and", first, second)

    def special(self, name: str) -> int:
        return self.add(name, (), INT32)

    def pointer(self, array: int) -> int:
        return self.add("pointer", (), INT64, array)

    def pure(self, text: str, *args: int, results: Sequence[np.dtype] = (INT32,)) -> list[int]:
        return self._results(
            self.add("assembly", args, INT32, Assembly(Ptx(text), tuple(results), None)), results
        )

    def effect(
        self, instruction: Instruction, *args: int, results: Sequence[np.dtype] = ()
    ) -> list[int]:
        detail = Assembly(instruction, tuple(results), len(self._effects))
        return self._results(self._in_order("assembly", args, detail), results)

    def body(self, dtypes: Iterable[np.dtype], run: Callable[..., Sequence[int]]) -> Body:
        with self.inner_block() as statements:
            parameters = [self.carried(dtype) for dtype in dtypes]
            return Body(parameters, statements, list(run(*parameters)))

    def call(self, body: Body, *args: int) -> list[int]:
        return self._results(self._in_order("call", args, body), map(self.dtype, body.results))

    def loop(
        self, start: int, stop: int, init: Sequence[int], turn: Callable[..., Sequence[int]]
    ) -> list[int]:
        """`turn(number, *values)` gives the next values."""
        body = self.body(map(self.dtype, [start, *init]), turn)
        loop = self._in_order("loop", (start, stop, *init), body)
        return self._results(loop, map(self.dtype, init))

    def repeat(self, init: Sequence[int], turn: Callable[..., Sequence[int]]) -> list[int]:
        body = self.body(map(self.dtype, init), turn)
        return self._results(self._in_order("repeat", init, body), map(self.dtype, init))

    def branch(
        self, flag: int, operands: Sequence[int], taken: Callable[..., Sequence[int]]
    ) -> list[int]:
        """The results of `taken(*operands)`, or zeros. All threads of a warp must have one flag."""
        body = self.body(map(self.dtype, operands), taken)
        dtypes = list(map(self.dtype, body.results))
        zeros = [self.constant(0, dtype) for dtype in dtypes]
        return self._results(self._in_order("branch", (flag, *operands, *zeros), body), dtypes)

    def _in_order(self, op: str, args: Sequence[int], detail: Assembly | Body) -> int:
        self._effects.append(self.add(op, args, INT32, detail, len(self.blocks) - 1))
        return self._effects[-1]

    def _results(self, source: int, dtypes: Iterable[np.dtype]) -> list[int]:
        return [self.add("result", (source,), dtype, i) for i, dtype in enumerate(dtypes)]

    def live(self) -> set[int]:
        details = (self.values[number].detail for number in self._effects)
        results = [each for body in details if isinstance(body, Body) for each in body.results]
        return self.ancestors([*self._effects, *results])


@dataclass(frozen=True, eq=False)
class Kernel:
    code: Code
    clusters: int
    blocks: int  # in a cluster
    threads: int  # in a block
    shared_bytes: int
    is_spread: bool = False  # Then its clusters are only numbers.
    updated: int = 0  # It updates this many of its last operands, and returns them last.
    in_place: frozenset[int] = frozenset()  # operands that, if they are slices, need no copy
    registers: int | None = None  # that a thread may take. By default ptxas leaves room for others

    @functools.cached_property
    def _live(self) -> set[int]:
        return self.code.live()

    def split[T](self, operands: Sequence[T]) -> tuple[Sequence[T], Sequence[T]]:
        """Those that it only reads, and those that it updates."""
        return operands[: len(operands) - self.updated], operands[len(operands) - self.updated :]

    def statements(self, body: Body | None = None) -> list[int]:
        """What a thread must compute in a body, or outside of all."""
        numbers = body.statements if body else self.code.blocks[0]
        given = body.parameters if body else ()
        return [number for number in numbers if number in self._live and number not in given]


# Launches a kernel on its operands, for results of these types.
type Emitter = Callable[[Kernel, Sequence[Array], Sequence[jax.ShapeDtypeStruct]], Sequence[Array]]
