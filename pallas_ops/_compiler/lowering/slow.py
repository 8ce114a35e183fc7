"""Tells the user which loop is taking long to compile, while it still is."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend import source_info_util

from pallas_ops._compat import compat_trace
from pallas_ops._compiler.loop_ir.loop import Loop
from pallas_ops._runtime.backends import logger
from pallas_ops._runtime.origins import Origin
from pallas_ops._runtime.purity import nested

_PATIENCE = 10  # seconds
_reported: set[str] = set()  # lines


@contextlib.contextmanager
def watched(loop: Loop, spent: float = 0) -> Iterator[None]:
    """Logs a warning if compilation runs long. `spent` is the seconds that it has already taken."""
    stacks = source_info_util.current(), list(compat_trace.running_frames())
    timer = threading.Timer(_PATIENCE - spent, _report, (loop, *stacks))
    timer.daemon = True
    if spent < _PATIENCE:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _report(loop: Loop, bound: Any, running: Sequence[compat_trace.Frame]) -> None:
    """Warns once for each source line. During lowering, only the step's lines may be known."""
    places = bound, *(op.source_info for op in nested(loop.ops))
    origins = (Origin.of(compat_trace.recorded_frames(each)) for each in places)
    line = next((each.line for each in origins if each.line), Origin.of(running).line)
    if line not in _reported:
        _reported.add(line)
        logger.warning(
            "pallas_ops has been compiling the loop at %s for %d seconds, and is still at work. "
            "With jax_compilation_cache_dir set, later processes reuse that work.",
            line or "an unknown line",
            _PATIENCE,
        )
