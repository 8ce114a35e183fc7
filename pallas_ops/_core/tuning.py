"""Reads the tuning tables that ship beside each operator's kernels."""

import functools
import tomllib
from importlib import resources
from typing import Any

from . import device


def lookup(package: str, section: str, **facts: Any) -> dict[str, Any]:
    """The settings for a call, from `[[section]]` in the package's tuning.toml.

    Every row whose `when` matches applies, later rows over earlier ones. `when` compares the
    facts given here, and `cc`: `x = 1` for equality, `min_x` and `max_x` for inclusive bounds.
    """
    facts = {"cc": device.target().cc, **facts}
    settings: dict[str, Any] = {}
    for row in _table(package)[section]:
        if all(_holds(key, bound, facts) for key, bound in row.get("when", {}).items()):
            settings |= row
    settings.pop("when", None)
    return settings


def _holds(key: str, bound: Any, facts: dict[str, Any]) -> bool:
    match key.partition("_"):
        case "min", _, fact:
            return facts[fact] >= bound
        case "max", _, fact:
            return facts[fact] <= bound
    return facts[key] == bound


@functools.cache
def _table(package: str) -> dict[str, list[dict[str, Any]]]:
    return tomllib.loads(resources.files(package).joinpath("tuning.toml").read_text("utf-8"))
