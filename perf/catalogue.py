"""Every case, in the order of the tables."""

from . import dropout, gemm, grid, kron, kron_matmul, loops, rnn, scan
from .case import Case


def cases(small: bool = False) -> list[Case]:
    """Only the corpus's loops have small sizes."""
    if small:
        return loops.cases(small)
    operators = [*kron.CASES, *kron_matmul.CASES, *dropout.CASES, *gemm.CASES]
    return [*rnn.CASES, *scan.CASES, *loops.cases(), *operators, *grid.CASES]
