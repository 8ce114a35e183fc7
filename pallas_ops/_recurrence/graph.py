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
from jax.interpreters import ad

from .._core import compat
from .loop import Matrix
from .rewrites import REWRITES

FLOAT32, INT32, BOOL = np.dtype("float32"), np.dtype("int32"), np.dtype(bool)
FLOATS = (np.dtype(jnp.bfloat16), np.dtype("float16"), FLOAT32)
DTYPES = (*FLOATS, INT32, BOOL)

# Named after the primitives that they mean. Results of the first kind need no rounding.
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
_EXACT = _COMPARISONS | {"neg", "abs", "max", "min", "select_n", "and", "or", "xor", "not"}
_ARITHMETIC = {"add", "sub", "mul", "div", "rem", "exp", "log", "sin", "cos", "sqrt", "rsqrt"}
OPERATIONS = _EXACT | _ARITHMETIC | {"fast_exp2", "fast_reciprocal"}
_IDENTITIES = {"copy", "stop_gradient", "convert_element_type", "name"}
ELEMENTWISE = OPERATIONS | _IDENTITIES | REWRITES.keys()
# These change a value's sharding or its variance over a mesh, and nothing else.
RETYPINGS = {"pvary", "reshard", "sharding_constraint"}
_IDLE_ON_SCALARS = RETYPINGS | {"broadcast_in_dim", "reduce_sum", "reshape"}
PLAIN_CALLS = {"jit", "closed_call", "checkpoint", "remat2"}
CUSTOM_CALLS = {"custom_jvp_call", "custom_vjp_call"}

# A cell's product, on scalars. Its transpose is the product with the transposed weights.
_product_p = core.Primitive("product")
_product_p.multiple_results = True


def multiply(
    matrix: Matrix, index: int, weights: Any, operands: Sequence[Array], back: bool = False
) -> list[Array]:
    """`weights` is a stand-in that is never read. Differentiating in it keeps every product."""
    operands = [jnp.asarray(each, matrix.dtype) for each in operands]
    return _product_p.bind(weights, *operands, matrix=matrix, index=index, back=back)


def _transpose_product(
    cotangents: list, _: Any, *operands: Any, matrix: Matrix, index: int, back: bool
) -> list:
    cotangents = [ad.instantiate_zeros(each) for each in cotangents]
    results = multiply(matrix.transposed, index, 0.0, cotangents, not back)
    pairs = zip(results, map(ad.is_undefined_primal, operands), strict=True)
    return [None, *(each.astype(matrix.dtype) if linear else None for each, linear in pairs)]


_product_p.def_abstract_eval(
    lambda *_, matrix, **__: [jax.core.ShapedArray((), FLOAT32)] * matrix.results
)
ad.deflinear2(_product_p, _transpose_product)


class UnsupportedCellError(Exception):
    """The cell does something that the kernels cannot."""


@dataclass(frozen=True)
class Node:
    """`op` is one of OPERATIONS, or one of these, with what `value` then means.

    - "argument": its position. "constant": its bits, as float32 or int32. "convert": nothing.
    - "product", "product_back": which weights, as they are or transposed. It has several results.
    - "result": which result of a product.
    """

    op: str
    args: tuple[int, ...]  # earlier nodes
    dtype: np.dtype
    value: int = 0


def is_float(dtype: np.dtype) -> bool:
    return dtype in FLOATS


def constant_value(node: Node) -> np.generic:
    return np.uint32(node.value).view(INT32 if node.dtype == INT32 else FLOAT32).astype(node.dtype)


def ancestors(nodes: Sequence[Node], roots: Iterable[int], stop: Iterable[int] = ()) -> set[int]:
    """The roots and all that they depend on, not looking behind the nodes in `stop`."""
    found, stop = set(roots), set(stop)
    for index in reversed(range(len(nodes))):
        if index in found and index not in stop:
            found.update(nodes[index].args)
    return found


