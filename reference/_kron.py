"""The Kronecker product."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from ._checks import as_promotable_arrays


def kron(a: ArrayLike, b: ArrayLike) -> Array:
    """The definition of `pallas_ops.kron`."""
    return product(*as_promotable_arrays({"a": a, "b": b}))


def align(a: Array, b: Array) -> tuple[Array, Array]:
    """Gives both operands the result's dtype and rank."""
    dtype, rank = jnp.result_type(a, b), max(a.ndim, b.ndim)
    if a.dtype != b.dtype or a.weak_type != b.weak_type:
        a, b = a.astype(dtype), b.astype(dtype)
    return lax.broadcast_to_rank(a, rank), lax.broadcast_to_rank(b, rank)


def blocks(a: Array, b: Array) -> Array:
    """Returns the outer product of aligned operands, with axes (a0, b0, a1, b1, ...)."""
    if a.dtype in (jnp.bfloat16, jnp.float16):
        # This gives the same values, but sums gradients in float32.
        return blocks(a.astype(jnp.float32), b.astype(jnp.float32)).astype(a.dtype)
    a_apart = jnp.expand_dims(a, range(1, 2 * a.ndim, 2))
    b_apart = jnp.expand_dims(b, range(0, 2 * b.ndim, 2))
    return a_apart & b_apart if a.dtype == bool else a_apart * b_apart


def assemble(blocks: Array) -> Array:
    """Merges each pair of interleaved axes."""
    shape = [m * n for m, n in zip(blocks.shape[::2], blocks.shape[1::2], strict=True)]
    sharding = jax.typeof(blocks).sharding
    if not sharding.mesh.explicit_axes:
        return blocks.reshape(shape)
    # JAX infers the sharding of one merged pair, but not of several.
    pairs = zip(sharding.spec[::2], sharding.spec[1::2], strict=True)
    spec = jax.P(*(tuple(jax.tree.leaves(pair)) or None for pair in pairs))
    return lax.reshape(blocks, shape, out_sharding=sharding.update(spec=spec))


@jax.jit
def product(a: Array, b: Array) -> Array:
    return assemble(blocks(*align(a, b)))
