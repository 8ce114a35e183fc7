"""Elementwise primitives as maps, with XLA's results where the hardware's are undefined."""

from collections.abc import Callable

import numpy as np
from jax import lax

from pallas_ops._compiler.loop_ir.ops import Op, dtype_of, shape_of

from .builder import Builder
from .ir import Node
from .maps import BOOL, FLOATS, INT32, INTEGERS, MAPS
from .rule import Rule, Signature, Site

type NodeFunction = Callable[..., Node]


def _signature(op: Op) -> Signature:
    operands = [range(len(shape_of(each))) for each in op.invars]
    return Signature(operands, [range(len(shape_of(each))) for each in op.outvars])


def is_aligned(op: Op) -> bool:
    """Whether `op` is elementwise and not empty, with operands scalar or of its result's shape."""
    if op.name not in RULES:
        return False
    shape = shape_of(op.outvars[0])
    shapes = set(map(shape_of, op.invars))
    return shape in shapes and shapes <= {shape, ()} and 0 not in shape


def combine(b: Builder, name: str, *args: Node) -> Node:
    """Applies a map to any dtype, including booleans and 16-bit floats."""
    if args[0].dtype == BOOL:
        name = ON_BOOLEANS.get(name, name)
    if args[0].dtype == BOOL and MAPS[name].kind == "comparison":
        args = tuple(b.convert(each, INT32) for each in args)
    result = b.map(name, *map(b.widened, args))
    return result if result.dtype == BOOL else b.convert(result, args[0].dtype)


ON_BOOLEANS = {"max": "or", "min": "and", "add": "or", "mul": "and"}


def cast(b: Builder, x: Node, dtype: np.dtype) -> Node:
    """Converts as XLA does: a float saturates to an integer's range, and NaN becomes 0."""
    if dtype not in INTEGERS or x.dtype in (BOOL, *INTEGERS):
        return b.convert(x, dtype)
    x, ends = b.widened(x), np.iinfo(dtype)
    too_high, too_low = b.map("ge", x, float(ends.max + 1)), b.map("le", x, float(ends.min))
    inside = b.map("and", b.map("lt", x, float(ends.max + 1)), b.map("gt", x, float(ends.min)))
    result = b.convert(b.map("select", inside, x, 0), dtype)
    result = b.map("select", too_high, b.constant(ends.max, dtype), result)
    return b.map("select", too_low, b.constant(ends.min, dtype), result)


def _view(b: Builder, x: Node, kind: str) -> Node:
    """The same bits as an "int" or a "uint"."""
    dtype = np.dtype(f"{kind}{8 * x.dtype.itemsize}")
    return b.convert(x, dtype) if x.dtype in INTEGERS else b.map("bitcast", x, dtype=dtype)


def _has_exact_inverse(values: np.ndarray) -> bool:
    fractions, exponents = np.frexp(values)
    return bool(((abs(fractions) == 0.5) & (abs(exponents) < 100)).all())


def _divide(name: str) -> NodeFunction:
    def divide(b: Builder, x: Node, y: Node) -> Node:
        if x.dtype in FLOATS:
            if name == "div" and y.op == "constant" and _has_exact_inverse(y.detail):
                return b.map("mul", x, b.constant(1 / y.detail, x.dtype))
            return b.map(name, x, y)
        by_zero = unsafe = b.map("eq", y, 0)
        if x.dtype.kind == "i":  # the least integer over -1 overflows
            overflows = b.map("and", b.map("eq", y, -1), b.map("eq", x, np.iinfo(x.dtype).min))
            unsafe = b.map("or", by_zero, overflows)
        result = b.map(name, x, b.map("select", unsafe, b.constant(1, x.dtype), y))
        return b.map("select", by_zero, b.constant(-1, x.dtype) if name == "div" else x, result)

    return divide


def _shift(name: str, kind: str) -> NodeFunction:
    def shift(b: Builder, x: Node, amount: Node) -> Node:
        bits, amount = 8 * x.dtype.itemsize, _view(b, amount, "uint")
        shifted = b.map(name, _view(b, x, kind), _view(b, b.map("min", amount, bits - 1), kind))
        if kind == "uint":
            shifted = b.map("select", b.map("lt", amount, bits), shifted, 0)
        return b.convert(shifted, x.dtype)

    return shift


def _count_bits(name: str) -> NodeFunction:
    def count(b: Builder, x: Node) -> Node:
        wide = np.dtype("int64") if x.dtype.itemsize == 8 else INT32
        found = b.map(name, b.convert(_view(b, x, "uint"), wide))
        padding = 8 * (wide.itemsize - x.dtype.itemsize) * (name == "clz")
        return b.convert(b.map("sub", found, padding), x.dtype)

    return count


