"""The dropout kernel for channels of one element, which uses every draw of a Philox call."""

import triton
import triton.language as tl
from jax import Array

from pallas_ops._runtime import tuning
from pallas_ops._runtime.sizes import ceil_div

from . import triton_straddling
from .job import Job
from .triton_common import begin, is_kept, launch, load_run, philox, scaled, store_run


def run(job: Job) -> Array:
    layout, per_call = job.layout, 128 // job.dropout.bits
    if job.first_sample is not None and layout.size % per_call:
        # This device's share may begin in the middle of a Philox block.
        return triton_straddling.run(job)
    settings = tuning.lookup(__package__, "elementwise", bits=job.dropout.bits)
    block = settings["tile_bytes"] // layout.itemsize
    tiles = ceil_div(layout.size, block)
    return launch(
        job, dropout_elementwise, tiles, settings["warps"], BLOCK=block, PER_CALL=per_call
    )


@triton.jit
def dropout_elementwise(
    x: tl.tensor,
    words: tl.tensor,
    first_sample: tl.tensor,
    out: tl.tensor,
    CALL: tl.constexpr,
    BLOCK: tl.constexpr,
    PER_CALL: tl.constexpr,
) -> None:
    source, out, key, first_draw, tile = begin(x, words, first_sample, out, CALL)
    call = tile * (BLOCK // PER_CALL) + tl.arange(0, BLOCK // PER_CALL)[:, None]
    field = tl.arange(0, PER_CALL)[None, :]
    offsets = call * PER_CALL + field
    values = load_run(source, offsets, True, tile, BLOCK, CALL)
    keep = is_kept(philox(first_draw // PER_CALL + call, key), field, CALL)
    store_run(out, offsets, scaled(values, keep, CALL), tile, BLOCK, CALL)
