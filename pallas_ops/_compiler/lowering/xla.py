"""A model of XLA's time for a loop, or for the work around a kernel, at any depth of nesting."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pallas_ops._compat import compat
from pallas_ops._compiler.loop_ir.loop import TYPICAL_TURNS, Kind, Loop, loop_of
from pallas_ops._compiler.loop_ir.ops import (
    ALIASES,
    CUSTOM_CALLS,
    Op,
    aval_of,
    bytes_of,
    called_jaxpr,
    dtype_of,
    flattened,
    is_exact,
    product_dtype,
    shape_of,
)
from pallas_ops._compiler.passes import foreign, fusion, products
from pallas_ops._compiler.row_ir.rules import instructions
from pallas_ops._runtime import tuning
from pallas_ops._runtime.device import Card
from pallas_ops._runtime.purity import nested

# Each of these is a launch of its own, or ends a fused one.
_SOLVES = ("cholesky", "lu", "tri", "custom_linear", "geq", "householder", "ormqr", "qr")
_LAUNCHES = ("dot", "conv_", "reduce", "arg", "sort", "scatter", "cum", "unvmap", *_SOLVES)
_LOOPS = ("scan", "while", "pallas_ops_loop")
_WIDE_DTYPES = frozenset(map(np.dtype, ("float64", "complex128")))
_WINDOWS = ("conv_", "reduce_window")
_MANY_BYTES = 2**25  # So large an array, such as one of pairs, is reduced as it is computed.


def most_unrolled_operations() -> int:
    return tuning.lookup(__package__, "xla")["most_unrolled_operations"]


def unroll_for(loop: Loop) -> int:
    """The unroll factor for XLA's loop. Unrolling amortises launches, and fuses across steps."""
    settings = tuning.lookup(__package__, "xla")
    moving = [each for each in loop.kinds if loop.kinds[each] != Kind.FIXED]
    largest = max(map(bytes_of, moving), default=0)
    # XLA would compute a window's operands again in each step that it fuses.
    has_windows = any(op.name.startswith(_WINDOWS) for op in loop.core)
    is_small = largest <= settings["most_windowed_bytes" if has_windows else "most_unrolled_bytes"]
    is_small &= len(loop.ops) <= most_unrolled_operations()
    has_loops = any(op.name.startswith(("pallas_ops", *_LOOPS)) for op in loop.ops)
    unroll = settings["unroll"] if is_small and not has_loops else 1
    # JAX copies every stream of a loop whose length its unroll does not divide.
    streamed = compat.mapped_copies() * loop.length * sum(map(bytes_of, [*loop.xs, *loop.ys]))
    if streamed > settings["most_copied_bytes"]:
        return max(each for each in range(1, unroll + 1) if loop.length % each == 0)
    return unroll


