"""Stores a tile to rows that are not 16-byte aligned, which TMA cannot address."""

from typing import Any

from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops._runtime import mosaic as instructions
from pallas_ops._runtime.device import SWIZZLE_BYTES

_WARP_ROWS = 16


def store_unaligned(
    tile: Array, staged: Any, out: Any, group: Array, row: Array, column: Array
) -> None:
    """Stores the part of `tile` that lies inside `out`.

    Each warp passes its rows through `staged`, in shared memory, so that its stores coalesce.
    """
    _, rows, columns = out.shape
    size = out.dtype.itemsize
    runs = range(SWIZZLE_BYTES // (32 * size))
    cells = [(r, run) for r in range(_WARP_ROWS) for run in runs]
    lines = [
        f".reg .b{8 * size} value<{len(cells)}>; .reg .pred inside<{len(runs)}>, p;",
        ".reg .b32 lane, top, left, from, at; .reg .b64 to, wide;",
        "mov.u32 lane, %laneid; mov.u32 top, %tid.x; bfe.u32 top, top, 5, 2;",
        f"mad.lo.u32 from, top, {_WARP_ROWS * SWIZZLE_BYTES}, $0;",
        f"mad.lo.u32 from, lane, {size}, from;",
        f"mad.lo.u32 top, top, {_WARP_ROWS}, $3; add.u32 left, lane, $4;",
        f"cvt.u64.u32 wide, top; mad.wide.u32 to, $2, {rows}, wide;",
        f"cvt.u64.u32 wide, left; mad.lo.u64 to, to, {columns}, wide;",
        f"cvta.to.global.u64 wide, $1; mad.lo.u64 to, to, {size}, wide;",
        *(f"setp.lt.s32 inside{run}, left, {columns - 32 * run};" for run in runs),
        "bar.warp.sync -1;",
    ]
    for i, (r, run) in enumerate(cells):
        swizzled = 32 * size * run ^ 16 * (r % 8)
        lines.append(f"xor.b32 at, from, {swizzled};")
        lines.append(f"ld.shared.b{8 * size} value{i}, [at+{r * SWIZZLE_BYTES}];")
    lines.append("bar.warp.sync -1;")
    for i, (r, run) in enumerate(cells):
        lines.append(f"setp.lt.and.s32 p, top, {rows - r}, inside{run};")
        lines.append(f"@p st.global.b{8 * size} [to+{32 * size * run}], value{i};")
        if run == runs[-1]:
            lines.append(f"add.u64 to, to, {columns * size};")

    staged[...] = tile
    swizzled_ref = plgpu.RefType(instructions.swizzled())
    instructions.run_ptx(lines, (staged, swizzled_ref), (out, plgpu.RefType()), group, row, column)
