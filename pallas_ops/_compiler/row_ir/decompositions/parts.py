"""Dtypes that are held as two arrays: complex numbers, and threefry keys.

A rule here takes the equation and a list of parts for each operand, and gives one for each result.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from . import complex_math, random
from .arrays import broadcast_to, cast, is_complex
from .complex_math import Complex
from .decomposition import result_type

type Parts = Sequence[Array]


def _is_threefry(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jax.dtypes.prng_key) and dtype.name == "key<fry>"


@functools.cache
def part_dtypes(dtype: Any) -> tuple[np.dtype, ...]:
    """The dtype of each array that holds a value of this dtype."""
    if _is_threefry(dtype):
        return (np.dtype(np.uint32),) * 2
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return (np.finfo(dtype).dtype,) * 2
    return (dtype,)


def separate(array: Array) -> list[Array]:
    """Splits an array into its parts, each of the array's shape."""
    if _is_threefry(array.dtype):
        return list(jnp.unstack(jax.random.key_data(array), axis=-1))
    return [lax.real(array), lax.imag(array)] if is_complex(array) else [array]


def join(parts: Parts, dtype: Any) -> Array:
    """The inverse of `separate`."""
    if _is_threefry(dtype):
        return jax.random.wrap_key_data(jnp.stack(parts, -1), impl="threefry2x32")
    return lax.complex(*parts) if len(parts) == 2 else parts[0]


def on_parts(eqn: Any) -> Callable[..., Sequence[Parts]] | None:
    """An equation as a function of parts, if it has a two-part operand or result and a rule."""
    name = eqn.primitive.name
    dtypes = [getattr(var.aval, "dtype", None) for var in (*eqn.invars, *eqn.outvars)]
    if name not in RULES or all(dtype is None or len(part_dtypes(dtype)) == 1 for dtype in dtypes):
        return None
    if name in random.DRAWS and not random.has_short_counters(eqn):
        return None
    if name == "scatter" and eqn.params["update_jaxpr"] is not None:
        return None  # from `.at[].apply`, whose function mixes the parts
    return lambda *operands: [list(parts) for parts in RULES[name](eqn, *operands)]


def _part_dtype(eqn: JaxprEqn) -> np.dtype:
    return part_dtypes(result_type(eqn).dtype)[0]


def _operands_of_part(operands: Sequence[Parts], part: int) -> list[Array]:
    """Picks one part of each operand. Indices and predicates have one, which serves both."""
    return [parts[part] if len(parts) == 2 else parts[0] for parts in operands]


def _part_by_part(eqn: JaxprEqn, *operands: Parts) -> Sequence[Parts]:
    first, second = (
        eqn.primitive.bind(*_operands_of_part(operands, part), **eqn.params) for part in range(2)
    )
    if eqn.primitive.multiple_results:
        return list(zip(first, second, strict=True))
    return [(first, second)]


def _gather(eqn: JaxprEqn, source: Parts, indices: Parts) -> Sequence[Parts]:
    fill = eqn.params["fill_value"]
    fills = [fill, fill]
    if fill is not None and is_complex(result_type(eqn)):
        fills = [complex(fill).real, complex(fill).imag]
    return [
        [
            eqn.primitive.bind(part, *indices, **{**eqn.params, "fill_value": value})
            for part, value in zip(source, fills, strict=True)
        ]
    ]


def _scatter(scatter: Callable[..., Array], eqn: JaxprEqn, *operands: Parts) -> Sequence[Parts]:
    """Scatters each part. It calls `scatter`, as the equation's jaxpr has the two-part dtype."""
    options = {name: eqn.params[name] for name in ("indices_are_sorted", "unique_indices", "mode")}
    numbers = eqn.params["dimension_numbers"]
    return [[scatter(*_operands_of_part(operands, part), numbers, **options) for part in range(2)]]


def _broadcast(eqn: JaxprEqn, parts: Parts) -> list[Array]:
    return [broadcast_to(part, result_type(eqn).shape) for part in parts]


