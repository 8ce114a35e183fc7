"""Instructions that Mosaic kernels need and Pallas lacks."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops._compat import compat

from .device import SWIZZLE_BYTES

utils = compat.mosaic_utils()
LOG2_E = math.log2(math.e)
# Kernels place their own barriers.
COMPILER_PARAMS = plgpu.CompilerParams(
    lowering_semantics=plgpu.LoweringSemantics.Lane,
    unsafe_no_auto_barriers=True,
    reduction_scratch_bytes=0,
)

# An operand of inline PTX: a scalar, or a (ref, type) pair, which passes the ref's address.
type Operand = Array | tuple[Any, Any]


def divide(value: Array, divisor: int) -> tuple[Array, Array]:
    """Computes `divmod` of a non-negative int32, without the corrections for its sign."""
    return lax.div(value, jnp.int32(divisor)), lax.rem(value, jnp.int32(divisor))


def swizzled(tile_columns: int | None = None) -> tuple[Any, ...]:
    """Returns transforms that swizzle shared memory, and tile it by 8 rows if given a width."""
    transforms: Any = plgpu  # Pallas's annotations make these classes abstract
    tiling = [transforms.TilingTransform((8, tile_columns))] if tile_columns else []
    return *tiling, transforms.SwizzleTransform(SWIZZLE_BYTES)


def exp2(tile: Array) -> Array:
    """Computes 2**x within 2 ulp, flushing subnormals to 0."""
    return elementwise("ex2.approx.ftz.f32", tile, plgpu.Layout.WGMMA)


def reciprocal(tile: Array) -> Array:
    """Computes 1 / x within 1 ulp, flushing subnormals to 0."""
    return elementwise("rcp.approx.ftz.f32", tile, plgpu.Layout.WGMMA)


def await_previous_kernel() -> None:
    """Waits for the previous kernel, and lets the next start (programmatic dependent launch)."""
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
    pairs = [each if isinstance(each, tuple) else (each, plgpu.Layout.WG_SPLAT) for each in args]

    @plgpu.inline_mgpu(arg_types=tuple(kind for _, kind in pairs))
    def run(_: Any, *values: Any) -> None:
        given = [
            value.registers.item()
            if isinstance(value, mgpu.FragmentedArray)
            else compat.mosaic_address(value)
            for value in values
        ]
        utils.inline_ptx("\n".join(["{", *lines, "}"]), *given, convergent=True)

    run(*(value for value, _ in pairs))


def words(array: Any) -> list[Any]:
    """Returns one thread's share of a tile, as 32-bit words."""
    return [each for register in array.registers.flat for each in compat.mosaic_words(register)]


def like(array: Any, words: Sequence[Any]) -> Any:
    """Rebuilds a tile like `array` from 32-bit words. It is the inverse of `words`."""
    old = array.registers
    count = len(words) // old.size
    registers = [
        compat.mosaic_register(words[i : i + count], old.flat[0].type)
        for i in range(0, len(words), count)
    ]
    return mgpu.FragmentedArray(
        _registers=np.array(registers, dtype=object).reshape(old.shape),
        _layout=array.layout,
        _is_signed=array.is_signed,
    )
