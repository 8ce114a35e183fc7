"""The ways to run a caller's loop, and which of them take it.

By rows, the loop becomes a primitive that is compiled after JAX has transformed it. On tiles, it
goes to the recurrence engine whole, or in pieces with one cell each.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
from jax import Array, lax

from .._core import device as devices
from .._core.backends import Backend, Choice
from .._core.device import Device
from .._core.operator import Operator
from .._recurrence import engine
from .._tiles.fused import Fusion
from . import carries, chunks, notes, pieces, primitive, tiled, xla
from . import transforms as transforms  # importing it registers the primitive's rules
from .call import Analysis, Call, analyse, count_cells, has_weights
from .loop import Loop, ObstacleError, Results, chain, loops_from, results_of
from .ops import Values
from .passes import Compiled, compile_loop


def operator(name: str, is_for_tiles: bool = True) -> Operator[Analysis]:
    return Operator(name, _backends(is_for_tiles), engine.__package__)


def run(call: Call, backend: str, *operands: list[Array]) -> list[Array]:
    """From the leaves of consts, carries and xs, to those of the last carries and the ys."""
    scan = analyse(call)
    # A custom rule may capture a tracer of the `jit` around it, which an inner one cannot take.
    is_inline = scan.has_rules and isinstance(lax.iota("int32", 1), jax.core.Tracer)
    function = functools.partial(_run_chosen if is_inline else _run_jitted, scan)
    return operator(call.operator, scan.is_for_tiles).run(
        backend, scan, function, *operands, step=scan.digest, length=call.length
    )


def obstacles(call: Call, device: Device) -> list[str]:
    """Why no kernel can take it, if none can."""
    scan = analyse(call)
    is_taken = any(not each.unsupported(scan, device) for each in _backends(scan.is_for_tiles))
    return [] if is_taken else _objections(scan, device)


def _objections(scan: Analysis, device: Device) -> list[str]:
    """Why each route that suits the loop cannot take it, or does not pay."""
    found = scan.by_rows(device)
    reasons: list[str | None] = list(found.args) if isinstance(found, ObstacleError) else []
    routes: list[_ByRows | _OnTiles] = [] if reasons else [_ByRows()]
    routes += map(_OnTiles, engine.BACKENDS) if scan.has_weights else []
    for route in routes:
        reasons.append(route.unsupported(scan, device) or route.too_slow(scan, device))
    return list(dict.fromkeys(filter(None, reasons)))


def _run_chosen(scan: Analysis, choice: Choice | None, *operands: list[Array]) -> list[Array]:
    if choice:
        return choice.backend.run(scan, choice, jax.tree.leaves(operands))
    results = _as_scan(scan, jax.tree.leaves(operands))
    if not devices.explained.value:
        return results
    reasons = _objections(scan, devices.target())
    record = notes.of_xla(scan.call.source, scan.call.length, scan.unroll, reasons)
    return notes.noted(results, lambda copies: record)


_run_jitted = jax.jit(_run_chosen, static_argnums=(0, 1))


def _layout(call: Call) -> primitive.Layout:
    counts = len(call.traced.constvars), call.traced.carries
    return primitive.Layout(*counts, call.length, call.reverse, is_backward=False)


def _as_scan(scan: Analysis, operands: Sequence[Array]) -> list[Array]:
    return primitive.scan_of(scan.jaxpr, _layout(scan.call), scan.unroll, operands)


class _ByRows:
    def unsupported(self, scan: Analysis | None, device: Device) -> str | None:
        if (reason := devices.why_no_triton(device)) or scan is None:
            return reason
        found = scan.by_rows(device)
        return str(found) if isinstance(found, ObstacleError) else None

    def too_slow(self, scan: Analysis, device: Device) -> str | None:
        found = scan.by_rows(device)
        assert isinstance(found, Compiled)
        return xla.why_slower(carries.without_unchanged(scan.loop), found, device)

    def run(self, scan: Analysis, choice: Choice, operands: Sequence[Array]) -> list[Array]:
        call, passes = scan.call, carries.SIMPLIFYING
        if choice.named and not any(loop.carries for loop in loops_from(passes, scan.loop)):
            passes = []  # a backend that was named launches a kernel, even for a counter
        request = primitive.Request(choice, call.unroll, scan.streamed, call.source, call.length)
        bind = chain(passes, functools.partial(primitive.bind, request))
        return scan.ends.leaves(bind(scan.loop, scan.ends.values(operands)))


@dataclass(frozen=True)
class _OnTiles:
    tiles: Backend[Any]  # the engine's record
    variant: ClassVar[str] = ""

    def unsupported(self, scan: Analysis | None, device: Device) -> str | None:
        if (reason := self.tiles.unsupported(None, device)) or scan is None:
            return reason
        fusion = scan.on_tiles
        return fusion if isinstance(fusion, str) else self.tiles.unsupported(fusion.loop, device)

    def too_slow(self, scan: Analysis, device: Device) -> str | None:
        if scan.impurities:
            return scan.impurities[0]
        is_by_rows = scan.has_weights or not _ByRows().unsupported(scan, device)
        if is_by_rows and not scan.is_for_tiles:
            return "tiles are for a few large products"
        return self.tiles.too_slow(_fused(scan.on_tiles).loop, device)

    def run(self, scan: Analysis, choice: Choice, operands: Sequence[Array]) -> list[Array]:
        choice = replace(choice, backend=self.tiles)
        if not devices.explained.value:
            return self._launch(scan, choice, operands)
        return notes.noted(
            _as_scan(scan, operands), functools.partial(self._describe, scan, choice)
        )

    def _launch(self, scan: Analysis, choice: Choice, operands: Sequence[Array]) -> list[Array]:
        call = scan.call
        steps = scan.chunk_length(tiled.held_bytes(scan.on_tiles))
        parts = _layout(call).parts(operands)
        return tiled.run(choice, call.traced, scan.loop, steps, scan.unroll, *parts)

    def _describe(self, scan: Analysis, choice: Choice, copies: int) -> notes.Record:
        held = tiled.held_bytes(scan.on_tiles)
        held = held * scan.chunk_length(held) // scan.call.length
        cell = _fused(scan.on_tiles).loop
        return notes.of_tiles(scan.call.source, choice, cell, held, scan.unroll, copies)


class _InPieces(_OnTiles):
    variant = "in pieces"

    def unsupported(self, scan: Analysis | None, device: Device) -> str | None:
        why_not_whole = super().unsupported(scan, device)
        if scan is None or self.tiles.unsupported(None, device):
            return why_not_whole
        if scan.impurities or not scan.has_weights:
            return why_not_whole or "it has no cell"
        is_narrowed = not why_not_whole and pieces.is_narrowed(_fused(scan.on_tiles))
        if not (why_not_whole or is_narrowed or count_cells(scan.loop) > 1):
            return "it need not be split"
        found = pieces.pieces_of(scan.loop, self.tiles, device)
        return str(found) if isinstance(found, ObstacleError) else None

    def too_slow(self, scan: Analysis, device: Device) -> str | None:
        cells = map(tiled.fusion_of, filter(has_weights, self._pieces(scan, device)))
        reasons = (self.tiles.too_slow(_fused(cell).loop, device) for cell in cells)
        return next(filter(None, reasons), None)

    def _pieces(self, scan: Analysis, device: Device) -> list[Loop]:
        found = pieces.pieces_of(scan.loop, self.tiles, device)
        assert isinstance(found, list)
        return found

    def _launch(self, scan: Analysis, choice: Choice, operands: Sequence[Array]) -> list[Array]:
        loop, device = scan.loop, devices.target()
        steps = scan.chunk_length(pieces.bytes_between(loop, self._pieces(scan, device)))
        run_piece = functools.partial(self._run_piece, scan.call, choice)
        in_turn = chain(pieces.passes(self.tiles, device), run_piece)
        return scan.ends.leaves(chunks.in_chunks(steps, loop, scan.ends.values(operands), in_turn))

    def _run_piece(self, whole: Call, choice: Choice, loop: Loop, values: Values) -> Results:
        """Each is a call of its own. Mosaic has no kernel for a key chain or the like."""
        traced, captured = tiled.traced_step(loop)
        call, name = replace(whole, traced=traced, length=loop.length), self.tiles.name
        is_named = choice.named and (
            name == "triton" or not super().unsupported(analyse(call), devices.target())
        )
        consts, init, xs = ([values[var] for var in part] for part in loop.parts)
        return results_of(
            loop, run(call, name if is_named else "auto", captured + consts, init, xs)
        )

    def _describe(self, scan: Analysis, choice: Choice, copies: int) -> notes.Record:
        device, strategies = devices.target(), []
        held = pieces.bytes_between(scan.loop, self._pieces(scan, device))
        for piece in self._pieces(scan, device):
            if has_weights(piece):
                strategies.append("tiles")
                held += tiled.held_bytes(tiled.fusion_of(piece))
            else:
                compiled = compile_loop(piece, device, scan.streamed, needs_kernel=False)
                strategies.append(notes.strategy_of(compiled, device))
        source, length = scan.call.source, scan.call.length
        return notes.Record(source, length, self.tiles.name, " + ".join(strategies), copies * held)


def _fused(fusion: Fusion | str) -> Fusion:
    """For a route that supports the call."""
    assert isinstance(fusion, Fusion)
    return fusion


@functools.cache
def _backends(is_for_tiles: bool) -> tuple[Backend[Analysis], ...]:
    """Fastest first."""
    rows = _ByRows()
    by_rows = Backend[Analysis](
        "triton",
        rows.run,
        rows.unsupported,
        rows.too_slow,
        "rows",
        decides_late=not is_for_tiles,
        package=__package__,
    )
    on_tiles = [
        Backend[Analysis](
            tiles.name,
            route.run,
            route.unsupported,
            route.too_slow,
            route.variant,
            tiles.exportable,
            decides_late=tiles.decides_late and is_for_tiles and not route.variant,
        )
        for tiles in engine.BACKENDS
        for route in (_InPieces(tiles), _OnTiles(tiles))
    ]
    return (*on_tiles, by_rows) if is_for_tiles else (by_rows, *on_tiles)