def _as_result_dtype(eqn: JaxprEqn, parts: Parts) -> Parts:
    converted = [cast(part, _part_dtype(eqn)) for part in parts]
    if not is_complex(result_type(eqn)):
        return converted[:1]
    return converted if len(parts) == 2 else [converted[0], lax.full_like(converted[0], 0)]


def _function(function: Callable[..., Complex], eqn: JaxprEqn, *operands: Parts) -> Sequence[Parts]:
    return [function(*(Complex(*_broadcast(eqn, _as_result_dtype(eqn, z))) for z in operands))]


def _compare(join_answers: Callable[..., Array], eqn: JaxprEqn, *operands: Parts) -> list[Parts]:
    return [[join_answers(*_part_by_part(eqn, *operands)[0])]]


def _conjugate(eqn: JaxprEqn, z: Parts) -> Sequence[Parts]:
    return [[z[0], lax.neg(z[1])] if len(z) == 2 else _as_result_dtype(eqn, z)]


def _iota(eqn: JaxprEqn) -> Sequence[Parts]:
    real = eqn.primitive.bind(**{**eqn.params, "dtype": _part_dtype(eqn)})
    return [_as_result_dtype(eqn, [real])]


def _reduce(
    combine: Callable[[Complex, Complex], Complex], identity: float, eqn: JaxprEqn, z: Parts
) -> Sequence[Parts]:
    initial = Complex(*(lax.full((), value, z[0].dtype) for value in (identity, 0)))
    return [lax.reduce(Complex(*z), initial, combine, eqn.params["axes"])]


def _dot_general(eqn: JaxprEqn, left: Parts, right: Parts) -> Sequence[Parts]:
    dtype = _part_dtype(eqn)
    params = {**eqn.params, "preferred_element_type": dtype}

    def product(left_part: int, right_part: int) -> Array:
        operands = cast(left[left_part], dtype), cast(right[right_part], dtype)
        return eqn.primitive.bind(*operands, **params)

    if len(left) == len(right) == 2:
        parts = [product(0, 0) - product(1, 1), product(0, 1) + product(1, 0)]
    else:
        parts = [product(i, j) for i in range(len(left)) for j in range(len(right))]
    return [_as_result_dtype(eqn, parts)]


_TREAT_PARTS_ALIKE = [
    *("add", "add_any", "neg", "reduce_sum", "sub"),
    *("broadcast_in_dim", "reshape", "rev", "squeeze", "transpose"),
    *("concatenate", "pad", "slice", "split", "stack", "unstack"),
    *("dynamic_slice", "dynamic_update_slice", "select_n"),
]

RULES: dict[str, Callable[..., Sequence[Parts]]] = {
    **dict.fromkeys(_TREAT_PARTS_ALIKE, _part_by_part),
    **{name: functools.partial(_function, rule) for name, rule in complex_math.FUNCTIONS.items()},
    **random.RULES,
    "abs": lambda eqn, z: [[complex_math.modulus(Complex(*z))]],
    "complex": lambda eqn, re, im: [_broadcast(eqn, [*re, *im])],
    "conj": _conjugate,
    "convert_element_type": lambda eqn, x: [_as_result_dtype(eqn, x)],
    "dot_general": _dot_general,
    "eq": functools.partial(_compare, lax.bitwise_and),
    "gather": _gather,
    "imag": lambda eqn, z: [z[1:]],
    "iota": _iota,
    "ne": functools.partial(_compare, lax.bitwise_or),
    "real": lambda eqn, z: [z[:1]],
    "reduce_max": functools.partial(_reduce, complex_math.maximum, -np.inf),
    "reduce_min": functools.partial(_reduce, complex_math.minimum, np.inf),
    "reduce_prod": functools.partial(_reduce, complex_math.mul, 1),
    "scatter": functools.partial(_scatter, lax.scatter),
    "scatter-add": functools.partial(_scatter, lax.scatter_add),
    "scatter-sub": functools.partial(_scatter, lax.scatter_sub),
}
