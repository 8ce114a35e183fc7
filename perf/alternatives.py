"""Compiles a workload in each way that it could run, and each distinct program only once."""

import contextlib
import functools
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any
from unittest import mock

import jax
from jax.stages import Compiled, Lowered

from pallas_ops._compiler.lowering import choice

from .case import Case
from .errors import warn
from .results import Settings

# These put a `while` loop into a CUDA graph, so that the host need not read its predicate.
XLA_FLAGS = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CUDNN,WHILE,CONDITIONAL",
    "xla_gpu_graph_min_graph_size": 1,
    "xla_gpu_command_buffer_unroll_loops": True,
}


def compile_each(case: Case, settings: Settings, types: tuple) -> tuple[dict[str, Compiled], str]:
    """Returns the programs by runner, with the peer as "reference", and what ours runs on."""
    deadline = time.perf_counter() + settings.patience / 2
    wanted = [name for name in case.alternatives if settings.peers and name not in settings.without]
    ours = functools.partial(case.ours, backend=settings.backend)
    with ThreadPoolExecutor() as pool:
        builder = _Builder(pool, types)
        with _estimate(is_overruled=False) as xla_wins:
            lowered, pending = builder.start(ours)
        futures = {"ours": pending}
        if case.has_cpu_peer:
            futures["reference"] = pool.submit(_lowered_for_cpu(case.rolled, types).compile)
        else:
            plain, futures["reference"] = builder.start(case.rolled)
        if "gpu" in wanted:
            _, futures["rolled"] = builder.start(case.rolled)
        programs = {name: each.result() for name, each in futures.items()}

        for name in (each for each in ("forced", "flags") if each in wanted):
            try:
                if name == "forced" and not any(xla_wins):
                    programs[name] = programs["ours"]  # Overruling the estimate changes nothing.
                elif time.perf_counter() > deadline:
                    raise TimeoutError("half of --patience is spent, and it would risk the row")
                elif name == "forced":
                    with _estimate(is_overruled=True):
                        programs[name] = builder.start(ours)[1].result()
                else:
                    programs[name] = plain.compile(XLA_FLAGS)
            except Exception as error:  # The other times are worth having without it.
                warn(f'"{name}" for {case.name}', error)
    return programs, runs_on(lowered)


def runs_on(lowered: Lowered) -> str:
    """Names the backends of a program's kernels, far sooner than `po.explain` would."""
    backends = re.findall(r"custom_call @(mosaic|triton)_", lowered.as_text())
    return ", ".join(sorted(set(backends))) or "XLA"


@contextlib.contextmanager
def _estimate(is_overruled: bool) -> Iterator[list[bool]]:
    """Yields a list that gathers the verdicts on whether XLA is faster. Overruled, it never is."""
    verdicts, is_faster = [], choice.xla_is_faster

    def watched(*args: Any, **options: Any) -> bool:
        verdicts.append(not is_overruled and is_faster(*args, **options))
        return verdicts[-1]

    jax.clear_caches()  # Earlier traces hold earlier verdicts.
    try:
        with mock.patch.object(choice, "xla_is_faster", watched):
            yield verdicts
    finally:
        if is_overruled:
            jax.clear_caches()


def _lowered_for_cpu(function: Callable[..., Any], types: tuple) -> Lowered:
    cpu = jax.sharding.make_single_device_sharding(jax.devices("cpu")[0])
    return jax.jit(function, in_shardings=cpu, out_shardings=cpu).lower(*types)


class _Builder:
    """Lowers here, since that holds the GIL, and has XLA compile in the background."""

    def __init__(self, pool: ThreadPoolExecutor, types: tuple) -> None:
        self._pool, self._types = pool, types
        self._by_text: dict[str, Future[Compiled]] = {}

    def start(self, function: Callable[..., Any]) -> tuple[Lowered, Future[Compiled]]:
        # The text holds the function's name, which the lambda makes the same for all.
        lowered = jax.jit(lambda *args: function(*args)).lower(*self._types)
        if (text := lowered.as_text()) not in self._by_text:
            self._by_text[text] = self._pool.submit(lowered.compile)
        return lowered, self._by_text[text]
