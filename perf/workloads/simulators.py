"""Simulated strings and rigid bodies."""

import jax
import jax.numpy as jnp
from jax import lax

from ..corpus.registry import Problem
from ..corpus.support import Draw
from .networks import layers, mlp
from .registry import fused, workload


@workload()
def delay_line(small: bool) -> Problem:
    """Plucked strings: each voice reads and writes a ring of 2,048 samples, at its own delay."""
    T, B, N = (9, 2, 6) if small else (8000, 64, 2048)
    d = Draw()
    delays = d.ints(2, N - 1, B)

    def voice(damping, ring, delay):
        def step(ring, t):
            y = damping * (ring[(t - delay) % N] + ring[(t - delay - 1) % N]) / 2
            return ring.at[t % N].set(y), y

        return lax.scan(step, ring, jnp.arange(T))[1]

    return fused(lambda *a: jax.vmap(voice)(*a, delays)), (d.uniform(0.99, 1, B), d.normal(B, N))


def mjx_rollout(xml: str, T: int, B: int, H: int) -> Problem:
    import mujoco
    from mujoco import mjx

    model, d = mjx.put_model(mujoco.MjModel.from_xml_string(xml)), Draw()
    start = mjx.make_data(model)

    def episode(p, offset):
        def step(s, _):
            s = mjx.step(model, s.replace(ctrl=jnp.tanh(mlp(p, jnp.concatenate([s.qpos, s.qvel])))))
            return s, s.qpos

        return lax.scan(step, start.replace(qpos=start.qpos + offset), None, T)[1]

    args = layers(d, model.nq + model.nv, H, H, model.nu), d.normal(B, model.nq, scale=0.05)
    return fused(jax.vmap(episode, (None, 0))), args


@workload(needs=["mujoco-mjx"], has_gradients=False, is_loose=True)
def mjx_cartpole(small: bool) -> Problem:
    """MuJoCo's MJX: a cart and pole with a joint limit, under an MLP."""
    xml = """<mujoco><option iterations="1" ls_iterations="4"><flag contact="disable"/></option>
      <worldbody>
      <body><joint name="rail" type="slide" axis="1 0 0" range="-2 2"/><geom size=".1"/>
        <body><joint axis="0 1 0"/><geom type="capsule" fromto="0 0 0 0 0 1" size=".04"/></body>
      </body></worldbody><actuator><motor joint="rail"/></actuator></mujoco>"""
    return mjx_rollout(xml, *((3, 2, 8) if small else (200, 1024, 32)))


@workload(needs=["mujoco-mjx"], has_gradients=False, is_loose=True)
def mjx_hopper(small: bool) -> Problem:
    """MuJoCo's MJX with contacts: a hopper of six joints on a floor, under an MLP."""
    joints = ["hip", "knee", "ankle"]
    limbs = "".join(
        f"""<body pos="0 0 -.3"><joint name="{name}" axis="0 1 0" range="-45 45"/>
          <geom type="capsule" fromto="0 0 0 0 0 -.3" size=".04"/>"""
        for name in joints
    )
    motors = "".join(f'<motor joint="{name}"/>' for name in joints)
    xml = f"""<mujoco><option iterations="1" ls_iterations="4"/>
      <default><geom conaffinity="0"/><joint damping="1" armature=".1"/></default>
      <worldbody><geom type="plane" size="5 5 .1" conaffinity="1"/>
      <body pos="0 0 1.22"><joint type="slide" axis="1 0 0"/><joint type="slide" axis="0 0 1"/>
        <joint axis="0 1 0"/><geom type="capsule" fromto="0 0 0 0 0 -.3" size=".05"/>
        {limbs}{"</body>" * len(joints)}
      </body></worldbody><actuator>{motors}</actuator></mujoco>"""
    return mjx_rollout(xml, *((3, 2, 8) if small else (200, 1024, 32)))
