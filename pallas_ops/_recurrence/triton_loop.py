"""The recurrence in Triton: one program takes a tile of the batch through the whole sequence."""

import triton
import triton.language as tl


@triton.jit
def sweep(
    weights: tl.tensor,  # transposed: (OPERANDS * HIDDEN, PRODUCTS * HIDDEN)
    first: tl.tuple,
    constants: tl.tuple,
    inputs: tl.tuple,
    flags: tl.tuple,
    last: tl.tuple,
    outputs: tl.tuple,
    scratch: tl.tensor,
    cell: tl.constexpr,
    SHARED: tl.constexpr,  # by kind of operand, a bit for each one that all groups share
    INPUT_SLICES: tl.constexpr,
    OUTPUT_SLICES: tl.constexpr,
    PRODUCTS: tl.constexpr,
    OPERANDS: tl.constexpr,
    LENGTH: tl.constexpr,
    BATCH: tl.constexpr,
    HIDDEN: tl.constexpr,
    REVERSE: tl.constexpr,
    TF32: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    RESIDENT: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    group = program // tl.cdiv(BATCH, ROWS)
    top = program % tl.cdiv(BATCH, ROWS) * ROWS
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    in_batch = top + row < BATCH
    inside = in_batch & (column < HIDDEN)
    weights += _group(group, SHARED[0], 0) * (OPERANDS * HIDDEN * PRODUCTS * HIDDEN)
    scratch += program * (2 * OPERANDS * ROWS * WIDTH)

    carries = _load_rows(first, SHARED[1], group, top, row * HIDDEN + column, inside, BATCH, HIDDEN)
    fixed = _load_rows(
        constants, SHARED[2], group, top, row * HIDDEN + column, inside, BATCH, HIDDEN
    )
    held: tl.tuple = ()
    if RESIDENT:
        for i in tl.static_range(OPERANDS * PRODUCTS):
            held += (
                _load_weights(
                    weights, i // PRODUCTS, i % PRODUCTS, 0, PRODUCTS, HIDDEN, WIDTH, WIDTH
                ),
            )

    for turn in tl.range(LENGTH, num_stages=STAGES if RESIDENT else 1):
        time = LENGTH - 1 - turn if REVERSE else turn
        given: tl.tuple = ()
        for i in tl.static_range(len(inputs)):
            start = (_group(group, SHARED[3], i) * LENGTH + time) * BATCH + top
            tile = (
                inputs[i]
                + start * (INPUT_SLICES[i] * HIDDEN)
                + (row * (INPUT_SLICES[i] * HIDDEN) + column)
            )
            for part in tl.static_range(INPUT_SLICES[i]):
                given += (tl.load(tile + part * HIDDEN, inside, other=0),)
        for i in tl.static_range(len(flags)):
            start = (_group(group, SHARED[4], i) * LENGTH + time) * BATCH + top
            flag = tl.load(flags[i] + start + row, in_batch, other=0) != 0
            given += (tl.broadcast_to(flag, (ROWS, WIDTH)),)

        states: tl.tuple = ()
        for i in tl.static_range(OPERANDS):
            states += (_as_state(carries[i], column, HIDDEN, WIDTH, TF32),)
        if RESIDENT:
            products = _multiply_held(states, held, PRODUCTS, TF32)
        else:
            slot = scratch + turn % 2 * (OPERANDS * ROWS * WIDTH)
            products = _multiply_streamed(
                states, weights, slot, PRODUCTS, HIDDEN, ROWS, WIDTH, DEPTH, TF32
            )
        carries, results = cell(products + carries + fixed + given)

        start = (group * LENGTH + time) * BATCH + top
        for i in tl.static_range(len(outputs)):
            # OUTPUT_SLICES holds where each output's slices begin among the results, and their end.
            stride = (OUTPUT_SLICES[i + 1] - OUTPUT_SLICES[i]) * HIDDEN
            target = outputs[i] + start * stride + (row * stride + column)
            for part in tl.static_range(OUTPUT_SLICES[i], OUTPUT_SLICES[i + 1]):
                tl.store(target + (part - OUTPUT_SLICES[i]) * HIDDEN, results[part], inside)

    for i in tl.static_range(len(last)):
        tl.store(
            last[i] + (group * BATCH + top) * HIDDEN + (row * HIDDEN + column), carries[i], inside
        )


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
    BATCH: tl.constexpr,
    HIDDEN: tl.constexpr,
) -> tl.tuple:
    tiles: tl.tuple = ()
    for i in tl.static_range(len(pointers)):
        start = (_group(group, SHARED, i) * BATCH + top) * HIDDEN
        tiles += (tl.load(pointers[i] + start + offsets, inside, other=0),)
    return tiles


