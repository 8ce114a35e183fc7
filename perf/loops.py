"""The corpus's loops, forward and with gradients, beside `lax.scan` at both unrolls."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import pallas_ops as po

from . import corpus
from .case import Case, gradient_tolerance
from .corpus.registry import Problem
from .specialists import SPECIALISTS

# By table and case: the target forward, then with gradients. One target means forward only.
TARGETS: dict[str, dict[str, tuple[float | None, ...]]] = {
    "Loops with small states, or that split": {
        "gae": (3, 4),
        "kalman_filter": (100, 50),
        "lorenz63_rk4": (10, 35),
        "lfilter": (15, 40),
        "garch": (6, 10),
        "hodgkin_huxley": (6, 5),
        "heston_paths": (2.2, 10),
        "lru_complex": (4, 8),
        "mamba_selective": (3, 10),
        "neural_sde_key": (5, 6),
        "stacked_lstm": (3.5, 4),
        "snn_recurrent_alif": (4, 6),
        "linear_attention": (None,),
    },
    "Loops with a warp or block for each row": {
        "hmm_forward": (10, 10),
        "viterbi": (5, 3),
        "ctc_forward": (3, 6),
        "deltanet": (5, 3.5),
        "cartpole_policy": (4, 5),
        "crf_forward": (3, 3),
        "soft_alignment": (3, 3),
        "lorenz96_stencil": (3, 3),
        "burgers_stencil": (3, 3),
    },
    "Loops over cells with weights": {
        "slstm": (4, 6),
        "layernorm_lstm": (3.5, 5),
        "lstm_projection": (3, 4),
        "neural_ode_rk4": (4, 5),
        "low_rank_rnn": (8, 8),
        "greedy_decode": (3, 3),
        "cfc": (5.5, 6.5),
        "rl_gru_resets": (4, 7),
        "eqx_gru_classifier": (9, 8),
        "mlp_dynamics": (2.5, 2.5),
        "softmax_memory": (2.5, 2.5),
        "block_gru": (2.5, 2.5),
        "neural_cde": (2.5, 2.5),
        "sampled_decode": (2.5, 2.5),
        "deep_kalman": (2.5, 2.5),
    },
    "Loops inside libraries": {
        "linen_bidirectional": (8, 8),
        "optax_ctc": (15, 12),
        "odeint_ensemble": (40, 10),
        "fori_newton": (50,),
    },
    "Loops with wide states": {
        "echo_state": (1.2, 2.3),  # Its one row is multiplied in true float32, as in XLA.
        "dreamer_rssm": (1, 1),
    },
}
_IN_BFLOAT16 = {"lstm_projection", "dreamer_rssm"}


def mean_squares(results: Any) -> jax.Array:
    floats = [each for each in jax.tree.leaves(results) if jnp.issubdtype(each.dtype, jnp.floating)]
    return sum(
        jnp.mean(each.astype(jnp.promote_types(each.dtype, "float32")) ** 2) for each in floats
    )


def gradients(run: Callable[..., Any]) -> Callable[..., Any]:
    """From a case's `run`, one that gives every argument's gradient of its `mean_squares`."""
    return lambda scan, *args: jax.grad(lambda args: mean_squares(run(scan, *args)))(args)


@functools.cache
def on_host(build: Callable[[bool], Problem], small: bool) -> Problem:
    """The arguments wait on the host, so that only the case being timed fills the GPU."""
    with jax.core.eval_context():
        run, args = build(small)
    return run, jax.device_get(args)


def _problem(name: str, small: bool) -> Problem:
    return on_host((corpus.CASES | corpus.LIBRARIES)[name], small)


def _case(table: str, name: str, small: bool, grad: bool, target: float | None) -> Case:
    def call(scan: Callable[..., Any], *args: Any) -> Any:
        run = _problem(name, small)[0]
        return (gradients(run) if grad else run)(scan, *args)

    def ours(*args: Any, backend: str) -> Any:
        return call(functools.partial(po.fuse if is_library else po.scan, backend=backend), *args)

    def around(*args: Any, backend: str) -> Any:
        return po.fuse(as_written, backend=backend)(*args)

    def unrolled(unroll: int) -> Callable[..., Any]:
        return functools.partial(call, functools.partial(jax.lax.scan, unroll=unroll))

    def in_float32(*args: Any) -> Any:
        """`lax.scan` sums a bfloat16 weight's gradient in bfloat16, and is far off."""
        run = functools.partial(_problem(name, small)[0], half=jnp.float32)
        return gradients(run)(jax.lax.scan, *args)

    is_library = name in corpus.LIBRARIES
    as_written = functools.partial(call, lambda f: f) if is_library else unrolled(1)
    dtype = "bfloat16" if name in _IN_BFLOAT16 else "float32"
    return Case(
        table,
        f"{name}{' +grad' * grad}",
        lambda: _problem(name, small)[1],
        ours,
        None if is_library else unrolled(8),
        target=target,
        tolerance=gradient_tolerance(dtype) if grad or name in _IN_BFLOAT16 else 1e-2,
        rolled=as_written,
        oracle=in_float32 if grad and name == "lstm_projection" else None,
        around=around if grad else None,
        specialist=functools.partial(SPECIALISTS[name].prepare, grad)
        if name in SPECIALISTS
        else None,
        loose=name in corpus.DISCRETE | corpus.CHAOTIC,
    )


def cases(small: bool = False) -> list[Case]:
    return [
        _case(table, name, small, bool(grad), target)
        for table, names in TARGETS.items()
        for name, targets in names.items()
        for grad, target in enumerate(targets)
    ]
