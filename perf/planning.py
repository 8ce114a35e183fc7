"""Shows how planning grows with a program: `python -m perf.planning`. It needs no GPU.

Each kind of program is planned by `po.explain` at some size and at ten times that.
"""

import cProfile
import functools
import pstats
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import pallas_ops as po

type Program = tuple[Callable[..., Any], tuple[Any, ...]]  # a function and its arguments' types

GROWTH = 10
_STEPS, _ROWS = 1000, 128


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _factors(count: int) -> list[float]:
    """They all differ, so that no part of a program can take another's plan."""
    return np.random.default_rng(count).uniform(0.5, 1, count).tolist()


def _over_time(step: Callable[[Any, Array], Any], state: Any, *x_shape: int) -> Program:
    def run(state: Any, xs: Array) -> Any:
        return lax.scan(lambda state, x: (step(state, x), None), state, xs)[0]

    return run, (state, _floats(_STEPS, *x_shape))


def equations(count: int) -> Program:
    def step(h: Array, x: Array) -> Array:
        return functools.reduce(lambda h, a: lax.abs(h) * a + x, _factors(count // 3), h)

    return _over_time(step, _floats(_ROWS), _ROWS)


def equations_with_gradients(count: int) -> Program:
    run, types = equations(count)
    return jax.grad(lambda *args: po.fuse(run)(*args).sum(), (0, 1)), types


def carries(count: int) -> Program:
    """Each reads the next, in a ring."""

    def step(state: list[Array], x: Array) -> list[Array]:
        return [lax.abs(a) * b + x for a, b in zip(state, [*state[1:], state[0]], strict=True)]

    return _over_time(step, [_floats(_ROWS)] * count, _ROWS)


def arrays_under_adam(count: int) -> Program:
    """They are independent, and too many for one kernel."""

    def update(x: Array, p: Array, m: Array, v: Array) -> tuple[Array, ...]:
        gradient = (p - x) * jnp.sum(p * p)
        m, v = 0.9 * m + 0.1 * gradient, 0.99 * v + 0.01 * gradient**2
        return p - 0.01 * m / (jnp.sqrt(v) + 1e-8), m, v

    state = [(_floats(20 + i, 9),) * 3 for i in range(count)]
    return _over_time(lambda state, x: [update(x, *each) for each in state], state)


def _repeated(body: Callable[[Array], Array], factor: float, h: Array) -> Array:
    return lax.fori_loop(0, 60, lambda _, h: body(h) * factor, h)


def nesting(depth: int) -> Program:
    body: Callable[[Array], Array] = jnp.cos
    for factor in _factors(depth - 1):
        body = functools.partial(_repeated, body, factor)
    return _over_time(lambda h, x: body(h) + x, _floats(_ROWS), _ROWS)


def loops_in_a_step(count: int) -> Program:
    def step(h: Array, x: Array) -> Array:
        return functools.reduce(lambda h, a: _repeated(jnp.cos, a, h + x), _factors(count), h)

    return _over_time(step, _floats(_ROWS), _ROWS)


def loops_in_turn(count: int) -> Program:
    def run(xs: Array) -> Array:
        for factor in _factors(count):
            xs = lax.scan(lambda h, x, a=factor: (jnp.cos(h) * a + x,) * 2, xs[0], xs)[1]
        return xs

    return run, (_floats(_STEPS, _ROWS),)


def products(count: int) -> Program:
    def run(weights: list[Array], h: Array, xs: Array) -> Array:
        def step(h: Array, x: Array) -> tuple[Array, None]:
            return functools.reduce(lambda h, w: jnp.tanh(h @ w + x), weights, h), None

        return lax.scan(step, h, xs)[0]

    return run, ([_floats(32, 32)] * count, _floats(_ROWS, 32), _floats(_STEPS, _ROWS, 32))


# Each with its smaller size.
PROGRAMS: dict[str, tuple[Callable[[int], Program], int]] = {
    "Equations": (equations, 1500),
    "Equations, with gradients": (equations_with_gradients, 60),
    "Carries": (carries, 20),
    "Arrays under Adam": (arrays_under_adam, 12),
    "Depth of nesting": (nesting, 3),
    "Loops in a step": (loops_in_a_step, 3),
    "Loops in turn": (loops_in_turn, 5),
    "Products by weights": (products, 2),
}


class Work(NamedTuple):
    amount: float
    is_fused: bool


def _plan(program: Program) -> bool:
    function, types = program
    return all(loop.backend != "reference" for loop in po.explain(function)(*types))


def seconds(program: Program) -> Work:
    start = time.process_time()
    is_fused = _plan(program)
    return Work(time.process_time() - start, is_fused)


def calls(program: Program) -> Work:
    """Counts the calls of functions, which do not vary with the machine or its load."""
    with cProfile.Profile() as profile:
        is_fused = _plan(program)
    return Work(pstats.Stats(profile).total_calls, is_fused)


def main() -> None:
    print("| What grows | Sizes | Seconds | Ratio | In kernels |\n|---|--:|--:|--:|---|")
    for name, (build, size) in PROGRAMS.items():
        _plan(build(2 * size))  # The first of a kind also pays for imports.
        small, large = (seconds(build(each)) for each in (size, GROWTH * size))
        fused = " / ".join("yes" if each.is_fused else "no" for each in (small, large))
        print(
            f"| {name} | {size:,} / {GROWTH * size:,} | {small.amount:.2f} / {large.amount:.2f} "
            f"| {large.amount / small.amount:.1f} | {fused} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
