"""Translates each scalar operation to Triton source, from fixed templates and numbers alone."""

import re
from collections.abc import Sequence

import numpy as np

from pallas_ops._compiler.kernel_ir.scalars import Scalar
from pallas_ops._compiler.row_ir.maps import BOOL, FLOAT32, INT32, INT64, INTEGERS, MAPS

_OPERATORS = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
    **{"shift_left": "<<", "shift_right": ">>"},
}
# By default a map is the libdevice function of the same name, which XLA also calls.
_TEMPLATES = {name: f"libdevice.{name}({{all}})" for name in MAPS} | {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _OPERATORS.items()},
    "rem": "libdevice.fmod({all})",
    "neg": "{0} * -1.0",
    "abs": "tl.abs({0})",
    "max": "tl.maximum({all}, propagate_nan=tl.PropagateNan.ALL)",
    "min": "tl.minimum({all}, propagate_nan=tl.PropagateNan.ALL)",
    "clz": "libdevice.clz({0}).to({dtype})",
    "population_count": "libdevice.popc({0}).to({dtype})",
    "round_to_even": "libdevice.rint({0})",
    "round_away": "libdevice.round({0})",
    "select": "tl.where({all})",
    "convert": "{0}.to({dtype})",
    "bitcast": "{0}.to({dtype}, bitcast=True)",
    "lone_add": "libdevice.add_rn({all})",
}
_ON_INTEGERS = {
    "div": "{0} // {1}",
    "rem": "{0} % {1}",
    "max": "tl.maximum({all})",
    "min": "tl.minimum({all})",
}
_CONSTRAINTS = {BOOL: "b", INT32: "r", INT64: "l", FLOAT32: "f"}


def expression(value: Scalar, args: list[str]) -> str:
    if value.op == "constant":
        return _constant(value)
    template = (value.dtype in INTEGERS and _ON_INTEGERS.get(value.op)) or _TEMPLATES[value.op]
    return template.format(*args, all=", ".join(args), dtype=_dtype(value.dtype))


def _constant(value: Scalar) -> str:
    number, width = int.from_bytes(value.detail, "little"), 8 * len(value.detail)
    bits = f"tl.full((), {number}, tl.uint{width})"
    return (
        f"{bits} != 0" if value.dtype == BOOL else f"{bits}.to({_dtype(value.dtype)}, bitcast=True)"
    )


def _dtype(dtype: np.dtype) -> str:
    return f"tl.{dtype.name}"


def assembly(
    text: str,
    results: Sequence[np.dtype],
    args: Sequence[tuple[str, np.dtype]] = (),
    is_pure: bool = True,
) -> str:
    """The source of an inline PTX expression, whose value is a tuple of its results."""
    if not results:  # Triton requires at least one result.
        text, results = re.sub(r"\$(\d+)", lambda found: f"${int(found[1]) + 1}", text), [INT32]
    constraints = [f"={_CONSTRAINTS[dtype]}" for dtype in results]
    constraints += [_CONSTRAINTS[dtype] for _, dtype in args]
    names, dtypes = ", ".join(name for name, _ in args), ", ".join(map(_dtype, results))
    arguments = f'"{text}", "{",".join(constraints)}", [{names}], ({dtypes},), {is_pure}, 1'
    return f"tl.inline_asm_elementwise({arguments})"
