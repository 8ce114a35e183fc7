"""What a run is asked to do, and what it finds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

PEERS = "rolled", "plain", "torch", "cpu"
# A kernel wherever one can be built, plain JAX with XLA's flags for `while` loops, and plain JAX on
# the GPU where the peer is a CPU. The last one's runner is "rolled".
ALTERNATIVES = "forced", "flags", "gpu"
FIRST_CALLS = "First calls"  # a table


@dataclass(frozen=True)
class Settings:
    backend: str = "auto"
    jobs: int = 1
    quick: bool = False
    peers: bool = True
    small: bool = False
    patience: float = 120  # seconds for one case to compile, and thrice those for it to be timed
    round_seconds: float = 180  # of starting to compile cases, before those are timed
    without: Sequence[str] = ()  # ALTERNATIVES that are left out


@dataclass(frozen=True)
class Row:
    """Figures are by runner: "ours", the PEERS, the ALTERNATIVES, "specialist", or a backend."""

    table: str
    name: str
    target: float | None
    microseconds: dict[str, float] = field(default_factory=dict)
    megabytes: dict[str, float] = field(default_factory=dict)  # temporaries and results
    temporaries: dict[str, float] = field(default_factory=dict)  # in MB
    error: float | None = None
    correct: bool = False
    loose: bool = False  # only the sizes of its results were held to the reference's
    strategy: str = ""
    failure: str = ""  # why there are no figures
    first_calls: dict[str, float] = field(default_factory=dict)  # in seconds

    @property
    def title(self) -> str:
        return f"{self.table} {self.name}"

    def speed_up(self, runner: str = "ours") -> float | None:
        peers = [self.microseconds[each] for each in PEERS if each in self.microseconds]
        return min(peers) / self.microseconds[runner] if peers else None


class Failure(NamedTuple):
    reason: str


@dataclass
class Run:
    settings: Settings
    machine: str = ""
    rows: list[Row] = field(default_factory=list)
    cpu: str = ""
