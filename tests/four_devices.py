"""Compiles a data-parallel training step. As a program, it does so for four mock GPUs."""

import json
import re

import jax
import jax.numpy as jnp
from jax.sharding import AxisType

import pallas_ops as po

T, B, H = 200, 32, 64
KINDS = ["Auto", "Explicit"]


def _step(params, x, key):
    def loss(params):
        hidden, _ = po.lstm(x, None, params, False)
        hidden = po.feature_dropout(hidden, 0.25, key=key, channel_axis=2, batch_axis=1)
        smoothed, _ = jax.lax.scan(lambda h, x: (jnp.tanh(0.9 * h + x), None), hidden[0], hidden)
        return (smoothed**2).mean()

    return jax.tree.map(lambda w, g: w - g / 10, params, jax.grad(po.fuse(loss))(params))


def calls(kind):
    """The custom calls and the collectives of the compiled step."""
    mesh = jax.sharding.Mesh(jax.devices(), ("data",), (getattr(AxisType, kind),))
    assert mesh.size == 4

    def like(shape, *spec, dtype="float32"):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P(*spec)))

    types = [like((4 * H, H))] * 2, like((T, B, H), None, "data"), like((2,), dtype="uint32")
    with jax.set_mesh(mesh):
        text = jax.jit(_step).lower(*types).compile().as_text()
    targets = re.findall(r'custom_call_target="(\w+)"', text)
    return targets + re.findall(r"\b(all-gather|all-reduce|all-to-all)(?:-start)?\(", text)


if __name__ == "__main__":
    jax.config.update("jax_mock_gpu_topology", "4x1x1")
    print(json.dumps({kind: calls(kind) for kind in KINDS}))
