"""The manual's bound on each element's error, from a float64 run with a running error analysis.

The program's jaxpr is interpreted in NumPy, which needs no compilation. Beside each float goes the
variance of its rounding error. That starts at 0 for an input, and each operation adds one unit in
the last place of its result, or of every term that it sums. So a small element that was made from
small terms is held to its own size, and one that cancelled to the size of what cancelled.
"""

import contextlib
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax._src import lax_reference
from jax._src.interpreters import partial_eval
from jax.extend import core

UNITS = 8  # standard deviations: the manual's "few units in the last place"
_TF32, _TINY = 2.0**-11, 1e-36


class Tracked(NamedTuple):
    value: Any  # float64 or complex128, if it is inexact
    variance: Any  # None for what is not


def assert_accurate(actual, expected, exact, message=""):
    """`expected` is from `lax.scan`, and `exact` from `run_in_float64`. Integers must be equal."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected), message
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), exact, strict=True)
    for (path, got), want, (truth, variance) in pairs:
        where = f"result{jax.tree_util.keystr(path)} of\n{message}"
        got, want = np.asarray(got), np.asarray(want)
        assert (got.shape, got.dtype) == (want.shape, want.dtype), where
        if variance is None:
            np.testing.assert_array_equal(got, want, err_msg=where)
            continue
        got, want = got.astype(truth.dtype), want.astype(truth.dtype)
        with np.errstate(invalid="ignore"):
            bound = 2 * abs(want - truth) + UNITS * np.sqrt(variance) + _TINY
            is_right = np.where(np.isfinite(want), abs(got - truth) <= bound, got == want)
        wrong = np.argwhere(~np.atleast_1d(is_right))
        shown = [np.atleast_1d(each)[tuple(wrong[:3].T)] for each in (got, want, truth, bound)]
        assert is_right.all(), "at {}: got {}, lax.scan {}, float64 {}, bound {}: {}".format(
            wrong[:3].tolist(), *shown, where
        )


def run_in_float64(jaxpr, args):
    """A `Tracked` for each result of a jaxpr."""
    jaxpr = partial_eval.lower_jaxpr2(jaxpr) if jaxpr.is_high else jaxpr
    with np.errstate(all="ignore"):
        return _interpret(jaxpr, list(map(_given, jax.tree.leaves(args), jaxpr.in_avals)))


def _is_inexact(aval):
    return jnp.issubdtype(aval.dtype, jnp.inexact)


def _wide(dtype):
    return np.dtype(complex if jnp.issubdtype(dtype, jnp.complexfloating) else float)


def _given(value, aval):
    if jnp.issubdtype(aval.dtype, jax.dtypes.prng_key):
        return Tracked(value, None)
    value = np.asarray(value).astype(aval.dtype)
    if not _is_inexact(aval):
        return Tracked(value, None)
    return Tracked(value.astype(_wide(aval.dtype)), np.zeros(aval.shape))


def _interpret(jaxpr, args):
    known = dict(zip(jaxpr.invars, args, strict=True))
    pairs = zip(jaxpr.constvars, jaxpr.consts, strict=True)
    known |= {var: _given(value, var.aval) for var, value in pairs}

    def read(atom):
        return _given(atom.val, atom.aval) if isinstance(atom, core.Literal) else known[atom]

    for eqn in jaxpr.eqns:
        rule = _CONTROL.get(eqn.primitive.name)
        operands = list(map(read, eqn.invars))
        results = rule(eqn.params, operands) if rule else _tracked(eqn, operands)
        known.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


# Control flow


def _scan(params, args):
    consts, carries, xs = map(list, params["ft_in"].update(args).unpack())
    times, steps = range(params["length"]), {}
    for time in reversed(times) if params["reverse"] else times:
        now = [Tracked(x[time], None if v is None else v[time]) for x, v in xs]
        results = _interpret(params["jaxpr"], [*consts, *carries, *now])
        carries, steps[time] = results[: len(carries)], results[len(carries) :]

    def stacked(*parts):
        return (np if isinstance(parts[0], np.ndarray | np.generic) else jnp).stack(parts)

    return [*carries, *jax.tree.map(stacked, *map(steps.get, times))]


def _while(params, args):
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    state = args[second:]
    while (goes := _interpret(params["cond_jaxpr"], [*args[:first], *state])[0].value).any():

        def where_going(new, old, goes=goes):
            flags = goes.reshape(goes.shape + (1,) * (new.ndim - goes.ndim))
            return np.where(flags, new, old) if goes.ndim else new

        after = _interpret(params["body_jaxpr"], [*args[first:second], *state])
        state = jax.tree.map(where_going, after, state)
    return state


def _linear_solve(params, args):
    lengths = params["const_lengths"]
    consts = args[lengths.matvec + lengths.vecmat :][: lengths.solve]
    return _interpret(params["jaxprs"].solve, [*consts, *args[sum(lengths) :]])


def _call(params, args):
    return _interpret(params.get("jaxpr") or params["call_jaxpr"], args)


_CONTROL = {
    "scan": _scan,
    "while": _while,
    "cond": lambda params, args: _interpret(params["branches"][args[0].value], args[1:]),
    "custom_linear_solve": _linear_solve,
    "debug_callback": lambda params, args: [],
    **dict.fromkeys(["jit", "remat2", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call"], _call),
}

# Values

_ARITHMETIC = {
    **{
        name: getattr(lax_reference, name) for name in ["add", "sub", "mul", "div", "rem", "square"]
    },
    "add_any": np.add,
    "one_minus_square": lambda x: 1 - x * x,
}
_FUNCTIONS = {
    **{
        name: getattr(lax_reference, name)
        for name in [
            "exp",
            "expm1",
            "log",
            "log1p",
            "tanh",
            "sin",
            "cos",
            "atan",
            "atan2",
            "asinh",
            "sqrt",
            "rsqrt",
        ]
    },
    **{"logistic": scipy.special.expit, "erf": scipy.special.erf, "erf_inv": scipy.special.erfinv},
}
# These round nothing.
_SELECTIONS = {
    name: getattr(lax_reference, name)
    for name in [
        "neg",
        "max",
        "min",
        "abs",
        "sign",
        "floor",
        "clamp",
        "eq",
        "ne",
        "lt",
        "le",
        "gt",
        "ge",
        "is_finite",
    ]
} | {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert}
_ELEMENTWISE = _ARITHMETIC | _FUNCTIONS | _SELECTIONS
_PARTS = {"real": np.real, "imag": np.imag, "conj": np.conj, "complex": lambda x, y: x + 1j * y}
_MOVES = {
    "broadcast_in_dim": lambda p, x: lax_reference.broadcast_in_dim(
        x, p["shape"], p["broadcast_dimensions"]
    ),
    "concatenate": lambda p, *parts: np.concatenate(parts, p["dimension"]),
    "copy": lambda p, x: x,
    "pad": lambda p, x, fill: lax_reference.pad(x, fill, p["padding_config"]),
    "reduce_max": lambda p, x: x.max(tuple(p["axes"])),
    "reshape": lambda p, x: lax_reference.reshape(x, p["new_sizes"], p["dimensions"]),
    "rev": lambda p, x: np.flip(x, p["dimensions"]),
    "select_n": lambda p, which, *cases: np.choose(which.astype(int), cases),
    "slice": lambda p, x: lax_reference.slice(
        x, p["start_indices"], p["limit_indices"], p["strides"]
    ),
    "split": lambda p, x: np.split(x, np.cumsum(p["sizes"])[:-1], p["axis"]),
    "squeeze": lambda p, x: x.squeeze(tuple(p["dimensions"])),
    "stack": lambda p, *parts: np.stack(parts, p["axis"]),
    "stop_gradient": lambda p, x: x,
    "tile": lambda p, x: np.tile(x, p["reps"]),
    "transpose": lambda p, x: x.transpose(p["permutation"]),
    "unstack": lambda p, x: list(np.moveaxis(x, p["axis"], 0)),
}
_OTHERS = {
    "convert_element_type": lambda p, x: x,
    "dot_general": lambda p, x, y: lax_reference.dot_general(x, y, p["dimension_numbers"]),
    "integer_pow": lambda p, x: x ** p["y"],
    "iota": lambda p: np.indices(p["shape"])[p["dimension"]],
    "reduce_sum": lambda p, x: x.sum(tuple(p["axes"])),
}
_INDEXING = ("gather", "scatter", "dynamic_slice", "dynamic_update_slice", "scatter-max")
_SUMS, _PRODUCTS = ("reduce_sum", "cumsum", "scatter-add"), ("dot_general", "conv_general_dilated")
_ON_BITS = ("bitcast_convert_type", "nextafter", "pure_callback")


def _values(eqn, arrays, **changes):
    """The equation's results on these arrays. What NumPy lacks, JAX runs eagerly."""
    name, params = eqn.primitive.name, eqn.params | changes
    if all(isinstance(each, np.ndarray | np.generic) for each in arrays):
        if function := _ELEMENTWISE.get(name) or _PARTS.get(name):
            return [function(*arrays)]
        if function := _MOVES.get(name) or _OTHERS.get(name):
            results = function(params, *arrays)
            return results if eqn.primitive.multiple_results else [results]
    function = functools.partial(eqn.primitive.bind, **params)
    if name in _ON_BITS:
        arrays = [each.astype(var.aval.dtype) for each, var in zip(arrays, eqn.invars, strict=True)]
    elif name.startswith("scatter"):  # Its parameters hold a jaxpr of the narrow type.
        function = functools.partial(
            getattr(jax.lax, name.replace("-", "_")),
            **{key: params[key] for key in ("dimension_numbers", "mode")},
        )
    elif "preferred_element_type" in params:
        function = functools.partial(function, preferred_element_type=None)
    is_wide = any(each.dtype in (float, complex) for each in arrays)
    with jax.enable_x64(True) if is_wide else contextlib.nullcontext():
        results = function(*arrays)
    return results if eqn.primitive.multiple_results else [results]


