"""The benchmark gives every case a row, whatever befalls its workers."""

import collections
import dataclasses
import functools
import multiprocessing
import sys
import time

import pytest

from perf import __main__ as command
from perf import catalogue, measure, report, schedule, tables
from perf.case import Case
from perf.results import Row, Run, Settings
from perf.worker import Failure

from . import crashing_worker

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


@pytest.mark.uninterpreted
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


@pytest.mark.uninterpreted
@pytest.mark.parametrize(
    ("round_seconds", "expected"),
    [
        (100, "compile slow, compile crashes, compile slow, compile quick, time slow, time quick"),
        (0, "compile slow, time slow, compile crashes, compile quick, time quick"),
    ],
    ids=["one round", "a round for each"],
)
def test_slow_cases_start_first_and_a_crash_loses_one_case(round_seconds, expected, monkeypatch):
    names = "quick", "crashes", "slow"
    cases = [Case("table", it, tuple, print, None, compile_rank=i) for i, it in enumerate(names)]
    with multiprocessing.get_context("spawn").Manager() as manager:
        requests = manager.list()
        monkeypatch.setattr(schedule, "serve", functools.partial(crashing_worker.serve, requests))
        rows = list(schedule.rows(cases, Run(Settings(round_seconds=round_seconds))))
        assert ", ".join(requests) == expected
    assert [row.name for row in rows if row.correct] == ["slow", "quick"]


def workload(name):
    (case,) = (each for each in catalogue.cases(small=True) if each.title == f"Workloads {name}")
    return case


@pytest.mark.uninterpreted
def test_a_dry_run_times_workloads_and_skips_those_without_a_library(tmp_path, monkeypatch, capsys):
    cases = [workload("garch_long +grad"), workload("chaos_long"), workload("biquad_clip")]
    cases[-1] = dataclasses.replace(cases[-1], needs=("no-such-library",))
    options = "--small", "--quick", "--jobs", "1", "--out", str(tmp_path)
    monkeypatch.setattr(catalogue, "cases", lambda small: cases)
    monkeypatch.setattr(sys, "argv", ["perf", "^Workloads", *options])
    monkeypatch.setattr(report, "draw", lambda *_: None)
    assert command.main() == 0
    printed, rows = capsys.readouterr().out, report.read(tmp_path).rows
    assert "biquad_clip: skipped, since it needs no-such-library" in printed
    assert "of 2 cases" in printed
    for row in rows:
        assert set(row.microseconds) == set(row.temporaries) == {"ours", "rolled", "forced"}
        assert row.first_call_seconds > 0 < row.peer_first_call_seconds
        assert row.strategy not in ("", "?")


def test_a_kernel_is_forced_where_the_estimate_prefers_xla(any_gpu, monkeypatch):
    monkeypatch.setattr("pallas_ops._loops.choice.xla_is_faster", lambda *_: True)
    case = dataclasses.replace(workload("chaos_long"), alternatives=("forced", "flags"))
    programs = measure.prepare(case, Settings()).timed
    assert len({programs[each] for each in ("ours", "forced", "flags")}) == 3
    assert programs["forced"] is not programs["rolled"]
    assert "flags" not in measure.prepare(case, Settings(without=["flags"])).timed


@pytest.mark.uninterpreted
def test_a_slow_program_is_called_three_times_however_many_runners_share_it(monkeypatch):
    settings, calls = Settings("reference", quick=True), collections.Counter()
    prepared = measure.prepare(workload("chaos_long"), settings)
    assert prepared.timed["ours"] is prepared.timed["forced"] is prepared.timed["rolled"]
    call = type(prepared.reference).__call__

    def slowly(program, *args):
        calls[program] += 1
        time.sleep(measure.SLOW_SECONDS)
        return call(program, *args)

    monkeypatch.setattr(type(prepared.reference), "__call__", slowly)
    assert measure.measure(prepared, settings).speed_up() == 1
    assert calls[prepared.reference] == 3


@pytest.mark.uninterpreted
def test_partial_runs_merge_into_one_table_and_one_summary(tmp_path, monkeypatch):
    def row(name, ours, plain, forced):
        times = {"ours": ours, "rolled": plain, "forced": forced}
        seconds = {"first_call_seconds": 2.0, "peer_first_call_seconds": 1.0}
        return Row("Workloads", name, None, times, error=0.0, correct=True, **seconds)

    page = "<!-- results -->\nMeasured on a GPU.\n<!-- end of results -->\n"
    (tmp_path / "performance.md").write_text(page)
    monkeypatch.setattr(report, "draw", lambda *_: None)
    failed = [
        Row("Workloads", name, None, failure="no answer") for name in ("wave_2d", "pinn_adam")
    ]
    first = [row("gamma_draws", 1000, 1000, 500), *failed]
    second = [row("wave_2d", 100, 900, 100), row("neural_ca", 1050, 1000, 2000)]
    for rows in first, second:
        merged = report.update_docs(tmp_path, Run(Settings(jobs=2), "a GPU", rows))
    assert tables.workloads_summary(merged["Workloads"]) == (
        'Workloads: "auto" is within 10% of the best in 2 of 3 cases. More than 3% slower than '
        "plain JAX: neural_ca (1.05 times as long). Failed: pinn_adam."
    )
