"""Compiles, checks and times one case beside its peers."""

import functools
import importlib.util
import math
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.stages import Compiled

import pallas_ops as po
from pallas_ops._runtime.autotuning import relative_error

from . import alternatives
from .case import Case
from .errors import warn
from .results import PEERS, Row, Settings

# How many bursts, and the seconds of each.
BURSTS, LOOP_BURSTS, QUICK_BURSTS = (5, 0.1), (5, 0.04), (3, 0.01)
# A workload's call that takes longer than this is timed only twice.
SLOW_SECONDS = 0.1
# Where the peer is a CPU, plain JAX on the GPU is timed only once if it takes longer than this.
VERY_SLOW_SECONDS = 1.0
# How far apart a loose case's norms may be. Chaos moves a gradient far more than a value.
LOOSE_FACTOR, LOOSE_GRADIENT_FACTOR = 1.1, 2.0
# A program that is only checked against need not wait for XLA to time its candidate kernels.
_UNTUNED = {"xla_gpu_autotune_level": 0}


@dataclass(frozen=True)
class Prepared:
    """A case with every program compiled."""

    case: Case
    inputs: Callable[[], tuple]
    reference: Compiled
    oracle: Compiled
    compare: Compiled
    timed: dict[str, Compiled]  # by runner; those that share a program share its time
    strategy: str
    # These are timed later, by `measure_risky`, so that a crash or a hang loses no other figure.
    risky: dict[str, Compiled]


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

    def calls_in(self, seconds: float, one_call_seconds: float) -> int:
        return 1 if one_call_seconds > seconds else max(1, round(seconds / self.burst(4)))


def prepare(case: Case, settings: Settings) -> Prepared:
    def on(backend: str) -> Callable[..., Any]:
        return functools.partial(case.ours, backend=backend)

    deadline = time.perf_counter() + settings.patience
    # A loop's inputs are on the host already, and a jitted function would embed them.
    types = (
        jax.eval_shape(lambda *args: args, *case.inputs())
        if case.rolled
        else jax.eval_shape(case.inputs)
    )
    start, strategy = time.perf_counter(), ""
    if case.is_workload:
        timed, strategy = alternatives.compile_each(case, settings, types)
        calls = {}
    else:
        timed = {"ours": jax.jit(on(settings.backend)).lower(*types).compile()}
        calls = {"reference": (case.rolled or on("reference"), *types)}
    seconds = time.perf_counter() - start
    if case.oracle:
        calls["oracle"] = case.oracle, *types
    if settings.peers and case.plain:
        calls["plain"] = case.plain, *types
    if case.around:
        calls["around"] = functools.partial(case.around, backend=settings.backend), *types
    calls |= {each: (on(each), *types) for each in case.also if each != "reference"}
    results = jax.tree.map(
        lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype), timed["ours"].out_info
    )
    expected = jax.eval_shape(*calls["oracle"]) if case.oracle else results
    calls["compare"] = _compare, results, expected
    if not case.rolled:
        calls["inputs"] = (case.inputs,)
    reference_runners = []
    if settings.peers and case.rolled:
        reference_runners.append("cpu" if case.has_cpu_peer else "rolled")
    if "reference" in case.also:
        reference_runners.append("reference")
    untimed = {"oracle", "compare", "inputs"} | (set() if reference_runners else {"reference"})
    # Tracing holds the GIL, so only XLA's part goes to the pool.
    with ThreadPoolExecutor() as pool:
        futures = {
            name: pool.submit(
                jax.jit(function).lower(*args).compile, _UNTUNED if name in untimed else None
            )
            for name, (function, *args) in calls.items()
        }
        # `explain` traces it again, which is not worth the loss of the row.
        if case.rolled and not case.is_workload and time.perf_counter() + seconds < deadline:
            strategy = _strategy(on(settings.backend), types)
    timed |= {name: each.result() for name, each in futures.items()}
    inputs = timed.pop("inputs", lambda: jax.device_put(case.inputs()))
    reference, compare = timed.pop("reference"), timed.pop("compare")
    timed |= dict.fromkeys(reference_runners, reference)
    oracle = timed.pop("oracle", reference)
    risky = {
        name: timed.pop(name)
        for name in ("forced", "flags")
        if timed.get(name) not in (None, timed["ours"], timed.get("rolled"))
    }
    return Prepared(case, inputs, reference, oracle, compare, timed, strategy, risky)


