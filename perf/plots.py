"""Plots of the speed-up: for each case, for all the workloads, and against the hidden size."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from .results import Row
from .summaries import LARGE_GAIN, speed_up
from .tables import Tables, lines_of
from .workloads.cases import SERIES_TABLE, WORKLOADS_TABLE

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LABEL = "speed-up over the fastest peer"


@contextlib.contextmanager
def _axes(path: Path, height: float, caption: str = "") -> Iterator["Axes"]:
    from matplotlib.figure import Figure  # It takes a second to import, and may not be installed.

    figure = Figure(figsize=(8, height), layout="constrained")
    yield figure.subplots()
    if caption:
        figure.suptitle(caption, size=8)
    figure.savefig(path, dpi=100)


def each_case(path: Path, tables: Tables) -> None:
    """Draws a labelled bar for each case, in a colour for each table."""
    bars = [
        (line["Case"], gain, f"C{color}", title)
        for color, title in enumerate(tables)
        for line in lines_of(tables, title)
        if (gain := speed_up(line))
    ]
    with _axes(path, 1.6 + 0.17 * len(bars), next(iter(tables.values())).machines[0]) as axes:
        for (color, title), group in itertools.groupby(enumerate(bars), lambda it: it[1][2:]):
            places, gains = zip(*((place, bar[1]) for place, bar in group), strict=True)
            drawn = axes.barh(places, [it - 1 for it in gains], left=1, color=color, label=title)
            axes.bar_label(drawn, [f"{it:.1f}" for it in gains], padding=4, size=7)
        axes.set_yticks(range(len(bars)), [bar[0] for bar in bars])
        axes.axvline(1, color="grey", linewidth=0.8)
        axes.set_xscale("log")  # Loops gain a hundred times, and GEMMs a few percent.
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set(xlabel=_LABEL, ylim=(len(bars) + 0.5, -1))
        axes.tick_params(labelsize=7, which="both")
        if bars and len(tables) > 1:
            axes.figure.legend(loc="outside lower center", ncols=3, fontsize=7)


def headline(path: Path, tables: Tables) -> None:
    """Draws a thin bar for each workload, in order of gain."""
    kinds = {WORKLOADS_TABLE: "against plain JAX", SERIES_TABLE: "one long series, against a CPU"}
    gains = sorted(
        (gain, title)
        for title in kinds
        for line in lines_of(tables, title)
        if (gain := speed_up(line))
    )
    with _axes(path, 2.1) as axes:
        for title, label in kinds.items():
            if own := {i: gain - 1 for i, (gain, table) in enumerate(gains) if table == title}:
                axes.bar(list(own), list(own.values()), bottom=1, label=label)
                axes.legend(frameon=False, loc="upper left")
        axes.axhline(1, color="grey", linewidth=0.8)
        axes.axhline(LARGE_GAIN, color="grey", linewidth=0.8, linestyle=":")
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set(xticks=[], xlabel="each case, in order of gain", ylabel="times as fast")
        axes.spines[["top", "right"]].set_visible(False)


def widths(path: Path, rows: Sequence[Row], machine: str) -> None:
    if compared := [row for row in rows if row.speed_up()]:
        with _axes(path, 4, machine) as axes:
            _lines(axes, compared)


def _lines(axes: "Axes", rows: Sequence[Row]) -> None:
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
