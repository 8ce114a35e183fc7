"""`python -m pallas_ops`: what this machine has, and each operator's backend and error on it."""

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

_TOLERANCE = 2e-2  # a few roundings to bfloat16


class _LastChoice(logging.Handler):
    message = ""

    def emit(self, record: logging.LogRecord) -> None:
        self.message = record.getMessage()


def _samples() -> dict[str, Callable[..., Any]]:
    rng = np.random.default_rng(0)

    def normal(*shape: int, scale: float = 1) -> jax.Array:
        return jnp.asarray(scale * rng.standard_normal(shape), jnp.bfloat16)

    params = [normal(128, 32, scale=0.1), normal(128, 128, scale=0.05), normal(128), normal(128)]
    return {
        "feature_dropout": functools.partial(
            po.feature_dropout, normal(8, 32, 7, 7), key=jax.random.key(0)
        ),
        "kron_matmul": functools.partial(
            po.kron_matmul, [normal(20, 30), normal(16, 12)], normal(360, 50)
        ),
        "kron": functools.partial(po.kron, normal(33, 17), normal(20, 50)),
        "rnn_relu": functools.partial(po.rnn_relu, normal(50, 16, 32), None, params),
    }


def _relative_error(actual: Any, expected: Any) -> float:
    got, want = (
        np.concatenate([np.asarray(each, np.float64).ravel() for each in jax.tree.leaves(tree)])
        for tree in (actual, expected)
    )
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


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
        errors.append(_relative_error(sample(), expected))
        print(f"{name:18}{errors[-1]:<10.1e}{choice.message.partition('using ')[2]}")
    print("\nThe error is relative to the reference's norm, on random bfloat16 input.")
    return 0 if all(error < _TOLERANCE for error in errors) else 1


if __name__ == "__main__":
    sys.exit(_main())
