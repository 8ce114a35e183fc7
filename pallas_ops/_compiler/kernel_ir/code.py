"""The thread program: a whole kernel, in SSA form with structured control flow.

Teams and tiles both write one, `checks.py` verifies it, and either emitter translates it. Besides
constants and the maps, these are its operations.

    thread     the thread's number in its block
    cluster    the number of its cluster or spread tile, which may be a single block
    rank       its block's number in the cluster
    pointer    the address of array `detail`, among the operands and then the results
    shared     the address of the block's shared memory
    lone_add   an addition that is never fused with a product
    assembly   one of `instructions.py`: a load, a store, a barrier, a vote and the like
    carried    a parameter of a `Body`
    loop       a counted loop over a `Body`. Its arguments are start, stop and the initial values
    repeat     a while loop over a `Body`, from its arguments and until its first value is false
    branch     runs a `Body` if its first argument is true. The other arguments are the body's
               operands, and then the results to give if it is skipped
    call       runs a `Body` once
    result     number `detail` among the results of an assembly or of a `Body`

All threads of a block take the same turns of a loop. The condition of a repeat or a branch must
come from a vote, so that a warp never diverges.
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
    # A serial number keeps equal effects apart. None means pure: free to move, merge or drop.
    effect: int | None

    @property
    def text(self) -> str:
        return self.instruction.text

    @property
    def is_collective(self) -> bool:
        """Whether the instruction is convergent: a warp's threads must all reach it together."""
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
        """Applies a map to `args` and the constant `by`."""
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
        """Adds a counted loop, in which `turn(number, *values)` returns the next values."""
        body = self.body(map(self.dtype, [start, *init]), turn)
        loop = self._in_order("loop", (start, stop, *init), body)
        return self._results(loop, map(self.dtype, init))

    def repeat(self, init: Sequence[int], turn: Callable[..., Sequence[int]]) -> list[int]:
        body = self.body(map(self.dtype, init), turn)
        return self._results(self._in_order("repeat", init, body), map(self.dtype, init))

    def branch(
        self, flag: int, operands: Sequence[int], taken: Callable[..., Sequence[int]]
    ) -> list[int]:
        """Returns `taken(*operands)` if `flag` is set, else zeros. A warp must agree on `flag`."""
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
    is_spread: bool = False  # If set, a "cluster" is just a group of independent blocks.
    updated: int = 0  # This many of the last operands are updated in place, and returned last.
    in_place: frozenset[int] = frozenset()  # operands that, if they are slices, need no copy
    registers: int | None = None  # a thread's limit. With None, ptxas leaves room for other blocks

    @functools.cached_property
    def _live(self) -> set[int]:
        return self.code.live()

    def split[T](self, operands: Sequence[T]) -> tuple[Sequence[T], Sequence[T]]:
        """Splits the operands into those that the kernel only reads and those that it updates."""
        return operands[: len(operands) - self.updated], operands[len(operands) - self.updated :]

    def statements(self, body: Body | None = None) -> list[int]:
        """The live statements of a body, or by default of the kernel's top level."""
        numbers = body.statements if body else self.code.blocks[0]
        given = body.parameters if body else ()
        return [number for number in numbers if number in self._live and number not in given]


# An emitter launches a kernel on its operands, given the types of its results.
type Emitter = Callable[[Kernel, Sequence[Array], Sequence[jax.ShapeDtypeStruct]], Sequence[Array]]
