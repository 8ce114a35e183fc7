"""What row kernels use and Triton's interpreter lacks: libdevice, shuffles and shared memory."""

import contextlib
import re
from unittest import mock

import numpy as np
import triton.language as tl
from scipy import special
from triton.runtime.interpreter import TensorHandle

WARP = 32


def _bits(x):
    return x.view(f"u{x.itemsize}")


_FUNCTIONS = {
    "add_rn": np.add,
    "clz": lambda x: [8 * x.itemsize - int(each).bit_length() for each in _bits(x)],
    "erf": special.erf,
    "erfc": special.erfc,
    "lgamma": special.gammaln,
    "popc": lambda x: np.bitwise_count(_bits(x)),
    "round": lambda x: np.where(abs(x - np.trunc(x)) == 0.5, x + np.sign(x) / 2, np.rint(x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def _tensor(data, like, dtype):
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(like.shape)))


class _Libdevice:
    def __getattr__(self, name):
        function = _FUNCTIONS.get(name) or getattr(np, name)

        def call(*args):
            result = np.asarray(function(*(each.handle.data for each in args)))
            return _tensor(result.astype(args[0].handle.data.dtype), args[0], args[0].dtype)

        return call


class _Block:
    """Threads run in step here, so a race is found by what was touched since the last barrier."""

    def assemble(self, text, constraints, args, dtype, is_pure, pack):
        words = [each.handle.data for each in args]
        threads, result = np.arange(len(words[0])), np.zeros_like(words[0])
        numbers = [int(each) for each in re.findall(r"(?<![$\w])\d+", text)]
        if ".shared .align" in text:
            self.cells = np.zeros(numbers[-1], np.int32)
            self.is_set, self.is_read, self.is_written = np.zeros((3, numbers[-1]), bool)
        elif text.startswith("bar"):
            self.is_read[:] = self.is_written[:] = False
        elif text.startswith("shfl"):
            sources = threads ^ numbers[0] if "bfly" in text else threads // WARP * WARP + words[1]
            assert (sources // WARP == threads // WARP).all()
            result = words[0][sources]
        else:
            cells = (words[0] + numbers[0]) // 4
            assert cells.min() >= 0
            if text.startswith("st"):
                assert not self.is_read[cells].any(), "a write races with a read"
                self.cells[cells], self.is_set[cells], self.is_written[cells] = words[1], True, True
            else:
                assert not self.is_written[cells].any(), "a read races with a write"
                assert self.is_set[cells].all(), "a read of a cell that nothing wrote"
                result, self.is_read[cells] = self.cells[cells], True
        return _tensor(result, args[0], dtype)


@contextlib.contextmanager
def modelled(kernel):
    scope = kernel.fn.__globals__
    real, scope["libdevice"] = scope.get("libdevice"), _Libdevice()
    try:
        with mock.patch.object(tl, "inline_asm_elementwise", _Block().assemble):
            yield
    finally:
        scope["libdevice"] = real