class Graph:
    """Nodes in an order in which they can be evaluated. A node is known by its index."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._indices: dict[Node, int] = {}
        self._unrounded: set[int] = set()
        self.products: dict[tuple[str, int], int] = {}  # as last traced, by `op` and `value`

    def add(self, op: str, args: Iterable[int], dtype: np.dtype, value: int = 0) -> int:
        node = Node(op, tuple(args), dtype, value)
        if node not in self._indices:
            self._indices[node] = len(self.nodes)
            self.nodes.append(node)
        index = self._indices[node]
        if dtype in FLOATS and self._unrounded.intersection(node.args):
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
        number = np.asarray(value).astype(INT32 if dtype == INT32 else FLOAT32)
        return self.add("constant", (), dtype, int(number.view(np.uint32)))

    def convert(self, index: int, dtype: np.dtype) -> int:
        node = self.nodes[index]
        if node.dtype == dtype:
            return index
        if self.is_widened(index):
            return self.convert(node.args[0], dtype)
        if dtype == BOOL:
            return self.add("ne", (self.convert(index, FLOAT32), self.constant(0)), BOOL)
        if node.dtype == BOOL:
            number = self.add("select_n", (index, self.constant(0), self.constant(1)), FLOAT32)
            return self.convert(number, dtype)
        if FLOAT32 not in (node.dtype, dtype):
            index = self.add("convert", (index,), FLOAT32)
        return self.add("convert", (index,), dtype)

    def is_widened(self, index: int) -> bool:
        """Whether it is a 16-bit value as float32."""
        node = self.nodes[index]
        widens = node.op == "convert" and node.dtype == FLOAT32
        return widens and self.nodes[node.args[0]].dtype in FLOATS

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
        return self.constant(rounded, {"b": BOOL, "i": INT32}.get(aval.dtype.kind, FLOAT32))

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
        name, params = equation.primitive.name, equation.params
        if name in PLAIN_CALLS | CUSTOM_CALLS:
            if compat.is_jax_gaussian(called_jaxpr(equation)):
                return [self.trace(lambda x: jnp.exp(-x * x), args, [FLOAT32])]
            return self._inline(called_jaxpr(equation), args)
        if equation.primitive is _product_p:
            matrix, op = params["matrix"], "product_back" if params["back"] else "product"
            operands = [self.convert(each, matrix.dtype) for each in args[1:]]
            product = self.add(op, operands, matrix.dtype, params["index"])
            self.products[op, params["index"]] = product
            return [self.add("result", (product,), FLOAT32, i) for i in range(matrix.results)]
        if name not in ELEMENTWISE | _IDLE_ON_SCALARS:
            raise UnsupportedCellError(f"the cell uses {name}")
        result, is_identity = equation.outvars[0].aval, name in _IDENTITIES | _IDLE_ON_SCALARS
        if result.shape:
            raise UnsupportedCellError(f"the cell is not elementwise at {name}")
        if is_identity and self.nodes[args[0]].op == "constant":
            return [self._literal(constant_value(self.nodes[args[0]]), result)]
        working, dtypes = _working_dtype(result.dtype), [self.nodes[each].dtype for each in args]
        if is_identity:
            index = self.convert(args[0], working)
        elif name in REWRITES:
            used = {key: value for key, value in params.items() if key != "accuracy"}
            index = self.trace(functools.partial(REWRITES[name], **used), args, dtypes)
        elif not is_supported(equation):
            raise UnsupportedCellError(f"the cell uses {name} on {dtypes[0]}")
        elif name == "select_n" and args[1] == args[2]:
            index = args[1]
        elif dtypes[-1] == BOOL and name in _COMPARISONS | {"max", "min"}:
            numbers = [self.convert(each, FLOAT32) for each in args]
            index = self.add(name, numbers, BOOL if name in _COMPARISONS else FLOAT32)
            index = self.convert(index, BOOL)
        else:
            index = self.add(name, args, working)
        if name not in _EXACT and index not in self._unrounded:
            index = self._widen(self.convert(index, result.dtype))
        return [index]


def is_supported(equation: Any) -> bool:
    """Two of the elementwise primitives take only one dtype first."""
    wanted = {"select_n": BOOL, "rem": INT32}.get(equation.primitive.name)
    return wanted is None or equation.invars[0].aval.dtype == wanted


def called_jaxpr(equation: Any) -> Any:
    return equation.params.get("jaxpr") or equation.params["call_jaxpr"]


def _working_dtype(dtype: np.dtype) -> np.dtype:
    if dtype not in DTYPES:
        raise UnsupportedCellError(f"kernels compute in {', '.join(map(str, DTYPES))}, got {dtype}")
    return FLOAT32 if dtype in FLOATS else dtype
