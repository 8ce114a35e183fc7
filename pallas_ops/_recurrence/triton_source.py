"""Writes a step as Triton source, from fixed templates and integers alone."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

from .._core import compat
from .graph import BOOL, INT32, Node
from .step import Step
from .triton_loop import multiply, sweep

_TEMPLATES = {
    "abs": "tl.abs({0})",
    "add": "{0} + {1}",
    "and": "{0} & {1}",
    "cos": "tl.cos({0})",
    "div": "{0} / {1}",
    "eq": "{0} == {1}",
    "exp": "tl.exp({0})",
    "fast_exp2": "tl.exp2({0})",
    "fast_reciprocal": "1 / {0}",
    "ge": "{0} >= {1}",
    "gt": "{0} > {1}",
    "le": "{0} <= {1}",
    "log": "tl.log({0})",
    "lt": "{0} < {1}",
    "max": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "min": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "mul": "{0} * {1}",
    "ne": "{0} != {1}",
    "neg": "{0} * -1",
    "not": "{0} == 0",
    "or": "{0} | {1}",
    "rem": "{0} % {1}",
    "rsqrt": "tl.rsqrt({0})",
    "select_n": "tl.where({0}, {2}, {1})",
    "sin": "tl.sin({0})",
    "sqrt": "tl.sqrt({0})",
    "sub": "{0} - {1}",
    "xor": "{0} ^ {1}",
}
_INTEGER_TEMPLATES = _TEMPLATES | {"div": "{0} // {1}", "not": "{0} ^ -1"}
_SETTINGS = "SHARED", "INPUT_SLICES", "OUTPUT_SLICES", "MATRICES", "SIZES"


@functools.lru_cache(maxsize=256)
def kernel_for(step: Step, has_lengths: bool) -> Any:
    """The cell, and an entry point that hands it to `sweep` with the pointers in tuples."""
    signature = step.signature
    counts = {
        "weights": len(signature.matrices),
        "carry": len(signature.carries),
        "constant": len(signature.constants),
        "input": len(signature.inputs),
        "flag": signature.flags,
        "reverse": 1,
        "lengths": int(has_lengths),
        "last": len(step.carries),
        "output": len(step.outputs),
        "scratch": len(signature.matrices),
    }
    pointers = [[f"{kind}{i}" for i in range(count)] for kind, count in counts.items()]
    parameters = [*itertools.chain(*pointers), *(f"{name}: tl.constexpr" for name in _SETTINGS)]
    arguments = [*map(_tuple, pointers), "cell", *_SETTINGS]
    results = [
        _tuple(f"v{i}" for i in each) for each in (step.carries, itertools.chain(*step.outputs))
    ]
    lines = [
        "@triton.jit",
        "def cell(arguments, held, slots, SIZES: tl.constexpr):",
        *(f"    v{i} = {_expression(step, node)}" for i, node in enumerate(step.nodes)),
        f"    return {', '.join(results)}",
        "@triton.jit",
        f"def recurrence({', '.join(parameters)}):",
        f"    sweep({', '.join(arguments)})",
    ]
    source = "\n".join(lines) + "\n"
    return compat.triton_kernel(source, "recurrence", sweep=sweep, multiply=multiply)


def _expression(step: Step, node: Node) -> str:
    args = [f"v{i}" for i in node.args]
    match node.op:
        case "argument":
            return f"arguments[{node.value}]"
        case "constant":
            bits = f"tl.full(arguments[0].shape, {node.value}, tl.uint32)"
            number = f"{bits}.to(tl.{node.dtype.name}, bitcast=True)"
            return f"{bits} != 0" if node.dtype == BOOL else number
        case "convert":
            return f"{args[0]}.to(tl.{node.dtype.name})"
        case "product":
            i, results = node.value, step.signature.matrices[node.value].results
            return f"multiply(held[{i}], slots[{i}], {_tuple(args)}, {results}, SIZES)"
        case "result":
            return f"{args[0]}[{node.value}]"
    return (_INTEGER_TEMPLATES if node.dtype == INT32 else _TEMPLATES)[node.op].format(*args)


def _tuple(names: Iterable[str]) -> str:
    return f"({''.join(f'{name}, ' for name in names)})"
