"""Hash-consing of row programs, so that equal layers share their plan and their kernel."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from .ir import Node, Program


@dataclass(frozen=True)
class _Keyed:
    structure: Hashable
    program: Program = field(compare=False)


def canonical(program: Program) -> Program:
    """Returns the first cached program with the same structure as this one."""
    numbers: dict[Node, int] = {}

    def structure(value: Any) -> Hashable:
        if isinstance(value, Node):
            if value in numbers:
                return Node, numbers[value]
            numbers[value] = len(numbers)
            return (
                value.op,
                value.dtype,
                value.shape,
                structure((value.args, value.detail, value.home)),
            )
        if isinstance(value, np.ndarray | np.generic):
            return value.dtype, value.shape, value.tobytes()
        return tuple(map(structure, value)) if isinstance(value, tuple | list) else value

    # Nodes come after their arguments, so this never recurses far.
    parts = tuple(getattr(program, each.name) for each in fields(program))
    return _first(_Keyed(structure(parts), program))


@functools.lru_cache(maxsize=64)
def _first(keyed: _Keyed) -> Program:
    return keyed.program
