"""Which loops each backend can run, and which it runs faster than XLA."""

import functools

from .._core import device as devices
from .._core import tuning
from .._core.device import Device
from .._core.sizes import next_power_of_2
from .graph import UnsupportedCellError
from .loop import Loop
from .mosaic_plan import Plan, plan_mosaic
from .step import Step, compile_forward, compile_training
from .triton_plan import weight_bytes

_TRITON_ROW_BYTES = 4096  # of the weights: a row's accumulators must fit one block's registers


def _why_not_cell(loop: Loop) -> str | None:
    try:
        compile_forward(loop.cell, loop.signature)
    except UnsupportedCellError as error:
        return str(error)
    return None


@functools.lru_cache(maxsize=256)
def _mosaic_plan(step: Step, hidden: int, batch: int, groups: int, device: Device) -> Plan | None:
    return plan_mosaic(step, hidden, batch, groups)


def why_step_does_not_fit(backend: str, loop: Loop, step: Step, device: Device) -> str | None:
    """Triton's limit is the same for every step of a loop."""
    if backend == "mosaic" and not _mosaic_plan(step, loop.hidden, loop.batch, 1, device):
        return f"{loop.size} does not fit the memory of a cluster of blocks"
    return None


def why_no_backward(backend: str, loop: Loop) -> str | None:
    """For a loop that `backend` runs forward. This is what first traces the derivative."""
    try:
        training = compile_training(loop.cell, loop.signature)
    except UnsupportedCellError as error:
        return str(error)
    fit = functools.partial(why_step_does_not_fit, backend, loop, device=devices.target())
    return fit(training.forward) or fit(training.backward)


def why_not_mosaic(loop: Loop | None, device: Device) -> str | None:
    if (reason := devices.why_no_mosaic(device)) or loop is None:
        return reason
    if reason := _why_not_cell(loop):
        return reason
    if loop.true_float32:
        return "tensor cores multiply float32 as TF32, and the precision asks for more"
    return why_step_does_not_fit("mosaic", loop, compile_forward(loop.cell, loop.signature), device)


def why_mosaic_is_slow(loop: Loop, device: Device) -> str | None:
    step, xla = compile_forward(loop.cell, loop.signature), tuning.lookup(__package__, "xla")
    plan = _mosaic_plan(step, loop.hidden, loop.batch, loop.groups, device)
    assert plan is not None
    matrices = loop.signature.matrices
    size = sum(each.results * each.operands * each.dtype.itemsize for each in matrices)
    cycles = len(matrices) * xla["launch_cycles"] + loop.groups * loop.batch * loop.hidden * (
        loop.hidden * size / xla["weight_bytes_per_cycle"]
        + len(matrices) / xla["elements_per_cycle"]
    )
    if matrices and loop.length * (cycles - plan.cycles) < plan.startup_cycles:
        return f"a GEMM for each step is faster at T={loop.length}, B={loop.batch}, {loop.size}"
    return None


def why_not_triton(loop: Loop | None, device: Device) -> str | None:
    if (reason := devices.why_no_triton(device)) or loop is None:
        return reason
    if reason := _why_not_cell(loop):
        return reason
    for each in loop.signature.matrices:
        blocks = max(each.results, each.operands)
        if blocks * next_power_of_2(loop.hidden) * each.dtype.itemsize > _TRITON_ROW_BYTES:
            return f"{loop.size} in {each.dtype} does not fit one block's memory"
    return None


def why_triton_is_slow(loop: Loop, device: Device) -> str | None:
    width = next_power_of_2(loop.hidden)
    settings = tuning.lookup(__package__, "triton", width=width, true_float32=loop.true_float32)
    if weight_bytes(loop) > settings["worthwhile_bytes"]:
        return f"one block is slower than XLA at {loop.size}"
    return None
