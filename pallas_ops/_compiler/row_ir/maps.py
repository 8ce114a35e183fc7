"""The maps: the elementwise functions that a row program may use."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

BOOL, BFLOAT16, FLOAT32 = np.dtype(bool), np.dtype(jnp.bfloat16), np.dtype("float32")
INT32, INT64 = np.dtype("int32"), np.dtype("int64")
HALVES = (BFLOAT16, np.dtype("float16"))  # only moved, selected and converted
FLOATS = (FLOAT32, np.dtype("float64"))
INTEGERS = tuple(np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64))
DTYPES = (BOOL, *INTEGERS, *HALVES, *FLOATS)
_NUMBERS, _BITS = (*INTEGERS, *FLOATS), (BOOL, *INTEGERS)


class Map(NamedTuple):
    meaning: Callable[..., Any]
    dtypes: tuple[np.dtype, ...]
    instructions: int = 1  # roughly, in float32
    fold: Callable[..., Any] | None = None  # a bit-exact NumPy version, for constant folding
    kind: str = "closed"  # or "comparison", "select" or "cast", which also takes the new dtype

    def accepts(self, operands: Sequence[np.dtype], result: np.dtype) -> bool:
        first = BOOL if self.kind == "select" else operands[-1]
        gives = {"comparison": BOOL, "cast": result}.get(self.kind, operands[-1])
        alike = operands[0] == first and len(set(operands[1:])) < 2
        return alike and operands[-1] in self.dtypes and result == gives


def _shift_right(x: Any, amount: Any) -> Any:
    is_signed = jnp.issubdtype(x.dtype, jnp.signedinteger)
    return (lax.shift_right_arithmetic if is_signed else lax.shift_right_logical)(x, amount)


_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
# Float functions, by their instruction counts.
_FUNCTIONS = {
    2: "floor ceil rsqrt sqrt exp2",
    9: "exp",
    18: "expm1 tanh cosh cbrt logistic",
    24: "log log1p sinh asin acos atan erf",
    36: "sin cos tan atan2 atanh erfc asinh acosh",
    80: "pow lgamma",
}

# These branch on hard arguments, so their calls cannot overlap.
BRANCHING = frozenset({"sin", "cos", "tan", "rem", "lgamma"})

# A program never divides integers by 0, shifts by their width, or converts floats out of range.
MAPS: dict[str, Map] = {
    "add": Map(lax.add, _NUMBERS, 1, np.add),
    "sub": Map(lax.sub, _NUMBERS, 1, np.subtract),
    "mul": Map(lax.mul, _NUMBERS, 1, np.multiply),
    "div": Map(lax.div, _NUMBERS, 8),
    "rem": Map(lax.rem, _NUMBERS, 24),
    "neg": Map(lax.neg, FLOATS, 1, np.negative),
    "abs": Map(lax.abs, FLOATS, 1, np.abs),
    "max": Map(lax.max, _NUMBERS, 1, np.maximum),
    "min": Map(lax.min, _NUMBERS, 1, np.minimum),
    "and": Map(lax.bitwise_and, _BITS, 1, np.bitwise_and),
    "or": Map(lax.bitwise_or, _BITS, 1, np.bitwise_or),
    "xor": Map(lax.bitwise_xor, _BITS, 1, np.bitwise_xor),
    "shift_left": Map(lax.shift_left, INTEGERS, 1, np.left_shift),
    "shift_right": Map(_shift_right, INTEGERS, 1, np.right_shift),
    "clz": Map(lax.clz, (INT32, INT64), 2),
    "population_count": Map(lax.population_count, (INT32, INT64), 2),
    "round_to_even": Map(jnp.rint, FLOATS, 2),
    "round_away": Map(lax.round, FLOATS, 4),
    "is_active": Map(lambda flag: flag, (BOOL,), 0),  # see `_compiler.loop_ir.hints`
    "vote": Map(
        lambda flag: flag, (BOOL,), 2
    ),  # A row beside it may set it. See `_compiler.passes.votes`.
    "select": Map(lax.select, DTYPES, 1, np.where, "select"),
    "convert": Map(lax.convert_element_type, DTYPES, 2, np.asarray, "cast"),
    "bitcast": Map(lax.bitcast_convert_type, DTYPES, 0, np.ndarray.view, "cast"),
    **{
        name: Map(getattr(lax, name), _NUMBERS, 1, fold, "comparison")
        for name, fold in _COMPARISONS.items()
    },
    **{
        name: Map(getattr(lax, name), FLOATS, instructions)
        for instructions, names in _FUNCTIONS.items()
        for name in names.split()
    },
}


@functools.cache
def identity(combiner: str, dtype: np.dtype) -> np.ndarray:
    """The value that a reduction may be padded with."""
    if combiner in ("max", "min"):
        ends = (-np.inf, np.inf) if dtype in FLOATS else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return np.array(ends[combiner == "min"], dtype)
    zero = np.zeros((), dtype)
    return np.array(~zero if combiner == "and" else zero + (combiner == "mul"), dtype)
