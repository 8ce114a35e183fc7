"""Fits a step to Hopper: rows for each block, blocks for each cluster, and where the weights live.

Every arrangement that fits is costed with the cycle counts in tuning.toml, and the cheapest wins.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._core import device as devices
from .._core import tuning
from .._core.device import SWIZZLE_BYTES
from .._core.sizes import ceil_div
from .loop import Matrix
from .step import Step

# Features are the M of the matrix instructions and the batch is their N, which can be small.
TILE, LEAST_ROWS = 64, 8
PANEL_BYTES = TILE * SWIZZLE_BYTES  # a panel of weights: one tile's rows, one span of columns
PANEL_REGISTERS = PANEL_BYTES // 4 // devices.WARPGROUP
_SLACK_BYTES = 4 * 1024  # barriers and the gaps between buffers
_LARGEST_CLUSTER = 8


def span_of(matrix: Matrix) -> int:
    """The columns in one swizzled row."""
    return SWIZZLE_BYTES // matrix.dtype.itemsize


class Duty(NamedTuple):
    """One warpgroup's part in one product."""

    spans: range  # of the columns
    panels: int
    held: int  # the first panels stay in registers, and the others in shared memory


class Arrangement(NamedTuple):
    rows: int  # of the batch, in one block
    blocks: int  # that share out the features; a cluster, if the step has products
    warpgroups: int  # that share out a block's tiles
    share: int  # tiles for each of them
    helper: bool  # one more warpgroup takes part of every sum, for the sake of its registers

    @property
    def block_tiles(self) -> int:
        return self.warpgroups * self.share

    @property
    def tiles(self) -> int:
        return self.blocks * self.block_tiles


@dataclass(frozen=True)
class Plan:
    layout: Arrangement
    duties: tuple[Duty, ...]  # by matrix
    helper_duties: tuple[Duty, ...]
    chains: int  # independent accumulators in each warpgroup
    chunk: int  # steps moved by one copy
    stages: int  # input chunks in shared memory
    cycles: float  # estimated, for one step of the whole batch
    startup_cycles: float  # to load the weights


def plan_mosaic(step: Step, hidden: int, batch: int, groups: int = 1) -> Plan | None:
    """None if nothing fits. That depends on neither `batch` nor `groups`."""
    settings = tuning.lookup(__package__, "mosaic", products=len(step.weights))
    plans = [
        plan
        for layout in _arrangements(step, max(ceil_div(hidden, TILE), 1), batch, groups)
        if (plan := _fit(step, layout, groups * ceil_div(batch, layout.rows), settings))
    ]

    def rank(plan: Plan) -> tuple[int, float]:
        unmet = sum(
            getattr(plan.layout, name) != value for name, value in settings["prefer"].items()
        )
        return unmet, plan.cycles

    return min(plans, key=rank, default=None)


