"""The ways to run a caller's loop, and which of them take it.

By rows, the loop becomes a primitive that is compiled after JAX has transformed it. On tiles, it
goes to the recurrence engine as it is, or in pieces with one cell each.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax import Array, lax
from jax.extend import core

from .._core import compat
from .._core import device as devices
from .._core.backends import Backend, Choice
from .._core.device import Device
from .._core.operator import Operator
from .._recurrence import engine
from .._scan import fused
from .._scan.body import Traced, nested
from .._scan.digest import digest
from . import carries, chunks, notes, primitive, split, tiled, transforms, xla
from .loop import (
    Kind,
    Loop,
    ObstacleError,
    Results,
    Run,
    chain,
    loop_of,
    operand_types,
    results_of,
    scan,
)
from .ops import CUSTOM_CALLS, Op, Values, bytes_of
from .outside import is_gemm
from .passes import Compiled, compile_loop

__all__ = ["transforms"]  # importing it registers the primitive's rules

ROWS, PIECES = "rows", "in pieces"
# What may be done before differentiation.
_SIMPLIFYING = [carries.unchanged, carries.counters, carries.buffers]
_MOST_BLOCKS = 24  # of weights, each as wide and high as a tile
_DRAWS_BY_CALL = ("rng_uniform", "rng_bit_generator")


@dataclass(frozen=True)
class Call:
    """One scan, without the values of its arrays."""

    operator: str
    traced: Traced
    length: int
    reverse: bool
    unroll: int | None
    source: str
    around: compat.Surroundings

    def run(
        self, backend: str, consts: list[Array], init: list[Array], xs: list[Array]
    ) -> list[Array]:
        """Returns the leaves of the last carry and of the outputs."""
        scan, operands = _analysed(self), (consts, init, xs)
        # A custom rule may capture a tracer of the `jit` around it, which an inner one cannot take.
        is_inline = scan.has_rules and isinstance(lax.iota("int32", 1), jax.core.Tracer)
        function = functools.partial(Scan.run if is_inline else _run_jitted, scan)
        chosen = replace(operator(self.operator), backends=scan.backends)
        return chosen.run(backend, scan, function, *operands, step=scan.digest, length=self.length)

    def obstacles(self, device: Device) -> list[str]:
        scan = _analysed(self)
        is_taken = any(not each.unsupported(scan, device) for each in scan.backends)
        return [] if is_taken else scan.obstacles(device)


def operator(name: str) -> Operator["Scan"]:
    return Operator(name, _backends(True), engine.__package__)


class Scan:
    """What is known of a call. Each part is worked out when it is first asked for."""

    def __init__(self, call: Call) -> None:
        self.call, traced = call, call.traced
        self.jaxpr = core.Jaxpr(
            (),
            [*traced.constvars, *traced.invars],
            traced.outvars,
            traced.eqns,
            debug_info=traced.debug_info,
        )
        fields = {"length": call.length, "reverse": call.reverse}
        self.loop, self.ends = loop_of(self.jaxpr, len(traced.constvars), traced.carries, **fields)
        self.has_rules = any(each.primitive.name in CUSTOM_CALLS for each in nested(traced.eqns))
        self.streamed = chunks.streamed_bytes(self.loop)
        self._by_rows: dict[Device, Compiled | ObstacleError] = {}
        self._pieces: dict[tuple[str, Device], list[Loop] | ObstacleError] = {}

    @functools.cached_property
    def digest(self) -> str:
        return digest(self.call.traced)

    @functools.cached_property
    def backends(self) -> Sequence[Backend["Scan"]]:
        return _backends(self.is_for_tiles)

    @functools.cached_property
    def is_for_tiles(self) -> bool:
        """A chain of many narrow products would take minutes to compile there."""
        if not has_weights(self.loop):
            return False
        matrices = () if isinstance(self.fusion, str) else self.fusion.loop.signature.matrices
        blocks = sum(each.results * each.operands for each in matrices)
        return blocks <= _MOST_BLOCKS or _cells(self.loop) > 1

    @property
    def unroll(self) -> int:
        return xla.unroll_for(self.loop) if self.call.unroll is None else self.call.unroll

    @property
    def fusion(self) -> "fused.Fusion | str":
        return fused.fuse(self.call.traced, self.call.length)

    @functools.cached_property
    def impurities(self) -> list[str]:
        """What must happen once at each step, in order."""
        found = []
        for each in nested(self.call.traced.eqns):
            op = Op(each.primitive, each.invars, each.outvars, source_info=each.source_info)
            if any(core.jaxprs_in_params(each.params)):
                continue
            if each.effects:
                found.append(op.describe("has an effect"))
            elif op.name in _DRAWS_BY_CALL or any("rbg" in str(x.aval) for x in each.invars):
                found.append(op.describe("would draw other numbers outside XLA's loop"))
        return found

    def by_rows(self, device: Device) -> Compiled | ObstacleError:
        if device not in self._by_rows:
            try:
                found: Any = compile_loop(self.loop, device, self.streamed, needs_kernel=False)
            except ObstacleError as error:
                found = error
            if self.impurities:
                found = ObstacleError(*self.impurities, *getattr(found, "args", ()))
            self._by_rows[device] = found
        return self._by_rows[device]

    def pieces(self, tiles: Backend[Any], device: Device) -> list[Loop] | ObstacleError:
        """The loops that it splits into, if one of them is a cell for these tiles."""
        if (tiles.name, device) not in self._pieces:
            found: list[Loop] = []

            def record(loop: Loop, values: Values) -> Results:
                found.append(loop)
                return scan(loop, values)

            def trial(*operands: Array) -> Any:
                given = dict(zip(self.loop.inputs, operands, strict=True))
                self._in_pieces(tiles, device, record)(self.loop, given)

            try:
                types = operand_types(self.loop, sharded=True)
                jax.eval_shape(trial, *types)
                if [len(piece.carries) for piece in found] == [len(self.loop.carries)]:
                    raise ObstacleError("its carries all depend on each other")
                self._pieces[tiles.name, device] = found
            except ObstacleError as error:
                self._pieces[tiles.name, device] = error
            except Exception as error:  # the step is valid, and `lax.scan` can still run it
                self._pieces[tiles.name, device] = ObstacleError(f"it cannot be split: {error!r}")
        return self._pieces[tiles.name, device]

    def _in_pieces(self, tiles: Backend[Any], device: Device, run: Run) -> Run:
        check = functools.partial(_check_piece, tiles, device)
        summing = [carries.running_sums, carries.sums_as_outputs]
        return chain([*_SIMPLIFYING, *summing, functools.partial(split.split, check)], run)

    def obstacles(self, device: Device) -> list[str]:
        """Why no kernel takes it, or why none pays."""
        found = self.by_rows(device)
        reasons: list[str | None] = list(found.args) if isinstance(found, ObstacleError) else []
        apt = {ROWS: not reasons, "": has_weights(self.loop)}
        for each in self.backends:
            if apt.get(each.variant):
                reasons.append(each.unsupported(self, device) or each.too_slow(self, device))
        return list(dict.fromkeys(filter(None, reasons)))

    def run(self, choice: Choice | None, *operands: list[Array]) -> list[Array]:
        call, variant = self.call, choice and choice.backend.variant
        flat = jax.tree.leaves(operands)
        if devices.explained.value and variant != ROWS:
            return notes.noted(self._as_scan(flat), functools.partial(self._describe, choice))
        if choice is None:
            return self._as_scan(flat)
        if variant == ROWS:
            request = primitive.Request(
                choice, call.unroll, self.streamed, call.source, call.length
            )
            run = chain(_SIMPLIFYING, functools.partial(primitive.bind, request))
            if choice.named and not _keeps_a_carry(self.loop):
                run = functools.partial(primitive.bind, request)
            return self.ends.leaves(run(self.loop, self.ends.values(flat)))
        choice = replace(choice, backend=_TILES[choice.backend.name])
        if variant != PIECES:
            steps = self._chunk_length(tiled.held_bytes(call.traced, call.length))
            return tiled.run(choice, call.traced, self.loop, steps, self.unroll, *operands)

        pieces = self.pieces(choice.backend, devices.target())
        assert isinstance(pieces, list)
        steps = self._chunk_length(self._between(pieces))
        run = self._in_pieces(
            choice.backend, devices.target(), functools.partial(self._run_piece, choice)
        )
        return self.ends.leaves(chunks.in_chunks(steps, self.loop, self.ends.values(flat), run))

    def _chunk_length(self, held: int) -> int:
        """Tiles are laid out before JAX transforms them, so this must look at what it will do."""
        length, (copies, is_differentiated) = self.call.length, self.call.around
        saved = is_differentiated * length * sum(map(bytes_of, self.loop.carries))
        return chunks.chunk_length(length, copies * held, copies * (self.streamed + saved))

    def _as_scan(self, operands: Sequence[Array]) -> list[Array]:
        counts = len(self.call.traced.constvars), self.call.traced.carries
        layout = primitive.Layout(*counts, self.call.length, self.call.reverse, False)
        return primitive.scan_of(self.jaxpr, layout, self.unroll, operands)

    def _between(self, pieces: Sequence[Loop]) -> int:
        streams = {each for piece in pieces for each in piece.ys} - set(self.loop.ys)
        return self.call.length * sum(map(bytes_of, streams))

    def _piece_call(self, choice: Choice, loop: Loop) -> tuple[Call, str, list[Array]]:
        """And its backend. Only Triton runs a key chain or the like beside a cell."""
        traced, consts = tiled.traced_step(loop)
        is_named = choice.named and (has_weights(loop) or choice.backend.name == "triton")
        call = replace(self.call, traced=traced, length=loop.length)
        return call, choice.backend.name if is_named else "auto", consts

    def _run_piece(self, choice: Choice, loop: Loop, values: Values) -> Results:
        call, backend, consts = self._piece_call(choice, loop)
        given, init, xs = (
            [values[each] for each in part] for part in (loop.consts, loop.carries, loop.xs)
        )
        return results_of(loop, call.run(backend, [*consts, *given], init, xs))

    def _describe(self, choice: Choice | None, copies: int) -> notes.Record:
        call, device = self.call, devices.target()
        if choice and choice.backend.variant == PIECES:
            pieces = self.pieces(_TILES[choice.backend.name], device)
            assert isinstance(pieces, list)
            strategies = [
                "tiles"
                if has_weights(each)
                else notes.strategy_of(compile_loop(each, device, self.streamed, False), device)
                for each in pieces
            ]
            held = self._between(pieces) + sum(
                tiled.held_bytes(tiled.traced_step(each)[0], call.length)
                for each in pieces
                if has_weights(each)
            )
            return notes.Record(
                call.source, call.length, choice.backend.name, " + ".join(strategies), copies * held
            )
        if choice:
            assert not isinstance(self.fusion, str)
            held = tiled.held_bytes(call.traced, call.length)
            held = held * self._chunk_length(held) // call.length
            tiles = replace(choice, backend=_TILES[choice.backend.name])
            return notes.of_tiles(call.source, tiles, self.fusion.loop, held, self.unroll, copies)
        return notes.of_xla(call.source, call.length, self.unroll, self.obstacles(device))


_analysed = functools.lru_cache(maxsize=64)(Scan)
_run_jitted = jax.jit(Scan.run, static_argnums=(0, 1))
_TILES = {each.name: each for each in engine.BACKENDS}


def has_weights(loop: Loop) -> bool:
    """Whether its recurrence multiplies by weights that are large enough for tensor cores."""
    fixed = [op for op in loop.core if Kind.FIXED in map(loop.kinds.get, op.invars)]
    return any(is_gemm(loop, op) for op in fixed)


def _keeps_a_carry(loop: Loop) -> bool:
    kept: list[core.Var] = []

    def record(loop: Loop, values: Values) -> Results:
        kept.extend(loop.carries)
        return scan(loop, values)

    run = chain(_SIMPLIFYING, record)
    types = operand_types(loop, sharded=True)
    jax.eval_shape(
        lambda *given: run(loop, dict(zip(loop.inputs, given, strict=True))) and None, *types
    )
    return bool(kept)


def _cells(loop: Loop) -> int:
    return sum(map(has_weights, split.separated(loop, split.components(loop))))


def _check_piece(tiles: Backend[Any], device: Device, loop: Loop) -> None:
    if not has_weights(loop):
        compile_loop(loop, device, chunks.streamed_bytes(loop), needs_kernel=False)
        return
    if _cells(loop) != 1:
        raise ObstacleError("stacked cells are faster with a GEMM between them")
    fusion = fused.fuse(tiled.traced_step(loop)[0], loop.length)
    if reason := fusion if isinstance(fusion, str) else tiles.unsupported(fusion.loop, device):
        raise ObstacleError(reason)
    if len(split.components(loop)) > 1 and _is_narrowed(fusion):
        raise ObstacleError("another carry would narrow the cell's tiles")


def _is_narrowed(fusion: Any) -> bool:
    return fusion.layout.hidden not in max(
        (each.shape for each in fusion.body.carries), key=math.prod
    )


def _why_not_rows(scan: Scan | None, device: Device) -> str | None:
    if (reason := devices.why_no_triton(device)) or scan is None:
        return reason
    found = scan.by_rows(device)
    return str(found) if isinstance(found, ObstacleError) else None


def _why_rows_are_slow(scan: Scan, device: Device) -> str | None:
    found = scan.by_rows(device)
    assert isinstance(found, Compiled)
    return xla.why_slower(scan.loop, found, device)


def _why_not_whole(tiles: Backend[Any], scan: Scan | None, device: Device) -> str | None:
    if (reason := tiles.unsupported(None, device)) or scan is None:
        return reason
    fusion = scan.fusion
    return fusion if isinstance(fusion, str) else tiles.unsupported(fusion.loop, device)


def _why_whole_is_slow(tiles: Backend[Any], scan: Scan, device: Device) -> str | None:
    assert not isinstance(scan.fusion, str)
    if not scan.is_for_tiles and (has_weights(scan.loop) or not _why_not_rows(scan, device)):
        return "tiles are for a few large products"
    return tiles.too_slow(scan.fusion.loop, device)


def _why_not_pieces(tiles: Backend[Any], scan: Scan | None, device: Device) -> str | None:
    if (reason := tiles.unsupported(None, device)) or scan is None:
        return reason
    is_whole = not _why_not_whole(tiles, scan, device)
    is_good = is_whole and not _is_narrowed(scan.fusion) and _cells(scan.loop) < 2
    if is_good or scan.impurities or not has_weights(scan.loop):
        return _why_not_whole(tiles, scan, device) or "it need not be split"
    pieces = scan.pieces(tiles, device)
    return str(pieces) if isinstance(pieces, ObstacleError) else None


def _why_pieces_are_slow(tiles: Backend[Any], scan: Scan, device: Device) -> str | None:
    pieces = scan.pieces(tiles, device)
    assert isinstance(pieces, list)
    for each in filter(has_weights, pieces):
        fusion = fused.fuse(tiled.traced_step(each)[0], each.length)
        assert not isinstance(fusion, str)
        if reason := tiles.too_slow(fusion.loop, device):
            return reason
    return None


@functools.cache
def _backends(is_for_tiles: bool) -> tuple[Backend[Scan], ...]:
    """Fastest first."""
    records = [
        Backend[Scan](
            "triton",
            Scan.run,
            _why_not_rows,
            _why_rows_are_slow,
            ROWS,
            decides_late=not is_for_tiles,
            package=__package__,
        )
    ]
    for tiles in engine.BACKENDS:
        for variant, checks in (
            (PIECES, (_why_not_pieces, _why_pieces_are_slow)),
            ("", (_why_not_whole, _why_whole_is_slow)),
        ):
            unsupported, too_slow = (functools.partial(each, tiles) for each in checks)
            is_late = tiles.decides_late and is_for_tiles and not variant
            records.append(
                Backend[Scan](
                    tiles.name, Scan.run, unsupported, too_slow, variant, tiles.exportable, is_late
                )
            )
    return (*records[1:], records[0]) if is_for_tiles else tuple(records)
