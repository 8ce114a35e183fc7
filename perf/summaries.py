"""The sentences that sum the tables up. Each is empty until its table has rows.

They read tables and not a run's rows, so that they also serve for runs that were merged.
"""

import inspect
import itertools
import statistics
from collections.abc import Sequence

from . import corpus, grid
from .columns import Line
from .loops import TARGETS as LOOP_TABLES
from .results import FIRST_CALLS
from .tables import Tables, lines_of, markdown
from .workloads import WORKLOADS
from .workloads.cases import LENGTHS_TABLE, SERIES, SERIES_TABLE, WORKLOADS_TABLE
from .workloads.series import GARCH_LENGTH

LARGE_GAIN = 5
_SMALL_GAIN = 1.1
_SLOWER = 1.03  # than plain JAX, beyond which a workload is named

# A workload's library is the first package that it needs. These programs name none.
_LIBRARIES = {
    "linen_bidirectional": "flax",
    "eqx_gru_classifier": "equinox",
    "optax_ctc": "optax",
    **dict.fromkeys(("odeint_ensemble", "odeint_regions", "scipy_cg_poisson"), "jax"),
    **dict.fromkeys(("gamma_draws", "poisson_draws"), "jax"),
}


def speed_up(line: Line) -> float | None:
    """Returns None for a case that failed, was wrong, or has no peer."""
    is_valid = "Speed-up" in line and "WRONG" not in line.get("Error", "")
    return float(line["Speed-up"].strip("*")) if is_valid else None


def headline(tables: Tables) -> str:
    lines = list(lines_of(tables, WORKLOADS_TABLE, SERIES_TABLE))
    if not lines:
        return ""
    # A case that failed counts as no gain, or failing would raise the median.
    gains = [speed_up(line) or 0 for line in lines]
    programs = {line["Case"].split()[0] for line in lines}
    machines = (tables.get(WORKLOADS_TABLE) or tables[SERIES_TABLE]).machines
    cards = " and an ".join(dict.fromkeys(each.split(" (")[0] for each in machines))
    sentences = [
        f"We timed {len(programs)} whole programs on an {cards}. With their gradients they make "
        f"{len(lines)} cases, of which **{sum(it >= LARGE_GAIN for it in gains)} run at least "
        f"{LARGE_GAIN} times as fast** as in plain JAX. The median case runs "
        f"**{_times(statistics.median(gains))} times** as fast, and "
        f"{sum(it < _SMALL_GAIN for it in gains)} gain less than {_SMALL_GAIN - 1:.0%}."
    ]
    if failed := gains.count(0):
        sentences.append(f"That includes {failed} that failed.")
    if SERIES_TABLE in tables:
        sentences.append("A single long series counts against a CPU, where plain JAX is faster.")
    for line in lines:
        if line["Case"] == "garch_long" and speed_up(line):
            ours, cpu = (float(line[each]) / 1000 for each in ("pallas_ops µs", "CPU µs"))
            sentences.append(
                f"A GARCH likelihood over {GARCH_LENGTH:,} returns takes {ours:.2f} ms, "
                f"against {cpu:.2f} ms on the CPU."
            )
    return " ".join(sentences)


def choice(tables: Tables) -> str:
    lines = list(lines_of(tables, WORKLOADS_TABLE, SERIES_TABLE))
    compared = [line for line in lines if speed_up(line) and "Plain JAX µs" in line]
    sentences = []
    if compared:
        near = grid.how_often_near([float(line["Auto over the best"]) for line in compared])
        ratios = {
            line["Case"]: float(line["pallas_ops µs"]) / float(line["Plain JAX µs"])
            for line in compared
        }
        slower = [
            f"`{name}` ({it:.2f} times as long)" for name, it in ratios.items() if it > _SLOWER
        ]
        how = f"more than {_SLOWER - 1:.0%} slower than plain JAX on the same GPU"
        sentences += [
            f"{near}.",
            f"These are {how}: {', '.join(slower)}." if slower else f"None is {how}.",
        ]
    if failed := [f"`{line['Case']}`" for line in lines if not speed_up(line)]:
        sentences.append(f"These failed: {', '.join(failed)}.")
    return " ".join(sentences)


