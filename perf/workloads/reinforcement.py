"""Reinforcement learning: rollouts, training and search."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..corpus.registry import Problem
from ..corpus.support import Draw
from .networks import Layers, layers, mlp
from .registry import fused, workload


def pick(logits: Array, action: Array) -> Array:
    return jnp.take_along_axis(jax.nn.log_softmax(logits), action[..., None], -1)[..., 0]


def _gym(name: str, count: int) -> tuple[Callable[..., Any], Callable[..., Any], int, int]:
    import gymnax
    from gymnax.wrappers.purerl import FlattenObservationWrapper, LogWrapper

    env, settings = gymnax.make(name)
    env = LogWrapper(FlattenObservationWrapper(env))

    def reset(key):
        return jax.vmap(env.reset, (0, None))(jax.random.split(key, count), settings)

    def step(key, state, action):
        keys = jax.random.split(key, count)
        obs, state, reward, ended, cut, _ = jax.vmap(env.step, (0, 0, 0, None))(
            keys, state, action, settings
        )
        return obs, state, reward, ended | cut

    return reset, step, env.observation_space(settings).shape[0], env.action_space(settings).n


def _collect(
    step: Callable[..., Any], params: dict[str, Layers], carry: tuple, length: int
) -> tuple:
    def act(carry, _):
        obs, state, key = carry
        key, k_act, k_env = jax.random.split(key, 3)
        logits, value = mlp(params["actor"], obs), mlp(params["critic"], obs)[:, 0]
        action = jax.random.categorical(k_act, logits)
        after, state, reward, done = step(k_env, state, action)
        seen = {
            "obs": obs,
            "action": action,
            "logp": pick(logits, action),
            "value": value,
            "reward": reward,
            "done": done,
        }
        return (after, state, key), seen

    return lax.scan(act, carry, None, length)


def _rollout(name: str, T: int, B: int, H: int) -> Problem:
    reset, step, S, A = _gym(name, B)
    d = Draw()

    def f(params):
        _, seen = _collect(step, params, (*reset(jax.random.key(0)), jax.random.key(1)), T)
        return seen

    return fused(f), ({"actor": layers(d, S, H, H, A), "critic": layers(d, S, H, H, 1)},)


@workload(needs=["gymnax"], has_gradients=False, is_loose=True)
def gymnax_cartpole(small: bool) -> Problem:
    """gymnax's CartPole with logging and auto-reset, under a sampled 64x64 actor-critic."""
    return _rollout("CartPole-v1", *((4, 3, 16) if small else (256, 2048, 64)))


def _advantages(seen: dict[str, Array], last: Array) -> Array:
    def back(carry, now):
        total, ahead = carry
        live = 1 - now["done"]
        total = now["reward"] + 0.99 * ahead * live - now["value"] + 0.99 * 0.95 * live * total
        return (total, now["value"]), total

    return lax.scan(back, (jnp.zeros_like(last), last), seen, reverse=True, unroll=16)[1]


def _clipped_loss(logits: Array, value: Array, batch: dict[str, Array]) -> Array:
    ratio = jnp.exp(pick(logits, batch["action"]) - batch["logp"])
    gain = (batch["adv"] - batch["adv"].mean()) / (batch["adv"].std() + 1e-8)
    policy = -jnp.minimum(ratio * gain, ratio.clip(0.8, 1.2) * gain).mean()
    target, near = (
        batch["adv"] + batch["value"],
        batch["value"] + (value - batch["value"]).clip(-0.2, 0.2),
    )
    critic = 0.5 * jnp.maximum((value - target) ** 2, (near - target) ** 2).mean()
    entropy = -(jax.nn.softmax(logits) * jax.nn.log_softmax(logits)).sum(-1).mean()
    return policy + 0.5 * critic - 0.01 * entropy


def _epochs(
    tx: Any,
    loss: Callable[..., Any],
    deal: Callable[..., Any],
    learner: tuple,
    key: Array,
    count: int,
) -> tuple:
    import optax

    def descend(learner, batch):
        params, moments = learner
        value, grads = jax.value_and_grad(loss)(params, batch)
        updates, moments = tx.update(grads, moments)
        return (optax.apply_updates(params, updates), moments), value

    return lax.scan(
        lambda state, k: lax.scan(descend, state, deal(k)), learner, jax.random.split(key, count)
    )


