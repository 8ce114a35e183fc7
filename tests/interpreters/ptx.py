"""Executes the PTX of a thread program, for all threads at once, as NVIDIA's PTX manual has it."""

import functools
import re

import jax.numpy as jnp
import numpy as np

from .mailbox import Mailbox
from .memory import WARP, GlobalArrays, SharedMemory

_FLOATS = {"bf16": np.dtype(jnp.bfloat16), "f16": np.dtype("float16"), "tf32": np.dtype("float32")}
_WAIT = re.compile(r"\{ \.reg \.pred done; retry: (\S+) done, (.*); @!done bra retry; \}")
_SKIPPED = re.compile(r"\{ @!(\S+) bra skip; (.*) skip: \}")
_COUNTED = re.compile(
    r".*@!(\S+) bra done; mov.u32 left, (\d+); look: .* ld.acquire.gpu.global.u64 seen, (\S+); "
    r"setp.lt.u64 p, seen, (\S+); @p bra look; .*"
)
_TINY = np.finfo(np.float32).tiny


@functools.cache
def _parsed(text):
    """For each instruction: the operand that masks it, its name, and its operands' words."""
    instructions = []
    text = _SKIPPED.sub(lambda found: found[2].replace("st.", f"@{found[1]} st."), text)
    text = _COUNTED.sub(r"@\1 await \3, \4, \2", text)
    for line in filter(str.strip, _WAIT.sub(r"\1 \2;", text).partition("//")[0].split(";")):
        mask, name, rest = re.fullmatch(r"\s*(?:@\$(\d+) )?(\S+) ?(.*)", line).groups()
        operands = re.findall(r"\{.*?\}|[^, ]+", rest)
        instructions.append((mask, name, [re.findall(r"[-$%\w.]+", each) for each in operands]))
    return instructions


