"""The key of a step in the tuning cache. It is a stored format, so it must not change.

It hashes the names of the step's operations. Plain calls are inlined, hints and casts of literals
are left out, and a product of `concatenate([x, h])` counts as its parts.
"""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend import core

from pallas_ops._compiler.loop_ir import hints
from pallas_ops._compiler.loop_ir.loop import Loop
from pallas_ops._compiler.loop_ir.ops import asks_for_float32, called_jaxpr
from pallas_ops._runtime.purity import nested

_OPENED = ("jit", "closed_call", "checkpoint", "remat2")


class _Digested(NamedTuple):
    is_looped: bool = False
    is_literal: bool = False
    parts: Sequence["_Digested"] = ()  # if it is a concatenation
    axis: int = 0


def digest(jaxpr: Any, consts: int, carries: int, loop: Loop) -> str:
    changing = [
        before is not after
        for before, after in zip(jaxpr.invars[consts:][:carries], jaxpr.outvars, strict=False)
    ]
    looped = [*[False] * consts, *changing, *[False] * (len(jaxpr.invars) - consts - carries)]
    names: list[str] = []
    _list(names, jaxpr, list(map(_Digested, looped)))
    is_fine = any(op.name == "dot_general" and asks_for_float32(op) for op in loop.core)
    text = f"{' '.join(names)} {'HIGHEST' if is_fine else 'DEFAULT'}"
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _list(names: list[str], jaxpr: Any, args: Sequence[_Digested]) -> list[_Digested]:
    known = dict(zip(jaxpr.invars, args, strict=True))
    known |= dict.fromkeys(jaxpr.constvars, _Digested(is_literal=True))

    def read(atom: Any) -> _Digested:
        return _Digested(is_literal=True) if isinstance(atom, core.Literal) else known[atom]

    for eqn in jaxpr.eqns:
        name, given = eqn.primitive.name, list(map(read, eqn.invars))
        results = [_Digested(any(value.is_looped for value in given))] * len(eqn.outvars)
        if any(inner.primitive.name == hints.ACTIVE for inner in nested([eqn])):
            pass
        elif name in _OPENED:
            results = _list(names, called_jaxpr(eqn), given)
        elif (
            name == "convert_element_type" and given[0].is_literal and not eqn.invars[0].aval.shape
        ):
            results = given
        elif name == "dot_general":
            names += _of_product(eqn, given)
        else:
            names.append(name)
            if name == "concatenate":
                results = [results[0]._replace(parts=given, axis=eqn.params["dimension"])]
        known.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _of_product(eqn: Any, given: Sequence[_Digested]) -> list[str]:
    side, (summed, (batched, _)) = int(given[1].is_looped), eqn.params["dimension_numbers"]
    is_float = jnp.issubdtype(eqn.invars[side].aval.dtype, jnp.floating)

    def of(vectors: _Digested) -> list[str]:
        is_mixed = {part.is_looped for part in vectors.parts} == {True, False}
        if batched or not (is_float and is_mixed and vectors.axis in summed[side]):
            return ["dot_general"]
        first, *rest = map(of, vectors.parts)
        return ["split", *first, *(name for part in rest for name in (*part, "add"))]

    names, is_narrow = of(given[side]), eqn.outvars[0].aval.dtype.itemsize < 4
    return names + ["convert_element_type"] * (len(names) > 1 and is_narrow)
