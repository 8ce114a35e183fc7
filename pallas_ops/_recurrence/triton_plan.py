"""Fits a step to one Triton program."""

from dataclasses import dataclass

from .._core import tuning
from .._core.sizes import next_power_of_2
from .loop import Loop
from .step import Step

_DOT_SIDE = 16  # the least that tl.dot takes


@dataclass(frozen=True)
class Plan:
    rows: int
    width: int  # a power of two: all of H, unless the step has no product
    resident: bool  # the weights stay on chip; otherwise each step streams them from L2
    depth: int  # rows of the transposed weights streamed at a time
    warps: int
    stages: int


def weight_bytes(loop: Loop) -> int:
    width = max(next_power_of_2(loop.hidden), _DOT_SIDE)
    matrices = loop.signature.matrices
    return width**2 * sum(each.results * each.operands * each.dtype.itemsize for each in matrices)


def plan_triton(loop: Loop, step: Step) -> Plan:
    signature = step.signature
    element_bytes = max(sum(each.dtype.itemsize * each.slices for each in signature.inputs), 1)
    if not signature.matrices:
        settings = tuning.lookup(__package__, "triton_elementwise")
        width = min(next_power_of_2(loop.hidden), settings["tile"])
        stages = 1 + settings["staged_bytes"] // (settings["tile"] * element_bytes)
        return Plan(
            settings["tile"] // width, width, True, width, 1, min(settings["stages"], stages)
        )

    width = max(next_power_of_2(loop.hidden), _DOT_SIDE)
    row_bytes = width * max(each.results * each.dtype.itemsize for each in signature.matrices)
    settings = tuning.lookup(__package__, "triton", width=width, true_float32=loop.true_float32)
    resident = weight_bytes(loop) <= settings["resident_bytes"]
    depth = next_power_of_2(settings["streamed_bytes"] // row_bytes + 1) // 2
    depth = min(max(depth, _DOT_SIDE), width)
    # Only as many stages as leave room for the rest, on every GPU from Ampere on.
    stage_bytes = _DOT_SIDE * width * element_bytes if resident else depth * row_bytes
    stages = min(settings["stages"], 1 + settings["staged_bytes"] // stage_bytes)
    return Plan(_DOT_SIDE, width, resident, depth, settings["warps"], stages)
