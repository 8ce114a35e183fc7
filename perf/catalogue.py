"""Every case, in the order of the tables."""

from . import dropout, fields, gemm, grid, kron, kron_matmul, loops, rnn, scan
from .case import Case
from .workloads import cases as workloads


def cases(small: bool = False) -> list[Case]:
    """Only the corpus's loops, the fields and the workloads have small sizes."""
    if small:
        return [*loops.cases(small), *fields.cases(small), *workloads.cases(small)]
    operators = [*kron.CASES, *kron_matmul.CASES, *dropout.CASES, *gemm.CASES]
    programs = [*loops.cases(), *fields.cases(), *workloads.cases()]
    return [*rnn.CASES, *scan.CASES, *programs, *operators, *grid.CASES]
