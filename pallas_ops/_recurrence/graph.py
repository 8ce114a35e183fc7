"""A cell as a graph of scalar operations, which is all that either kernel has to implement.

Tracing inlines nested and custom-derivative calls, rewrites what a kernel lacks, and merges equal
nodes. Arithmetic is float32: a 16-bit value is widened when read and rounded when computed.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

FLOAT32, BOOL = np.dtype("float32"), np.dtype(bool)
FLOATS = (np.dtype(jnp.bfloat16), np.dtype("float16"), FLOAT32)

# Named after the `jax.lax` functions that they mean. Results of the first kind need no rounding.
_EXACT = {
    "neg",
    "abs",
    "max",
    "min",
    "select_n",
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
    "and",
    "or",
    "not",
}
OPERATIONS = _EXACT | {"add", "sub", "mul", "div", "exp", "log", "tanh", "sqrt", "rsqrt"}
_IDENTITIES = {"copy", "stop_gradient", "broadcast_in_dim", "reshape", "convert_element_type"}
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}


def _integer_pow(x: Array, *, y: int) -> Array:
    power = functools.reduce(jnp.multiply, [x] * abs(y)) if y else jnp.ones_like(x)
    return 1 / power if y < 0 else power


_REWRITES: dict[str, Callable[..., Array]] = {
    "add_any": lambda x, y: x + y,
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "integer_pow": _integer_pow,
    "logistic": lambda x, **_: 1 / (1 + jnp.exp(-x)),
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "square": lambda x: x * x,
}


class UnsupportedCellError(Exception):
    """The cell does something that the kernels cannot."""


@dataclass(frozen=True)
class Node:
    op: str  # "argument", "constant", "convert" or one of OPERATIONS
    args: tuple[int, ...]  # earlier nodes
    dtype: np.dtype
    value: int = 0  # an argument's position, or a constant's bits as float32


def constant_value(node: Node) -> np.generic:
    return np.uint32(node.value).view(np.float32).astype(node.dtype)


class Graph:
    """Nodes in an order in which they can be evaluated. A node is known by its index."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._indices: dict[Node, int] = {}
        self._unrounded: set[int] = set()

    def add(self, op: str, args: Iterable[int], dtype: np.dtype, value: int = 0) -> int:
        node = Node(op, tuple(args), dtype, value)
        if node not in self._indices:
            self._indices[node] = len(self.nodes)
            self.nodes.append(node)
        index = self._indices[node]
        if dtype != BOOL and self._unrounded.intersection(node.args):
            self._unrounded.add(index)
        return index

    def argument(self, dtype: np.dtype) -> int:
        return self.add("argument", (), dtype, len(self.nodes))

    def cotangent(self, dtype: np.dtype) -> int:
        """An argument whose descendants stay in float32 until they are stored."""
        index = self.argument(dtype)
        self._unrounded.add(index)
        return index

    def constant(self, value: Any, dtype: np.dtype = FLOAT32) -> int:
        return self.add("constant", (), dtype, int(np.float32(value).view(np.uint32)))

    def convert(self, index: int, dtype: np.dtype) -> int:
        node = self.nodes[index]
        if node.dtype == dtype:
            return index
        if node.op == "convert" and node.dtype == FLOAT32:
            return self.convert(node.args[0], dtype)
        if dtype == BOOL:
            return self.add("ne", (self.convert(index, FLOAT32), self.constant(0)), BOOL)
        if node.dtype == BOOL:
            number = self.add("select_n", (index, self.constant(0), self.constant(1)), FLOAT32)
            return self.convert(number, dtype)
        if FLOAT32 not in (node.dtype, dtype):
            index = self.add("convert", (index,), FLOAT32)
        return self.add("convert", (index,), dtype)

    def ancestors(self, roots: Iterable[int], stop: Iterable[int] = ()) -> set[int]:
        """The roots and all that they depend on, not looking behind the nodes in `stop`."""
        found, stop = set(roots), set(stop)
        for index in reversed(range(len(self.nodes))):
            if index in found and index not in stop:
                found.update(self.nodes[index].args)
        return found

    def trace(self, function: Callable[..., Any], arguments: Any, dtypes: Any) -> Any:
        """Adds `function(*arguments)`, traced on scalars of `dtypes`.

        Returns the results' nodes, each in the dtype that the function gave it, or in float32 if
        it descends from a cotangent.
        """
        scalars = jax.tree.map(lambda dtype: jax.ShapeDtypeStruct((), dtype), dtypes)
        jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*scalars)
        indices = self._inline(jaxpr, [self._widen(each) for each in jax.tree.leaves(arguments)])
        return jax.tree.map(
            lambda result, index: (
                index if index in self._unrounded else self.convert(index, result.dtype)
            ),
            results,
            jax.tree.unflatten(jax.tree.structure(results), indices),
        )

    def _widen(self, index: int) -> int:
        return self.convert(index, _working_dtype(self.nodes[index].dtype))

    def _literal(self, value: Any, aval: Any) -> int:
        if isinstance(value, jax.core.Tracer) or aval.shape:
            raise UnsupportedCellError("the cell captures an array")
        rounded = np.asarray(value).astype(aval.dtype)
        return self.constant(rounded, BOOL if aval.dtype == BOOL else FLOAT32)

    def _inline(self, jaxpr: Any, arguments: Sequence[int]) -> list[int]:
        known = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, value in zip(jaxpr.constvars, jaxpr.consts, strict=True):
            known[variable] = self._literal(value, variable.aval)

        def read(atom: Any) -> int:
            return (
                self._literal(atom.val, atom.aval)
                if isinstance(atom, core.Literal)
                else known[atom]
            )

        for equation in jaxpr.eqns:
            results = self._equation(equation, [read(atom) for atom in equation.invars])
            known.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _equation(self, equation: Any, args: list[int]) -> list[int]:
        name = equation.primitive.name
        if name in _CALLS:
            return self._inline(equation.params.get("jaxpr") or equation.params["call_jaxpr"], args)
        if name not in OPERATIONS | _IDENTITIES | _REWRITES.keys():
            raise UnsupportedCellError(f"the cell uses {name}")
        result = equation.outvars[0].aval
        if result.shape:
            raise UnsupportedCellError(f"the cell is not elementwise at {name}")
        if name in _IDENTITIES and self.nodes[args[0]].op == "constant":
            return [self._literal(constant_value(self.nodes[args[0]]), result)]
        working = _working_dtype(result.dtype)
        if name in _IDENTITIES:
            index = self.convert(args[0], working)
        elif name in _REWRITES:
            rewrite = functools.partial(_REWRITES[name], **equation.params)
            index = self.trace(rewrite, args, [FLOAT32] * len(args))
        else:
            index = self.add(name, args, working)
        if name not in _EXACT and index not in self._unrounded:
            index = self._widen(self.convert(index, result.dtype))
        return [index]


def _working_dtype(dtype: np.dtype) -> np.dtype:
    if dtype == BOOL:
        return BOOL
    if dtype not in FLOATS:
        raise UnsupportedCellError(f"it computes in bfloat16, float16 and float32, got {dtype}")
    return FLOAT32
