"""Compiles, checks and times each case beside its peers."""

import functools
import importlib.util
import random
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
from .rnn import WIDTHS

BURSTS, BURST_SECONDS = 5, 0.1

type Programs = dict[str, Future]  # by runner, with "reference", "inputs" and "error"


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
    with ThreadPoolExecutor() as pool:
        firsts = [
            _first_call(pool, each, backend) if first_calls and each.table != WIDTHS else ({}, None)
            for each in tqdm(cases, "first calls", disable=not first_calls)
        ]
        jobs = [
            (case, _compile(pool, case, backend, ready), seconds)
            for case, (ready, seconds) in zip(tqdm(cases, "compiling"), firsts, strict=True)
        ]
    return [_measure(*each) for each in tqdm(jobs, "timing")]


def _first_call(pool: ThreadPoolExecutor, case: Case, backend: str) -> tuple[Programs, float]:
    """The seconds to trace, compile and run, while nothing else does."""
    make = _submit(pool, case.inputs)
    inputs, start = jax.block_until_ready(make.result()()), time.perf_counter()
    ours = _submit(pool, functools.partial(case.ours, backend=backend), *inputs)
    jax.block_until_ready(ours.result()(*inputs))
    return {"inputs": make, "ours": ours}, time.perf_counter() - start


def _submit(pool: ThreadPoolExecutor, function: Callable[..., Any], *types: Any) -> Future:
    """Tracing holds the GIL, so only XLA's part goes to the pool."""
    return pool.submit(jax.jit(function).lower(*types).compile)


def _compile(pool: ThreadPoolExecutor, case: Case, backend: str, ready: Programs) -> Programs:
    backends = {"ours": backend, "reference": "reference"} | {each: each for each in case.also}
    types = jax.eval_shape(case.inputs)
    calls = {
        name: (functools.partial(case.ours, backend=each), *types)
        for name, each in backends.items()
    }
    calls |= {"plain": (case.plain, *types)} if case.plain else {}
    results = jax.eval_shape(*calls["reference"])
    calls |= {"inputs": (case.inputs,), "error": (relative_error, results, results)}
    return {name: ready.get(name) or _submit(pool, *call) for name, call in calls.items()}


def _measure(case: Case, programs: Programs, first_call_seconds: float | None) -> Row:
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
    # In shuffled turns, since a GPU's clock depends on the power that it drew a moment ago.
    shuffler = random.Random(0)
    orders = [shuffler.sample(list(runners), len(runners)) for _ in range(BURSTS)]
    bursts = [{name: runners[name].burst(calls[name]) for name in order} for order in orders]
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
