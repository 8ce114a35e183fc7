"""Convolutions and pooling with small windows, as shifted slices.

A tap is one position in the window. Its slice holds what it reads for every output.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive

from .arrays import cast, is_complex, is_float, pad, sliced, where, widen
from .decomposition import Decomposition, operand_type, result_type
from .reductions import combine_arrays

MAX_TAPS = 64


class Slide(NamedTuple):
    """How a window slides along one axis."""

    axis: int
    size: int
    stride: int
    padding: tuple[int, int]
    input_dilation: int
    dilation: int

    def padded(self, x: Array, fill: Any) -> Array:
        return pad(x, self.axis, *self.padding, self.input_dilation - 1, fill)

    def output_count(self, padded: Array) -> int:
        reach = (self.size - 1) * self.dilation + 1
        return (padded.shape[self.axis] - reach) // self.stride + 1

    def tap(self, padded: Array, index: int) -> Array:
        start = index * self.dilation
        last = start + (self.output_count(padded) - 1) * self.stride
        return sliced(padded, self.axis, start, last + 1, self.stride)

    def contents(self, padded: Array, output: int) -> Array:
        """What all the taps read for one output."""
        start = output * self.stride
        last = start + (self.size - 1) * self.dilation
        return sliced(padded, self.axis, start, last + 1, self.dilation)


def _windows(
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    base_dilation: Sequence[int] | None = None,
    window_dilation: Sequence[int] | None = None,
    first_axis: int = 0,
) -> list[Slide]:
    ones = [1] * len(padding)
    dilations = (base_dilation or ones, window_dilation or ones)
    settings = zip(window_dimensions, window_strides, padding, *dilations, strict=True)
    return [Slide(axis, *setting) for axis, setting in enumerate(settings, first_axis)]


def _tap_indices(windows: Sequence[Slide]) -> Iterator[tuple[int, ...]]:
    return itertools.product(*(range(window.size) for window in windows))


def _taps(x: Array, windows: Sequence[Slide], fill: Any) -> list[Array]:
    """The slices of all taps, in the order of `_tap_indices`."""
    for window in windows:
        x = window.padded(x, fill)
    taps = [x]
    for window in windows:
        taps = [window.tap(tap, index) for tap in taps for index in range(window.size)]
    return taps


def _extreme(x: Array, largest: bool) -> Any:
    if x.dtype == bool:
        return largest
    if is_float(x) or is_complex(x):
        return np.inf if largest else -np.inf
    return np.array(jnp.iinfo(x.dtype).max if largest else jnp.iinfo(x.dtype).min, x.dtype)


def pool(combine: Callable[[Array, Array], Array], x: Array, **settings: Any) -> Array:
    """Pools one axis after another, so that neighbouring windows share their partial results."""
    pooled = widen(x) if combine is lax.add else x
    identity = 0 if combine is lax.add else _extreme(x, largest=combine is lax.min)
    for window in _windows(**settings):
        pooled = functools.reduce(combine, _taps(pooled, [window], identity))
    return cast(pooled, x.dtype)


def reduce_window(
    *operands: Array, jaxpr: Any, consts: Sequence[Any], **settings: Any
) -> Sequence[Array]:
    count, windows = len(operands) // 2, _windows(**settings)
    arrays, initial = operands[:count], operands[count:]
    taps = [_taps(x, windows, fill) for x, fill in zip(arrays, initial, strict=True)]
    start: Sequence[Array] = [lax.broadcast(value, taps[0][0].shape) for value in initial]
    combine = functools.partial(combine_arrays, ClosedJaxpr(jaxpr, consts))
    return functools.reduce(combine, zip(*taps, strict=True), start)


def _at_winner(
    x: Array, windows: Sequence[Slide], keeps: Primitive, payloads: Sequence[Array]
) -> Array:
    """The payload of the tap that reads each window's maximum or minimum."""
    best, *taps = _taps(x, windows, _extreme(x, largest=keeps is lax.le_p))
    chosen = payloads[0]
    for tap, payload in zip(taps, payloads[1:], strict=True):
        kept = keeps.bind(best, tap)
        best, chosen = lax.select(kept, best, tap), lax.select(kept, chosen, payload)
    return chosen


def select_and_gather_add(
    tangents: Array, x: Array, *, select_prim: Primitive, **settings: Any
) -> Array:
    """The tangent of max or min pooling."""
    windows = _windows(**settings)
    return _at_winner(x, windows, select_prim, _taps(tangents, windows, 0))