def _strategy(function: Callable[..., Any], types: tuple) -> str:
    try:
        loops = [
            "XLA" if loop.backend == "reference" else f"{loop.backend} {loop.strategy}"
            for loop in po.explain(function)(*types)
        ]
    except Exception as error:  # the times are worth having without it
        warn("po.explain", error)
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
    checked = [name for name in prepared.timed if name not in (*PEERS, "reference", "flags")]
    error, correct = _check(prepared, checked, inputs) if checked else (0.0, True)
    timed_as = {program: name for name, program in prepared.timed.items()}
    runners = {
        name: _Runner(_bound(prepared, program, inputs), jax.block_until_ready)
        for program, name in timed_as.items()
    }
    has_rolled = case.rolled and not case.has_cpu_peer
    programs = prepared.timed | ({"rolled": prepared.reference} if has_rolled else {})
    memory = {name: program.memory_analysis() for name, program in programs.items()}
    temporaries = {name: each.temp_size_in_bytes / 1e6 for name, each in memory.items()}
    megabytes = {
        name: temporaries[name] + each.output_size_in_bytes / 1e6 for name, each in memory.items()
    }
    if settings.peers and case.torch and importlib.util.find_spec("torch"):
        runners["torch"], megabytes["torch"] = _with_torch(case.torch, inputs)
    if settings.peers and case.specialist and (specialist := _specialist(case)):
        runners["specialist"] = specialist
    # The check has run most programs once, which is all the warming that a slow one can afford.
    warm, times = {prepared.oracle, *(prepared.timed[name] for name in checked)}, {}
    for name, runner in list(runners.items()):
        if not case.is_workload or prepared.timed[name] not in warm:
            seconds = runner.burst(1)
            if case.has_cpu_peer and name == "rolled" and seconds > VERY_SLOW_SECONDS:
                times[name] = 1e6 * seconds
                del runners[name]
    bursts = QUICK_BURSTS if settings.quick else LOOP_BURSTS if case.rolled else BURSTS
    times |= _microseconds(runners, *bursts, SLOW_SECONDS if case.is_workload else math.inf)
    return Row(
        case.table,
        case.name,
        case.target,
        {name: times[timed_as[program]] for name, program in prepared.timed.items()} | times,
        megabytes,
        temporaries,
        error,
        correct,
        case.loose,
        prepared.strategy,
    )


def measure_risky(prepared: Prepared, settings: Settings, row: Row) -> Row:
    """Adds the times of the risky programs to the case's row."""
    if not prepared.risky:
        return row
    more = measure(replace(prepared, timed=prepared.risky), settings)
    return replace(
        row,
        microseconds=row.microseconds | more.microseconds,
        correct=row.correct and more.correct,
    )


def _bound(prepared: Prepared, program: Compiled, inputs: tuple) -> Callable[[], Any]:
    """Returns a call of `program`, whose inputs are already where it runs."""
    if prepared.case.has_cpu_peer and program is prepared.reference:
        inputs = jax.device_put(prepared.case.inputs(), jax.devices("cpu")[0])
    return functools.partial(program, *inputs)


def _check(prepared: Prepared, runners: list[str], inputs: tuple) -> tuple[float, bool]:
    """Returns the largest error among these runners, and whether they are all right."""
    case, expected = prepared.case, _bound(prepared, prepared.oracle, inputs)()
    if case.has_cpu_peer:
        expected = jax.device_get(expected)
    limit = case.loose_factor or (LOOSE_GRADIENT_FACTOR if "+grad" in case.name else LOOSE_FACTOR)

    @functools.cache
    def compared(program: Compiled) -> tuple[float, ...]:
        actual = expected if program is prepared.oracle else program(*inputs)
        return tuple(map(float, prepared.compare(actual, expected)))

    errors, correct = [], True
    for name in runners:
        error, factor = compared(prepared.timed[name])
        errors.append(error)
        if not (factor < limit if case.loose else error < case.tolerance):
            correct = False
            how = f"a norm is off {factor:.2f} times" if case.loose else f"its error is {error:.0e}"
            print(f'{case.title}: "{name}" is wrong: {how}', flush=True)
    return max(errors), correct


def _microseconds(
    runners: dict[str, _Runner], count: int, seconds: float, slow_seconds: float
) -> dict[str, float]:
    first = {name: each.burst(1) for name, each in runners.items()}
    calls = {name: each.calls_in(seconds, first[name]) for name, each in runners.items()}
    bursts = {name: [first[name]] if first[name] > slow_seconds else [] for name in runners}
    counts = {name: 2 if bursts[name] else count for name in runners}
    # In shuffled turns, since a GPU's clock depends on the power that it drew a moment ago.
    shuffler = random.Random(0)
    for _ in range(count):
        for name in shuffler.sample(list(runners), len(runners)):
            if len(bursts[name]) < counts[name]:
                bursts[name].append(runners[name].burst(calls[name]))
    return {name: 1e6 * statistics.median(each) for name, each in bursts.items()}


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
        warn(f"the specialist for {case.name}", error)
        return None
    return runner


def _wait_for_torch(_: Any) -> None:
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()
