"""JAX's own decompositions of primitives, which are private and differ by version."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax._src import hijax
from jax._src import lax as _lax_modules
from jax._src.lax import special
from jax._src.pallas import utils as pallas_utils
from jax._src.random import core as random_core
from jax._src.random import philox2x32, philox4x32, threefry2x32, threefry4x32

HASHES: dict[str, Callable[..., Sequence[Array]]] = {
    "threefry2x32": functools.partial(threefry2x32._threefry2x32_lowering, use_rolled_loops=False),
    "threefry4x32": threefry4x32._threefry4x32_lowering,
    "philox2x32": philox2x32._philox2x32_lowering,
    "philox4x32": philox4x32._philox4x32_lowering,
}

# Elementwise primitives that came with JAX 0.12, on float32 and float64.
NEWER_FUNCTIONS: dict[str, Callable[..., Array]] = {
    name: getattr(getattr(_lax_modules, module), f"_{name}_impl")
    for module, names in {
        "trig": ["sinpi", "cospi", "tanpi", "asinpi", "acospi", "atanpi", "atan2pi"],
        "exp_log": ["exp2m1", "log2p1"],
    }.items()
    for name in names
    if hasattr(jax.lax, name)
}

# JAX 0.11 gives -inf at both zeros, and JAX 0.12 gives inf at the negative one.
DIGAMMA_HAS_SIGNED_POLE = hasattr(special, "digamma_impl")


def erf_inv(x: Array) -> Array:
    if getattr(jax.config, "jax_accurate_erf_inv", False):
        return vars(special)["erf_inv_impl"](x)
    return pallas_utils.erf_inv_lowering_helper(x)


def expand_high_level(*operands: Array, **params: Any) -> Sequence[Array]:
    """Expands a high-level primitive, such as JAX 0.12's `frexp`, into ordinary ones."""
    return hijax.call_hi_primitive_p.to_lojax(*operands, **params)


@functools.cache
def sampler_on_one_device(primitive: Any) -> Callable[..., Array] | None:
    """Returns the function behind a rejection sampler in JAX 0.12, without its manual sharding."""
    samplers = {
        "random_gamma_p": ("_gamma_impl_local", {"use_vmap": True}),
        "_gamma_grad_p": ("_gamma_grad_one_shard", {"use_map": False}),
        "_random_poisson_p": ("_poisson_impl_local", {}),
    }
    known = vars(random_core)
    name, options = next((it for p, it in samplers.items() if known.get(p) is primitive), ("", {}))
    if name not in known:
        return None

    def sample(*operands: Array, out_sharding: Any = None, **params: Any) -> Array:
        if out_sharding or any(any(jax.typeof(each).sharding.spec) for each in operands):
            raise NotImplementedError("JAX lowers a sharded sampler in another way")
        return known[name](*operands, **params, **options)

    return sample


def is_threefry_partitionable(eqn: Any) -> bool:
    """Returns the setting as it was when the equation was traced, since JAX lowers it by that."""
    with eqn.ctx.manager if eqn.ctx else contextlib.nullcontext():
        return jax.config.jax_threefry_partitionable
