"""Times the workloads' first calls, ours and plain JAX's, each in fresh processes."""

import dataclasses
import json
import os
import queue
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from .case import Case
from .results import FIRST_CALLS, Row, Run, Settings
from .worker import machine

_RUNNERS = "ours", "rolled"
# Every cache on disk that a compiler on the way reads.
_CACHES = "JAX_COMPILATION_CACHE_DIR", "PALLAS_OPS_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"

type _Timing = dict[str, Any]  # as `fresh_process` writes it


def rows(cases: Sequence[Case], run: Run) -> Iterator[Row]:
    """Yields a row for each case, as it finishes or fails. Also states the method in `run`."""
    jobs, cores = run.settings.jobs, sorted(os.sched_getaffinity(0))
    each = len(cores) // jobs
    how = "one process at a time, on" if jobs == 1 else f"{jobs} processes at a time, each alone on"
    run.machine = f"{machine()}, {how} {each} core{'s' * (each > 1)} of the host"
    shares = queue.SimpleQueue()
    for job in range(jobs):
        shares.put(cores[job * each : (job + 1) * each])
    # A process inherits its cores from the thread that starts it.
    pool = ThreadPoolExecutor(jobs, initializer=lambda: os.sched_setaffinity(0, shares.get()))
    try:
        futures = {
            pool.submit(_cold_and_cached, case, runner, run.settings): (case.name, runner)
            for case in sorted(cases, key=lambda case: -case.compile_rank)
            for runner in _RUNNERS
        }
        done: dict[str, dict[str, Future]] = {case.name: {} for case in cases}
        for future in as_completed(futures):
            name, runner = futures[future]
            done[name][runner] = future
            if len(done[name]) == len(_RUNNERS):
                yield _row(name, done[name])
    finally:
        pool.shutdown(cancel_futures=True)


def _row(name: str, futures: dict[str, Future]) -> Row:
    try:
        timings = {runner: future.result() for runner, future in futures.items()}
    except subprocess.TimeoutExpired as error:
        return Row(FIRST_CALLS, name, None, failure=f"no answer in {error.timeout:g} s")
    except subprocess.CalledProcessError as error:
        return Row(FIRST_CALLS, name, None, failure=f"its process ended with {error.returncode}")
    ours, plain = (timings[runner][0] for runner in _RUNNERS)
    seconds = {"imports": max(0, ours["imports"] - plain["imports"])}
    for runner, (cold, cached) in timings.items():
        seconds |= {runner: cold["seconds"], f"{runner} cached": cached["seconds"]}
    return Row(FIRST_CALLS, name, None, correct=True, strategy=ours["runs_on"], first_calls=seconds)


def _cold_and_cached(case: Case, runner: str, settings: Settings) -> list[_Timing]:
    """Runs two processes in turn. The first starts with empty caches, and leaves them filled."""
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer.json")
        environment = os.environ | {name: str(Path(folder, name)) for name in _CACHES}
        environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        request = case.title, runner, json.dumps(dataclasses.asdict(settings)), str(answer)
        timings = []
        for _ in range(2):
            subprocess.run(
                [sys.executable, "-m", "perf.fresh_process", *request],
                cwd=Path(__file__).parent.parent,
                env=environment,
                timeout=settings.patience,
                check=True,
            )
            timings.append(json.loads(answer.read_text()))
        return timings
