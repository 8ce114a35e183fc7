"""Compiles, checks and times one case beside its peers."""

import functools
import importlib.util
import random
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.stages import Compiled

import pallas_ops as po
from pallas_ops._core.autotuning import relative_error

from .case import Case
from .results import PEERS, Row, Settings

# How many bursts, and the seconds of each.
BURSTS, LOOP_BURSTS, QUICK_BURSTS = (5, 0.1), (5, 0.04), (3, 0.01)
# How far apart a loose case's norms may be. Chaos moves a gradient far more than a value.
LOOSE_FACTOR, LOOSE_GRADIENT_FACTOR = 1.1, 2.0


@dataclass(frozen=True)
class Prepared:
    """A case with every program compiled."""

    case: Case
    inputs: Callable[[], tuple]
    reference: Compiled
    oracle: Compiled
    compare: Compiled
    timed: dict[str, Compiled]  # by runner
    first_call_seconds: float
    strategy: str


class _Runner(NamedTuple):
    call: Callable[[], Any]
    wait: Callable[[Any], Any]

    def burst(self, calls: int) -> float:
        """The wall-clock seconds of one call among many back to back."""
        start = time.perf_counter()
        for _ in range(calls - 1):
            self.call()
        self.wait(self.call())
        return (time.perf_counter() - start) / calls

    def calls_in(self, seconds: float) -> int:
        self.burst(1)
        return 1 if self.burst(1) > seconds else max(1, round(seconds / self.burst(4)))


def prepare(case: Case, settings: Settings) -> Prepared:
    def on(backend: str) -> Callable[..., Any]:
        return functools.partial(case.ours, backend=backend)

    # A loop's inputs are on the host already, and a jitted function would embed them.
    types = (
        jax.eval_shape(lambda *args: args, *case.inputs())
        if case.rolled
        else jax.eval_shape(case.inputs)
    )
    start = time.perf_counter()
    ours = jax.jit(on(settings.backend)).lower(*types).compile()
    seconds = time.perf_counter() - start

    calls = {"reference": (case.rolled or on("reference"), *types)}
    if case.oracle:
        calls["oracle"] = case.oracle, *types
    if settings.peers and case.plain:
        calls["plain"] = case.plain, *types
    if case.around:
        calls["around"] = functools.partial(case.around, backend=settings.backend), *types
    calls |= {each: (on(each), *types) for each in case.also if each != "reference"}
    results = jax.eval_shape(*calls["reference"])
    expected = jax.eval_shape(*calls["oracle"]) if case.oracle else results
    calls["compare"] = _compare, results, expected
    if not case.rolled:
        calls["inputs"] = (case.inputs,)
    # Tracing holds the GIL, so only XLA's part goes to the pool.
    with ThreadPoolExecutor() as pool:
        futures = {
            name: pool.submit(jax.jit(function).lower(*args).compile)
            for name, (function, *args) in calls.items()
        }
        strategy = _strategy(on(settings.backend), types) if case.rolled else ""
    timed = {"ours": ours} | {name: each.result() for name, each in futures.items()}
    inputs = timed.pop("inputs", lambda: jax.device_put(case.inputs()))
    reference, compare = timed.pop("reference"), timed.pop("compare")
    if settings.peers and case.rolled:
        timed["rolled"] = reference
    if "reference" in case.also:
        timed["reference"] = reference
    oracle = timed.pop("oracle", reference)
    return Prepared(case, inputs, reference, oracle, compare, timed, seconds, strategy)


def _strategy(function: Callable[..., Any], types: tuple) -> str:
    try:
        loops = [
            "XLA" if loop.backend == "reference" else f"{loop.backend} {loop.strategy}"
            for loop in po.explain(function)(*types)
        ]
    except Exception as error:  # the times are worth having without it
        _warn("po.explain", error)
        return "?"
    return ", ".join(dict.fromkeys(loops))