def _tracked(eqn, operands):
    results = []
    for value, var in zip(_values(eqn, [it.value for it in operands]), eqn.outvars, strict=True):
        if not jnp.issubdtype(var.aval.dtype, jax.dtypes.prng_key):
            is_inexact = _is_inexact(var.aval)
            dtype = _wide(var.aval.dtype) if is_inexact else var.aval.dtype
            value = np.asarray(value)
            value = (value if dtype.kind == "c" else value.real).astype(dtype)
        results.append(value)
    if not any(_is_inexact(var.aval) for var in eqn.outvars):
        return [Tracked(value, None) for value in results]
    pairs = zip(results, _variances(eqn, operands, results), eqn.outvars, strict=True)
    return [
        Tracked(value, _finite(variance, value) if _is_inexact(var.aval) else None)
        for value, variance, var in pairs
    ]


# Errors


def _finite(variance, value):
    return np.broadcast_to(np.nan_to_num(np.float64(variance), nan=0, posinf=0), value.shape)


def _variances(eqn, operands, results):
    name, result = eqn.primitive.name, results[0]
    unit = max(
        float(jnp.finfo(it.aval.dtype).eps) / 2 for it in eqn.outvars if _is_inexact(it.aval)
    )
    inexact = [each for each in operands if each.variance is not None]

    def squared(x, unit=1.0):
        return np.nan_to_num(abs(unit * x) ** 2, nan=0, posinf=0)

    def applied(replace):
        arrays = [it.value if it.variance is None else replace(it) for it in operands]
        found = _values(eqn, arrays, **{"fill_value": 0} if name == "gather" else {})
        return list(map(np.asarray, found))

    if name in _MOVES or name in _INDEXING:
        return applied(lambda it: it.variance)
    if name in _PARTS or name in ("convert_element_type", "iota"):
        is_narrowed = any(it.aval.dtype != eqn.outvars[0].aval.dtype for it in eqn.invars)
        return [sum(it.variance for it in inexact) + squared(result, unit) * is_narrowed]
    if name in _SUMS:
        return [
            applied(lambda it: it.variance + squared(it.value, unit))[0] + squared(result, unit)
        ]
    if name in _PRODUCTS:
        in_tf32 = jax.default_backend() == "gpu" and not eqn.params["precision"]
        (x, x_variance), (y, y_variance) = operands
        rounded = x_variance + squared(x, max(unit, _TF32 * in_tf32))
        pairs = (rounded, squared(y)), (squared(x), y_variance)
        return [sum(np.asarray(_values(eqn, it)[0]) for it in pairs) + squared(result, unit)]
    if name in _ELEMENTWISE or name == "integer_pow":
        own = 0 if name in _SELECTIONS and not np.iscomplexobj(operands[0].value) else unit
        variance = squared(result, 4 * own if name in _FUNCTIONS else own)
        for moved in (each for each in inexact if each.variance.any()):
            arrays = [
                it.value + np.sqrt(it.variance) if it is moved else it.value for it in operands
            ]
            variance = variance + squared(_values(eqn, arrays)[0] - result)
        return [variance]
    if name in ("bitcast_convert_type", "nextafter"):
        return [0.0]
    # In a solve, a sort or an FFT, any element may feed any other.
    floats = [*(it.value for it in inexact), *(it for it in results if it.dtype.kind in "fc")]
    largest = max(squared(each, unit).max(initial=0) for each in floats)
    return [4 * (largest + sum(it.variance.max(initial=0) for it in inexact))] * len(results)
