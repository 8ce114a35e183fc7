"""Reinforcement learning."""

# ruff: noqa: E731

import jax
import jax.numpy as jnp
from jax import lax

from .registry import Problem, case
from .support import Draw


@case
def rl_gru_resets(small: bool) -> Problem:
    """Recurrent PPO (PureJaxRL, JaxMARL, Stoix): a linen GRUCell, zeroed where an episode ended."""
    import flax.linen as nn

    T, B, H = (5, 4, 16) if small else (128, 256, 128)
    d = Draw()
    cell, obs, done = nn.GRUCell(features=H), d.normal(T, B, H), d.flags(0.1, T, B)
    params = cell.init(jax.random.key(0), jnp.zeros((B, H)), obs[0])

    def run(scan, params, h0, obs):
        def step(h, inputs):
            x, ended = inputs
            fresh = cell.initialize_carry(jax.random.PRNGKey(0), x.shape)
            return cell.apply(params, jnp.where(ended[:, None], fresh, h), x)

        return scan(step, h0, (obs, done))

    return run, (params, d.normal(B, H, scale=0.1), obs)


@case
def gae(small: bool) -> Problem:
    """Generalised advantage estimation as in every JAX PPO: the next value rides in the carry."""
    T, B = (6, 4) if small else (128, 2048)
    d = Draw()
    done = d.flags(0.05, T, B)

    def run(scan, rewards, values, last_value):
        def back(carry, transition):
            advantage, value_after = carry
            reward, value, ended = transition
            alive = 1 - ended
            td = reward + 0.99 * value_after * alive - value
            advantage = td + 0.99 * 0.95 * alive * advantage
            return (advantage, value), advantage

        start = (jnp.zeros_like(last_value), last_value)
        _, advantages = scan(back, start, (rewards, values, done), reverse=True)
        return advantages, advantages + values

    return run, (d.normal(T, B), d.normal(T, B), d.normal(B))


@case
def dreamer_rssm(small: bool) -> Problem:
    """A DreamerV3 world model (12M): RMSNorm, a block-diagonal GRU, sampled one-hot latents."""
    T, B, D, H, S, C, G, A, E = (
        (4, 2, 32, 16, 4, 4, 2, 3, 8) if small else (64, 16, 2048, 256, 32, 16, 8, 6, 1024)
    )
    d = Draw()
    p = {
        "deter": d.weight(D, H), "stoch": d.weight(S * C, H), "action": d.weight(A, H),
        "mix": d.weight(G, D // G + 3 * H, D // G), "gates": d.weight(G, D // G, 3 * D // G),
        "post": d.weight(D + E, H), "logits": d.weight(H, S * C),
        "scale": [jnp.ones(n) for n in (H, H, H, D, H)],
    }  # fmt: skip
    first, keys = d.flags(0.4 if small else 0.02, T, B), jax.random.split(jax.random.key(0), T)
    bf16 = lambda tree: jax.tree.map(lambda a: a.astype(jnp.bfloat16), tree)

    def norm_act(x, scale):
        wide = x.astype(jnp.float32)
        wide = wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-4)
        return jax.nn.silu(wide.astype(x.dtype) * scale)

    def run(scan, p, actions, tokens):
        p, actions, tokens = bf16((p, actions, tokens))

        def observe(state, inputs):
            action, token, is_first, key = inputs
            keep = ~is_first[:, None]
            deter, stoch = state["deter"] * keep, state["stoch"].reshape(B, -1) * keep
            parts = [deter @ p["deter"], stoch @ p["stoch"], (action * keep) @ p["action"]]
            shared = jnp.concatenate(
                [norm_act(*each) for each in zip(parts, p["scale"][:3], strict=True)], -1
            )
            x = jnp.concatenate([deter.reshape(B, G, -1), shared[:, None].repeat(G, 1)], -1)
            x = norm_act(jnp.einsum("bgi,gio->bgo", x, p["mix"]).reshape(B, D), p["scale"][3])
            x = jnp.einsum("bgi,gio->bgo", x.reshape(B, G, -1), p["gates"])
            r, c, u = (each.reshape(B, D) for each in jnp.split(x, 3, -1))
            u = jax.nn.sigmoid(u - 1)
            deter = u * jnp.tanh(jax.nn.sigmoid(r) * c) + (1 - u) * deter
            x = norm_act(jnp.concatenate([deter, token], -1) @ p["post"], p["scale"][4])
            logits = (x @ p["logits"]).reshape(B, S, C).astype(jnp.float32)
            probs = 0.99 * jax.nn.softmax(logits) + 0.01 / C
            sample = jax.nn.one_hot(jax.random.categorical(key, jnp.log(probs)), C)
            stoch = bf16(sample + probs - lax.stop_gradient(probs))
            return {"deter": deter, "stoch": stoch}, (deter, logits)

        start = bf16({"deter": jnp.zeros((B, D)), "stoch": jnp.zeros((B, S, C))})
        return scan(observe, start, (actions, tokens, first, keys))

    return run, (p, d.normal(T, B, A), d.normal(T, B, E))
