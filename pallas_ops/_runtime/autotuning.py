"""Autotuning: times the backends and tactics that can run a call, and recalls the fastest."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from tqdm import tqdm

from pallas_ops._compat import compat

from . import cache, purity, tuning
from .backends import Choice, label_of, logger

_MARGIN = 0.98  # a candidate must beat the best so far by more than the noise
_ROUNDS, _BURST_SECONDS = 3, 0.02
# These bound `relative_error`. Rounding flips a few of a ReLU's slopes, so gradients differ more.
_TOLERANCE, _GRADIENT_TOLERANCE = 2e-2, 1e-1

_enabled = ContextVar("autotune", default=False)

# A marker for the compiler's cache keys, where it is replaced by `measurements()`.
MEASUREMENTS = object()

# Lists the choices that can run a call, with one label or any. A None choice is the reference.
type Candidates = Callable[[str | None], list[Choice | None]]


@contextlib.contextmanager
def autotune() -> Iterator[None]:
    """Makes each call traced inside it time its backends and tactics, and keep the fastest.

    Winners go to `PALLAS_OPS_CACHE_DIR`, or the user's cache folder, and later calls use them with
    or without `autotune`. A function already jitted keeps its choice until `jax.clear_caches()`.

        with po.autotune():
            y = jax.jit(model)(x)
    """
    token = _enabled.set(True)
    try:
        yield
    finally:
        _enabled.reset(token)


@dataclass(frozen=True)
class Trial:
    package: str
    default: Choice | None
    candidates: Candidates
    function: Callable[..., Any]
    operands: Sequence[Any]

    def tactics(self, choice: Choice | None, backward: bool = False) -> list[tuning.Tactic]:
        return tuning.tactics(self.package, label_of(choice), backward)


def measurements() -> list[bytes] | None:
    """Returns the tuning cache's contents, or None if a call might find choices outside it."""
    is_shared = jax.distributed.is_initialized() and jax.process_count() > 1
    return None if is_shared or _enabled.get() else cache.contents()


def winner(key: cache.Key, trial: Trial, may_time: bool) -> tuple[Choice | None, str] | None:
    """Returns the measured choice for a call and where it comes from, if there is one."""
    may_time = may_time and _enabled.get()
    own = _own_winner(key, trial, may_time)
    if not (jax.distributed.is_initialized() and jax.process_count() > 1):
        return own
    # Hosts that chose differently would compile different collectives, and hang.
    name = json.dumps([key, may_time], sort_keys=True)
    record = json.loads(compat.first_offered(name, json.dumps(own and _record(own[0], 0))))
    found = _recall(trial, record)
    return (found[0], "the measured choice of the first host to trace it") if found else None


def _own_winner(key: cache.Key, trial: Trial, may_time: bool) -> tuple[Choice | None, str] | None:
    if found := _recall(trial, cache.load(key)):
        return found[0], "the fastest in the tuning cache"
    if may_time and all(each.size for each in jax.tree.leaves(trial.operands)):
        # A new thread is outside every trace and mesh, so its calls really execute.
        with ThreadPoolExecutor(1) as pool:
            timed = pool.submit(_tune, key["operator"], trial, jax.enable_x64.value).result()
        if timed:
            cache.store(key, _record(*timed))
            return timed[0], f"the fastest when timed, at {timed[1]:.0f} µs"
    if found := _recall(trial, cache.shipped(key)):
        return found[0], "the fastest in the shipped table"
    return None


def _record(choice: Choice | None, taken: float) -> cache.Winner:
    return {
        "backend": label_of(choice),
        "tactic": json.loads(choice.tactic) if choice else {},
        "backward_tactic": json.loads(choice.backward_tactic) if choice else {},
        "microseconds": round(taken, 1),
    }


def _recall(trial: Trial, record: cache.Winner | None) -> list[Choice | None]:
    """Returns the recorded choice in a list, which is empty unless tuning could choose it here."""
    if record is None:
        return []
    label = str(record["backend"])
    forward, backward = (tuning.as_tactic(record[it]) for it in ("tactic", "backward_tactic"))
    return [
        choice and replace(choice, tactic=forward, backward_tactic=backward)
        for choice in trial.candidates(label)
        if forward in trial.tactics(choice) and backward in trial.tactics(choice, backward=True)
    ]


