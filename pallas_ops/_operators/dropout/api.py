"""`feature_dropout`, out of place and in place."""

import functools

import jax
from jax import Array
from jax.typing import ArrayLike

from pallas_ops._runtime import transforms
from pallas_ops._runtime.backends import Choice, has_symbolic_shape
from pallas_ops._runtime.operator import Operator
from pallas_ops.reference import _checks as checks
from pallas_ops.reference import _dropout as definition
from pallas_ops.reference._dropout import Dropout

from .backends import BACKENDS
from .job import Job
from .layout import Layout

_OPERATOR = Operator[Layout]("feature_dropout", BACKENDS, __package__)


@_OPERATOR.publish
def feature_dropout(
    x: ArrayLike,
    p: float = 0.5,
    train: bool = True,
    *,
    key: Array | None = None,
    channel_axis: int = 1,
    batch_axis: int | None = 0,
    backend: str = "auto",
) -> Array:
    """Zeroes each channel of each sample with probability `p`, and scales the rest by 1 / (1 - p).

    The mask is the same on every backend, in every layout and dtype, and in every release.

        y = po.feature_dropout(images, 0.1, key=jax.random.key(0), channel_axis=-1)

    Args:
        x: Floats, with a channel axis and any others.
        p: The rate, from 0 to 1. It is static.
        train: If false, `x` is returned as it is.
        key: A typed or legacy random key. Not needed unless `train` and 0 < p < 1.
        channel_axis: Where `x` has its channels. It may be negative.
        batch_axis: Where `x` has its samples, or None for an unbatched input.
        backend: "auto", "triton" or "reference".
    """
    x = checks.as_float_array("x", x)
    dropout, key = definition.check("x", x, p, train, key, channel_axis, batch_axis)
    return _drop(dropout, key, x, backend, in_place=False)


@_OPERATOR.publish
def feature_dropout_(
    ref: jax.Ref,
    p: float = 0.5,
    train: bool = True,
    *,
    key: Array | None = None,
    channel_axis: int = 1,
    batch_axis: int | None = 0,
    backend: str = "auto",
) -> None:
    """`feature_dropout` in place, on a `jax.Ref`. Under `jit` it allocates no second array.

    Args:
        ref: Holds what `feature_dropout` takes as `x`, and then its result.
        p: The rate.
        train: If false, `ref` is left as it is.
        key: A random key.
        channel_axis: Where `ref` has its channels.
        batch_axis: Where it has its samples, or None.
        backend: "auto", "triton" or "reference".
    """
    x = definition.read(ref)
    dropout, key = definition.check("ref", x, p, train, key, channel_axis, batch_axis)
    ref[...] = _drop(dropout, key, x, backend, in_place=True)


def _drop(dropout: Dropout, key: Array | None, x: Array, backend: str, in_place: bool) -> Array:
    layout = None if has_symbolic_shape(x) else Layout.of(dropout, x.shape, x.dtype.itemsize)
    if key is None and backend == "auto":
        _OPERATOR.without_kernels(backend, "nothing is drawn")
        return definition.drop(dropout, key, x)
    axes = [dropout.batch_axis, dropout.channel_axis]
    run = functools.partial(_run, dropout, in_place)
    return _OPERATOR.run(backend, layout, run, x, key, bits=dropout.bits, axes=axes)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run(
    dropout: Dropout, in_place: bool, choice: Choice | None, x: Array, key: Array | None
) -> Array:
    if choice is None or key is None:
        return definition.drop(dropout, key, x)
    whole_size = x.size

    def kernel(x: Array, words: Array, first_row: Array | None) -> list[Array]:
        return [choice.backend.run(Job(dropout, x, words, first_row, whole_size, in_place))]

    def reference(x: Array, words: Array) -> list[Array]:
        return [definition.apply_mask(dropout, x, words)]

    words = jax.random.key_data(key)
    return transforms.apply_self_adjoint(choice, reference, kernel, dropout.batch_axis, x, words)
