"""JAX's private machinery for its caches, and for lowering a function in a module of its own."""

import contextlib
import dataclasses
import functools
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax._src import config, core, flattree, layout, lru_cache, mesh, sharding_impls, util
from jax._src.interpreters import mlir
from jax._src.random import prng
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func

from . import compat_math

type Lowering = Callable[..., Sequence[Any]]  # from a context and operands to results

# This decorator also keys on JAX's settings, and `jax.clear_caches` empties it.
cached_in_memory = util.cache(max_size=256, num_shards=1)

# Settings that later imports register are left out, or a key would depend on when it is made.
_SETTINGS = {
    each.name for each in vars(config).values() if isinstance(each, config.config_ext.Config)
}
_SETTINGS |= {"abstract_mesh_context_manager", "layout_tracing_mode", "axis_env_state"}
_SETTINGS -= {"jax_default_device"}  # The key describes the GPU instead.
_GAP = "pallas_ops_gap_"


class Gaps(NamedTuple):
    """Equations that are left out of lowered code, and lowered anew in each program."""

    equations: Sequence[Any]
    find: Callable[..., int | None]  # from a primitive, its parameters and its operands' types


def folder() -> str | None:
    """Returns the folder of JAX's compilation cache, or None if the cache is off."""
    is_on = config.enable_compilation_cache.value and config.compilation_cache_max_size.value
    return (is_on and config.compilation_cache_dir.value) or None


def wants_true_lines() -> bool:
    """Whether the user has asked that cached programs never name stale source lines."""
    return config.compilation_cache_include_metadata_in_key.value


def _files() -> lru_cache.LRUCache:
    return lru_cache.LRUCache(str(folder()), max_size=config.compilation_cache_max_size.value)


def read(name: str) -> bytes | None:
    return _files().get(name)


def write(name: str, value: bytes) -> None:
    """Writes an entry atomically. JAX's `put` is not atomic, and never replaces a damaged file."""
    files = _files()
    if files.eviction_enabled and len(value) > files.max_size:
        return
    draft = files.path / f"{name}.{uuid.uuid4().hex}"
    with contextlib.ExitStack() as stack:
        if files.eviction_enabled:
            stack.enter_context(files.lock.acquire(timeout=files.lock_timeout_secs))
        stack.callback(draft.unlink, missing_ok=True)
        files._evict_if_needed(additional_size=len(value))
        draft.write_bytes(value)
        draft.replace(files.path / f"{name}{lru_cache._CACHE_SUFFIX}")
        files.get(name)  # This records its time of use.


def settings() -> dict[str, Any]:
    """Returns the JAX settings on which tracing and lowering depend."""
    pairs = zip(config.trace_context_names(), config.trace_context(), strict=True)
    return {name: value for name, value in sorted(pairs, key=lambda it: it[0]) if name in _SETTINGS}


def fields_of(value: Any) -> Any:
    """Returns the fields that fully describe a JAX object, or None for an unknown type."""
    if isinstance(value, core.ShapedArray | core.JaxprEqnContext | core.ManualAxisType):
        names = (it for it in type(value).__slots__ if not it.startswith("_"))
        return {name: getattr(value, name, None) for name in names}
    if isinstance(value, jax.NamedSharding):
        return value.mesh, value.spec, value.memory_kind
    if isinstance(value, jax.P):
        return tuple(value._partitions), value.unreduced, value.reduced
    if isinstance(value, mesh.Mesh):
        return value.abstract_mesh, () if value.empty else value.device_ids
    if isinstance(value, mesh.AbstractMesh):
        return value.shape_tuple, value.axis_types, value.abstract_device
    if isinstance(value, core.AxisEnv):
        return dict(value.axis_sizes), value.spmd_axis_names, value.explicit_mesh_axis_names
    if isinstance(value, prng.KeyTy):
        return value._impl
    if isinstance(
        value, flattree.FlatTree | sharding_impls.UnspecifiedValue | layout.AutoLayoutSingleton
    ):
        return repr(value)
    return None


def physical(array: jax.Array) -> jax.Array:
    """Returns the underlying bits of an array of PRNG keys, and any other array unchanged."""
    return getattr(array, "_base_array", array)


def expanded(eqn: Any) -> Any:
    """Returns the jaxpr that a high-level primitive expands to, or None for other equations."""
    if eqn.primitive.name != "call_hi_primitive":
        return None
    function = functools.partial(compat_math.expand_high_level, **eqn.params)
    return jax.make_jaxpr(function)(*(each.aval for each in eqn.invars))


def is_built_in(primitive: Any) -> bool:
    """Whether the primitive belongs to JAX or this package, judged by identity and not by name."""
    return primitive in _primitives(0) or primitive in _primitives(len(sys.modules))


@functools.lru_cache(maxsize=4)
def _primitives(modules: int) -> set[Any]:
    """Collects the built-in primitives. `modules` keys the cache, as imports may define more."""
    own = [it for name, it in list(sys.modules.items()) if name.startswith(("jax.", "pallas_ops."))]
    return {it for each in own for it in list(vars(each).values()) if type(it) in _kinds()}


@functools.cache
def _kinds() -> set[type]:
    kinds = [core.Primitive]
    for each in kinds:
        kinds += each.__subclasses__()
    return set(kinds)