def _arrangements(step: Step, tiles: int, batch: int, groups: int) -> Iterator[Arrangement]:
    if not step.weights:
        yield Arrangement(LEAST_ROWS, tiles, 1, 1, False)
        return
    # Float32 takes 8 rows at a time: in a product, and in a copy, which has only five axes.
    streams = (*step.signature.inputs, *step.output_streams) if groups > 1 else ()
    dtypes = [each.dtype for each in step.signature.matrices] + [each.dtype for each in streams]
    is_narrow = all(each.itemsize == 2 for each in dtypes)
    rows = [LEAST_ROWS, *(each for each in (16, 32) if is_narrow and batch > each // 2)]
    sizes = {ceil_div(tiles, blocks) for blocks in range(1, _LARGEST_CLUSTER + 1)}
    for height, size, warpgroups in itertools.product(rows, sorted(sizes), (1, 2, 3)):
        if size % warpgroups == 0:
            layout = Arrangement(
                height, ceil_div(tiles, size), warpgroups, size // warpgroups, False
            )
            yield layout
            if warpgroups == 1 and tiles > 1:
                yield layout._replace(helper=True)


def _fit(step: Step, layout: Arrangement, row_tiles: int, settings: dict[str, Any]) -> Plan | None:
    signature, matrices = step.signature, step.signature.matrices
    threads = (layout.warpgroups + layout.helper) * devices.WARPGROUP
    registers = min(devices.REGISTERS_PER_THREAD, devices.REGISTERS_PER_BLOCK // threads // 8 * 8)
    per_tile = TILE * layout.rows // devices.WARPGROUP
    sums = max(
        (max(layout.share * each.results, settings["chains"]) for each in matrices), default=0
    )
    registers -= settings["spare_registers"] + sums * per_tile
    read = {arg for node in step.nodes for arg in node.args}
    live = sum(node.op == "argument" and i in read for i, node in enumerate(step.nodes))
    cell_registers = layout.share * live * per_tile
    if matrices and registers < cell_registers:
        return None

    spans = [each.operands * layout.tiles * TILE // span_of(each) for each in matrices]
    splits = [count // 2 if layout.helper else count for count in spans]
    duties = _assign(step, layout, list(map(range, splits)), registers - cell_registers)
    helper_duties = _assign(step, layout, list(map(range, splits, spans)), registers)
    spilled = sum(each.panels - each.held for each in (*duties * layout.warpgroups, *helper_duties))

    free = devices.SHARED_BYTES - _SLACK_BYTES - spilled * PANEL_BYTES
    free -= 2 * sum(spans) * layout.rows * SWIZZLE_BYTES
    partials = layout.helper * layout.share * sum(each.results for each in matrices)
    free -= 2 * partials * TILE * layout.rows * 4
    stages = settings["stages"]
    element_bytes = stages * sum(each.dtype.itemsize * each.slices for each in signature.inputs)
    element_bytes += 2 * sum(each.dtype.itemsize * each.slices for each in step.output_streams)
    flag_bytes = 16 * stages * signature.flags * layout.warpgroups
    step_bytes = layout.rows * (layout.block_tiles * TILE * element_bytes + flag_bytes)
    free -= 1024 * signature.flags
    chunk = min(settings["chunk"], free // max(step_bytes, 1))
    if chunk < 1:
        return None
    chunk = min(chunk, max(settings["staged_bytes"] // max(step_bytes, 1), 1))

    cycles = _cycles(step, layout, sum(spans), spilled, chunk, settings["cycles"])
    cores = devices.target().cores
    if matrices and layout.blocks > 2:  # a cluster cannot straddle groups of multiprocessors
        cores = cores * 7 // 8
    waves = ceil_div(row_tiles, max(cores // layout.blocks, 1))
    panels = sum(each.panels for each in (*duties * layout.warpgroups, *helper_duties))
    startup = settings["cycles"]["launch"] + settings["cycles"]["loaded_panel"] * panels
    return Plan(
        layout,
        duties,
        helper_duties,
        settings["chains"],
        chunk,
        stages,
        cycles * waves,
        startup * waves,
    )


def _assign(
    step: Step, layout: Arrangement, spans: list[range], registers: int
) -> tuple[Duty, ...]:
    duties, room = [], registers // PANEL_REGISTERS
    for matrix, own in zip(step.signature.matrices, spans, strict=True):
        panels = len(own) * matrix.results * layout.share
        duties.append(Duty(own, panels, min(panels, room)))
        room -= duties[-1].held
    return tuple(duties)


def _cycles(
    step: Step, layout: Arrangement, spans: int, spilled: int, chunk: int, cost: dict[str, float]
) -> float:
    """Of one block. The parts of a step wait for each other, so they add up."""
    matrices, height = step.signature.matrices, layout.rows // LEAST_ROWS
    panels = sum(
        each.results * each.operands * layout.tiles * TILE // span_of(each) for each in matrices
    )
    streams = sum(each.slices for each in (*step.signature.inputs, *step.output_streams))
    per_tile = height * (cost["panel"] * panels + cost["operation"] * len(step.nodes))
    per_product = cost["product"] + cost["helper"] * layout.helper
    total = layout.block_tiles * (per_tile + cost["copy"] * streams / chunk) + cost["chunk"] / chunk
    total += cost["span"] * height * spans * layout.warpgroups + cost["spilled_panel"] * spilled
    if layout.blocks > 1:
        per_product += cost["exchange"]
        total += cost["received_span"] * height * spans
    return total + len(matrices) * per_product
