"""Adds PTX instructions to a thread program. They move words: integers of 32 or 64 bits."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from pallas_ops._compiler.row_ir.maps import BOOL, FLOAT32, INT32, INT64

from .code import Code
from .instructions import (
    Barrier,
    Copy,
    Load,
    Ptx,
    Scope,
    Shuffle,
    Space,
    Store,
    Vote,
    registers,
    width,
)

_LARGEST_OFFSET = 2**31 - 1
_MANY_STORES = 8
GIVEN_UP = 2**62  # the bit that a wait sets in its counter when it times out


def to_word(code: Code, value: int) -> int:
    dtype = code.dtype(value)
    if dtype == BOOL:
        return code.map("select", value, code.constant(1), code.constant(0))
    if dtype.itemsize >= 4:
        return code.cast("bitcast", value, INT32 if dtype.itemsize == 4 else INT64)
    return code.cast("convert", code.cast("bitcast", value, _unsigned(dtype)), INT32)


def from_word(code: Code, word: int, dtype: np.dtype) -> int:
    if dtype == BOOL:
        return code.op("ne", word, by=0)
    bits = word if dtype.itemsize >= 4 else code.cast("convert", word, _unsigned(dtype))
    return code.cast("bitcast", bits, dtype)


def to_words(code: Code, values: Sequence[int]) -> list[int]:
    """Packs values that are adjacent in memory. Several 16-bit values go two to a word."""
    if len(values) == 1 or code.dtype(values[0]).itemsize >= 4:
        return [to_word(code, value) for value in values]
    return [_pair(code, *values[i : i + 2]) for i in range(0, len(values), 2)]


def from_words(code: Code, words: Sequence[int], dtype: np.dtype, count: int) -> list[int]:
    if count > len(words):
        high = [code.op("shift_right", word, by=16) for word in words]
        words = [half for pair in zip(words, high, strict=True) for half in pair]
    return [from_word(code, word, dtype) for word in words]


def _pair(code: Code, low: int, high: int) -> int:
    halves = code.values[high], code.values[low]
    if all(half.op == "convert" and code.dtype(half.args[0]) == FLOAT32 for half in halves):
        kind = "f16x2" if halves[0].dtype == np.float16 else "bf16x2"
        words = (to_word(code, half.args[0]) for half in halves)
        return code.pure(f"cvt.rn.{kind}.f32 $0, $1, $2;", *words)[0]
    return code.pure("prmt.b32 $0, $1, $2, 0x5410;", to_word(code, low), to_word(code, high))[0]


def _unsigned(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"uint{8 * dtype.itemsize}")


def advanced(code: Code, address: int, count: int, stride: int) -> int:
    """Returns the global address `address + count * stride`, with the stride in bytes."""
    if not stride or code.known(count) == 0:
        return address
    if stride > _LARGEST_OFFSET:
        return code.map(
            "add", address, code.op("mul", code.cast("convert", count, INT64), by=stride)
        )
    return code.pure(f"mad.wide.s32 $0, $1, {stride}, $2;", count, address, results=[INT64])[0]


def copied(code: Code, word: int) -> int:
    """Forces a register copy, by an OR with a zero that ptxas cannot fold: a pointer's sign."""
    dtype = code.dtype(word)
    zero = code.cast("convert", code.op("shift_right", code.pointer(0), by=63), dtype)
    return code.effect(Ptx(f"or.b{8 * dtype.itemsize} $0, $1, $2;"), word, zero, results=[dtype])[0]


