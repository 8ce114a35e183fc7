"""Lays rows out as Markdown tables."""

import re
from dataclasses import dataclass, field

from . import grid
from .loops import TARGETS as LOOP_TABLES
from .results import PEERS, Row, Run
from .rnn import LONG, WIDTHS
from .specialists import SPECIALISTS
from .workloads.cases import WORKLOADS_TABLE

MEMORY = "Peak training memory"
ALONE, IN_COMPANY = "First call s", "First call s, beside other workers"
_RUNNERS = "ours", "plain", "torch"
_COLUMNS = "pallas_ops µs", "Plain JAX µs", "PyTorch µs", "Speed-up", "Target", "Error"
_LOOP_COLUMNS = (
    *("pallas_ops µs", "Unroll 1 µs", "Unroll 8 µs", "Speed-up", "Target", "Specialist µs"),
    *("`fuse(grad)` µs", "Temporaries MB", "`lax.scan`'s MB", "Strategy", "Error"),
)
_CHOICE_COLUMNS = "pallas_ops µs", "Plain JAX µs", "Forced kernel µs"
_WORKLOAD_COLUMNS = (
    *(*_CHOICE_COLUMNS, "XLA with flags µs", "Speed-up", "Target", "Auto over the best"),
    *("Temporaries MB", "Plain JAX's MB", "Strategy", "Plain JAX's first call s", "Error"),
)
_GRID_COLUMNS = "Auto µs", "Mosaic µs", "Triton µs", "XLA µs", "Auto over the best", "Error"
_APART = "… with "  # begins a further line of the case above it
_SLOWER = 1.03  # than plain JAX, beyond which the summary names a workload

type Line = list[str]


@dataclass
class Table:
    columns: Line
    machines: list[str]
    cases: dict[str, list[Line]] = field(default_factory=dict)


def of_run(run: Run) -> dict[str, Table]:
    """By title."""
    first_call = ALONE if run.settings.jobs == 1 else IN_COMPANY
    machine = run.machine + ", in short bursts" * run.settings.quick
    tables: dict[str, Table] = {}
    memory = Table(["Case", "pallas_ops MB", "Plain JAX MB", "PyTorch MB"], [machine])
    for row in run.rows:
        columns = ["Case", *_columns(row), first_call]
        if row.table != WIDTHS:
            tables.setdefault(row.table, Table(columns, [machine])).cases[row.name] = _lines(row)
        if (
            "+grad" in row.name
            and row.megabytes
            and ("torch" in row.megabytes or row.table == LONG)
        ):
            memory.cases[row.title] = [[row.title, *_numbers(row.megabytes, *_RUNNERS)]]
    return tables | ({MEMORY: memory} if memory.cases else {})


def without_targets(table: Table) -> Table:
    """As the manual shows it. Targets are for whoever tunes a kernel."""
    kept = [i for i, column in enumerate(table.columns) if column != "Target"]
    cases = {
        name: [[line[i] for i in kept] for line in lines] for name, lines in table.cases.items()
    }
    return Table([table.columns[i] for i in kept], table.machines, cases)


def render(tables: dict[str, Table]) -> str:
    """The first table's machine heads them all, and a table from another says so."""
    usual = next((table.machines for table in tables.values()), [])
    blocks = [_caption(usual)]
    for title, table in tables.items():
        rule = ["---", *["--:"] * (len(table.columns) - 1)]
        lines = [table.columns, rule, *(line for case in table.cases.values() for line in case)]
        blocks += [f"### {title}", *[_caption(table.machines)] * (table.machines != usual)]
        blocks.append("\n".join(f"| {' | '.join(line)} |" for line in lines))
    return "\n\n".join(blocks) + "\n"


def parse(text: str) -> dict[str, Table]:
    """The inverse of `render`."""
    head, *sections = re.split(r"^### ", text, flags=re.MULTILINE)
    tables = {}
    for section in sections:
        title, *rest = section.splitlines()
        columns, _, *lines = (line[2:-2].split(" | ") for line in rest if line.startswith("|"))
        table = tables[title] = Table(columns, _machines(section) or _machines(head))
        for line in lines:
            if not line[0].startswith(_APART):
                case = table.cases[line[0]] = []
            case.append(line)
    return tables


