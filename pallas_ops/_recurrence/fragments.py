"""Moves values between memory and the registers where matrix instructions want them.

Pallas could do these moves, but it writes hundreds of operations for each, and a wide layer then
takes several times as long to compile.

A panel of weights is 64 rows of 128 bytes, and a span of the state is 128 bytes of each row. Which
thread holds which of those bytes is the same in every dtype.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from .._core.device import SWIZZLE_BYTES, WARPGROUP
from .._core.mosaic import Operand, load_with_ptx, run_ptx, swizzled
from . import ptx
from .mosaic_plan import PANEL_BYTES, PANEL_REGISTERS, TILE

_THREAD = f".reg .b32 thread, at; mov.u32 thread, %tid.x; and.b32 thread, thread, {WARPGROUP - 1};"
_QUADS = range(0, PANEL_REGISTERS, 4)
_ROW = SWIZZLE_BYTES + 16  # among 8 swizzled rows, byte b of row r is at b ^ (r * _ROW)


def shared_buffer(shape: Sequence[int], dtype: DTypeLike) -> Any:
    """Of (..., rows, 64 features), swizzled so that tiles move without bank conflicts."""
    return plgpu.SMEM(shape, dtype, transforms=_swizzle(dtype))


def load_tile(ref: Any) -> Array:
    """From (rows, features) of a `shared_buffer`, as (features, rows)."""
    result = plgpu.ShapeDtypeStruct(ref.shape[::-1], ref.dtype, plgpu.Layout.WGMMA)
    lines, moves = _tile_moves(ref, "ld")
    lines += [f"{instruction} {registers}, {address};" for instruction, registers, address in moves]
    return load_with_ptx(result, lines, shared_operand(ref))


def store_tile(ref: Any, tile: Array) -> None:
    lines, moves = _tile_moves(ref, "st")
    lines += [f"{instruction} {address}, {registers};" for instruction, registers, address in moves]
    run_ptx(lines, (tile, plgpu.Layout.WGMMA), shared_operand(ref))


def load_panel(weights: Any, result: int, top: Array, span: int) -> Array:
    """From (results, rows, columns) in global memory."""
    _, rows, columns = weights.shape
    row_bytes = columns * weights.dtype.itemsize
    corner = result * rows * row_bytes + span * SWIZZLE_BYTES
    lines = [
        f"{_THREAD} .reg .b32 row; .reg .b64 from, offset;",
        f"bfe.u32 row, thread, 2, 3; add.u32 row, row, ${PANEL_REGISTERS + 1};",
        "shr.u32 at, thread, 5; mad.lo.u32 row, at, 16, row;",
        f"and.b32 at, thread, 3; shl.b32 at, at, 2; mad.lo.u32 at, row, {row_bytes}, at;",
        f"cvt.u64.u32 offset, at; cvta.to.global.u64 from, ${PANEL_REGISTERS};",
        "add.u64 from, from, offset;",
        *(
            f"ld.global.b32 ${i}, [from+{corner + i % 2 * 8 * row_bytes + i // 2 * 16}];"
            for i in range(PANEL_REGISTERS)
        ),
    ]
    return load_with_ptx(_panel_type(weights), lines, (weights, plgpu.RefType()), top)


def spill_panel(panel: Array, panels: Any, index: int) -> None:
    """To shared memory, in an order that only `reload_panel` reads. No thread reads another's."""
    lines = [f"{_THREAD} mad.lo.u32 at, thread, 16, ${PANEL_REGISTERS};"]
    lines += [f"st.shared.v4.b32 {_spilled_at(index, i)}, {_quad(i)};" for i in _QUADS]
    run_ptx(lines, (panel, _panel_type(panel).layout), (panels, plgpu.RefType()))


def reload_panel(panels: Any, index: int) -> Array:
    lines = [f"{_THREAD} mad.lo.u32 at, thread, 16, ${PANEL_REGISTERS};"]
    lines += [f"ld.shared.v4.b32 {_quad(i)}, {_spilled_at(index, i)};" for i in _QUADS]
    return load_with_ptx(_panel_type(panels), lines, (panels, plgpu.RefType()))


