"""Prints a loop for people to read, with the kind of each value."""

from collections.abc import Iterable, Iterator

from jax.extend.core import Var

from .loop import Loop
from .ops import type_name


def printed(loop: Loop) -> str:
    return "\n".join(_lines(loop, {}))


def _lines(loop: Loop, numbers: dict[Var, int]) -> Iterator[str]:
    def names(variables: Iterable[Var]) -> str:
        return " ".join(f"%{numbers.setdefault(each, len(numbers))}" for each in variables)

    def typed(variables: Iterable[Var]) -> str:
        return ", ".join(f"{names([each])}: {type_name(each)}" for each in variables)

    yield f"loop of {'some' if loop.is_open else loop.length} steps{', reversed' * loop.reverse}"
    for kind, variables in zip(("const", "carry", "x"), loop.parts, strict=True):
        yield from (f"{kind} {typed([each])}" for each in variables)
    for op in loop.ops:
        given = names(op.invars)
        yield (
            f"  {typed(op.outvars)} = {op.name} {given}".rstrip()
            + f"  # {loop.kind_of(op).name.lower()}"
        )
        if op.name == "inner_loop":
            yield from (f"    {line}" for line in _lines(op.params["loop"], numbers))
    yield f"  next {names(loop.carries.values())}"
    for kind, variables in ("y", loop.ys), ("sum", loop.sums):
        yield from (f"{kind} {names([each])}" for each in variables)
