"""The dropout kernel for tiles that span channels. Each looks its draws up in a bit table."""

import triton
import triton.language as tl
from jax import Array

from pallas_ops._runtime import tuning
from pallas_ops._runtime.sizes import ceil_div, next_power_of_2

from .job import Job
from .triton_common import begin, is_kept, launch, load_run, philox, scaled, store_run


def run(job: Job) -> Array:
    layout = job.layout
    settings = tuning.lookup(__package__, "straddling", plane_bytes=layout.plane * layout.itemsize)
    block = settings["tile_bytes"] // layout.itemsize
    return launch(
        job,
        dropout_straddling,
        ceil_div(layout.size, block),
        settings["warps"],
        BLOCK=block,
        VECTOR=layout.vector,
        # An octet is 8 draws. A tile starts anywhere in one, and its last vector reads one ahead.
        OCTETS=next_power_of_2(ceil_div(block, 8 * layout.plane) + 2),
        SKIP_DROPPED=settings["skip_dropped"],
    )


@triton.jit
def dropout_straddling(
    x: tl.tensor,
    words: tl.tensor,
    first_sample: tl.tensor,
    out: tl.tensor,
    CALL: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
    OCTETS: tl.constexpr,
    SKIP_DROPPED: tl.constexpr,
) -> None:
    source, out, key, first_draw, tile = begin(x, words, first_sample, out, CALL)
    vectors, lane = tl.arange(0, BLOCK // VECTOR) * VECTOR, tl.arange(0, VECTOR)[None, :]
    offsets = tile * BLOCK + vectors[:, None] + lane
    if not SKIP_DROPPED:
        values = load_run(source, offsets, True, tile, BLOCK, CALL)

    draw = first_draw + tile * BLOCK // CALL.plane
    table = _octets(draw // 8 + tl.arange(0, OCTETS), key, CALL)
    position = tile * BLOCK % CALL.plane + vectors
    bit = (draw % 8 + position // CALL.plane).to(tl.int32)
    # Bit i of a vector's window keeps the i-th plane that it touches.
    window = (tl.gather(table, bit // 8, 0) | tl.gather(table, bit // 8 + 1, 0) << 8) >> bit % 8
    within = position % CALL.plane
    if SKIP_DROPPED:
        needed = window & (2 << _planes_crossed(within + (VECTOR - 1), VECTOR, CALL)) - 1 != 0
        values = load_run(source, offsets, needed[:, None], tile, BLOCK, CALL)
    keep = window[:, None] >> _planes_crossed(within[:, None] + lane, VECTOR, CALL) & 1 != 0
    store_run(out, offsets, scaled(values, keep, CALL), tile, BLOCK, CALL)


@triton.jit
def _octets(octet: tl.tensor, key: tl.tuple, CALL: tl.constexpr) -> tl.tensor:
    """Whether each of eight consecutive draws keeps its channel, as the bits of a byte."""
    PER_CALL: tl.constexpr = 16 // CALL.bits
    block = philox(octet // PER_CALL, key)
    table = tl.zeros(octet.shape, tl.int32)
    for i in tl.static_range(8):
        table |= is_kept(block, (octet.to(tl.int32) & PER_CALL - 1) * 8 + i, CALL).to(tl.int32) << i
    return table


@triton.jit
def _planes_crossed(position: tl.tensor, VECTOR: tl.constexpr, CALL: tl.constexpr) -> tl.tensor:
    crossed = position >= CALL.plane if CALL.plane >= VECTOR else position // CALL.plane
    return crossed.to(tl.int32)
