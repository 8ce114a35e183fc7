"""What the Triton dropout kernels share: their launch, the Philox generator, and the scaling.

Every kernel's arguments start `(x, words, first_sample, out, CALL)`, which it passes to `begin`.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from pallas_ops._runtime import triton_calls
from pallas_ops._runtime.sizes import needs_64_bits
from pallas_ops.reference import _dropout as definition

from .job import Job

_ROUNDS = tl.constexpr(definition.PHILOX_ROUNDS)
_MULTIPLIER_0, _MULTIPLIER_1 = map(tl.constexpr, definition.PHILOX_MULTIPLIERS)
_INCREMENT_0, _INCREMENT_1 = map(tl.constexpr, definition.PHILOX_INCREMENTS)


@dataclass(frozen=True)
class DropoutCall:
    """The static facts that every variant is compiled for. See `Layout` and `Dropout`."""

    tiles: int  # programs for each group
    size: int
    plane: int
    samples: int
    sample_stride: int
    channels: int
    channel_stride: int
    # A stride is 0 where there is one group, since an odd one would hide the alignment.
    out_group_stride: int
    x_group_stride: int
    key_group_stride: int
    words: int
    bits: int
    threshold: int
    scale: float
    index: Any  # the dtype of offsets and draw indices


def launch(job: Job, kernel: Any, tiles: int, warps: int, **settings: Any) -> Array:
    """Runs `tiles` programs for each group."""
    layout, dropout, (x_groups, key_groups) = job.layout, job.dropout, (len(job.x), len(job.words))
    first_sample = None if job.first_sample is None else job.first_sample.astype(jnp.uint32)[None]
    # In place, the one array is passed as the output.
    in_place = job.in_place and x_groups == job.groups
    operands = (
        [None, job.words, first_sample, job.x] if in_place else [job.x, job.words, first_sample]
    )
    return triton_calls.triton_call(
        *operands,
        kernel=kernel,
        out_type=jax.ShapeDtypeStruct((job.groups, *job.x.shape[1:]), job.x.dtype),
        aliases={1 + (first_sample is not None): 0} if in_place else None,
        grid=job.groups * tiles,
        num_warps=warps,
        CALL=DropoutCall(
            tiles=tiles,
            size=layout.size,
            plane=layout.plane,
            samples=layout.samples,
            sample_stride=layout.sample_stride,
            channels=layout.channels,
            channel_stride=layout.channel_stride,
            out_group_stride=layout.size * (job.groups > 1),
            x_group_stride=layout.size * (x_groups > 1),
            key_group_stride=job.words.shape[1] * (key_groups > 1),
            words=job.words.shape[1],
            bits=dropout.bits,
            threshold=dropout.threshold,
            scale=dropout.scale,
            index=tl.int64 if needs_64_bits(job.whole_size) else tl.int32,
        ),
        **settings,
    )


@triton.jit
def begin(
    x: tl.tensor,
    words: tl.tensor,
    first_sample: tl.tensor,
    out: tl.tensor,
    CALL: tl.constexpr,
) -> tl.tuple:
    """Returns this program's input and output pointers, key, first draw index and tile index."""
    group = (tl.program_id(0) // CALL.tiles).to(tl.int64)
    out += group * CALL.out_group_stride
    source = out if x is None else x + group * CALL.x_group_stride
    key: tl.tuple = ()
    for i in tl.static_range(4):
        key += (
            tl.load(words + group * CALL.key_group_stride + i)
            if i < CALL.words
            else tl.zeros((), tl.uint32),
        )
    first_draw = (
        tl.zeros((), CALL.index)
        if first_sample is None
        else tl.load(first_sample).to(CALL.index) * CALL.channels
    )
    return source, out, key, first_draw, (tl.program_id(0) % CALL.tiles).to(CALL.index)


@triton.jit
def philox(call: tl.tensor, key: tl.tuple) -> tl.tuple:
    a, b = call.to(tl.uint32), (call.to(tl.int64) >> 32).to(tl.uint32)
    c, d = tl.zeros_like(a) + key[2], tl.zeros_like(a) + key[3]
    key_0, key_1 = key[0], key[1]
    for _ in tl.static_range(_ROUNDS):
        first, second = a.to(tl.uint64) * _MULTIPLIER_0, c.to(tl.uint64) * _MULTIPLIER_1
        a, b = (second >> 32).to(tl.uint32) ^ b ^ key_0, second.to(tl.uint32)
        c, d = (first >> 32).to(tl.uint32) ^ d ^ key_1, first.to(tl.uint32)
        key_0, key_1 = key_0 + _INCREMENT_0, key_1 + _INCREMENT_1
    return a, b, c, d


@triton.jit
def is_kept(block: tl.tuple, field: tl.tensor, CALL: tl.constexpr) -> tl.tensor:
    """Whether draw `field` of a Philox block, which is four words, keeps its channel."""
    bit = field.to(tl.uint32) * CALL.bits
    word = tl.where(
        bit < 64, tl.where(bit < 32, block[0], block[1]), tl.where(bit < 96, block[2], block[3])
    )
    return (word >> bit % 32 & ((1 << CALL.bits) - 1)) >= CALL.threshold


@triton.jit
def keeps(draw: tl.tensor, key: tl.tuple, CALL: tl.constexpr) -> tl.tensor:
    """Whether each draw keeps its channel, at the cost of one Philox call per draw."""
    return is_kept(philox(draw // (128 // CALL.bits), key), draw % (128 // CALL.bits), CALL)


@triton.jit
def draw_of(element: tl.tensor, CALL: tl.constexpr) -> tl.tensor:
    return (
        element // CALL.sample_stride % CALL.samples * CALL.channels
        + element // CALL.channel_stride % CALL.channels
    )


@triton.jit
def scaled(values: tl.tensor, keep: tl.tensor, CALL: tl.constexpr) -> tl.tensor:
    WIDE: tl.constexpr = tl.float64 if values.dtype == tl.float64 else tl.float32
    return tl.where(keep, values.to(WIDE) * tl.full((), CALL.scale, WIDE), 0).to(values.dtype)


@triton.jit
def load_run(
    source: tl.tensor,
    offsets: tl.tensor,
    needed: tl.tensor,
    tile: tl.tensor,
    BLOCK: tl.constexpr,
    CALL: tl.constexpr,
) -> tl.tensor:
    """Loads a tile. Only the last is bounds-checked, since that makes the accesses scalar."""
    if tile < CALL.size // BLOCK:
        values = tl.load(source + offsets, needed, other=0)
    else:
        values = tl.load(source + offsets, offsets < CALL.size, other=0)
    return values


@triton.jit
def store_run(
    out: tl.tensor,
    offsets: tl.tensor,
    values: tl.tensor,
    tile: tl.tensor,
    BLOCK: tl.constexpr,
    CALL: tl.constexpr,
) -> None:
    if tile < CALL.size // BLOCK:
        tl.store(out + offsets, values)
    else:
        tl.store(out + offsets, values, offsets < CALL.size)
