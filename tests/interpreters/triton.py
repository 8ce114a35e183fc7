"""Triton's interpreter, taught bfloat16, bounds checks, and kernels that were built to compile."""

import contextlib
import functools
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from pallas_ops._compiler.emit.triton import launch as emitter
from pallas_ops._runtime import triton_calls

from . import host, libdevice, threads
from .memory import SHARED_START

_Builder, _Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
_plain_dtype, _plain_binary = interpreter._get_np_dtype, _Builder.binary_op


def call(*args, kernel, out_type, grid, num_warps, num_stages=None, aliases=None, **settings):
    """Stands in for `triton_calls.triton_call`."""
    result_types, result_tree = jax.tree.flatten(out_type)
    arrays, tree = jax.tree.flatten(args)

    def job(*arrays):
        given = {result: arrays[operand] for operand, result in (aliases or {}).items()}
        fresh = {i: host.poisoned(each) for i, each in enumerate(result_types) if i not in given}
        pointers = [*tree.unflatten(map(_pointer, arrays)), *map(_pointer, fresh.values())]
        with _patched(kernel.fn, [*arrays, *fresh.values()]):
            interpreter.interpreter_builder.set_grid_dim(grid, 1, 1)
            for program in range(grid):
                interpreter.interpreter_builder.set_grid_idx(program, 0, 0)
                kernel(*pointers, **settings)
        return [(given | fresh)[i] for i in range(len(result_types))]

    return result_tree.unflatten(host.call(job, result_types, *arrays, aliases=aliases))


def launch(kernel, operands, results):
    """Stands in for the Triton emitter, and runs the source that it wrote.

    Its scalars differ from thread to thread, so each holds an array here.
    """
    # The source assigns nothing but tensors, so it needs none of the interpreter's slow rewriting.
    scope = {"triton": SimpleNamespace(jit=lambda it: it), "tl": tl, "libdevice": _Libdevice()}
    scope |= dict.fromkeys(triton_calls.marks(), lambda: None)
    exec(emitter.write(kernel, len(operands) + len(results)), scope)
    function = scope[triton_calls.PLAIN_KERNEL]

    def run(machine):
        def assemble(text, constraints, args, dtypes, is_pure, pack):
            text = text.replace("pallas_ops_shared", str(SHARED_START))
            found = machine.run(
                text, [each.handle.data for each in args], list(map(_numpy_dtype, dtypes))
            )
            return tuple(map(_scalar, found, dtypes))

        def turns(*ends):
            ends = (np.unique(each.handle.data).item() for each in ends)
            return (_scalar(np.int32([turn]), tl.int32) for turn in range(*ends))

        blocks = machine.places["cluster"] * kernel.blocks + machine.places["rank"]
        block = _scalar(blocks.astype(np.int32), tl.int32)
        own = {"inline_asm_elementwise": assemble, "program_id": lambda _: block, "range": turns}
        with _patched(function, []), mock.patch.multiple(tl, **own):
            function(*(_scalar(np.int64([each]), tl.int64) for each in machine.memory.pointers))

    return threads.launch(kernel, operands, results, run)


def _scalar(data, dtype):
    return tl.tensor(_Handle(data, dtype), dtype)


class _Libdevice:
    def __getattr__(self, name):
        def call(*args):
            result = libdevice.function(name)(*(each.handle.data for each in args))
            return _scalar(np.asarray(result, args[0].handle.data.dtype), args[0].dtype)

        return call


def _pointer(array):
    kind = tl.pointer_type(tl.int1 if array.dtype == bool else getattr(tl, array.dtype.name))
    return tl.tensor(_Handle(np.array([array.ctypes.data], np.uint64), kind), kind)


def _numpy_dtype(kind):
    return _by_name(kind.scalar.name) if not kind.scalar.is_ptr() else np.dtype("uint64")


@functools.cache
def _by_name(name):
    return np.dtype(jnp.bfloat16) if name == "bf16" else _plain_dtype(tl.dtype(name))


def _cast(_, source, kind, rounding=None):
    return _Handle(source.data.astype(_numpy_dtype(kind)), kind.scalar)


def _binary(builder, a, b, operation):
    """The interpreter gives a comparison its operands' type."""
    result = _plain_binary(builder, a, b, operation)
    return _Handle(result.data, tl.int1) if result.data.dtype == bool else result


def _dot(_, a, b, total, precision, *options):
    """Tensor cores truncate float32 to TF32."""
    kept = np.int32(-0x2000 if precision.name == "TF32" else -1)
    a, b = (
        (each.data.astype(np.float32).view(np.int32) & kept).view(np.float32) for each in (a, b)
    )
    return _Handle(a @ b + total.data, tl.float32)


@functools.cache
def _rewritten(function):
    return interpreter.InterpretedFunction(function).rewrite()


def _call_directly(function, *args, **kwargs):
    return _rewritten(function.fn)(*args, **kwargs)


def _bounds_checked(name, mask_position, buffers):
    access = getattr(_Builder, name)
    ranges = [(each.ctypes.data, each.ctypes.data + each.nbytes) for each in buffers]

    def checked(builder, *args):
        addresses = args[0].data[args[mask_position].data.astype(bool)]
        if addresses.size:
            low, high = addresses.min(), addresses.max()
            assert any(start <= low and high < end for start, end in ranges), "out of bounds"
        return access(builder, *args)

    return mock.patch.object(_Builder, name, checked)


@contextlib.contextmanager
def _patched(function, buffers):
    # Functions of tl are themselves written in tl.core, which a kernel's module does not import.
    scopes = [interpreter._patch_lang(each) for each in (function, tl.zeros.fn)]
    try:
        with (
            np.errstate(all="ignore"),
            mock.patch.object(JITFunction, "__call__", _call_directly),
            mock.patch.object(interpreter, "_get_np_dtype", _numpy_dtype),
            mock.patch.multiple(
                _Builder, cast_impl=_cast, create_fp_to_fp=_cast, create_dot=_dot, binary_op=_binary
            ),
            _bounds_checked("create_masked_load", 1, buffers),
            _bounds_checked("create_masked_store", 2, buffers),
        ):
            yield
    finally:
        for scope in reversed(scopes):
            scope.restore()
