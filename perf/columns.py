"""The columns of each table, and the cells that a row puts in them."""

from . import fields, grid
from .loops import TARGETS as LOOP_TABLES
from .results import FIRST_CALLS, PEERS, Row
from .specialists import SPECIALISTS
from .workloads.cases import LENGTHS_TABLE, SERIES_TABLE, WORKLOADS_TABLE

MEMORY = "Peak training memory"
APART = "… with "  # begins a further line of the case above it

type Line = dict[str, str]  # cells by column, of which the empty ones are left out

_VERDICT = "Speed-up", "Target"
_CHOICE = "Forced kernel µs", "Auto over the best"
_OPERATORS = "pallas_ops µs", "Plain JAX µs", "PyTorch µs", *_VERDICT, "Error"
_LOOPS = (
    *("pallas_ops µs", "Unroll 1 µs", "Unroll 8 µs", *_VERDICT, "Specialist µs", "`fuse(grad)` µs"),
    *("Temporaries MB", "`lax.scan`'s MB", "Strategy", "Error"),
)
_COLUMNS = dict.fromkeys(LOOP_TABLES, _LOOPS) | {
    WORKLOADS_TABLE: (
        *("pallas_ops µs", "Plain JAX µs", *_VERDICT, "XLA with flags µs", *_CHOICE),
        *("Temporaries MB", "Plain JAX's MB", "Runs on", "Error"),
    ),
    SERIES_TABLE: (
        *("pallas_ops µs", "CPU µs", *_VERDICT, "Plain JAX µs", *_CHOICE),
        *("Temporaries MB", "Runs on", "Error"),
    ),
    fields.TABLE: (
        *("pallas_ops µs", "Floor µs", "Unroll 1 µs", "Unroll 8 µs", *_VERDICT),
        *("Temporaries MB", "`lax.scan`'s MB", "Strategy", "Error"),
    ),
    LENGTHS_TABLE: ("pallas_ops µs", "CPU µs", "Speed-up", "Plain JAX µs", "Error"),
    FIRST_CALLS: (
        *("pallas_ops s", "Plain JAX s", "Ratio", "pallas_ops, cached s", "Plain JAX, cached s"),
        *("Further imports s", "Runs on"),
    ),
    grid.GRID: ("Auto µs", "Mosaic µs", "Triton µs", "XLA µs", "Auto over the best", "Error"),
    MEMORY: ("pallas_ops MB", "Plain JAX MB", "PyTorch MB"),
}

# The runner whose figure each column holds.
_TIMES = {
    "pallas_ops µs": "ours",
    "Auto µs": "ours",
    "Plain JAX µs": "plain",
    "PyTorch µs": "torch",
    "CPU µs": "cpu",
    "Unroll 1 µs": "rolled",
    "Unroll 8 µs": "plain",
    "`fuse(grad)` µs": "around",
    "Forced kernel µs": "forced",
    "XLA with flags µs": "flags",
    "Mosaic µs": "mosaic",
    "Triton µs": "triton",
    "XLA µs": "reference",
}
_TEMPORARIES = {"Temporaries MB": "ours", "`lax.scan`'s MB": "rolled", "Plain JAX's MB": "rolled"}
_PEAKS = {"pallas_ops MB": "ours", "Plain JAX MB": "plain", "PyTorch MB": "torch"}
_FIRST_CALLS = {
    "pallas_ops s": "ours",
    "Plain JAX s": "rolled",
    "pallas_ops, cached s": "ours cached",
    "Plain JAX, cached s": "rolled cached",
    "Further imports s": "imports",
}


def of(table: str) -> tuple[str, ...]:
    return "Case", *_COLUMNS.get(table, _OPERATORS)


def lines(row: Row) -> list[Line]:
    """A case has one line, and an operator has one more for each backend that was timed by name."""
    names = of(row.table)
    if row.failure:
        return [{"Case": row.name, names[1]: "failed"}]
    cells = _first_call_cells(row) if row.table == FIRST_CALLS else _cells(row)
    cells |= {"Case": row.name, "Strategy": row.strategy, "Runs on": row.strategy}
    line = {name: cells[name] for name in names if cells.get(name)}
    named = [] if row.table in _COLUMNS else row.microseconds
    return [line, *(_backend_line(row, each) for each in named if each not in ("ours", *PEERS))]


def memory_line(row: Row) -> Line:
    return {"Case": row.title} | _figures(_PEAKS, row.megabytes)


def _figures(runners: dict[str, str], figures: dict[str, float], digits: int = 0) -> Line:
    return {name: f"{figures[it]:.{digits}f}" for name, it in runners.items() if it in figures}


def _cells(row: Row) -> Line:
    times = row.microseconds
    remark = " (WRONG)" if not row.correct else " (loose)" * row.loose
    cells = _figures(_TIMES, times) | _figures(_TEMPORARIES, row.temporaries)
    cells |= _verdict(row, "ours") | {"Error": f"{row.error:.0e}{remark}"}
    if row.table == grid.GRID:
        cells["Auto over the best"] = f"{grid.slowness(row):.2f}"
    elif row.table == fields.TABLE:
        cells["Floor µs"] = f"{fields.floor_microseconds(row.name):.0f}"
    elif "specialist" in times:
        label = SPECIALISTS[row.name.split()[0]].label
        cells["Specialist µs"] = f"{label} {times['specialist']:.0f}"
    elif "rolled" in times and row.table not in LOOP_TABLES:
        best = min(times[each] for each in ("ours", "rolled", "forced") if each in times)
        cells["Plain JAX µs"] = f"{times['rolled']:.0f}"
        cells["Auto over the best"] = f"{times['ours'] / best:.2f}"
    return cells


def _first_call_cells(row: Row) -> Line:
    seconds = row.first_calls
    ratio = f"{seconds['ours'] / seconds['rolled']:.2f}"
    return _figures(_FIRST_CALLS, seconds, digits=1) | {"Ratio": ratio}


def _backend_line(row: Row, backend: str) -> Line:
    line = {"Case": f'{APART}`backend="{backend}"`'} | _verdict(row, backend)
    if backend != "mosaic":
        line.pop("Target", None)
    return line | _figures({"pallas_ops µs": backend}, row.microseconds)


def _verdict(row: Row, runner: str) -> Line:
    speed_up = row.speed_up(runner)
    cells = {"Speed-up": f"**{speed_up:.2f}**"} if speed_up else {}
    if row.target:
        cells["Target"] = f"{row.target}{' (missed)' * bool(speed_up and speed_up < row.target)}"
    return cells
