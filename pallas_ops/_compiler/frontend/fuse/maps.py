"""Turns a `lax.map` into a `vmap`, so that its steps become rows of the loops inside it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from pallas_ops._compat import compat
from pallas_ops._compiler.frontend.scan.call import ScanCall, analyse
from pallas_ops._compiler.loop_ir.ops import CUSTOM_CALLS, bytes_of
from pallas_ops._compiler.lowering.pipeline import with_dtypes_of
from pallas_ops._compiler.passes import chunks, fusion, products
from pallas_ops._compiler.passes.carries import terms_added
from pallas_ops._runtime import purity

from .found import Found

_HELD_BY_KERNELS = 7  # An `Allowance` lets kernels take this multiple of their streams' bytes.


def side_by_side(
    call: ScanCall, operands: Sequence[Any]
) -> Callable[[Callable[..., Any]], list[Array]] | None:
    """Returns a function that runs the steps under `vmap`, a chunk at a time, or None.

    The steps must be independent, and several must fit in memory. That function takes another,
    which evaluates a jaxpr and fuses its loops.
    """
    scan = analyse(call)
    # The transpose of a map carries only the gradients that its steps share.
    if not all(call.is_backward and terms_added(scan.loop, each) for each in scan.loop.carries):
        return None
    held = fusion.peak_of(call.jaxpr, lambda op: None) + sum(map(bytes_of, scan.loop.carries))
    most = scan.allowance.spare // max(_HELD_BY_KERNELS * compat.mapped_copies() * held, 1)
    steps = chunks.equal_chunks(call.length, min(most, call.length))
    return functools.partial(_run, call, steps, operands) if steps > 1 else None


def may_be_mapped(found: Found, is_transposed: bool) -> bool:
    """Whether the loop is a map around other loops, with a step that is safe under `vmap`.

    Under `vmap` every branch runs, and a finished `while_loop`'s body runs on.
    """
    if (
        found.is_while
        or not (found.inner_loops or found.holds_settled_loops)
        or found.why_not_arrays
    ):
        return False
    if compat.scan_layout(found)[1] and not is_transposed:
        return False
    for eqn in found.equations:
        name, inside = eqn.primitive.name, list(purity.nested([eqn]))[1:]
        is_branching = name == "cond" and not eqn.params.get("branches_platforms")
        has_rule = name in CUSTOM_CALLS and not compat.is_jax_own(eqn.params["call_jaxpr"])
        holds_while = name == "while" and any(each.primitive.name == "while" for each in inside)
        if (
            is_branching
            or has_rule
            or holds_while
            or purity.why_impure(eqn)
            or not purity.is_known(name)
        ):
            return False
    return True


def _run(
    call: ScanCall, steps: int, operands: Sequence[Any], fuse: Callable[..., Any]
) -> list[Array]:
    consts, init, xs = call.parts(operands)
    step = core.jaxpr_as_fun(products.with_true_float32(call.jaxpr))

    def advance(length: int, totals: list[Array], xs: list[Array]) -> list[Array]:
        def together(consts: list[Array], totals: list[Array], xs: list[Array]) -> list[Array]:
            zeros = list(map(jnp.zeros_like, totals))
            made = jax.vmap(lambda now: step(*consts, *zeros, *now), axis_size=length)(xs)
            sums = (total + terms.sum(0) for total, terms in zip(totals, made, strict=False))
            return [*sums, *made[len(totals) :]]

        with with_dtypes_of(call.jaxpr):
            jaxpr = jax.make_jaxpr(together)(consts, totals, xs)
        return fuse(jaxpr, *consts, *totals, *xs)

    return chunks.run(steps, call.length, call.reverse, advance, init, xs)