@dataclass(frozen=True)
class Model:
    """Estimates XLA's times in seconds. It errs on the low side, so that doubt favours XLA."""

    card: Card  # with the rates of all the devices that share the work
    # Gives the time of an inner loop that may become a kernel, or None to cost it as XLA's.
    inner: Callable[[Op], float | None] = lambda op: None

    def loop(self, loop: Loop) -> float:
        streamed = sum(map(bytes_of, [*loop.carries, *loop.carries, *loop.xs, *loop.ys]))
        waits = any(it.primitive.name in ("while", "cond") for it in nested(loop.ops))
        model = self._driven_by_host() if waits or loop.is_open else self
        ops = [
            op
            for op in loop.ops
            if loop.kind_of(op) != Kind.FIXED or op.name in (*_LOOPS, "inner_loop")
        ]
        launches = 1 + len(loop.ys) / 2 + loop.is_open * len(loop.carries) / 4
        step = launches * model.card.launch_seconds + streamed / self.card.bytes_per_second
        step += loop.is_open * self.card.predicate_seconds
        # XLA unrolls no loop that holds another, and the host starts each of its turns.
        step += self.card.turn_seconds * any(op.name in _LOOPS for op in ops) * (not waits)
        return loop.length * (step + model._operations(ops, loop))

    def around_kernels(self, jaxpr: Any) -> float:
        """The time of work on whole arrays. Its launches are few, and are not counted."""
        ops, _, results = flattened(jaxpr)
        stored = fusion.stored_values(ops, results).difference(results)
        seconds = 0.0
        for op in ops:
            if op.name in _LOOPS and holds_kernels(op):
                body = op.params.get("jaxpr") or op.params["body_jaxpr"]
                seconds += op.params.get("length", 1) * self.around_kernels(body)
            elif op.name in ("cond", *_LOOPS):
                seconds += self.control_flow(op)
            elif op.name not in ("pallas_ops_rows", *ALIASES):
                moved = 2 * sum(map(bytes_of, stored.intersection(op.outvars)))
                seconds += max(moved / self.card.bytes_per_second, self._arithmetic(op))
        return seconds

    def _driven_by_host(self) -> "Model":
        """The model at the host's launch cost. XLA records no graph for a step with a predicate."""
        return replace(self, card=self.card._replace(launch_seconds=self.card.host_launch_seconds))

    def _operations(self, ops: Sequence[Op], loop: Loop) -> float:
        """The time of `ops`. Elementwise work fuses, so counts only if it outlasts the rest."""
        elementwise = sum(self._arithmetic(op) for op in ops if fusion.fuses(op))
        return max(sum(self._operation(op, loop) for op in ops), elementwise)

    def _operation(self, op: Op, loop: Loop) -> float:
        launch = self.card.launch_seconds
        if op.name in ("cond", *_LOOPS):
            own = None if op.name == "cond" else self.inner(op)
            return self.control_flow(op) if own is None else own
        if op.name == "inner_loop":
            return self.loop(op.params["loop"])
        if body := _callee(op):
            return self._call(body)
        if products.is_gemm(loop, op):
            return self._gemm(op)
        if op.name.startswith(_LAUNCHES):
            size = sum(map(bytes_of, (*op.invars, *op.outvars)))
            if op.name.startswith("reduce_") and size > _MANY_BYTES:
                size = min(size, sum(map(bytes_of, loop.inputs)))
            moved = size / self.card.bytes_per_second
            launches = 3 if op.name.startswith(("cum", *_SOLVES)) else 1
            if op.name.startswith(_SOLVES):  # The solver library takes columns one by one.
                launches += max(min(shape_of(each)[-2:], default=0) for each in op.invars) // 2
            return launches * launch + max(moved, self._arithmetic(op))
        # XLA stores some concatenations, so as not to repeat their work.
        return launch / 4 * (op.name in ("concatenate", "pad"))

    def control_flow(self, op: Op) -> float:
        """The time of an inner loop or a `cond`, whose cheapest branch is assumed to be taken."""
        if op.name == "cond":
            wait = 0 if op.params.get("branches_platforms") else self.card.predicate_seconds
            return wait + min(map(self._call, op.params["branches"]))
        if op.name == "while":
            body, consts = op.params["body_jaxpr"], op.params["body_nconsts"]
            loop, _ = loop_of(body, consts, len(body.outvars), length=TYPICAL_TURNS, is_open=True)
            return self.loop(loop) + TYPICAL_TURNS * self._call(op.params["cond_jaxpr"])
        consts, carries, length, *_ = op.params.get("layout") or compat.scan_layout(op)
        if op.name == "scan" and (op.params["unroll"] or length) >= length > 1:  # It is no loop.
            return length * self._call(op.params["jaxpr"])
        return self.loop(loop_of(op.params["jaxpr"], consts, carries, length=length)[0])

    def _call(self, jaxpr: Any) -> float:
        loop, _ = loop_of(jaxpr, 0, 0, length=1)
        return self._operations([op for op in loop.ops if loop.kind_of(op) != Kind.FIXED], loop)

    def _arithmetic(self, op: Op) -> float:
        is_wide = not _WIDE_DTYPES.isdisjoint(map(dtype_of, op.outvars))
        rate = self.card.instructions_per_second / (self.card.float64_slowness if is_wide else 1)
        if op.name != "dot_general":
            size = max((aval_of(each).size for each in op.outvars), default=0)
            return instructions(op) * size / rate if fusion.fuses(op) else 0
        size = _depth_bytes(op) * aval_of(op.outvars[0]).size
        return size / 8 / rate if is_wide else size / self.card.multiplied_bytes_per_second

    def _gemm(self, dot: Op) -> float:
        """The time of a small GEMM, with operands in L2 and loads that overlap no arithmetic."""
        settings = tuning.lookup(__package__, "xla")
        moved = sum(map(bytes_of, (*dot.invars, *dot.outvars)))
        seconds = self.card.launch_seconds + moved / self.card.cached_bytes_per_second
        if min(map(bytes_of, dot.invars)) <= _depth_bytes(dot):
            return seconds  # A matrix-vector product runs as a reduction.
        depth = min(_depth_bytes(dot), settings["deepest_bytes"]) * settings["depth_byte_seconds"]
        slowness = settings["true_float32_slowness"] if is_exact(dot) else 1
        return seconds + slowness * (depth + self._arithmetic(dot))


def holds_kernels(equation: Any) -> bool:
    return any(each.primitive.name == "pallas_ops_rows" for each in nested([equation]))


def _callee(op: Op) -> Any:
    return called_jaxpr(op) if op.name in CUSTOM_CALLS else foreign.traced(op)


def _depth_bytes(dot: Op) -> int:
    summed = dot.params["dimension_numbers"][0][0]
    return math.prod(shape_of(dot.invars[0])[it] for it in summed) * product_dtype(dot).itemsize
