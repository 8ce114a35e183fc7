"""Version shims and private imports, for JAX's transforms and for Mosaic."""

import contextlib
import functools
import hashlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax._src import checkify, config, core, dispatch, distributed, mesh, sharding_impls
from jax._src.interpreters import batching, partial_eval
from jax._src.interpreters import mlir as _mlir
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func

from . import compat_math


def require_devices_for_lowering(primitive: Primitive) -> None:
    """Lets a primitive's lowering rule use `custom_partitioning`."""
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def jitted(primitive: Primitive, **params: Any) -> Callable[..., Any]:
    """Returns a jitted `bind` for a primitive's eager rule.

    It is marked like JAX's own eager rules. `jax_debug_nans` would rerun an ordinary `jit` forever.
    """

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


def sparsify_in_place_of(primitive: Primitive, stand_in: Callable[..., Any]) -> None:
    """Has `sparsify` transform `stand_in(*operands, **params)`. Call it before each `bind`.

    Importing `sparsify` takes a second, so this does nothing until the caller has imported it.
    """
    transform = sys.modules.get("jax.experimental.sparse.transform")
    if transform and primitive not in transform.sparse_rules_bcoo:

        def rule(environment: Any, *operands: Any, **params: Any) -> Any:
            function = transform.sparsify_raw(functools.partial(stand_in, **params))
            return function(environment, *operands)[0]

        transform.sparse_rules_bcoo[primitive] = transform.sparse_rules_bcsr[primitive] = rule


def lower_high_level_steps_itself(primitive: Primitive) -> None:
    """Keeps JAX from asking for a `to_lojax` rule. `mlir.lower_fun` expands the inner jaxprs."""
    vars(primitive)["is_high"] = lambda *_, **__: False


def prune_by(primitive: Primitive, rule: Callable[[list[bool], Any], Any]) -> None:
    """Registers `rule(used, equation)` for dead code elimination, ignoring JAX 0.12's live Refs."""
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


def has_side_effects(jaxpr: Any) -> bool:
    """Whether the jaxpr has effects, other than the use of a mesh axis, which JAX counts too."""
    return any(not isinstance(each, core.NamedAxisEffect) for each in jaxpr.effects)


def inside_of(equation: Any) -> contextlib.AbstractContextManager:
    """Returns a context that binds a `shard_map` equation's axis names, and none for any other."""
    axes = equation.params["mesh"].shape if equation.primitive.name == "shard_map" else {}
    return core.extend_axis_env_nd(axes.items())


def scan_layout(equation: Any) -> tuple[int, int, int, bool]:
    """Returns a `scan` equation's numbers of consts and carries, its length, and `reverse`."""
    consts, carries, _ = equation.params["ft_in"].unpack()
    return len(consts), len(carries), equation.params["length"], equation.params["reverse"]


def batch_jaxpr(jaxpr: Any, axis: Any, mapped: list[bool], forced: list[bool]) -> tuple[Any, Any]:
    """Returns the jaxpr under `vmap`, with the mapped axis first, and which results are mapped."""
    return batching.batch_jaxpr(jaxpr, axis, mapped, forced)


def without_consts(jaxpr: Any) -> Any:
    """Returns the jaxpr with its consts turned into its first arguments."""
    return jaxpr.with_consts([]) if jaxpr.consts else jaxpr


def stacked_type(length: int, aval: Any) -> Any:
    return core.unmapped_leading_aval(length, aval)


def type_at_a_step(length: int, aval: Any) -> Any:
    return core.mapped_leading_aval(length, aval)


def mapped_copies() -> int:
    """Returns the product of the sizes of the enclosing `vmap`s. A later one may add more."""
    copies, trace = 1, core.trace_ctx.trace
    while trace is not None:
        if isinstance(trace, batching.BatchTrace) and isinstance(trace.axis_data.size, int):
            copies *= trace.axis_data.size
        trace = getattr(trace, "parent_trace", None)
    return copies


@contextlib.contextmanager
def undone_on_error(ctx: mlir.LoweringRuleContext) -> Iterator[None]:
    """Removes what a lowering rule left half written, so that another can take its place."""
    block, module = ir.InsertionPoint.current.block, ctx.module_context.module.body
    operations, functions = len(block.operations), len(module.operations)
    try:
        yield
    except Exception:
        for each in reversed(list(block.operations)[operations:]):
            each.erase()
        for each in list(module.operations)[functions:]:
            body = list(each.regions[0].blocks[0]) if each.regions else []
            # Finished functions stay, since JAX's caches refer to them.
            if each.regions and not (body and isinstance(body[-1], func.ReturnOp)):
                ctx.module_context.symbol_table.erase(each)
        raise


