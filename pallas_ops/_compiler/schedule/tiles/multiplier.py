"""Writes a tile's matrix instructions, and the loads of their weights."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from pallas_ops._compiler.kernel_ir import ptx
from pallas_ops._compiler.kernel_ir.code import Code
from pallas_ops._compiler.row_ir.maps import FLOAT32
from pallas_ops._runtime.device import WARP
from pallas_ops._runtime.sizes import ceil_div

from .estimate import chains_of
from .plan import TilePlan
from .products import SPAN_BYTES
from .scalarise import Multiplication
from .sync import Sync
from .weights import FRAGMENT_BYTES, THREAD_BYTES, Weights

_STREAMED_FRAGMENTS = 16  # loaded from L2 in each turn of their loop, so that the loads overlap
# Tensor cores round each sum towards zero. So in true float32 they add up only this many
# instructions' terms, and ordinary additions, which have no such bias, do the rest.
_LONGEST_PRECISE_CHAIN = 4

type Accumulators = dict[tuple[int, int, int], list[int]]  # by task, band and chain
type Read = Callable[[int, int], list[list[int]]]  # reads a span of vectors, by start and offset


class _Addresses(NamedTuple):
    """Where a thread's fragments start, in shared memory and in global memory."""

    shared: int
    streamed: int


