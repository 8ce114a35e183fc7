"""What a row of the benchmark is made of."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import jax
import jax.numpy as jnp


@dataclass(frozen=True)
class Case:
    table: str
    name: str
    inputs: Callable[[], tuple]
    ours: Callable[..., Any]  # takes the inputs and `backend`
    plain: Callable[..., Any] | None
    # Takes the inputs as torch tensors, and returns the call to time.
    torch: Callable[..., Callable[[], Any]] | None = None
    target: float | None = None  # speed-up over the faster peer; None for a size between targets
    tolerance: float = 1e-2  # relative to the reference's norm
    also: tuple[str, ...] = ()  # backends that get a row of their own
    oracle: Callable[..., Any] | None = None  # what is right, where the reference rounds too much
    # The rest is for the corpus's loops, whose `inputs` are NumPy arrays.
    rolled: Callable[..., Any] | None = None  # `lax.scan` with unroll 1: a peer, and the reference
    around: Callable[..., Any] | None = None  # as `ours`, but with `po.fuse` around JAX's gradient
    specialist: Callable[..., Callable[[], Any]] | None = None  # as `torch`, but not a peer
    loose: bool = False  # rounding can change its course, so results need only be alike in size
    # The rest is for the workloads, which also have a `rolled`.
    alternatives: tuple[str, ...] = ()  # other ways to run it, of those in ALTERNATIVES
    has_cpu_peer: bool = False  # its peer and its reference are `rolled` on the host's CPU
    loose_factor: float | None = None  # how far apart its norms may be, if not the usual
    needs: tuple[str, ...] = ()  # packages without which it is skipped
    compile_rank: int = 0  # a case of a higher rank compiles for longer, so it starts sooner

    @property
    def title(self) -> str:
        return f"{self.table} {self.name}"

    @property
    def is_workload(self) -> bool:
        return bool(self.alternatives) or self.has_cpu_peer

    @property
    def missing_packages(self) -> list[str]:
        return [name for name in self.needs if not any(metadata.distributions(name=name))]


def normal(seed: int, shape: tuple[int, ...], dtype: str, scale: float = 1.0) -> jax.Array:
    return (scale * jax.random.normal(jax.random.key(seed), shape)).astype(jnp.dtype(dtype))


def with_gradients(function: Callable[..., Any]) -> Callable[..., Any]:
    """Forward and backward. The last argument is the cotangent."""

    def both(*args: Any, **options: Any) -> Any:
        result, pull = jax.vjp(lambda *primals: function(*primals, **options), *args[:-1])
        return result, pull(args[-1])

    return both


def in_float32(ours: Callable[..., Any]) -> Callable[..., Any]:
    """The reference on widened inputs. It sums a weight's gradient over time in its own dtype."""

    def widened(*args: Any) -> Any:
        return ours(*jax.tree.map(lambda x: x.astype(jnp.float32), args), backend="reference")

    return widened


def gradient_tolerance(dtype: str) -> float:
    """A ReLU that rounding moves across 0 changes its whole term."""
    return 6e-2 if dtype == "bfloat16" else 2e-2


def backward_only(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **options: with_gradients(function)(*args, **options)[1]


def label(shape: tuple[int, ...]) -> str:
    return f"({','.join(map(str, shape))})"
