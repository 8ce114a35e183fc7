"""Compiles a workload in each way that it could run, and each distinct program only once."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
from jax.stages import Compiled, Lowered

from pallas_ops._loops import choice

from .case import Case
from .errors import warn
from .results import Settings

# These put a `while` loop into a CUDA graph, so that the host need not read its predicate.
XLA_FLAGS = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CUDNN,WHILE,CONDITIONAL",
    "xla_gpu_graph_min_graph_size": 1,
    "xla_gpu_command_buffer_unroll_loops": True,
}


def compile_each(
    case: Case, settings: Settings, types: tuple
) -> tuple[dict[str, Compiled], dict[str, float]]:
    """Returns the programs by runner, and the first-call seconds of "ours" and "reference"."""
    deadline = time.perf_counter() + settings.patience / 2
    ours, builder = functools.partial(case.ours, backend=settings.backend), _Builder(types)
    with _estimate(is_overruled=False) as xla_wins:
        builder.build("ours", ours)
    plain = builder.build("reference", case.rolled)
    programs, seconds = builder.programs, dict(builder.seconds)

    for name in case.alternatives:
        if name in settings.without or not settings.peers:
            continue
        try:
            if name == "forced" and not any(xla_wins):
                programs[name] = programs["ours"]  # overruling the estimate would change nothing
            elif time.perf_counter() > deadline:
                raise TimeoutError("half of --patience is spent, and it would risk the whole row")
            elif name == "forced":
                with _estimate(is_overruled=True):
                    builder.build(name, ours)
            else:
                programs[name] = plain.compile(XLA_FLAGS)
        except Exception as error:  # the other times are worth having without it
            warn(f'"{name}" for {case.name}', error)
    return programs, seconds


@contextlib.contextmanager
def _estimate(is_overruled: bool) -> Iterator[list[bool]]:
    """Yields a list that gathers the verdicts on whether XLA is faster. Overruled, it never is."""
    verdicts, is_faster = [], choice.xla_is_faster

    def watched(*args: Any, **options: Any) -> bool:
        verdicts.append(not is_overruled and is_faster(*args, **options))
        return verdicts[-1]

    try:
        with mock.patch.object(choice, "xla_is_faster", watched):
            yield verdicts
    finally:
        if is_overruled:
            jax.clear_caches()


class _Builder:
    """Gathers programs and their first-call seconds, by runner."""

    def __init__(self, types: tuple) -> None:
        self.programs: dict[str, Compiled] = {}
        self.seconds: dict[str, float] = {}
        self._types = types
        self._by_text: dict[str, tuple[Compiled, float]] = {}

    def build(self, name: str, function: Callable[..., Any]) -> Lowered:
        # Otherwise it would reuse the last runner's traces, and the verdicts in them.
        jax.clear_caches()
        # The text holds the function's name, which the lambda makes the same for all.
        lowered, lowering = _timed(jax.jit(lambda *args: function(*args)).lower, *self._types)
        if (text := lowered.as_text()) not in self._by_text:
            self._by_text[text] = _timed(lowered.compile)
        self.programs[name], compiling = self._by_text[text]
        self.seconds[name] = lowering + compiling
        return lowered


def _timed[Result](function: Callable[..., Result], *args: Any) -> tuple[Result, float]:
    start = time.perf_counter()
    return function(*args), time.perf_counter() - start
