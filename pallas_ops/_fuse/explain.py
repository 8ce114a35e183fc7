"""`explain`."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.extend import core, source_info_util
from jax.interpreters import partial_eval

from .._core import compat, sharding
from .._core import device as devices
from .._core.device import Device
from .._core.failures import ObstacleError
from .._core.operator import check_cc
from .._loops import notes, primitive
from .._loops.notes import Record
from .._loops.ops import bytes_of, flattened
from .._loops.strategy import plan_of
from .api import fuse

_COLUMNS = ("source", "length", "backend", "strategy", "bytes")


class Report(tuple[Record, ...]):
    """A record for each loop, in the order in which they run. It prints as a table."""

    def __str__(self) -> str:
        if not self:
            return "no loops"
        rows = [
            _COLUMNS,
            *(
                (
                    it.source,
                    "while" if it.length is None else str(it.length),
                    it.backend,
                    it.strategy,
                    f"{it.bytes:,}",
                )
                for it in self
            ),
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        heading, *cells = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        lines = [heading]
        for line, record in zip(cells, self, strict=True):
            lines += [line, *(f"  - {reason}" for reason in record.reasons)]
        if any(each.assumes_unsharded for each in self):
            lines.append("Assumes unsharded sizes, since XLA splits Auto axes only as it compiles.")
        return "\n".join(lines)

    __repr__ = __str__


def explain(f: Callable[..., Any], *, cc: int | None = None) -> Callable[..., Report]:
    """Returns a function of `f`'s arguments that tells how each loop in `fuse(f)` would run.

    It runs nothing, so `jax.ShapeDtypeStruct`s will do for arrays. Each record has `source`,
    `length`, `backend`, `strategy`, `bytes` and `reasons`.

        print(po.explain(model)(params, x))

    Args:
        f: Any function that JAX can trace.
        cc: A compute capability such as 90. None is this machine's GPU, or Hopper if it has none.
    """
    if not callable(f):
        raise TypeError(f"f must be a function, got {f!r}")
    check_cc(cc)

    @functools.wraps(f, updated=())
    def explained(*args: Any, **kwargs: Any) -> Report:
        local = devices.local_gpu() if cc is None else None
        device = local or Device(90 if cc is None else int(cc), hypothetical=True)
        leaves, tree = jax.tree.flatten((f, args, kwargs))  # a module is copied, and not updated
        arrays = {i: each for i, each in enumerate(leaves) if _is_array(each)}

        def function(traced: dict[int, Any]) -> list[Any]:
            copy, args, kwargs = jax.tree.unflatten(
                tree, [traced.get(i, each) for i, each in enumerate(leaves)]
            )
            return list(filter(_is_array, jax.tree.leaves(fuse(copy)(*args, **kwargs))))

        with devices.explained(device):
            jaxpr = jax.make_jaxpr(function)(arrays)
            # With no results, as where `f` only updates a module, nothing tells what is dead.
            if jaxpr.outvars:
                jaxpr, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
            records = list(_records(jaxpr, device))
        meshes = [
            jax.sharding.get_abstract_mesh(),
            *(getattr(getattr(each, "sharding", None), "mesh", None) for each in arrays.values()),
        ]
        is_hidden = any(
            mesh.shape[axis] > 1
            for mesh in filter(None, meshes)
            for axis in mesh.abstract_mesh.auto_axes
        )
        return Report(replace(each, assumes_unsharded=is_hidden) for each in records)

    return explained


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def _records(jaxpr: Any, device: Device) -> Iterator[Record]:
    ops, _, results = flattened(jaxpr)
    backward = (
        op for op in ops if op.primitive is primitive.loop_p and op.params["layout"].is_backward
    )
    residuals = {var for op in backward for var in op.invars}.difference(results)
    for eqn in ops:
        if eqn.primitive is notes.note_p:
            yield eqn.params["record"]
        elif eqn.primitive.name in ("rnn_fwd", "rnn_bwd"):
            yield _of_cudnn(eqn)
        elif eqn.primitive is primitive.loop_p:
            yield from _with_inner_records(eqn, device, residuals)
            continue
        with compat.inside_of(eqn):
            for each in core.jaxprs_in_params(eqn.params):
                yield from _records(each, device)


def _with_inner_records(eqn: Any, device: Device, residuals: set[core.Var]) -> Iterator[Record]:
    request = eqn.params["request"]
    with eqn.ctx.manager:
        own = [] if request.is_hidden else [_of_primitive(eqn, device, residuals)]
        if all(record.reasons for record in own):
            yield from _records(request.offered(eqn.params["jaxpr"]), device)
    yield from own


def _of_cudnn(eqn: Any) -> Record:
    with source_info_util.user_context(eqn.source_info.traceback):
        source = notes.source()
    reason = (
        "it is a call of cuDNN, and has no loop to fuse. Keras's LSTM makes that call on a GPU "
        "unless it is given use_cudnn=False"
    )
    return Record(source, eqn.outvars[0].aval.shape[1], "cudnn", "library", reasons=(reason,))


def _of_primitive(eqn: Any, device: Device, residuals: set[core.Var]) -> Record:
    request, layout = eqn.params["request"], eqn.params["layout"]
    choice, (loop, _) = request.choice, layout.loop(eqn.params["jaxpr"])
    mesh = sharding.mesh_of([each.aval for each in eqn.invars])
    target = request.target(layout, device)
    try:
        if not choice.named and sharding.has_hidden_split(mesh):
            raise ObstacleError(sharding.HIDDEN_SPLIT)
        *_, compiled = primitive.plan(**eqn.params, target=target)
    except ObstacleError as error:
        return notes.of_xla(request.source, request.length, request.unroll_for(loop), error.args)
    strategies = [plan_of(rows, target).strategy for rows in compiled.kernels]
    strategy = " + ".join(strategies) or "no loop"
    backend = choice.backend.name if compiled.kernels else "reference"
    has_residuals = request.allowance.theirs and not layout.is_backward
    streamed = loop.length * sum(map(bytes_of, [*loop.xs, *loop.ys]))
    own = max(request.allowance.streamed, loop.length * sum(map(bytes_of, loop.xs)))
    saved = max(streamed - own, 0) if has_residuals else 0
    saved = max(saved, sum(map(bytes_of, residuals.intersection(eqn.outvars))))
    return Record(request.source, request.length, backend, strategy, compiled.held + saved)
