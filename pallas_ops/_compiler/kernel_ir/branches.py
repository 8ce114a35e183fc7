"""Reverse if-conversion: finds the costly work that only one side of a select reads.

A `cond` has become selects by now, and so has a row's own `cond` under `vmap`. Such work is
gathered into a `Branch`, which runs only if some row of the warp or block selects that side. The
selects stay, so a row's result never depends on whether the branch ran for its neighbours.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from pallas_ops._compiler.row_ir.ir import Node, Program, nested

# A branch costs a vote, and no other work can overlap it. With this many instructions per lane
# inside, the loss is small even if the branch is always taken.
LEAST_SKIPPED = 1000
# Each guard that is tried takes a pass over a body, so few are tried around any one operation.
_MOST_GUARDS = 8


class Guard(NamedTuple):
    """A condition on one number of a row: `(source >= least) == holds`. True counts as 1."""

    source: Node
    least: int
    holds: bool


@dataclass(frozen=True, eq=False)
class Branch:
    guard: Guard
    items: Sequence["Item"]
    args: Sequence[Node]  # the nodes that its items read from outside, and the guard's source
    results: Sequence[Node]  # those of its nodes that are read outside


type Item = Node | Branch


def with_branches(
    items: Sequence[Item],
    roots: Iterable[Node],
    issued: Mapping[Node, float],
    settled: Set[Guard] = frozenset(),
) -> Sequence[Item]:
    """Reorders the items that compute `roots`, with the costliest guarded work in branches.

    `issued` has each node's instruction count. No branch is made for a `settled` guard.
    """
    roots = list(roots)
    while len(settled) < _MOST_GUARDS and _cost(items, issued) >= LEAST_SKIPPED:
        guards, guarded = _guarded(items, roots, settled)
        by_mask, costs = defaultdict[int, list[Item]](list), Counter[int]()
        for item, mask in guarded.items():
            by_mask[mask].append(item)
        for mask, alike in by_mask.items():
            costs.update(dict.fromkeys(_bits(mask), _cost(alike, issued)))
        bit, cost = next(iter(costs.most_common(1)), (0, 0))
        if cost < LEAST_SKIPPED:
            break
        members = {item for item, mask in guarded.items() if mask >> bit & 1}
        settled = settled | {guards[bit]}
        items = _gathered(items, roots, members, guards[bit], issued, settled)
    return items


def has_branches(program: Program, issued: Mapping[Node, float]) -> bool:
    """Whether the step or any loop in it may get a branch."""
    loops = (node.detail for node in nested(program.nodes) if node.op == "loop")
    bodies = [(program.nodes, [*program.nexts, *(each.node for each in program.ys)])]
    bodies += [(each.nodes, list(each.nexts)) for each in loops]
    return any(isinstance(it, Branch) for body in bodies for it in with_branches(*body, issued))


def _cost(items: Iterable[Item], issued: Mapping[Node, float]) -> float:
    costs = (
        _cost(it.items, issued) if isinstance(it, Branch) else issued.get(it, 0) for it in items
    )
    return sum(costs)


def _bits(mask: int) -> Iterator[int]:
    while mask:
        yield (bit := mask.bit_length() - 1)
        mask ^= 1 << bit


def _made_by(item: Item) -> Sequence[Node]:
    return item.results if isinstance(item, Branch) else [item]


def _updated_by(item: Item) -> list[Node]:
    return [] if isinstance(item, Branch) else item.updated


def _may_be_skipped(item: Item) -> bool:
    """Whether an item may go in a branch.

    A write to a global array must happen. A tile's step is scheduled around its products.
    """
    if isinstance(item, Branch):
        return True
    has_product = item.op in ("product", "loop") and any(
        it.op == "product" for it in nested([item])
    )
    return item.home is None and not (has_product or _updated_by(item))


def _unbroadcast(node: Node) -> Node:
    """The single number that all of a node's elements are copies of, or else the node."""
    source = _unbroadcast(node.args[0]) if node.op == "move" and len(node.args) == 1 else node
    return source if source.size == 1 else node


