"""The kernels of `kron_matmul`. Each reads an array as (before, rows, AFTER), in place."""

import triton
import triton.language as tl


@triton.jit
def kron_matmul_fused(
    x: tl.tensor,
    factors: tl.tuple,
    out: tl.tensor,
    SIDES: tl.constexpr,  # rows and columns, of each factor in turn
    PADDED: tl.constexpr,  # the same, as held on chip
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
    AFTER: tl.constexpr,
    GROUP_STRIDES: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Applies several factors to a tile that holds all their axes whole."""
    program = tl.program_id(0).to(INDEX)
    group, run = program // tl.cdiv(COLUMNS, BLOCK), program % tl.cdiv(COLUMNS, BLOCK)
    column = run * BLOCK + tl.arange(0, BLOCK)[None, :]
    offsets, inside = _whole_axes(column, 1, SIDES, PADDED, COLUMNS, AFTER)
    tile = tl.load(x + group * GROUP_STRIDES[0] + offsets, inside, other=0)
    for i in tl.static_range(len(factors)):
        p, q = tl.arange(0, PADDED[2 * i])[:, None], tl.arange(0, PADDED[2 * i + 1])[None, :]
        matrix = tl.load(factors[i] + group * GROUP_STRIDES[1 + i] + p * PADDED[2 * i + 1] + q)
        tile = _contract_first_axis(matrix, tile, PRECISION)
    offsets, inside = _whole_axes(column, 0, SIDES, PADDED, COLUMNS, AFTER)
    tl.store(out + group * (_product(SIDES, 0, 0) * COLUMNS) + offsets, tile, inside)


@triton.jit
def _contract_first_axis(matrix: tl.tensor, tile: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Contracts (q, others, columns) into (others, p, columns), so the next axis comes first."""
    P: tl.constexpr = matrix.shape[0]
    Q: tl.constexpr = matrix.shape[1]
    OTHERS: tl.constexpr = tile.shape[0] // Q
    BLOCK: tl.constexpr = tile.shape[1]
    product = _dot(matrix, tl.reshape(tile, (Q, OTHERS * BLOCK)), None, PRECISION).to(tile.dtype)
    return tl.reshape(
        tl.permute(tl.reshape(product, (P, OTHERS, BLOCK)), (1, 0, 2)), (OTHERS * P, BLOCK)
    )


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor | None, PRECISION: tl.constexpr) -> tl.tensor:
    if PRECISION == "tf32" and a.dtype == tl.float32:
        a, b = _for_rounding(a), _for_rounding(b)
    return tl.dot(a, b, total, PRECISION)


@triton.jit
def _for_rounding(x: tl.tensor) -> tl.tensor:
    """Adds half of TF32's last place, so that tensor cores round where they would truncate."""
    sign_and_exponent = x.to(tl.int32, bitcast=True) & -(1 << 23)
    return x + sign_and_exponent.to(tl.float32, bitcast=True) * 2.0**-11


@triton.constexpr_function
def _product(sides: tuple[int, ...], side: int, first: int) -> int:
    """Multiplies the row counts (`side` 0) or column counts (1) of the factors from `first` on."""
    total = 1
    for i in range(2 * first + side, len(sides), 2):
        total *= int(getattr(sides[i], "value", sides[i]))
    return total


