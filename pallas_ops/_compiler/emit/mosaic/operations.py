"""Translates each map to MLIR. Mosaic lowers the `math` dialect to libdevice, as XLA does."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, math

from pallas_ops._compiler.row_ir.maps import BOOL, FLOAT32
from pallas_ops._runtime.mosaic import utils


def _libdevice(name: str, *args: ir.Value) -> ir.Value:
    """Declares and calls a libdevice function that Mosaic has no lowering to."""
    kind, module = args[0].type, ir.InsertionPoint.current.block.owner
    name = f"__nv_{name}{'f' * (kind == type_of(FLOAT32))}"
    while module.parent:
        module = module.parent
    if name not in ir.SymbolTable(module):
        signature = ir.Type.parse(f"!llvm.func<{kind} ({', '.join([str(kind)] * len(args))})>")
        with ir.InsertionPoint.at_block_begin(module.regions[0].blocks[0]):
            llvm.LLVMFuncOp(name, ir.TypeAttr.get(signature), sym_visibility="private")
    return llvm.call(kind, args, [], [], callee=name)


_FUSED = {"add": arith.addf, "sub": arith.subf, "mul": arith.mulf}
_ON_FLOATS = {
    "lone_add": arith.addf,
    "div": arith.divf,
    "rem": functools.partial(_libdevice, "fmod"),
    "lgamma": functools.partial(_libdevice, "lgamma"),
    "neg": arith.negf,
    "abs": math.absf,
    "max": llvm.intr_maximum,
    "min": llvm.intr_minimum,
    "pow": math.powf,
    "round_to_even": math.roundeven,
    "round_away": math.round,
}
_ON_INTEGERS = {
    "add": arith.addi,
    "sub": arith.subi,
    "mul": arith.muli,
    "and": arith.andi,
    "or": arith.ori,
    "xor": arith.xori,
    "shift_left": arith.shli,
    "clz": lambda x: llvm.intr_ctlz(x, False),
    "population_count": llvm.intr_ctpop,
}
# Each pair has the signed operation and then the unsigned one.
_BY_SIGN = {
    "div": (arith.divsi, arith.divui),
    "rem": (arith.remsi, arith.remui),
    "max": (llvm.intr_smax, llvm.intr_umax),
    "min": (llvm.intr_smin, llvm.intr_umin),
    "shift_right": (arith.shrsi, arith.shrui),
}


def type_of(dtype: np.dtype) -> ir.Type:
    return ir.IntegerType.get_signless(1) if dtype == BOOL else utils.dtype_to_ir_type(dtype)


def constant(value: Any, dtype: np.dtype) -> ir.Value:
    if _is_float(dtype):
        bits = np.asarray(value, dtype).view(f"i{dtype.itemsize}")
        return arith.bitcast(type_of(dtype), constant(bits, bits.dtype))
    return arith.constant(type_of(dtype), int(np.asarray(value, dtype).view(f"i{dtype.itemsize}")))


def operation(name: str, args: Sequence[ir.Value], given: np.dtype, dtype: np.dtype) -> ir.Value:
    """Emits the map `name`. `given` is its last argument's dtype, and `dtype` its result's."""
    if name == "select":
        return arith.select(*args)
    if name == "bitcast":
        return arith.bitcast(type_of(dtype), *args)
    if name == "convert":
        return _converted(args[0], given, dtype)
    if name in ("eq", "ne", "lt", "le", "gt", "ge"):
        return _compared(name, args, given)
    if not _is_float(given):
        return (_ON_INTEGERS.get(name) or _BY_SIGN[name][given.kind != "i"])(*args)
    if name in _FUSED:
        return _FUSED[name](*args, fastmath=arith.FastMathFlags.contract)
    if name == "div" and dtype == FLOAT32:  # as in XLA and Triton, and with no branch
        return utils.inline_ptx("div.full.f32 $0, $1, $2;", *args, result_types=type_of(dtype))
    return (_ON_FLOATS.get(name) or getattr(math, name))(*args)


def _compared(name: str, args: Sequence[ir.Value], dtype: np.dtype) -> ir.Value:
    if _is_float(dtype):
        order = "U" if name == "ne" else "O"  # NaN differs from everything
        return arith.cmpf(arith.CmpFPredicate[order + name.upper()], *args)
    sign = "" if name in ("eq", "ne") else "s" if dtype.kind == "i" else "u"
    return arith.cmpi(arith.CmpIPredicate[sign + name], *args)


def _converted(value: ir.Value, given: np.dtype, dtype: np.dtype) -> ir.Value:
    is_wider = dtype.itemsize > given.itemsize
    if _is_float(given) and _is_float(dtype):
        convert = arith.extf if is_wider else arith.truncf
    elif _is_float(given):
        convert = arith.fptosi if dtype.kind == "i" else arith.fptoui
    elif _is_float(dtype):
        convert = arith.sitofp if given.kind == "i" else arith.uitofp
    elif is_wider:
        convert = arith.extsi if given.kind == "i" else arith.extui
    else:
        convert = arith.trunci if dtype.itemsize < given.itemsize else arith.bitcast
    return convert(type_of(dtype), value)


def _is_float(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)
