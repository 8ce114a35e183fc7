"""Splits a loop for the tiles: a piece for each cell, and others for what runs beside them."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from .._core.backends import Backend
from .._core.device import Device
from .._tiles import fused
from . import carries, chunks, split, tiled
from .call import count_cells, has_weights
from .loop import Loop, ObstacleError, Pass, loops_from
from .ops import bytes_of
from .passes import compile_loop


def passes(tiles: Backend[Any], device: Device) -> list[Pass]:
    """They all preserve derivatives, since tiles have their own."""
    check = functools.partial(_check, tiles, device)
    summing = [carries.running_sums, carries.sums_as_outputs]
    return [*carries.SIMPLIFYING, *summing, functools.partial(split.split, check)]


@functools.lru_cache(maxsize=64)
def pieces_of(loop: Loop, tiles: Backend[Any], device: Device) -> list[Loop] | ObstacleError:
    try:
        pieces = loops_from(passes(tiles, device), loop)
    except ObstacleError as error:
        return error
    except Exception as error:  # the step is valid, and `lax.scan` can still run it
        return ObstacleError(f"it cannot be split: {error!r}")
    if [len(piece.carries) for piece in pieces] == [len(loop.carries)]:
        return ObstacleError("its carries all depend on each other")
    return pieces


def bytes_between(loop: Loop, pieces: Sequence[Loop]) -> int:
    streams = {var for piece in pieces for var in piece.ys} - set(loop.ys)
    return loop.length * sum(map(bytes_of, streams))


def is_narrowed(fusion: fused.Fusion) -> bool:
    """Whether some carry, such as a readout, makes the tiles narrower than the cell."""
    largest = max((carry.shape for carry in fusion.body.carries), key=math.prod)
    return fusion.layout.hidden not in largest


def _check(tiles: Backend[Any], device: Device, loop: Loop) -> None:
    if not has_weights(loop):
        compile_loop(loop, device, chunks.streamed_bytes(loop), needs_kernel=False)
        return
    if count_cells(loop) != 1:
        raise ObstacleError("stacked cells are faster with a GEMM between them")
    fusion = tiled.fusion_of(loop)
    if isinstance(fusion, str):
        raise ObstacleError(fusion)
    if reason := tiles.unsupported(fusion.loop, device):
        raise ObstacleError(reason)
    if len(split.components(loop)) > 1 and is_narrowed(fusion):
        raise ObstacleError("another carry would narrow the cell's tiles")
