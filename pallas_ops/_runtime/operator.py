"""Defines `Operator`, which chooses among an operator's backends and runs the call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, cast

import jax

from . import autotuning, cache
from . import device as devices
from .backends import (
    REFERENCE_SCOPE,
    SYMBOLIC_SHAPES,
    Backend,
    Choice,
    has_symbolic_shape,
    label_of,
    log_choice,
    refusal,
)
from .device import Device
from .failures import ObstacleError, bugs_as_obstacles

NAMES = ("auto", "mosaic", "triton", "cudnn", "reference")
_ONLY_WHEN_TIMED = "it is taken only where po.autotune finds it fastest"
_BUG = "a bug in pallas_ops was reported"


class Public[**Arguments, Result](Protocol):
    """An operator as users see it."""

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result: ...

    def is_backend_supported(self, backend: str, cc: int | None = None) -> bool: ...


@dataclass(frozen=True)
class Operator[Call]:
    name: str
    backends: Sequence[Backend[Call]]  # fastest first; the reference follows them
    package: str  # the package that holds the operator's tuning.toml
    why_not_reference: Callable[[Call], str | None] = lambda call: None

    def run[Result](
        self,
        name: str,
        call: Call | None,
        function: Callable[..., Result],
        *operands: Any,
        keyed: Any = None,
        **options: Any,
    ) -> Result:
        """Chooses a backend, and returns `function(choice, *operands)`.

        A choice of None is the reference. `call` may be None where shapes are symbolic. The tuning
        cache is keyed on the static `options` and the types of the operands, or of `keyed` if
        given. So those types, and the options' names and JSON values, are a stored format.
        """
        check_name(name)
        provisional = None
        if name == "reference":
            if call is not None and (objection := self.why_not_reference(call)):
                raise refusal(self.name, name, objection, self._working(call))
            choice, reason = None, "named by the caller"
        elif call is None or has_symbolic_shape(operands):
            self.without_kernels(name, SYMBOLIC_SHAPES)
            return function(None, *operands)
        else:
            choice, reason, provisional = self._unmeasured(name, call)
            if (gpu := devices.local_gpu()) and reason != _BUG:
                key = cache.key_for(self.name, name, keyed or operands, options, gpu)
                trial = autotuning.Trial(
                    self.package, choice, self._candidates(name, call, gpu), function, operands
                )
                if measured := autotuning.winner(key, trial, may_time=not devices.explained.value):
                    (choice, reason), provisional = measured, None
        log_choice(self.name, label_of(choice), reason)
        if not (provisional or choice) and (name == "reference" or devices.local_gpu()):
            function = jax.named_scope(REFERENCE_SCOPE)(function)
        return function(provisional or choice, *operands)

    def _unmeasured(self, name: str, call: Call) -> tuple[Choice | None, str, Choice | None]:
        """Returns the heuristic choice, its reason, and any provisional choice to bind instead."""
        gpu = devices.local_gpu() if name == "auto" else None
        try:
            with bugs_as_obstacles(is_named=name != "auto"):
                choice, reason = self._by_rule(name, call)
                return choice, reason, self._provisional(choice, call, gpu) if gpu else None
        except ObstacleError:
            return None, _BUG, None

    def without_kernels(self, name: str, reason: str) -> None:
        """Logs why no kernel can run a call, or raises if a kernel was named."""
        if name not in ("auto", "reference"):
            raise refusal(self.name, name, reason)
        log_choice(self.name, "reference", reason)

    def is_backend_supported(self, backend: str, cc: int | None = None) -> bool:
        """Whether `backend` has a kernel for this operator. A particular call may still lack one.

        Args:
            backend: "auto", "mosaic", "triton", "cudnn" or "reference".
            cc: A compute capability such as 90. None is this machine, with its installed libraries.
        """
        check_name(backend)
        check_cc(cc)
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

    def _by_rule(self, name: str, call: Call) -> tuple[Choice | None, str]:
        if name != "auto":
            return self._named(name, call), "named by the caller"
        device = devices.local_gpu()
        if device is None:
            return None, "there is no CUDA GPU"
        passed_over: dict[str, str] = {}  # by reason, since several backends may share one
        for backend in self.backends:
            reason = _ONLY_WHEN_TIMED if backend.only_when_timed else None
            if (
                reason := reason
                or backend.unsupported(call, device)
                or backend.too_slow(call, device)
            ):
                passed_over.setdefault(reason, f"not {backend.label}: {reason}")
            else:
                reason = "; ".join(["the fastest for this call", *passed_over.values()])
                return Choice(self.name, backend, named=False), reason
        return None, "; ".join(passed_over.values())

    def _provisional(self, choice: Choice | None, call: Call, gpu: Device) -> Choice | None:
        """Returns a choice that the launch may revise.

        If the rules chose the reference, this is the first supported backend that decides late.
        """
        if choice:
            return replace(choice, provisional=True)
        for each in self.backends:
            if each.decides_late and not each.unsupported(call, gpu):
                return Choice(self.name, each, named=False, provisional=True)
        return None

    def _named(self, name: str, call: Call) -> Choice:
        reasons = []
        for backend in self.backends:
            if backend.name == name:
                if not (reason := backend.unsupported(call, devices.target())):
                    return Choice(self.name, backend, named=True)
                reasons.append(reason)
        reason = "; ".join(dict.fromkeys(reasons)) or "the operator has no such kernel"
        raise refusal(self.name, name, reason, self._working(call))

    def _working(self, call: Call) -> list[str]:
        names = [
            each.name for each in self.backends if not each.unsupported(call, devices.target())
        ]
        return names if self.why_not_reference(call) else [*names, "reference"]

    def _candidates(self, name: str, call: Call, gpu: Device) -> autotuning.Candidates:
        def supported(label: str | None) -> list[Choice | None]:
            choices: list[Choice | None] = [
                Choice(self.name, each, named=name != "auto")
                for each in self.backends
                if name in ("auto", each.name)
                and label in (None, each.label)
                and not each.unsupported(call, gpu)
            ]
            return choices + [None] * (name == "auto" and label in (None, "reference"))

        return supported


def check_cc(cc: int | None) -> None:
    if cc is not None and (isinstance(cc, bool) or not hasattr(cc, "__index__")):
        raise TypeError(f"cc must be None or an integer such as 90, got {cc!r}")


def check_name(name: str) -> None:
    if name not in NAMES:
        raise ValueError(f"backend must be one of {NAMES}, got {name!r}")
