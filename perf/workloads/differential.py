"""Differential equations, solved by diffrax and odeint."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.ode import odeint

from ..corpus.registry import Problem
from ..corpus.support import Draw
from .registry import fused, workload


def predator_prey(t: Array, y: Array, p: Array) -> Array:
    return jnp.stack([y[0] * (p[0] - p[1] * y[1]), y[1] * (p[2] * y[0] - p[3])])


@workload(needs=["diffrax"])
def diffrax_tsit5_ensemble(small: bool) -> Problem:
    """A parameter sweep: Tsit5 with a PID controller and SaveAt(ts), and the default adjoint."""
    import diffrax as dx

    B, ts = (3, jnp.linspace(0, 1, 3)) if small else (4096, jnp.linspace(0, 10, 50))
    d = Draw()

    def solve(y0, p):
        control = dx.PIDController(rtol=1e-5, atol=1e-5)
        term, saveat = dx.ODETerm(predator_prey), dx.SaveAt(ts=ts)
        return dx.diffeqsolve(
            term, dx.Tsit5(), 0.0, ts[-1], 0.1, y0, p, saveat=saveat, stepsize_controller=control
        ).ys

    return fused(jax.vmap(solve)), (d.uniform(0.8, 1.2, B, 2), d.uniform(0.8, 1.5, B, 4))


@workload(needs=["diffrax"])
def diffrax_sde_heun(small: bool) -> Problem:
    """Paths of a double-well SDE: Heun at a constant step, with a VirtualBrownianTree for each."""
    import diffrax as dx

    B, t1, tol = (3, 0.04, 4e-3) if small else (4096, 3.0, 1e-3)
    d, keys = Draw(), jax.random.split(jax.random.key(0), B)

    def path(key, y0, p):
        noise = dx.VirtualBrownianTree(0.0, t1, tol, (), key)
        drift, spread = (lambda t, y, p: p[0] * y - y**3), (lambda t, y, p: 0.3 * p[1])
        terms = dx.MultiTerm(dx.ODETerm(drift), dx.ControlTerm(spread, noise))
        return dx.diffeqsolve(terms, dx.Heun(), 0.0, t1, 0.01, y0, p).ys

    return (lambda fuse, *a: fuse(jax.vmap(path, (0, 0, None)))(keys, *a)), (
        d.normal(B),
        d.uniform(0.8, 1.2, 2),
    )


@workload(needs=["diffrax"], has_gradients=False)
def diffrax_stiff_robertson(small: bool) -> Problem:
    """Robertson's stiff kinetics for many rate constants, by Kvaerno5 and its Newton solves."""
    import diffrax as dx

    B, t1 = (2, 0.01) if small else (1024, 40.0)

    def field(t, y, k):
        a, b, c = 0.04 * k[0] * y[0], 3e7 * k[1] * y[1] ** 2, 1e4 * k[2] * y[1] * y[2]
        return jnp.stack([c - a, a - b - c, b])

    def solve(k):
        control, y0 = dx.PIDController(rtol=1e-4, atol=1e-6), jnp.array([1.0, 0.0, 0.0])
        return dx.diffeqsolve(
            dx.ODETerm(field), dx.Kvaerno5(), 0.0, t1, 2e-4, y0, k, stepsize_controller=control
        ).ys

    return fused(jax.vmap(solve)), (Draw().uniform(0.8, 1.2, B, 3),)


@workload(needs=["diffrax"])
def diffrax_neural_ode(small: bool) -> Problem:
    """A neural ODE on a batch of trajectories: an Equinox MLP as the field, adaptive Tsit5."""
    import diffrax as dx
    import equinox as eqx

    B, H, ts = (3, 8, jnp.linspace(0, 1, 3)) if small else (32, 64, jnp.linspace(0, 10, 100))
    params, rest = eqx.partition(
        eqx.nn.MLP(2, 2, H, 2, jax.nn.softplus, jnp.tanh, key=jax.random.key(0)), eqx.is_array
    )

    def solve(params, y0):
        net = eqx.combine(params, rest)
        term, control = dx.ODETerm(lambda t, y, _: net(y)), dx.PIDController(rtol=1e-3, atol=1e-6)
        return dx.diffeqsolve(
            term,
            dx.Tsit5(),
            ts[0],
            ts[-1],
            ts[1] - ts[0],
            y0,
            stepsize_controller=control,
            saveat=dx.SaveAt(ts=ts),
        ).ys

    return fused(jax.vmap(solve, (None, 0))), (params, Draw().normal(B, 2))


@workload(is_loose=True)
def odeint_regions(small: bool) -> Problem:
    """Compartments of 50 regions, coupled by a matrix, through odeint."""
    R, times, d = (3, jnp.arange(3.0), Draw()) if small else (50, jnp.arange(90.0), Draw())

    def field(y, t, rates, mixing):
        s, e, i, _ = y
        new = rates[0] * s * (mixing @ i)
        return jnp.stack([-new, new - rates[1] * e, rates[1] * e - rates[2] * i, rates[2] * i])

    def f(rates, mixing, seeds):
        start = jnp.stack([1 - seeds, 0 * seeds, seeds, 0 * seeds])
        return odeint(field, start, times, rates, mixing, rtol=1e-3, atol=1e-6)

    return fused(f), (
        jnp.array([0.4, 0.3, 0.15]),
        jax.nn.softmax(d.normal(R, R), 1),
        d.uniform(0, 0.01, R),
    )
