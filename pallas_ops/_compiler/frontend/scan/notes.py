"""What `explain` reports of a loop, and the identity primitive that carries that in a jaxpr."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array
from jax.extend import source_info_util
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from pallas_ops._compat import compat, compat_trace
from pallas_ops._runtime import device as devices
from pallas_ops._runtime.failures import distinct
from pallas_ops._runtime.origins import Origin

note_p = Primitive("pallas_ops_note")
note_p.multiple_results = True
TANGENT_SCOPE = "pallas_ops_tangent"
_found = ContextVar[Origin | None]("found", default=None)  # for the loop that `fuse` is handling


@dataclass(frozen=True)
class Record:
    """How one loop would run."""

    source: str  # the caller's file and line, and the library that holds the loop
    length: int | None  # None for a `while_loop`
    backend: str  # "reference" for a loop that is left to XLA
    strategy: str
    bytes: int = 0  # held for all steps, beside the loop's own xs and ys
    reasons: tuple[str, ...] = ()  # each cause once, with the most important first
    is_derivative: bool = False  # It is a tangent or a backward pass of another loop.
    # Both times are estimates, and for a `while_loop` they are for one turn.
    seconds: float | None = None  # None if it has no kernels
    xla_seconds: float | None = None  # None only if it is no loop on arrays of known sizes


def origin(caller: Origin | None = None) -> Origin | None:
    """The source location of what is being bound, or None outside `explain`.

    A real call leaves it out, so that a loop is compiled once for all the lines that use it.
    """
    if not devices.explained.value:
        return None
    recorded = Origin.of(compat_trace.recorded_frames(source_info_util.current()))
    return recorded.within(caller or Origin.of(compat_trace.running_frames()))


def source() -> str:
    return str(origin(_found.get()) or "")


@contextlib.contextmanager
def found_at(place: Origin | None) -> Iterator[None]:
    """Gives loops bound in this context the origin and tangent scope that their equations lack."""
    token = _found.set(place)
    is_tangent = place is not None and compat_trace.is_tangent(source_info_util.current())
    try:
        with jax.named_scope(TANGENT_SCOPE) if is_tangent else contextlib.nullcontext():
            yield
    finally:
        _found.reset(token)


def noted[Tree](results: Tree, record: Record) -> Tree:
    leaves, tree = jax.tree.flatten(results)
    return jax.tree.unflatten(tree, note_p.bind(*leaves, record=record))


def of_xla(source: str, length: int | None, unroll: int, reasons: Sequence[str]) -> Record:
    strategy = "loop" if unroll == 1 else "unrolled"
    return Record(source, length, "reference", strategy, reasons=tuple(map(str, distinct(reasons))))


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple:
    return note_p.bind(*primals, **params), list(tangents)


def _batch(operands: Sequence[Array], axes: Sequence[int | None], **params: Any) -> tuple:
    return note_p.bind(*operands, **params), axes


def _without_dead_code(used: list[bool], eqn: Any) -> tuple[list[bool], Any]:
    """Drops unused operands but keeps the note, as an effect or a gradient may need its loop."""
    invars, outvars = (list(itertools.compress(it, used)) for it in (eqn.invars, eqn.outvars))
    return used, eqn.replace(invars=invars, outvars=outvars)


note_p.def_abstract_eval(lambda *types, **_: types)
note_p.def_impl(lambda *arrays, **_: arrays)
ad.primitive_jvps[note_p] = _jvp
ad.primitive_transposes[note_p] = lambda cotangents, *_, **__: cotangents
batching.primitive_batchers[note_p] = _batch
compat.prune_by(note_p, _without_dead_code)
