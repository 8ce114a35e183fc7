"""Mixed-radix indexing: splits a flat index into digits, each with a stride in every array."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import triton
import triton.language as tl


class Digit(NamedTuple):
    size: int
    a: int  # the digit's stride in each array, or 0 if the array lacks that axis
    b: int
    out: int


def interleave(a_shape: Sequence[int], b_shape: Sequence[int]) -> list[Digit]:
    """Returns the result's axes (a0, b0, a1, b1, ...) as digits, the most significant first."""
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
    """Lists the place value, size and stride of each digit that `array` has, for `offset`."""
    return tuple(
        number
        for i, digit in enumerate(digits)
        if (stride := getattr(digit, array))
        for number in (count(digits[i + 1 :]), digit.size, stride)
    )


@triton.jit
def offset(index: tl.tensor, STEPS: tl.constexpr) -> tl.tensor:
    """Maps an index to an array offset. Every digit wraps, so the offset is always in bounds."""
    total = tl.zeros_like(index)
    for i in tl.static_range(0, len(STEPS), 3):
        total += index // STEPS[i] % STEPS[i + 1] * STEPS[i + 2]
    return total
