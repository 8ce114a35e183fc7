"""Each public function of JAX that takes plain arrays goes into a step, which is lowered for CUDA.

CI takes a seeded sample. `JAX_FUNCTIONS=all` takes them all, and a number takes another sample.
"""

import importlib
import inspect
import itertools
import os
import pkgutil
import random
import typing
import warnings

import jax
import jax.numpy as jnp
import jax.scipy
import pytest
from jax import lax

import pallas_ops as po
from tests.rows_support import like
from tests.support import lower_for_cuda

pytestmark = [pytest.mark.uninterpreted, pytest.mark.quick, pytest.mark.usefixtures("kernels_win")]
SAMPLE, SAMPLED = os.environ.get("JAX_FUNCTIONS", "0"), 48
# They read or write files or settings, or have no place in a step.
_NOT_COMPUTED = ("load", "save", "print", "from", "dce_sink")
_ARRAYS = {
    "vector": lambda h: h[0],
    "matrix": lambda h: h,
    "scalar": lambda h: h[0, 0],
    "integers": lambda h: h[0].astype("int32"),
    "integer": lambda h: h[0, 0].astype("int32"),
    "flags": lambda h: h[0] > 0,
    "cube": lambda h: h[None],
    "key": lambda h: jax.random.key(h[0, 0].astype("int32")),
}
_STATIC = {"0": lambda h: 0, "2": lambda h: 2, "(0,)": lambda h: (0,), "(4,)": lambda h: (4,)}


def _functions():
    packages = pkgutil.walk_packages(jax.scipy.__path__, "jax.scipy.")
    names = ["jax.numpy", "jax.numpy.fft", "jax.numpy.linalg", "jax.lax", "jax.lax.linalg"]
    names += ["jax.nn", "jax.random", *(each.name for each in packages)]
    found = {}
    for module in map(importlib.import_module, names):
        for name, value in sorted(vars(module).items()):
            is_type = inspect.isclass(value) or typing.get_origin(value) or name == "Key"
            is_function = callable(value) and not is_type
            if is_function and not name.startswith(("_", *_NOT_COMPUTED)):
                found.setdefault(id(value), (f"{module.__name__}.{name}", value))
    return dict(found.values())


FUNCTIONS = _functions()
CHOSEN = sorted(
    FUNCTIONS if SAMPLE == "all" else random.Random(SAMPLE).sample(sorted(FUNCTIONS), SAMPLED)
)


def _required(function):
    parameters = inspect.signature(function).parameters.values()
    positional = (each for each in parameters if each.kind < each.VAR_POSITIONAL)
    return getattr(function, "nin", 0) or max(sum(it.default is it.empty for it in positional), 1)


def _recipes(count):
    """Those of one kind come first, then those that differ in the fewest places."""
    makers = _ARRAYS | _STATIC
    for first, rest in itertools.chain(
        zip(_ARRAYS, _ARRAYS, strict=True), itertools.permutations(makers, 2)
    ):
        yield [first, *[rest] * (count - 1)]
        if count > 2 and first != rest:
            yield [*[first] * (count - 1), rest]


def _mixed_in(function, recipe, h):
    """A number that depends on all that the function returns."""
    results = function(*((_ARRAYS | _STATIC)[kind](h) for kind in recipe))
    arrays = [each for each in jax.tree.leaves(results) if isinstance(each, jax.core.Tracer)]
    arrays = [
        jax.random.key_data(each) if jnp.issubdtype(each.dtype, jax.dtypes.prng_key) else each
        for each in arrays
    ]
    return sum(each.real.astype("float32").sum() for each in arrays).astype("float32")


def _stepping(function, recipe):
    """It is called on a carry, on an input, and for an output."""

    def step(h, x):
        after = jnp.sin(h + _mixed_in(function, recipe, h) + _mixed_in(function, recipe, x))
        return after, None

    def off_the_path(h, x):
        return jnp.sin(h + _mixed_in(function, recipe, x)), _mixed_in(function, recipe, h)

    return lambda h, xs: [lax.scan(each, h, xs) for each in (step, off_the_path)]


def _works_in_jax(function, recipe, args):
    try:
        jax.eval_shape(lambda h: _mixed_in(function, recipe, h), args[0])
        lower_for_cuda(_stepping(function, recipe), *args)
    except Exception:
        return False
    return True


@pytest.mark.parametrize("name", CHOSEN)
def test_it_lowers_in_a_step(name):
    function, args = FUNCTIONS[name], (like(4, 4), like(100, 4, 4))
    with warnings.catch_warnings(action="ignore"):
        recipes = map(list, dict.fromkeys(map(tuple, _recipes(_required(function)))))
        recipe = next((each for each in recipes if _works_in_jax(function, each, args)), None)
    if recipe is None:
        pytest.skip("it takes more than plain arrays, or cannot be lowered for CUDA here")
    loops = _stepping(function, recipe)
    with warnings.catch_warnings(record=True, action="always") as caught:
        lower_for_cuda(po.fuse(loops), *args)
    assert not [str(each.message) for each in caught if "pallas_ops" in str(each.message)], recipe
    assert len(po.explain(loops)(*args)) >= 2
