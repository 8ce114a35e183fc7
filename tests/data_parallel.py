"""A few steps of training through the layers. As a program, it is one of two CPU processes."""

import contextlib
import os
import sys

import equinox as eqx
import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from pallas_ops.layers import equinox as eqx_layers
from pallas_ops.layers import nnx as nnx_layers
from pallas_ops.reference import _rnn


def train(framework, mesh, backend):
    """The losses, and the compiled step."""
    options = {"batch_first": True, "bidirectional": True, "backend": backend}
    if framework == "nnx":
        definition, params = nnx.split(nnx_layers.LSTM(3, 4, rngs=nnx.Rngs(0), **options))
    else:
        layer = eqx_layers.GRU(3, 4, key=jax.random.key(0), **options)
        params, rest = eqx.partition(layer, eqx.is_array)
    optimizer = optax.sgd(1.0, momentum=0.5)

    def loss(params, x, lengths):
        layer = nnx.merge(definition, params) if framework == "nnx" else eqx.combine(params, rest)
        return ((layer(x, lengths=lengths)[0] - 0.5) ** 2).mean()

    def step(params, state, x, lengths):
        value, gradients = jax.value_and_grad(loss)(params, x, lengths)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, value

    rng = np.random.default_rng(0)
    batch = rng.normal(size=(8, 3, 3)).astype("float32"), rng.integers(1, 4, 8, "int32")
    state = jax.tree.map(np.asarray, (params, optimizer.init(params)))
    if mesh is not None:
        batch = jax.device_put(batch, NamedSharding(mesh, P("d")))
        state = jax.device_put(state, NamedSharding(mesh, P()))
    with jax.set_mesh(mesh) if mesh else contextlib.nullcontext():
        compiled, losses = jax.jit(step).lower(*state, *batch).compile(), []
        for _ in range(3):
            *state, value = compiled(*state, *batch)
            losses.append(float(value))
    return losses, compiled


if __name__ == "__main__":
    _rnn.UNROLL = 1  # this and the next line shorten compilation, as in conftest.py
    os.environ["XLA_FLAGS"] = (
        "--xla_backend_optimization_level=0 "
        "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true"
    )
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    address = sys.argv[1]
    jax.distributed.initialize(address, 2, int(sys.argv[2]), coordinator_bind_address=address)
    for framework in "nnx", "equinox":
        losses, compiled = train(framework, jax.make_mesh((4,), ("d",)), "auto")
        print(
            *(f"loss {each}" for each in losses), "all-gather:", "all-gather" in compiled.as_text()
        )
