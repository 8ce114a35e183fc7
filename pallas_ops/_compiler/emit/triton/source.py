"""Writes a thread program as Triton source. Value n is `v{n}`.

Triton takes every value for a scalar, though it differs from thread to thread. That is safe since
all memory accesses are inline PTX, and it leaves Triton no layouts to infer.
"""

from collections.abc import Iterable, Iterator

from pallas_ops._compiler.kernel_ir.code import Body, Kernel
from pallas_ops._compiler.row_ir.maps import INT32
from pallas_ops._runtime.triton_calls import PLAIN_KERNEL, SHARED_MEMORY

from .expressions import assembly, expression

# A longer kernel skips LLVM's SLP vectoriser, which can take most of a minute on 3,000 statements.
_MOST_VECTORISED = 1000  # statements


def write(kernel: Kernel, arrays: int) -> str:
    writer = _Writer(kernel)
    lines = writer.lines(None)
    if writer.inlined_length(None) > _MOST_VECTORISED:
        lines.insert(0, "unvectorised()")
    entry = _function(PLAIN_KERNEL, (f"P{i}" for i in range(arrays)), lines)
    return "\n".join([*writer.definitions, *entry, ""])


class _Writer:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.values = kernel, kernel.code.values
        self.definitions: list[str] = []
        self._functions: dict[Body, tuple[str, list[int]]] = {}  # with what each captures

    def lines(self, body: Body | None) -> list[str]:
        return [line for number in self.kernel.statements(body) for line in self._lines(number)]

    def inlined_length(self, body: Body | None) -> int:
        details = [self.values[number].detail for number in self.kernel.statements(body)]
        return len(details) + sum(self.inlined_length(it) for it in details if isinstance(it, Body))

    def _lines(self, number: int) -> Iterator[str]:
        value = self.values[number]
        is_effect = value.op == "assembly" and value.detail.effect is not None
        if is_effect and value.detail.is_collective:
            yield "together()"
        if value.op == "branch":
            yield from self._branch(number)
        elif value.op in ("loop", "repeat"):
            yield from self._loop(number)
        else:
            yield f"v{number} = {self._expression(number)}"

    def _branch(self, number: int) -> Iterator[str]:
        (flag, *args), body = self.values[number].args, self.values[number].detail
        operands, otherwise = args[: len(body.parameters)], args[len(body.parameters) :]
        results = f"({''.join(f'v{number}_{i}, ' for i in range(len(otherwise)))})"
        yield from (f"{results} = {_names(otherwise)}", f"if v{flag}:")
        yield f"    {_names(body.parameters)} = {_names(operands)}"
        yield from _indented(self.lines(body))
        yield from (f"    {results} = {_names(body.results)}", f"v{number} = {results}")

    def _loop(self, number: int) -> Iterator[str]:
        value = self.values[number]
        if value.op == "loop":
            (turn, *carried), (start, stop, *init) = value.detail.parameters, value.args
            head = f"for v{turn} in tl.range(v{start}, v{stop}):"
        else:
            carried, init = value.detail.parameters, list(value.args)
            head = f"while v{carried[0]}:"
        yield from (f"{_names(carried)} = {_names(init)}", head)
        yield from _indented(self.lines(value.detail))
        yield f"    {_names(carried)} = {_names(value.detail.results)}"
        yield f"v{number} = {_names(carried)}"

    def _expression(self, number: int) -> str:
        value = self.values[number]
        args = [f"v{each}" for each in value.args]
        match value.op:
            case "thread":
                return f"{assembly('mov.u32 $0, %tid.x;', [INT32])}[0]"
            case "shared":
                return f"{assembly(SHARED_MEMORY.format(self.kernel.shared_bytes), [INT32])}[0]"
            case "cluster":
                return f"tl.program_id(0) // {self.kernel.blocks}"
            case "rank":
                return f"tl.program_id(0) % {self.kernel.blocks}"
            case "pointer":
                return f"P{value.detail}.to(tl.int64, bitcast=True)"
            case "assembly":
                _, results, effect = value.detail
                typed = [
                    (name, self.values[each].dtype)
                    for name, each in zip(args, value.args, strict=True)
                ]
                return assembly(value.detail.text, results, typed, is_pure=effect is None)
            case "result":
                return f"{args[0]}[{value.detail}]"
            case "call":
                name, captured = self._function_of(value.detail)
                return f"{name}{_names([*value.args, *captured])}"
        return expression(value, args)

    def _function_of(self, body: Body) -> tuple[str, list[int]]:
        """Outlines a body, so that Triton parses it once. Returns its name and its captures."""
        if body not in self._functions:
            name, captured = f"f{len(self._functions)}", sorted(self._captured(body))
            self._functions[body] = name, captured
            lines = [*self.lines(body), f"return {_names(body.results)}"]
            parameters = (f"v{each}" for each in (*body.parameters, *captured))
            self.definitions += _function(name, parameters, lines)
        return self._functions[body]

    def _captured(self, body: Body) -> set[int]:
        read = set(body.results)
        for value in map(self.values.__getitem__, self.kernel.statements(body)):
            read.update(value.args)
            read.update(self._captured(value.detail) if isinstance(value.detail, Body) else ())
        return read - set(body.statements)


def _function(name: str, parameters: Iterable[str], lines: Iterable[str]) -> list[str]:
    return ["@triton.jit", f"def {name}({', '.join(parameters)}):", *_indented(lines)]


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _names(numbers: Iterable[int]) -> str:
    return f"({''.join(f'v{number}, ' for number in numbers)})"
