"""Groups the factors into trips. A trip is one kernel, and so one pass through memory."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from pallas_ops._runtime import tuning
from pallas_ops._runtime.sizes import next_power_of_2
from pallas_ops.reference._kron_matmul import growth

type Shape = tuple[int, ...]
LEAST_SIDE = 16  # of a tl.dot


class Trip(NamedTuple):
    axes: list[int]  # neighbouring factors
    on_chip: bool  # if false, the trip is one factor that is too large to hold whole


def settings(itemsize: int, true_float32: bool) -> dict[str, Any]:
    return tuning.lookup(__package__, "fused", itemsize=itemsize, true_float32=true_float32)


def padded(side: int) -> int:
    return max(next_power_of_2(side), LEAST_SIDE)


def tile_rows(shapes: Sequence[Shape]) -> int:
    """Returns the most rows that a column has on chip while these factors are applied in turn."""
    return max(
        math.prod(padded(shape[i >= done]) for i, shape in enumerate(shapes))
        for done in range(len(shapes) + 1)
    )


def merge_small(shapes: Sequence[Shape], limits: dict[str, Any]) -> list[list[int]]:
    """Groups neighbouring factors whose Kronecker product is small enough to build outright."""
    runs: list[list[int]] = []
    for axis in range(len(shapes)):
        run = [*runs[-1], axis] if runs else []
        if run and max(_product([shapes[i] for i in run])) <= limits["merged_side"]:
            runs[-1] = run
        else:
            runs.append([axis])
    return runs


def trips(shapes: Sequence[Shape], axes: Sequence[int], limits: dict[str, Any]) -> list[Trip]:
    """Groups the factors at `axes` into trips, in the order that keeps intermediates smallest."""

    def fits(run: list[int]) -> bool:
        members = [shapes[axis] for axis in run]
        small = max(map(max, members)) <= limits["largest_side"]
        return small and tile_rows(members) * limits["least_columns"] <= limits["largest_tile"]

    found: list[Trip] = []
    for axis in sorted(axes):
        if found and found[-1].axes[-1] == axis - 1 and fits([*found[-1].axes, axis]):
            found[-1].axes.append(axis)
        else:
            found.append(Trip([axis], fits([axis])))
    return sorted(found, key=lambda trip: growth(*_product([shapes[axis] for axis in trip.axes])))


def _product(shapes: Sequence[Shape]) -> tuple[int, int]:
    return math.prod(shape[0] for shape in shapes), math.prod(shape[1] for shape in shapes)
