"""Compiles, checks and times each case beside its peers."""

import functools
import importlib.util
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from tqdm import tqdm

from pallas_ops._core.autotuning import relative_error

from .case import Case

BURSTS, BURST_SECONDS = 5, 0.1


@dataclass(frozen=True)
class Row:
    """Times and peaks are by runner: "ours", "plain", "torch", and any backend timed apart."""

    table: str
    name: str
    microseconds: dict[str, float]
    megabytes: dict[str, float]
    target: float | None
    error: float
    correct: bool
    first_call_seconds: float | None  # only with --first-calls

    def speed_up(self, runner: str = "ours") -> float | None:
        peers = [
            self.microseconds[each] for each in ("plain", "torch") if each in self.microseconds
        ]
        return min(peers) / self.microseconds[runner] if peers else None


class _Runner(NamedTuple):
    call: Callable[[], Any]
    wait: Callable[[Any], Any]

    def burst(self, calls: int) -> float:
        """The wall-clock seconds of one call among many back to back."""
        start = time.perf_counter()
        for _ in range(calls - 1):
            self.call()
        self.wait(self.call())
        return (time.perf_counter() - start) / calls


def measure(cases: Sequence[Case], backend: str, first_calls: bool) -> list[Row]:
    seconds = [
        _first_call(each, backend) if first_calls else None
        for each in tqdm(cases, "first calls", disable=not first_calls)
    ]
    with ThreadPoolExecutor() as pool:
        programs = [_compile(pool, case, backend) for case in tqdm(cases, "compiling")]
    jobs = tqdm(list(zip(cases, programs, seconds, strict=True)), "timing")
    return [_measure(*each) for each in jobs]


def _first_call(case: Case, backend: str) -> float:
    inputs, start = jax.block_until_ready(case.inputs()), time.perf_counter()
    jax.block_until_ready(jax.jit(functools.partial(case.ours, backend=backend))(*inputs))
    return time.perf_counter() - start


def _compile(pool: ThreadPoolExecutor, case: Case, backend: str) -> dict[str, Future]:
    """Tracing holds the GIL, so only XLA's part goes to the pool."""

    def submit(function: Callable[..., Any], *types: Any) -> Future:
        return pool.submit(jax.jit(function).lower(*types).compile)

    backends = {"ours": backend, "reference": "reference"} | {each: each for each in case.also}
    functions = {
        name: functools.partial(case.ours, backend=each) for name, each in backends.items()
    }
    functions |= {"plain": case.plain} if case.plain else {}
    types = jax.eval_shape(case.inputs)
    jobs = {name: submit(function, *types) for name, function in functions.items()}
    results = jax.eval_shape(functions["reference"], *types)
    return jobs | {"inputs": submit(case.inputs), "error": submit(relative_error, results, results)}


def _measure(case: Case, programs: dict[str, Future], first_call_seconds: float | None) -> Row:
    compiled = {name: each.result() for name, each in programs.items()}
    inputs, distance = compiled.pop("inputs")(), compiled.pop("error")
    expected = compiled.pop("reference")(*inputs)
    errors = [
        float(distance(compiled[name](*inputs), expected)) for name in compiled if name != "plain"
    ]
    del expected

    runners, megabytes = {}, {}
    for name, program in compiled.items():
        runners[name] = _Runner(functools.partial(program, *inputs), jax.block_until_ready)
        memory = program.memory_analysis()
        megabytes[name] = (memory.temp_size_in_bytes + memory.output_size_in_bytes) / 1e6
    if case.torch and importlib.util.find_spec("torch"):
        runners["torch"], megabytes["torch"] = _with_torch(case.torch, inputs)

    for each in runners.values():
        each.burst(1)
    calls = {name: max(1, round(BURST_SECONDS / each.burst(4))) for name, each in runners.items()}
    # In turns, since a GPU slows down as it warms up.
    bursts = [
        {name: each.burst(calls[name]) for name, each in runners.items()} for _ in range(BURSTS)
    ]
    times = {name: 1e6 * statistics.median(each[name] for each in bursts) for name in runners}
    correct = all(each < case.tolerance for each in errors)
    return Row(
        case.table,
        case.name,
        times,
        megabytes,
        case.target,
        max(errors),
        correct,
        first_call_seconds,
    )


def _with_torch(prepare: Callable[..., Callable[[], Any]], inputs: tuple) -> tuple[_Runner, float]:
    import torch

    call = prepare(*jax.tree.map(torch.from_dlpack, inputs))
    call()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    peak = (torch.cuda.max_memory_allocated() - before) / 1e6
    return _Runner(call, lambda _: torch.cuda.synchronize()), peak
