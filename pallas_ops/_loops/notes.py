"""What `explain` reports of a loop, and the mark that carries it through a trace."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from .._core import compat_trace
from .._core import device as devices

note_p = Primitive("pallas_ops_note")
note_p.multiple_results = True
# A line in a library tells users less than their own line that calls it.
_INSTALLED = re.compile("(site|dist)-packages")


@dataclass(frozen=True)
class Record:
    """How one loop would run."""

    source: str  # the caller's file and line
    length: int | None  # None for a `while_loop`
    backend: str  # "reference" for a loop that is left to XLA
    strategy: str
    bytes: int = 0  # held for all steps, beside the loop's own xs and ys
    reasons: tuple[str, ...] = ()  # every obstacle
    assumes_unsharded: bool = False


def source() -> str:
    """The caller's file and line, for `explain` alone: a loop is compiled once for all lines."""
    if not devices.explained.value:
        return ""
    lines = list(compat_trace.user_lines())
    return next((line for line in lines if not _INSTALLED.search(line)), "".join(lines[:1]))


def noted[Tree](results: Tree, record: Record) -> Tree:
    leaves, tree = jax.tree.flatten(results)
    return jax.tree.unflatten(tree, note_p.bind(*leaves, record=record))


def of_xla(source: str, length: int | None, unroll: int, reasons: Sequence[str]) -> Record:
    strategy = "loop" if unroll == 1 else "unrolled"
    return Record(source, length, "reference", strategy, reasons=tuple(reasons))


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple:
    return note_p.bind(*primals, **params), list(tangents)


def _batch(operands: Sequence[Array], axes: Sequence[int | None], **params: Any) -> tuple:
    return note_p.bind(*operands, **params), axes


note_p.def_abstract_eval(lambda *types, **_: types)
note_p.def_impl(lambda *arrays, **_: arrays)
ad.primitive_jvps[note_p] = _jvp
ad.primitive_transposes[note_p] = lambda cotangents, *_, **__: cotangents
batching.primitive_batchers[note_p] = _batch
