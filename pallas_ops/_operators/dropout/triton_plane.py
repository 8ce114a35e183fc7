"""The dropout kernel for tiles inside one channel. A tile has one draw, and is read if kept."""

import triton
import triton.language as tl
from jax import Array

from pallas_ops._runtime import tuning
from pallas_ops._runtime.sizes import ceil_div, next_power_of_2

from .job import Job
from .triton_common import begin, draw_of, keeps, launch, scaled


def run(job: Job) -> Array:
    layout, settings = job.layout, tuning.lookup(__package__, "plane")
    block = min(next_power_of_2(layout.plane), settings["tile_bytes"] // layout.itemsize)
    warps = max(1, block * layout.itemsize // settings["warp_bytes"])
    tiles = layout.size // layout.plane * ceil_div(layout.plane, block)
    return launch(job, dropout_plane, tiles, warps, BLOCK=block)


@triton.jit
def dropout_plane(
    x: tl.tensor,
    words: tl.tensor,
    first_sample: tl.tensor,
    out: tl.tensor,
    CALL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    source, out, key, first_draw, tile = begin(x, words, first_sample, out, CALL)
    PER_PLANE: tl.constexpr = (CALL.plane + BLOCK - 1) // BLOCK
    start, along = tile // PER_PLANE * CALL.plane, tile % PER_PLANE * BLOCK + tl.arange(0, BLOCK)
    keep = keeps(first_draw + draw_of(start, CALL), key, CALL)
    values = tl.load(source + start + along, keep & (along < CALL.plane), other=0)
    tl.store(out + start + along, scaled(values, keep, CALL), along < CALL.plane)