def lengths(tables: Tables) -> str:
    lines = [line for line in lines_of(tables, LENGTHS_TABLE) if speed_up(line)]
    sentences = []
    for name, group in itertools.groupby(lines, lambda line: line["Case"].split()[0]):
        timed = [(line["Case"].split()[1], speed_up(line)) for line in group]
        wins = len(list(itertools.takewhile(lambda each: each[1] > 1, reversed(timed))))
        if not wins:
            verdict = f"is no faster than the CPU even at {timed[-1][0]} steps"
        elif wins == len(timed):
            verdict = f"is faster than the CPU at every length timed, from {timed[0][0]} steps on"
        else:
            verdict = f"overtakes the CPU between {timed[-wins - 1][0]} and {timed[-wins][0]} steps"
        sentences.append(f"`{name}` {verdict}.")
    return " ".join(sentences)


def first_calls(tables: Tables) -> str:
    lines = [line for line in lines_of(tables, FIRST_CALLS) if "Ratio" in line]
    if not lines:
        return ""

    def extra(line: Line, kind: str = " s") -> float:
        return float(line[f"pallas_ops{kind}"]) - float(line[f"Plain JAX{kind}"])

    def worst(among: Sequence[Line], kind: str = " s") -> str:
        if not among:
            return "None was timed"
        line = max(among, key=lambda each: extra(each, kind))
        ours, plain = line[f"pallas_ops{kind}"], line[f"Plain JAX{kind}"]
        return f"{ours} s against {plain} s, for `{line['Case']}`"

    ratio = statistics.median(float(line["Ratio"]) for line in lines)
    cached = statistics.median(extra(line, ", cached s") for line in lines)
    findings = {
        "The median": f"{ratio:.2f} times as long",
        "The most added, where a loop fuses": worst([it for it in lines if it["Runs on"] != "XLA"]),
        "The most added, where none does": worst([it for it in lines if it["Runs on"] == "XLA"]),
        "The median with the cache": f"{abs(cached):.1f} s {'less' if cached < 0 else 'more'}",
        "The most added with the cache": worst(lines, ", cached s"),
    }
    names = f"Of the {len(tables[FIRST_CALLS].cases)} cases below", "`po.fuse` against plain JAX"
    return markdown(names, [dict(zip(names, it, strict=True)) for it in findings.items()], 2)


def loops(tables: Tables) -> str:
    lines = [line for line in lines_of(tables, *LOOP_TABLES) if speed_up(line)]
    forward = [line for line in lines if "+grad" not in line["Case"]]
    backward = [line for line in lines if "+grad" in line["Case"]]
    if not forward or not backward:
        return ""

    def over(line: Line, column: str) -> float:
        return float(line[column]) / float(line["pallas_ops µs"])

    def means(among: Sequence[Line]) -> tuple[str, str]:
        rolled = statistics.geometric_mean(over(line, "Unroll 1 µs") for line in among)
        return _times(rolled), _times(statistics.geometric_mean(map(speed_up, among)))

    around = min(1 / over(line, "`fuse(grad)` µs") for line in backward)
    return (
        f"{sum(line.get('Strategy') != 'XLA' for line in forward)} of these {len(forward)} loops "
        "fuse. The geometric mean over all of them is {} times the speed of plain `lax.scan`, and "
        "{} times that of the faster of plain and unrolled. With gradients those are {} and {}. "
        f"`fuse(grad(f))` reaches at least {int(100 * around)}% of the speed of `grad(fuse(f))`."
    ).format(*means(forward), *means(backward))


def libraries(tables: Tables) -> str:
    timed = lines_of(tables, WORKLOADS_TABLE, SERIES_TABLE, *LOOP_TABLES)
    gains = {line["Case"]: _times(it) if (it := speed_up(line)) else "failed" for line in timed}
    builds = corpus.CASES | corpus.LIBRARIES | {name: it.build for name, it in WORKLOADS.items()}
    owners = {name: each.needs[0] for name, each in WORKLOADS.items() if each.needs} | _LIBRARIES
    names = "Library", "Program", "Speed-up", "With gradients"
    lines = []
    for name in sorted(owners, key=owners.get):
        figures = [gains.get(name, ""), gains.get(f"{name} +grad", "")]
        if any(figures):
            about = inspect.getdoc(builds[name]).splitlines()[0]
            about += " Against a CPU." * (name in SERIES)
            cells = owners[name], f"`{name}`: {about}", *figures
            lines.append(dict(zip(names, cells, strict=True)))
    return markdown(names, lines, 2) if lines else ""


def _times(ratio: float) -> str:
    return f"{ratio:,.0f}" if ratio >= 20 else f"{ratio:.1f}"
