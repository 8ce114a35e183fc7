"""Prints a thread program for people to read. Value n is `%n`, and constants are inlined."""

import dataclasses
from collections.abc import Iterable, Iterator

from .code import Assembly, Body, Kernel
from .instructions import Instruction, Ptx


def printed(kernel: Kernel) -> str:
    grid = f"{kernel.clusters} clusters of {kernel.blocks} blocks of {kernel.threads} threads"
    head = f"kernel of {grid}, with {kernel.shared_bytes} shared bytes"
    return "\n".join([head, *_lines(kernel, None, set())])


def statement(kernel: Kernel, number: int) -> str:
    """One value's line, without its body."""
    op, args, dtype, detail = kernel.code.values[number]
    if isinstance(detail, Assembly):
        target = f"%{number}: ({', '.join(map(str, detail.results))}) = " * bool(detail.results)
        return f"{target}{_spelled(detail.instruction)} {_names(kernel, args)}".rstrip()
    if isinstance(detail, Body):
        return f"%{number} = {op} {_names(kernel, args)}"
    own = "" if detail is None or op == "carried" else f" {detail}"
    return f"%{number}: {dtype} = {op}{own} {_names(kernel, args)}".rstrip()


def _lines(kernel: Kernel, body: Body | None, shown: set[Body]) -> Iterator[str]:
    for number in kernel.statements(body):
        op, _, _, inner = kernel.code.values[number]
        if op in ("constant", "result"):
            continue
        if not isinstance(inner, Body):
            yield statement(kernel, number)
            continue
        head = f"{statement(kernel, number)} as ({_names(kernel, inner.parameters)})"
        yield f"{head}, as above" if inner in shown else f"{head}:"
        if inner not in shown:
            shown.add(inner)
            yield from (f"  {line}" for line in _lines(kernel, inner, shown))
            yield f"  yield {_names(kernel, inner.results)}".rstrip()


def _spelled(instruction: Instruction) -> str:
    if isinstance(instruction, Ptx):
        return f'ptx "{instruction.text}"'
    fields = ((it, getattr(instruction, it.name)) for it in dataclasses.fields(instruction))
    given = ", ".join(f"{it.name}={value!r}" for it, value in fields if value != it.default)
    return f"{type(instruction).__name__.lower()}({given})".replace("'", "")


def _names(kernel: Kernel, numbers: Iterable[int]) -> str:
    def name(number: int) -> str:
        op, args, _, detail = kernel.code.values[number]
        if op == "constant":
            return str(kernel.code.known(number))
        return f"%{args[0]}.{detail}" if op == "result" else f"%{number}"

    return " ".join(map(name, numbers))