def select_and_scatter_add(
    cotangents: Array, x: Array, *, select_prim: Primitive, **settings: Any
) -> Array:
    """The cotangent of max or min pooling."""
    windows = _windows(**settings)
    taps = list(_tap_indices(windows))
    numbers = [lax.full(cotangents.shape, number, np.int32) for number in range(len(taps))]
    winner = _at_winner(x, windows, select_prim, numbers)
    shares = []
    for number, tap in enumerate(taps):
        share = where(winner == number, widen(cotangents), 0)
        for window, index in zip(windows, tap, strict=True):
            before = index - window.padding[0]
            covered = (share.shape[window.axis] - 1) * window.stride + 1
            after = x.shape[window.axis] - before - covered
            share = pad(share, window.axis, before, after, window.stride - 1)
        shares.append(share)
    return cast(functools.reduce(lax.add, shares), x.dtype)


def _patches(x: Array, windows: Sequence[Slide]) -> Array:
    """Replaces each window's axis by its outputs, and appends an axis for its taps."""
    for window in windows:
        x = window.padded(x, 0)
        outputs = window.output_count(x)
        if window.size <= outputs:
            x = jnp.stack([window.tap(x, index) for index in range(window.size)], -1)
        else:  # as in the gradient of a kernel, which has a long window and few outputs
            x = jnp.stack([window.contents(x, output) for output in range(outputs)], -1)
            x = jnp.swapaxes(x, window.axis, -1)
    return x


def _split_groups(x: Array, axis: int, groups: int) -> Array:
    return lax.reshape(x, (*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]))


def convolve(
    x: Array,
    kernel: Array,
    *,
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    precision: Any,
    preferred_element_type: Any,
    **_: Any,
) -> Array:
    x = lax.transpose(x, dimension_numbers.lhs_spec)  # batch, inputs, space
    kernel = lax.transpose(kernel, dimension_numbers.rhs_spec)  # outputs, inputs, taps
    rank = x.ndim - 2
    settings = (kernel.shape[2:], window_strides, padding, lhs_dilation, rhs_dilation)
    x = _patches(x, _windows(*settings, first_axis=2))
    groups = feature_group_count * batch_group_count  # at most one of them is above 1
    group_axes: tuple[list[int], list[int]] = ([], [])
    if groups > 1:
        axis = 1 if feature_group_count > 1 else 0
        x, kernel = _split_groups(x, axis, groups), _split_groups(kernel, 0, groups)
        group_axes = ([axis], [0])
    inputs = 2 if groups > 1 else 1
    summed = ([inputs, *range(x.ndim - rank, x.ndim)], list(range(inputs, kernel.ndim)))
    y = lax.dot_general(
        x, kernel, (summed, group_axes), precision, preferred_element_type=preferred_element_type
    )
    if groups > 1:
        y = jnp.moveaxis(y, 0, -2)
        y = lax.reshape(y, (*y.shape[:-2], kernel.shape[0] * kernel.shape[1]))
    # Now the axes are batch, space, outputs.
    batch, outputs, *space = dimension_numbers.out_spec
    return lax.transpose(y, np.argsort([batch, *space, outputs]).tolist())


def _why_too_large(taps: int) -> str | None:
    return f"has a window of more than {MAX_TAPS} elements" if taps > MAX_TAPS else None


def _why_pool_too_large(eqn: JaxprEqn) -> str | None:
    return _why_too_large(math.prod(eqn.params["window_dimensions"]))


def _why_convolution_too_large(eqn: JaxprEqn) -> str | None:
    numbers = eqn.params["dimension_numbers"]
    taps = [operand_type(eqn, 1).shape[axis] for axis in numbers.rhs_spec[2:]]
    outputs = [result_type(eqn).shape[axis] for axis in numbers.out_spec[2:]]
    return _why_too_large(math.prod(map(min, taps, outputs)))


def _pooling(expand: Callable[..., Any]) -> Decomposition:
    return Decomposition(expand, why_too_large=_why_pool_too_large)


RULES = {
    "conv_general_dilated": Decomposition(
        convolve, why_too_large=_why_convolution_too_large, is_better_in_xla=lambda eqn: True
    ),
    "reduce_window": _pooling(reduce_window),
    "reduce_window_max": _pooling(functools.partial(pool, lax.max)),
    "reduce_window_min": _pooling(functools.partial(pool, lax.min)),
    "reduce_window_sum": _pooling(functools.partial(pool, lax.add)),
    "select_and_gather_add": _pooling(select_and_gather_add),
    "select_and_scatter_add": _pooling(select_and_scatter_add),
}
