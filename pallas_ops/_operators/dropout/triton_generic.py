"""The dropout kernel for any layout.

A program draws the mask for a run of elements, and reuses it along the axis where it repeats. With
channels last that axis is the image, so the generator costs little beside the memory traffic.
"""

import triton
import triton.language as tl
from jax import Array

from pallas_ops._runtime import tuning
from pallas_ops._runtime.sizes import ceil_div, next_power_of_2

from .job import Job
from .layout import Layout
from .triton_common import begin, draw_of, keeps, launch, scaled


def run(job: Job) -> Array:
    layout = job.layout
    repeats, period = _longest_repeat(layout)
    settings = tuning.lookup(__package__, "generic", aligned=period % layout.vector == 0)
    # A row is a whole number of the mask's periods: enough for long reads that stay aligned.
    periods = next_power_of_2(ceil_div(settings["row_bytes"], period * layout.itemsize))
    while periods * period % layout.vector:
        periods *= 2
    section, row = repeats * period, min(periods, repeats) * period
    rows, columns = ceil_div(section, row), layout.size // section * row

    tile = settings["tile_bytes"] // layout.itemsize
    row_block = min(next_power_of_2(rows), settings["tile_bytes"] // settings["row_bytes"])
    column_block = min(tile // row_block, next_power_of_2(columns))
    row_runs = ceil_div(rows, row_block * settings["turns"])
    return launch(
        job,
        dropout_generic,
        row_runs * ceil_div(columns, column_block),
        settings["warps"],
        SECTION=section,
        ROW=row,
        COLUMNS=columns,
        ROW_BLOCK=row_block,
        COLUMN_BLOCK=column_block,
        TURNS=ceil_div(rows, row_block * row_runs),
    )


def _longest_repeat(layout: Layout) -> tuple[int, int]:
    """Returns the size and stride of the longest run of axes other than batch and channels."""
    axes = (layout.sample_stride, layout.samples), (layout.channel_stride, layout.channels)
    (inner_stride, inner), (outer_stride, outer) = sorted(axes)
    between = max(outer_stride // (inner * inner_stride), 1), inner * inner_stride
    before = layout.size // (outer * outer_stride), outer * outer_stride
    return max(between, before)


@triton.jit
def dropout_generic(
    x: tl.tensor,
    words: tl.tensor,
    first_sample: tl.tensor,
    out: tl.tensor,
    CALL: tl.constexpr,
    SECTION: tl.constexpr,  # the length of a stretch in which one mask pattern repeats
    ROW: tl.constexpr,
    COLUMNS: tl.constexpr,  # the first rows of all sections, end to end
    ROW_BLOCK: tl.constexpr,
    COLUMN_BLOCK: tl.constexpr,
    TURNS: tl.constexpr,
) -> None:
    source, out, key, first_draw, tile = begin(x, words, first_sample, out, CALL)
    COLUMN_RUNS: tl.constexpr = (COLUMNS + COLUMN_BLOCK - 1) // COLUMN_BLOCK
    ROW_RUNS: tl.constexpr = CALL.tiles // COLUMN_RUNS
    column = tile // ROW_RUNS * COLUMN_BLOCK + tl.arange(0, COLUMN_BLOCK)[None, :]
    start, along = column // ROW * SECTION, column % ROW
    keep = keeps(first_draw + draw_of(start + along, CALL), key, CALL)
    for turn in range(TURNS):
        row = (tile % ROW_RUNS * TURNS + turn) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)[:, None]
        within = tl.minimum(row, (SECTION + ROW - 1) // ROW) * ROW + along
        inside = (column < COLUMNS) & (within < SECTION)
        values = tl.load(source + (start + within), inside)
        tl.store(out + (start + within), scaled(values, keep, CALL), inside)
