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

from .._core import compat
from .._core.device import SWIZZLE_BYTES, WARPGROUP
from .._core.mosaic import Operand, load_with_ptx, per_thread, run_ptx, swizzled
from . import ptx
from .mosaic_plan import PANEL_BYTES, PANEL_REGISTERS, TILE

_ROW = SWIZZLE_BYTES + 16  # among 8 swizzled rows, byte b of row r is at b ^ (r * _ROW)
_QUADS = range(0, PANEL_REGISTERS, 4)


def shared_buffer(shape: Sequence[int], dtype: DTypeLike) -> Any:
    """Of (..., rows, 64 features), swizzled so that tiles move without bank conflicts."""
    return plgpu.SMEM(shape, dtype, transforms=_swizzle(dtype))


def shared_operand(ref: Any) -> Operand:
    return ref, plgpu.RefType(_swizzle(ref.dtype))


class Mover:
    """Holds each thread's byte offset for each kind of move."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        # Each lane points to 8 features of a row, and 8 lanes fill one register of the warp.
        self.narrow = per_thread({96: 1, 8: 2}, {7: _ROW, 16: 64 * (rows > 8)})
        # A thread holds two features, 8 apart, of two adjacent rows. Each 32 features are a block.
        self.wide = per_thread({28: 1, 32: 2, 64: 16}, {3: 2 * _ROW})
        self.span = per_thread({24: 2}, {7: _ROW})
        self.spilled = per_thread({WARPGROUP - 1: 16})

    def load_tile(self, ref: Any) -> Array:
        """From (rows, features) of a `shared_buffer`, as (features, rows)."""
        result = plgpu.ShapeDtypeStruct((TILE, self.rows), ref.dtype, plgpu.Layout.WGMMA)
        lines, offset = self._move_tile(ref, "ld")
        return load_with_ptx(result, lines, shared_operand(ref), offset)

    def store_tile(self, ref: Any, tile: Array) -> None:
        lines, offset = self._move_tile(ref, "st")
        run_ptx(lines, (tile, plgpu.Layout.WGMMA), shared_operand(ref), offset)

    def load_span(self, state: Any, span: int) -> Array:
        """From (tiles, rows, features) of a `shared_buffer`, as (columns, rows)."""
        rows, size = self.rows, state.dtype.itemsize
        lines = _addresses(rows, [0, SWIZZLE_BYTES // 2])
        for top in range(0, rows, 8):
            for half in range(2):
                # Registers go by instruction along the span, then by 8 rows, then by 16 bytes.
                numbers = [(2 * half + i // 2) * rows // 4 + top // 4 + i % 2 for i in range(4)]
                lines.append(
                    f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {_registers(numbers)}, "
                    f"[at{half}+{(span * rows + top) * SWIZZLE_BYTES}];"
                )
        layout = ptx.TF32_RIGHT if size == 4 else plgpu.Layout.MMA_RHS(state.dtype)
        result = plgpu.ShapeDtypeStruct((SWIZZLE_BYTES // size, rows), state.dtype, layout)
        return load_with_ptx(result, lines, shared_operand(state), self.span)

    def load_panel(self, weights: Any, result: int, top: Array, span: int) -> Array:
        """From (results, rows, columns) in global memory."""
        _, rows, columns = weights.shape
        row_bytes, count = columns * weights.dtype.itemsize, PANEL_REGISTERS
        corner = result * rows * row_bytes + span * SWIZZLE_BYTES
        lines = [
            ".reg .b32 thread, row, at; .reg .b64 from, offset; mov.u32 thread, %tid.x;",
            f"bfe.u32 row, thread, 2, 3; add.u32 row, row, ${count + 1};",
            "bfe.u32 at, thread, 5, 2; mad.lo.u32 row, at, 16, row;",
            f"and.b32 at, thread, 3; shl.b32 at, at, 2; mad.lo.u32 at, row, {row_bytes}, at;",
            f"cvt.u64.u32 offset, at; cvta.to.global.u64 from, ${count};",
            "add.u64 from, from, offset;",
            *(
                f"ld.global.b32 ${i}, [from+{corner + i % 2 * 8 * row_bytes + i // 2 * 16}];"
                for i in range(count)
            ),
        ]
        source = weights, compat.mosaic_read_only()
        return load_with_ptx(_panel_type(weights.dtype), lines, source, top)

    def spill_panel(self, panel: Array, panels: Any, index: int) -> None:
        """To shared memory, in an order where no thread reloads what another wrote."""
        given = panel, _panel_type(panel.dtype).layout
        run_ptx(_move_panel("st", index), given, (panels, plgpu.RefType()), self.spilled)

    def reload_panel(self, panels: Any, index: int) -> Array:
        result, lines = _panel_type(panels.dtype), _move_panel("ld", index)
        return load_with_ptx(result, lines, (panels, plgpu.RefType()), self.spilled)

    def _move_tile(self, ref: Any, verb: str) -> tuple[list[str], Operand]:
        count = self.rows * ref.dtype.itemsize // 8  # registers
        if ref.dtype.itemsize == 4:
            lines = _addresses(count, [0, _ROW, 32, 32 ^ _ROW])
            for i in range(count):
                address = f"at{i % 4}+{i // 4 * 16 * SWIZZLE_BYTES}"
                lines.append(_move(verb, ".shared.b32", f"${i}", address))
            return lines, self.wide
        lines, step = _addresses(count, [0]), min(count, 4)
        kind = f"matrix.sync.aligned.m8n8.x{step}.trans.shared.b16"
        for i in range(0, count, step):
            data = _registers(range(i, i + step))
            lines.append(_move(verb, kind, data, f"at0+{i * 4 * SWIZZLE_BYTES}"))
        return lines, self.narrow


def _move_panel(verb: str, index: int) -> list[str]:
    lines = _addresses(PANEL_REGISTERS, [0])
    for i in _QUADS:
        address = f"at0+{index * PANEL_BYTES + i * 4 * WARPGROUP}"
        lines.append(_move(verb, ".shared.v4.b32", _registers(range(i, i + 4)), address))
    return lines


def _addresses(count: int, flips: Sequence[int]) -> list[str]:
    """Sets at0, at1... from the ref and the thread's offset, which follow `count` registers."""
    return [
        f".reg .b32 at{i}; xor.b32 at{i}, ${count + 1}, {flip}; add.u32 at{i}, at{i}, ${count};"
        for i, flip in enumerate(flips)
    ]


def _move(verb: str, kind: str, data: str, address: str) -> str:
    return f"ld{kind} {data}, [{address}];" if verb == "ld" else f"st{kind} [{address}], {data};"


def _registers(numbers: Sequence[int]) -> str:
    return f"{{{', '.join(f'${each}' for each in numbers)}}}"


def _panel_type(dtype: Any) -> plgpu.ShapeDtypeStruct:
    shape = TILE, SWIZZLE_BYTES // dtype.itemsize
    return plgpu.ShapeDtypeStruct(shape, dtype, plgpu.Layout.MMA_LHS(dtype))


def _swizzle(dtype: DTypeLike) -> tuple[Any, ...]:
    span = SWIZZLE_BYTES // jnp.dtype(dtype).itemsize
    return swizzled(span if span < TILE else None)
