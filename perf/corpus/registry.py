"""The table of cases, which each field's module adds to."""

from collections.abc import Callable
from typing import Any

type Problem = tuple[Callable[..., Any], tuple]  # run, args

CASES: dict[str, Callable[[bool], Problem]] = {}


def case(function: Callable[[bool], Problem]) -> Callable[[bool], Problem]:
    CASES[function.__name__] = function
    return function