@triton.jit
def _load_weights(
    weights: tl.tensor,
    operand: tl.tensor,
    product: tl.tensor,
    start: tl.tensor,
    PRODUCTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    row, column = start + tl.arange(0, DEPTH)[:, None], tl.arange(0, WIDTH)[None, :]
    offsets = (operand * HIDDEN + row) * (PRODUCTS * HIDDEN) + product * HIDDEN + column
    return tl.load(weights + offsets, (row < HIDDEN) & (column < HIDDEN), other=0)


@triton.jit
def _as_state(
    carry: tl.tensor,
    column: tl.tensor,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    TF32: tl.constexpr,
) -> tl.tensor:
    if HIDDEN < WIDTH:
        # Padding can turn NaN, as 0 * inf, and zero weights would pass that on.
        carry = tl.where(column < HIDDEN, carry, tl.zeros_like(carry))
    if TF32:
        # Tensor cores truncate float32, and over a long sequence that bias would add up.
        rounded = (carry.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
        carry = tl.where(carry == carry, rounded.to(tl.float32, bitcast=True), carry)
    return carry


@triton.jit
def _multiply_held(
    states: tl.tuple, held: tl.tuple, PRODUCTS: tl.constexpr, TF32: tl.constexpr
) -> tl.tuple:
    products: tl.tuple = ()
    for product in tl.static_range(PRODUCTS):
        total = tl.zeros(states[0].shape, tl.float32)
        for i in tl.static_range(len(states)):
            total = tl.dot(
                states[i], held[i * PRODUCTS + product], total, "tf32" if TF32 else "ieee"
            )
        products += (total,)
    return products


@triton.jit
def _multiply_streamed(
    states: tl.tuple,
    weights: tl.tensor,
    slot: tl.tensor,
    PRODUCTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    TF32: tl.constexpr,
) -> tl.tuple:
    """Triton cannot slice a tile, so the state goes through memory to be read DEPTH at a time."""
    slot += tl.arange(0, ROWS)[:, None] * WIDTH
    for i in tl.static_range(len(states)):
        tl.store(slot + i * ROWS * WIDTH + tl.arange(0, WIDTH)[None, :], states[i])
    tl.debug_barrier()
    totals: tl.tuple = ()
    for _ in tl.static_range(PRODUCTS):
        totals += (tl.zeros((ROWS, WIDTH), tl.float32),)
    for block in range(len(states) * tl.cdiv(HIDDEN, DEPTH)):
        operand, start = block // tl.cdiv(HIDDEN, DEPTH), block % tl.cdiv(HIDDEN, DEPTH) * DEPTH
        state = tl.load(slot + operand * (ROWS * WIDTH) + start + tl.arange(0, DEPTH)[None, :])
        sums: tl.tuple = ()
        for product in tl.static_range(PRODUCTS):
            part = _load_weights(weights, operand, product, start, PRODUCTS, HIDDEN, DEPTH, WIDTH)
            sums += (tl.dot(state, part, totals[product], "tf32" if TF32 else "ieee"),)
        totals = sums
    return totals
