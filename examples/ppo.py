"""Balances gymnax's CartPole by proximal policy optimisation, as one jitted training run.

The rollouts, the advantages and the epochs of Adam each become a kernel. The one line that is not
plain JAX is marked.

    uv run --group workloads examples/ppo.py
"""

import itertools

import gymnax
import jax
import jax.numpy as jnp
import optax
from jax import lax

import pallas_ops as po

UPDATES, STEPS, WORLDS, EPOCHS, MINIBATCHES = 200, 128, 4, 4, 4
DISCOUNT, SMOOTHING, CLIP = 0.99, 0.95, 0.2
ENV, SETTINGS = gymnax.make("CartPole-v1")
RATE = optax.linear_schedule(1e-3, 0, UPDATES * EPOCHS * MINIBATCHES)
OPTIMIZER = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(RATE, eps=1e-5))


def new_network(key, outputs, last_gain):
    shapes = itertools.pairwise((4, 64, 64, outputs))
    layers = zip(jax.random.split(key, 3), shapes, (2**0.5, 2**0.5, last_gain), strict=True)
    return [
        (gain * jax.random.normal(key, shape) / shape[0] ** 0.5, jnp.zeros(shape[1]))
        for key, shape, gain in layers
    ]


def apply(network, x):
    for w, b in network[:-1]:
        x = jnp.tanh(x @ w + b)
    return x @ network[-1][0] + network[-1][1]


def chosen(log_chances, action):
    return jnp.take_along_axis(log_chances, action[:, None], 1)[:, 0]


def play(params, worlds, key, steps):
    def act(worlds, key):
        (seen, state), keys = worlds, jax.random.split(key, len(worlds[0]) + 1)
        log_chances = jax.nn.log_softmax(apply(params["actor"], seen))
        action = jax.random.categorical(keys[0], log_chances)
        step = jax.vmap(ENV.step, (0, 0, 0, None))
        after, state, reward, fell, timed_out, _ = step(keys[1:], state, action, SETTINGS)
        return (after, state), (seen, action, chosen(log_chances, action), reward, fell | timed_out)

    return lax.scan(act, worlds, jax.random.split(key, steps))


def advantages(values, rewards, ends):
    def earlier(later, now):
        surprise, goes_on = now
        return (surprise + DISCOUNT * SMOOTHING * goes_on * later,) * 2

    surprises = rewards + DISCOUNT * ~ends * values[1:] - values[:-1]
    return lax.scan(earlier, jnp.zeros(WORLDS), (surprises, ~ends), reverse=True)[1]


def loss(params, seen, action, log_chance, advantage, target):
    log_chances = jax.nn.log_softmax(apply(params["actor"], seen))
    ratio = jnp.exp(chosen(log_chances, action) - log_chance)
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    gain = jnp.minimum(ratio * advantage, ratio.clip(1 - CLIP, 1 + CLIP) * advantage).mean()
    entropy = -(jnp.exp(log_chances) * log_chances).sum(1).mean()
    error = ((apply(params["critic"], seen)[:, 0] - target) ** 2).mean()
    return error / 4 - gain - entropy / 100


def descend(learner, minibatch):
    params, state = learner
    updates, state = OPTIMIZER.update(jax.grad(loss)(params, *minibatch), state)
    return (optax.apply_updates(params, updates), state), None


def update(carry, key):
    (learner, worlds), keys = carry, jax.random.split(key, EPOCHS + 1)
    worlds, (seen, action, log_chance, rewards, ends) = play(learner[0], worlds, keys[0], STEPS)
    values = apply(learner[0]["critic"], jnp.concatenate([seen, worlds[0][None]]))[..., 0]
    advantage = advantages(values, rewards / 10, ends)
    batch = seen, action, log_chance, advantage, advantage + values[:-1]

    def epoch(learner, key):
        order = jax.random.permutation(key, STEPS * WORLDS).reshape(MINIBATCHES, -1)
        minibatches = [each.reshape(-1, *each.shape[2:])[order] for each in batch]
        return lax.scan(descend, learner, minibatches)

    return (lax.scan(epoch, learner, keys[1:])[0], worlds), None


def new_worlds(key, count):
    return jax.vmap(ENV.reset, (0, None))(jax.random.split(key, count), SETTINGS)


def train(key):
    """Returns the mean reward of a first episode under the learnt policy. The most is 500."""
    keys = jax.random.split(key, 6)
    params = {"actor": new_network(keys[0], 2, 0.01), "critic": new_network(keys[1], 1, 1)}
    start = (params, OPTIMIZER.init(params)), new_worlds(keys[2], WORLDS)
    ((params, _), _), _ = lax.scan(update, start, jax.random.split(keys[3], UPDATES))
    ends = play(params, new_worlds(keys[4], 32), keys[5], 500)[1][-1]
    return (ends.argmax(0) + 1).mean()


def main():
    key = jax.random.key(0)
    print(f"device: {jax.devices()[0].device_kind}")
    # With no GPU there is nothing to time.
    report = po.compare if jax.default_backend() == "gpu" else po.explain
    print(report(train)(key), flush=True)
    reward = jax.jit(po.fuse(train))(key)  # the one line
    print(f"mean return: {reward:.0f} of 500")


if __name__ == "__main__":
    main()