@triton.jit
def _whole_axes(
    column: tl.tensor,
    SIDE: tl.constexpr,
    SIDES: tl.constexpr,
    PADDED: tl.constexpr,
    COLUMNS: tl.constexpr,
    AFTER: tl.constexpr,
) -> tl.tuple:
    """Returns the offsets and mask of a tile whose rows span one padded side of every factor."""
    padded_row = tl.arange(0, _product(PADDED, SIDE, 0))[:, None]
    row, inside = tl.zeros_like(padded_row), padded_row >= 0
    for i in tl.static_range(len(SIDES) // 2):
        digit = padded_row // _product(PADDED, SIDE, i + 1) % PADDED[2 * i + SIDE]
        row = row * SIDES[2 * i + SIDE] + digit
        if SIDES[2 * i + SIDE] < PADDED[2 * i + SIDE]:
            inside &= digit < SIDES[2 * i + SIDE]
    return _offsets(row, column, _product(SIDES, SIDE, 0), AFTER), inside & (column < COLUMNS)


@triton.jit
def kron_matmul_tiled(
    x: tl.tensor,
    factor: tl.tensor,
    out: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCKS: tl.constexpr,  # of rows, depth and columns
    COLUMNS: tl.constexpr,
    AFTER: tl.constexpr,
    GROUP_STRIDES: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Applies one large factor, as a tiled GEMM."""
    p, program = _next_block(tl.program_id(0).to(INDEX), ROWS, BLOCKS[0])
    column, group = _next_block(program, COLUMNS, BLOCKS[2])
    p, column = p[:, None], column[None, :]
    x += group * GROUP_STRIDES[0]
    factor += group * GROUP_STRIDES[1]
    total = tl.zeros((BLOCKS[0], BLOCKS[2]), tl.float32)
    for turn in range(tl.cdiv(DEPTH, BLOCKS[1])):
        q = turn * BLOCKS[1] + tl.arange(0, BLOCKS[1])
        matrix = tl.load(
            factor + p * DEPTH + q[None, :], (p < ROWS) & (q[None, :] < DEPTH), other=0
        )
        total = _dot(matrix, _load(x, q[:, None], column, DEPTH, COLUMNS, AFTER), total, PRECISION)
    out += group * (ROWS * COLUMNS)
    tl.store(out + _offsets(p, column, ROWS, AFTER), total, (p < ROWS) & (column < COLUMNS))


@triton.jit
def kron_matmul_gradient(
    cotangent: tl.tensor,
    x: tl.tensor,
    sums: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCKS: tl.constexpr,
    TURNS: tl.constexpr,
    COLUMNS: tl.constexpr,
    AFTER: tl.constexpr,
    GROUP_STRIDES: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Computes a partial sum of a factor's gradient, over one run of columns."""
    q, program = _next_block(tl.program_id(0).to(INDEX), DEPTH, BLOCKS[1])
    p, program = _next_block(program, ROWS, BLOCKS[0])
    p, q = p[:, None], q[None, :]
    runs = tl.cdiv(COLUMNS, TURNS * BLOCKS[2])
    cotangent += program // runs * GROUP_STRIDES[0]
    x += program // runs * GROUP_STRIDES[1]
    total = tl.zeros((BLOCKS[0], BLOCKS[1]), tl.float32)
    for turn in range(TURNS):
        column = (program % runs * TURNS + turn) * BLOCKS[2] + tl.arange(0, BLOCKS[2])
        left = _load(cotangent, p, column[None, :], ROWS, COLUMNS, AFTER)
        total = _dot(left, _load(x, q, column[:, None], DEPTH, COLUMNS, AFTER), total, PRECISION)
    tl.store(
        sums + program.to(tl.int64) * (ROWS * DEPTH) + p * DEPTH + q,
        total,
        (p < ROWS) & (q < DEPTH),
    )


@triton.jit
def _next_block(program: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """Takes the last digit off `program`, as a block of indices."""
    BLOCKS: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    return program % BLOCKS * BLOCK + tl.arange(0, BLOCK), program // BLOCKS


@triton.jit
def _offsets(
    row: tl.tensor, column: tl.tensor, ROWS: tl.constexpr, AFTER: tl.constexpr
) -> tl.tensor:
    if AFTER == 1:  # a separate case, so that Triton sees that the rows are contiguous
        offsets = column * ROWS + row
    else:
        start = column // AFTER * (ROWS * AFTER) + column % AFTER
        if AFTER % 2 == 1:
            # Triton cannot prove any columns adjacent, and would lay a warp down the rows. The
            # hint is safe: alignment stays unknown, so no access is vectorised.
            if column.shape[0] > 1:
                start = tl.max_contiguous(start, [2, 1])
            elif column.shape[1] > 1:
                start = tl.max_contiguous(start, [1, 2])
        offsets = start + row.to(column.dtype) * AFTER
    return offsets


@triton.jit
def _load(
    array: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    AFTER: tl.constexpr,
) -> tl.tensor:
    return tl.load(
        array + _offsets(row, column, ROWS, AFTER), (row < ROWS) & (column < COLUMNS), other=0
    )
