"""Backend records, and the choice among them."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, cast

import jax

from . import device as devices
from .device import Device

logger = logging.getLogger("pallas_ops")

NAMES = ("auto", "mosaic", "triton", "cudnn", "reference")
SYMBOLIC_SHAPES = "kernels need static shapes, got symbolic ones"


class UnsupportedError(NotImplementedError):
    """The backend that was named cannot run this call."""

    __module__ = "pallas_ops"


@dataclass(frozen=True)
class Backend[Call]:
    """One way to run an operator. `Call` is the operator's own description of a call."""

    name: str
    run: Callable[..., Any]
    # Why it cannot run the call, or None if it can. With no call: why it can run none at all.
    unsupported: Callable[[Call | None, Device], str | None]
    # Why "auto" should pass over a call that it supports.
    too_slow: Callable[[Call, Device], str | None] = lambda call, device: None
    # Tells apart records of one name, such as a specialisation and the kernel that it overrides.
    variant: str = ""
    exportable: bool = False

    @property
    def label(self) -> str:
        return f"{self.name} ({self.variant})" if self.variant else self.name


@dataclass(frozen=True)
class Choice:
    operator: str
    backend: Backend[Any]
    named: bool  # by the caller, so it must not fall back

    def refusal(self, reason: str) -> UnsupportedError:
        return _refusal(self.operator, self.backend.name, reason, ())


class Public[**Arguments, Result](Protocol):
    """An operator as users see it."""

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result: ...

    def is_backend_supported(self, backend: str, cc: int | None = None) -> bool: ...


@dataclass(frozen=True)
class Operator[Call]:
    name: str
    backends: Sequence[Backend[Call]]  # fastest first; the reference follows them

    def choose(self, name: str, call: Call | None, operands: Any) -> Choice | None:
        """The backend that will run `call`, or None for the reference.

        `call` may be None where the operands' shapes are symbolic.
        """
        _check_name(name)
        if name == "reference":
            choice, reason = None, "named by the caller"
        elif call is None or has_symbolic_shape(operands):
            if name != "auto":
                raise _refusal(self.name, name, SYMBOLIC_SHAPES, ())
            choice, reason = None, SYMBOLIC_SHAPES
        elif name != "auto":
            choice, reason = self._choose_named(name, call), "named by the caller"
        else:
            choice, reason = self._choose_fastest(call)
        log_choice(self.name, choice.backend.label if choice else "reference", reason)
        return choice

    def is_backend_supported(self, backend: str, cc: int | None = None) -> bool:
        """Whether `backend` can run this operator at compute capability `cc`, such as 90.

        `None` asks about this machine, installed libraries included.
        """
        _check_name(backend)
        if cc is not None and (isinstance(cc, bool) or not hasattr(cc, "__index__")):
            raise TypeError(f"cc must be None or an integer such as 90, got {cc!r}")
        if backend in ("auto", "reference"):
            return True
        device = devices.local_gpu() if cc is None else Device(int(cc), hypothetical=True)
        return device is not None and any(
            each.name == backend and not each.unsupported(None, device) for each in self.backends
        )

    def publish[**Arguments, Result](
        self, function: Callable[Arguments, Result]
    ) -> Public[Arguments, Result]:
        """Decorates the function that users call."""
        vars(function)["is_backend_supported"] = self.is_backend_supported
        return cast(Public[Arguments, Result], function)

    def _choose_named(self, name: str, call: Call) -> Choice:
        device = devices.target()
        reason = "the operator has no such kernel"
        for backend in self.backends:
            if backend.name == name:
                if not (reason := backend.unsupported(call, device) or ""):
                    return Choice(self.name, backend, named=True)
        working = (each.name for each in self.backends if not each.unsupported(call, device))
        raise _refusal(self.name, name, reason, working)

    def _choose_fastest(self, call: Call) -> tuple[Choice | None, str]:
        device = devices.local_gpu()
        if device is None:
            return None, "there is no CUDA GPU"
        passed_over = []
        for backend in self.backends:
            if reason := backend.unsupported(call, device) or backend.too_slow(call, device):
                passed_over.append(f"not {backend.label}: {reason}")
            else:
                reason = "; ".join(["the fastest for this call", *passed_over])
                return Choice(self.name, backend, named=False), reason
        return None, "; ".join(passed_over)


def log_choice(operator: str, label: str, reason: str) -> None:
    logger.debug("%s: using %s: %s", operator, label, reason)


def has_symbolic_shape(arrays: Any) -> bool:
    sizes = (size for array in jax.tree.leaves(arrays) for size in array.shape)
    return any(map(jax.export.is_symbolic_dim, sizes))


def _check_name(name: str) -> None:
    if name not in NAMES:
        raise ValueError(f"backend must be one of {NAMES}, got {name!r}")


def _refusal(operator: str, name: str, reason: str, working: Iterable[str]) -> UnsupportedError:
    alternatives = ", ".join(map(repr, dict.fromkeys([*working, "reference", "auto"])))
    return UnsupportedError(
        f"{operator}: backend {name!r} cannot run this call: {reason}. These can: {alternatives}."
    )
