"""Wraps kernels so that they behave like a JAX operation under every transform."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad

from .backends import Choice
from .launch import BatchAxes, Function, Launch
from .primitive import Jvp, Sparse, SummedAxes, bind, transposed


@dataclass(frozen=True)
class Residuals:
    """Arrays that the forward kernel saves for the backward kernel, beside its results."""

    forward: Function  # the forward kernel, returning them after its results
    reference: Function  # operands -> their values, in pure JAX
    batch: BatchAxes


class Pullback(NamedTuple):
    """The inputs of a backward kernel."""

    operands: Sequence[Array]
    saved: Sequence[Array]  # the results, then the residuals
    cotangents: Sequence[Array]  # of the floating-point results that the loss uses


@dataclass(frozen=True)
class Kernels:
    """An operation on a flat list of arrays: its definition, and the kernels that compute it.

    A kernel sees one device's arrays, never empty, each with a leading group axis for `vmap`.
    That axis has the same size everywhere, except on operands that all groups share: there it is 1.
    """

    reference: Function
    forward: Function
    backward: Callable[[Pullback], Sequence[Array]]  # a gradient for each floating-point operand
    operand_batch: BatchAxes
    result_batch: BatchAxes
    residuals: Residuals | None = None
    folds: bool = True  # see Launch


def apply(choice: Choice, kernels: Kernels, *operands: Array) -> list[Array]:
    """Runs the forward kernel, and the backward kernel in reverse mode.

    Forward-mode tangents and derivatives of higher order are the reference's.
    """
    plain = Launch(
        choice, kernels.forward, kernels.operand_batch, kernels.result_batch, folds=kernels.folds
    )
    arrays = _vary_alike(operands)
    types = list(map(jax.typeof, arrays))
    saving, save, saving_jvp = _saving(kernels, plain)

    def jvp(operands: Sequence[Array], tangents: Sparse) -> tuple[Sequence[Array], Sparse]:
        saved, saved_tangents = saving_jvp(operands, tangents)
        count = len(kernels.result_batch)
        return saved[:count], saved_tangents[:count]

    def transpose(known: Sparse, cotangents: Sparse, sums: SummedAxes) -> Sparse:
        """Takes the gradient at 0, which for a linear map is its transpose."""
        linear = [i for i, each in enumerate(known) if each is None]
        point = [
            ad.zeros_like_aval(like) if each is None else each
            for each, like in zip(known, types, strict=True)
        ]
        saved = save(*point)
        # The reference refuses a map that is not linear.
        reference = transposed(kernels.reference, known, [types[i] for i in linear])
        jax.eval_shape(reference, saved[: len(cotangents)])
        of_linear = tuple(tuple(each[i] for i in linear) for each in sums)
        gradients = _pull_back(kernels, saving, point, saved, cotangents, linear, of_linear)
        return list(map(dict(zip(linear, gradients, strict=True)).get, range(len(known))))

    return bind(kernels.reference, arrays, plain, jvp, transpose)


def _saving(kernels: Kernels, plain: Launch) -> tuple[Launch, Callable[..., list[Array]], Jvp]:
    """Returns the launch that also saves residuals, a function that binds it, and its JVP rule."""
    saving, residuals = plain, kernels.residuals
    if residuals:
        saving = replace(
            plain,
            kernel=residuals.forward,
            result_batch=kernels.result_batch + residuals.batch,
            residuals=len(residuals.batch),
        )

    def reference(*operands: Array) -> list[Array]:
        stored = residuals.reference(*operands) if residuals else ()
        return [*kernels.reference(*operands), *stored]

    def save(*operands: Array) -> list[Array]:
        return bind(reference, operands, saving, jvp)

    def jvp(operands: Sequence[Array], tangents: Sparse) -> tuple[list[Array], Sparse]:
        saved = save(*operands)
        result_tangents = _push_forward(kernels, saving, operands, saved, tangents)
        # Residuals need no tangent: whatever reads them is differentiated through the reference.
        return saved, [*result_tangents, *[None] * saving.residuals]

    return saving, save, jvp


def apply_self_adjoint(
    choice: Choice,
    reference: Function,
    kernel: Function,
    batch_axis: int | None,
    x: Array,
    *fixed: Array,
) -> Array:
    """Runs a map that is linear in `x` and its own transpose, so derivatives save only `fixed`.

    In `kernel(x, *fixed, first_row)`, `first_row` is where this device's share of the batch begins,
    or None if it has the whole batch.
    """
    launch = Launch(
        choice, kernel, (batch_axis, *[None] * len(fixed)), (batch_axis,), positioned=True
    )

    def run(x: Array | None, fixed: Sparse, sums: SummedAxes = ()) -> list[Array]:
        return bind(reference, jax.tree.leaves([x, fixed]), launch, jvp, transpose, sums)

    def jvp(operands: Sequence[Array], tangents: Sparse) -> tuple[list[Array], Sparse]:
        return run(operands[0], operands[1:]), run(tangents[0], operands[1:])

    def transpose(known: Sparse, cotangents: Sparse, sums: SummedAxes) -> Sparse:
        of_x = tuple(each[:1] for each in sums)
        return [*run(cotangents[0], known[1:], of_x), *[None] * len(known[1:])]

    x, *rest = _vary_alike([x, *fixed])
    return run(x, rest)[0]


def _push_forward(
    kernels: Kernels,
    saving: Launch,
    operands: Sequence[Array],
    saved: list[Array],
    tangents: Sparse,
) -> Sparse:
    """Returns the results' tangents, by a linear map whose transpose is the backward kernel."""
    active = [i for i, tangent in enumerate(tangents) if tangent is not None]
    moving = [i for i in range(len(kernels.result_batch)) if _is_inexact(saved[i])]
    saved_start, linear_start = len(operands), len(operands) + len(saved)

    def floats(*operands: Array) -> list[Array]:
        return [each for each in kernels.reference(*operands) if _is_inexact(each)]

    def push(*arrays: Array) -> Sequence[Array]:
        function, primals = _restrict(floats, arrays[:saved_start], active)
        return jax.jvp(function, primals, arrays[linear_start:])[1]

    def like_results(*arrays: Array) -> Sequence[Array]:
        return [arrays[saved_start + i] for i in moving]

    def transpose(known: Sparse, cotangents: Sparse, sums: SummedAxes) -> Sparse:
        arrays = jax.tree.leaves(known[:linear_start])
        of_results = dict(zip(moving, cotangents, strict=True))
        return [
            *[None] * linear_start,
            *_pull_back(
                kernels,
                saving,
                arrays[:saved_start],
                arrays[saved_start:],
                list(map(of_results.get, range(len(kernels.result_batch)))),
                active,
                tuple(each[linear_start:] for each in sums),
            ),
        ]

    arrays = [*operands, *saved, *(tangent for tangent in tangents if tangent is not None)]
    pushed = bind(push, arrays, None, jvp_of(push), transpose, like=like_results)
    return list(map(dict(zip(moving, pushed, strict=True)).get, range(len(kernels.result_batch))))


