"""Writes a run as Markdown tables, JSON and plots."""

import dataclasses
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from . import plots
from .measure import Row
from .rnn import LONG, WIDTHS

_START, _END = "<!-- results -->", "<!-- end of results -->"
_RUNNERS = "ours", "plain", "torch"


def write(folder: Path, machine: str, rows: Sequence[Row]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    records = [dataclasses.asdict(row) for row in rows]
    (folder / "results.json").write_text(
        json.dumps({"machine": machine, "rows": records}, indent=1)
    )
    (folder / "results.md").write_text(tables(machine, rows), "utf-8")
    plots.draw(folder, machine, rows)


def read(folder: Path) -> tuple[str, list[Row]]:
    run = json.loads((folder / "results.json").read_text())
    return run["machine"], [Row(**row) for row in run["rows"]]


def update_docs(docs: Path, machine: str, rows: Sequence[Row]) -> None:
    page = docs / "performance.md"
    results = f"{_START}\n{tables(machine, rows)}{_END}"
    text = re.sub(f"{_START}.*{_END}", lambda _: results, page.read_text("utf-8"), flags=re.DOTALL)
    page.write_text(text, "utf-8")
    plots.draw(docs, machine, rows)


def tables(machine: str, rows: Sequence[Row]) -> str:
    columns = (
        "pallas_ops µs",
        "Plain JAX µs",
        "PyTorch µs",
        "Speed-up",
        "Target",
        "Error",
        "First call s",
    )
    lines = [f"Measured on {machine}."]
    for table, group in itertools.groupby(rows, lambda row: row.table):
        if table != WIDTHS:
            lines += _table(table, columns, (line for row in group for line in _lines(row)))
    training = [
        row
        for row in rows
        if "+grad" in row.name and ("torch" in row.megabytes or row.table == LONG)
    ]
    if training:
        cells = ([f"{row.table} {row.name}", *_numbers(row.megabytes)] for row in training)
        lines += _table(
            "Peak training memory", ["pallas_ops MB", "Plain JAX MB", "PyTorch MB"], cells
        )
    return "\n".join(lines) + "\n"


def _table(title: str, columns: Sequence[str], cells: Iterable[Sequence[str]]) -> list[str]:
    lines = [["Case", *columns], ["---", *["--:"] * len(columns)], *cells]
    return [f"\n### {title}\n", *(f"| {' | '.join(each)} |" for each in lines)]


def _numbers(by_runner: dict[str, float]) -> list[str]:
    return [f"{by_runner[each]:.0f}" if each in by_runner else "" for each in _RUNNERS]


def _lines(row: Row) -> list[list[str]]:
    def verdict(runner: str) -> list[str]:
        speed_up = row.speed_up(runner)
        missed = speed_up and row.target and speed_up < row.target
        return [
            f"**{speed_up:.2f}**" if speed_up else "",
            f"{row.target or ''}{' (missed)' * bool(missed)}",
        ]

    error = f"{row.error:.0e}{' (WRONG)' * (not row.correct)}"
    first_call = f"{row.first_call_seconds:.1f}" if row.first_call_seconds else ""
    lines = [[row.name, *_numbers(row.microseconds), *verdict("ours"), error, first_call]]
    for backend in (each for each in row.microseconds if each not in _RUNNERS):
        time, (speed_up, target) = f"{row.microseconds[backend]:.0f}", verdict(backend)
        target *= backend == "mosaic"
        lines.append([f'… with `backend="{backend}"`', time, "", "", speed_up, target, "", ""])
    return lines
