"""Compiles, checks and times each case beside its peers."""

import functools
import importlib.util
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from tqdm import tqdm

from .case import Case

BURSTS, BURST_SECONDS = 5, 0.1


@dataclass(frozen=True)
class Row:
    """Times are in microseconds."""

    table: str
    name: str
    ours: float
    plain: float
    torch: float | None
    target: float | None
    error: float
    correct: bool
    compile_seconds: float

    @property
    def speed_up(self) -> float:
        return min(self.plain, self.torch or self.plain) / self.ours


def microseconds(call: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    """The wall-clock time of one call among many back to back: the median of several bursts."""

    def burst(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            call()
        wait(call())
        return (time.perf_counter() - start) / calls

    burst(2)
    calls = max(1, round(BURST_SECONDS / burst(10)))
    return 1e6 * statistics.median(burst(calls) for _ in range(BURSTS))


def measure(cases: Sequence[Case], backend: str) -> list[Row]:
    # The peers compile side by side first. Nothing else runs while ours compiles, or while timing.
    with ThreadPoolExecutor() as pool:
        peers = list(tqdm(pool.map(_compile_peers, cases), "compiling peers", len(cases)))
    pairs = tqdm(list(zip(cases, peers, strict=True)), "timing")
    return [_measure(case, backend, *compiled) for case, compiled in pairs]


def _compile_peers(case: Case) -> tuple[Any, Any, Any]:
    inputs = case.inputs()
    reference = jax.jit(functools.partial(case.ours, backend="reference"))
    results = reference.eval_shape(*inputs)
    return (
        jax.jit(case.plain).lower(*inputs).compile(),
        reference.lower(*inputs).compile(),
        jax.jit(_relative_error).lower(results, results).compile(),
    )


def _relative_error(actual: Any, expected: Any) -> jax.Array:
    """Of the worst result."""
    errors = []
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        got, want = got.astype(jnp.float32), want.astype(jnp.float32)
        errors.append(jnp.sqrt(((got - want) ** 2).sum() / (want**2).sum()))
    return jnp.stack(errors).max()


def _measure(case: Case, backend: str, plain: Any, reference: Any, relative_error: Any) -> Row:
    inputs = jax.block_until_ready(case.inputs())
    start = time.perf_counter()
    ours = jax.jit(functools.partial(case.ours, backend=backend)).lower(*inputs).compile()
    result = jax.block_until_ready(ours(*inputs))
    compile_seconds = time.perf_counter() - start
    error = float(relative_error(result, reference(*inputs)))
    times = [
        microseconds(functools.partial(each, *inputs), jax.block_until_ready)
        for each in (ours, plain)
    ]
    torch = _time_torch(case, inputs)
    correct = error < case.tolerance
    return Row(
        case.table,
        case.name,
        times[0],
        times[1],
        torch,
        case.target,
        error,
        correct,
        compile_seconds,
    )


def _time_torch(case: Case, inputs: tuple) -> float | None:
    if case.torch is None or importlib.util.find_spec("torch") is None:
        return None
    import torch

    call = case.torch(*jax.tree.map(torch.from_dlpack, inputs))
    return microseconds(call, lambda _: torch.cuda.synchronize())
