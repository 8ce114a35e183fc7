"""The transforms and scopes around a loop, as far as they bear on how it should run."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from pallas_ops._compat import compat_trace
from pallas_ops._compiler.frontend.scan import notes
from pallas_ops._runtime.backends import REFERENCE_SCOPE
from pallas_ops._runtime.origins import Origin


class Surroundings(NamedTuple):
    backend: str
    is_differentiated: bool = False  # by JAX, so a scan's ys may be residuals
    is_transposed: bool = False
    is_settled: bool = False  # An operator of this package has already left the loop to XLA.
    is_checkpointed: bool = False
    origin: Origin | None = None  # only while `explain` traces

    def inside(self) -> "Surroundings":
        return self._replace(is_settled=False)

    def here(self) -> "Surroundings":
        """Returns these surroundings, with the current name stack's transforms and scopes added."""
        scopes, transforms = compat_trace.scopes_and_transforms()
        return Surroundings(
            self.backend,
            self.is_differentiated or "jvp" in transforms,
            self.is_transposed or "transpose" in transforms,
            self.is_settled or REFERENCE_SCOPE in scopes,
            self.is_checkpointed or "checkpoint" in scopes,
            notes.origin(self.origin),
        )


@dataclass(frozen=True)
class InnerFinder:
    """Finds the loops in the step of a loop that has been left to XLA."""

    around: Surroundings

    def __call__(self, step: Any) -> Any:
        from .finder import with_loops_fused  # That module imports this one.

        return with_loops_fused(step, self.around)
