"""Instructions that Mosaic kernels need and Pallas lacks."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from . import compat
from .device import SWIZZLE_BYTES, WARPGROUP

utils = compat.mosaic_utils()
LOG2_E = math.log2(math.e)
# Kernels place their own barriers.
COMPILER_PARAMS = plgpu.CompilerParams(
    lowering_semantics=plgpu.LoweringSemantics.Lane,
    unsafe_no_auto_barriers=True,
    reduction_scratch_bytes=0,
)

# A scalar, a tile with its layout for one thread's `words`, or a ref with its type for an address.
type Operand = Array | tuple[Any, Any]


def divide(value: Array, divisor: int) -> tuple[Array, Array]:
    """`divmod` of an int32 that is not negative, which spares the corrections for its sign."""
    return lax.div(value, jnp.int32(divisor)), lax.rem(value, jnp.int32(divisor))


def swizzled(tile_columns: int | None = None) -> tuple[Any, ...]:
    """Transforms for shared memory in swizzled rows, and in tiles of 8 rows if given a width."""
    transforms: Any = plgpu  # its annotations call them abstract
    tiling = [transforms.TilingTransform((8, tile_columns))] if tile_columns else []
    return *tiling, transforms.SwizzleTransform(SWIZZLE_BYTES)


def exp2(tile: Array) -> Array:
    """Within 2 ulp, and 0 in place of a subnormal."""
    return elementwise("ex2.approx.ftz.f32", tile, plgpu.Layout.WGMMA)


def reciprocal(tile: Array) -> Array:
    """Within 1 ulp, and 0 in place of a subnormal."""
    return elementwise("rcp.approx.ftz.f32", tile, plgpu.Layout.WGMMA)


def await_previous_kernel() -> None:
    """For programmatic dependent launch. The next kernel may then start its own prologue."""
    plgpu.griddepcontrol_wait()
    plgpu.griddepcontrol_launch_dependents()


def elementwise(instruction: str, tile: Array, layout: Any) -> Array:
    """Applies a unary instruction to a float32 tile."""

    @plgpu.inline_mgpu(
        arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(tile.shape, jnp.float32, layout)
    )
    def apply(_: Any, array: Any) -> Any:
        word = utils.dtype_to_ir_type(jnp.int32)
        text = f"{instruction} $0, $1;"
        return like(
            array, [utils.inline_ptx(text, each, result_types=word) for each in words(array)]
        )

    return apply(tile)


def run_ptx(lines: Iterable[str], *args: Operand) -> None:
    """Runs PTX for its effects."""
    _inline(lines, args, None)


def load_with_ptx(result: plgpu.ShapeDtypeStruct, lines: Iterable[str], *args: Operand) -> Array:
    """Runs PTX whose first operands are one thread's `words` of the result."""
    return _inline(lines, args, result)


def per_thread(*sums: dict[int, int]) -> Operand:
    """A number for each thread: the XOR of the sums of `(thread & mask) * factor`, by mask.

    It passes through a shuffle. Otherwise ptxas would work it out again in each turn of a loop.
    """
    lines = [".reg .b32 thread, part, sum, total; mov.u32 thread, %tid.x; mov.u32 total, 0;"]
    for terms in sums:
        lines.append("mov.u32 sum, 0;")
        for mask, factor in terms.items():
            lines.append(f"and.b32 part, thread, {mask}; mad.lo.u32 sum, part, {factor}, sum;")
        lines.append("xor.b32 total, total, sum;")
    lines.append("shfl.sync.idx.b32 $0, total, thread, 31, -1;")
    layout = plgpu.Layout.WG_STRIDED((WARPGROUP,), vec_size=1)
    return load_with_ptx(plgpu.ShapeDtypeStruct((WARPGROUP,), jnp.int32, layout), lines), layout


def _inline(lines: Iterable[str], args: Iterable[Operand], result: Any) -> Any:
    pairs = [each if isinstance(each, tuple) else (each, plgpu.Layout.WG_SPLAT) for each in args]

    def operands(value: Any) -> list[Any]:
        if not isinstance(value, mgpu.FragmentedArray):
            return [compat.mosaic_address(value)]
        return words(value) if value.shape else [value.registers.item()]

    @plgpu.inline_mgpu(arg_types=tuple(kind for _, kind in pairs), return_type=result)
    def run(_: Any, *values: Any) -> Any:
        text = "\n".join(["{", *lines, "}"])
        given = [each for value in values for each in operands(value)]
        if result is None:
            utils.inline_ptx(text, *given, convergent=True)
            return None
        layout = result.layout.to_mgpu()
        kind = layout.registers_element_type(utils.dtype_to_ir_type(result.dtype))
        shape = layout.registers_shape(result.shape)
        types = [utils.dtype_to_ir_type(jnp.int32)] * (
            math.prod(shape) * utils.bitwidth(kind) // 32
        )
        loaded = utils.inline_ptx(
            text, *given, result_types=types, has_side_effects=True, convergent=True
        )
        return _tile(loaded, kind, shape, layout, utils.is_signed(result.dtype))

    return run(*(value for value, _ in pairs))


def words(array: Any) -> list[Any]:
    """One thread's share of a tile, 32 bits at a time."""
    return [each for register in array.registers.flat for each in compat.mosaic_words(register)]


def like(array: Any, words: Sequence[Any]) -> Any:
    """The inverse of `words`."""
    registers = array.registers
    return _tile(words, registers.flat[0].type, registers.shape, array.layout, array.is_signed)


def _tile(
    words: Sequence[Any], kind: Any, shape: tuple[int, ...], layout: Any, is_signed: bool | None
) -> Any:
    count = len(words) // math.prod(shape)
    registers = [
        compat.mosaic_register(words[i : i + count], kind) for i in range(0, len(words), count)
    ]
    return mgpu.FragmentedArray(
        _registers=np.array(registers, dtype=object).reshape(shape),
        _layout=layout,
        _is_signed=is_signed,
    )
