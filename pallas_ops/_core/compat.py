"""Every version shim and private import."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.util
import linecache
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
from jax._src import checkify, config, core, dispatch, distributed, lib
from jax._src.interpreters import batching, partial_eval
from jax.extend.core import Primitive
from jax.interpreters import mlir

from . import device

# The name of a Triton kernel that has no tensors, and how it asks for bytes of shared memory.
PLAIN_KERNEL = "pallas_ops_loop"
SHARED_MEMORY = "mov.u32 $0, pallas_ops_shared; // {} bytes"
# Up to Hopper, that of CUDA 12.6, the oldest that JAX takes. Then of the first that knows the GPU.
_OLDEST_PTX = {90: 85, 100: 87, 101: 87, 103: 88, 110: 90, 120: 87, 121: 88}


def require_devices_for_lowering(primitive: Primitive) -> None:
    """Lets a primitive's lowering rule use `custom_partitioning`."""
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def jitted(primitive: Primitive, **params: Any) -> Callable[..., Any]:
    """For a primitive's eager rule. `jax_debug_nans` would rerun any other `jit` without end."""

    def function(*operands: Any) -> Any:
        return primitive.bind(*operands, **params)

    function.__name__ = function.__qualname__ = primitive.name
    vars(function)["_apply_primitive"] = True
    return jax.disable_jit(False)(jax.jit(function))


def check_in_place_of(primitive: Primitive, stand_in: Callable[..., Any]) -> None:
    """Has `checkify` look for float errors in the jaxpr `stand_in(*operands, **params)`."""

    def rule(ctx: Any, error: Any, enabled: Any, *operands: Any, **params: Any) -> tuple:
        if enabled & checkify.float_checks:
            jaxpr = stand_in(*operands, **params)
            error, _ = checkify.checkify_jaxpr(ctx, jaxpr, enabled, error, *operands)
        return error, primitive.bind(*operands, **params)

    checkify.error_checks[primitive] = rule


def prune_by(primitive: Primitive, rule: Callable[[list[bool], Any], Any]) -> None:
    """`rule(used, equation)` removes dead code. JAX 0.12 would also say which Refs are live."""
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


def has_side_effects(jaxpr: Any) -> bool:
    """JAX also counts the use of a mesh's axis as an effect."""
    return any(not isinstance(each, core.NamedAxisEffect) for each in jaxpr.effects)


def inside_of(equation: Any) -> contextlib.AbstractContextManager:
    """Binds the names of the axes that a `shard_map` gives its function."""
    axes = equation.params["mesh"].shape if equation.primitive.name == "shard_map" else {}
    return core.extend_axis_env_nd(axes.items())


def scan_layout(equation: Any) -> tuple[int, int, int, bool]:
    """The consts, carries, length and direction of a `scan` equation."""
    consts, carries, _ = equation.params["ft_in"].unpack()
    return len(consts), len(carries), equation.params["length"], equation.params["reverse"]


def batch_jaxpr(jaxpr: Any, axis: Any, mapped: list[bool], forced: list[bool]) -> tuple[Any, Any]:
    """With the mapped axis first, and which results have it."""
    return batching.batch_jaxpr(jaxpr, axis, mapped, forced)


def without_consts(jaxpr: Any) -> Any:
    """What it captured becomes its first arguments."""
    return jaxpr.with_consts([]) if jaxpr.consts else jaxpr


def stacked_type(length: int, aval: Any) -> Any:
    return core.unmapped_leading_aval(length, aval)


def type_at_a_step(length: int, aval: Any) -> Any:
    return core.mapped_leading_aval(length, aval)


def mapped_copies() -> int:
    """How many `vmap` is making of the running function. A later one may make more."""
    copies, trace = 1, core.trace_ctx.trace
    while trace is not None:
        if isinstance(trace, batching.BatchTrace) and isinstance(trace.axis_data.size, int):
            copies *= trace.axis_data.size
        trace = getattr(trace, "parent_trace", None)
    return copies


def is_for_export(ctx: mlir.LoweringRuleContext) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def device_count(ctx: mlir.LoweringRuleContext) -> int:
    """How many devices the program spans; 1 inside `shard_map`, where the mesh has the answer."""
    return getattr(ctx.module_context.axis_context, "num_devices", 1)


@functools.cache
def first_offered(name: str, offer: str) -> str:
    """What the first of the job's processes offered under this name. None waits for another."""
    client = distributed.global_state.client
    assert client is not None
    key = f"pallas_ops/{hashlib.sha256(name.encode()).hexdigest()}"
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # it has a value already
        client.key_value_set(key, offer)
    return client.blocking_key_value_get(key, 60_000)


def is_jax_own(jaxpr: Any) -> bool:
    """Whether it was traced from a function of JAX itself."""
    return (jaxpr.debug_info.func_filename or jax.__path__[0]).startswith(jax.__path__[0])


@contextlib.contextmanager
def kernel_tracing() -> Iterator[None]:
    """Shields a kernel's own JAX code from the caller's checks, which are done by now."""
    with (
        config._check_vma(False),
        config.check_tracer_leaks(False),
        config.numpy_rank_promotion("allow"),
        config.numpy_dtype_promotion("standard"),
    ):
        yield


