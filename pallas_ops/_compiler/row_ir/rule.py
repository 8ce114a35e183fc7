"""What a row program must know of a primitive."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pallas_ops._compiler.loop_ir.ops import Op

from .builder import Builder
from .ir import Node, Shape

# A label for each axis, as in einsum. Equal labels are one axis, and None is one that is mixed:
# its elements meet.
type AxisLabels = Sequence[Hashable | None]


class Signature(NamedTuple):
    operands: Sequence[AxisLabels]
    results: Sequence[AxisLabels]
    summed: Sequence[Hashable] = ()  # elements meet along these too, but only in a sum


class Site(NamedTuple):
    """An operation in one row. A parallel axis has size 1 here, and a fused one its local part."""

    op: Op
    args: Sequence[Node]
    shapes: Sequence[Shape]  # of the results
    dtype: np.dtype  # of the first result

    @property
    def params(self) -> dict[str, Any]:
        return self.op.params

    @property
    def shape(self) -> Shape:
        return self.shapes[0]


class Rule(NamedTuple):
    signature: Callable[[Op], Signature] | None  # None for a reshape, which regroups axes
    build: Callable[[Builder, Site], Node | Sequence[Node]]
    adds: slice = slice(0)  # the operands in which it is jointly linear
    scales: slice = slice(0)  # the operands in which it is linear one at a time
    is_move: bool = False  # it takes no arithmetic
