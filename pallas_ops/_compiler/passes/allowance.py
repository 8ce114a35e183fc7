"""How much memory a compiled loop may hold, beyond what JAX's own loop would."""

from dataclasses import dataclass, replace
from typing import Any

from pallas_ops._compiler.loop_ir.loop import Loop
from pallas_ops._compiler.loop_ir.ops import CHECKPOINTS, bytes_of
from pallas_ops._runtime.purity import nested

_ALWAYS_SPARE, _MOST_SPARE = 140 * 10**6, 2 * 10**9  # bytes
_STREAMS = 6  # times the bytes of xs and ys, which the residuals and the temporaries may share


@dataclass(frozen=True)
class Allowance:
    """A loop's memory budget. All sizes are in bytes, and for all steps together."""

    streamed: int  # the caller's xs and ys
    is_checkpointed: bool = False  # The caller would rather recompute than hold.
    theirs: int = 0  # the residuals that `lax.scan` would save for a gradient
    saved: int = 0  # the residuals that this compiler saves instead

    @classmethod
    def of(cls, loop: Loop, step: Any) -> "Allowance":
        has_checkpoint = any(eqn.primitive.name in CHECKPOINTS for eqn in nested(step.eqns))
        return cls(loop.length * sum(map(bytes_of, [*loop.xs, *loop.ys])), has_checkpoint)

    @property
    def spare(self) -> int:
        """The bytes of temporaries that the work around a kernel may hold."""
        by_streams = 0 if self.is_checkpointed else _STREAMS * self.streamed - self.saved
        by_residuals = _ALWAYS_SPARE + max(self.theirs * 5 // 4 - self.saved, 0)
        return min(max(by_streams, by_residuals), _ALWAYS_SPARE + _MOST_SPARE)

    def times(self, copies: int) -> "Allowance":
        sizes = {name: copies * getattr(self, name) for name in ("streamed", "theirs", "saved")}
        return replace(self, **sizes)

    def with_residuals(self, theirs: int, saved: int) -> "Allowance":
        """Adds a gradient's residuals. Under a checkpoint JAX saves few, so `theirs` is ignored."""
        theirs = saved if self.is_checkpointed else theirs
        return replace(self, theirs=self.theirs + theirs, saved=self.saved + saved)