def load(code: Code, address: int, offset: int, size: int, word: np.dtype = INT32) -> list[int]:
    """Loads `size` bytes as words. A 32-bit address is in shared memory, a 64-bit one global."""
    address, offset = _near(code, address, offset)
    count = max(size // word.itemsize, 1)
    loading = Load(_space(code, address), offset, size, count)
    return code.effect(loading, address, results=[word] * count)


def load_value(code: Code, address: int, offset: int, dtype: np.dtype) -> int:
    return from_word(code, load_word(code, address, offset, dtype), dtype)


def load_word(code: Code, address: int, offset: int, dtype: np.dtype) -> int:
    return load(code, address, offset, dtype.itemsize, INT64 if dtype.itemsize == 8 else INT32)[0]


def load_if(code: Code, address: int, offset: int, dtype: np.dtype, mask: int) -> int:
    """Loads a value from global memory where `mask` is set, and gives 0 elsewhere."""
    (address, offset), word = _near(code, address, offset), INT64 if dtype.itemsize == 8 else INT32
    loading = Load("global", offset, dtype.itemsize, is_masked=True)
    return from_word(code, code.effect(loading, address, mask, results=[word])[0], dtype)


def store(code: Code, address: int, offset: int, values: Sequence[int], mask: int | None) -> None:
    (address, offset), words = _near(code, address, offset), to_words(code, values)
    size = len(values) * code.dtype(values[0]).itemsize
    _masked(code, mask, Store(_space(code, address), offset, size, len(words)), address, *words)


def store_together(code: Code, stores: Sequence[tuple[int, int, int]], mask: int) -> None:
    """Stores (address, offset, value) triples under one mask.

    Many stores share a single branch, since ptxas would give each its own.
    """
    if len(stores) < _MANY_STORES or code.known(mask) is not None:
        for address, offset, value in stores:
            store(code, address, offset, [value], mask)
        return
    args, lines = [mask], []
    for address, offset, value in stores:
        (address, offset), kind = _near(code, address, offset), width(code.dtype(value).itemsize, 1)
        lines.append(f"st.global.{kind} [${len(args)}+{offset}], ${len(args) + 1};")
        args += [address, to_word(code, value)]
    code.effect(Ptx(f"{{ @!$0 bra skip; {' '.join(lines)} skip: }}"), *args)


def _near(code: Code, address: int, offset: int) -> tuple[int, int]:
    if abs(offset) > _LARGEST_OFFSET:
        return code.op("add", address, by=offset), 0
    return address, offset


def _space(code: Code, address: int) -> Space:
    return "global" if code.dtype(address) == INT64 else "shared"


def _masked(code: Code, mask: int | None, instruction: Store | Copy | Ptx, *args: int) -> None:
    if mask is None or code.known(mask):
        code.effect(instruction, *args)
    elif code.known(mask) is None:
        if isinstance(instruction, Ptx):
            code.effect(Ptx(f"@${len(args)} {instruction.text}"), *args, mask)
        else:
            code.effect(dataclasses.replace(instruction, is_masked=True), *args, mask)


def start_copy(
    code: Code,
    to: int,
    to_offset: int,
    source: int,
    offset: int,
    size: int,
    mask: int | None = None,
) -> None:
    """Starts a copy from global to shared memory, in the group that `end_copies` next commits."""
    _masked(code, mask, Copy(to_offset, offset, size), to, source)


def end_copies(code: Code) -> None:
    code.effect(Ptx("cp.async.commit_group;"))


def await_copies(code: Code, pending_groups: int) -> None:
    code.effect(Ptx(f"cp.async.wait_group {pending_groups};"))


def butterfly(code: Code, word: int, bits: int) -> int:
    return code.effect(Shuffle(bits), word, results=[INT32])[0]


def shuffle(code: Code, word: int, lane: int) -> int:
    return code.effect(Shuffle(), word, lane, results=[INT32])[0]


def vote(code: Code, flag: int, scope: Scope, agreed: Scope | None = None) -> int:
    """Whether any thread of a warp or a block has the flag set. See `Vote` for `agreed`."""
    (word,) = code.effect(Vote(scope, agreed or scope), flag, results=[INT32])
    return code.op("ne", word, by=0)


def barrier(code: Code, scope: Scope) -> None:
    code.effect(Barrier(scope))


def in_block(code: Code, address: int, rank: int) -> int:
    """Maps a shared address to the same offset in block `rank` of the cluster."""
    return code.pure("mapa.shared::cluster.u32 $0, $1, $2;", address, rank)[0]


def open_barriers(code: Code, addresses: Sequence[int], is_first: int) -> None:
    """Initialises mbarriers. A phase ends once the bytes announced by `expect` have arrived."""
    for address in addresses:
        _masked(code, is_first, Ptx("mbarrier.init.shared::cta.b64 [$0], 1;"), address)
    code.effect(Ptx("fence.mbarrier_init.release.cluster;"))
    barrier(code, Scope.CLUSTER)


def expect(code: Code, barrier: int, size: int, is_first: int) -> None:
    _masked(
        code, is_first, Ptx("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;"), barrier, size
    )


def send(
    code: Code, address: int, offset: int, words: Sequence[int], barrier: int, mask: int | None
) -> None:
    """Stores words asynchronously in another block, whose mbarrier counts the bytes."""
    kind = f"{f'v{len(words)}.' * (len(words) > 1)}b32"
    instruction = f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.{kind}"
    text = f"{instruction} [$0+{offset}], {registers(2, len(words))}, [$1];"
    _masked(code, mask, Ptx(text), address, barrier, *words)


def receive(code: Code, barrier: int, parity: int) -> None:
    """Waits for what `send` released, which is at the cluster's scope.

    This acquire also empties L1. A relaxed wait and a `sync_restrict` fence would not, but the
    fence waits for every load in flight, prefetches included, which can double a step's time.
    """
    wait = "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [$0], $1;"
    code.effect(Ptx(f"{{ .reg .pred done; retry: {wait} @!done bra retry; }}"), barrier, parity)


def count_in(code: Code, address: int, offset: int, mask: int) -> None:
    """Adds 1 to a global counter, once all writes that this thread knows of have landed."""
    _masked(code, mask, Ptx(f"red.release.gpu.global.add.u64 [$0+{offset}], 1;"), address)


def await_count(code: Code, address: int, offset: int, count: int, looks: int, mask: int) -> None:
    """Spins until a global counter reaches `count`.

    After `looks` polls it gives up and sets GIVEN_UP in the counter, which ends every wait on it.
    """
    counter = f"[$0+{offset}]"
    code.effect(
        Ptx(
            "{ .reg .pred p; .reg .u32 left; .reg .u64 seen; @!$2 bra done; "
            f"mov.u32 left, {looks}; look: setp.eq.u32 p, left, 0; @p bra quit; "
            "sub.u32 left, left, 1; "
            f"ld.acquire.gpu.global.u64 seen, {counter}; setp.lt.u64 p, seen, $1; @p bra look; "
            f"bra done; quit: red.relaxed.gpu.global.or.b64 {counter}, {GIVEN_UP}; done: }}"
        ),
        address,
        count,
        mask,
    )


def peek(code: Code, address: int, offset: int, mask: int) -> int:
    """Loads a word that other blocks may be changing where `mask` is set, and gives 0 elsewhere."""
    text = f"mov.b32 $0, 0; @$2 ld.relaxed.gpu.global.u32 $0, [$1+{offset}];"
    return code.effect(Ptx(text), address, mask, results=[INT32])[0]


def load_matrices(code: Code, address: int, offset: int, is_transposed: bool) -> list[int]:
    """Loads four matrices of 8 rows by 16 bytes. Each thread of the warp addresses one row."""
    instruction = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * is_transposed}.shared.b16"
    text = f"{instruction} {registers(0, 4)}, [$4+{offset}];"
    return code.effect(Ptx(text), address, results=[INT32] * 4)


def multiply_add(
    code: Code, dtype: np.dtype, left: Sequence[int], right: Sequence[int], sums: Sequence[int]
) -> list[int]:
    """A warp's (16, 32 bytes) @ (32 bytes, 8) + (16, 8) on tensor cores. The sums are floats."""
    kind = {"float32": "tf32", "float16": "f16", "bfloat16": "bf16"}[dtype.name]
    instruction = f"mma.sync.aligned.m16n8k{32 // dtype.itemsize}.row.col.f32.{kind}.{kind}.f32"
    operands = ", ".join(registers(*run) for run in ((0, 4), (4, 4), (8, 2), (10, 4)))
    return code.pure(f"{instruction} {operands};", *left, *right, *sums, results=[FLOAT32] * 4)


def on_floats(code: Code, instruction: str, *values: int) -> int:
    operands = ", ".join(f"${i}" for i in range(len(values) + 1))
    (word,) = code.pure(f"{instruction} {operands};", *(to_word(code, each) for each in values))
    return from_word(code, word, FLOAT32)
