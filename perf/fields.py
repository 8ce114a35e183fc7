"""Simulations on grids and among pairs, beside `lax.scan` at both unrolls and their floors."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import pallas_ops as po

from .case import Case, gradient_tolerance
from .corpus.registry import Problem
from .corpus.support import Draw
from .loops import gradients, on_host

TABLE = "Grids and pairs"
_TARGET = 2
_FLOPS_PER_SECOND, _BYTES_PER_SECOND = 67e12, 3.0e12  # an H100's, in float32 and in a copy

_VELOCITIES = np.array([(y, x) for y in (-1, 0, 1) for x in (-1, 0, 1)])
_WEIGHTS = np.float32([1, 4, 1, 4, 16, 4, 1, 4, 1]) / 36


def _periodic_laplacian(u: Array) -> Array:
    shifted = (jnp.roll(u, shift, axis) for axis in range(u.ndim) for shift in (1, -1))
    return functools.reduce(jnp.add, shifted) - 2 * u.ndim * u


def _wave(shape: tuple[int, ...], steps: int) -> Problem:
    """A wave through a medium that varies from place to place."""

    def run(scan, u, stiffness):
        def step(state, _):
            before, u = state
            return (u, 2 * u - before + stiffness * _periodic_laplacian(u)), None

        return scan(step, (u, u), length=steps)[0][1]

    draw = Draw()
    return run, (draw.normal(*shape), draw.uniform(0.1, 0.25, *shape))


def _heat(shape: tuple[int, ...], steps: int) -> Problem:
    """Diffusion between walls that stay at their temperatures."""
    inside = (slice(1, -1),) * len(shape)

    def run(scan, u):
        def step(u, _):
            sides = (slice(None, -2), slice(2, None))
            around = (
                u[*inside[:i], side, *inside[i + 1 :]] for i in range(u.ndim) for side in sides
            )
            change = functools.reduce(jnp.add, around) - 2 * u.ndim * u[inside]
            return u.at[inside].add(0.1 * change), None

        return scan(step, u, length=steps)[0]

    return run, (Draw().uniform(0, 1, *shape),)


def _gray_scott(shape: tuple[int, ...], steps: int) -> Problem:
    """Two chemicals that react and diffuse."""

    def run(scan, u, v):
        def step(state, _):
            u, v = state
            reaction = u * v * v
            u = u + 0.16 * _periodic_laplacian(u) - reaction + 0.035 * (1 - u)
            return (u, v + 0.08 * _periodic_laplacian(v) + reaction - 0.095 * v), None

        return scan(step, (u, v), length=steps)[0]

    draw = Draw()
    return run, (draw.uniform(0.4, 0.6, *shape), draw.uniform(0.2, 0.3, *shape))


def _lattice_boltzmann(shape: tuple[int, ...], steps: int) -> Problem:
    """A fluid of nine velocities, which bounces off a disc."""
    y, x = np.indices(shape)
    solid = np.hypot(y - shape[0] / 2, x - shape[1] / 4) < shape[0] / 8

    def run(scan, f):
        def step(f, _):
            density = f.sum(0)
            flow = [
                sum(int(c) * f[i] for i, c in enumerate(cs) if c) / density for cs in _VELOCITIES.T
            ]
            still, planes = 1 - 1.5 * (flow[0] ** 2 + flow[1] ** 2), []
            for i, (down, across) in enumerate(_VELOCITIES.tolist()):
                along = 3 * (down * flow[0] + across * flow[1])
                relaxed = f[i] + 1.2 * (
                    _WEIGHTS[i] * density * (still + along + along**2 / 2) - f[i]
                )
                planes.append(jnp.roll(jnp.where(solid, f[8 - i], relaxed), (down, across), (0, 1)))
            return jnp.stack(planes), None

        return scan(step, f, length=steps)[0]

    return run, (_WEIGHTS[:, None, None] * Draw().uniform(0.95, 1.05, 9, *shape),)


def _atoms(shape: tuple[int, ...], steps: int) -> Problem:
    """Lennard-Jones atoms in a periodic box, whose forces are the gradient of their energy."""
    count = shape[0]
    side = int(np.ceil(count ** (1 / 3)))
    box, others = 1.12 * side, ~np.eye(count, dtype=bool)

    def energy(x):
        apart = x[:, None] - x
        squares = jnp.where(others, ((apart - box * jnp.round(apart / box)) ** 2).sum(-1), 1)
        sixths = (1 / squares) ** 3
        return 2 * (sixths**2 - sixths).sum()

    def run(scan, x, v):
        def step(state, _):
            v = state[1] - 5e-4 * jax.grad(energy)(state[0])
            return (state[0] + 5e-4 * v, v), None

        return scan(step, (x, v), length=steps)[0]

    sites = 1.12 * np.indices((side,) * 3, np.float32).reshape(3, -1).T[:count]
    return run, (sites + Draw().normal(count, 3, scale=0.02), Draw(1).normal(count, 3, scale=0.3))


class _Simulation(NamedTuple):
    build: Callable[[tuple[int, ...], int], Problem]
    shape: tuple[int, ...]
    steps: int
    flops: int  # for each point or pair, at each step
    saved_bytes: int | None = None  # for each point and step, if its gradient is timed too


_SIMULATIONS = {
    "wave_128": _Simulation(_wave, (128, 128), 1000, 9),
    "wave_512": _Simulation(_wave, (512, 512), 1000, 9, 4),
    "wave_1024": _Simulation(_wave, (1024, 1024), 500, 9),
    "wave_2048": _Simulation(_wave, (2048, 2048), 200, 9),
    "heat_3d_64": _Simulation(_heat, (64, 64, 64), 500, 9),
    "heat_3d_128": _Simulation(_heat, (128, 128, 128), 200, 9),
    "gray_scott_256": _Simulation(_gray_scott, (256, 256), 1000, 23, 8),
    "lattice_boltzmann_256": _Simulation(_lattice_boltzmann, (256, 256), 1000, 130),
    "atoms_216": _Simulation(_atoms, (216, 216), 1000, 35),
}


def floor_microseconds(case: str) -> float:
    """The time of a case's arithmetic alone, or of writing and reading what its gradient saves."""
    name, *grad = case.split()
    _, shape, steps, flops, saved = _SIMULATIONS[name]
    seconds = flops / _FLOPS_PER_SECOND
    if grad and saved:
        seconds = max(2 * seconds, 2 * saved / _BYTES_PER_SECOND)
    return 1e6 * seconds * steps * int(np.prod(shape))


@functools.cache
def _builder(name: str) -> Callable[[bool], Problem]:
    build, shape, steps, *_ = _SIMULATIONS[name]
    return lambda small: build((9,) * len(shape), 3) if small else build(shape, steps)


def _case(name: str, small: bool, grad: bool) -> Case:
    def call(scan: Callable[..., Any], *args: Any) -> Any:
        run = on_host(_builder(name), small)[0]
        return (gradients(run) if grad else run)(scan, *args)

    def unrolled(unroll: int) -> Callable[..., Any]:
        return functools.partial(call, functools.partial(lax.scan, unroll=unroll))

    return Case(
        TABLE,
        f"{name}{' +grad' * grad}",
        lambda: on_host(_builder(name), small)[1],
        lambda *args, backend: call(functools.partial(po.scan, backend=backend), *args),
        unrolled(8),
        target=_TARGET,
        tolerance=gradient_tolerance("float32") if grad else 1e-2,
        rolled=unrolled(1),
    )


def cases(small: bool = False) -> list[Case]:
    return [
        _case(name, small, grad)
        for name, each in _SIMULATIONS.items()
        for grad in ((False, True) if each.saved_bytes else (False,))
    ]
