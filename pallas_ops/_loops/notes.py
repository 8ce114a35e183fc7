"""What `explain` reports of a loop, and the mark that carries it through a trace."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax import Array
from jax.extend import source_info_util
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from .._core.backends import Backend, Choice
from .._core.device import Device
from .._recurrence import engine
from .._recurrence.loop import Loop
from . import kernel
from .passes import Compiled

note_p = Primitive("pallas_ops_note")
note_p.multiple_results = True


@dataclass(frozen=True)
class Record:
    """How one loop would run."""

    source: str  # the caller's file and line
    length: int
    backend: str  # "reference" for a loop that is left to XLA
    strategy: str
    bytes: int = 0  # held for all steps, beside the loop's own xs and ys
    reasons: tuple[str, ...] = ()  # every obstacle
    assumes_unsharded: bool = False


def caller() -> str:
    return source_info_util.summarize(source_info_util.current()).partition(" (")[0]


def noted[Tree](results: Tree, describe: Callable[[int], Record]) -> Tree:
    """`describe` is given how many copies of the loop `vmap` made."""
    leaves, tree = jax.tree.flatten(results)
    return jax.tree.unflatten(tree, note_p.bind(*leaves, describe=describe, copies=1))


def strategy_of(compiled: Compiled, device: Device) -> str:
    plans = [kernel.plan_of(rows, device) for rows in compiled.kernels]
    return " + ".join(plan.strategy for plan in plans) or "no loop"


def of_xla(source: str, length: int, unroll: int, reasons: Sequence[str]) -> Record:
    strategy = "loop" if unroll == 1 else "unrolled"
    return Record(source, length, "reference", strategy, reasons=tuple(reasons))


def of_tiles(
    source: str, choice: Choice, loop: Loop, held: int, unroll: int, copies: int
) -> Record:
    backend: Backend[Loop] | None = choice.backend
    reasons: list[str] = []
    if choice.provisional:
        backend, reasons = engine.cheapest(choice, replace(loop, batch=copies * loop.batch))
    if backend is None:
        return of_xla(source, loop.length, unroll, reasons)
    return Record(source, loop.length, backend.name, "tiles", copies * held)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple:
    return note_p.bind(*primals, **params), list(tangents)


def _batch(operands: Sequence[Array], axes: Sequence[int | None], **params: Any) -> tuple:
    size = next(
        each.shape[axis] for each, axis in zip(operands, axes, strict=True) if axis is not None
    )
    return note_p.bind(*operands, **params | {"copies": params["copies"] * size}), axes


note_p.def_abstract_eval(lambda *types, **_: types)
note_p.def_impl(lambda *arrays, **_: arrays)
ad.primitive_jvps[note_p] = _jvp
ad.primitive_transposes[note_p] = lambda cotangents, *_, **__: cotangents
batching.primitive_batchers[note_p] = _batch
