"""Gathers rows into tables, writes those as Markdown, and reads them back."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from . import columns
from .columns import APART, MEMORY, Line
from .results import Row, Run
from .rnn import LONG, WIDTHS
from .workloads.cases import LENGTHS_TABLE, SERIES_TABLE


@dataclass
class Table:
    machines: list[str]
    cases: dict[str, list[Line]] = field(default_factory=dict)


type Tables = dict[str, Table]  # by title


def of_run(run: Run) -> Tables:
    machine = run.machine + ", in short bursts" * run.settings.quick
    tables: Tables = {}
    memory = Table([machine])
    for row in run.rows:
        beside = f", beside its host's {run.cpu}" * (row.table in (SERIES_TABLE, LENGTHS_TABLE))
        if row.table != WIDTHS:
            table = tables.setdefault(row.table, Table([machine + beside]))
            table.cases[row.name] = columns.lines(row)
        if (
            "+grad" in row.name
            and row.megabytes
            and ("torch" in row.megabytes or row.table == LONG)
        ):
            memory.cases[row.title] = [columns.memory_line(row)]
    return tables | ({MEMORY: memory} if memory.cases else {})


def lines_of(tables: Tables, *titles: str) -> Iterator[Line]:
    """Yields the first line of each case, in those of these tables that exist."""
    for title in filter(tables.__contains__, titles):
        yield from (lines[0] for lines in tables[title].cases.values())


def render(tables: Tables, without: Collection[str] = ()) -> str:
    """The first table's machine heads them all, and a table from another says so."""
    if not tables:
        return ""
    usual = next(iter(tables.values())).machines
    blocks = [_caption(usual)]
    for title, table in tables.items():
        lines = [line for case in table.cases.values() for line in case]
        shown = [name for name in columns.of(title) if name not in without]
        blocks += [f"### {title}", *[_caption(table.machines)] * (table.machines != usual)]
        blocks.append(markdown(shown, lines))
    return "\n\n".join(blocks) + "\n"


def markdown(names: Sequence[str], lines: Sequence[Line], text_columns: int = 1) -> str:
    """Columns that are empty throughout are left out."""
    names = [name for name in names if any(line.get(name) for line in lines)]
    rule = ["---" if i < text_columns else "--:" for i in range(len(names))]
    cells = [names, rule, *([line.get(name, "") for name in names] for line in lines)]
    return "\n".join(f"| {' | '.join(each)} |" for each in cells)


def parse(text: str) -> Tables:
    """The inverse of `render`."""
    head, *sections = re.split(r"^### ", text, flags=re.MULTILINE)
    tables = {}
    for section in sections:
        title, *rest = section.splitlines()
        names, _, *lines = (line[2:-2].split(" | ") for line in rest if line.startswith("|"))
        table = tables[title] = Table(_machines(section) or _machines(head))
        for cells in lines:
            if not cells[0].startswith(APART):
                case = table.cases[cells[0]] = []
            case.append({name: cell for name, cell in zip(names, cells, strict=True) if cell})
    return tables


def progress(row: Row) -> str:
    """One line, for a terminal."""
    if row.failure:
        return f"{row.title}: FAILED, {row.failure}"
    line = columns.lines(row)[0]
    cells = (
        f"{name} {line[name].strip('*')}" for name in columns.of(row.table)[1:] if name in line
    )
    return f"{row.title}: {'; '.join(cells)}"


def _caption(machines: list[str]) -> str:
    return f"Measured on {' and on '.join(machines)}."


def _machines(text: str) -> list[str]:
    caption = re.search(r"^Measured on (.*)\.$", text, re.MULTILINE)
    return caption[1].split(" and on ") if caption else []
