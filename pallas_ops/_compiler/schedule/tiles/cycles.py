"""The cycle costs of the parts of a tile's step."""

from typing import NamedTuple

from pallas_ops._runtime import tuning
from pallas_ops._runtime.device import SCHEDULERS


class Cycles(NamedTuple):
    """Measured costs in cycles. `tuning.toml` explains each field."""

    barrier: float
    flight: float
    sent_byte: float
    meeting: float
    mailed_byte: float
    multiply: float
    product: float
    shared_load: float
    lone_load: float
    held_fragment: float
    streamed_byte: float
    access: float
    sector: float
    launch: float
    verdict: float

    def of_sending(self, size: float) -> float:
        return self.flight + self.sent_byte * size

    def of_product(self, warps: int, instructions: float, loads: float) -> float:
        """A product's cycles, from each warp's matrix instructions and 512-byte shared loads."""
        parts = self.multiply * instructions * warps / SCHEDULERS, self.shared_load * loads * warps
        return self.product + overlapped(*parts)


def overlapped(first: float, second: float) -> float:
    return max(first, second) + min(first, second) / 3


def measured(is_spread: bool) -> Cycles:
    cycles = Cycles(**tuning.lookup(__package__, "cycles"))
    if not is_spread:
        return cycles
    launch = cycles.launch + cycles.verdict
    return cycles._replace(flight=cycles.meeting, sent_byte=cycles.mailed_byte, launch=launch)
