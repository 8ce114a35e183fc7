"""The benchmark gives every case a row, whatever befalls its workers, and writes the manual."""

import collections
import dataclasses
import functools
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import pallas_ops as po
from perf import __main__ as command
from perf import (
    alternatives,
    catalogue,
    changed,
    digests,
    first_calls,
    fresh_process,
    manual,
    measure,
    plots,
    report,
    schedule,
    summaries,
    tables,
)
from perf.case import Case
from perf.results import FIRST_CALLS, Row, Run, Settings
from perf.workloads.cases import LENGTHS_TABLE, SERIES_TABLE, WORKLOADS_TABLE

from . import crashing_worker
from .support import ROOT


@pytest.mark.uninterpreted
def test_a_case_that_lacks_memory_is_tried_once_more(monkeypatch):
    names = [*crashing_worker.ERRORS, "small"]
    cases = [Case("table", name, tuple, print, None) for name in names]
    with multiprocessing.get_context("spawn").Manager() as manager:
        tries = manager.dict(dict.fromkeys(names, 0))
        monkeypatch.setattr(
            schedule, "serve", functools.partial(crashing_worker.serve_on_a_full_gpu, tries)
        )
        rows = list(schedule.rows(cases, Run(Settings(jobs=2))))
        # A second failure in one worker may be the first one's fault, so it too is tried again.
        assert 2 <= tries["too large"] <= 4 and 1 <= tries["broken"] <= 2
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


@pytest.mark.uninterpreted
def test_a_crash_in_an_alternative_loses_no_row(monkeypatch):
    cases = [Case("table", it, tuple, print, None, alternatives=("flags",)) for it in "ab"]
    with multiprocessing.get_context("spawn").Manager() as manager:
        requests = manager.list()
        monkeypatch.setattr(schedule, "serve", functools.partial(crashing_worker.serve, requests))
        rows = list(schedule.rows(cases, Run(Settings())))
        assert ", ".join(requests) == "compile a, compile b, time a, time b, time_risky a"
    assert [row.name for row in rows if row.correct] == ["a", "b"]


def workload(name):
    (case,) = (each for each in catalogue.cases(small=True) if each.name == name)
    return case


@pytest.mark.uninterpreted
def test_a_dry_run_times_workloads_and_skips_those_without_a_library(tmp_path, monkeypatch, capsys):
    cases = list(map(workload, ["garch_long +grad", "garch_long 30,000 steps", "biquad_clip"]))
    cases[-1] = dataclasses.replace(cases[-1], needs=("no-such-library",))
    options = "--small", "--quick", "--jobs", "1", "--out", str(tmp_path)
    monkeypatch.setattr(catalogue, "cases", lambda small: cases)
    monkeypatch.setattr(sys, "argv", ["perf", "^Workloads", *options])
    monkeypatch.setattr(plots, "each_case", lambda *_: None)
    assert command.main() == 0
    printed, rows = capsys.readouterr().out, report.read(tmp_path).rows
    assert "biquad_clip: skipped, since it needs no-such-library" in printed
    assert "of 1 cases" in printed
    runners = [set(row.microseconds) for row in rows]
    assert runners == [{"ours", "cpu", "rolled", "forced"}, {"ours", "cpu"}]


@pytest.mark.uninterpreted
def test_a_long_series_is_checked_against_the_cpu_and_timed_there():
    case, settings = workload("kalman_long"), Settings(quick=True, without=["gpu"])
    wrong = dataclasses.replace(
        case, ours=lambda A, ys, backend: case.ours(A, 2 * ys, backend=backend)
    )
    with jax.default_device(jax.devices()[-1]):  # Another device stands for the GPU.
        prepared = measure.prepare(wrong, settings)
        row = measure.measure(prepared, settings)
    assert prepared.reference.output_shardings[1].device_set == {jax.devices("cpu")[0]}
    assert row.speed_up() == row.microseconds["cpu"] / row.microseconds["ours"]
    assert not row.correct and "rolled" not in row.microseconds


@pytest.mark.uninterpreted
@pytest.mark.parametrize(("backend", "named"), [("triton", "triton"), ("reference", "XLA")])
def test_a_row_says_what_it_runs_on(backend, named, any_gpu):
    case = workload("chaos_long")
    traced = jax.jit(functools.partial(case.ours, backend=backend)).trace(*case.inputs())
    assert alternatives.runs_on(traced.lower(lowering_platforms=("cuda",))) == named


