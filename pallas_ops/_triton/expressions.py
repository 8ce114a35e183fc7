"""Each scalar operation as Triton source, from fixed templates and numbers alone."""

import numpy as np

from .._rows.maps import BOOL, INTEGERS, MAPS
from .._rows.scalars import Scalar

_OPERATORS = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
    **{"shift_left": "<<", "shift_right": ">>"},
}
# The others are libdevice's functions of the same name, which XLA also calls.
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
    "lane": "lane",
}
_ON_INTEGERS = {
    "div": "{0} // {1}",
    "rem": "{0} % {1}",
    "max": "tl.maximum({all})",
    "min": "tl.minimum({all})",
}


def expression(value: Scalar, args: list[str], threads: int) -> str:
    if value.op == "constant":
        return _constant(value, threads)
    template = (value.dtype in INTEGERS and _ON_INTEGERS.get(value.op)) or _TEMPLATES[value.op]
    return template.format(*args, all=", ".join(args), dtype=_dtype(value.dtype))


def _constant(value: Scalar, threads: int) -> str:
    number, width = int.from_bytes(value.detail, "little"), 8 * len(value.detail)
    bits = f"tl.full(({threads},), {number}, tl.uint{width})"
    return (
        f"{bits} != 0" if value.dtype == BOOL else f"{bits}.to({_dtype(value.dtype)}, bitcast=True)"
    )


def _dtype(dtype: np.dtype) -> str:
    return f"tl.{dtype.name}"


def assembly(text: str, *args: str) -> str:
    """Inline PTX on 32-bit words. Triton's own exchanges would each take two barriers."""
    constraints, operands = ",".join(["=r", *"r" * len(args)]), ", ".join(args)
    return f'tl.inline_asm_elementwise("{text}", "{constraints}", [{operands}], tl.int32, False, 1)'
