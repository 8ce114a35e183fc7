"""The verifier refuses each kind of broken thread program, and the printer shows a sound one."""

import pytest

from pallas_ops._compiler.kernel_ir import ptx
from pallas_ops._compiler.kernel_ir.checks import check
from pallas_ops._compiler.kernel_ir.code import Code, Kernel
from pallas_ops._compiler.kernel_ir.instructions import Load, Scope
from pallas_ops._compiler.kernel_ir.printing import printed
from pallas_ops._compiler.row_ir.maps import FLOAT32, INT32


def kernel_of(write, shared_bytes=64):
    code = Code()
    thread = code.special("thread")
    result = write(code, thread, code.op("lt", thread, by=3))
    ptx.store(code, code.pointer(0), 0, [result], None)
    return Kernel(code, 2, 1, 64, shared_bytes)


def waiting(code, scope):
    def taken(value):
        ptx.barrier(code, scope)
        return [code.op("add", value, by=1)]

    return taken


def sound(code, thread, flag):
    return code.branch(ptx.vote(code, flag, Scope.BLOCK), [thread], waiting(code, Scope.BLOCK))[0]


def diverging(code, thread, flag):
    return code.branch(flag, [thread], waiting(code, Scope.WARP))[0]


def abandoned_barrier(code, thread, flag):
    return code.branch(ptx.vote(code, flag, Scope.WARP), [thread], waiting(code, Scope.BLOCK))[0]


def unvoted_turn(code, thread, flag):
    turn = lambda _, count: [code.op("lt", count, by=9), code.op("add", count, by=1)]
    return code.repeat([ptx.vote(code, flag, Scope.WARP), thread], turn)[1]


def escaping(code, thread, flag):
    inside = []
    code.loop(code.constant(0), code.constant(2), [thread], lambda i, _: inside.append(i) or [i])
    return code.loop(code.constant(0), code.constant(2), [thread], lambda *_: inside)[0]


def changing_type(code, thread, flag):
    turn = lambda i, _: [code.cast("convert", i, FLOAT32)]
    return code.loop(code.constant(0), code.constant(2), [thread], turn)[0]


def mixed_operands(code, thread, flag):
    return code.map("add", thread, code.constant(1.5, FLOAT32))


def narrow_address(code, thread, flag):
    return code.effect(Load("global", 0, 4), thread, results=[INT32])[0]


@pytest.mark.parametrize(
    ("write", "problem"),
    [
        (diverging, "branch.*diverge"),
        (unvoted_turn, "repeat.*diverge"),
        (abandoned_barrier, "barrier.*may skip it"),
        (escaping, "carried.*outside its body"),
        (changing_type, "loop.*wrong type"),
        (mixed_operands, "add.*wrong type"),
        (narrow_address, "load.*wrong type"),
    ],
)
def test_a_broken_program_is_refused(write, problem):
    with pytest.raises(TypeError, match=problem):
        check(kernel_of(write))


def test_shared_memory_must_be_asked_for():
    read = lambda code, *_: ptx.load_value(code, code.special("shared"), 0, INT32)
    check(kernel_of(read))
    with pytest.raises(TypeError, match="has none"):
        check(kernel_of(read, shared_bytes=0))


def test_a_sound_program_passes_and_prints():
    check(kernel := kernel_of(sound))
    assert printed(kernel).splitlines() == [
        "kernel of 2 clusters of 1 blocks of 64 threads, with 64 shared bytes",
        "%0: int32 = thread",
        "%2: bool = lt %0 3",
        "%3: (int32) = vote(scope=block, agreed=block) %2",
        "%6: bool = ne %3.0 0",
        "%11 = branch %6 %0 0 as (%7):",
        "  barrier(scope=block)",
        "  %10: int32 = add %7 1",
        "  yield %10",
        "%13: int64 = pointer 0",
        "store(space=global, offset=0, size=4) %13 %11.0",
    ]