def _neg(b: Builder, x: Node) -> Node:
    return b.map("neg", x) if x.dtype in FLOATS else b.map("sub", b.constant(0, x.dtype), x)


def _abs(b: Builder, x: Node) -> Node:
    if x.dtype in FLOATS:
        return b.map("abs", x)
    return b.map("select", b.map("lt", x, 0), _neg(b, x), x)


def _sign(b: Builder, x: Node) -> Node:
    below = b.map("select", b.map("lt", x, 0), b.constant(-1, x.dtype), x)
    return b.map("select", b.map("gt", x, 0), b.constant(1, x.dtype), below)


def _select_n(b: Builder, site: Site) -> Node:
    which, result, *cases = site.args
    for number, case in enumerate(cases, 1):
        is_taken = which if which.dtype == BOOL else b.map("ge", which, number)
        result = b.map("select", is_taken, case, result)
    return b.broadcast(result, site.shape)


def _round(b: Builder, site: Site) -> Node:
    to_even = site.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
    return combine(b, "round_to_even" if to_even else "round_away", *site.args)


def _as_declared(b: Builder, site: Site) -> list[Node]:
    """Narrows widened operands to their declared dtypes, for functions that read the bits."""
    return [b.convert(x, dtype_of(var)) for x, var in zip(site.args, site.op.invars, strict=True)]


def _bitcast(b: Builder, site: Site) -> Node:
    (x,), dtype = _as_declared(b, site), dtype_of(site.op.outvars[0])
    return b.convert(x if x.dtype == dtype else b.map("bitcast", x, dtype=dtype), site.dtype)


def _nextafter(b: Builder, site: Site) -> Node:
    x, y = _as_declared(b, site)
    bits, start, goal = _view(b, x, "int"), b.widened(x), b.widened(y)
    inward = b.map("xor", b.map("lt", start, goal), b.map("gt", start, 0))
    moved = b.map("select", inward, b.map("sub", bits, 1), b.map("add", bits, 1))
    least = b.map("or", b.map("and", _view(b, y, "int"), np.iinfo(bits.dtype).min), 1)
    moved = b.map("bitcast", b.map("select", b.map("eq", start, 0), least, moved), dtype=x.dtype)
    differ = b.map("or", b.map("lt", start, goal), b.map("gt", start, goal))
    still = b.map("select", b.map("eq", start, start), y, x)
    return b.convert(b.map("select", differ, moved, still), site.dtype)


def _rule(function: NodeFunction, **linear: slice) -> Rule:
    """The rule of an elementwise function, which computes 16-bit floats in float32."""

    def build(b: Builder, site: Site) -> Node:
        return b.convert(function(b, *map(b.widened, site.args)), site.dtype)

    return Rule(_signature, build, **linear)  # type: ignore[arg-type]


def _plain(name: str, **linear: slice) -> Rule:
    return _rule(lambda b, *args: combine(b, name, *args), **linear)


_ALL = slice(None)
_AS_THEY_ARE = MAPS.keys() - {
    *("shift_right", "round_to_even", "round_away", "select", "convert", "bitcast"),
    *("is_active", "vote"),
}

RULES: dict[str, Rule] = {name: _plain(name) for name in _AS_THEY_ARE} | {
    "add": _plain("add", adds=_ALL),
    "add_any": _plain("add", adds=_ALL),
    "sub": _plain("sub", adds=_ALL),
    "mul": Rule(
        _signature,
        lambda b, site: combine(b, "mul", *(b.convert(each, site.dtype) for each in site.args)),
        scales=_ALL,
    ),
    "div": _rule(_divide("div"), scales=slice(1)),
    "rem": _rule(_divide("rem")),
    "neg": _rule(_neg, adds=_ALL),
    "abs": _rule(_abs),
    "sign": _rule(_sign),
    "not": _rule(lambda b, x: b.map("xor", x, ~np.zeros((), x.dtype))),
    "shift_left": _rule(_shift("shift_left", "uint")),
    "shift_right_logical": _rule(_shift("shift_right", "uint")),
    "shift_right_arithmetic": _rule(_shift("shift_right", "int")),
    "clz": _rule(_count_bits("clz")),
    "population_count": _rule(_count_bits("population_count")),
    "clamp": _rule(lambda b, low, x, high: combine(b, "min", combine(b, "max", x, low), high)),
    "is_finite": _rule(lambda b, x: b.map("lt", b.map("abs", x), np.inf)),
    "pallas_ops_active": _plain("is_active"),
    "round": Rule(_signature, _round),
    "nextafter": Rule(_signature, _nextafter),
    "select_n": Rule(_signature, _select_n, adds=slice(1, None)),
    "convert_element_type": Rule(
        _signature, lambda b, site: cast(b, site.args[0], site.dtype), adds=_ALL
    ),
    "bitcast_convert_type": Rule(_signature, _bitcast),
}