def _tune(operator: str, trial: Trial, x64: bool) -> tuple[Choice | None, float] | None:
    def with_gradients(choice: Choice | None, *operands: Any) -> list[Array]:
        results, pull = jax.vjp(lambda *args: trial.function(choice, *args), *operands)
        return [each for each in jax.tree.leaves(pull(results)) if _is_float(each)]

    choices: list[Choice | None] = [trial.default]
    for choice in trial.candidates(None):
        choices += [choice and replace(choice, tactic=each) for each in trial.tactics(choice)]
    with jax.enable_x64(x64):
        leaves, tree = jax.tree.flatten(trial.operands)
        samples = jax.tree.unflatten(
            tree, [_sample(seed, each) for seed, each in enumerate(leaves)]
        )
        best = _fastest(operator, trial.function, samples, choices, _TOLERANCE)
        if best is None or best[0] is None:
            return best
        tactics = trial.tactics(best[0], backward=True)
        results = jax.eval_shape(lambda: trial.function(None, *samples))
        if len(tactics) == 1 or not all(map(_is_float, jax.tree.leaves(results))):
            return best
        choices = [replace(best[0], backward_tactic=each) for each in tactics]
        name = f"{operator}'s gradient"
        backward = _fastest(name, with_gradients, samples, choices, _GRADIENT_TOLERANCE)
        return (backward or best)[0], best[1]


def _fastest(
    name: str,
    function: Callable[..., Any],
    samples: Sequence[Any],
    choices: Sequence[Choice | None],
    tolerance: float,
) -> tuple[Choice | None, float] | None:
    run = jax.jit(function, static_argnums=0)
    if not all(map(purity.is_harmless, run.trace(None, *samples).jaxpr.eqns)):
        logger.debug("%s: not tuned, since on random input it may never end or call back", name)
        return None
    expected, correct = run(None, *samples), {}
    for choice in tqdm(dict.fromkeys(choices), f"pallas_ops: tuning {name}", leave=False):
        try:
            compiled = run.lower(choice, *samples).compile()
            if not (error := float(relative_error(compiled(*samples), expected))) <= tolerance:
                raise ArithmeticError(f"its result is off by {error:.1e}")
            correct[choice] = compiled
        except Exception as failure:
            logger.debug("%s: tuning skips %s: %s", name, _record(choice, 0), failure)
    # Candidates are timed in alternation, since a GPU slows down as it warms up.
    rounds = [[microseconds(each, samples) for each in correct.values()] for _ in range(_ROUNDS)]
    best = None
    for choice, times in zip(correct, zip(*rounds, strict=True), strict=True):
        median = sorted(times)[_ROUNDS // 2]
        logger.debug("%s: tuning timed %s", name, _record(choice, median))
        if best is None or median < _MARGIN * best[1]:
            best = choice, median
    return best


def microseconds(compiled: Callable[..., Any], samples: Sequence[Any]) -> float:
    def burst(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            compiled(*samples)
        jax.block_until_ready(compiled(*samples))
        return (time.perf_counter() - start) / calls

    once = burst(1)
    return 1e6 * (once if once > _BURST_SECONDS else burst(round(_BURST_SECONDS / once)))


@jax.jit
def relative_error(actual: Any, expected: Any) -> Array:
    """Returns the largest relative L2 error among the arrays.

    It is not finite if only one side has an infinity or a NaN.
    """
    errors = []
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        if jnp.issubdtype(want.dtype, jax.dtypes.prng_key):
            got, want = map(jax.random.key_data, (got, want))
        got, want = (each.astype(jnp.promote_types(each.dtype, "float32")) for each in (got, want))
        alike = (got == want) | (jnp.isnan(got) & jnp.isnan(want))
        distance = (abs(jnp.where(alike, 0, got - want)) ** 2).sum()
        size = (abs(jnp.where(jnp.isfinite(want), want, 0)) ** 2).sum()
        errors.append(jnp.where(distance == 0, 0, jnp.sqrt(distance / size)))
    return jnp.stack(errors).max()


def _is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def _sample(seed: int, like: Any) -> Array:
    """Makes a random operand.

    Floats are small, to keep a recurrence stable. Integers are large, so that as sequence lengths
    they skip no step.
    """
    key = jax.random.key(seed)
    if jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
        return jax.random.split(jax.random.key(seed, dtype=like.dtype), like.shape)
    if like.dtype == bool:
        return jax.random.bernoulli(key, 0.5, like.shape)
    if jnp.issubdtype(like.dtype, jnp.integer):
        return jnp.iinfo(like.dtype).max - jax.random.randint(key, like.shape, 0, 9, like.dtype)
    scale = 0.7 * min(like.shape[-2:], default=1) ** -0.5
    return (scale * jax.random.normal(key, like.shape)).astype(like.dtype)
