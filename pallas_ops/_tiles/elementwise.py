"""Turns an elementwise equation into a function of arrays of any one shape.

A custom derivative's rule is traced at the shapes that its code expects, and turned likewise.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from .._recurrence.graph import (
    CUSTOM_CALLS,
    DTYPES,
    ELEMENTWISE,
    PLAIN_CALLS,
    RETYPINGS,
    UnsupportedCellError,
    called_jaxpr,
    is_float,
    is_supported,
)
from .body import bind

type Function = Callable[..., Sequence[Array]]
NAMES = ELEMENTWISE | CUSTOM_CALLS | RETYPINGS
_RESHAPES = {"broadcast_in_dim", "reshape", "squeeze"}


def function_of(equation: Any, place: str) -> Function:
    """`place` is the line of the step that it stands for."""
    name = equation.primitive.name
    if name == "convert_element_type":
        return lambda x: [x.astype(equation.params["new_dtype"])]
    if name in RETYPINGS | _RESHAPES:
        return lambda *args: args
    if name in CUSTOM_CALLS:
        return _Custom(equation, place).function()
    if name == "select_n" and not is_supported(equation):
        return _select_by_index
    return functools.partial(bind, equation)


def _select_by_index(index: Array, first: Array, *others: Array) -> list[Array]:
    for i, case in enumerate(others, 1):
        first = jnp.where(index == i, case, first)
    return [first]


def first_true(*flags: Array) -> list[Array]:
    """`argmax` over booleans, as `jnp.select` takes it."""
    index = jnp.zeros_like(flags[0], jnp.int32)
    for i, flag in reversed(list(enumerate(flags))):
        index = jnp.where(flag, i, index)
    return [index]


def _evaluate(
    jaxpr: Any, args: Sequence[Array], place: str, sums: Sequence[Any] = ()
) -> list[Array]:
    """Takes the equations in `sums` for identities."""

    def filled(value: Any, aval: Any) -> Array:
        if isinstance(value, jax.core.Tracer) or aval.shape:
            raise UnsupportedCellError(f"the custom derivative at {place} captures an array")
        return jnp.full_like(args[0], np.asarray(value).astype(aval.dtype), aval.dtype)

    def read(atom: Any) -> Array:
        return filled(atom.val, atom.aval) if isinstance(atom, core.Literal) else known[atom]

    known = dict(zip(jaxpr.invars, args, strict=True))
    for variable, value in zip(jaxpr.constvars, jaxpr.consts, strict=True):
        known[variable] = filled(value, variable.aval)
    for equation in jaxpr.eqns:
        inputs = [read(atom) for atom in equation.invars]
        if any(equation is each for each in sums):
            results: Sequence[Array] = inputs
        elif equation.primitive.name in PLAIN_CALLS and inputs:
            results = _evaluate(called_jaxpr(equation), inputs, place)
        else:
            _check(equation, place)
            results = function_of(equation, place)(*inputs)
        known.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _check(equation: Any, place: str) -> None:
    """Shapes may differ only as they do in NumPy's broadcasting."""
    name, result = equation.primitive.name, equation.outvars[0].aval if equation.outvars else None
    fits = name in NAMES and result is not None and (result.dtype in DTYPES or not result.shape)
    if name in _RESHAPES and result is not None:
        shape = equation.invars[0].aval.shape
        trailing = tuple(range(result.ndim - len(shape), result.ndim))
        if name == "broadcast_in_dim":
            fits = tuple(equation.params["broadcast_dimensions"]) == trailing
        else:
            fits = (1,) * result.ndim + shape == (1,) * len(shape) + result.shape
    if not fits:
        raise UnsupportedCellError(f"{name} at {place}, under a custom derivative, has no kernel")


