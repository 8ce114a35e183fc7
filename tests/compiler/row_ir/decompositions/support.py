"""Takes decompositions all the way down to core primitives, and compares the results with JAX's."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, jaxpr_as_fun

from pallas_ops._compat import compat
from pallas_ops._compiler.row_ir.decompositions import (
    expansion,
    join,
    on_parts,
    part_dtypes,
    separate,
)

CORE = """
    add add_any sub mul div rem neg abs sign max min and or xor not shift_left shift_right_logical
    shift_right_arithmetic eq ne lt le gt ge select_n clamp convert_element_type
    bitcast_convert_type floor ceil round is_finite exp exp2 expm1 log log1p logistic sin cos tan
    asin acos atan atan2 sinh cosh tanh asinh acosh atanh sqrt rsqrt cbrt pow erf erfc lgamma
    nextafter clz population_count broadcast_in_dim reshape squeeze transpose slice pad concatenate
    rev split stack unstack iota reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or
    reduce_xor dot_general gather scatter scatter-add scatter-sub scatter-mul scatter-min
    scatter-max dynamic_slice dynamic_update_slice
"""
CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
IDENTITIES = ("copy", "stop_gradient", "optimization_barrier")
ROWS = 23  # the batch axis: no other axis in these tests has this size
SPECIAL = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan]


def evaluate(jaxpr, operands):
    """Runs a jaxpr on lists of parts, with core primitives alone."""
    values = {
        var: separate(jnp.asarray(value))
        for var, value in zip(jaxpr.jaxpr.constvars, jaxpr.consts, strict=True)
    }
    values.update(zip(jaxpr.jaxpr.invars, operands, strict=True))

    def read(var):
        is_literal = isinstance(var, Literal)
        return separate(jnp.asarray(var.val, var.aval.dtype)) if is_literal else values[var]

    for eqn in jaxpr.jaxpr.eqns:
        results = evaluate_equation(eqn, [read(var) for var in eqn.invars])
        for var, parts in zip(eqn.outvars, results, strict=True):
            wanted = [(var.aval.shape, dtype) for dtype in part_dtypes(var.aval.dtype)]
            assert [(part.shape, part.dtype) for part in parts] == wanted, eqn
            values[var] = parts
    return [read(var) for var in jaxpr.jaxpr.outvars]


def evaluate_equation(eqn, operands):
    name = eqn.primitive.name
    if name in IDENTITIES:
        return operands
    if name in CALLS:
        return evaluate(eqn.params[CALLS[name]], operands)
    if name == "scan":
        return evaluate_scan(eqn, operands)
    if expand := expansion(eqn):
        return evaluate(jax.make_jaxpr(expand)(*(var.aval for var in eqn.invars)), operands)
    if function := on_parts(eqn):
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*operands)
        results = evaluate(jaxpr, [[part] for parts in operands for part in parts])
        return jax.tree.unflatten(jax.tree.structure(shapes), [part for (part,) in results])
    assert name in CORE.split(), eqn
    arrays = [array for (array,) in operands]
    results = eqn.primitive.bind(*arrays, **eqn.params)
    results = results if eqn.primitive.multiple_results else [results]
    if any(ROWS in array.shape for array in arrays):
        assert all(result.shape.count(ROWS) == 1 for result in results), f"{eqn} mixes rows"
    if name == "bitcast_convert_type":
        assert results[0].shape == arrays[0].shape
    if name == "pow":
        assert arrays[0].dtype == arrays[1].dtype
    return [[result] for result in results]


def evaluate_scan(eqn, operands):
    consts, carries, length, reverse, *_ = compat.scan_layout(eqn)

    def step(carry, x):
        results = evaluate(eqn.params["jaxpr"], [*operands[:consts], *carry, *x])
        return results[:carries], results[carries:]

    start, xs = operands[consts : consts + carries], operands[consts + carries :]
    last, stacked = lax.scan(step, start, xs, length, reverse)
    return [*last, *stacked]


def run_both(function, *args):
    """The results of a function, decomposed and as JAX computes them, by their path."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(shapes)]

    def decomposed(*args):
        results = evaluate(jaxpr, [separate(arg) for arg in args])
        return list(map(join, results, [aval.dtype for aval in jaxpr.out_avals]))

    def to_numpy(x):
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            return np.asarray(jax.random.key_data(x))
        is_narrow = x.dtype in (jnp.bfloat16, jnp.float16)
        return np.asarray(x).astype(np.float32) if is_narrow else np.asarray(x)

    return [
        dict(zip(paths, map(to_numpy, jax.jit(each)(*args)), strict=True))
        for each in (decomposed, jaxpr_as_fun(jaxpr))
    ]


def check(function, *args, rtol=0.0, atol=0.0):
    """With no tolerance, the signs of zeros must agree too."""
    results, wanted = run_both(function, *args)
    for path, result in results.items():
        if result.dtype.kind in "fc" and (rtol or atol):
            np.testing.assert_allclose(result, wanted[path], rtol, atol, err_msg=path)
            continue
        np.testing.assert_array_equal(result, wanted[path], err_msg=path)
        if result.dtype.kind == "f":
            assert (np.signbit(result) == np.signbit(wanted[path]))[result == 0].all(), path


def normal(*shape, dtype=np.float32, seed=0):
    real, imag = np.random.default_rng(seed).normal(size=(2, *shape))
    return (real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def awkward(*shape, dtype=np.float32, seed=0):
    """Few distinct values, so many ties, with NaNs in some rows."""
    odds = np.array([3, 3, 3, 3, 1, 1, 0.4, 0.4, 3])
    values = np.random.default_rng(seed).choice(
        [*SPECIAL, -np.nan, 2.5], shape, p=odds / odds.sum()
    )
    return values.astype(dtype)


def integers(*shape, dtype, seed=0):
    info = np.iinfo(dtype)
    values = np.random.default_rng(seed).integers(info.min, info.max, shape, dtype, endpoint=True)
    values.flat[:3] = info.min, info.max, 0
    return values


def equation(function, *args):
    return jax.make_jaxpr(function)(*args).eqns[-1]


def tolerance(dtype, units):
    return units * float(jnp.finfo(dtype).eps)


def rearrangements(x, indices):
    return {
        "shape": [x[:, None, ::-1].mT, x.reshape(ROWS, 2, 2), jnp.roll(x, 1, 1), x[:, 1]],
        "pieces": [jnp.split(x, 2, 1), jnp.stack([x, x], 1), jnp.unstack(x, axis=1)],
        "gather": [x[:, indices], x.at[:, indices].get(mode="fill")],
        "scatter": x.at[:, indices].set(x[:, :3]),
        "dynamic": lax.dynamic_update_slice_in_dim(
            x, lax.dynamic_slice_in_dim(x, indices[0], 2, 1), indices[1], 1
        ),
        "select": jnp.where(indices[0] > 0, x, x[:, ::-1]),
        "compare": [x == x[:, ::-1], x != x[:, :1]],
    }
