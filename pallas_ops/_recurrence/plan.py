"""Fits a step to the GPU: who computes what, and where the weights live."""

from dataclasses import dataclass

from .._core import device as devices
from .._core import tuning
from .._core.device import Device
from .._core.sizes import ceil_div, next_power_of_2
from .graph import UnsupportedCellError
from .loop import Loop
from .step import Step, compile_forward, compile_training

# Features are the M of Mosaic's matrix instructions and the batch is their N, which can be small.
MOSAIC_TILE = 64
MOSAIC_ROWS = 8
SWIZZLE_BYTES = 128
TRITON_ROWS = 16  # the least that tl.dot takes
TRITON_MAX_WIDTH = 2048  # products * H: their accumulators must fit one block's registers

_HOPPER_SHARED_BYTES = 227 * 1024
_ALIGNMENT_BYTES = 4 * 1024  # barriers, flags and the gaps between buffers
_REGISTERS_PER_BLOCK, _REGISTERS_PER_THREAD, _WARPGROUP = 64 * 1024, 255, 128


@dataclass(frozen=True)
class MosaicPlan:
    tiles: int  # of MOSAIC_TILE features
    warpgroups: int  # each computes an equal share of the tiles
    span: int  # the columns of the weights in one swizzled row
    spans: int
    register_spans: int  # the other spans of the weights live in shared memory
    chains: int  # independent accumulators for each product
    chunk: int  # steps moved by one copy
    stages: int  # input chunks in shared memory


def plan_mosaic(step: Step, hidden: int) -> MosaicPlan | None:
    """None if the weights and one step's streams do not fit a block."""
    signature = step.signature
    itemsize = signature.operand_dtype.itemsize
    tiles = max(ceil_div(hidden, MOSAIC_TILE), 1)
    settings = tuning.lookup(__package__, "mosaic", tiles=tiles, itemsize=itemsize)
    wanted = min(settings["warpgroups"], tiles)
    warpgroups = next(count for count in range(wanted, tiles + 1) if tiles % count == 0)
    share = tiles // warpgroups

    span = SWIZZLE_BYTES // itemsize
    spans = signature.operands * tiles * MOSAIC_TILE // span
    span_bytes = signature.products * tiles * MOSAIC_TILE * SWIZZLE_BYTES
    chains = max(1, settings["chains"] // (share * signature.products))
    live_tiles = share * (signature.products * chains + sum(map(len, signature.dtypes[1:])))
    registers = min(_REGISTERS_PER_THREAD, _REGISTERS_PER_BLOCK // (warpgroups * _WARPGROUP))
    registers -= settings["spare_registers"] + live_tiles * MOSAIC_TILE * MOSAIC_ROWS // _WARPGROUP
    if registers < 0:
        return None
    register_spans = min(spans, 4 * registers * warpgroups * _WARPGROUP // span_bytes)

    free = _HOPPER_SHARED_BYTES - _ALIGNMENT_BYTES - (spans - register_spans) * span_bytes
    free -= 2 * spans * MOSAIC_ROWS * SWIZZLE_BYTES
    stages = settings["stages"]
    element_bytes = stages * sum(each.dtype.itemsize * each.slices for each in signature.inputs)
    element_bytes += 2 * sum(each.dtype.itemsize * each.slices for each in step.output_streams)
    step_bytes = MOSAIC_ROWS * (tiles * MOSAIC_TILE * element_bytes + 4 * stages * signature.flags)
    chunk = min(settings["chunk"], free // step_bytes)
    if chunk < 1:
        return None
    return MosaicPlan(tiles, warpgroups, span, spans, register_spans, chains, chunk, stages)


@dataclass(frozen=True)
class TritonPlan:
    width: int  # H, rounded up to a power of two
    resident: bool  # the weights stay on chip; otherwise each step streams them from L2
    depth: int  # rows of the transposed weights streamed at a time
    warps: int
    stages: int


def plan_triton(loop: Loop, step: Step) -> TritonPlan:
    signature = step.signature
    width = max(next_power_of_2(loop.hidden), 16)
    row_bytes = signature.products * width * signature.operand_dtype.itemsize
    settings = tuning.lookup(__package__, "triton", width=width, true_float32=loop.true_float32)
    resident = signature.operands * width * row_bytes <= settings["resident_bytes"]
    depth = next_power_of_2(settings["streamed_bytes"] // row_bytes + 1) // 2
    depth = min(max(depth, 16), width)
    # Only as many stages as leave room for the rest, on every GPU from Ampere on.
    stage_bytes = depth * row_bytes
    if resident:
        stage_bytes = (
            TRITON_ROWS * width * sum(s.dtype.itemsize * s.slices for s in signature.inputs)
        )
    stages = min(settings["stages"], 1 + settings["staged_bytes"] // max(stage_bytes, 1))
    return TritonPlan(width, resident, depth, settings["warps"], stages)


def _steps(loop: Loop) -> list[Step]:
    training = compile_training(loop.cell, loop.signature)
    return [compile_forward(loop.cell, loop.signature), training.forward, training.backward]


def _why_not_cell(loop: Loop) -> str | None:
    try:
        _steps(loop)
    except UnsupportedCellError as error:
        return str(error)
    return None


def why_not_mosaic(loop: Loop | None, device: Device) -> str | None:
    if (reason := devices.why_no_mosaic(device)) or loop is None:
        return reason
    if reason := _why_not_cell(loop):
        return reason
    if loop.true_float32:
        return "tensor cores multiply float32 as TF32, and the precision asks for more"
    if not all(plan_mosaic(step, loop.hidden) for step in _steps(loop)):
        return f"H={loop.hidden} in {loop.signature.operand_dtype} does not fit one block's memory"
    return None


def why_not_triton(loop: Loop | None, device: Device) -> str | None:
    if (reason := devices.why_no_triton(device)) or loop is None:
        return reason
    if reason := _why_not_cell(loop):
        return reason
    gates = max(loop.signature.products, loop.signature.operands)
    if (
        gates * next_power_of_2(loop.hidden) * loop.signature.operand_dtype.itemsize
        > 2 * TRITON_MAX_WIDTH
    ):
        return f"H={loop.hidden} in {loop.signature.operand_dtype} does not fit one block's memory"
    return None


def why_triton_is_slow(loop: Loop, device: Device) -> str | None:
    signature, width = loop.signature, next_power_of_2(loop.hidden)
    settings = tuning.lookup(__package__, "triton", width=width, true_float32=loop.true_float32)
    size = signature.products * signature.operands * width**2 * signature.operand_dtype.itemsize
    if size > settings["worthwhile_bytes"]:
        return f"one block is slower than XLA over the weights of H={loop.hidden}"
    return None
