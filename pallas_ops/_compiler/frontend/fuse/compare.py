"""The public `compare`, which times a function with and without `fuse`, and compares results."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_ops._runtime import device as devices
from pallas_ops._runtime.autotuning import microseconds

from .api import fuse
from .array_call import ArrayCall
from .explain import explain
from .report import Report, duration

_ROUNDS, _ENOUGH_SECONDS = 5, 2.0  # Timing stops at whichever comes first.
_NOISE = 0.03  # Two times that are closer than this are taken to be equal.


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` measured. It prints as a few lines above `explain`'s table."""

    seconds: float  # for a call with `fuse`
    xla_seconds: float  # and without it
    compile_seconds: float
    xla_compile_seconds: float
    error: float
    loops: Report
    _worst: str  # the name of the result that has that error
    _has_gpu: bool
    _is_same_program: bool

    def __repr__(self) -> str:
        return "\n".join([*self._times(), self._agreement(), str(self.loops)])

    def _times(self) -> Iterator[str]:
        plain = _timing(self.xla_seconds, self.xla_compile_seconds)
        if self._is_same_program or not self._has_gpu:
            cause = "fuse left every loop as it was" if self._has_gpu else "There is no GPU"
            yield f"{cause}, so f and po.fuse(f) are the same program: {plain}."
            return
        yield f"With fuse:    {_timing(self.seconds, self.compile_seconds)}"
        yield f"Without fuse: {plain}"
        ratio = self.xla_seconds / self.seconds
        extra = self.compile_seconds - self.xla_compile_seconds
        if ratio > 1 + _NOISE:
            calls = max(math.ceil(extra / (self.xla_seconds - self.seconds)), 1)
            paid = f"after {calls:,} call{'s' * (calls > 1)}"
            yield f"fuse is {ratio:.2f} times as fast, and has paid for its compilation {paid}."
        elif ratio < 1 - _NOISE:
            yield f"fuse takes {1 / ratio:.2f} times as long here, so it never pays."
        else:
            yield "Both take about as long, so fuse never pays."

    def _agreement(self) -> str:
        if not self._worst:
            return "f returns no arrays to compare."
        if not self.error:
            return "The results are equal."
        if math.isinf(self.error):
            return f"They differ in {self._worst}, where only one is NaN, infinite or all zero."
        return f"The results differ most in {self._worst}, by {self.error:.1e} of its norm."


def _timing(seconds: float, compile_seconds: float) -> str:
    return f"{duration(seconds)} a call, after {duration(compile_seconds)} to compile"


def compare(f: Callable[..., Any]) -> Callable[..., Comparison]:
    """Returns a function of `f`'s arguments that times `f` with and without `fuse`.

    It jits both, runs each several times, and compares their results. It updates no module among
    the arguments, and donates nothing. The record has `seconds` and `xla_seconds` for a call,
    `compile_seconds` and `xla_compile_seconds`, the largest relative `error`, and `explain`'s
    report as `loops`.

        print(po.compare(model)(params, x))

    Args:
        f: Any function that JAX can trace. Arguments that are not arrays are static.
    """
    explained = explain(f)

    @functools.wraps(f, updated=())
    def compared(*args: Any, **kwargs: Any) -> Comparison:
        call = ArrayCall(f, args, kwargs)
        arrays = {i: _on_device(each) for i, each in call.arrays.items()}
        with jax.disable_jit(False):
            plain, ours = (_Timed(call.function(it), arrays) for it in (lambda f: f, fuse))
            loops = explained(*args, **kwargs)
        is_same = plain.lowered.as_text() == ours.lowered.as_text()
        plain.compile()
        ours.compile(like=plain if is_same else None)
        expected, actual = plain.compiled(arrays), ours.compiled(arrays)
        errors = {name: _relative_error(actual[name], expected[name]) for name in expected}
        del expected, actual  # The timed calls may need their memory.
        times = _seconds_per_call([ours.compiled, plain.compiled][is_same:], arrays)
        worst = max(errors, key=errors.__getitem__, default="")
        return Comparison(
            seconds=times[0],
            xla_seconds=times[-1],
            compile_seconds=ours.tracing_seconds + ours.compiler_seconds,
            xla_compile_seconds=plain.tracing_seconds + plain.compiler_seconds,
            error=errors.get(worst, 0.0),
            loops=loops,
            _worst=worst,
            _has_gpu=bool(devices.local_gpu()),
            _is_same_program=is_same,
        )

    return compared


def _on_device(array: Any) -> jax.Array:
    """Puts the array on the device, so that no copy from the host is timed."""
    if isinstance(array, jax.ShapeDtypeStruct | jax.core.Tracer):
        raise TypeError(
            f"compare runs f, so it needs arrays with values, got {array!r}. Call it outside jit, "
            "grad and vmap, or use po.explain, which runs nothing."
        )
    return array if isinstance(array, jax.Array) else jnp.asarray(array)


class _Timed:
    def __init__(self, function: Callable[..., Any], arrays: dict[int, jax.Array]) -> None:
        start = time.perf_counter()
        self.lowered = jax.jit(function).lower(arrays)
        self.tracing_seconds = time.perf_counter() - start

    def compile(self, like: "_Timed | None" = None) -> None:
        """Compiles the program, or reuses the executable of `like`, an equal program."""
        start = time.perf_counter()
        self.compiled: Any = like.compiled if like else self.lowered.compile()
        own = time.perf_counter() - start
        self.compiler_seconds: float = like.compiler_seconds if like else own


def _seconds_per_call(programs: Sequence[Any], arrays: dict[int, jax.Array]) -> list[float]:
    """The median time of each program. They take turns, since a GPU slows down as it warms up."""
    rounds, end = list[list[float]](), time.perf_counter() + _ENOUGH_SECONDS
    while not rounds or (len(rounds) < _ROUNDS and time.perf_counter() < end):
        rounds.append([microseconds(each, [arrays]) / 1e6 for each in programs])
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def _relative_error(actual: jax.Array, expected: jax.Array) -> float:
    """The norm of the difference over that of `expected`, precise enough to show one bit.

    Equal infinities and NaNs agree. The error is infinite if they differ, or if the arrays differ
    and `expected` is all zero.
    """
    if jnp.issubdtype(expected.dtype, jax.dtypes.prng_key):
        actual, expected = map(jax.random.key_data, (actual, expected))
    got, want = (np.asarray(each).ravel() for each in (actual, expected))
    wide = np.complex128 if np.iscomplexobj(want) else np.float64
    differs = (got != want) & ((got == got) | (want == want))
    if not differs.any():
        return 0.0
    norm, got, want = _norm(want[np.isfinite(want)].astype(wide)), got[differs], want[differs]
    if not (norm and np.isfinite(got).all() and np.isfinite(want).all()):
        return math.inf
    exact = object if jnp.issubdtype(want.dtype, jnp.integer) else wide  # int64 has more digits.
    return _norm((got.astype(exact) - want.astype(exact)).astype(wide)) / norm


def _norm(vector: np.ndarray) -> float:
    """The Euclidean norm, scaled first so that no square overflows or underflows."""
    largest = float(abs(vector).max(initial=0))
    return largest and largest * float(np.linalg.norm(vector / largest))
