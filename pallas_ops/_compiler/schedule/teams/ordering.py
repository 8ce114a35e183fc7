"""List scheduling for register pressure, in a step that holds many large arrays at once.

JAX's derivative computes each residual as early as it can, and each weight's gradient wherever its
transpose falls. A GPU compiler moves neither across a barrier.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pallas_ops._compiler.kernel_ir.lanes import LEAST_DEALT
from pallas_ops._compiler.row_ir.ir import Node, Program, nested
from pallas_ops._runtime.sizes import ceil_div

from .fragments import layout

_HELD = 256  # elements for each lane. A larger array is a table, which stays in memory.


class Ordered(NamedTuple):
    nodes: list[Node]
    peak: int  # registers that are live at once


def ordered(nodes: Sequence[Node], results: Iterable[Node], lanes: int) -> Ordered:
    """Reorders a body. A node that frees registers runs early, and any other only when needed."""
    own, registers = set(nodes), functools.partial(_registers, lanes=lanes)
    # A move takes no registers, and keeps its sources alive.
    sources: dict[Node, set[Node]] = {}
    readers = defaultdict[Node, list[Node]](list)
    for node in nodes:
        sources[node] = set().union(*(_held(arg, sources) for arg in node.args))
        for each in sources[node] if node.op != "move" else ():
            readers[each].append(node)
    unread = Counter({each: len(its) for each, its in readers.items()})
    unread.update(set().union(*(_held(each, sources) for each in results)))
    done: dict[Node, None] = {}
    live = sum(registers(each) for each in unread if each not in own)
    peak = live

    def freed(node: Node) -> int:
        return sum(registers(each) for each in sources[node] if unread[each] == 1)

    def is_free(node: Node) -> bool:
        is_ready = all(it in done or it not in own or it.op == "constant" for it in sources[node])
        return node not in done and is_ready and freed(node) >= max(registers(node), 1)

    def run(goal: Node) -> None:
        nonlocal live, peak
        pending = [goal]
        while pending:
            node = pending[-1]
            if node in done:
                pending.pop()
            elif missing := [it for it in node.args if it in own and it not in done]:
                pending.append(min(missing, key=numbers.__getitem__))
            else:
                done[pending.pop()] = None
                if node.op not in ("move", "constant"):
                    live += registers(node) - freed(node)
                    peak = max(peak, live)
                    unread.subtract(sources[node])
                    near = (it for each in (*sources[node], node) for it in readers[each])
                    pending += sorted(
                        filter(is_free, set(near)), key=numbers.__getitem__, reverse=True
                    )

    numbers = {node: number for number, node in enumerate(nodes)}
    for node in [*(it for it in nodes if it.op not in ("map", "move", "constant")), *nodes]:
        run(node)
    return Ordered(list(done), peak)


@functools.lru_cache(maxsize=16)
def peak_registers(program: Program, lanes: int) -> int:
    """The most registers that are live at once in any body of a step."""
    inner = (node.detail for node in nested(program.nodes) if node.op == "loop")
    results = [*program.nexts, *(port.node for port in program.ys)]
    bodies = [(program.nodes, results), *((each.nodes, each.nexts) for each in inner)]
    return max(ordered(*body, lanes).peak for body in bodies)


def _held(node: Node, sources: dict[Node, set[Node]]) -> set[Node]:
    return sources[node] if node.op == "move" and node in sources else {node}


def _registers(node: Node, lanes: int) -> int:
    """About how many registers a node takes in each lane."""
    if (
        node.op in ("constant", "loop", "gathered")
        or node.home is not None
        or node.size > _HELD * lanes
    ):
        return 0
    if own := layout(node.shape, lanes):
        return len(own.positions)
    longest = max(node.shape, default=1)
    return node.size // longest * ceil_div(longest, lanes) if longest >= LEAST_DEALT else node.size