@functools.cache
def _jax_triton() -> Any:
    """A copy of jax-triton's module, with its own primitive, so that no change reaches others."""
    from triton.backends.nvidia import compiler

    package = importlib.util.find_spec("jax_triton")
    assert package is not None and package.origin is not None
    library = _load_copy(Path(package.origin).with_name("triton_lib.py"))
    # Its rule has the wrong signature for JAX 0.12, and our kernels have no side effects.
    partial_eval.dce_rules.pop(library.triton_kernel_call_p, None)
    if _is_triton_36():
        library.cb = compiler  # it drops this backend in silence, for want of a newer constant
        # Triton's own function spends seconds importing PyTorch, to say how an array is aligned.
        library._triton = SimpleNamespace(ir=library._triton.ir, native_specialize_impl=_alignment)
    compile_ttir = library.compile_ttir_to_ptx_inplace

    def compile_safely(module: Any, backend: Any, *args: Any, **kwargs: Any) -> Any:
        backend = _PlainBackend(backend) if module.has_function(PLAIN_KERNEL) else backend
        compiled = compile_ttir(module, backend, *args, **kwargs)
        compiled = dataclasses.replace(compiled, binary=without_paired_adds(compiled.binary))
        return _with_shared_memory(compiled)

    library.compile_ttir_to_ptx_inplace = compile_safely
    return library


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
    """Inline PTX can declare only 48 KB, and Triton has no way to ask for more."""
    asked = re.search(r"pallas_ops_shared; // (\d+) bytes", compiled.binary)
    if not asked:
        return compiled
    header = ".address_size 64\n"
    declaration = ".extern .shared .align 128 .b8 pallas_ops_shared[];"
    binary = compiled.binary.replace(header, f"{header}{declaration}\n")
    return dataclasses.replace(compiled, binary=binary, shared_mem_bytes=int(asked[1]))


class _PlainBackend:
    """Triton's compiler without its passes over layouts, which take time and have no work here."""

    def __init__(self, backend: Any) -> None:
        self.make_ttir, self.make_llir = backend.make_ttir, backend.make_llir
        self.make_ptx = backend.make_ptx

    def make_ttgir(self, module: Any, metadata: Any, options: Any, capability: int) -> Any:
        from triton._C.libtriton import ir, passes

        manager = ir.pass_manager(module.context)
        passes.ttir.add_convert_to_ttgpuir(manager, f"cuda:{capability}", options.num_warps, 32, 1)
        manager.run(module, "make_ttgir")
        metadata["tensordesc_meta"] = []
        return module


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
    """The oldest that serves, since JAX's ptxas assembles it. None leaves it to Triton."""
    return None if _is_triton_36() else _OLDEST_PTX.get(max(cc, 90))


def _math_library() -> dict[str, str]:
    """XLA's, in place of the old one in Triton 3.6, whose `pow` misses results that are exact."""
    folders = filter(None, [lib.cuda_path, "/usr/local/cuda"] * _is_triton_36())
    paths = (Path(folder, "nvvm/libdevice/libdevice.10.bc") for folder in folders)
    return next(({"libdevice": str(path)} for path in paths if path.exists()), {})


def triton_call(
    *args: Any, kernel: Any, aliases: dict[int, int] | None = None, **options: Any
) -> Any:
    """`jax_triton.triton_call`, which also lowers with no GPU present.

    `aliases` maps the position of an array among `args` to the result that overwrites it.
    """
    from triton.language import constexpr

    for name, value in options.items():
        if name.isupper() and isinstance(value, tuple):
            # Triton marks a tuple as static, but not its elements.
            options[name] = tuple(map(constexpr, value))
    # Triton 3.9 warns unless the first is stated, since its default is about to change.
    compiler: dict[str, Any] = {
        "enable_fp_fusion": True,
        "ptx_version": _ptx_version(device.target().cc),
    }
    if kernel.__name__ == PLAIN_KERNEL:  # as in XLA, integers wrap and subnormals are kept
        compiler |= {"sanitize_overflow": False, "enable_reflect_ftz": False}
        compiler["extern_libs"] = tuple(_math_library().items())
    with warnings.catch_warnings():
        # jax-triton prefers Refs to aliases, but the operand of a lowering rule is a value.
        warnings.filterwarnings("ignore", "input_output_aliases", DeprecationWarning)
        return _jax_triton().triton_call(
            *args,
            kernel=kernel,
            name=kernel.__name__,
            input_output_aliases=aliases,
            compute_capability=device.target().cc,
            backend_options=compiler,
            **options,
        )


def mosaic_utils() -> Any:
    """Mosaic's helpers for inline PTX."""
    from jax.experimental.mosaic.gpu import utils

    return utils


def mosaic_read_only() -> Any:
    """The type of a kernel's input, as inline code takes it. JAX 0.12 would assume a write."""
    from jax.experimental.pallas.mosaic_gpu import RefType

    options: dict[str, Any] = {"write": False} if hasattr(RefType(), "write") else {}
    return RefType(**options)


def mosaic_address(ref: Any) -> Any:
    """Where a kernel's ref begins: 32 bits in shared memory, and 64 elsewhere."""
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import llvm

    utils = mosaic_utils()
    bits = 32 if utils.is_smem_ref(ref) else 64
    return llvm.ptrtoint(ir.IntegerType.get_signless(bits), utils.memref_ptr(ref))


def mosaic_words(register: Any) -> list[Any]:
    """A vector register as 32-bit integers."""
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import vector

    utils = mosaic_utils()
    count = utils.bitwidth(register.type) // 32
    whole = vector.bitcast(ir.VectorType.get((count,), ir.IntegerType.get_signless(32)), register)
    return [vector.extract(whole, [], [i]) for i in range(count)]


def mosaic_register(words: Sequence[Any], kind: Any) -> Any:
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import vector

    whole = vector.from_elements(ir.VectorType.get((len(words),), words[0].type), words)
    return vector.bitcast(kind, whole)