def lowering_setting(ctx: mlir.LoweringRuleContext) -> Any:
    """Returns what a lowering rule can read of its program, or None if a key cannot hold that."""
    module, axes = ctx.module_context, ctx.module_context.axis_context
    asked = module.lowering_parameters
    if asked.for_export or asked.override_lowering_rules or ctx.dim_var_values:
        return None
    if isinstance(axes, sharding_impls.SPMDAxisContext):
        devices: Any = axes.mesh, axes.manual_axes
    else:
        devices = axes.num_devices, axes.abstract_mesh
    runtime = module.backend and (module.backend.runtime_type, module.backend.platform_version)
    platforms = tuple(ctx.platforms or module.platforms)
    return platforms, runtime, devices, asked, module.all_default_mem_kind


def lowered_apart(rule: Lowering, ctx: mlir.LoweringRuleContext, gaps: Gaps) -> tuple[bytes, bool]:
    """Lowers `rule` in a module of its own, for `call_lowered`.

    Returns the MLIR bytecode, and whether another program could reuse it. Each gap becomes a call
    to a function that is only declared.
    """
    outer, ties = ctx.module_context, list[Any]()

    def channels() -> Iterator[int]:
        for each in outer.channel_iterator:
            ties.append(each)
            yield each

    def leave_gap(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Sequence[Any]:
        if (number := gaps.find(ctx.primitive, params, ctx.avals_in)) is not None:
            if f"{_GAP}{number}" not in ctx.module_context.symbol_table:
                _declared(f"{_GAP}{number}", ctx)
            return _call(f"{_GAP}{number}", ctx, operands)
        ties.append(ctx.primitive)
        plain = ctx.module_context.replace(lowering_parameters=outer.lowering_parameters)
        return _lower_bound(ctx.primitive, params, ctx.replace(module_context=plain), *operands)

    rules: Any = tuple((each, leave_gap) for each in {eqn.primitive for eqn in gaps.equations})
    asked = dataclasses.replace(outer.lowering_parameters, override_lowering_rules=rules or None)
    inner = _module_beside(ctx, channel_iterator=channels(), lowering_parameters=asked)
    before = len(outer.host_callbacks), len(outer.keepalives)
    own = ctx.replace(module_context=inner, const_lowering={})
    _define(_declared("main", own), rule, own)
    is_portable = not ties and before == (len(outer.host_callbacks), len(outer.keepalives))
    return mlir.module_to_bytecode(inner.module), is_portable


def call_lowered(
    code: bytes, ctx: mlir.LoweringRuleContext, gaps: Gaps, operands: Sequence[Any]
) -> Sequence[Any]:
    """Adds the functions of `lowered_apart` to the program, fills their gaps, and calls them."""
    outer = ctx.module_context
    place = code, tuple(id(eqn.params) for eqn in gaps.equations)
    if place not in outer.cached_primitive_lowerings:
        inner = _module_beside(ctx, module=ir.Module.parse(code, outer.context))
        for number, eqn in enumerate(gaps.equations):
            if f"{_GAP}{number}" in inner.symbol_table:
                types = ([each.aval for each in part] for part in (eqn.invars, eqn.outvars))
                own = ctx.replace(
                    module_context=inner,
                    avals_in=next(types),
                    avals_out=next(types),
                    const_lowering={},
                )
                rule = functools.partial(_lower_bound, eqn.primitive, eqn.params)
                with eqn.ctx.manager:
                    _define(inner.symbol_table[f"{_GAP}{number}"], rule, own)
        name = mlir.merge_mlir_modules(outer.module, "loop", inner.module, outer.symbol_table)
        outer.cached_primitive_lowerings[place] = name, gaps  # keeps the ids from being reused
    return _call(outer.cached_primitive_lowerings[place][0], ctx, operands)


def _module_beside(ctx: mlir.LoweringRuleContext, **changes: Any) -> mlir.ModuleContext:
    """Returns a context for a new module, which shares what must be unique in the program."""
    shared = (
        *("backend", "axis_context", "keepalives", "channel_iterator", "host_callbacks"),
        *("lowering_parameters", "context", "traceback_caches", "all_default_mem_kind"),
    )
    fields = {name: getattr(ctx.module_context, name) for name in shared} | changes
    return mlir.ModuleContext(platforms=ctx.platforms or ctx.module_context.platforms, **fields)


def _types(ctx: mlir.LoweringRuleContext, avals: Sequence[Any]) -> list[Any]:
    return [mlir.aval_to_ir_type(ctx.module_context, each) for each in avals]


def _declared(name: str, ctx: mlir.LoweringRuleContext) -> Any:
    kind = ir.FunctionType.get(_types(ctx, ctx.avals_in), _types(ctx, ctx.avals_out))
    function = func.FuncOp(name, kind, visibility="private", ip=ctx.module_context.ip)
    ctx.module_context.symbol_table.insert(function)
    return function


def _define(function: Any, rule: Lowering, ctx: mlir.LoweringRuleContext) -> None:
    block = function.add_entry_block()
    with ir.InsertionPoint(block):
        func.ReturnOp(list(rule(ctx.replace(tokens_out=None), *block.arguments)))


def _call(name: str, ctx: mlir.LoweringRuleContext, operands: Sequence[Any]) -> Sequence[Any]:
    callee = ir.FlatSymbolRefAttr.get(name)
    return list(func.CallOp(_types(ctx, ctx.avals_out), callee, list(operands)).results)


def _lower_bound(primitive: Any, params: Any, ctx: mlir.LoweringRuleContext, *args: Any) -> Any:
    function = functools.partial(primitive.bind, **primitive.get_bind_params(params))
    return mlir.lower_fun(function, primitive.multiple_results)(ctx, *args)
