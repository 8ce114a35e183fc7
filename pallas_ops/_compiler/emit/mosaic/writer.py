"""Writes a thread program into the body of a Mosaic kernel, as MLIR."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import scf

from pallas_ops._compiler.kernel_ir.code import Body, Kernel
from pallas_ops._compiler.row_ir.maps import INT32
from pallas_ops._runtime.mosaic import utils

from .operations import constant, operation, type_of


class Specials(NamedTuple):
    """The values that a thread gets from its launch."""

    cluster: ir.Value
    rank: ir.Value
    pointers: Sequence[ir.Value]
    shared: ir.Value


def write(kernel: Kernel, specials: Specials) -> None:
    _Writer(kernel, specials).run(None, ())


class _Writer:
    def __init__(self, kernel: Kernel, specials: Specials) -> None:
        self.kernel, self.specials, self.values = kernel, specials, kernel.code.values
        self.known: dict[int, Any] = {}

    def run(self, body: Body | None, args: Sequence[ir.Value]) -> list[ir.Value]:
        self.known.update(zip(body.parameters if body else (), args, strict=True))
        for number in self.kernel.statements(body):
            self.known[number] = self._value(number)
        return [self.known[number] for number in (body.results if body else ())]

    def _value(self, number: int) -> Any:
        value = self.values[number]
        args = [self.known[each] for each in value.args]
        match value.op:
            case "thread":
                return utils.inline_ptx("mov.u32 $0, %tid.x;", result_types=type_of(INT32))
            case "cluster" | "rank" | "shared":
                return getattr(self.specials, value.op)
            case "pointer":
                return self.specials.pointers[value.detail]
            case "constant":
                return constant(self.kernel.code.known(number), value.dtype)
            case "assembly":
                _, results, effect = value.detail
                return utils.inline_ptx(
                    value.detail.text,
                    *args,
                    result_types=list(map(type_of, results)),
                    has_side_effects=effect is not None,
                    convergent=value.detail.is_collective,
                )
            case "result":
                return args[0][value.detail]
            case "call":
                return self.run(value.detail, args)
            case "loop":
                loop = scf.ForOp(args[0], args[1], constant(1, INT32), args[2:])
                with ir.InsertionPoint(loop.body):
                    scf.yield_(self.run(value.detail, list(loop.body.arguments)))
                return loop.results
            case "branch":
                count = 1 + len(value.detail.parameters)
                branch = scf.IfOp(args[0], [each.type for each in args[count:]], has_else=True)
                with ir.InsertionPoint(branch.then_block):
                    scf.yield_(self.run(value.detail, args[1:count]))
                with ir.InsertionPoint(branch.else_block):
                    scf.yield_(args[count:])
                return branch.results
            case "repeat":
                types = [each.type for each in args]
                loop = scf.WhileOp(types, args)
                with ir.InsertionPoint(test := loop.before.blocks.append(*types)):
                    scf.condition(test.arguments[0], list(test.arguments))
                with ir.InsertionPoint(turn := loop.after.blocks.append(*types)):
                    scf.yield_(self.run(value.detail, list(turn.arguments)))
                return loop.results
        return operation(value.op, args, self.values[value.args[-1]].dtype, value.dtype)