def test_a_kernel_is_forced_where_the_estimate_prefers_xla(any_gpu, monkeypatch):
    monkeypatch.setattr("pallas_ops._compiler.lowering.choice.xla_is_faster", lambda *_: True)
    case = dataclasses.replace(
        workload("chaos_long"), alternatives=("forced", "flags"), has_cpu_peer=False
    )
    settings = Settings(quick=True)
    prepared = measure.prepare(case, settings)
    assert set(prepared.risky) == {"forced", "flags"}
    row = measure.measure_risky(prepared, settings, measure.measure(prepared, settings))
    assert row.correct and set(row.microseconds) == {"ours", "rolled", "forced", "flags"}
    assert not measure.prepare(case, Settings(without=["flags", "forced"])).risky


@pytest.mark.uninterpreted
def test_a_slow_peer_is_called_three_times_and_a_very_slow_gpu_once(monkeypatch):
    settings, calls = Settings(quick=True), collections.Counter()
    chaos = workload("chaos_long")
    case = dataclasses.replace(chaos, ours=lambda r, xs, backend: chaos.rolled(r, -xs))
    prepared = measure.prepare(case, settings)
    assert prepared.timed["ours"] is prepared.timed["forced"]
    call = type(prepared.reference).__call__

    def slowly(program, *args):
        calls[program] += 1
        time.sleep(measure.SLOW_SECONDS)
        return call(program, *args)

    monkeypatch.setattr(type(prepared.reference), "__call__", slowly)
    monkeypatch.setattr(measure, "VERY_SLOW_SECONDS", measure.SLOW_SECONDS)
    measure.measure(prepared, settings)
    assert [calls[prepared.timed[each]] for each in ("ours", "cpu", "rolled")] == [3, 3, 1]


@pytest.mark.uninterpreted
def test_each_first_call_has_its_own_caches_and_a_second_process_finds_them(monkeypatch):
    caches = []

    def in_this_process(arguments, env, **options):
        caches.append(env["JAX_COMPILATION_CACHE_DIR"])
        fresh_process.main(*arguments[3:])

    monkeypatch.setattr(subprocess, "run", in_this_process)
    run = Run(Settings("reference", small=True))
    (row,) = first_calls.rows([workload("chaos_long")], run)
    assert caches[0] == caches[1] != caches[2] == caches[3]
    assert min(row.first_calls[it] for it in ("ours", "rolled", "ours cached", "rolled cached")) > 0
    assert row.strategy == "XLA" and "one process at a time" in run.machine


