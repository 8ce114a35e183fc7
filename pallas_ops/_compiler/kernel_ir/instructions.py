"""The instructions by which a thread reaches memory and other threads, and their text in PTX.

In that text, $0, $1... are an instruction's results and then its arguments.
"""

import enum
from dataclasses import dataclass
from typing import Literal

type Space = Literal["global", "shared"]


class Scope(enum.IntEnum):
    """A group of threads. Each contains those before it."""

    WARP = 1
    BLOCK = 2
    CLUSTER = 3

    def __repr__(self) -> str:
        return self.name.lower()


@dataclass(frozen=True)
class Load:
    """Loads from an address. It may also take a mask, and gives 0 where that is false."""

    space: Space
    offset: int  # in bytes, as is the size
    size: int
    words: int = 1
    is_masked: bool = False

    @property
    def text(self) -> str:
        data, address = registers(0, self.words), f"[${self.words}+{self.offset}]"
        loading = f"ld.{self.space}.{width(self.size, self.words)} {data}, {address};"
        return f"mov.b{8 * max(self.size, 4)} $0, 0; @$2 {loading}" if self.is_masked else loading


@dataclass(frozen=True)
class Store:
    """Stores words. It takes an address, the words, and optionally a mask."""

    space: Space
    offset: int
    size: int
    words: int = 1
    is_masked: bool = False

    @property
    def text(self) -> str:
        mask, data = f"@${1 + self.words} " * self.is_masked, registers(1, self.words)
        return f"{mask}st.{self.space}.{width(self.size, self.words)} [$0+{self.offset}], {data};"


@dataclass(frozen=True)
class Copy:
    """Starts an asynchronous copy to a shared address from a global one. A mask may follow."""

    to_offset: int
    offset: int
    size: int
    is_masked: bool = False

    @property
    def text(self) -> str:
        name = f"cp.async.{'cg' if self.size == 16 else 'ca'}.shared.global"
        addresses = f"[$0+{self.to_offset}], [$1+{self.offset}]"
        return f"{'@$2 ' * self.is_masked}{name} {addresses}, {self.size};"


@dataclass(frozen=True)
class Barrier:
    """Waits for all threads of its scope, and orders their accesses to memory."""

    scope: Scope

    @property
    def text(self) -> str:
        return {
            Scope.WARP: "bar.warp.sync -1;",
            Scope.BLOCK: "bar.sync 0;",
            Scope.CLUSTER: "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;",
        }[self.scope]


@dataclass(frozen=True)
class Vote:
    """Takes a flag, and gives a word that is 0 only if no thread of its scope has that flag set."""

    scope: Scope
    # The threads that get the same answer. It exceeds `scope` if each group votes on equal flags.
    agreed: Scope

    @property
    def text(self) -> str:
        if self.scope == Scope.WARP:
            return "vote.sync.ballot.b32 $0, $1, -1;"
        return "barrier.red.popc.aligned.u32 $0, 0, $1;"


@dataclass(frozen=True)
class Shuffle:
    """Takes a word, and gives that of another thread of the warp.

    The source is this thread's number XOR `bits`, or with no `bits` the second argument.
    """

    bits: int | None = None

    @property
    def text(self) -> str:
        kind, other = ("idx", "$2") if self.bits is None else ("bfly", self.bits)
        return f"shfl.sync.{kind}.b32 $0, $1, {other}, 31, -1;"


@dataclass(frozen=True)
class Ptx:
    """Any other instruction, such as a tensor core's or a cluster's."""

    text: str


type Instruction = Load | Store | Copy | Barrier | Vote | Shuffle | Ptx


def width(size: int, words: int) -> str:
    """The suffix of an access to `size` bytes in that many words."""
    return f"{f'v{words}.' * (words > 1)}u{8 * size // words}"


def registers(first: int, count: int) -> str:
    names = ", ".join(f"${first + i}" for i in range(count))
    return f"{{{names}}}" if count > 1 else names
