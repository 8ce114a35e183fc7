"""What `explain` returns, and how it prints."""

from collections.abc import Iterable

from pallas_ops._compiler.frontend.scan.notes import Record

_COLUMNS = ("source", "length", "pass", "backend", "strategy", "bytes", "kernels", "XLA")
_NO_LOOPS = (
    "no loops: only lax.scan, fori_loop, while_loop and map count, and only where f's results "
    "need them. JAX unrolls a Python `for` as it traces, and associative_scan is a tree of array "
    "operations. To fuse a recurrence, write it as `carry, ys = lax.scan(step, carry, xs)`."
)


class Report(tuple[Record, ...]):
    """A record for each loop, in the order in which they run. It prints as a table."""

    remarks: tuple[str, ...]  # the assumptions, printed below the table

    def __new__(cls, records: Iterable[Record] = (), remarks: Iterable[str] = ()) -> "Report":
        report = super().__new__(cls, records)
        report.remarks = tuple(remarks)
        return report

    def __str__(self) -> str:
        return "\n".join([*(self._table() if self else [_NO_LOOPS]), *self.remarks])

    __repr__ = __str__

    def _table(self) -> list[str]:
        rows = [_COLUMNS, *map(_cells, self)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        heading, *cells = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        lines = [heading]
        for line, record in zip(cells, self, strict=True):
            lines += [line, *(f"  - {reason}" for reason in record.reasons)]
        return lines


def _cells(record: Record) -> tuple[str, ...]:
    is_while = record.length is None
    times = (
        "-" if seconds is None else f"~{duration(seconds)}{'/turn' * is_while}"
        for seconds in (record.seconds, record.xla_seconds)
    )
    return (
        record.source,
        "while" if is_while else str(record.length),
        "derivative" if record.is_derivative else "forward",
        record.backend,
        record.strategy,
        f"{record.bytes:,}",
        *times,
    )


def duration(seconds: float) -> str:
    """Formats a time in the largest unit that it fills, in ASCII for Windows consoles."""
    units = (("s", 1.0), ("ms", 1e-3), ("us", 1e-6))
    unit, scale = next((each for each in units if seconds >= each[1]), units[-1])
    return f"{seconds / scale:.{0 if seconds >= 10 * scale else 1}f} {unit}"