def progress(row: Row) -> str:
    """One line, for a terminal."""
    if row.failure:
        return f"{row.title}: FAILED, {row.failure}"
    cells = zip([*_columns(row), ALONE], _lines(row)[0][1:], strict=True)
    name = row.name if row.table in LOOP_TABLES else row.title
    return f"{name}: " + "; ".join(f"{column} {cell.strip('*')}" for column, cell in cells if cell)


def workloads_summary(table: Table) -> str:
    """Reads the table and not a run's rows, so that it also serves for runs that were merged."""
    slownesses, slower, failed = [], [], []
    for name, (line,) in table.cases.items():
        cells = dict(zip(table.columns, line, strict=True))
        if not cells["Error"]:
            failed.append(name)
        elif cells["Plain JAX µs"]:
            ours, *others = (float(cells[each]) for each in _CHOICE_COLUMNS if cells[each])
            slownesses.append(ours / min(ours, *others))
            if (ratio := ours / float(cells["Plain JAX µs"])) > _SLOWER:
                slower.append(f"{name} ({ratio:.2f} times as long)")
    return (
        f"{WORKLOADS_TABLE}: {grid.how_often_near(slownesses)}. "
        f"More than {_SLOWER - 1:.0%} slower than plain JAX: {', '.join(slower) or 'none'}."
    ) + f" Failed: {', '.join(failed)}." * bool(failed)


def _caption(machines: list[str]) -> str:
    return f"Measured on {' and on '.join(machines)}."


def _machines(text: str) -> list[str]:
    caption = re.search(r"^Measured on (.*)\.$", text, re.MULTILINE)
    return caption[1].split(" and on ") if caption else []


def _columns(row: Row) -> tuple[str, ...]:
    if row.table == grid.GRID:
        return _GRID_COLUMNS
    if row.table == WORKLOADS_TABLE:
        return _WORKLOAD_COLUMNS
    return _LOOP_COLUMNS if row.table in LOOP_TABLES else _COLUMNS


def _numbers(by_runner: dict[str, float], *runners: str) -> Line:
    return [f"{by_runner[each]:.0f}" if each in by_runner else "" for each in runners]


def _verdict(row: Row, runner: str) -> Line:
    speed_up = row.speed_up(runner)
    missed = speed_up and row.target and speed_up < row.target
    return [
        f"**{speed_up:.2f}**" if speed_up else "",
        f"{row.target or ''}{' (missed)' * bool(missed)}",
    ]


def _lines(row: Row) -> list[Line]:
    if row.failure:
        return [[row.name, "failed", *[""] * len(_columns(row))]]
    remark = " (WRONG)" if not row.correct else " (loose)" * row.loose
    ending = [f"{row.error:.0e}{remark}", f"{row.first_call_seconds:.1f}"]
    if row.table in LOOP_TABLES:
        return [[row.name, *_loop_cells(row), *ending]]
    if row.table == WORKLOADS_TABLE:
        return [[row.name, *_workload_cells(row), *ending]]
    if row.table == grid.GRID:
        times = _numbers(row.microseconds, "ours", *grid.CANDIDATES)
        return [[row.name, *times, f"{grid.slowness(row):.2f}", *ending]]
    lines = [[row.name, *_numbers(row.microseconds, *_RUNNERS), *_verdict(row, "ours"), *ending]]
    for backend in (each for each in row.microseconds if each not in ("ours", *PEERS)):
        time, (speed_up, target) = f"{row.microseconds[backend]:.0f}", _verdict(row, backend)
        target *= backend == "mosaic"
        lines.append([f'{_APART}`backend="{backend}"`', time, "", "", speed_up, target, "", ""])
    return lines


def _loop_cells(row: Row) -> Line:
    (specialist,) = _numbers(row.microseconds, "specialist")
    return [
        *_numbers(row.microseconds, "ours", "rolled", "plain"),
        *_verdict(row, "ours"),
        specialist and f"{SPECIALISTS[row.name.split()[0]].label} {specialist}",
        *_numbers(row.microseconds, "around"),
        *_numbers(row.temporaries, "ours", "rolled"),
        row.strategy,
    ]


def _workload_cells(row: Row) -> Line:
    times = row.microseconds
    best = min(times[each] for each in ("ours", "rolled", "forced") if each in times)
    return [
        *_numbers(times, "ours", "rolled", "forced", "flags"),
        *_verdict(row, "ours"),
        f"{times['ours'] / best:.2f}" if "rolled" in times else "",
        *_numbers(row.temporaries, "ours", "rolled"),
        row.strategy,
        f"{row.peer_first_call_seconds:.1f}",
    ]