def _guard_of(item: Item) -> Guard | None:
    """The guard under which a select takes its first case, if it is uniform over a row."""
    if isinstance(item, Branch) or item.op != "map" or item.detail != "select":
        return None
    return _guard_on(item.args[0])


def _guard_on(flags: Node) -> Guard | None:
    flag = _unbroadcast(flags)
    if flag.op == "map" and flag.detail == "ge" and flag.args[0].dtype.kind == "i":
        # Each result of a `cond` has its own comparison of the index. All must share one guard.
        index, bound = _unbroadcast(flag.args[0]), flag.args[1]
        if index.size == 1 and bound.op == "constant" and bound.detail.min() == bound.detail.max():
            return Guard(index, int(bound.detail.min()), True)
    return Guard(flag, 1, True) if flag.size == 1 else None


def _guarded(
    items: Sequence[Item], roots: Iterable[Node], settled: Set[Guard]
) -> tuple[list[Guard], dict[Item, int]]:
    """Finds, by a backward dataflow pass, the guards that hold at every use of each item.

    Returns the guards, and for each item a bit mask over them.
    """
    bits: dict[Guard, int] = {}
    masks, found = dict.fromkeys(roots, 0), dict[Item, int]()
    for item in reversed(items):
        mask = -1
        for node in _made_by(item):
            mask &= masks.get(node, -1)
        found[item] = mask = mask if mask > 0 and _may_be_skipped(item) else 0
        uses = [mask] * len(item.args)
        if guard := _guard_of(item):
            for position, side in enumerate([guard, guard._replace(holds=False)], 1):
                uses[position] |= 0 if side in settled else 1 << bits.setdefault(side, len(bits))
        for arg, use in zip(item.args, uses, strict=True):
            masks[arg] = masks.get(arg, -1) & use
    return list(bits), found


def _gathered(
    items: Sequence[Item],
    roots: Sequence[Node],
    members: Set[Item],
    guard: Guard,
    issued: Mapping[Node, float],
    settled: Set[Guard],
) -> list[Item]:
    """Puts the `members` in a branch, or in several if other work must come between them."""
    levels = _levels(items, members)
    if any(level and guard.source in _made_by(item) for item, level in levels.items()):
        return list(items)  # The guard depends on a write that must follow the members' reads.
    readers = defaultdict[Node, set[Item | None]](set, {each: {None} for each in roots})
    for item in items:
        for arg in item.args:
            readers[arg].add(item)
    arranged: list[Item] = []
    may_be_skipped = False
    for _, run in itertools.groupby(sorted(items, key=levels.__getitem__), levels.get):
        group = list(run)
        is_guarded = group[0] in members
        # A skipped branch gives zeros. Later members must not run on those, or a loop might hang.
        may_be_skipped |= is_guarded and _cost(group, issued) >= LEAST_SKIPPED
        if not (is_guarded and may_be_skipped):
            arranged += group
            continue
        made = dict.fromkeys(node for item in group for node in _made_by(item))
        inside = set(group)
        results = [node for node in made if not readers[node] <= inside]
        # A later guard may look through a result, to the number that it is a copy of.
        sources = (it.source for it in map(_guard_on, results) if it and it.source in made)
        results = list(dict.fromkeys([*results, *sources]))
        args = dict.fromkeys(
            [guard.source, *(it for each in group for it in each.args if it not in made)]
        )
        body = with_branches(group, results, issued, settled)
        arranged.append(Branch(guard, body, list(args), results))
    return arranged


def _levels(items: Sequence[Item], members: Set[Item]) -> dict[Item, int]:
    """Gives each item a level no lower than its dependencies'. Only members get odd levels."""
    levels: dict[Item, int] = {}
    ready, last_read = defaultdict[Node, int](int), defaultdict[Node, int](int)
    for item in items:
        needs = [ready[each] for each in item.args]
        # A global array is updated in place, so all reads of its old version must come first.
        level = max([0, *needs, *(last_read[each] for each in _updated_by(item))])
        levels[item] = level = level + (level % 2 != (item in members))
        ready.update(dict.fromkeys(_made_by(item), level))
        for arg in item.args:
            last_read[arg] = max(last_read[arg], level)
    return levels
