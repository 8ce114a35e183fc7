"""The GPU's own float32 instructions, which kernels with tensor cores use. It adds one scalar.

hardware   the float32 instruction that `detail` names
"""

import functools
import math

from pallas_ops._compiler.row_ir.maps import FLOAT32
from pallas_ops._runtime.device import Device

from .scalars import Scalars

SIGMOIDS = ("logistic", "tanh")
_TANH_SERIES_BELOW = 0.125


def instruction(s: Scalars, name: str, *operands: int) -> int:
    return s.add("hardware", operands, FLOAT32, name)


def as_tf32(s: Scalars, device: Device, x: int) -> int:
    """Rounds to TF32. Tensor cores would truncate, and over many steps that bias would add up."""
    return instruction(s, f"cvt.{'rn' if device.cc >= 90 else 'rna'}.tf32.f32", x)


def sigmoid(s: Scalars, name: str, x: int) -> int:
    """Computes the logistic function or tanh from the fast exponential and reciprocal."""
    number = functools.partial(s.constant, dtype=FLOAT32)
    slope = 2 if name == "tanh" else 1
    power = instruction(s, "ex2.approx.ftz.f32", s.map("mul", x, number(-slope / math.log(2))))
    logistic = instruction(s, "rcp.approx.ftz.f32", s.map("add", power, number(1)))
    if name == "logistic":
        return logistic
    # A series keeps the relative precision that cancellation takes from the general form.
    square = s.map("mul", x, x)
    series = s.map("add", s.map("mul", square, number(2 / 15)), number(-1 / 3))
    series = s.map("mul", x, s.map("add", s.map("mul", square, series), number(1)))
    is_small = s.map("lt", s.map("abs", x), number(_TANH_SERIES_BELOW))
    general = s.map("sub", s.map("mul", logistic, number(2)), number(1))
    return s.map("select", is_small, series, general)