def _bytes(words, size):
    """Each word holds its share of `size` bytes, at its low end."""
    data = np.array(words).T.copy()
    return (
        data.view(np.uint8)
        .reshape(*data.shape, data.itemsize)[..., : size // len(words)]
        .reshape(-1, size)
    )


def _words(data, count):
    width = data.shape[1] // count
    words = np.ascontiguousarray(data).view(f"u{width}")
    return list(words.astype(np.int64 if width == 8 else np.int32).T)


@functools.cache
def _size(name):
    vector, bits = re.search(r"(?:\.v(\d))?\.[ub](\d+)$", name).groups()
    return int(vector or 1) * int(bits) // 8


def _flushed(x):
    return np.where(abs(x) < _TINY, 0 * x, x)


class Machine:
    def __init__(self, kernel, clusters, memory):
        """It runs these of the kernel's clusters."""
        self.memory, size = memory, kernel.blocks * kernel.threads
        self.shared = SharedMemory(
            len(clusters), kernel.blocks, kernel.threads, kernel.shared_bytes
        )
        self.threads = np.arange(len(clusters) * size)
        self.cluster_threads = size
        self.is_unanimous = True  # Each cluster's warps agreed in their last vote.
        self.mailbox = None
        self.arrays = (
            GlobalArrays(memory, self.shared) if kernel.updated > kernel.is_spread else None
        )
        if kernel.is_spread:
            start = memory.pointers[len(memory.operands) - 1]
            self.mailbox = Mailbox(memory.operands[-1], start, self.shared, kernel.threads)
        self.places = {
            "thread": self.threads % kernel.threads,
            "rank": self.threads % size // kernel.threads,
            "cluster": np.repeat(clusters, size),
        }

    def run(self, text, args, dtypes):
        count = len(self.threads)
        registers = [None] * len(dtypes) + [
            each if np.size(each) == count else np.repeat(each, count) for each in args
        ]
        for mask, name, operands in _parsed(text):
            active = registers[int(mask)] if mask else slice(None)

            def read(word, active=active):
                if word.startswith("$"):
                    return registers[int(word[1:])][active]
                return (
                    self.places["thread"]
                    if word == "%tid.x"
                    else word
                    if word == "_"
                    else int(word, 0)
                )

            has_results = (
                operands and operands[0][0][0] == "$" and int(operands[0][0][1:]) < len(dtypes)
            )
            given = [list(map(read, each)) for each in operands[bool(has_results) :]]
            results = getattr(self, f"_{name.partition('.')[0]}")(
                name, self.threads[active], *given
            )
            for word, value in zip(operands[0], results, strict=True) if has_results else ():
                if mask:
                    value, kept = np.full(count, registers[int(word[1:])], value.dtype), value
                    value[active] = kept
                registers[int(word[1:])] = value
        pairs = zip(registers, dtypes, strict=False)
        return [
            np.atleast_1d(np.asarray(0 if value is None else value, dtype))
            for value, dtype in pairs
        ]

    def _mov(self, name, threads, source):
        return source

    def _mad(self, name, threads, count, stride, address):
        assert name == "mad.wide.s32"
        return [count[0].astype(np.int64) * stride[0] + address[0]]

    def _or(self, name, threads, first, second):
        return [first[0] | second[0]]

    def _prmt(self, name, threads, low, high, selector):
        data = _bytes([*low, *high], 8)
        return _words(data[:, [selector[0] >> shift & 7 for shift in (0, 4, 8, 12)]], 1)

    def _cvt(self, name, threads, *words):
        _, rounding, kind, _ = name.split(".")
        floats = [word.view(np.float32) for (word,) in words]
        if kind != "tf32":
            return _words(np.stack(floats[::-1], 1).astype(_FLOATS[kind[:-2]]).view(np.uint8), 1)
        ((bits,),) = words
        half = {"rn": 0xFFF + (bits >> 13 & 1), "rna": 0x1000}[rounding]
        return [np.where(np.isnan(floats[0]), 0x7FFFE000, (bits + half) & -0x2000)]

    def _ex2(self, name, threads, word):
        return [_flushed(np.exp2(word[0].view(np.float32))).view(np.int32)]

    def _rcp(self, name, threads, word):
        return [_flushed(1 / _flushed(word[0].view(np.float32))).view(np.int32)]

    def _shfl(self, name, threads, word, lane, *_):
        lanes = threads % WARP ^ lane[0] if ".bfly" in name else lane[0] % WARP
        return [word[0][threads - threads % WARP + lanes]]

    def _ld(self, name, threads, address):
        size, count = _size(name), int((re.findall(r"\.v(\d)", name) or [1])[0])
        if ".relaxed" in name:
            return [self.mailbox.peek(sum(address))]
        if ".global" in name and self._is_mail(address):
            return _words(self.mailbox.load(threads, sum(address), size), count)
        if ".global" in name:
            data = self.memory.load(sum(address), size)
            if self.arrays:
                self.arrays.access(threads, sum(address), is_write=False)
            return _words(data, count)
        return _words(self.shared.load(threads, sum(address), size), count)

    def _st(self, name, threads, address, words, barrier=None):
        data = _bytes(words, _size(name))
        if ".global" in name and self._is_mail(address):
            self.mailbox.store(threads, sum(address), data)
        elif ".global" in name:
            self.memory.store(sum(address), data)
            if self.arrays:
                self.arrays.access(threads, sum(address), is_write=True)
        elif ".async" in name:
            self.shared.send(threads, sum(address), data, sum(barrier))
        else:
            self.shared.store(threads, sum(address), data)

    def _cp(self, name, threads, *operands):
        if name == "cp.async.commit_group":
            self.shared.end_copies()
        elif name == "cp.async.wait_group":
            self.shared.await_copies(*operands[0])
        else:
            to, source, (size,) = operands
            assert size in ((16,) if ".cg" in name else (4, 8, 16))
            if self._is_mail(source):
                assert ".cg" in name, "L1 may hold an old copy"
                data = self.mailbox.load(threads, sum(source), size)
            else:
                data = self.memory.load(sum(source), size)
            self.shared.start_copy(threads, sum(to), data)

    def _is_mail(self, address):
        return self.mailbox and self.mailbox.holds(sum(address))

    def _red(self, name, threads, address, amount):
        assert (name, amount) == ("red.release.gpu.global.add.u64", [1])
        self.mailbox.count_in(threads, sum(address))

    def _await(self, name, threads, address, count, looks):
        self.mailbox.await_count(threads, sum(address), *count, *looks)

    def _bar(self, name, threads, _):
        assert name != "bar.sync" or self.is_unanimous, "some warps would never reach this barrier"
        self.shared.sync({"bar.sync": "block", "bar.warp.sync": "warp"}[name])

    def _vote(self, name, threads, flag, _):
        """All threads are in step here, so each takes the most turns that any warp would."""
        warps = flag[0].reshape(-1, self.cluster_threads // WARP, WARP).any(2)
        self.is_unanimous = (warps == warps[:, :1]).all()
        return [warps.any()]

    def _barrier(self, name, threads, *operands):
        if ".red" in name:
            self.shared.sync("block")
            return [operands[1][0].any()]
        if ".wait" in name:
            assert not self.mailbox, "spread blocks are no cluster"
            self.shared.sync("cluster")

    def _fence(self, name, threads):
        assert name.endswith(".cluster")

    def _mapa(self, name, threads, address, rank):
        return [self.shared.in_block(*address, *rank)]

    def _mbarrier(self, name, threads, *operands):
        if ".init" in name:
            assert operands[1] == [1]
            self.shared.open_barriers(threads, sum(operands[0]))
        elif ".arrive.expect_tx" in name:
            self.shared.expect(threads, sum(operands[1]), *operands[2])
        else:
            assert ".try_wait.parity.acquire.cluster." in name, "senders are remote"
            self.shared.receive(threads, sum(operands[0]), *operands[1])

    def _ldmatrix(self, name, threads, address):
        """Thread 8 i + r points to row r of matrix i. Thread t gets a word of row t // 4."""
        matrices = self.shared.load(threads, sum(address), 16).view(np.uint16).reshape(-1, 4, 8, 8)
        matrices = matrices.swapaxes(2, 3) if ".trans" in name else matrices
        return list(np.ascontiguousarray(matrices).view(np.int32).swapaxes(0, 1).reshape(4, -1))

    def _mma(self, name, threads, left, right, sums):
        dtype = _FLOATS[name.split(".")[7]]

        def blocks(words):
            """Each word is (8, 16 bytes) of a warp's operand. TF32 is truncated."""
            words = np.array(words) & (-0x2000 if dtype == np.float32 else -1)
            return (
                words.view(dtype)
                .astype(np.float64)
                .reshape(len(words), len(threads) // WARP, 8, -1)
            )

        (a, b, c, d), columns = blocks(left), np.concatenate(blocks(right), -1)
        rows = np.concatenate([np.concatenate(each, -1) for each in ((a, c), (b, d))], 1)
        product = (rows @ columns.swapaxes(1, 2)).reshape(-1, 2, 8, 4, 2)
        totals = product.transpose(1, 4, 0, 2, 3).reshape(4, -1) + sums
        # Tensor cores round their sums towards zero, so a long chain of them loses accuracy.
        return list((totals.view(np.int64) & -(2**29)).view(np.float64))
