"""Writes the Kronecker product, each element once, in aligned 16-byte stores.

The result's last digits are its columns. A program gathers one run of columns from a few rows of
`a` and of `b`, and stores the product of every pair of rows, so gathers are few beside stores.
Where rows are not whole vectors, it takes rows that lie a whole number of vectors apart.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from pallas_ops._runtime import triton_calls, tuning
from pallas_ops._runtime.sizes import ceil_div, needs_64_bits, next_power_of_2

from .digits import Digit, count, interleave, merge, offset, steps

_FETCHERS = tl.constexpr(256)  # programs that share a burst of reads


class _RowDigit(NamedTuple):
    """The digit along which a program takes several rows of one operand."""

    size: int
    stride: int
    out_stride: int
    apart: int  # the distance between rows with the same alignment
    block: int

    @property
    def programs(self) -> int:
        return self.apart * ceil_div(self.size, self.apart * self.block)


def run(a: Array, b: Array) -> list[Array]:
    groups = max(a.shape[0], b.shape[0])
    shape = (
        groups,
        *(size for pair in zip(a.shape[1:], b.shape[1:], strict=True) for size in pair),
    )
    size, vector = math.prod(shape), 16 // a.dtype.itemsize
    in_a, in_b = [each.size // groups if each.shape[0] > 1 else 0 for each in (a, b)]
    outer = merge(
        [Digit(groups, in_a, in_b, size // groups), *interleave(a.shape[1:], b.shape[1:])]
    )

    settings = tuning.lookup(__package__, "forward", b_size=b.size)
    columns: list[Digit] = []
    while outer and count(columns) < settings["least_columns"]:
        columns.insert(0, outer.pop())
    width = count(columns)

    def take_rows(own: str, other: str, most: int) -> _RowDigit:
        digit = next((each for each in reversed(outer) if not getattr(each, other)), None)
        if digit is None:
            return _RowDigit(1, 0, 0, 1, 1)
        outer.remove(digit)
        apart = min(vector // math.gcd(vector, digit.out), digit.size)
        block = min(next_power_of_2(ceil_div(digit.size, apart)), most)
        return _RowDigit(digit.size, getattr(digit, own), digit.out, apart, block)

    b_rows = take_rows("b", "a", settings["b_rows"])
    a_rows = take_rows("a", "b", settings["rows"] // b_rows.block)
    run_length = max(settings["columns"], settings["least_tile"] // (a_rows.block * b_rows.block))
    run_length = min(run_length, next_power_of_2(width))
    # Programs that read the same part of a large operand run together, so that L2 serves them.
    large = "a" if a.size > b.size else "b"
    outgrows_cache = max(a.nbytes, b.nbytes) > settings["cached_bytes"]
    rereading = [each for each in outer if outgrows_cache and not getattr(each, large)]
    outer = [each for each in outer if each not in rereading] + rereading
    programs = count(outer) * a_rows.programs * b_rows.programs * ceil_div(width, run_length)
    product = triton_calls.triton_call(
        a,
        b,
        kernel=kron_forward,
        out_type=jax.ShapeDtypeStruct(shape, a.dtype),
        grid=programs,
        num_warps=settings["warps"],
        A_OUTER=steps(outer, "a"),
        B_OUTER=steps(outer, "b"),
        OUT_OUTER=steps(outer, "out"),
        TOGETHER=count(rereading),
        A_ROWS=(*a_rows, a_rows.programs),
        B_ROWS=(*b_rows, b_rows.programs),
        A_COLUMNS=steps(columns, "a"),
        B_COLUMNS=steps(columns, "b"),
        WIDTH=width,
        RUN=run_length,
        VECTOR=vector,
        PREFETCH=_prefetch(a, b, programs, settings),
        INDEX=tl.int64 if needs_64_bits(max(a.size, b.size, width)) else tl.int32,
        LOGICAL=a.dtype == jnp.bool,
    )
    return [product]


def _prefetch(a: Array, b: Array, programs: int, settings: dict[str, int]) -> tuple[int, ...]:
    """Plans the prefetch of the larger operand, or returns zeros for none.

    Returns whether that is `b`, its size, the programs in a round, and the elements a round reads.
    """
    large = max(a, b, key=lambda each: each.size)
    rounds = large.nbytes // settings["burst_bytes"]
    if rounds < 2 or programs < 4 * rounds * _FETCHERS.value:
        return 0, 0, 0, 0
    return int(large is b), large.size, ceil_div(programs, rounds), ceil_div(large.size, rounds)


@triton.jit
def _fetch_ahead(a: tl.tensor, b: tl.tensor, PREFETCH: tl.constexpr) -> None:
    """Prefetches into L2 in bursts, since DRAM loses time on each switch from writes to reads."""
    operand = b if PREFETCH[0] else a
    LINE: tl.constexpr = 512 // max(operand.dtype.element_ty.primitive_bitwidth, 8)
    SHARE: tl.constexpr = (PREFETCH[3] + _FETCHERS - 1) // _FETCHERS
    fetcher = tl.program_id(0) % PREFETCH[2] - PREFETCH[2] // 2
    if (fetcher >= 0) & (fetcher < _FETCHERS):
        start = (tl.program_id(0) // PREFETCH[2] + 1).to(tl.int64) * PREFETCH[3] + fetcher * SHARE
        for line in range(0, SHARE, 128 * LINE):
            offsets = start + tl.minimum(line + tl.arange(0, 128) * LINE, SHARE)
            pointers = operand + tl.minimum(offsets, PREFETCH[1] - 1)
            tl.inline_asm_elementwise(
                "prefetch.global.L2::evict_normal [$1]; mov.b32 $0, 0;",
                "=r,l",
                [pointers],
                tl.int32,
                False,
                1,
            )


@triton.jit
def kron_forward(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    A_OUTER: tl.constexpr,
    B_OUTER: tl.constexpr,
    OUT_OUTER: tl.constexpr,
    TOGETHER: tl.constexpr,
    A_ROWS: tl.constexpr,
    B_ROWS: tl.constexpr,
    A_COLUMNS: tl.constexpr,
    B_COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    VECTOR: tl.constexpr,
    INDEX: tl.constexpr,
    LOGICAL: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> None:
    if PREFETCH[1] > 0:
        _fetch_ahead(a, b, PREFETCH)
    program = tl.program_id(0)
    RUNS: tl.constexpr = (WIDTH + RUN - 1) // RUN
    run, program = (program % RUNS).to(INDEX), program // RUNS
    near, program = program % TOGETHER, program // TOGETHER
    b_rows, b_start, b_apart, b_inside, program = _rows(program, B_ROWS, INDEX)
    a_rows, a_start, a_apart, a_inside, program = _rows(program, A_ROWS, INDEX)
    program = program * TOGETHER + near
    a += offset(program.to(INDEX), A_OUTER) + a_rows[:, None]
    b += offset(program.to(INDEX), B_OUTER) + b_rows[:, None]
    start = offset(program.to(tl.int64), OUT_OUTER) + a_start + b_start
    out += a_apart[:, None, None] + b_apart[None, :, None]
    inside = a_inside[:, None, None] & b_inside[None, :, None]

    # A row is a ragged head, a body of whole vectors, and a ragged tail.
    aligned = (start + VECTOR - 1) // VECTOR * VECTOR
    head = 0 if WIDTH % VECTOR == 0 else (aligned - start).to(INDEX)
    body = tl.maximum(WIDTH - head, 0) // VECTOR * VECTOR
    along = run * RUN + tl.arange(0, RUN)
    product = _product(a, b, head + along, A_COLUMNS, B_COLUMNS, LOGICAL)
    tl.store(
        out + aligned + along[None, None, :],
        product,
        inside & (along < body)[None, None, :],
        eviction_policy="evict_first",
    )
    if WIDTH % VECTOR != 0:  # noqa: SIM102 (only the outer condition is static)
        if run == 0:
            ragged = tl.arange(0, 2 * VECTOR).to(INDEX)
            ragged = tl.where(ragged < head, ragged, ragged + body)
            ends = _product(a, b, ragged, A_COLUMNS, B_COLUMNS, LOGICAL)
            tl.store(
                out + start + ragged[None, None, :], ends, inside & (ragged < WIDTH)[None, None, :]
            )


@triton.jit
def _rows(program: tl.tensor, ROWS: tl.constexpr, INDEX: tl.constexpr) -> tl.tuple:
    """Takes one digit off `program`, to locate its rows. ROWS is a `_RowDigit` and `programs`."""
    mine = (program % ROWS[5]).to(INDEX)
    first = mine // ROWS[3] * (ROWS[3] * ROWS[4]) + mine % ROWS[3]
    rows = first + tl.arange(0, ROWS[4]) * ROWS[3]
    apart = tl.arange(0, ROWS[4]).to(tl.int64) * (ROWS[3] * ROWS[2] if ROWS[4] > 1 else 0)
    return (
        rows % ROWS[0] * ROWS[1],
        first.to(tl.int64) * ROWS[2],
        apart,
        rows < ROWS[0],
        program // ROWS[5],
    )


@triton.jit
def _product(
    a_rows: tl.tensor,
    b_rows: tl.tensor,
    columns: tl.tensor,
    A_COLUMNS: tl.constexpr,
    B_COLUMNS: tl.constexpr,
    LOGICAL: tl.constexpr,
) -> tl.tensor:
    a = _gather(a_rows, columns, A_COLUMNS)[:, None, :]
    b = _gather(b_rows, columns, B_COLUMNS)[None, :, :]
    return a & b if LOGICAL else a * b


@triton.jit
def _gather(rows: tl.tensor, columns: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    if len(COLUMNS) > 0:
        rows += offset(columns, COLUMNS)[None, :]
    return tl.load(rows)
