"""A flat index as a mixed-radix number, whose digits step through other arrays."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import triton
import triton.language as tl


class Digit(NamedTuple):
    size: int
    a: int  # its stride in each array; 0 where the array does not have it
    b: int
    out: int


def interleave(a_shape: Sequence[int], b_shape: Sequence[int]) -> list[Digit]:
    """The result's axes (a0, b0, a1, b1, ...) as digits, the slowest first."""
    digits = []
    for axis, (m, n) in enumerate(zip(a_shape, b_shape, strict=True)):
        a, b = math.prod(a_shape[axis + 1 :]), math.prod(b_shape[axis + 1 :])
        digits += [Digit(m, a, 0, a * b * n), Digit(n, 0, b, a * b)]
    return merge(digits)


def merge(digits: Iterable[Digit]) -> list[Digit]:
    """Drops digits of size 1, and joins neighbours that every array steps through as one."""
    merged: list[Digit] = []
    for digit in digits:
        if digit.size == 1:
            continue
        if merged and merged[-1][1:] == tuple(digit.size * stride for stride in digit[1:]):
            digit = digit._replace(size=digit.size * merged.pop().size)
        merged.append(digit)
    return merged


def count(digits: Iterable[Digit]) -> int:
    return math.prod(digit.size for digit in digits)


def steps(digits: Sequence[Digit], array: str) -> tuple[int, ...]:
    """For `offset`: the place value, size and stride of each digit that moves in `array`."""
    return tuple(
        number
        for i, digit in enumerate(digits)
        if (stride := getattr(digit, array))
        for number in (count(digits[i + 1 :]), digit.size, stride)
    )


@triton.jit
def offset(index: tl.tensor, STEPS: tl.constexpr) -> tl.tensor:
    """Every digit wraps, so that the offset is in bounds even where the index is not."""
    total = tl.zeros_like(index)
    for i in tl.static_range(0, len(STEPS), 3):
        total += index // STEPS[i] % STEPS[i + 1] * STEPS[i + 2]
    return total