@workload(needs=["gymnax", "optax"], has_gradients=False, is_loose=True)
def ppo_whole(small: bool) -> Problem:
    """Whole PPO updates at PureJaxRL's CartPole defaults: a rollout, GAE and 16 Adam steps."""
    import optax

    U, T, B, H, E, M = (2, 4, 2, 16, 2, 2) if small else (20, 128, 4, 64, 4, 4)
    reset, step, S, A = _gym("CartPole-v1", B)
    d, tx = Draw(), optax.chain(optax.clip_by_global_norm(0.5), optax.adam(2.5e-4, eps=1e-5))

    def loss(p, batch):
        return _clipped_loss(
            mlp(p["actor"], batch["obs"]), mlp(p["critic"], batch["obs"])[:, 0], batch
        )

    def update(carry, key):
        learner, world = carry
        world, seen = _collect(step, learner[0], world, T)
        seen["adv"] = _advantages(seen, mlp(learner[0]["critic"], world[0])[:, 0])

        def deal(key):
            order = jax.random.permutation(key, T * B)
            return jax.tree.map(
                lambda a: a.reshape(T * B, *a.shape[2:])[order].reshape(M, -1, *a.shape[2:]), seen
            )

        learner, losses = _epochs(tx, loss, deal, learner, key, E)
        return (learner, world), losses.mean()

    def f(params):
        start = (params, tx.init(params)), (*reset(jax.random.key(0)), jax.random.key(1))
        ((params, _), _), losses = lax.scan(update, start, jax.random.split(jax.random.key(2), U))
        return params, losses

    return fused(f), ({"actor": layers(d, S, H, H, A, gain=0.01), "critic": layers(d, S, H, H, 1)},)


@workload(needs=["xminigrid"], has_gradients=False, is_loose=True)
def xminigrid_rollout(small: bool) -> Problem:
    """XLand-MiniGrid's DoorKey with auto-reset, under a sampled MLP policy on the agent's view."""
    import xminigrid
    from xminigrid.wrappers import GymAutoResetWrapper

    T, B, H = (3, 2, 16) if small else (128, 1024, 64)
    env, settings = xminigrid.make("MiniGrid-DoorKey-5x5" if small else "MiniGrid-DoorKey-8x8")
    env, d = GymAutoResetWrapper(env), Draw()
    view = settings.view_size**2 * 2

    def f(params):
        def act(now, key):
            action = jax.random.categorical(key, mlp(params, now.observation.reshape(B, -1) / 10))
            now = jax.vmap(env.step, (None, 0, 0))(settings, now, action)
            return now, (action, now.reward, now.state.agent.position)

        start = jax.vmap(env.reset, (None, 0))(settings, jax.random.split(jax.random.key(0), B))
        return lax.scan(act, start, jax.random.split(jax.random.key(1), T))[1]

    return fused(f), (layers(d, view, H, H, env.num_actions(settings)),)


@workload(needs=["mctx"], has_gradients=False, is_loose=True)
def mctx_gumbel(small: bool) -> Problem:
    """mctx's Gumbel MuZero search, with a small learned model."""
    import mctx

    B, S, A, Z, H = (2, 4, 3, 8, 16) if small else (256, 50, 18, 64, 128)
    d = Draw()

    def model(p, key, action, z):
        out = mlp(p["step"], jnp.concatenate([z, jax.nn.one_hot(action, A)], -1), jax.nn.relu)
        z = jnp.tanh(out[:, 1:])
        head = mlp(p["head"], z, jax.nn.relu)
        told = {
            "reward": out[:, 0],
            "discount": jnp.full(B, 0.99),
            "prior_logits": head[:, 1:],
            "value": head[:, 0],
        }
        return mctx.RecurrentFnOutput(**told), z

    def f(p, z):
        head = mlp(p["head"], z, jax.nn.relu)
        root = mctx.RootFnOutput(prior_logits=head[:, 1:], value=head[:, 0], embedding=z)
        found = mctx.gumbel_muzero_policy(p, jax.random.key(0), root, model, num_simulations=S)
        return found.action, found.action_weights

    return fused(f), (
        {"step": layers(d, Z + A, H, Z + 1), "head": layers(d, Z, H, A + 1)},
        d.normal(B, Z),
    )