def _pull_back(
    kernels: Kernels,
    saving: Launch,
    operands: Sequence[Array],
    saved: Sequence[Array],
    cotangents: Sparse,
    active: Sequence[int],
    sums: SummedAxes,
) -> list[Array]:
    """Returns the gradients of the active operands, computed by the backward kernel."""
    floating = [i for i, each in enumerate(operands) if _is_inexact(each)]
    saved_start, linear_start = len(operands), len(operands) + len(saved)
    # A result that the loss does not use is left out, since 0 times its slope may be NaN.
    used = tuple(each is not None for each in cotangents)

    def used_results(*operands: Array) -> list[Array]:
        return list(itertools.compress(kernels.reference(*operands), used))

    def pull(*arrays: Array) -> Sequence[Array]:
        function, primals = _restrict(used_results, arrays[:saved_start], active)
        return jax.vjp(function, *primals)[1](list(arrays[linear_start:]))

    def pull_kernel(*arrays: Array) -> Sequence[Array]:
        parts = arrays[:saved_start], arrays[saved_start:linear_start], arrays[linear_start:]
        gradients = dict(zip(floating, kernels.backward(Pullback(*parts)), strict=True))
        return [gradients[i] for i in active]

    def like_operands(*arrays: Array) -> Sequence[Array]:
        return [arrays[i] for i in active]

    cotangent_batch = itertools.compress(kernels.result_batch, used)
    backward = Launch(
        saving.choice,
        pull_kernel,
        (*saving.operand_batch, *saving.result_batch, *cotangent_batch),
        tuple(kernels.operand_batch[i] for i in active),
        folds=kernels.folds,
        backward=True,
    )
    arrays = [*operands, *saved, *(each for each in cotangents if each is not None)]
    return bind(pull, arrays, backward, jvp_of(pull), sums=sums, like=like_operands)


def _is_inexact(array: Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def _restrict(
    function: Function, operands: Sequence[Array], active: Sequence[int]
) -> tuple[Function, tuple[Array, ...]]:
    """Returns `function` as a function of the active operands alone, and their values."""

    def restricted(*values: Array) -> list[Array]:
        given = dict(zip(active, values, strict=True))
        return list(function(*(given.get(i, each) for i, each in enumerate(operands))))

    return restricted, tuple(operands[i] for i in active)


def jvp_of(function: Function) -> Jvp:
    def jvp(operands: Sequence[Array], tangents: Sparse) -> tuple[Sequence[Array], Sparse]:
        active = [i for i, tangent in enumerate(tangents) if tangent is not None]
        return jax.jvp(*_restrict(function, operands, active), tuple(tangents[i] for i in active))

    return jvp


def _vary_alike(operands: Sequence[Array]) -> list[Array]:
    """Casts operands to vary over the same `shard_map` axes. The transpose sums gradients."""
    varying = [jax.typeof(operand).manual_axis_type.varying for operand in operands]
    every = frozenset().union(*varying)
    return [
        lax.pcast(operand, tuple(every - axes), to="varying") if every - axes else operand
        for operand, axes in zip(operands, varying, strict=True)
    ]
