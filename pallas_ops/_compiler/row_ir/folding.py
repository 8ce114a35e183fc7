"""Constant folding for a loop's indices, by the rules that build row programs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import Var

from pallas_ops._compiler.loop_ir.ops import Op, aval_of

from .builder import Builder
from .ir import Node
from .rule import Site
from .rules import RULES, obstacles

_MOST_FOLDED = 256  # elements of an array


class _Folder(Builder):
    """Also folds the division of integers, as in the shifts of `jnp.roll`."""

    def map(self, name: str, *args: Any, dtype: Any = None) -> Node:
        node = super().map(name, *args, dtype=dtype)
        if name not in ("div", "rem") or any(each.op != "constant" for each in node.args):
            return node
        x, y = (each.detail for each in node.args)
        return self.constant(np.fmod(x, y) if name == "rem" else (x - np.fmod(x, y)) // y, x.dtype)


def known_indices(ops: Sequence[Op]) -> dict[Var, np.ndarray]:
    """The small arrays of integers and flags that these operations compute from constants."""
    builder, nodes = _Folder(), dict[Var, Node]()
    for op in ops:
        types = list(map(aval_of, op.outvars))
        is_wanted = all(it.size <= _MOST_FOLDED and it.dtype.kind in "biu" for it in types)
        if is_wanted and op.name in RULES and nodes.keys() >= set(op.invars) and not obstacles(op):
            args, shapes = [nodes[each] for each in op.invars], [each.shape for each in types]
            made = RULES[op.name].build(builder, Site(op, args, shapes, types[0].dtype))
            nodes.update(zip(op.outvars, [made] if isinstance(made, Node) else made, strict=True))
    return {var: node.detail for var, node in nodes.items() if node.op == "constant"}
