"""Times one first call, in a process that `first_calls` has started for it alone."""

import contextlib
import functools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from importlib import _bootstrap
from pathlib import Path
from typing import Any
from unittest import mock

import jax

from .alternatives import runs_on
from .results import Settings
from .worker import without_torch
from .workloads import cases as workloads


def first_call(function: Callable[..., Any], inputs: tuple) -> dict[str, Any]:
    """Returns the seconds that a first call takes beyond a second one, with its imports apart."""
    with _timed_imports() as imports:
        start = time.perf_counter()
        lowered = jax.jit(function).lower(*inputs)
        program = lowered.compile()
        compiled = time.perf_counter()
        # The first run counts too, since a kernel may be loaded only then.
        jax.block_until_ready(program(*inputs))
        first = time.perf_counter()
    jax.block_until_ready(program(*inputs))
    loading = max(0, (first - compiled) - (time.perf_counter() - first))
    seconds = compiled - start + loading - sum(imports)
    return {"seconds": seconds, "imports": sum(imports), "runs_on": runs_on(lowered)}


@contextlib.contextmanager
def _timed_imports() -> Iterator[list[float]]:
    """Yields a list that gathers the seconds of each import, with those that it causes."""
    seconds, load = [], _bootstrap._find_and_load

    def timed(*args: Any) -> Any:
        start, earlier = time.perf_counter(), len(seconds)
        try:
            return load(*args)
        finally:
            seconds[earlier:] = [time.perf_counter() - start]

    with mock.patch.object(_bootstrap, "_find_and_load", timed):
        yield seconds


def main(title: str, runner: str, options: str, answer: str) -> None:
    settings = Settings(**json.loads(options))
    (case,) = (each for each in workloads.cases(settings.small) if each.title == title)
    ours = functools.partial(case.ours, backend=settings.backend)
    with without_torch():
        inputs = jax.block_until_ready(jax.device_put(case.inputs()))
        timing = first_call(ours if runner == "ours" else case.rolled, inputs)
    Path(answer).write_text(json.dumps(timing))


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # Tearing down CUDA's libraries one by one takes seconds.
