"""Runs a thread program on a CPU: the very one that a GPU would be given, clusters and all."""

import jax
import numpy as np

from pallas_ops._compiler.row_ir.maps import MAPS

from . import host, libdevice
from .memory import SHARED_START, GlobalMemory
from .ptx import Machine

_ON_INTEGERS = {"div": lambda x, y: (x - np.fmod(x, y)) // y}
_LIBDEVICE = {"population_count": "popc", "round_to_even": "rint", "round_away": "round"}
_OTHERS = {"div": np.divide, "rem": np.fmod, "lone_add": np.add}
_MOST_APART = 3  # blocks


def launch(kernel, operands, results, run=None):
    """Stands in for an emitter. `run(machine)` stands in for this module's reading of the code."""
    values = kernel.code.values
    bounds = [values[each] for value in values if value.op == "loop" for each in value.args[:2]]
    clusters = np.arange(kernel.clusters)
    is_in_step = all(bound.op == "constant" for bound in bounds)
    # Blocks that run together here also vote together, which would hide what a vote may not show.
    has_votes = any(value.op in ("repeat", "branch") for value in values)
    is_in_step &= not (has_votes and kernel.clusters <= _MOST_APART)

    def job(*arrays):
        memory = GlobalMemory(arrays, list(map(host.poisoned, results)), kernel.updated)
        for together in [clusters] if is_in_step else clusters[:, None]:
            machine = Machine(kernel, together, memory)
            with np.errstate(all="ignore"):
                run(machine) if run else _Threads(kernel, machine).run(None, ())
            machine.shared.close()
        return [*memory.results(), *(arrays[-1:] if kernel.is_spread else memory.updated())]

    updated = [jax.ShapeDtypeStruct(it.shape, it.dtype) for it in kernel.split(operands)[1]]
    aliases = {len(operands) - len(updated) + i: len(results) + i for i in range(len(updated))}
    return host.call(job, [*results, *updated], *operands, aliases=aliases)


def apply(name, args, dtype):
    if name in MAPS and MAPS[name].fold:
        return MAPS[name].fold(*args, *[dtype] * (MAPS[name].kind == "cast"))
    function = (dtype.kind in "iu" and _ON_INTEGERS.get(name)) or _OTHERS.get(name)
    return np.asarray((function or libdevice.function(_LIBDEVICE.get(name, name)))(*args), dtype)


class _Threads:
    def __init__(self, kernel, machine):
        self.kernel, self.machine, self.known, self.statements = kernel, machine, {}, {}

    def run(self, body, args):
        self.known.update(zip(body.parameters if body else (), args, strict=True))
        if body not in self.statements:
            self.statements[body] = self.kernel.statements(body)
        for number in self.statements[body]:
            self.known[number] = self._value(number)
        return [self.known[number] for number in (body.results if body else ())]

    def _value(self, number):
        value = self.kernel.code.values[number]
        args = [self.known[each] for each in value.args]
        match value.op:
            case "constant":
                return np.array([self.kernel.code.known(number)])
            case "thread" | "rank" | "cluster":
                return self.machine.places[value.op].astype(np.int32)
            case "shared":
                return np.int32([SHARED_START])
            case "pointer":
                return self.machine.memory.pointers[[value.detail]]
            case "assembly":
                return self.machine.run(value.detail.text, args, value.detail.results)
            case "result":
                return args[0][value.detail]
            case "call":
                return self.run(value.detail, args)
            case "loop":
                (start,), (stop,), values = np.unique(args[0]), np.unique(args[1]), args[2:]
                for turn in range(start, stop):
                    values = self.run(value.detail, [np.int32([turn]), *values])
                return values
            case "branch":
                count = 1 + len(value.detail.parameters)
                return self.run(value.detail, args[1:count]) if args[0].item() else args[count:]
            case "repeat":
                while args[0].item():
                    args = self.run(value.detail, args)
                return args
        return apply(value.op, args, value.dtype)
