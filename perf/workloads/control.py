"""Planning and policy learning for a quadrotor."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..corpus.registry import Problem
from ..corpus.support import Draw
from .networks import layers, mlp
from .registry import fused, workload


def _quadrotor(x: Array, u: Array, dt: float = 0.02) -> Array:
    """Twelve states (position, Euler angles, and their rates), and thrust and three torques."""
    inertia = jnp.array([0.02, 0.02, 0.04])

    def rates(x):
        (sr, sp, sy), (cr, cp, cy), spin = jnp.sin(x[3:6]), jnp.cos(x[3:6]), x[9:]
        up = jnp.array([cr * sp * cy + sr * sy, cr * sp * sy - sr * cy, cr * cp])
        turn = (
            jnp.array([[1, sr * sp / cp, cr * sp / cp], [0, cr, -sr], [0, sr / cp, cr / cp]]) @ spin
        )
        push = (9.81 + u[0]) * up - jnp.array([0, 0, 9.81]) - 0.1 * x[6:9]
        twist = (0.02 * u[1:] - jnp.cross(spin, inertia * spin)) / inertia - 2 * spin
        return jnp.concatenate([x[6:9], turn, push, twist])

    return x + dt * rates(x + dt / 2 * rates(x))


def _effort(x: Array, u: Array) -> Array:
    return (x[:3] ** 2).sum() + 0.1 * (x[3:] ** 2).sum() + 0.01 * (u**2).sum()


@workload(has_gradients=False, is_loose=True)
def mppi_quadrotor(small: bool) -> Problem:
    """MPPI in closed loop: every control step rolls out thousands of noisy plans to average."""
    N, T, K = (2, 4, 4) if small else (50, 50, 4096)
    d = Draw()

    def cost(x, plan):
        return lax.scan(lambda x, u: (_quadrotor(x, u), _effort(x, u)), x, plan)[1].sum()

    def control(carry, key):
        x, plan = carry
        tries = (plan + 0.5 * jax.random.normal(key, (K, T, 4))).clip(-3, 3)
        plan = jnp.einsum("k,ktu->tu", jax.nn.softmax(-jax.vmap(cost, (None, 0))(x, tries)), tries)
        return (_quadrotor(x, plan[0]), jnp.roll(plan, -1, 0)), x

    def f(x):
        return lax.scan(control, (x, jnp.zeros((T, 4))), jax.random.split(jax.random.key(0), N))[1]

    return fused(f), (d.normal(12, scale=0.2),)


@workload(has_gradients=False, is_loose=True)
def ilqr_quadrotor(small: bool) -> Problem:
    """iLQR on a batch of starts: each iteration has a Riccati pass and a line search."""
    N, T, B = (1, 3, 2) if small else (10, 100, 64)
    d, sizes = Draw(), 0.5 ** jnp.arange(2 if small else 8)

    def riccati(value, now):
        (v, V), (A, Bm, q, r, Q, R) = value, now
        Quu, Qux, qu = R + Bm.T @ V @ Bm + 1e-3 * jnp.eye(4), Bm.T @ V @ A, r + Bm.T @ v
        factor = jax.scipy.linalg.cho_factor(Quu)
        K, k = -jax.scipy.linalg.cho_solve(factor, Qux), -jax.scipy.linalg.cho_solve(factor, qu)
        V = Q + A.T @ V @ A + Qux.T @ K
        return (q + A.T @ v + Qux.T @ k, (V + V.T) / 2), (K, k)

    def solve(x0):
        def follow(size, xs, us, Ks, ks):
            def move(x, now):
                u = now[1] + size * now[3] + now[2] @ (x - now[0])
                return _quadrotor(x, u), (x, u, _effort(x, u))

            xs, us, costs = lax.scan(move, x0, (xs, us, Ks, ks))[1]
            return xs, us, jnp.nan_to_num(costs.sum(), nan=1e30)

        def improve(path, _):
            parts = (jax.jacfwd(_quadrotor, (0, 1)), jax.grad(_effort, (0, 1)))
            local = [each for part in parts for each in jax.vmap(part)(*path)]
            local += [jax.vmap(jax.hessian(_effort, i))(*path) for i in (0, 1)]
            gains = lax.scan(riccati, (jnp.zeros(12), jnp.eye(12)), tuple(local), reverse=True)[1]
            xs, us, costs = jax.vmap(lambda size: follow(size, *path, *gains))(sizes)
            return (xs[costs.argmin()], us[costs.argmin()]), costs.min()

        rest = jnp.zeros((T, 12)), jnp.zeros((T, 4)), jnp.zeros((T, 4, 12)), jnp.zeros((T, 4))
        return lax.scan(improve, follow(0.0, *rest)[:2], None, N)

    return fused(jax.vmap(solve)), (d.normal(B, 12, scale=0.1),)


@workload()
def quadrotor_bptt(small: bool) -> Problem:
    """A policy learned through a quadrotor's physics, with four substeps and a checkpoint."""
    T, B, H = (3, 2, 16) if small else (100, 256, 128)
    d = Draw()

    def f(params, starts):
        @jax.checkpoint
        def act(x, _):
            u = jnp.tanh(mlp(params, x))
            return lax.fori_loop(0, 4, lambda _, x: _quadrotor(x, u, 0.005), x), _effort(x, u)

        return jax.vmap(lambda x: lax.scan(act, x, None, T)[1].mean())(starts)

    return fused(f), (layers(d, 12, H, H, 4, gain=0.1), d.normal(B, 12, scale=0.1))