class _Custom:
    """A `custom_jvp` or `custom_vjp` call."""

    def __init__(self, equation: Any, place: str) -> None:
        self.equation, self.place = equation, place
        self.types = [each.aval for each in equation.invars]
        self.result_types = [each.aval for each in equation.outvars]
        first = equation.params["num_consts"]
        self.moving = [
            i for i, each in enumerate(self.types) if i >= first and is_float(each.dtype)
        ]
        self.floats = [i for i, each in enumerate(self.result_types) if is_float(each.dtype)]

    def function(self) -> Function:
        def primal(*args: Array) -> list[Array]:
            return _evaluate(called_jaxpr(self.equation), args, self.place)

        if self.equation.primitive.name == "custom_jvp_call":
            with_jvp = jax.custom_jvp(primal)
            with_jvp.defjvp(self._jvp)
            return with_jvp
        with_vjp = jax.custom_vjp(primal)
        with_vjp.defvjp(lambda *args: (_evaluate(self._forward, args, self.place), args), self._vjp)
        return with_vjp

    def _jvp(self, args: Sequence[Array], tangents: Sequence[Array]) -> tuple[list, list]:
        count = len(self.result_types)
        values = _evaluate(
            self._pushforward, [*args, *(tangents[i] for i in self.moving)], self.place
        )
        moved = dict(zip(self.floats, values[count:], strict=True))
        still = np.zeros(args[0].shape, jax.dtypes.float0)
        return values[:count], [moved.get(i, still) for i in range(count)]

    def _vjp(self, args: Sequence[Array], cotangents: Sequence[Array]) -> tuple:
        jaxpr, sums = self._pullback
        gradients = _evaluate(
            jaxpr, [*args, *(cotangents[i] for i in self.floats)], self.place, sums
        )
        return tuple(map(dict(zip(self.moving, gradients, strict=True)).get, range(len(args))))

    @functools.cached_property
    def _pushforward(self) -> Any:
        def rule(args: list[Array], tangents: list[Array]) -> tuple[list[Array], list[Array]]:
            results, moved = jax.jvp(
                self._of_moving(args), [[args[i] for i in self.moving]], [tangents]
            )
            return results, [moved[i] for i in self.floats]

        return self._trace(rule, [self.types[i] for i in self.moving])

    @functools.cached_property
    def _forward(self) -> Any:
        """The forward rule of a `custom_vjp`, which second derivatives see in place of its body."""

        def rule(args: list[Array], _: list[Array]) -> list[Array]:
            return jax.vjp(self._of_moving(args), [args[i] for i in self.moving])[0]

        return self._trace(rule, [])

    @functools.cached_property
    def _pullback(self) -> tuple[Any, list[Any]]:
        def rule(args: list[Array], cotangents: list[Array]) -> list[Array]:
            def floats(moving: list[Array]) -> list[Array]:
                return list(map(self._of_moving(args)(moving).__getitem__, self.floats))

            return jax.vjp(floats, [args[i] for i in self.moving])[1](cotangents)[0]

        jaxpr = self._trace(rule, [self.result_types[i] for i in self.floats])
        smaller = [each for each in jaxpr.outvars if each.aval.shape != self.result_types[0].shape]
        return jaxpr, [each for atom in smaller for each in self._final_sum(jaxpr, atom)]

    def _final_sum(self, jaxpr: Any, atom: Any) -> list[Any]:
        """The sum that gives a broadcast argument its gradient, which the engine takes itself."""
        makers = {each: equation for equation in jaxpr.eqns for each in equation.outvars}
        shape, chain = self.result_types[0].shape, list[Any]()
        padded = (1,) * (len(shape) - atom.aval.ndim) + atom.aval.shape
        while not isinstance(atom, core.Literal) and atom in makers:
            equation = makers[atom]
            readers = sum(any(atom is each for each in other.invars) for other in jaxpr.eqns)
            name, passes_on = equation.primitive.name, _RESHAPES | {"convert_element_type", "neg"}
            if readers > bool(chain) or name not in passes_on | {"reduce_sum"}:
                break
            chain.append(equation)
            atom = equation.invars[0]
            if name == "reduce_sum":
                kept = tuple(1 if i in equation.params["axes"] else n for i, n in enumerate(shape))
                if atom.aval.shape == shape and kept == padded:
                    return [each for each in chain if each.primitive.name in _RESHAPES | {name}]
                break
        if isinstance(atom, core.Literal) and atom.val == 0:
            return []
        raise UnsupportedCellError(
            f"custom_vjp_call at {self.place} gives a broadcast argument more than a plain sum"
        )

    def _of_moving(self, args: list[Array]) -> Callable[[list[Array]], list[Array]]:
        def function(moving: list[Array]) -> list[Array]:
            given = dict(zip(self.moving, moving, strict=True))
            return bind(self.equation, *(given.get(i, each) for i, each in enumerate(args)))

        return function

    def _trace(self, rule: Callable[..., Any], types: list[Any]) -> Any:
        try:
            return jax.make_jaxpr(rule)(self.types, types)
        except Exception as error:  # `lax.scan` raises it again, if it is ever differentiated
            raise UnsupportedCellError(
                f"the custom derivative at {self.place} fails: {error}"
            ) from error
