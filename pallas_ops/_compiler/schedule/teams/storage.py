"""Chooses the memory layout of a team's arrays, so that accesses coalesce."""

import math
from collections.abc import Sequence

from pallas_ops._compiler.kernel_ir.arrays import TIME, Storage, storages
from pallas_ops._compiler.row_ir.ir import Port, Program
from pallas_ops._runtime import tuning

from .distribution import best_axis


def stored_arrays(program: Program, lanes: int, length: int, innermost: int) -> list[Storage]:
    """Lays out the arrays. Neighbouring teams differ along the parallel axis `innermost`."""
    most_strided = tuning.lookup(__package__, "launch")["most_strided"]
    return storages(program, length, lambda port: _order(port, innermost, lanes, most_strided))


def _order(port: Port, innermost: int, lanes: int, most_strided: int) -> Sequence[int]:
    """Moves last the axes along which neighbouring threads differ, if their stride is large.

    XLA transposes at full speed, and not at all between two kernels whose layouts agree.
    """
    order = list(range(len(port.factors)))
    if lanes > most_strided and best_axis(port.node.shape, lanes) is not None:
        order.sort(key=lambda factor: port.axes[factor] is None)
    elif lanes == 1 and innermost in port.axes:
        last = port.axes.index(innermost)
        if math.prod(port.shape[last + 1 :]) > most_strided:
            order.append(order.pop(last))
    return [TIME, *order]
