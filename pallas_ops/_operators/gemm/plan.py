"""Chooses the Mosaic GEMM's tiles, pipeline depth and grid."""

from dataclasses import dataclass

from pallas_ops._runtime import device as devices
from pallas_ops._runtime import tuning
from pallas_ops._runtime.device import SWIZZLE_BYTES
from pallas_ops._runtime.sizes import ceil_div, round_up

from .product import Gemm

DEPTH = SWIZZLE_BYTES // 2
STAGED_ROWS = 64  # the result passes through shared memory this many rows at a time


@dataclass(frozen=True)
class GemmPlan:
    rows: int  # of one warpgroup's accumulator
    columns: int
    consumers: int  # warpgroups that multiply
    turns: int  # 1 if the consumers share each tile, or their number if they alternate
    block_rows: int
    cluster: int  # blocks, one above the other, that share each load of b
    stages: int
    down: int  # cluster-sized tiles down one matrix
    across: int
    tiles: int  # in all matrices
    band: int
    clusters: int


def plan_mosaic(product: Gemm) -> GemmPlan:
    (groups, m, n), k, cores = product.result.shape, product.a.sides[1], devices.target().cores
    activation = product.epilogue.activation in ("gelu", "silu")
    settings = tuning.lookup(
        __package__, "mosaic", m=m, k=k, waves=product.waves, activation=activation
    )
    rows, consumers = settings["rows"], settings["consumers"]
    columns = min(settings["columns"], round_up(n, DEPTH))
    turns = consumers if settings["take_turns"] else 1
    block_rows = rows * consumers // turns
    cluster = settings["cluster"] if m > block_rows else 1

    free = devices.SHARED_BYTES - 1024 - consumers * 2 * STAGED_ROWS * SWIZZLE_BYTES
    stages = min(settings["stages"], free // ((block_rows + columns) * SWIZZLE_BYTES))
    down, across = ceil_div(m, block_rows * cluster), ceil_div(n, columns)
    tiles = groups * down * across
    # No more clusters than the last wave needs, so that all finish together.
    clusters = ceil_div(tiles, ceil_div(tiles, cores // cluster))
    band = min(max(settings["band_rows"] // (block_rows * cluster), 1), down)
    return GemmPlan(
        rows,
        columns,
        consumers,
        turns,
        block_rows,
        cluster,
        stages,
        down,
        across,
        tiles,
        band,
        clusters,
    )