class Multiplier:
    def __init__(self, code: Code, plan: TilePlan, sync: Sync, starts: Sequence[int]) -> None:
        """`starts` are the addresses of each packed array's part for this tile's model."""
        self.code, self.sync, self.residences = code, sync, plan.memory.residences
        self.arrangement, thread = plan.arrangement, code.special("thread")
        warp = code.op("mul", sync.rank, by=self.arrangement.warps)
        warp = code.map("add", warp, code.op("div", thread, by=WARP))
        self.own = code.map("add", code.special("shared"), code.op("mul", thread, by=THREAD_BYTES))
        # Spans to read before other work. Where there is more such work, ptxas would defer it to
        # the very end.
        self._early_spans = 2 if plan.step.main.late_stores else 4
        self._preloaded: dict[Multiplication, dict[tuple[int, int], list[list[int]]]] = {}
        self.addresses, self.held = {}, dict[Weights, list[list[int]]]()
        for weights, start in zip(plan.step.weights, starts, strict=True):
            start = ptx.advanced(code, start, warp, weights.fragments * FRAGMENT_BYTES)
            self.addresses[weights] = ptx.advanced(
                code, start, code.op("rem", thread, by=WARP), THREAD_BYTES
            )
            self._load(weights)

    def _load(self, weights: Weights) -> None:
        """Loads the weights kept on chip. A thread reads only its own, so needs no barrier."""
        code, address, (held, shared, _) = (
            self.code,
            self.addresses[weights],
            self.residences[weights],
        )
        for i in range(held, held + shared):
            ptx.start_copy(
                code,
                self.own,
                self._in_shared(weights, i),
                address,
                i * FRAGMENT_BYTES,
                THREAD_BYTES,
            )
        self.held[weights] = [
            ptx.load(code, address, i * FRAGMENT_BYTES, THREAD_BYTES) for i in range(held)
        ]
        if shared:
            ptx.end_copies(code)
            ptx.await_copies(code, 0)

    def _in_shared(self, weights: Weights, number: int) -> int:
        held, _, start = self.residences[weights]
        return start + (number - held) * THREAD_BYTES * self.arrangement.threads

    def _addresses_for(self, product: Multiplication) -> _Addresses:
        """Returns the addresses from which a product loads its weights.

        True float32 reads the same weights in two products, so the second gets copies. Otherwise
        ptxas would merge the two loads of each fragment, and spill registers to keep them all.
        """
        addresses = _Addresses(self.own, self.addresses[product.weights])
        if product.is_precise and self.residences[product.weights].held < product.weights.fragments:
            return _Addresses(*(ptx.copied(self.code, each) for each in addresses))
        return addresses

    def _fragment(self, weights: Weights, addresses: _Addresses, number: int) -> list[int]:
        held, shared, _ = self.residences[weights]
        if number < held:
            return self.held[weights][number]
        if number < held + shared:
            offset = self._in_shared(weights, number)
            return ptx.load(self.code, addresses.shared, offset, THREAD_BYTES)
        return ptx.load(self.code, addresses.streamed, number * FRAGMENT_BYTES, THREAD_BYTES)

    def preload(
        self, product: Multiplication, buffer: int, turn: int, starts: Sequence[int]
    ) -> None:
        count = min(ceil_div(self._early_spans, self.arrangement.bands), product.weights.depth // 2)
        places = ((starts[0], product.offsets[0] + span * SPAN_BYTES) for span in range(count))
        self._preloaded[product] = {it: self.sync.read_span(buffer, turn, *it) for it in places}

    def multiply(
        self, product: Multiplication, buffer: int, turn: int, starts: Sequence[int]
    ) -> list[list[int]]:
        """Writes a product. Returns two results for each task, each with a value for every row."""
        code, weights, bands = self.code, product.weights, range(self.arrangement.bands)
        tasks, chains = range(len(product.tasks)), range(chains_of(product, len(bands)))
        sums: Accumulators = dict.fromkeys(itertools.product(tasks, bands, chains), self._zeros())
        preloaded, addresses = self._preloaded.pop(product, {}), self._addresses_for(product)

        def read(start: int, offset: int) -> list[list[int]]:
            return preloaded.get((start, offset)) or self.sync.read_span(
                buffer, turn, start, offset
            )

        # The weights on chip are unrolled. Those in L2 take a loop, a few spans at a time.
        spans, in_span = weights.depth // 2, 2 * weights.tasks
        stride = max(_STREAMED_FRAGMENTS // in_span, 1)
        turns = (spans - ceil_div(sum(self.residences[weights][:2]), in_span)) // stride
        first = spans - turns * stride
        self._add(product, sums, range(first), read, starts, addresses)

        def streamed(number: int, *values: int) -> list[int]:
            own = {key: list(values[4 * i : 4 * i + 4]) for i, key in enumerate(sums)}
            moved = [
                code.map("add", it, code.op("mul", number, by=stride * SPAN_BYTES)) for it in starts
            ]
            address = ptx.advanced(
                code, addresses.streamed, number, stride * in_span * FRAGMENT_BYTES
            )
            ahead = addresses._replace(streamed=address)
            self._add(product, own, range(first, first + stride), read, moved, ahead)
            return list(itertools.chain(*own.values()))

        if turns:
            init = list(itertools.chain(*sums.values()))
            last = code.loop(code.constant(0), code.constant(turns), init, streamed)
            sums = {key: last[4 * i : 4 * i + 4] for i, key in enumerate(sums)}

        def total(task: int, band: int, register: int) -> int:
            terms = [sums[task, band, chain][register] for chain in chains]
            while len(terms) > 1:
                terms = [*terms[2:], code.map("add", *terms[:2])]
            return terms[0]

        return [
            [total(task, band, 2 * half + row) for band in bands for row in (0, 1)]
            for task in tasks
            for half in (0, 1)
        ]

    def _zeros(self) -> list[int]:
        return [self.code.constant(0, FLOAT32)] * 4

    def _add(
        self,
        product: Multiplication,
        sums: Accumulators,
        spans: range,
        read: Read,
        starts: Sequence[int],
        addresses: _Addresses,
    ) -> None:
        """Adds the products of these spans to `sums`."""
        if not product.is_precise:
            self._accumulate(product, sums, spans, read, starts, addresses)
            return
        size, zeros = (
            _LONGEST_PRECISE_CHAIN * chains_of(product, self.arrangement.bands) // 2,
            self._zeros(),
        )
        for group in itertools.batched(spans, size):
            parts = dict.fromkeys(sums, zeros)
            self._accumulate(product, parts, group, read, starts, addresses)
            for key, part in parts.items():
                if sums[key] == zeros:
                    sums[key] = part
                elif part != zeros:
                    sums[key] = [
                        self.code.map("add", *it) for it in zip(sums[key], part, strict=True)
                    ]

    def _accumulate(
        self,
        product: Multiplication,
        sums: Accumulators,
        spans: Iterable[int],
        read: Read,
        starts: Sequence[int],
        addresses: _Addresses,
    ) -> None:
        weights, chains = product.weights, chains_of(product, self.arrangement.bands)
        places = list(zip(starts, product.offsets, strict=True))
        for span in spans:
            vectors = {it: read(it[0], it[1] + span * SPAN_BYTES) for it in dict.fromkeys(places)}
            for half in 0, 1:
                depth = 2 * span + half
                fragments = [
                    self._fragment(weights, addresses, depth * weights.tasks + task)
                    for task in range(weights.tasks)
                ]
                for task, (which, place) in enumerate(zip(product.tasks, places, strict=True)):
                    for band, words in enumerate(vectors[place]):
                        key, right = (task, band, depth % chains), words[2 * half : 2 * half + 2]
                        sums[key] = ptx.multiply_add(
                            self.code, weights.dtype, fragments[which], right, sums[key]
                        )
