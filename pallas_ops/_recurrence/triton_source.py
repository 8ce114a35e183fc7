"""Writes a step as Triton source, from fixed templates and integers alone."""

import functools
import hashlib
import itertools
import linecache
from collections.abc import Iterable
from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice

from .graph import BOOL, Node
from .step import Step
from .triton_loop import sweep

_TEMPLATES = {
    "abs": "tl.abs({0})",
    "add": "{0} + {1}",
    "and": "{0} & {1}",
    "div": "{0} / {1}",
    "eq": "{0} == {1}",
    "exp": "tl.exp({0})",
    "ge": "{0} >= {1}",
    "gt": "{0} > {1}",
    "le": "{0} <= {1}",
    "log": "tl.log({0})",
    "lt": "{0} < {1}",
    "max": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "min": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "mul": "{0} * {1}",
    "ne": "{0} != {1}",
    "neg": "{0} * -1.0",
    "not": "{0} == 0",
    "or": "{0} | {1}",
    "rsqrt": "tl.rsqrt({0})",
    "select_n": "tl.where({0}, {2}, {1})",
    "sqrt": "tl.sqrt({0})",
    "sub": "{0} - {1}",
    "tanh": "libdevice.tanh({0})",
}
_SETTINGS = "SHARED INPUT_SLICES OUTPUT_SLICES PRODUCTS OPERANDS LENGTH BATCH HIDDEN REVERSE TF32 ROWS WIDTH DEPTH RESIDENT STAGES"


@functools.lru_cache(maxsize=256)
def kernel_for(step: Step) -> Any:
    """The cell, and an entry point that hands it to `sweep` with the pointers in tuples."""
    signature = step.signature
    counts = {
        "carry": len(signature.carries),
        "constant": len(signature.constants),
        "input": len(signature.inputs),
        "flag": signature.flags,
        "last": len(step.carries),
        "output": len(step.outputs),
    }
    pointers = [[f"{kind}{i}" for i in range(count)] for kind, count in counts.items()]
    settings = _SETTINGS.split()
    parameters = ["weights", *itertools.chain(*pointers), "scratch"]
    parameters += [f"{name}: tl.constexpr" for name in settings]
    arguments = ["weights", *map(_tuple, pointers), "scratch", "cell", *settings]
    results = [
        _tuple(f"v{i}" for i in each) for each in (step.carries, itertools.chain(*step.outputs))
    ]
    lines = [
        "@triton.jit",
        "def cell(arguments):",
        *(f"    v{i} = {_expression(node)}" for i, node in enumerate(step.nodes)),
        f"    return {', '.join(results)}",
        "@triton.jit",
        f"def recurrence({', '.join(parameters)}):",
        f"    sweep({', '.join(arguments)})",
    ]
    source = "\n".join(lines) + "\n"
    # Triton reads a kernel's source back through `inspect`.
    name = f"recurrence_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    scope = {"__name__": name, "triton": triton, "tl": tl, "libdevice": libdevice, "sweep": sweep}
    exec(compile(source, name, "exec"), scope)
    return scope["recurrence"]


def _expression(node: Node) -> str:
    if node.op == "argument":
        return f"arguments[{node.value}]"
    if node.op == "constant":
        bits = f"tl.full(arguments[0].shape, {node.value}, tl.uint32)"
        return f"{bits} != 0" if node.dtype == BOOL else f"{bits}.to(tl.float32, bitcast=True)"
    if node.op == "convert":
        return f"v{node.args[0]}.to(tl.{node.dtype.name})"
    return _TEMPLATES[node.op].format(*(f"v{i}" for i in node.args))


def _tuple(names: Iterable[str]) -> str:
    return f"({''.join(f'{name}, ' for name in names)})"
