"""Launches Triton kernels through a private, patched copy of jax-triton."""

import dataclasses
import functools
import hashlib
import importlib.util
import json
import linecache
import os
import re
import subprocess
import sys
import warnings
from collections.abc import Container
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from jax.interpreters import partial_eval

from pallas_ops._compat import compat_cache, compat_cuda

from . import buffers, device, store, versions

# The name of the loop compiler's kernels, which hold only scalars, and the PTX line by which one
# asks for shared memory.
PLAIN_KERNEL = "pallas_ops_loop"
SHARED_MEMORY = "mov.u32 $0, pallas_ops_shared; // {} bytes"
_CONVERGENT = "llvm.nvvm.activemask"  # any convergent LLVM intrinsic would do
_MARKS_LIBRARY = {"marks": str(Path(__file__).with_name("unvectorised.ll"))}
# PTX versions by compute capability. Up to Hopper it is that of CUDA 12.6, the oldest that JAX
# takes. Later GPUs get that of the first CUDA that supports them.
_OLDEST_PTX = {90: 85, 100: 87, 101: 87, 103: 88, 110: 90, 120: 87, 121: 88}


@functools.cache
def _jax_triton() -> Any:
    """Loads a copy of jax-triton, with its own primitive, so that patches reach no other user."""
    from triton.backends.nvidia import compiler

    package = importlib.util.find_spec("jax_triton")
    assert package is not None and package.origin is not None
    library = _load_copy(Path(package.origin).with_name("triton_lib.py"))
    # Its DCE rule has the wrong signature for JAX 0.12, and our kernels have no side effects.
    partial_eval.dce_rules.pop(library.triton_kernel_call_p, None)
    if _is_triton_36():
        # jax-triton silently drops this backend, since Triton 3.6 lacks a newer constant.
        library.cb = compiler
        # Triton's own function spends seconds importing PyTorch, to say how an array is aligned.
        library._triton = SimpleNamespace(ir=library._triton.ir, native_specialize_impl=_alignment)
    compile_ttir = library.compile_ttir_to_ptx_inplace

    def compile_safely(module: Any, backend: Any, *args: Any, **kwargs: Any) -> Any:
        backend = _PlainBackend(backend) if module.has_function(PLAIN_KERNEL) else backend
        compiled = compile_ttir(module, backend, *args, **kwargs)
        _check_assembler(*re.findall(r"^\.(?:version|target) [\w.]+", compiled.binary, re.M))
        compiled = dataclasses.replace(compiled, binary=without_paired_adds(compiled.binary))
        return _with_shared_memory(compiled)

    def compile_once(module: Any, backend: Any, *args: Any, **kwargs: Any) -> Any:
        """Caches PTX on disk. jax-triton keeps it only in memory, and skips Triton's cache."""
        if not (software := compat_cache.folder() and versions.digest()):
            return compile_safely(module, backend, *args, **kwargs)
        key = hashlib.sha256(repr((str(module), args, kwargs, software)).encode()).hexdigest()
        if stored := store.load(key):
            return library.CompilationResult(**json.loads(stored))
        compiled = compile_safely(module, backend, *args, **kwargs)
        store.save(key, json.dumps(vars(compiled) | {"ttgir": "", "llir": ""}).encode())
        return compiled

    library.compile_ttir_to_ptx_inplace = compile_once
    return library