def is_for_export(ctx: mlir.LoweringRuleContext) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def device_count(ctx: mlir.LoweringRuleContext) -> int:
    """How many devices the program spans; 1 inside `shard_map`, where the mesh has the answer."""
    return getattr(ctx.module_context.axis_context, "num_devices", 1)


def assigned_devices(ctx: mlir.LoweringRuleContext) -> Sequence[Any]:
    """The devices that the program will run on, or none if they are not known yet."""
    context = ctx.module_context.axis_context
    if isinstance(context, sharding_impls.SPMDAxisContext):  # inside `shard_map`
        return list(context.mesh.devices.flat) if isinstance(context.mesh, mesh.Mesh) else ()
    return getattr(context, "device_assignment", None) or ()


def in_cache_key(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """Returns a context that tags operations with a digest of `function`, if the cache needs one.

    A custom partitioning appears in the persistent cache's key only as a pointer, which a JAX
    setting removes.
    """
    if not config.remove_custom_partitioning_ptr_from_cache_key.value:
        return contextlib.nullcontext()
    types = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in operands]
    with (
        sharding_impls._internal_use_concrete_mesh(mesh.empty_concrete_mesh),
        jax.sharding.use_abstract_mesh(mesh.empty_abstract_mesh),
    ):
        lowered = jax.jit(function).trace(*types).lower(lowering_platforms=("cuda",))
    return set_xla_metadata(pallas_ops=hashlib.sha256(lowered.as_text().encode()).hexdigest())


@functools.cache
def first_offered(name: str, offer: str) -> str:
    """Returns the first value that any process offered for `name`. No process waits for another."""
    client = distributed.global_state.client
    assert client is not None
    key = f"pallas_ops/{hashlib.sha256(name.encode()).hexdigest()}"
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # the key is already set
        client.key_value_set(key, offer)
    return client.blocking_key_value_get(key, 60_000)


def is_jax_own(jaxpr: Any) -> bool:
    """Whether the jaxpr was traced from a function of JAX itself."""
    return (jaxpr.debug_info.func_filename or jax.__path__[0]).startswith(jax.__path__[0])


@contextlib.contextmanager
def kernel_tracing() -> Iterator[None]:
    """Turns off the caller's strict JAX checks, which should not apply to a kernel's own code."""
    with (
        config._check_vma(False),
        config.check_tracer_leaks(False),
        config.numpy_rank_promotion("allow"),
        config.numpy_dtype_promotion("standard"),
    ):
        yield


def lowered_function(primitive: Any) -> Callable[..., Any] | None:
    """Returns the JAX function that implements a primitive's CUDA lowering, if there is one."""
    entries = _mlir._platform_specific_lowerings["cuda"], _mlir._lowerings
    rule = next((each[primitive].rule for each in entries if primitive in each), None)
    is_traced = getattr(rule, "__code__", None) is mlir.lower_fun(print).__code__
    if rule and is_traced:
        return inspect.getclosurevars(rule).nonlocals["fun"]
    return compat_math.sampler_on_one_device(primitive)


def with_dtypes_of(dtypes: Iterable[Any]) -> contextlib.AbstractContextManager:
    """Enables x64 if any dtype needs it, since the caller's `enable_x64` may have ended."""
    is_wide = any(str(each) in ("int64", "uint64", "float64", "complex128") for each in dtypes)
    return jax.enable_x64(True) if is_wide else contextlib.nullcontext()


def mosaic_utils() -> Any:
    """Mosaic's helpers for inline PTX."""
    from jax.experimental.mosaic.gpu import utils

    return utils


def mosaic_read_only() -> Any:
    """Returns the type of a read-only ref in inline code. JAX 0.12 would assume a write."""
    from jax.experimental.pallas.mosaic_gpu import RefType

    options: dict[str, Any] = {"write": False} if hasattr(RefType(), "write") else {}
    return RefType(**options)


def mosaic_address(ref: Any) -> Any:
    """Returns a ref's base address, which has 32 bits in shared memory and 64 elsewhere."""
    from jaxlib.mlir.dialects import llvm

    utils = mosaic_utils()
    bits = 32 if utils.is_smem_ref(ref) else 64
    return llvm.ptrtoint(ir.IntegerType.get_signless(bits), utils.memref_ptr(ref))


def mosaic_words(register: Any) -> list[Any]:
    """Splits a vector register into 32-bit integers."""
    from jaxlib.mlir.dialects import vector

    utils = mosaic_utils()
    count = utils.bitwidth(register.type) // 32
    whole = vector.bitcast(ir.VectorType.get((count,), ir.IntegerType.get_signless(32)), register)
    return [vector.extract(whole, [], [i]) for i in range(count)]


def mosaic_register(words: Sequence[Any], kind: Any) -> Any:
    from jaxlib.mlir.dialects import vector

    whole = vector.from_elements(ir.VectorType.get((len(words),), words[0].type), words)
    return vector.bitcast(kind, whole)
