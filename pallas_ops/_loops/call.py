"""One call of `scan`, and what can be known of it before a backend is chosen."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from jax.extend import core

from .._core import compat
from .._core.device import Device
from .._recurrence.graph import CUSTOM_CALLS
from .._tiles import fused
from .._tiles.body import Traced, nested
from .._tiles.digest import digest
from . import chunks, split, xla
from .carries import without_unchanged
from .loop import Kind, Loop, ObstacleError, loop_of
from .ops import Op, bytes_of
from .outside import is_gemm
from .passes import Compiled, compile_loop

_MOST_BLOCKS = 24  # of weights, each as wide and high as a tile
_GUARDED = frozenset({"while", "pure_callback"})  # the one might not end, and the other might raise
_DRAWS_BY_CALL = ("rng_uniform", "rng_bit_generator")


@dataclass(frozen=True)
class Call:
    """Without the values of its arrays, so equal calls share their analysis and their code."""

    operator: str
    traced: Traced
    length: int
    reverse: bool
    unroll: int | None
    source: str
    around: compat.Surroundings


class Analysis:
    """Each part is worked out when it is first asked for."""

    def __init__(self, call: Call) -> None:
        self.call, traced = call, call.traced
        inputs = [*traced.constvars, *traced.invars]
        self.jaxpr = core.Jaxpr(
            (), inputs, traced.outvars, traced.eqns, debug_info=traced.debug_info
        )
        self.loop, self.ends = loop_of(
            self.jaxpr,
            len(traced.constvars),
            traced.carries,
            length=call.length,
            reverse=call.reverse,
        )
        self.has_rules = any(eqn.primitive.name in CUSTOM_CALLS for eqn in nested(traced.eqns))
        self.has_weights = has_weights(self.loop)
        self.streamed = chunks.streamed_bytes(self.loop)
        self._by_rows: dict[Device, Compiled | ObstacleError] = {}

    @functools.cached_property
    def digest(self) -> str:
        return digest(self.call.traced)

    @property
    def unroll(self) -> int:
        return xla.unroll_for(self.loop) if self.call.unroll is None else self.call.unroll

    @functools.cached_property
    def impurities(self) -> list[str]:
        """What must happen once at each step, in order, and only if the step asks for it."""
        return list(_impurities(self.call.traced))

    def by_rows(self, device: Device) -> Compiled | ObstacleError:
        if device not in self._by_rows:
            reasons = self.impurities
            try:
                self._by_rows[device] = compile_loop(self.loop, device, self.streamed, False)
            except ObstacleError as error:
                reasons = [*reasons, *error.args]
            if reasons:
                self._by_rows[device] = ObstacleError(*reasons)
        return self._by_rows[device]

    @property
    def on_tiles(self) -> fused.Fusion | str:
        """Or why the step cannot be cut into tiles."""
        return fused.fuse(self.call.traced, self.call.length)

    @functools.cached_property
    def is_for_tiles(self) -> bool:
        """A chain of many narrow products is not, since it would compile for minutes there."""
        if not self.has_weights:
            return False
        matrices = () if isinstance(self.on_tiles, str) else self.on_tiles.loop.signature.matrices
        blocks = sum(matrix.results * matrix.operands for matrix in matrices)
        return blocks <= _MOST_BLOCKS or count_cells(self.loop) > 1

    def chunk_length(self, held: int) -> int:
        """Tiles are laid out before JAX transforms them, so this looks at what it will do."""
        length, (copies, is_differentiated) = self.call.length, self.call.around
        saved = is_differentiated * length * sum(map(bytes_of, self.loop.carries))
        return chunks.chunk_length(length, copies * held, copies * (self.streamed + saved))


analyse = functools.lru_cache(maxsize=64)(Analysis)


def _impurities(traced: Traced) -> Iterator[str]:
    for eqn in nested(traced.eqns):
        op = Op(eqn.primitive, eqn.invars, eqn.outvars, source_info=eqn.source_info)
        if op.name == "cond" and not eqn.params.get("branches_platforms"):
            names = {each.primitive.name for each in nested([eqn])}
            for name in sorted(names & _GUARDED):
                yield op.describe(f"guards a {name}, which may not run where it is not taken")
        if any(core.jaxprs_in_params(eqn.params)):
            continue
        if eqn.effects:
            yield op.describe("has an effect")
        elif op.name in _DRAWS_BY_CALL or any("rbg" in str(var.aval) for var in eqn.invars):
            yield op.describe("would draw other numbers outside XLA's loop")


def has_weights(loop: Loop) -> bool:
    """Whether its recurrence multiplies by weights that are large enough for tensor cores."""
    loop = _with_fixed_weights(loop)
    fixed = [op for op in loop.core if Kind.FIXED in map(loop.kinds.get, op.invars)]
    return any(is_gemm(loop, op) for op in fixed)


def count_cells(loop: Loop) -> int:
    loop = _with_fixed_weights(loop)
    return sum(map(has_weights, split.separated(loop, split.components(loop))))


def _with_fixed_weights(loop: Loop) -> Loop:
    """They may ride in the carry, or pass through a `custom_vjp`, which acts at every step."""
    loop = without_unchanged(loop)
    moving = {*loop.carries, *loop.xs}
    for op in loop.ops:
        moving.update(() if moving.isdisjoint(op.invars) else op.outvars)
    return loop.but(ops=[op for op in loop.ops if op.outvars[0] in moving])
