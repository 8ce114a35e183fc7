"""The repeated calls of a long step become an inner scan."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_ops as po
from pallas_ops._compiler.frontend.scan import repeats
from pallas_ops._compiler.lowering import choice
from tests.rows_support import (
    H0,
    XS,
    assert_matches,
    check,
    check_fused,
    compiled,
    fuse_on_triton,
    like,
    looped,
    plans,
    trained,
    untouched,
    with_rule,
)
from tests.support import launches, lower_for_cuda

TURNS = 5


@pytest.fixture
def short_limit(monkeypatch):
    monkeypatch.setattr(repeats, "LONG_STEP", 20)


def substep(h, x, rate=0.1):
    force = jax.nn.relu(jnp.sin(h) * x) - jnp.roll(h, 1, -1)
    return h + rate * jnp.tanh(force)


def chained(h, x):
    for _ in range(TURNS):
        h = substep(h, x)
    return h, h


def jitted(h, x):
    call = jax.jit(substep)
    for _ in range(TURNS):
        h = call(h, x)
    return h, h


def with_a_rate_for_each(h, x):
    for turn in range(TURNS):
        h = substep(h, x, 0.1 + turn / 100)
    return h, h


def with_an_input_for_each(h, x):
    for part in [jnp.cos(x), jnp.exp(x), x, abs(x), -x]:
        h = substep(h, part)
    return h, h


def keeping_every_state(h, x):
    states = [h]
    for _ in range(TURNS):
        states.append(substep(states[-1], x))
    return states[-1], states[2] * states[3]


def keeping_a_last_value(h, x):
    for _ in range(TURNS):
        seen = jnp.cos(h)
        h = substep(h, seen * x)
    return h, seen


def with_two_states_that_start_alike(h, x):
    other = h
    for _ in range(TURNS):
        h, other = substep(h, x) - other, jnp.cos(other + h)
    return h, other


def with_a_table_in_each(h, x):
    call = jax.jit(lambda h: substep(h, x) * np.linspace(0.9, 1, h.shape[-1], dtype="f"))
    for _ in range(TURNS):
        h = call(h)
    return h, h


def with_keys(h, x):
    key = jax.random.key(1)
    for _ in range(TURNS):
        key, own = jax.random.split(key)
        h = substep(h, x + jax.random.uniform(own))
    return h, jax.random.uniform(own)


STEPS = [
    chained,
    jitted,
    with_a_rate_for_each,
    with_an_input_for_each,
    keeping_every_state,
    keeping_a_last_value,
    with_two_states_that_start_alike,
    with_a_table_in_each,
    with_keys,
]


def rolled_lengths(step):
    """Rolls a step, checks its values, and returns the lengths of its scans."""
    jaxpr = repeats.rerolled(jax.make_jaxpr(step)(H0, XS[0]))
    actual = jax.extend.core.jaxpr_as_fun(jaxpr)(H0, XS[0])
    assert_matches(actual, list(step(H0, XS[0])))
    return [eqn.params["length"] for eqn in jaxpr.eqns if eqn.primitive.name == "scan"]


@pytest.mark.parametrize("step", STEPS)
def test_repeats_are_rolled_and_differentiated(step, short_limit):
    assert rolled_lengths(step)[0] == TURNS
    check(trained(looped(step)), H0, XS[:4], kernels=2)


def test_fuse_rolls_the_body_of_a_while_loop(short_limit):
    def run(h):
        return lax.while_loop(
            lambda it: it[0] < 3, lambda it: (it[0] + 1, chained(it[1], 1)[0]), (0, h)
        )

    check_fused(lambda fuse, h: fuse(run)(h), H0, kernels=1)


@pytest.mark.parametrize("step", [with_a_table_in_each, keeping_a_last_value])
def test_a_rolled_step_may_still_be_left_to_xla(step, short_limit, kernels_win, monkeypatch):
    monkeypatch.setattr(choice, "xla_is_faster", lambda *_: True)
    function = trained(lambda fuse, *args: fuse(functools.partial(lax.scan, step))(*args))
    program = compiled(function, po.fuse, H0, XS)
    assert not launches(program, "triton")
    assert_matches(program(H0, XS), compiled(function, untouched, H0, XS)(H0, XS))


def test_turns_that_read_further_back_stay_as_written(short_limit):
    def step(h, x):
        states = [h, x, -x]
        for _ in range(TURNS):
            states.append(substep(states[-1], states[-3]))
        return states[-1], h

    assert rolled_lengths(step) == []


def test_calls_that_differ_only_in_their_rules_stay_apart(short_limit):
    def step(h, x):
        for turn in range(TURNS):
            h = substep(with_rule(lambda _, g, turn=turn: g * (1 + turn))(h), x)
        return h, h

    assert rolled_lengths(step) == []
    check(trained(looped(step)), H0, XS[:2], kernels=2, tolerance=1e-4)


def test_a_short_step_stays_as_written():
    assert rolled_lengths(functools.partial(chained)) == []


def test_a_step_of_25_000_equations_gets_a_short_kernel():
    @jax.jit
    def frame(h):
        for scale in np.linspace(0.5, 1, 125).tolist():
            h = h - (h * scale).mean() ** int(1 + 3 * scale)
        return h - h.mean()

    def step(h, _):
        for _ in range(50):
            h = frame(h)
        return h, None

    run = lambda h: lax.scan(step, h, None, 100)[0]
    assert [record.backend for record in po.explain(run)(like(64))] == ["triton"]
    with plans() as launched:
        lower_for_cuda(fuse_on_triton(run), like(64))
    (plan,) = launched
    assert plan.scalars < 10_000
