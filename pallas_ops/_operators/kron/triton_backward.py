"""Computes both gradients of the Kronecker product, in one pass over the cotangent.

The inner operand is the one that owns the cotangent's last digit (see `digits.py`). A program holds
a run of it, and loops over a run of the outer one. Each program writes its own partial sums, which
are added in a fixed order: there are no atomics, so results are deterministic.
"""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from pallas_ops._runtime import triton_calls, tuning
from pallas_ops._runtime.sizes import ceil_div, needs_64_bits, next_power_of_2
from pallas_ops._runtime.transforms import Pullback

from .digits import interleave, offset, steps


def run(pullback: Pullback) -> list[Array]:
    (a, b), (cotangent,) = pullback.operands, pullback.cotangents
    digits = interleave(a.shape[1:], b.shape[1:])
    sides = [(a, [each for each in digits if each.a]), (b, [each for each in digits if each.b])]
    order = -1 if digits and digits[-1].a else 1
    (outer, outer_digits), (inner, inner_digits) = sides[::order]
    groups = max(each.shape[0] for each in (a, b, cotangent))
    outer_size, inner_size = outer.size // outer.shape[0], inner.size // inner.shape[0]

    settings = tuning.lookup(
        __package__,
        "backward",
        row_alignment=min(
            16, a.dtype.itemsize * (digits[-1].size & -digits[-1].size if digits else 1)
        ),
        inner=inner_size,
        itemsize=a.dtype.itemsize,
    )
    inner_block = min(next_power_of_2(inner_size), settings["inner_block"])
    outer_block = min(next_power_of_2(outer_size), settings["tile"] // inner_block)
    group_block = min(next_power_of_2(groups), settings["tile"] // (inner_block * outer_block))
    inner_runs, group_runs = ceil_div(inner_size, inner_block), ceil_div(groups, group_block)
    # Each outer run costs a copy of the inner gradient, so take only enough to fill the GPU.
    outer_runs = ceil_div(settings["programs"], inner_runs * group_runs)
    outer_run = min(max(ceil_div(outer_size, outer_runs), settings["least_outer_run"]), outer_size)
    turns = ceil_div(outer_run, outer_block)
    outer_runs = ceil_div(outer_size, turns * outer_block)

    wide = jnp.promote_types(a.dtype, jnp.float32)
    partial_sums = triton_calls.triton_call(
        outer,
        inner,
        cotangent,
        kernel=kron_backward,
        out_type=[
            jax.ShapeDtypeStruct((groups, copies, size), wide if copies > 1 else a.dtype)
            for copies, size in [(inner_runs, outer_size), (outer_runs, inner_size)]
        ],
        grid=group_runs * outer_runs * inner_runs,
        num_warps=settings["warps"],
        OUTER_STEPS=steps(outer_digits, "out"),
        INNER_STEPS=steps(inner_digits, "out"),
        GROUP_STRIDES=tuple(
            each.size // groups if each.shape[0] > 1 else 0 for each in (outer, inner, cotangent)
        ),
        GROUPS=groups,
        OUTER=outer_size,
        INNER=inner_size,
        GROUP_BLOCK=group_block,
        OUTER_BLOCK=outer_block,
        INNER_BLOCK=inner_block,
        TURNS=turns,
        STAGES=settings["stages"],
        SUM=tl.float64 if wide == jnp.float64 else tl.float32,
        INDEX=tl.int64 if needs_64_bits(groups * outer_size * inner_size) else tl.int32,
    )
    return [
        sums.sum(1).reshape(groups, *operand.shape[1:])
        for sums, operand in zip(partial_sums[::order], (a, b), strict=True)
    ]


@triton.jit
def kron_backward(
    outer: tl.tensor,
    inner: tl.tensor,
    cotangent: tl.tensor,
    outer_sums: tl.tensor,
    inner_sums: tl.tensor,
    OUTER_STEPS: tl.constexpr,
    INNER_STEPS: tl.constexpr,
    GROUP_STRIDES: tl.constexpr,
    GROUPS: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    OUTER_BLOCK: tl.constexpr,
    INNER_BLOCK: tl.constexpr,
    TURNS: tl.constexpr,
    STAGES: tl.constexpr,
    SUM: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    INNER_RUNS: tl.constexpr = (INNER + INNER_BLOCK - 1) // INNER_BLOCK
    OUTER_RUNS: tl.constexpr = (OUTER + TURNS * OUTER_BLOCK - 1) // (TURNS * OUTER_BLOCK)
    program = tl.program_id(0).to(INDEX)
    inner_run, outer_run = program % INNER_RUNS, program // INNER_RUNS % OUTER_RUNS
    group = (
        program // (INNER_RUNS * OUTER_RUNS) * GROUP_BLOCK
        + tl.arange(0, GROUP_BLOCK)[:, None, None]
    )
    j = inner_run * INNER_BLOCK + tl.arange(0, INNER_BLOCK)[None, None, :]
    has_j = (group < GROUPS) & (j < INNER)
    held = tl.load(inner + group * GROUP_STRIDES[1] + j, has_j, other=0).to(SUM)
    columns = group * GROUP_STRIDES[2] + offset(j, INNER_STEPS)
    outer_sums += (group * INNER_RUNS + inner_run) * OUTER

    total = tl.zeros((GROUP_BLOCK, OUTER_BLOCK, INNER_BLOCK), SUM)
    for turn in tl.range(TURNS, num_stages=STAGES):
        i = (outer_run * TURNS + turn) * OUTER_BLOCK + tl.arange(0, OUTER_BLOCK)[None, :, None]
        has_i = (group < GROUPS) & (i < OUTER)
        tile = tl.load(cotangent + (columns + offset(i, OUTER_STEPS)), has_i & has_j, other=0).to(
            SUM
        )
        total += tile * tl.load(outer + group * GROUP_STRIDES[0] + i, has_i, other=0).to(SUM)
        tl.store(outer_sums + i, tl.sum(tile * held, 2, keep_dims=True), has_i)
    inner_sums += (group * OUTER_RUNS + outer_run) * INNER
    tl.store(inner_sums + j, tl.sum(total, 1, keep_dims=True), has_j)