@pytest.mark.uninterpreted
def test_first_calls_side_by_side_share_no_core_and_a_crash_loses_one_row(monkeypatch):
    if len(cores := os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    shares, together = collections.defaultdict(set), threading.Barrier(2, timeout=30)

    def pretend(arguments, **options):
        together.wait()
        shares[threading.get_ident()] |= os.sched_getaffinity(0)
        if "garch" in arguments[3]:
            raise subprocess.CalledProcessError(-11, arguments)
        Path(arguments[-1]).write_text(json.dumps({"seconds": 1, "imports": 0, "runs_on": "XLA"}))

    monkeypatch.setattr(subprocess, "run", pretend)
    run = Run(Settings(jobs=2))
    rows = first_calls.rows([workload("garch_long"), workload("chaos_long")], run)
    assert {row.name: row.correct for row in rows} == {"garch_long": False, "chaos_long": True}
    one, other = shares.values()
    assert not one & other and os.sched_getaffinity(0) == cores
    assert f"2 processes at a time, each alone on {len(one)} core" in run.machine


@pytest.mark.uninterpreted
def test_imports_are_no_part_of_a_first_call(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(sys, "clock", clock, raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "slow_inner.py").write_text("import sys; sys.clock[0] += 2")
    (tmp_path / "slow_outer.py").write_text("import sys, slow_inner; sys.clock[0] += 3")

    def function(x):
        __import__("slow_outer")
        clock[0] += 1
        return -x

    assert fresh_process.first_call(function, (1.0,)) == {
        "seconds": 1,
        "imports": 5,
        "runs_on": "XLA",
    }


@pytest.fixture
def blank_manual(tmp_path):
    """Returns a copy of the manual with no figures."""
    shutil.copytree(ROOT / "docs", tmp_path / "docs", ignore=shutil.ignore_patterns("*.png"))
    shutil.copy(ROOT / "README.md", tmp_path)
    for page, text in manual.pages(tmp_path, {}).items():
        page.write_text(manual._REGION.sub(r"\1", text), "utf-8")
    return tmp_path


def timed(name, table=WORKLOADS_TABLE, correct=True, **times):
    return Row(table, name, 3, times, error=0.0, correct=correct)


def words(page):
    return " ".join(page.read_text("utf-8").split())


@pytest.mark.uninterpreted
def test_partial_runs_merge_into_the_tables_and_the_summaries(blank_manual):
    first = [
        timed("gamma_draws", ours=1000, rolled=1000, forced=500),
        *(Row(WORKLOADS_TABLE, it, None, failure="no answer") for it in ("wave_2d", "pinn_adam")),
        timed("garch_long", SERIES_TABLE, ours=100, cpu=2000),
    ]
    second = [
        timed("wave_2d", ours=100, rolled=900, forced=100),
        timed("wave_2d +grad", ours=100, rolled=300),
        timed("neural_ca", ours=1050, rolled=1000, forced=2000, flags=700),
        timed("ott_sinkhorn", correct=False, ours=1, rolled=1000),
    ]
    for rows in first, second:
        manual.update(blank_manual, Run(Settings(), "H100 (jax)", rows, "EPYC"))
    readme, topics = words(blank_manual / "README.md"), blank_manual / manual.TOPICS
    assert "7 cases, of which **2 run at least 5 times" in readme
    assert "**1.0 times** as fast, and 4 gain less than 10%. That includes 2 that failed" in readme
    assert "takes 0.10 ms, against 2.00 ms on the CPU" in readme
    assert (
        '`"auto"` is within 10% of the best in 3 of 4 cases. These are more than 3% slower than '
        "plain JAX on the same GPU: `neural_ca` (1.05 times as long). "
        "These failed: `ott_sinkhorn`, `pinn_adam`."
    ) in words(topics / "workloads.md")
    assert "| wave_2d | 100 | 900 | **9.00** | | 100 | 1.00 | 0e+00 |" in words(
        topics / "workloads.md"
    )
    assert "beside its host's EPYC" in words(topics / "long-series.md")
    assert "A million gamma draws. | 1.0 |" in words(blank_manual / "docs/libraries.md")
    assert {path.name for path in topics.glob("*.png")} == {"workloads.png", "headline.png"}


@pytest.mark.uninterpreted
@pytest.mark.parametrize(
    ("gains", "verdict"),
    [
        ((1.1, 0.9, 4), "overtakes the CPU between 10,000 and 100,000 steps"),
        ((2, 3, 4), "is faster than the CPU at every length timed, from 1,000 steps on"),
        ((2, 3, 0.9), "is no faster than the CPU even at 100,000 steps"),
    ],
)
def test_the_length_from_which_a_gpu_wins(gains, verdict):
    rows = [
        timed(f"garch_long {length:,} steps", LENGTHS_TABLE, ours=100, cpu=100 * gain)
        for length, gain in zip((1000, 10_000, 100_000), gains, strict=True)
    ]
    assert (
        summaries.lengths(tables.of_run(Run(Settings(), "H100", rows)))
        == f"`garch_long` {verdict}."
    )


@pytest.mark.uninterpreted
def test_the_summary_of_first_calls(blank_manual):
    def row(name, runs_on, *seconds):
        runners = "ours", "rolled", "ours cached", "rolled cached"
        figures = dict(zip(runners, seconds, strict=True))
        return Row(FIRST_CALLS, name, None, correct=True, strategy=runs_on, first_calls=figures)

    rows = [
        row("garch_long", "triton", 3, 1, 0.9, 0.1),
        row("ppo_whole", "mosaic", 30, 20, 2, 1.5),
        row("neural_ca", "XLA", 6, 5, 1, 0.9),
        Row(FIRST_CALLS, "wave_2d", None, failure="no answer"),
    ]
    manual.update(blank_manual, Run(Settings(), "H100", rows))
    assert (
        "| The median | 1.50 times as long | "
        "| The most added, where a loop fuses | 30.0 s against 20.0 s, for `ppo_whole` | "
        "| The most added, where none does | 6.0 s against 5.0 s, for `neural_ca` | "
        "| The median with the cache | 0.5 s more | "
        "| The most added with the cache | 0.9 s against 0.1 s, for `garch_long` |"
    ) in words(blank_manual / manual.TOPICS / "first-calls.md")


@pytest.mark.uninterpreted
def test_every_table_has_a_page():
    shown = {title for titles in manual.PAGES.values() for title in titles}
    assert {case.table for case in catalogue.cases()} - shown == {"widths"}


@pytest.mark.uninterpreted
def test_a_changed_kernel_is_told_from_a_changed_program(any_gpu):
    def digests_with(step, scale=1):
        function = lambda xs, backend: scale * po.scan(step, 0.0, xs, backend=backend)[0]
        return digests.digests_of(function, [jax.ShapeDtypeStruct([500], "float32")])

    old = digests_with(lambda h, x: (jnp.sin(h + x), None))
    found = [
        changed.difference(old, digests_with(lambda h, x, f=f: (f(h + x), None), scale))
        for f, scale in [(jnp.sin, 1), (jnp.sin, 2), (jnp.cos, 1)]
    ]
    assert found == [
        "the same",
        "the same kernels, in another program",
        "1 kernels became 1, of which these differ: 1",
    ]
