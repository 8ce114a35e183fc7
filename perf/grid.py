"""LSTMs on a grid of sizes, on every backend. It shows how well "auto" chooses by its estimates."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from . import rnn
from .results import Row

GRID = "The choice by cost"
CANDIDATES = "mosaic", "triton", "reference"
_MOST_STATES = 2**26
_NEAR = 1.1

CASES = [
    replace(case, table=GRID, plain=None, torch=None, also=CANDIDATES)
    for length, batch, hidden, dtype, grad in itertools.product(
        (8, 256), (1, 64, 1024), (48, 200, 512, 1024), ("bfloat16", "float32"), (False, True)
    )
    if length * batch * hidden <= _MOST_STATES
    for case in [rnn.case("lstm", (length, batch, hidden), dtype=dtype, grad=grad)]
]


def slowness(row: Row) -> float:
    """Of "auto", against the best candidate."""
    return row.microseconds["ours"] / min(row.microseconds[name] for name in CANDIDATES)


def summary(rows: Iterable[Row]) -> str:
    return how_often_near([slowness(row) for row in rows if row.table == GRID and not row.failure])


def how_often_near(slownesses: Sequence[float]) -> str:
    near = sum(each <= _NEAR for each in slownesses)
    return f'`"auto"` is within {_NEAR - 1:.0%} of the best in {near} of {len(slownesses)} cases'
