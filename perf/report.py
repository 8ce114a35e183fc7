"""Saves a run as JSON and Markdown, and merges one into the docs."""

import dataclasses
import json
import re
from pathlib import Path

from . import catalogue, tables
from .results import Row, Run, Settings
from .rnn import WIDTHS
from .tables import Table

_RESULTS = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)", re.DOTALL)


def write(folder: Path, run: Run) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    texts = {
        "results.json": json.dumps(dataclasses.asdict(run), indent=1),
        "results.md": tables.render(tables.of_run(run)),
    }
    for name, text in texts.items():
        # By renaming, so that a run which is killed leaves whole files.
        draft = folder / f"{name}.part"
        draft.write_text(text, "utf-8")
        draft.replace(folder / name)


def read(folder: Path) -> Run:
    run = json.loads((folder / "results.json").read_text())
    return Run(Settings(**run["settings"]), run["machine"], [Row(**row) for row in run["rows"]])


def draw(folder: Path, shown: dict[str, Table], widths: list[Row], machine: str) -> None:
    from . import plots  # Matplotlib takes a second to import

    plots.draw(folder, machine, shown, [row for row in widths if row.speed_up()])


def update_docs(docs: Path, run: Run) -> dict[str, Table]:
    """Replaces the figures that `run` has, and keeps all others. Returns the merged tables."""
    page = docs / "performance.md"
    text = page.read_text("utf-8")
    new = {title: tables.without_targets(table) for title, table in tables.of_run(run).items()}
    merged = _merge(tables.parse(_RESULTS.search(text)[0]), new)
    page.write_text(_RESULTS.sub(lambda _: tables.render(merged), text), "utf-8")
    # No table holds the sweep of widths, so only a whole sweep can redraw its plot.
    widths = [row for row in run.rows if row.table == WIDTHS]
    is_whole = len(widths) == sum(case.table == WIDTHS for case in catalogue.cases())
    draw(docs, merged, widths if is_whole else [], next(iter(merged.values())).machines[0])
    return merged


def _merge(old: dict[str, Table], new: dict[str, Table]) -> dict[str, Table]:
    order: dict[str, list[str]] = {}
    for case in catalogue.cases():
        order.setdefault(case.table, []).append(case.name)
    order[tables.MEMORY] = [case.title for case in catalogue.cases()]
    return {
        title: _merge_table(old.get(title) or new[title], new.get(title) or old[title], names)
        for title, names in order.items()
        if title in old or title in new
    }


def _merge_table(old: Table, new: Table, names: list[str]) -> Table:
    kept = {name: old.cases[name] for name in names if name in old.cases and name not in new.cases}
    cases = kept | new.cases
    ordered = {name: cases[name] for name in names if name in cases}
    if not kept:
        return Table(new.columns, new.machines, ordered)
    columns = old.columns if tables.IN_COMPANY in old.columns else new.columns
    return Table(columns, list(dict.fromkeys(old.machines + new.machines)), ordered)
