"""The workloads as cases, forward and with gradients, beside each function as it stands."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pallas_ops as po

from ..case import Case, gradient_tolerance
from ..loops import gradients, on_host
from . import series
from .registry import WORKLOADS, Build

WORKLOADS_TABLE = "Workloads"
SERIES_TABLE = "Workloads of one long series"
LENGTHS_TABLE = "Workloads by length"

SERIES = {name for name, each in WORKLOADS.items() if each.build.__module__ == series.__name__}
# A CPU takes over ten seconds for a million steps of the Kalman filter.
_LENGTHS = {
    "garch_long": (1_000, 3_000, 10_000, 30_000, 100_000, 1_000_000),
    "kalman_long": (1_000, 10_000, 100_000),
}
# Beyond this length, plain JAX takes seconds on a GPU.
_LONGEST_ON_GPU = 10_000

_TARGETS = {
    "diffrax_tsit5_ensemble": 70,
    "diffrax_tsit5_ensemble +grad": 30,
    "diffrax_sde_heun": 35,
    "diffrax_sde_heun +grad": 20,
    "diffrax_stiff_robertson": 200,
    "diffrax_neural_ode": 150,
    "diffrax_neural_ode +grad": 25,
    "optimistix_curve_fits": 10,
    "numpyro_nuts_schools": 60,
    "numpyro_nuts_logistic": 40,
    "blackjax_hmc": 7,
    "gamma_draws": 4,
    "odeint_regions": 20,
    "odeint_regions +grad": 10,
    "quadrotor_bptt": 5,
    "quadrotor_bptt +grad": 5,
    "gru_with_progress": 6,
    "gru_with_progress +grad": 6,
    "reservoir_map": 100,
    "reservoir_map +grad": 100,
    "particle_filter": 25,
    "rare_refresh": 30,
    "xminigrid_rollout": 8,
    "mctx_gumbel": 5,
    "mjx_cartpole": 10,
    "wave_2d": 12,
    "wave_2d +grad": 10,
    "scipy_cg_poisson": 4,
    "ott_sinkhorn": 3,
    "ott_sinkhorn +grad": 3,
    "pinn_adam": 5,
    "ppo_whole": 8,
    "ttt_linear": 4,
    "ttt_linear +grad": 4,
    "numpyro_svi": 6,
    # These are against the host's CPU.
    "garch_long": 15,
    "garch_long +grad": 15,
    "biquad_clip": 30,
    "biquad_clip +grad": 25,
    "compressor_clip": 15,
    "compressor_clip +grad": 15,
    "kalman_long": 600,
    "kalman_long +grad": 600,
    "oscillator_long": 20,
    "oscillator_long +grad": 20,
    "tinygp_quasisep": 25,
    "tinygp_quasisep +grad": 60,
    "chaos_long": 1.05,
}

# The solvers and samplers whose loop is a `while`. The flags crash XLA on NUTS, and on odeint's
# gradient.
_WITH_FLAGS = {
    "diffrax_tsit5_ensemble",
    "diffrax_tsit5_ensemble +grad",
    "diffrax_sde_heun",
    "diffrax_sde_heun +grad",
    "diffrax_stiff_robertson",
    "diffrax_neural_ode",
    "diffrax_neural_ode +grad",
    "optimistix_curve_fits",
    "gamma_draws",
    "odeint_regions",
}

# These keep so few draws that a difference in rounding alone can move a norm by 10 to 20%.
_LOOSE_FACTORS = {
    "numpyro_nuts_schools": 1.3,
    "numpyro_nuts_many_data": 1.3,
    "numpyro_mcmc_run": 1.6,
}
# In plain JAX too, weights that differ as TF32 rounds change some action, and so a bias by 60%.
_LOOSE_FACTORS["ppo_whole"] = 1.6

# The cases that take longest to compile, with roughly the slowest first.
_SLOWEST = [
    "mjx_hopper",
    "numpyro_nuts_many_data",
    "transformer_decode",
    "diffrax_tsit5_ensemble +grad",
    "diffrax_neural_ode +grad",
    "mjx_cartpole",
    "xminigrid_rollout",
    "diffrax_stiff_robertson",
    "numpyro_nuts_schools",
    "numpyro_nuts_logistic",
    "ppo_whole",
    "diffrax_sde_heun +grad",
    "mctx_gumbel",
    "ilqr_quadrotor",
    "numpyro_mcmc_run",
    "quadrotor_bptt +grad",
    "ttt_linear +grad",
    "pinn_adam",
    "diffrax_neural_ode",
    "diffrax_sde_heun",
    "diffrax_tsit5_ensemble",
    "gymnax_cartpole",
    "blackjax_hmc",
]


def _case(name: str, build: Build, small: bool, grad: bool) -> Case:
    workload, title = WORKLOADS[name], f"{name}{' +grad' * grad}"
    alternatives = ["forced", *["flags"] * (title in _WITH_FLAGS), *["gpu"] * (name in SERIES)]

    def call(fuse: Callable[..., Any], *args: Any) -> Any:
        run = on_host(build, small)[0]
        return (gradients(run) if grad else run)(fuse, *args)

    def ours(*args: Any, backend: str) -> Any:
        return call(functools.partial(po.fuse, backend=backend), *args)

    return Case(
        SERIES_TABLE if name in SERIES else WORKLOADS_TABLE,
        title,
        lambda: on_host(build, small)[1],
        ours,
        None,
        target=_TARGETS.get(title),
        tolerance=gradient_tolerance("float32") if grad else 1e-2,
        rolled=functools.partial(call, lambda f: f),
        loose=workload.is_loose,
        alternatives=tuple(alternatives),
        has_cpu_peer=name in SERIES,
        loose_factor=_LOOSE_FACTORS.get(title),
        needs=workload.needs,
        compile_rank=len(_SLOWEST) - _SLOWEST.index(title) if title in _SLOWEST else 0,
    )


def _at_length(name: str, length: int, small: bool) -> Case:
    case = _case(name, functools.partial(WORKLOADS[name].build, length=length), small, grad=False)
    return replace(
        case,
        table=LENGTHS_TABLE,
        name=f"{name} {length:,} steps",
        target=None,
        alternatives=("gpu",) if length <= _LONGEST_ON_GPU else (),
    )


def cases(small: bool = False) -> list[Case]:
    whole = [
        _case(name, workload.build, small, grad)
        for name, workload in WORKLOADS.items()
        for grad in ((False, True) if workload.has_gradients else (False,))
    ]
    return [
        *sorted(whole, key=lambda case: case.has_cpu_peer),
        *(_at_length(name, each, small) for name, lengths in _LENGTHS.items() for each in lengths),
    ]
