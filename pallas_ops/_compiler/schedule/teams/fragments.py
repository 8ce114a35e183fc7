"""The layout of matrices in a team with tensor cores, and reductions in that layout.

A matrix is cut into *fragments* of 16 rows by 8 columns, which are dealt out to the warps. A warp
holds each in four scalars, in the order in which tensor cores take and give them. So a layer's
result goes through its activation, and into the next layer, without leaving its lanes.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pallas_ops._compiler.kernel_ir.lanes import NOWHERE, Codes, Lanes, in_lanes, uniform
from pallas_ops._compiler.row_ir.ir import Reduction, Shape
from pallas_ops._compiler.row_ir.maps import identity
from pallas_ops._runtime.device import WARP
from pallas_ops._runtime.sizes import ceil_div, next_power_of_2

HEIGHT, WIDTH = 16, 8
_COLUMN_BITS, _ROW_BITS = (1, 2), (4, 8, 16)  # of a lane's number


class Deal(NamedTuple):
    """How many warps lie along each side of a matrix, and how many fragments each has there."""

    warps_down: int
    warps_across: int
    down: int
    across: int

    @property
    def scalars(self) -> int:
        return 4 * self.down * self.across


@functools.lru_cache(maxsize=1024)
def deal(rows: int, columns: int, lanes: int) -> Deal:
    """Shares a matrix among warps. Rows go first, since whole rows are multiplied in place."""
    warps_down = min(lanes // WARP, next_power_of_2(ceil_div(rows, HEIGHT)))
    warps_across = lanes // WARP // warps_down
    down, across = ceil_div(rows, HEIGHT * warps_down), ceil_div(columns, WIDTH * warps_across)
    return Deal(warps_down, warps_across, down, across)


def coordinates(dealt: Deal) -> list[np.ndarray]:
    """The row and the column at each (down, across, 4, lane). Some may be past the matrix."""
    down, across, scalar, lane = np.ix_(
        *map(np.arange, (dealt.down, dealt.across, 4, WARP * dealt.warps_down * dealt.warps_across))
    )
    right, below = np.divmod(lane // WARP, dealt.warps_down)
    row = HEIGHT * (down * dealt.warps_down + below) + 8 * (scalar // 2) + lane % WARP // 4
    column = WIDTH * (across * dealt.warps_across + right) + 4 * (scalar % 2) + lane % 4
    return list(np.broadcast_arrays(row, column))


@functools.lru_cache(maxsize=4096)
def matrix_axes(shape: Shape) -> tuple[int, int] | None:
    """The axes of an array's rows and columns, which are its longest two, if it is a matrix."""
    longest = sorted(range(len(shape)), key=lambda axis: -shape[axis])[:2]
    is_matrix = len(longest) == 2 and shape[longest[1]] >= WIDTH and 0 not in shape
    return (longest[0], longest[1]) if is_matrix else None


class Layout(NamedTuple):
    indices: np.ndarray  # (axis, scalar, lane), and past the array's end in a padding lane
    positions: np.ndarray


@functools.lru_cache(maxsize=256)
def layout(shape: Shape, lanes: int) -> Layout | None:
    """The layout of an array that is a matrix, or a stack of them."""
    if not (axes := matrix_axes(shape)):
        return None
    own = [it.reshape(-1, lanes) for it in coordinates(deal(shape[axes[0]], shape[axes[1]], lanes))]
    stack = np.indices([1 if axis in axes else size for axis, size in enumerate(shape)])
    indices = stack.reshape(len(shape), -1, 1, 1) + np.zeros_like(own[0])
    indices[list(axes)] = np.array(own)[:, None]
    indices = indices.reshape(len(shape), -1, lanes)
    positions = flat_positions(indices, shape)
    is_used = positions.max(1) >= 0
    return Layout(indices[:, is_used], positions[is_used])


def flat_positions(indices: np.ndarray | Sequence[np.ndarray], shape: Shape) -> np.ndarray:
    """Row-major positions, or NOWHERE for an index past the end."""
    is_inside = np.all([index < size for index, size in zip(indices, shape, strict=True)], 0)
    return np.where(is_inside, np.ravel_multi_index(tuple(indices), shape, mode="clip"), NOWHERE)


def reduced(lanes: Lanes, codes: Codes, reduction: Reduction, dtype: np.dtype) -> Codes:
    """Reduces a matrix within each lane and then each warp. Returns (warps, *result) terms."""
    (combiner, axes), s = reduction, lanes.scalars
    own, sides = layout(codes.shape, lanes.count), matrix_axes(codes.shape)
    assert own and sides
    kept = [axis for axis in range(codes.ndim) if axis not in axes]
    shape = tuple(codes.shape[axis] for axis in kept)
    results = flat_positions(own.indices[kept], shape) if kept else 0 * own.positions
    padding = int(uniform(s.constant(identity(combiner, dtype), dtype)))
    scalars = lanes.fetch(codes, own.positions, padding if own.positions.min() < 0 else NOWHERE)
    alike = defaultdict(list)
    for number, result in enumerate(results):
        alike[result.tobytes()].append(number)
    parts = [
        (lanes.combine(combiner, [scalars[it] for it in group]), results[group[0]])
        for group in alike.values()
    ]
    for bit in _COLUMN_BITS * (sides[1] in axes) + _ROW_BITS * (sides[0] in axes):
        pairs = (parts[i : i + 2] for i in range(0, len(parts), 2))
        parts = [_halved(lanes, combiner, bit, pair) for pair in pairs]
    held = in_lanes(np.array([scalar for scalar, _ in parts])[:, None], np.arange(lanes.count))
    results = np.array([result for _, result in parts])
    terms = held[results >= 0][np.argsort(results[results >= 0], kind="stable")]
    return terms.reshape(math.prod(shape), -1).T.reshape(-1, *shape)


def _halved(
    lanes: Lanes, combiner: str, bit: int, parts: Sequence[tuple[int, np.ndarray]]
) -> tuple[int, np.ndarray]:
    """Halves one or two pairs of a scalar and the results to which its lanes belong."""
    (even, first), (odd, second) = parts[0], parts[-1]
    results = np.where(np.arange(lanes.count) & bit, second if parts[1:] else NOWHERE, first)
    return lanes.halved(combiner, even, odd, bit), results
