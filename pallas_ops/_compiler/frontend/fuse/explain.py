"""The public `explain`, which traces `fuse(f)` and reports how each loop would run."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
from jax.interpreters import partial_eval

from pallas_ops._runtime import device as devices
from pallas_ops._runtime.device import Device
from pallas_ops._runtime.operator import check_cc

from .api import fuse
from .array_call import ArrayCall
from .records import records_of
from .report import Report


def explain(f: Callable[..., Any], *, cc: int | None = None) -> Callable[..., Report]:
    """Returns a function of `f`'s arguments that tells how each loop in `fuse(f)` would run.

    It runs nothing, so `jax.ShapeDtypeStruct`s will do for arrays. Each record has `source`,
    `length`, `is_derivative`, `backend`, `strategy`, `bytes` and `reasons`, and the estimates
    `seconds` and `xla_seconds`.

        print(po.explain(model)(params, x))

    Args:
        f: Any function that JAX can trace. Arguments that are not arrays are static.
        cc: A compute capability such as 90. None is this machine's GPU, or an H100 if it has none.
    """
    if not callable(f):
        raise TypeError(f"f must be a function, got {f!r}")
    check_cc(cc)

    @functools.wraps(f, updated=())
    def explained(*args: Any, **kwargs: Any) -> Report:
        local, call = devices.local_gpu(), ArrayCall(f, args, kwargs)
        assumed = Device(90 if cc is None else int(cc), hypothetical=True)
        device = local if local and cc is None else assumed
        with devices.explained(device):
            jaxpr = jax.make_jaxpr(call.function(fuse))(call.arrays)
            # With no results, as where `f` only updates an object, nothing tells what is dead.
            if jaxpr.outvars:
                jaxpr, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
            records = list(records_of(jaxpr, device))
        is_hidden = _may_be_split_later(call.arrays.values())
        return Report(records, _assumptions(device, bool(local), is_hidden and bool(records)))

    return explained


def _may_be_split_later(arrays: Iterable[Any]) -> bool:
    meshes = [
        jax.sharding.get_abstract_mesh(),
        *(getattr(getattr(each, "sharding", None), "mesh", None) for each in arrays),
    ]
    return any(
        mesh.shape[axis] > 1
        for mesh in filter(None, meshes)
        for axis in mesh.abstract_mesh.auto_axes
    )


def _assumptions(device: Device, has_gpu: bool, is_unsharded: bool) -> Iterator[str]:
    card = f"{'an H100' if device.cc == 90 else 'a GPU'} (compute capability {device.cc})"
    if not has_gpu:
        yield f"There is no GPU here, so fuse changes nothing on this machine. This assumes {card}."
    elif device.hypothetical:
        yield f"This assumes {card}."
    if is_unsharded:
        yield "Assumes unsharded sizes, since XLA splits Auto axes only as it compiles."