def _compare(actual: Any, expected: Any) -> tuple[jax.Array, jax.Array]:
    """The relative error, and the largest factor between an array's norm and the reference's."""

    def norms(tree: Any) -> jax.Array:
        arrays = (
            abs(each.astype(jnp.promote_types(each.dtype, "float32")))
            for each in jax.tree.leaves(tree)
        )
        return jnp.stack([jnp.sqrt((each**2).sum()) for each in arrays])

    got, want = norms(actual), norms(expected)
    factors = jnp.where(got == want, 1, jnp.maximum(got / want, want / got))
    return relative_error(actual, expected), factors.max()


def warm_up(case: Case, settings: Settings) -> None:
    """Imports and compiles what PyTorch needs, which workers can do side by side."""
    if settings.peers and case.torch and importlib.util.find_spec("torch"):
        importlib.import_module("torch")
    if settings.peers and case.specialist:
        _specialist(case)


def measure(prepared: Prepared, settings: Settings) -> Row:
    case, inputs = prepared.case, prepared.inputs()
    error, correct = _check(prepared, inputs)
    runners = {
        name: _Runner(functools.partial(program, *inputs), jax.block_until_ready)
        for name, program in prepared.timed.items()
    }
    programs = prepared.timed | ({"rolled": prepared.reference} if case.rolled else {})
    memory = {name: program.memory_analysis() for name, program in programs.items()}
    temporaries = {name: each.temp_size_in_bytes / 1e6 for name, each in memory.items()}
    megabytes = {
        name: temporaries[name] + each.output_size_in_bytes / 1e6 for name, each in memory.items()
    }
    if settings.peers and case.torch and importlib.util.find_spec("torch"):
        runners["torch"], megabytes["torch"] = _with_torch(case.torch, inputs)
    if settings.peers and case.specialist and (specialist := _specialist(case)):
        runners["specialist"] = specialist
    bursts = QUICK_BURSTS if settings.quick else LOOP_BURSTS if case.rolled else BURSTS
    return Row(
        case.table,
        case.name,
        case.target,
        _microseconds(runners, *bursts),
        megabytes,
        temporaries,
        error,
        correct,
        case.loose,
        prepared.first_call_seconds,
        prepared.strategy,
    )


def _check(prepared: Prepared, inputs: tuple) -> tuple[float, bool]:
    case, expected = prepared.case, prepared.oracle(*inputs)
    ours = [
        program for name, program in prepared.timed.items() if name not in (*PEERS, "reference")
    ]
    errors, factors = zip(
        *(map(float, prepared.compare(program(*inputs), expected)) for program in ours), strict=True
    )
    if case.loose:
        limit = LOOSE_GRADIENT_FACTOR if "+grad" in case.name else LOOSE_FACTOR
        return max(errors), all(each < limit for each in factors)
    return max(errors), all(each < case.tolerance for each in errors)


def _microseconds(runners: dict[str, _Runner], count: int, seconds: float) -> dict[str, float]:
    calls = {name: each.calls_in(seconds) for name, each in runners.items()}
    # In shuffled turns, since a GPU's clock depends on the power that it drew a moment ago.
    shuffler = random.Random(0)
    orders = [shuffler.sample(list(runners), len(runners)) for _ in range(count)]
    bursts = [{name: runners[name].burst(calls[name]) for name in order} for order in orders]
    return {name: 1e6 * statistics.median(each[name] for each in bursts) for name in runners}


def _with_torch(prepare: Callable[..., Callable[[], Any]], inputs: tuple) -> tuple[_Runner, float]:
    import torch

    call = prepare(*jax.tree.map(torch.from_dlpack, inputs))
    call()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    peak = (torch.cuda.max_memory_allocated() - before) / 1e6
    return _Runner(call, _wait_for_torch), peak


def _specialist(case: Case) -> _Runner | None:
    try:
        runner = _Runner(case.specialist(*case.inputs()), _wait_for_torch)
        runner.burst(2)
    except Exception as error:  # most often it is not installed
        _warn(f"the specialist for {case.name}", error)
        return None
    return runner


def _wait_for_torch(_: Any) -> None:
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _warn(what: str, error: Exception) -> None:
    print(f"without {what}: {summary(error)}", file=sys.stderr, flush=True)
