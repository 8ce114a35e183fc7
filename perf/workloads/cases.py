"""The workloads as cases, forward and with gradients, beside each function as it stands."""

import functools
from collections.abc import Callable
from typing import Any

import pallas_ops as po

from ..case import Case, gradient_tolerance
from ..loops import gradients, on_host
from .registry import WORKLOADS

WORKLOADS_TABLE = "Workloads"

# The long series have none here, since theirs are against a CPU.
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
}

# The solvers and samplers whose loop is a `while`. The flags crash XLA on odeint's gradient.
_WITH_FLAGS = {
    "diffrax_tsit5_ensemble",
    "diffrax_tsit5_ensemble +grad",
    "diffrax_sde_heun",
    "diffrax_sde_heun +grad",
    "diffrax_stiff_robertson",
    "diffrax_neural_ode",
    "diffrax_neural_ode +grad",
    "optimistix_curve_fits",
    "numpyro_nuts_schools",
    "numpyro_nuts_logistic",
    "gamma_draws",
    "odeint_regions",
}

# These keep so few draws that a difference in rounding alone can move a norm by 10 to 20%.
_LOOSE_FACTORS = {"numpyro_nuts_schools": 1.3, "numpyro_mcmc_run": 1.6}

# The cases that take longest to compile, with roughly the slowest first.
_SLOWEST = [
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


def _case(name: str, small: bool, grad: bool) -> Case:
    workload, title = WORKLOADS[name], f"{name}{' +grad' * grad}"

    def call(fuse: Callable[..., Any], *args: Any) -> Any:
        run = on_host(workload.build, small)[0]
        return (gradients(run) if grad else run)(fuse, *args)

    def ours(*args: Any, backend: str) -> Any:
        return call(functools.partial(po.fuse, backend=backend), *args)

    return Case(
        WORKLOADS_TABLE,
        title,
        lambda: on_host(workload.build, small)[1],
        ours,
        None,
        target=_TARGETS.get(title),
        tolerance=gradient_tolerance("float32") if grad else 1e-2,
        rolled=functools.partial(call, lambda f: f),
        loose=workload.is_loose,
        alternatives=("forced", "flags") if title in _WITH_FLAGS else ("forced",),
        loose_factor=_LOOSE_FACTORS.get(title),
        needs=workload.needs,
        compile_rank=len(_SLOWEST) - _SLOWEST.index(title) if title in _SLOWEST else 0,
    )


def cases(small: bool = False) -> list[Case]:
    return [
        _case(name, small, grad)
        for name, workload in WORKLOADS.items()
        for grad in ((False, True) if workload.has_gradients else (False,))
    ]
