"""What is around a loop, as far as it bears on how the loop should run."""

from typing import NamedTuple

from .._core import compat_trace
from .._core.backends import REFERENCE_SCOPE


class Place(NamedTuple):
    backend: str
    is_differentiated: bool = False  # by JAX, so a scan's ys may be residuals
    is_transposed: bool = False
    is_settled: bool = False  # an operator of this package has already left the loop to XLA
    is_checkpointed: bool = False

    def here(self) -> "Place":
        """With what the name stack adds to it."""
        scopes, transforms = compat_trace.scopes_and_transforms()
        return Place(
            self.backend,
            self.is_differentiated or "jvp" in transforms,
            self.is_transposed or "transpose" in transforms,
            self.is_settled or REFERENCE_SCOPE in scopes,
            self.is_checkpointed or "checkpoint" in scopes,
        )
