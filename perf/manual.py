"""Merges a run into the manual, whose tables are the only record of earlier runs.

A page marks each generated region with `<!-- perf: NAME -->` and `<!-- end of perf -->`.
"""

import re
import textwrap
from pathlib import Path

from . import catalogue, fields, grid, plots, summaries, tables
from .columns import MEMORY
from .loops import TARGETS as LOOP_TABLES
from .results import FIRST_CALLS, Run
from .rnn import LONG, PUBLISHED, SAVING, WIDTHS
from .tables import Table, Tables
from .workloads.cases import LENGTHS_TABLE, SERIES_TABLE, WORKLOADS_TABLE

TOPICS = "docs/performance"
# The tables on each page in that folder.
PAGES = {
    "workloads": (WORKLOADS_TABLE,),
    "long-series": (SERIES_TABLE, LENGTHS_TABLE),
    "grids": (fields.TABLE,),
    "first-calls": (FIRST_CALLS,),
    "loops": (*LOOP_TABLES, "scan"),
    "recurrent": ("rnn_relu", "lstm", "gru", PUBLISHED, SAVING, LONG, MEMORY, grid.GRID),
    "operators": ("GEMM", "kron", "kron_matmul", "feature_dropout"),
}
_PLOTTED = "workloads", "loops", "recurrent", "operators"
_SUMMARIES = {
    "choice": summaries.choice,
    "lengths": summaries.lengths,
    "first calls": summaries.first_calls,
    "loops": summaries.loops,
    "libraries": summaries.libraries,
}
_REGION = re.compile(r"(<!-- perf: ([\w ]+) -->\n)(.*?)(?=<!-- end of perf -->)", re.DOTALL)


def recorded(root: Path) -> Tables:
    """Returns every table that the manual has."""
    found: Tables = {}
    for page in PAGES:
        for _, name, text in _REGION.findall((root / TOPICS / f"{page}.md").read_text("utf-8")):
            found |= tables.parse(text) if name == "tables" else {}
    return found


def pages(root: Path, shown: Tables) -> dict[Path, str]:
    """Returns the text that each page with generated regions should have, given these tables."""

    def filled(page: Path) -> str:
        text = page.read_text("utf-8")
        # A region keeps what it says until there are rows to write it from.
        return _REGION.sub(lambda it: it[1] + (_region(it[2], page.stem, shown) or it[3]), text)

    paths = ["README.md", "docs/libraries.md", *(f"{TOPICS}/{page}.md" for page in PAGES)]
    return {root / path: filled(root / path) for path in paths}


def update(root: Path, run: Run) -> Tables:
    """Replaces the figures that `run` has, and keeps all others. Returns the merged tables."""
    new = tables.of_run(run)
    merged = _merge(recorded(root), new)
    for page, text in pages(root, merged).items():
        page.write_text(text, "utf-8")
    for page in _PLOTTED:
        if new.keys() & PAGES[page]:
            plots.each_case(root / TOPICS / f"{page}.png", _on_page(page, merged))
    if new.keys() & {WORKLOADS_TABLE, SERIES_TABLE}:
        plots.headline(root / TOPICS / "headline.png", merged)
    # No table holds the sweep of widths, so only a whole sweep can redraw its plot.
    widths = [row for row in run.rows if row.table == WIDTHS]
    if len(widths) == sum(case.table == WIDTHS for case in catalogue.cases()):
        plots.widths(root / TOPICS / "widths.png", widths, run.machine)
    return merged


def _on_page(page: str, shown: Tables) -> Tables:
    return {title: shown[title] for title in PAGES[page] if title in shown}


def _region(name: str, page: str, shown: Tables) -> str:
    if name == "tables":
        own = _on_page(page, shown)
        text = tables.render(own, without=["Target"])  # Targets are for whoever tunes a kernel.
        return text and text + f"\n![The speed-up of each case]({page}.png)\n" * (page in _PLOTTED)
    if name == "headline":
        text = _wrapped(summaries.headline(shown))
        return text and f"{text}\n![The speed-up of each case]({TOPICS}/headline.png)\n"
    return _wrapped(_SUMMARIES[name](shown))


def _wrapped(text: str) -> str:
    is_table = text.startswith("|")
    return text and (text if is_table else textwrap.fill(text, 105, break_on_hyphens=False)) + "\n"


def _merge(old: Tables, new: Tables) -> Tables:
    """Tables and their cases come in the catalogue's order, and those that it lacks are dropped."""
    order: dict[str, list[str]] = {}
    for case in (cases := catalogue.cases()):
        order.setdefault(case.table, []).append(case.name)
    order[MEMORY] = [case.title for case in cases]
    order[FIRST_CALLS] = order[WORKLOADS_TABLE] + order[SERIES_TABLE]
    return {
        title: _merge_table(old.get(title) or new[title], new.get(title) or old[title], names)
        for title, names in order.items()
        if title in old or title in new
    }


def _merge_table(old: Table, new: Table, names: list[str]) -> Table:
    kept = {name: old.cases[name] for name in names if name in old.cases and name not in new.cases}
    cases = kept | new.cases
    machines = list(dict.fromkeys(old.machines + new.machines)) if kept else new.machines
    return Table(machines, {name: cases[name] for name in names if name in cases})
