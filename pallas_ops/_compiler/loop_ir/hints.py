"""A promise that the package's own layers make about their steps, and a kernel may use."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

ACTIVE = "pallas_ops_active"
_active_p = Primitive(ACTIVE)


def active(flags: Array) -> Array:
    """Returns `flags`, an x with one for each row. Where one is false, the step may be skipped.

    The row's carries must then stay and its ys be 0. So it is in every derivative too.
    """
    return _active_p.bind(flags)


@jax.jit
def if_active(flags: Array, values: Array) -> Array:
    """Or else 0. A skipped step saves zeros, so this goes before what has no slope there."""
    return jnp.where(active(flags)[:, None], values, 0)


_active_p.def_impl(lambda flags: flags)
_active_p.def_abstract_eval(lambda flags: flags)
batching.defvectorized(_active_p)
mlir.register_lowering(_active_p, lambda _, flags: [flags])