@functools.cache
def _check_assembler(version: str, target: str) -> None:
    """Raises if ptxas rejects this PTX header. JAX would find out too late to fall back."""
    if not (ptxas := compat_cuda.ptxas()):
        return
    command = [ptxas, "-arch", target.split()[1], "-o", os.devnull, "-"]
    empty = f"{version}\n{target}\n.address_size 64\n"
    result = subprocess.run(command, input=empty, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{ptxas} cannot assemble it: {' '.join(result.stderr.split())}")


def _load_copy(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(f"{__package__}._{path.stem}", path)
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    # jax-triton deletes TRITON_CACHE_DIR as it loads.
    settings = {name: value for name, value in os.environ.items() if name.startswith("TRITON_")}
    spec.loader.exec_module(module)
    os.environ.update(settings)
    return module


def _is_triton_36() -> bool:
    import triton

    return triton.__version__.startswith("3.6.")


def _alignment(backend: Any, arg: Any, is_const: bool, specialize: bool, align: bool) -> tuple:
    return arg.dtype, backend.get_tensor_specialization(arg, align=align)


def _with_shared_memory(compiled: Any) -> Any:
    """Declares the dynamic shared memory that a kernel asks for with `SHARED_MEMORY`.

    Inline PTX can declare only 48 KB, and Triton has no way to ask for more.
    """
    asked = re.search(r"pallas_ops_shared; // (\d+) bytes", compiled.binary)
    if not asked:
        return compiled
    header = ".address_size 64\n"
    declaration = ".extern .shared .align 128 .b8 pallas_ops_shared[];"
    binary = compiled.binary.replace(header, f"{header}{declaration}\n")
    return dataclasses.replace(compiled, binary=binary, shared_mem_bytes=int(asked[1]))


class _PlainBackend:
    """Triton's compiler without its layout passes, which are slow and useless on scalar code."""

    def __init__(self, backend: Any) -> None:
        self.make_ttir, self.make_ptx = backend.make_ttir, backend.make_ptx
        self._make_llir = backend.make_llir

    def make_ttgir(self, module: Any, metadata: Any, options: Any, capability: int) -> Any:
        from triton._C.libtriton import ir, passes

        if options.maxnreg:
            builder = ir.builder(module.context)
            module.set_attr("ttg.maxnreg", builder.get_int32_attr(options.maxnreg))
        manager = ir.pass_manager(module.context)
        passes.ttir.add_convert_to_ttgpuir(manager, f"cuda:{capability}", options.num_warps, 32, 1)
        manager.run(module, "make_ttgir")
        metadata["tensordesc_meta"] = []
        return module

    def make_llir(self, *args: Any) -> str:
        """Makes optimised LLVM IR, then removes the calls that the mark `together` left."""
        mark = rf"(tail )?call [\w ]*@{_CONVERGENT}\(\).*"
        return re.sub(mark, "add i32 0, 0", self._make_llir(*args))


def marks() -> dict[str, Any]:
    """Returns Triton functions that compute nothing, but tell LLVM how to treat their caller.

    `together` marks it as convergent. LLVM then copies neither that block nor its loop into
    branches, where a barrier that a warp's threads reach apart would hang. Triton cannot mark
    inline PTX in this way. `unvectorised` keeps LLVM's vectorisers away from the whole kernel.
    """
    import triton.language as tl

    def calling(symbol: str) -> Any:
        @tl.core.extern
        def mark(_semantic: Any = None) -> Any:
            symbols = {(): (symbol, tl.int32)}
            return tl.core.extern_elementwise("", "", [], symbols, False, _semantic=_semantic)

        return mark

    return {"together": calling(_CONVERGENT), "unvectorised": calling("pallas_ops_unvectorised")}


def triton_kernel(source: str, entry: str, **scope: Any) -> Any:
    """Compiles generated source, which may use `triton`, `tl` and the names in `scope`."""
    import triton
    import triton.language as tl

    # Triton reads a kernel's source back through `inspect`.
    name = f"{entry}_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    scope |= {"__name__": name, "triton": triton, "tl": tl}
    exec(compile(source, name, "exec"), scope)
    return scope[entry]


def without_paired_adds(ptx: str) -> str:
    """Splits each addition of two 16-bit pairs, since ptxas 12.8 and 13.0 can lose its constant.

    LLVM forms those from index arithmetic whose range it knows to be small.
    """
    halves = (
        r"{ .reg .b16 x<2>, y<2>; mov.b32 {x0, x1}, \2; mov.b32 {y0, y1}, \3; "
        r"add.s16 x0, x0, y0; add.s16 x1, x1, y1; mov.b32 \1, {x0, x1}; }"
    )
    return re.sub(r"add\.[su]16x2\s+([^,]+),\s*([^,]+),\s*([^;]+);", halves, ptx)


def _ptx_version(cc: int) -> int | None:
    """Returns the oldest PTX version for the GPU, to suit JAX's ptxas. None lets Triton choose."""
    return None if _is_triton_36() else _OLDEST_PTX.get(max(cc, 90))


def _math_library() -> dict[str, str]:
    """Picks XLA's libdevice over Triton 3.6's old one, whose `pow` misses exact results."""
    path = _is_triton_36() and compat_cuda.math_library()
    return {"libdevice": str(path)} if path else {}


def triton_call(
    *args: Any,
    kernel: Any,
    aliases: dict[int, int] | None = None,
    in_place: Container[int] = (),
    registers: int | None = None,
    **options: Any,
) -> Any:
    """Wraps `jax_triton.triton_call`, so that it also lowers with no GPU present.

    `aliases` maps the position of an array among `args` to the result that overwrites it.
    """
    from triton.language import constexpr

    for name, value in options.items():
        if name.isupper() and isinstance(value, tuple):
            # Triton marks a tuple as static, but not its elements.
            options[name] = tuple(map(constexpr, value))
    # Triton 3.9 warns unless `enable_fp_fusion` is set, since its default is about to change.
    compiler: dict[str, Any] = {
        "enable_fp_fusion": True,
        "maxnreg": registers,
        "ptx_version": _ptx_version(device.target().cc),
    }
    if kernel.__name__ == PLAIN_KERNEL:  # as in XLA, integers wrap and subnormals are kept
        compiler |= {"sanitize_overflow": False, "enable_reflect_ftz": False}
        compiler["extern_libs"] = tuple((_math_library() | _MARKS_LIBRARY).items())
    with warnings.catch_warnings():
        # jax-triton prefers Refs to aliases, but the operand of a lowering rule is a value.
        warnings.filterwarnings("ignore", "input_output_aliases", DeprecationWarning)
        launch = functools.partial(
            _jax_triton().triton_call,
            kernel=kernel,
            name=kernel.__name__,
            input_output_aliases=aliases,
            compute_capability=device.target().cc,
            backend_options=compiler,
            **options,
        )
        return buffers.aligned(launch, *args, in_place=in_place)
