"""Follows one loop through the compiler, and prints each of its representations for the manual."""

import inspect
import textwrap
from collections.abc import Iterator
from unittest import mock

import jax
import jax.numpy as jnp

import pallas_ops as po
from pallas_ops._compiler.emit.triton import launch as triton_emitter
from pallas_ops._compiler.emit.triton.source import write
from pallas_ops._compiler.kernel_ir import printing as kernel_printing
from pallas_ops._compiler.loop_ir import printing as loop_printing
from pallas_ops._compiler.lowering import kernel, once, pipeline
from pallas_ops._compiler.schedule.teams import launch as teams
from pallas_ops._runtime import device


def smooth(w, h, xs):
    def step(h, x):
        h = jnp.maximum(0.5 * h + x @ w, 0)
        return h, h

    return po.scan(step, h, xs, backend="triton")


def _lowered() -> tuple:
    """The loop as it was written, as its kernel runs it, its plan, and its kernel."""
    args = [jax.ShapeDtypeStruct(each, "float32") for each in ((32, 64), (8, 64), (1000, 8, 32))]
    once._compilation.cache_clear()
    jax.clear_caches()
    with (
        device.building_for(device.Device(90)),
        mock.patch.object(teams, "steps_ahead", return_value=2),
        mock.patch.object(pipeline, "_compile", wraps=pipeline._compile) as compiled,
        mock.patch.object(kernel, "bind", wraps=kernel.bind) as bound,
        mock.patch.object(kernel, "launch", wraps=kernel.launch) as launched,
        mock.patch.object(triton_emitter, "write", wraps=write) as emitted,
    ):
        jax.jit(smooth).trace(*args).lower(lowering_platforms=("cuda",))
    jax.clear_caches()
    return (
        compiled.call_args[0][0],
        bound.call_args[0][2],
        launched.call_args[0][2],
        emitted.call_args[0],
    )


def _block(text: object) -> str:
    return textwrap.indent(str(text).rstrip(), "    ")


def _said(text: str) -> str:
    return textwrap.fill(text, 110)


def blocks() -> Iterator[str]:
    loop, rows, plan, (written, arrays) = _lowered()
    yield _block(inspect.getsource(smooth))
    yield _said(
        "**The loop** (`loop_ir/`) is the step's jaxpr with its calls inlined. Each value is "
        "fixed, stepped or looped."
    )
    yield _block(loop_printing.printed(loop))
    yield _said(
        "**The passes** leave a simpler one. The product reads no carry, so `partition` has made "
        "it one large product before the loop, whose result is the new x."
    )
    yield _block(loop_printing.printed(rows.loop))
    yield _said(
        "**The row program** (`row_ir/`) is what one row computes. No elements meet here, so "
        "`axes.py` finds that both axes are parallel, and a row is a single number. `8@0` is "
        "parallel axis 0."
    )
    yield _block(rows.program)
    yield _said(
        f"**The plan** (`schedule/`) is `{plan.strategy}`, with {plan.lanes} lane for each row. "
        "The row program is unrolled into that lane's *scalar program*, in which moves cost "
        "nothing. From that comes **the thread program** (`kernel_ir/`), which is the whole "
        "kernel. Here each turn takes two steps, while the inputs of the next two load. A real "
        "turn takes more."
    )
    yield _block(kernel_printing.printed(written))
    yield "**An emitter** (`emit/`) translates it operation by operation. Triton's source begins:"
    yield _block("\n".join(write(written, arrays).splitlines()[:3]))
