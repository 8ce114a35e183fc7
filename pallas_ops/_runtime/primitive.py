"""The JAX primitive behind every operator's kernel call, with its rules for each transform.

It carries the reference, which gives its types and runs wherever the kernel does not. A primitive
is needed since `custom_vjp` has no forward mode, and partial evaluation inlines a `custom_jvp`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir, partial_eval

from pallas_ops._compat import compat

from . import backends, sharding
from . import device as devices
from .failures import ObstacleError, UnsupportedError
from .launch import Function, Launch, Vmap

type Sparse = Sequence[Array | None]  # None is a zero, or a value that is not known yet
# (operands, their tangents) -> (results, their tangents)
type Jvp = Callable[[Sequence[Array], Sparse], tuple[Sequence[Array], Sparse]]
# For each vmap that is about to map a call, innermost first: which values are summed over it.
type SummedAxes = tuple[tuple[bool, ...], ...]
# (operands, with None for each linear one; the results' cotangents; sums) -> their own cotangents
type Transpose = Callable[[Sparse, Sparse, SummedAxes], Sparse]

launch_p = Primitive("pallas_ops")
launch_p.multiple_results = True


def bind(
    reference: Function,
    operands: Sequence[Array],
    launch: Launch | None,
    jvp: Jvp,
    transpose: Transpose | None = None,
    sums: SummedAxes = (),
    like: Function | None = None,
) -> list[Array]:
    """Binds the primitive, with the result types of `like` if given, or else of `reference`.

    With `like`, the reference is traced only if it runs. Most derivatives of a reference never run,
    and a `custom_vjp` in one forbids some of them.
    """
    jaxpr = jax.make_jaxpr(like or reference)(*operands)
    return launch_p.bind(
        *operands,
        jaxpr=jaxpr,
        reference=reference if like else jaxpr_as_fun(jaxpr),
        launch=launch,
        jvp=jvp,
        transpose=transpose,
        sums=sums,
    )


def _run_reference(*operands: Array, reference: Function, **_: Any) -> Sequence[Array]:
    return reference(*operands)


def _run_eagerly(*operands: Array, **params: Any) -> Sequence[Array]:
    return compat.jitted(launch_p, **params)(*operands)


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], *, jvp: Jvp, **_: Any) -> tuple:
    sparse = [None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents]
    results, result_tangents = jvp(list(operands), sparse)
    return results, [
        ad.Zero(jax.typeof(result).to_tangent_aval()) if tangent is None else tangent
        for result, tangent in zip(results, result_tangents, strict=True)
    ]


def _transpose(
    cotangents: Sequence[Any],
    *operands: Any,
    reference: Function,
    transpose: Transpose | None,
    **_: Any,
) -> Sparse:
    known = [None if ad.is_undefined_primal(operand) else operand for operand in operands]
    sparse = [None if isinstance(each, ad.Zero) else each for each in cotangents]
    if all(each is None for each in sparse):
        return [None] * len(operands)
    if transpose is None:
        types = [each.aval for each in operands if ad.is_undefined_primal(each)]
        seeds = list(map(ad.instantiate_zeros, cotangents))
        found = iter(transposed(reference, known, types)(seeds))
        return [next(found) if value is None else None for value in known]
    gradients = transpose(known, sparse, ())
    return [each if value is None else None for each, value in zip(gradients, known, strict=True)]


def transposed(function: Function, known: Sparse, types: Sequence[Any]) -> Callable[..., Any]:
    """Returns the transpose of `function` in its unknown operands, which have these `types`."""

    def linear(*unknown: Array) -> list[Array]:
        given = iter(unknown)
        return list(function(*(next(given) if each is None else each for each in known)))

    return jax.linear_transpose(linear, *types)


def _batch(
    operands: Sequence[Array],
    axes: Sequence[int | None],
    *,
    jaxpr: Any,
    reference: Function,
    launch: Launch | None,
    jvp: Jvp,
    transpose: Transpose | None,
    sums: SummedAxes,
) -> tuple[list[Array], list[int | None]]:
    operands = [
        operand if axis is None else jnp.moveaxis(operand, axis, 0)
        for operand, axis in zip(operands, axes, strict=True)
    ]
    axes = [None if axis is None else 0 for axis in axes]
    summed = sums[0] if sums else (False,) * len(jaxpr.out_avals)

    def reduced(results: Sparse) -> list[Any]:
        pairs = zip(results, summed, strict=True)
        return [each.sum(0) if is_sum and each is not None else each for each, is_sum in pairs]

    def batched_jvp(operands: Sequence[Array], tangents: Sparse) -> tuple[list[Array], Sparse]:
        results, result_tangents = jax.vmap(jvp, (axes, axes))(operands, tangents)
        return reduced(results), reduced(result_tangents)

    def batched_transpose(known: Sparse, cotangents: Sparse, outer: SummedAxes) -> Sparse:
        # The launch itself sums a shared operand's gradients, so that they need not all exist.
        assert transpose is not None
        shared = tuple(axis is None for axis in axes)
        return jax.vmap(lambda x, y: transpose(x, y, (shared, *outer)), (axes, 0), axes)(
            known, cotangents
        )

    def batched(function: Function) -> Function:
        return lambda *operands: reduced(jax.vmap(function, tuple(axes))(*operands))

    results = bind(
        batched(reference),
        operands,
        launch and launch.vmapped(Vmap(tuple(axis is not None for axis in axes), summed)),
        batched_jvp,
        transpose and batched_transpose,
        sums[1:],
        like=batched(jaxpr_as_fun(jaxpr)),
    )
    return results, [None if is_sum else 0 for is_sum in summed]


def _checked(*operands: Array, reference: Function, launch: Launch | None, **_: Any) -> Any:
    """Returns the reference's jaxpr for `checkify`.

    Residuals and trial steps are removed, since a NaN there is not the caller's.
    """
    jaxpr = jax.make_jaxpr(reference)(*operands)
    residuals = launch.residuals if launch else 0
    wanted = [True] * (len(jaxpr.outvars) - residuals) + [False] * residuals
    return partial_eval.dce_jaxpr(jaxpr, wanted, instantiate=True)[0]


def _lower_reference(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    return mlir.lower_fun(_run_reference)(ctx, *operands, **params)


def _fall_back(reason: str, ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    if launch := params["launch"]:
        launch.choice.give_up(reason)
    return _lower_reference(ctx, *operands, **params)


def _lower_elsewhere(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    platforms = " and ".join(ctx.platforms or ctx.module_context.platforms)
    reason = f"kernels need a CUDA GPU, and this program is for {platforms}"
    return _fall_back(reason, ctx, *operands, **params)


def lower_kernel(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    launch: Launch | None = params["launch"]
    types: list[Any] = [*ctx.avals_in, *ctx.avals_out]
    if launch is not None and backends.has_symbolic_shape(types):
        return _fall_back(backends.SYMBOLIC_SHAPES, ctx, *operands, **params)
    if launch is None or any(each.size == 0 for each in types):
        return _lower_reference(ctx, *operands, **params)
    if not launch.choice.named and (reason := _why_auto_avoids(launch, ctx)):
        return _fall_back(reason, ctx, *operands, **params)

    def run(*arrays: Array) -> Sequence[Array]:
        return sharding.run(launch, arrays, ctx.avals_out, compat.device_count(ctx))

    try:
        device = devices.of_program(compat.assigned_devices(ctx))
        if reason := launch.choice.backend.unsupported(None, device):
            raise ObstacleError(reason)
        with (
            compat.undone_on_error(ctx),
            devices.building_for(device),
            compat.with_dtypes_of(it.dtype for it in types),
        ):
            return mlir.lower_fun(run)(ctx, *operands)
    except (ObstacleError, UnsupportedError) as error:  # vmap, sharding or grad changed the call
        reason = str(error)
    except Exception as error:
        reason = launch.choice.failed_to_build(launch.choice.backend.name, error)
    return _fall_back(reason, ctx, *operands, **params)


def _why_auto_avoids(launch: Launch, ctx: mlir.LoweringRuleContext) -> str | None:
    mesh = sharding.mesh_of(ctx.avals_in)
    if compat.is_for_export(ctx):
        if not launch.choice.backend.exportable:
            return f"JAX refuses to export a {launch.choice.backend.name} call"
        if compat.device_count(ctx) > 1 and not mesh.explicit_axes:
            return sharding.UNEXPORTED_SPLIT
    if sharding.has_hidden_split(mesh):
        return sharding.HIDDEN_SPLIT
    return None


launch_p.def_impl(_run_eagerly)
launch_p.def_abstract_eval(lambda *_, jaxpr, **__: jaxpr.out_avals)
ad.primitive_jvps[launch_p] = _jvp
ad.primitive_transposes[launch_p] = _transpose
batching.primitive_batchers[launch_p] = _batch
mlir.register_lowering(launch_p, _lower_elsewhere)
mlir.register_lowering(launch_p, lower_kernel, platform="cuda")
compat.require_devices_for_lowering(launch_p)
compat.check_in_place_of(launch_p, _checked)
compat.lower_high_level_steps_itself(launch_p)
