"""Caches each part of a loop's compilation, for all equal loops and for later processes.

A process keeps compiled loops in memory. The answers drawn from them, and their lowered code, are
stored beside JAX's compilation cache, so that another process need not compile them.
"""

import copy
import importlib
import json
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from jax.extend.core import jaxpr_as_fun
from jax.interpreters import mlir

from pallas_ops._compat import compat_cache, compat_trace
from pallas_ops._compiler.kernel_ir.target import Target
from pallas_ops._compiler.loop_ir.loop import Loop
from pallas_ops._runtime import device as devices
from pallas_ops._runtime import store
from pallas_ops._runtime.failures import ObstacleError

from . import keys, slow
from .content import Content, content_of, structure
from .pipeline import Compiled, compile_loop


@dataclass
class _Compilation:
    outcome: Compiled | ObstacleError | None = None
    seconds: float = 0


@compat_cache.cached_in_memory
def _compilation(content: Content, target: Target, spare: int) -> _Compilation:
    return _Compilation()


def compiled(loop: Loop, target: Target, spare: int) -> Compiled:
    """Returns `compile_loop`'s result, cached by the loop's content. Call it in `for_passes`."""
    with devices.explained(None):  # So that `explain` shares what a real call has compiled.
        found = _compilation(content_of(loop), target, spare)
    if found.outcome is None:
        start = time.monotonic()
        try:
            with slow.watched(loop):
                found.outcome = compile_loop(loop, target, spare)
        except ObstacleError as error:
            found.outcome = copy.copy(error)  # The copy does not keep the passes' frames alive.
        found.seconds = time.monotonic() - start
    if isinstance(found.outcome, ObstacleError):
        raise copy.copy(found.outcome)
    return found.outcome


def answer[T](loop: Loop, question: Sequence[Any], work_out: Callable[[], T]) -> T:
    """Returns `work_out()`, cached on disk.

    `work_out` must return JSON data, and read nothing but the loop and the `question`.
    """
    if not compat_cache.folder():
        return work_out()
    known, asked = _answers(loop), structure(question)
    if asked not in known:
        known[asked] = _stored_answer(loop, question, work_out)
    return known[asked]


@compat_trace.cached_by_jaxpr
def _answers(loop: Loop) -> dict[Hashable, Any]:
    """The loop's answers in memory, so that repeated eager calls read no file."""
    return {}


def _stored_answer[T](loop: Loop, question: Sequence[Any], work_out: Callable[[], T]) -> T:
    if not (key := keys.key_of(loop, question)):
        return work_out()
    # Reasons quote source lines. Any other answer still holds once the caller's code has moved.
    for each in key.anywhere, key.on_its_lines:
        if stored := store.load(each):
            return json.loads(stored)
    found = work_out()
    has_reasons = found and isinstance(found, str | list)
    store.save(key.on_its_lines if has_reasons else key.anywhere, json.dumps(found).encode())
    return found


def lowered(
    loop: Loop,
    target: Target,
    spare: int,
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
) -> Sequence[Any]:
    """Lowers the compiled loop, from its inputs to its outputs."""

    def rule(ctx: mlir.LoweringRuleContext, *operands: Any) -> Sequence[Any]:
        program = compiled(loop, target, spare)
        with slow.watched(loop, _compilation(content_of(loop), target, spare).seconds):
            return mlir.lower_fun(jaxpr_as_fun(program.jaxpr))(ctx, *operands)

    setting = compat_cache.lowering_setting(ctx)
    if not (key := setting and keys.key_of(loop, ("code", target, spare, setting))):
        return rule(ctx, *operands)
    name = key.on_its_lines if compat_cache.wants_true_lines() else key.anywhere
    if not (code := store.load(name)):
        code, is_portable = compat_cache.lowered_apart(rule, ctx, key.gaps)
        if is_portable:
            store.save(name, code)
    elif target.is_mosaic:  # Importing it tells XLA where Mosaic's runtime is.
        importlib.import_module("jax.experimental.mosaic.gpu")
    # Fresh code is merged just as stored code is, so that JAX's own cache sees the same program.
    return compat_cache.call_lowered(code, ctx, key.gaps, operands)