def load_span(state: Any, span: int) -> Array:
    """From (tiles, rows, features) of a `shared_buffer`, as (columns, rows)."""
    rows, size = state.shape[1], state.dtype.itemsize
    lines = [
        f"{_THREAD} .reg .b32 row, half<2>; and.b32 row, thread, 7; mul.lo.u32 row, row, {_ROW};",
        "and.b32 at, thread, 24; shl.b32 at, at, 1; xor.b32 at, at, row;",
        f"add.u32 half0, at, ${rows}; xor.b32 at, at, 64; add.u32 half1, at, ${rows};",
    ]
    for top in range(0, rows, 8):
        for half in range(2):
            # Registers go by instruction along the span, then by 8 rows, then by 16 bytes.
            numbers = [(2 * half + i // 2) * rows // 4 + top // 4 + i % 2 for i in range(4)]
            lines.append(
                f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {_registers(numbers)}, "
                f"[half{half}+{(span * rows + top) * SWIZZLE_BYTES}];"
            )
    layout = ptx.TF32_RIGHT if size == 4 else plgpu.Layout.MMA_RHS(state.dtype)
    result = plgpu.ShapeDtypeStruct((SWIZZLE_BYTES // size, rows), state.dtype, layout)
    return load_with_ptx(result, lines, shared_operand(state))


def shared_operand(ref: Any) -> Operand:
    return ref, plgpu.RefType(_swizzle(ref.dtype))


def _swizzle(dtype: DTypeLike) -> tuple[Any, ...]:
    span = SWIZZLE_BYTES // jnp.dtype(dtype).itemsize
    return swizzled(span if span < TILE else None)


def _tile_moves(ref: Any, verb: str) -> tuple[list[str], list[tuple[str, str, str]]]:
    """Lines that find this thread's addresses, then each move's instruction, data and address."""
    rows, size = ref.shape[0], ref.dtype.itemsize
    count = rows * size // 8  # registers; the ref's address follows them
    lines = [f"{_THREAD} .reg .b32 row, piece, at<4>;"]
    if size == 2:
        # Each lane points to 8 features of a row, and 8 lanes fill one register of the warp.
        step = min(count, 4)
        lines += [
            f"and.b32 row, thread, 7; mul.lo.u32 row, row, {_ROW};",
            f"and.b32 at, thread, {16 * (step // 4)}; mad.lo.u32 row, at, 64, row;",
            "and.b32 piece, thread, 96; and.b32 at, thread, 8; mad.lo.u32 piece, at, 2, piece;",
            f"xor.b32 at, piece, row; add.u32 at, at, ${count};",
        ]
        instruction = f"{verb}matrix.sync.aligned.m8n8.x{step}.trans.shared.b16"
        return lines, [
            (instruction, _registers(range(i, i + step)), f"[at+{i * 4 * SWIZZLE_BYTES}]")
            for i in range(0, count, step)
        ]
    # A thread holds two features, 8 apart, of two adjacent rows. Each 32 features are a block.
    lines += [
        f"and.b32 row, thread, 3; mul.lo.u32 row, row, {2 * _ROW}; and.b32 piece, thread, 28;",
        "and.b32 at, thread, 32; mad.lo.u32 piece, at, 2, piece;",
        "and.b32 at, thread, 64; mad.lo.u32 piece, at, 16, piece; xor.b32 piece, piece, row;",
    ]
    for i in range(4):
        moved = (i // 2 * 32) ^ (i % 2 * _ROW)
        lines.append(f"xor.b32 at{i}, piece, {moved}; add.u32 at{i}, at{i}, ${count};")
    return lines, [
        (f"{verb}.shared.b32", f"${i}", f"[at{i % 4}+{i // 4 * 8 * TILE * size}]")
        for i in range(count)
    ]


def _panel_type(like: Any) -> plgpu.ShapeDtypeStruct:
    shape = TILE, SWIZZLE_BYTES // like.dtype.itemsize
    return plgpu.ShapeDtypeStruct(shape, like.dtype, plgpu.Layout.MMA_LHS(like.dtype))


def _spilled_at(index: int, register: int) -> str:
    return f"[at+{index * PANEL_BYTES + register * 4 * WARPGROUP}]"


def _quad(first: int) -> str:
    return _registers(range(first, first + 4))


def _registers(numbers: Sequence[int]) -> str:
    return f"{{{', '.join(f'${each}' for each in numbers)}}}"
