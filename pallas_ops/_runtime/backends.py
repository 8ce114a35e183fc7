"""The records of an operator's backends, and of the choice among them for one call."""

import importlib
import logging
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax

from .device import Device
from .failures import UnsupportedError, abridged
from .tuning import NO_TACTIC, Tactic

logger = logging.getLogger("pallas_ops")

SYMBOLIC_SHAPES = "kernels need static shapes, got symbolic ones"
# This scope marks code that an operator has left to XLA, so that `fuse` leaves it too.
REFERENCE_SCOPE = "pallas_ops_reference"

_unbuildable: set[str] = set()  # the backends already named in a warning


@dataclass(frozen=True)
class Backend[Call]:
    """One way to run an operator. `Call` is the operator's own description of a call."""

    name: str
    run: Callable[..., Any]
    # Says why the backend cannot run the call, or returns None if it can. Given no call, it says
    # why the backend can run none at all.
    unsupported: Callable[[Call | None, Device], str | None]
    # Says why "auto" should skip the backend for a call that it supports, or returns None.
    too_slow: Callable[[Call, Device], str | None] = lambda call, device: None
    # Tells apart records of one name, such as a specialisation and the kernel that it overrides.
    variant: str = ""
    exportable: bool = False
    # If true, `too_slow` is asked again at launch, with the sizes after vmap and sharding.
    decides_late: bool = False
    # If true, "auto" considers the backend only through autotuning.
    only_when_timed: bool = False

    @property
    def label(self) -> str:
        return f"{self.name} ({self.variant})" if self.variant else self.name


@dataclass(frozen=True)
class Choice:
    operator: str
    backend: Backend[Any]
    named: bool  # the caller named the backend, so there is no fallback
    tactic: Tactic = NO_TACTIC
    backward_tactic: Tactic = NO_TACTIC
    provisional: bool = False  # neither named nor measured, so the launch may decide by cost

    def refusal(self, reason: str) -> UnsupportedError:
        return refusal(self.operator, self.backend.name, reason)

    def give_up(self, reason: str) -> None:
        """Logs why the reference runs after all, or raises if a kernel was named."""
        if self.named:
            raise self.refusal(reason)
        log_choice(self.operator, "reference", reason)

    def failed_to_build(self, name: str, error: Exception) -> str:
        """Warns once for each backend and returns the reason, or raises if a kernel was named."""
        cause = abridged(str(error))
        reason = f"the {name} kernel cannot be built: {type(error).__name__}: {cause}"
        if self.named:
            raise self.refusal(reason) from error
        if name not in _unbuildable:
            _unbuildable.add(name)
            warnings.warn(f'pallas_ops: "auto" takes the next backend: {reason}', stacklevel=1)
        return reason


def lazy_run(package: str, module: str) -> Callable[..., Any]:
    """Returns a function that imports a kernel's module on demand, and calls its `run`."""
    return lambda *args: importlib.import_module(f".{module}", package).run(*args)


def label_of(choice: Choice | None) -> str:
    return choice.backend.label if choice else "reference"


def log_choice(operator: str, label: str, reason: str) -> None:
    logger.debug("%s: using %s: %s", operator, label, reason)


def has_symbolic_shape(arrays: Any) -> bool:
    sizes = (size for array in jax.tree.leaves(arrays) for size in array.shape)
    return any(map(jax.export.is_symbolic_dim, sizes))


def refusal(
    operator: str, name: str, reason: str, working: Iterable[str] = ("reference",)
) -> UnsupportedError:
    alternatives = ", ".join(map(repr, dict.fromkeys([*working, "auto"])))
    return UnsupportedError(
        f"{operator}: backend {name!r} cannot run this call: {reason}. These can: {alternatives}."
    )
