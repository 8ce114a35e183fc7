"""The rules for the operations of `loop_ir/points.py`. They keep the points' axis parallel."""

from pallas_ops._compiler.loop_ir.ops import Op, dtype_of, shape_of
from pallas_ops._compiler.loop_ir.points import COMBINERS

from .builder import Builder
from .elementwise import ON_BOOLEANS
from .ir import Node
from .maps import BOOL, INT32
from .rule import Rule, Signature, Site


def _labels(op: Op) -> range:
    return range(len(shape_of(op.invars[0])))


def _coordinate(b: Builder, site: Site) -> Node:
    return b.across("coordinate", (), INT32, site.shape, site.params["axis"])


def _neighbour(b: Builder, site: Site) -> Node:
    (x,) = site.args
    return b.across("neighbour", [x], x.dtype, x.shape, site.params["shifts"])


def _total(b: Builder, site: Site) -> Node:
    x, combiner = (
        b.widened(b.reshape(site.args[0], site.shape)),
        COMBINERS[site.params["reduction"]],
    )
    combiner = ON_BOOLEANS.get(combiner, combiner) if x.dtype == BOOL else combiner
    return b.convert(b.across("total", [x], x.dtype, x.shape, combiner), site.dtype)


def _gathered(b: Builder, site: Site) -> Node:
    return b.across("gathered", site.args, site.args[0].dtype, site.shape)


def _placed(b: Builder, site: Site) -> Node:
    values = b.convert(site.args[0], dtype_of(site.op.outvars[0]))
    return b.across("placed", [values, site.args[1]], values.dtype, site.shape)


RULES = {
    "coordinate": Rule(lambda op: Signature([], [[0]]), _coordinate, is_move=True),
    "neighbour": Rule(lambda op: Signature([_labels(op)], [_labels(op)]), _neighbour),
    "total": Rule(lambda op: Signature([_labels(op)], [_labels(op)[1:]]), _total),
    "gathered": Rule(lambda op: Signature([_labels(op)], [[None, *_labels(op)[1:]]]), _gathered),
    "placed": Rule(lambda op: Signature([_labels(op)] * 2, [[None]]), _placed),
}
