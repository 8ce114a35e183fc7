"""One of two processes, each with a tuning cache of its own. It prints the backends it takes."""

import logging
import sys

import jax
import jax.numpy as jnp
from jax.experimental import multihost_utils

import pallas_ops as po
from pallas_ops._runtime import cache, device

if __name__ == "__main__":
    address, rank = sys.argv[1], int(sys.argv[2])
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    gpu = device.Device(90)
    device.local_gpu = lambda: gpu
    logger = logging.getLogger("pallas_ops")
    logger.addHandler(logging.StreamHandler(sys.stdout))
    logger.setLevel(logging.DEBUG)
    options = {"activation": None, "out_dtype": "bfloat16", "pdl": False}
    for first in 0, 1:
        a = jnp.ones((8 + first, 8 + first), jnp.bfloat16)
        if rank == 0:
            winner = {"backend": "triton", "tactic": {}, "backward_tactic": {}}
            cache.store(cache.key_for("mm_bf16", "auto", [a, a], options, gpu), winner)
        for turn in first, 1 - first:
            if turn == rank:
                jax.eval_shape(po.mm_bf16, a, a)
            multihost_utils.sync_global_devices("turn")
