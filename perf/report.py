"""Writes a run as Markdown tables, JSON and a plot."""

import dataclasses
import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from .measure import Row

_START, _END = "<!-- results -->", "<!-- end of results -->"


def write(folder: Path, machine: str, rows: Sequence[Row]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    records = [dataclasses.asdict(row) | {"speed_up": row.speed_up} for row in rows]
    (folder / "results.json").write_text(
        json.dumps({"machine": machine, "rows": records}, indent=1)
    )
    (folder / "results.md").write_text(tables(machine, rows), "utf-8")
    plot(folder / "speedup.png", machine, rows)


def read(folder: Path) -> tuple[str, list[Row]]:
    run = json.loads((folder / "results.json").read_text())
    fields = [field.name for field in dataclasses.fields(Row)]
    return run["machine"], [Row(*(row[field] for field in fields)) for row in run["rows"]]


def update_docs(docs: Path, machine: str, rows: Sequence[Row]) -> None:
    page = docs / "performance.md"
    results = f"{_START}\n{tables(machine, rows)}{_END}"
    text = re.sub(f"{_START}.*{_END}", lambda _: results, page.read_text("utf-8"), flags=re.DOTALL)
    page.write_text(text, "utf-8")
    plot(docs / "speedup.png", machine, rows)


def tables(machine: str, rows: Sequence[Row]) -> str:
    lines = [f"Measured on {machine}."]
    for table, group in itertools.groupby(rows, lambda row: row.table):
        lines += [
            f"\n### {table}\n",
            "| Case | pallas_ops µs | Plain JAX µs | PyTorch µs | Speed-up | Target | Error | First call s |",
            "|---" + "|--:" * 7 + "|",
            *map(_line, group),
        ]
    return "\n".join(lines) + "\n"


def _line(row: Row) -> str:
    missed = row.target is not None and row.speed_up < row.target
    cells = [
        row.name,
        *(f"{each:.0f}" if each else "" for each in (row.ours, row.plain, row.torch)),
        f"**{row.speed_up:.2f}**",
        f"{row.target or ''}{' (missed)' * missed}",
        f"{row.error:.0e}{' (WRONG)' * (not row.correct)}",
        f"{row.compile_seconds:.1f}",
    ]
    return f"| {' | '.join(cells)} |"


def plot(path: Path, machine: str, rows: Sequence[Row]) -> None:
    figure = Figure(figsize=(9, 1.2 + 0.22 * len(rows)), layout="constrained")
    axes = figure.subplots()
    names = [f"{row.table} {row.name}" for row in rows]
    tables = list(dict.fromkeys(row.table for row in rows))
    colors = [f"C{tables.index(row.table)}" for row in rows]
    axes.bar_label(
        axes.barh(names, [row.speed_up for row in rows], color=colors),
        fmt="%.1f",
        padding=2,
        size=8,
    )
    targets = [row.target or float("nan") for row in rows]
    axes.scatter(targets, names, marker="|", color="black", label="target", zorder=3)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set(
        xlabel="speed-up over the faster of plain JAX and PyTorch", ylim=(len(rows) - 0.5, -0.5)
    )
    axes.tick_params(labelsize=8)
    axes.legend(loc="lower right")
    figure.suptitle(machine, size=8)
    figure.savefig(path, dpi=110)
