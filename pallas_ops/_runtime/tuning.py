"""Reads the tuning tables that ship beside each operator's kernels."""

import contextlib
import functools
import json
import tomllib
from collections.abc import Iterator
from contextvars import ContextVar
from importlib import resources
from typing import Any

from . import device

# A tactic overrides the table's settings, by section. It is JSON text, so that it can be hashed.
type Tactic = str
NO_TACTIC = "{}"
_tactic = ContextVar[Tactic]("tactic", default=NO_TACTIC)


def lookup(package: str, section: str, **facts: Any) -> dict[str, Any]:
    """Returns the settings for a call, from `[[section]]` in the package's tuning.toml.

    Every row whose `when` matches applies, later rows over earlier ones. `when` compares the
    facts given here, and `cc`: `x = 1` for equality, `min_x` and `max_x` for inclusive bounds.
    """
    facts = {"cc": device.target().cc, **facts}
    settings: dict[str, Any] = {}
    for row in _table(package)[section]:
        if all(_holds(key, bound, facts) for key, bound in row.get("when", {}).items()):
            settings |= row
    settings.pop("when", None)
    return settings | json.loads(_tactic.get()).get(section, {})


def tactics(package: str, label: str, backward: bool = False) -> list[Tactic]:
    """Returns the tactics that autotuning tries on a backend. The first overrides nothing."""
    listed = _table(package).get("backward_tactics" if backward else "tactics", {}).get(label, [])
    return [NO_TACTIC, *map(as_tactic, listed)]


def as_tactic(settings: Any) -> Tactic:
    return json.dumps(settings, sort_keys=True)


@contextlib.contextmanager
def using(tactic: Tactic) -> Iterator[None]:
    token = _tactic.set(tactic)
    try:
        yield
    finally:
        _tactic.reset(token)


def _holds(key: str, bound: Any, facts: dict[str, Any]) -> bool:
    match key.partition("_"):
        case "min", _, fact:
            return facts[fact] >= bound
        case "max", _, fact:
            return facts[fact] <= bound
    return facts[key] == bound


@functools.cache
def _table(package: str) -> dict[str, Any]:
    return tomllib.loads(resources.files(package).joinpath("tuning.toml").read_text("utf-8"))
