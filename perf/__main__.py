"""Times every operator beside plain JAX and PyTorch, and checks its result."""

import argparse
import os
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path

# PyTorch and the other workers need their shares of the GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

from . import catalogue, grid, report, schedule, tables, tune
from .case import Case
from .results import ALTERNATIVES, Run, Settings
from .rnn import WIDTHS
from .workloads.cases import WORKLOADS_TABLE


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m perf", description=__doc__)
    add = parser.add_argument
    add("pattern", nargs="?", default="", help='a regular expression, searched for in "table case"')
    add("--backend", default="auto")
    add("--out", type=Path, default=Path("perf/out"), help="default: %(default)s")
    add("--jobs", type=int, default=4, help="processes that compile at once (default: %(default)s)")
    add("--first-calls", action="store_true", help="time compilation alone, as --jobs 1 does")
    add("--quick", action="store_true", help="time fewer and shorter bursts")
    add("--no-peers", action="store_true", help="time only ours, and still check it")
    add(
        "--without",
        action="append",
        default=[],
        choices=ALTERNATIVES,
        help="do not time the workloads with forced kernels, or with XLA's flags; may be repeated",
    )
    add("--small", action="store_true", help="a dry run of the loops and workloads, on any device")
    add(
        "--patience",
        type=float,
        default=Settings.patience,
        help="seconds for a case to compile or be timed, before it fails (default: %(default)s)",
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


def _benchmark(cases: Sequence[Case], settings: Settings, out: Path) -> bool:
    """Whether every case ran and was right."""
    run, titles, start = Run(settings), [case.title for case in cases], time.monotonic()
    for row in schedule.rows(cases, run):
        run.rows = sorted([*run.rows, row], key=lambda each: titles.index(each.title))
        report.write(out, run)
        print(tables.progress(row), flush=True)
    shown = tables.of_run(run)
    print(f"\n{tables.render(shown)}")
    for row in run.rows:
        if not row.correct:
            print(tables.progress(row))
    if grid.GRID in shown:
        print(grid.summary(run.rows))
    if WORKLOADS_TABLE in shown and settings.peers:
        print(tables.workloads_summary(shown[WORKLOADS_TABLE]))
    print(f"{len(run.rows)} rows in {time.monotonic() - start:.0f} s", flush=True)
    if settings.peers:
        report.draw(out, shown, [row for row in run.rows if row.table == WIDTHS], run.machine)
    return all(row.correct for row in run.rows)


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    if options.update_docs:
        run = report.read(options.out)
        run.rows = [row for row in run.rows if re.search(options.pattern, row.title)]
        if run.settings.small or not run.settings.peers:
            parser.error("a run with --small or --no-peers has no place in the docs")
        merged = report.update_docs(Path(__file__).parent.parent / "docs", run)
        if WORKLOADS_TABLE in merged:
            print(tables.workloads_summary(merged[WORKLOADS_TABLE]))
        return 0

    cases = [
        each for each in catalogue.cases(options.small) if re.search(options.pattern, each.title)
    ]
    if not cases:
        parser.error(f"no case matches {options.pattern!r}")
    if options.jobs < 1:
        parser.error(f"--jobs must be at least 1, got {options.jobs}")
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
        jobs=1 if options.first_calls else min(options.jobs, len(cases)),
        quick=options.quick,
        peers=not options.no_peers,
        small=options.small,
        patience=options.patience,
        round_seconds=options.round,
        without=options.without,
    )
    return 0 if _benchmark(cases, settings, options.out) else 1


if __name__ == "__main__":
    sys.exit(main())
