"""Array helpers that trace sooner than their namesakes in `jnp`, and to fewer operations."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike


def is_complex(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.complexfloating)


def is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def width(dtype: DTypeLike) -> int:
    return 8 * np.dtype(dtype).itemsize


def cast(x: Array, dtype: DTypeLike) -> Array:
    return x if x.dtype == dtype else lax.convert_element_type(x, dtype)


def widen(x: Array) -> Array:
    """Converts narrow floats to float32, and returns anything else as it is."""
    return cast(x, np.float32) if is_float(x) and width(x.dtype) < 32 else x


def as_unsigned(x: Array) -> Array:
    return lax.bitcast_convert_type(x, np.dtype(f"uint{width(x.dtype)}"))


def as_signed(x: Array) -> Array:
    return lax.bitcast_convert_type(x, np.dtype(f"int{width(x.dtype)}"))


def where(condition: Array, chosen: Any, other: Any) -> Array:
    """A select between arrays of one shape, either of which may be a Python number."""
    if isinstance(chosen, int | float):
        chosen = lax.full_like(other, chosen)
    elif isinstance(other, int | float):
        other = lax.full_like(chosen, other)
    return lax.select(condition, chosen, other)


def copysign(magnitude: Array, sign: Array) -> Array:
    """`magnitude`, which is not negative, with the sign bit of `sign`."""
    return lax.select(as_signed(sign) < 0, lax.neg(magnitude), magnitude)


def horner(x: Array, coefficients: Sequence[Any]) -> Array:
    """Evaluates a polynomial of degree one or more, given from its constant term up."""
    return functools.reduce(lambda total, term: total * x + term, reversed(coefficients))


def broadcast_to(x: Array, shape: Sequence[int]) -> Array:
    """Broadcasts a scalar, or an array whose axes are the first of `shape`."""
    if x.shape == tuple(shape):
        return x
    return lax.broadcast_in_dim(x, shape, range(x.ndim))


def broadcast_together(*arrays: Array) -> list[Array]:
    shape = lax.broadcast_shapes(*(x.shape for x in arrays))
    return [broadcast_to(x, shape) for x in arrays]


def repeated(x: Array, axis: int, size: int) -> Array:
    """Repeats `x` along a new axis."""
    axis %= x.ndim + 1
    shape = (*x.shape[:axis], size, *x.shape[axis:])
    return lax.broadcast_in_dim(x, shape, [kept for kept in range(len(shape)) if kept != axis])


def positions(x: Array, axis: int, dtype: DTypeLike = np.int32) -> Array:
    """The index of each element along an axis."""
    return lax.broadcasted_iota(dtype, x.shape, axis % x.ndim)


def sliced(x: Array, axis: int, start: int, stop: int | None = None, stride: int = 1) -> Array:
    axis %= x.ndim
    if (start, stride) == (0, 1) and stop in (None, x.shape[axis]):
        return x
    return lax.slice_in_dim(x, start, stop, stride, axis)


def at(x: Array, axis: int, index: int) -> Array:
    return lax.index_in_dim(x, index, axis % x.ndim, keepdims=False)


def pad(x: Array, axis: int, before: int, after: int, between: int = 0, fill: Any = 0) -> Array:
    if not (before or after or between):
        return x
    config = [(0, 0, 0)] * x.ndim
    config[axis] = (before, after, between)
    return lax.pad(x, lax.full((), fill, x.dtype), config)


def elementwise(function: Callable[..., Array]) -> Callable[..., Array]:
    """Wraps a function so that its operands have one shape, with narrow floats as float32."""

    def expand(*operands: Array, accuracy: object = None, **params: Any) -> Array:
        result = function(*broadcast_together(*map(widen, operands)), **params)
        return cast(result, operands[0].dtype)

    return expand
