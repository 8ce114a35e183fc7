"""The verifier of thread programs, which every kernel passes before it is emitted."""

from collections.abc import Sequence

import numpy as np

from pallas_ops._compiler.row_ir.maps import BOOL, INT32, INT64, MAPS

from .code import Assembly, Body, Kernel
from .instructions import Barrier, Copy, Load, Scope, Store, Vote
from .printing import statement

_ADDRESSES = {"global": INT64, "shared": INT32}


def check(kernel: Kernel) -> None:
    """Raises a TypeError for a value that is undefined or ill typed, or a wait that could hang."""
    _Checker(kernel).run(None, Scope.CLUSTER)


class _Checker:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.values = kernel, kernel.code.values
        self.defined, self.checked = set[int](), set[Body]()

    def run(self, body: Body | None, together: Scope) -> None:
        """Checks a body that all threads of the scope `together` enter, or none does."""
        own = self.kernel.statements(body)
        self.defined.update(body.parameters if body else ())
        for number in own:
            self._statement(number, together)
            self.defined.add(number)
        if body:
            for number in body.results:
                self._require(number in self.defined, number, "is returned from outside its body")
            self.defined.difference_update(own, body.parameters)

    def _statement(self, number: int, together: Scope) -> None:
        value = self.values[number]
        self._require(self.defined.issuperset(value.args), number, "reads an undefined value")
        if isinstance(value.detail, Body):
            self._structure(number, together)
        elif isinstance(value.detail, Assembly):
            self._instruction(number, together)
        elif value.op in MAPS:
            is_typed = MAPS[value.op].accepts(self._types(value.args), value.dtype)
            self._require(is_typed, number, "has the wrong type")

    def _structure(self, number: int, together: Scope) -> None:
        op, args, _, body = self.values[number]
        given, taken, made = map(self._types, (args, body.parameters, body.results))
        flags: Sequence[int] = ()
        match op:
            case "loop":
                is_typed = given == [INT32, INT32, *made] and taken == given[1:]
            case "repeat":
                is_typed, flags = given == taken == made, [args[0], body.results[0]]
            case "branch":
                is_typed, flags = given == [BOOL, *taken, *made], args[:1]
            case _:
                is_typed = given == taken
        self._require(is_typed, number, "has the wrong type")
        if body not in self.checked:  # A body may be called many times.
            self.checked.add(body)
            self.run(body, min([together, *(self._agreed(flag, number) for flag in flags)]))

    def _agreed(self, flag: int, user: int) -> Scope:
        """The scope whose threads surely agree on a flag. The flag must come from a vote."""
        value = self.values[flag]
        while value.op in ("ne", "result"):
            value = self.values[value.args[0]]
        vote = getattr(value.detail, "instruction", None)
        self._require(isinstance(vote, Vote), user, "lets the threads of a warp diverge")
        assert vote
        return vote.agreed

    def _instruction(self, number: int, together: Scope) -> None:
        value = self.values[number]
        instruction, types = value.detail.instruction, self._types(value.args)
        if isinstance(instruction, Barrier | Vote):
            self._require(
                instruction.scope <= together, number, "waits for threads that may skip it"
            )
        elif isinstance(instruction, Load | Store | Copy):
            spaces = ["shared", "global"] if isinstance(instruction, Copy) else [instruction.space]
            is_typed = types[: len(spaces)] == [_ADDRESSES[each] for each in spaces]
            is_typed &= instruction.is_masked == (types[-1] == BOOL)
            self._require(is_typed, number, "has the wrong type")
            has_memory = "shared" not in spaces or self.kernel.shared_bytes > 0
            self._require(has_memory, number, "uses shared memory, and the kernel has none")

    def _types(self, numbers: Sequence[int]) -> list[np.dtype]:
        return [self.values[each].dtype for each in numbers]

    def _require(self, holds: bool, number: int, problem: str) -> None:
        if not holds:
            raise TypeError(f"`{statement(self.kernel, number)}` {problem}")
