"""Launches a row program on one device's arrays."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from .._core import compat, device, tuning
from .._core.sizes import ceil_div
from .._rows.cells import BLOCK_CELLS
from .._rows.costs import FETCHED_REGISTERS, Plan
from .._rows.ir import Port, Program
from .._rows.lanes import WARP
from .._rows.scalarise import scalarise, strides_of
from .._rows.spreads import best_axis
from .source import Schedule, Source


def run(program: Program, plan: Plan, length: int, reverse: bool, *arrays: Array) -> list[Array]:
    settings = tuning.lookup(__package__, "rows")
    ports = [*program.inputs, *program.results]
    streams = [*[False] * (len(program.inputs) - len(program.xs)), *[True] * len(program.xs)]
    streams += [*[False] * len(program.carries), *[True] * len(program.ys)]
    orders = [
        _order(port, len(program.rows) - 1, plan.lanes, settings["most_strided"])
        if is_stream
        else list(range(len(port.factors)))
        for port, is_stream in zip(ports, streams, strict=True)
    ]

    def unrolled() -> Source:
        strides = list(map(strides_of, ports, orders))
        return Source(program, scalarise(program, plan.team, strides, plan.reloaded), strides)

    source = unrolled()
    busy = [*plan.reloaded, *itertools.compress(range(len(ports)), streams)]
    if scattered := _scattered_factors(source, busy, settings["most_strided"]):
        for number, factor in scattered.items():
            orders[number].sort(key=factor.__eq__)
        source = unrolled()

    total = math.prod(program.rows) * plan.lanes
    is_crowded = total > settings["lone_warps"] * WARP * device.target().cores
    threads = max(plan.lanes, settings["crowded_threads"] if is_crowded else WARP)
    if (len(source.threads.cells) + WARP) * threads // plan.lanes > BLOCK_CELLS:
        threads = max(plan.lanes, WARP)
    ahead = _steps_ahead(source, plan, length, settings)
    text = source.write(Schedule(length, reverse, plan.lanes, threads, ahead))

    def axes(number: int) -> list[int]:
        return [0, *(each + 1 for each in orders[number])] if streams[number] else orders[number]

    def stored_type(number: int) -> jax.ShapeDtypeStruct:
        shape = [length] * streams[number] + [ports[number].shape[i] for i in orders[number]]
        return jax.ShapeDtypeStruct(tuple(shape), ports[number].node.dtype)

    numbers = range(len(arrays), len(ports))
    results = compat.triton_call(
        *(each.transpose(axes(i)) for i, each in enumerate(arrays)),
        *([_constant(source.tables)] if source.tables else []),
        kernel=_kernel(text),
        out_type=list(map(stored_type, numbers)),
        grid=ceil_div(total, threads),
        num_warps=threads // WARP,
    )
    return [each.transpose(np.argsort(axes(i))) for i, each in zip(numbers, results, strict=True)]


def _constant(tables: Sequence[Sequence[int]]) -> Array:
    """In a function of its own, since one that XLA partitions may capture no array."""
    return jax.jit(lambda: np.array(tables, np.int32))()


def _order(port: Port, innermost: int, lanes: int, most_strided: int) -> list[int]:
    """Puts last what neighbouring threads differ in, where their accesses would be far apart.

    XLA transposes at full speed, and not at all between two kernels that agree.
    """
    order = list(range(len(port.factors)))
    if lanes > most_strided and best_axis(port.node.shape, lanes) is not None:
        return sorted(order, key=lambda each: port.axes[each] is None)
    if lanes == 1 and innermost in port.axes:
        last = port.axes.index(innermost)
        if math.prod(port.shape[last + 1 :]) > most_strided:
            order.append(order.pop(last))
    return order


def _scattered_factors(source: Source, ports: Sequence[int], most_strided: int) -> dict[int, int]:
    """By port, the local factor that the lanes turned out to share, if it is far from last."""
    found = {}
    for number in ports:
        factors = zip(source.ports[number].factors, source.strides[number], strict=True)
        gaps = [gap for gap, _ in source.threads.gaps[number].most_common(1) if gap > most_strided]
        for position, ((size, axis), stride) in enumerate(factors):
            if axis is None and size > most_strided and stride in gaps:
                found[number] = position
    return found


def _steps_ahead(source: Source, plan: Plan, length: int, settings: dict[str, Any]) -> int:
    """As many as hide the memory's latency, within the registers and a short compilation."""
    registers = sum(ceil_div(source.values[each].dtype.itemsize, 4) for each in source.fetched)
    if 2 * registers > plan.free_registers:
        return 0
    code = len(source.live.intersection(source.threads.loop.body)) + len(source.threads.stores)
    most = min(
        math.ceil(settings["latency_cycles"] / max(plan.latency, 1)),
        min(plan.free_registers, FETCHED_REGISTERS) // max(2 * registers, 1),
        max(plan.idle_registers // max(2 * registers, 1), settings["unroll"]),
        settings["unrolled_scalars"] // max(code, 1),
        settings["ahead"] if registers else settings["unroll"],
        length,
    )
    # With no steps left over, the step is compiled once less.
    return next((n for n in range(most, most // 2, -1) if length % n == 0), max(most, 1))


@functools.lru_cache(maxsize=256)
def _kernel(text: str) -> Any:
    from triton.language.extra import libdevice

    return compat.triton_kernel(text, compat.PLAIN_KERNEL, libdevice=libdevice)
