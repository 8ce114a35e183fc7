"""The benchmark gives every case a row, whatever befalls its workers."""

import functools
import multiprocessing

import pytest

from perf import schedule
from perf.case import Case
from perf.results import Row, Run, Settings
from perf.worker import Failure

pytestmark = pytest.mark.uninterpreted
ERRORS = {
    "crowded by torch": "OutOfMemoryError: CUDA out of memory. Tried to allocate 512.00 MiB.",
    "crowded by jax": "JaxRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate",
    "too large": "OutOfMemoryError: CUDA out of memory.",
    "broken": "ValueError: no such backend",
}


def serve_on_a_full_gpu(tries, connection, settings):
    while True:
        request, *titles = connection.recv()
        name = "".join(titles).removeprefix("table ")
        answer = Row("table", name, None, correct=True) if request == "time" else "a GPU"
        if name in ERRORS and request == ("compile" if "jax" in name else "time"):
            tries[name] += 1
            if tries[name] == 1 or not name.startswith("crowded"):
                answer = Failure(ERRORS[name])
        connection.send(answer)


def test_a_case_that_lacks_memory_is_tried_once_more(monkeypatch):
    names = [*ERRORS, "small"]
    cases = [Case("table", name, tuple, print, None) for name in names]
    with multiprocessing.get_context("spawn").Manager() as manager:
        tries = manager.dict(dict.fromkeys(names, 0))
        monkeypatch.setattr(schedule, "serve", functools.partial(serve_on_a_full_gpu, tries))
        rows = list(schedule.rows(cases, Run(Settings(jobs=2))))
        assert (tries["too large"], tries["broken"]) == (2, 1)
    assert sorted(row.name for row in rows) == sorted(names)
    assert {row.name for row in rows if not row.correct} == {"too large", "broken"}
