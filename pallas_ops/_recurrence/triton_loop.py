"""The recurrence in Triton: one program takes a tile of the batch through the whole sequence."""

from dataclasses import dataclass

import triton
import triton.language as tl


@dataclass(frozen=True)
class Sizes:
    """See `Loop` and `Plan`."""

    length: int
    batch: int
    hidden: int
    rows: int
    width: int
    depth: int
    resident: bool
    stages: int
    true_float32: bool


@triton.jit
def sweep(
    weights: tl.tuple,  # transposed: (operands * H, results * H)
    first: tl.tuple,
    constants: tl.tuple,
    inputs: tl.tuple,
    flags: tl.tuple,
    reverse: tl.tuple,
    lengths: tl.tuple,
    last: tl.tuple,
    outputs: tl.tuple,
    scratch: tl.tuple,
    cell: tl.constexpr,
    SHARED: tl.constexpr,  # by kind of operand, a bit for each one that all groups share
    # Each of these begins with a 0, so that it is never empty.
    INPUT_SLICES: tl.constexpr,
    OUTPUT_SLICES: tl.constexpr,  # running totals
    MATRICES: tl.constexpr,  # the results and the operands of each
    SIZES: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = SIZES.rows
    WIDTH: tl.constexpr = SIZES.width
    H: tl.constexpr = SIZES.hidden
    ACROSS: tl.constexpr = (H + WIDTH - 1) // WIDTH
    DOWN: tl.constexpr = (SIZES.batch + ROWS - 1) // ROWS
    program = tl.program_id(0).to(tl.int64)
    group, top = program // (DOWN * ACROSS), program // ACROSS % DOWN * ROWS
    row = tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % ACROSS * WIDTH + tl.arange(0, WIDTH)[None, :]
    in_batch = top + row < SIZES.batch
    inside = in_batch & (column < H)

    carries = _load_rows(first, SHARED[1], group, top, row * H + column, inside, SIZES)
    fixed = _load_rows(constants, SHARED[2], group, top, row * H + column, inside, SIZES)
    held: tl.tuple = ()
    for i in tl.static_range(len(weights)):
        start = _group(group, SHARED[0], i) * (MATRICES[2 * i + 1] * MATRICES[2 * i + 2] * H * H)
        held += (_hold(weights[i] + start, MATRICES[2 * i + 1], MATRICES[2 * i + 2], SIZES),)
    backwards = tl.load(reverse[0] + _group(group, SHARED[5], 0)) != 0
    steps = SIZES.length
    if len(lengths) > 0:
        own = lengths[0] + _group(group, SHARED[6], 0) * SIZES.batch + top + row
        steps = tl.max(tl.load(own, in_batch, other=0))

    for turn in tl.range(steps, num_stages=SIZES.stages if SIZES.resident else 1):
        time = tl.where(backwards, steps - 1 - turn, turn)
        given: tl.tuple = ()
        for i in tl.static_range(len(inputs)):
            start = (_group(group, SHARED[3], i) * SIZES.length + time) * SIZES.batch + top
            stride = INPUT_SLICES[i + 1] * H
            tile = inputs[i] + start * stride + (row * stride + column)
            for part in tl.static_range(INPUT_SLICES[i + 1]):
                given += (tl.load(tile + part * H, inside, other=0),)
        for i in tl.static_range(len(flags)):
            start = (_group(group, SHARED[4], i) * SIZES.length + time) * SIZES.batch + top
            flag = tl.load(flags[i] + start + row, in_batch, other=0) != 0
            given += (tl.broadcast_to(flag, (ROWS, WIDTH)),)
        slots: tl.tuple = ()
        for i in tl.static_range(len(weights)):
            slots += (scratch[i] + (2 * program + turn % 2) * (MATRICES[2 * i + 2] * ROWS * WIDTH),)
        carries, results = cell(carries + fixed + given, held, slots, SIZES)
        start = (group * SIZES.length + time) * SIZES.batch + top
        _store(outputs, results, start, row, column, inside, OUTPUT_SLICES, H)

    if len(lengths) > 0:
        zeros: tl.tuple = ()
        for _ in tl.static_range(OUTPUT_SLICES[len(outputs)]):
            zeros += (tl.zeros((ROWS, WIDTH), tl.float32),)
        for skipped in range(steps, SIZES.length):
            start = (group * SIZES.length + skipped) * SIZES.batch + top
            _store(outputs, zeros, start, row, column, inside, OUTPUT_SLICES, H)
    for i in tl.static_range(len(last)):
        tl.store(last[i] + (group * SIZES.batch + top) * H + (row * H + column), carries[i], inside)


@triton.jit
def multiply(
    held: tl.tuple, slot: tl.tensor, operands: tl.tuple, RESULTS: tl.constexpr, SIZES: tl.constexpr
) -> tl.tuple:
    ROWS: tl.constexpr = SIZES.rows
    WIDTH: tl.constexpr = SIZES.width
    PRECISION: tl.constexpr = "ieee" if SIZES.true_float32 else "tf32"
    totals: tl.tuple = ()
    if SIZES.resident:
        for result in tl.static_range(RESULTS):
            total = tl.zeros((ROWS, WIDTH), tl.float32)
            for i in tl.static_range(len(operands)):
                state = _as_state(operands[i], SIZES)
                total = tl.dot(state, held[i * RESULTS + result], total, PRECISION)
            totals += (total,)
    else:
        # Triton cannot slice a tile, so operands go through memory to be read a part at a time.
        AREA: tl.constexpr = ROWS * WIDTH
        PARTS: tl.constexpr = (SIZES.hidden + SIZES.depth - 1) // SIZES.depth
        rows = slot + tl.arange(0, ROWS)[:, None] * WIDTH
        for i in tl.static_range(len(operands)):
            tl.store(rows + i * AREA + tl.arange(0, WIDTH)[None, :], _as_state(operands[i], SIZES))
        tl.debug_barrier()
        for _ in tl.static_range(RESULTS):
            totals += (tl.zeros((ROWS, WIDTH), tl.float32),)
        for block in range(len(operands) * PARTS):
            operand, start = block // PARTS, block % PARTS * SIZES.depth
            state = tl.load(rows + operand * AREA + start + tl.arange(0, SIZES.depth)[None, :])
            sums: tl.tuple = ()
            for result in tl.static_range(RESULTS):
                part = _load_weights(held[0], operand, result, start, RESULTS, SIZES.depth, SIZES)
                sums += (tl.dot(state, part, totals[result], PRECISION),)
            totals = sums
    return totals


@triton.jit
def _group(group: tl.tensor, SHARED: tl.constexpr, OPERAND: tl.constexpr) -> tl.tensor:
    return group * (1 - (SHARED >> OPERAND & 1))


@triton.jit
def _load_rows(
    pointers: tl.tuple,
    SHARED: tl.constexpr,
    group: tl.tensor,
    top: tl.tensor,
    offsets: tl.tensor,
    inside: tl.tensor,
    SIZES: tl.constexpr,
) -> tl.tuple:
    tiles: tl.tuple = ()
    for i in tl.static_range(len(pointers)):
        start = (_group(group, SHARED, i) * SIZES.batch + top) * SIZES.hidden
        tiles += (tl.load(pointers[i] + start + offsets, inside, other=0),)
    return tiles


@triton.jit
def _store(
    outputs: tl.tuple,
    tiles: tl.tuple,
    start: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    SLICES: tl.constexpr,
    H: tl.constexpr,
) -> None:
    for i in tl.static_range(len(outputs)):
        stride = (SLICES[i + 1] - SLICES[i]) * H
        target = outputs[i] + start * stride + (row * stride + column)
        for part in tl.static_range(SLICES[i], SLICES[i + 1]):
            tl.store(target + (part - SLICES[i]) * H, tiles[part], inside)


@triton.jit
def _hold(
    weights: tl.tensor, RESULTS: tl.constexpr, OPERANDS: tl.constexpr, SIZES: tl.constexpr
) -> tl.tuple:
    """Their blocks if they stay on chip, or else where they are."""
    held: tl.tuple = ()
    if SIZES.resident:
        for i in tl.static_range(OPERANDS * RESULTS):
            held += (
                _load_weights(weights, i // RESULTS, i % RESULTS, 0, RESULTS, SIZES.width, SIZES),
            )
    else:
        held += (weights,)
    return held


@triton.jit
def _load_weights(
    weights: tl.tensor,
    operand: tl.tensor,
    result: tl.tensor,
    start: tl.tensor,
    RESULTS: tl.constexpr,
    DEPTH: tl.constexpr,
    SIZES: tl.constexpr,
) -> tl.tensor:
    H: tl.constexpr = SIZES.hidden
    row, column = start + tl.arange(0, DEPTH)[:, None], tl.arange(0, SIZES.width)[None, :]
    offsets = (operand * H + row) * (RESULTS * H) + result * H + column
    return tl.load(weights + offsets, (row < H) & (column < H), other=0)


@triton.jit
def _as_state(tile: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    if SIZES.hidden < SIZES.width:
        # Padding can turn NaN, as 0 * inf, and zero weights would pass that on.
        tile = tl.where(
            tl.arange(0, SIZES.width)[None, :] < SIZES.hidden, tile, tl.zeros_like(tile)
        )
    if tile.dtype == tl.float32 and not SIZES.true_float32:
        # Tensor cores truncate float32, and over a long sequence that bias would add up.
        rounded = (tile.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
        tile = tl.where(tile == tile, rounded.to(tl.float32, bitcast=True), tile)
    return tile
