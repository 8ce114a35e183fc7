"""`python -m pallas_ops` prints the device, versions, and each operator's backend and error."""

import functools
import logging
import platform
import sys
from collections.abc import Callable
from importlib import metadata
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_ops as po

from ._runtime.autotuning import relative_error

_TOLERANCE = 2e-2  # a few roundings to bfloat16


class _LastChoice(logging.Handler):
    message = ""

    def emit(self, record: logging.LogRecord) -> None:
        self.message = record.getMessage()


def _samples() -> dict[str, Callable[..., Any]]:
    rng = np.random.default_rng(0)

    def normal(*shape: int, scale: float = 1) -> jax.Array:
        return jnp.asarray(scale * rng.standard_normal(shape), jnp.bfloat16)

    def recurrent(operator: Callable[..., Any], gates: int) -> Callable[..., Any]:
        weights = [normal(gates * 128, columns, scale=0.05) for columns in (32, 128)]
        return functools.partial(operator, sequence, None, weights + 2 * [normal(gates * 128)])

    def dropout_in_place(backend: str = "auto") -> jax.Array:
        ref = jax.new_ref(images)
        po.feature_dropout_(ref, key=jax.random.key(0), backend=backend)
        return ref[...]

    def average(mean: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return mean + (x - mean) / 4, mean

    sequence, images, partial = normal(50, 16, 32), normal(8, 32, 7, 7), functools.partial
    return {
        "rnn_relu": recurrent(po.rnn_relu, 1),
        "rnn_tanh": recurrent(po.rnn_tanh, 1),
        "gru": recurrent(po.gru, 3),
        "lstm": recurrent(po.lstm, 4),
        "scan": partial(po.scan, average, sequence[0], sequence),
        "leaky_rnn": partial(
            po.leaky_rnn, sequence, normal(64, 32), normal(64, 64, scale=0.05), 0.5
        ),
        "kron": partial(po.kron, normal(33, 17), normal(20, 50)),
        "kron_matmul": partial(po.kron_matmul, [normal(20, 30), normal(16, 12)], normal(360, 50)),
        "feature_dropout": partial(po.feature_dropout, images, key=jax.random.key(0)),
        "feature_dropout_": dropout_in_place,
        "mm_bf16": partial(po.mm_bf16, normal(2048, 1001), normal(1001, 2001)),
        "bmm_bf16": partial(po.bmm_bf16, normal(4, 64, 64), normal(4, 64, 64)),
    }


def _main() -> int:
    device = jax.devices()[0]
    print(f"device    {jax.device_count()} x {device.device_kind} ({device.platform})")
    installed = {each.name.replace("_", "-"): each.version for each in metadata.distributions()}
    names = "pallas-ops", "jax", "jaxlib", "jax-triton", "triton"
    versions = ", ".join(f"{name} {installed.get(name, 'not installed')}" for name in names)
    print(f"versions  python {platform.python_version()}, {versions}\n")

    choice, logger = _LastChoice(), logging.getLogger("pallas_ops")
    logger.addHandler(choice)
    logger.setLevel(logging.DEBUG)
    print(f"{'operator':18}{'error':10}backend")
    errors = []
    for name, sample in _samples().items():
        expected = sample(backend="reference")
        errors.append(float(relative_error(sample(), expected)))
        print(f"{name:18}{errors[-1]:<10.1e}{choice.message.partition('using ')[2]}")
    print("\nThe error is relative to the reference's norm, on random bfloat16 input.")
    return 0 if all(error < _TOLERANCE for error in errors) else 1


if __name__ == "__main__":
    sys.exit(_main())
