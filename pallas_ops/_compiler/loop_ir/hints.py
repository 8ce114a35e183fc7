"""A hint from the package's own layers, which lets a kernel skip a step for inactive rows."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

ACTIVE = "pallas_ops_active"
_active_p = Primitive(ACTIVE)


def active(flags: Array) -> Array:
    """Returns `flags`, an x with one flag a row, and lets a kernel skip rows where it is false.

    The caller promises that such a step keeps the row's carries and gives ys of 0. The same then
    holds in every derivative.
    """
    return _active_p.bind(flags)


@jax.jit
def if_active(flags: Array, values: Array) -> Array:
    """Zeroes the inactive rows of `values`.

    Apply it before a function whose derivative is not finite at 0, since skipped steps save zeros.
    """
    return jnp.where(active(flags)[:, None], values, 0)


_active_p.def_impl(lambda flags: flags)
_active_p.def_abstract_eval(lambda flags: flags)
batching.defvectorized(_active_p)
mlir.register_lowering(_active_p, lambda _, flags: [flags])
