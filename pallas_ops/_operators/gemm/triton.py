"""A tiled GEMM in Triton, for any GPU from Ampere on."""

import triton
import triton.language as tl
from jax import Array

from pallas_ops._runtime import triton_calls, tuning
from pallas_ops._runtime.sizes import ceil_div, needs_64_bits, next_power_of_2

from .product import GELU_CUBIC, GELU_LINEAR, Gemm, GemmOperand

_GELU_LINEAR, _GELU_CUBIC = tl.constexpr(GELU_LINEAR), tl.constexpr(GELU_CUBIC)


def run(product: Gemm) -> Array:
    (groups, m, n), k = product.result.shape, product.a.sides[1]
    settings = tuning.lookup(__package__, "triton", m=m, waves=product.waves)
    sides = zip((m, n, k), settings["blocks"], strict=True)
    blocks = tuple(min(max(next_power_of_2(side), 16), most) for side, most in sides)
    # Triton pipelines loads only from aligned rows, so a padded copy pays off.
    a, b = (
        each.padded(1, 64) if each.stored.shape[2] % 8 else each for each in (product.a, product.b)
    )
    stage_bytes = 2 * blocks[2] * (blocks[0] + blocks[1])
    large = needs_64_bits(max(a.stored.size, b.stored.size, product.result.size))
    return triton_calls.triton_call(
        a.stored,
        b.stored,
        product.bias,
        kernel=gemm,
        out_type=product.result,
        grid=groups * ceil_div(m, blocks[0]) * ceil_div(n, blocks[1]),
        num_warps=settings["warps"],
        num_stages=min(settings["stages"], max(settings["shared_bytes"] // stage_bytes, 1)),
        A=_layout(a),
        B=_layout(b),
        BIAS_STRIDE=n if product.bias is not None and len(product.bias) > 1 else 0,
        M=m,
        N=n,
        K=k,
        BLOCKS=blocks,
        BAND=settings["band"],
        ACTIVATION=product.epilogue.activation,
        INDEX=tl.int64 if large else tl.int32,
    )


def _layout(operand: GemmOperand) -> tuple[int, ...]:
    """Returns an operand's two sides, their strides, and the stride of a group."""
    groups, rows, columns = operand.stored.shape
    strides = (1, columns) if operand.transposed else (columns, 1)
    return *operand.sides, *strides, rows * columns * (groups > 1)


@triton.jit
def gemm(
    a: tl.tensor,
    b: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    BIAS_STRIDE: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCKS: tl.constexpr,
    BAND: tl.constexpr,
    ACTIVATION: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    # Tiles go down a band of rows before they go across, so that operands stay in L2.
    DOWN: tl.constexpr = (M + BLOCKS[0] - 1) // BLOCKS[0]
    ACROSS: tl.constexpr = (N + BLOCKS[1] - 1) // BLOCKS[1]
    program = tl.program_id(0).to(INDEX)
    group, tile = program // (DOWN * ACROSS), program % (DOWN * ACROSS)
    top, tile = tile // (BAND * ACROSS) * BAND, tile % (BAND * ACROSS)
    height = tl.minimum(DOWN - top, BAND)
    row = (top + tile % height) * BLOCKS[0] + tl.arange(0, BLOCKS[0])[:, None]
    column = tile // height * BLOCKS[1] + tl.arange(0, BLOCKS[1])[None, :]

    total = tl.zeros((BLOCKS[0], BLOCKS[1]), tl.float32)
    for step in range((K + BLOCKS[2] - 1) // BLOCKS[2]):
        depth = step * BLOCKS[2] + tl.arange(0, BLOCKS[2]).to(INDEX)
        left = _load(a + group * A[4], row, depth[None, :], A, BLOCKS[0], BLOCKS[2])
        right = _load(b + group * B[4], depth[:, None], column, B, BLOCKS[2], BLOCKS[1])
        total = tl.dot(left, right, total)

    if bias is not None:
        total += tl.load(bias + group * BIAS_STRIDE + column, column < N).to(tl.float32)
    if ACTIVATION == "relu":
        total = tl.maximum(total, 0.0, propagate_nan=tl.PropagateNan.ALL)
    elif ACTIVATION == "silu":
        total /= 1 + tl.exp(-total)
    elif ACTIVATION == "gelu":
        total /= 1 + tl.exp(-total * (_GELU_LINEAR + _GELU_CUBIC * total * total))
    tl.store(out + (group * M + row) * N + column, total, (row < M) & (column < N))


@triton.jit
def _load(
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    pointers = matrix + (row * LAYOUT[2] + column * LAYOUT[3])
    if LAYOUT[0] % ROWS == 0 and LAYOUT[1] % COLUMNS == 0:
        tile = tl.load(pointers)
    else:
        tile = tl.load(pointers, (row < LAYOUT[0]) & (column < LAYOUT[1]), other=0)
    return tile
