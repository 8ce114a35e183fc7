"""Plots of the speed-up: for each case, and against the hidden size."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .results import Row
from .tables import Table

_LABEL = "speed-up over the faster of plain JAX and PyTorch"


class _Bar(NamedTuple):
    table: str
    name: str
    speed_up: float


def _compared(tables: dict[str, Table]) -> Iterator[_Bar]:
    for title, table in tables.items():
        for name, (line, *_) in table.cases.items():
            cells = dict(zip(table.columns, line, strict=True))
            if cells.get("Speed-up"):
                yield _Bar(title, name, float(cells["Speed-up"].strip("*")))


def draw(folder: Path, machine: str, tables: dict[str, Table], widths: Sequence[Row]) -> None:
    bars = list(_compared(tables))
    plots = ("speedup", _bars, bars, 1.2 + 0.17 * len(bars)), ("widths", _lines, widths, 4)
    for name, plot, chosen, height in plots:
        if chosen:
            figure = Figure(figsize=(8, height), layout="constrained")
            plot(figure.subplots(), chosen)
            figure.suptitle(machine, size=8)
            figure.savefig(folder / f"{name}.png", dpi=100)


def _bars(axes: Axes, rows: Sequence[_Bar]) -> None:
    names = [f"{row.table.split()[0]} {row.name}" for row in rows]
    tables = list(dict.fromkeys(row.table for row in rows))
    colors = [f"C{tables.index(row.table)}" for row in rows]
    bars = axes.barh(names, [row.speed_up - 1 for row in rows], left=1, color=colors)
    axes.bar_label(bars, [f"{row.speed_up:.1f}" for row in rows], padding=4, size=7)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xscale("log")  # loops gain a hundred times, and GEMMs a few percent
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel=_LABEL, ylim=(len(rows) - 0.5, -0.5))
    axes.tick_params(labelsize=7)


def _lines(axes: Axes, rows: Sequence[Row]) -> None:
    def sizes(row: Row) -> list[int]:
        return [int(each) for each in row.name.split()[0].split("x")]

    for batch, group in itertools.groupby(rows, lambda row: sizes(row)[1]):
        widths, speed_ups = zip(*((sizes(row)[2], row.speed_up()) for row in group), strict=True)
        axes.semilogx(widths, speed_ups, marker="o", label=f"B = {batch}")
    axes.axhline(1, color="grey", linewidth=0.8)
    axes.set_xticks(widths, map(str, widths))
    axes.minorticks_off()
    axes.set(xlabel=f"H of rnn_relu, at T = {sizes(rows[0])[0]}", ylim=(0, None))
    axes.set_ylabel(_LABEL, size=8)
    axes.legend()
