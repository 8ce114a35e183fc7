"""Times every operator beside plain JAX and PyTorch, and checks its result."""

import argparse
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

# PyTorch and the other workers need their shares of the GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

from . import catalogue, first_calls, grid, manual, plots, report, schedule, summaries, tables, tune
from .case import Case
from .results import ALTERNATIVES, Row, Run, Settings
from .rnn import WIDTHS
from .workloads.cases import SERIES_TABLE, WORKLOADS_TABLE


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m perf", description=__doc__)
    add = parser.add_argument
    add("pattern", nargs="?", default="", help='a regular expression, searched for in "table case"')
    add("--backend", default="auto")
    add("--out", type=Path, default=Path("perf/out"), help="default: %(default)s")
    add(
        "--jobs", type=int, help="processes that compile at once (default: 4, or 1 for first calls)"
    )
    add(
        "--first-calls",
        action="store_true",
        help="time the workloads' first calls in fresh processes, each on cores of its own",
    )
    add("--quick", action="store_true", help="time fewer and shorter bursts")
    add("--no-peers", action="store_true", help="time only ours, and still check it")
    add(
        "--without",
        action="append",
        default=[],
        choices=ALTERNATIVES,
        help="do not time the workloads with forced kernels, or with XLA's flags, or the long "
        "series in plain JAX on the GPU; may be repeated",
    )
    add("--small", action="store_true", help="a dry run of the loops and workloads, on any device")
    add(
        "--patience",
        type=float,
        default=Settings.patience,
        help="seconds for a case to compile before it fails, and thrice those for it to be timed "
        "(default: %(default)s)",
    )
    add(
        "--round",
        type=float,
        default=Settings.round_seconds,
        help="seconds of starting cases, before those are timed and saved (default: %(default)s)",
    )
    add(
        "--update-docs", action="store_true", help="time nothing; merge the run in --out into docs/"
    )
    add("--tune", action="store_true", help="autotune the cases into the shipped table")
    return parser


def _installed(cases: Sequence[Case]) -> list[Case]:
    """Returns the cases that have their libraries, and prints a note for each of the others."""
    kept = []
    for case in cases:
        if missing := case.missing_packages:
            print(f"{case.title}: skipped, since it needs {' and '.join(missing)}", flush=True)
        else:
            kept.append(case)
    return kept


def _benchmark(
    rows: Callable[[Sequence[Case], Run], Iterator[Row]],
    cases: Sequence[Case],
    settings: Settings,
    out: Path,
) -> bool:
    """Saves each row as it comes, and returns whether every case ran and was right."""
    run, start = Run(settings, cpu=_cpu()), time.monotonic()
    places, latest = {case.title: i for i, case in enumerate(cases)}, {}
    for row in rows(cases, run):
        latest[row.title] = row
        run.rows = sorted(latest.values(), key=lambda each: places.get(each.title, 0))
        report.write(out, run)
        print(tables.progress(row), flush=True)
    shown = tables.of_run(run)
    print(f"\n{tables.render(shown)}")
    for row in run.rows:
        if not row.correct:
            print(tables.progress(row))
    if grid.GRID in shown:
        print(grid.summary(run.rows))
    if settings.peers:
        _print_summaries(shown)
    print(f"{len(run.rows)} rows in {time.monotonic() - start:.0f} s", flush=True)
    if any(row.speed_up() for row in run.rows if row.table != WIDTHS):
        plots.each_case(out / "speedup.png", shown)
    plots.widths(out / "widths.png", [row for row in run.rows if row.table == WIDTHS], run.machine)
    return all(row.correct for row in run.rows)


def _print_summaries(shown: tables.Tables) -> None:
    for summary in summaries.headline, summaries.choice, summaries.lengths, summaries.first_calls:
        if text := summary(shown):
            print(text)


def _cpu() -> str:
    """Returns the host's model of CPU, which only Linux on x86 states."""
    info = Path("/proc/cpuinfo")
    model = info.exists() and re.search(r"^model name\s*: (.*)", info.read_text(), re.MULTILINE)
    return model[1] if model else "CPU"


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    if options.update_docs:
        run = report.read(options.out)
        run.rows = [row for row in run.rows if re.search(options.pattern, row.title)]
        if run.settings.small or not run.settings.peers:
            parser.error("a run with --small or --no-peers has no place in the docs")
        _print_summaries(manual.update(Path(__file__).parent.parent, run))
        return 0

    cases = [
        each for each in catalogue.cases(options.small) if re.search(options.pattern, each.title)
    ]
    if options.first_calls:
        cases = [each for each in cases if each.table in (WORKLOADS_TABLE, SERIES_TABLE)]
    if not cases:
        parser.error(f"no case matches {options.pattern!r}")
    jobs = (1 if options.first_calls else 4) if options.jobs is None else options.jobs
    if jobs < 1:
        parser.error(f"--jobs must be at least 1, got {jobs}")
    if options.first_calls and jobs > (cores := len(os.sched_getaffinity(0))):
        parser.error(f"--first-calls needs a core for each of the {jobs} jobs, and has {cores}")
    if options.small and options.tune:
        parser.error("--tune needs the full sizes")
    if not options.small and jax.default_backend() != "gpu":
        parser.error("JAX sees no GPU: install the cuda extra on a machine that has one")
    cases = _installed(cases)
    if not cases:
        return 0
    if options.tune:
        tune.regenerate(cases)
        return 0
    settings = Settings(
        options.backend,
        jobs=jobs if options.first_calls else min(jobs, len(cases)),
        quick=options.quick,
        peers=not options.no_peers,
        small=options.small,
        patience=options.patience,
        round_seconds=options.round,
        without=options.without,
    )
    rows = first_calls.rows if options.first_calls else schedule.rows
    return 0 if _benchmark(rows, cases, settings, options.out) else 1


if __name__ == "__main__":
    sys.exit(main())
