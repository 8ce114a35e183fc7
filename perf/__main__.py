"""Times every operator beside plain JAX and PyTorch, and checks its result."""

import argparse
import os
import re
import sys
from importlib import metadata
from pathlib import Path

# PyTorch needs its share of the GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

from . import dropout, gemm, kron, kron_matmul, report, rnn, scan, tune
from .measure import measure

CASES = [case for each in (rnn, scan, kron, kron_matmul, dropout, gemm) for case in each.CASES]


def machine() -> str:
    installed = {each.name.replace("_", "-"): each.version for each in metadata.distributions()}
    parts = [
        f"{name} {installed[name]}" for name in ("jax", "triton", "torch") if name in installed
    ]
    if torch := sys.modules.get("torch"):
        version = torch.backends.cudnn.version()
        parts.append(f"cuDNN {version // 10000}.{version // 100 % 100}")
    return f"{jax.devices()[0].device_kind} ({', '.join(parts)})"


def main() -> int:
    parser = argparse.ArgumentParser("python -m perf", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="time only the cases that match it")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--out", type=Path, default=Path("perf/out"), help="default: %(default)s")
    parser.add_argument(
        "--update-docs", action="store_true", help="time nothing; copy the run in --out into docs/"
    )
    parser.add_argument(
        "--tune", action="store_true", help="autotune the cases into the shipped table"
    )
    parser.add_argument("--first-calls", action="store_true", help="also time compilation, alone")
    options = parser.parse_args()
    if options.update_docs:
        report.update_docs(Path(__file__).parent.parent / "docs", *report.read(options.out))
        return 0

    cases = [case for case in CASES if re.search(options.pattern, f"{case.table} {case.name}")]
    if not cases:
        parser.error(f"no case matches {options.pattern!r}")
    if jax.default_backend() != "gpu":
        parser.error("JAX sees no GPU: install the cuda extra on a machine that has one")
    if options.tune:
        tune.regenerate(cases)
        return 0
    rows = measure(cases, options.backend, options.first_calls)
    report.write(options.out, machine(), rows)
    print(report.tables(machine(), rows))
    return 0 if all(row.correct for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
