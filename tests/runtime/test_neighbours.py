"""The package changes nothing for the other libraries in its process."""

import sys

import jax
import pytest

import pallas_ops as po
from pallas_ops._runtime import triton_calls
from tests.support import lower_for_cuda, lowered_kernels, normal
from tests.test_distribution import output_of

pytestmark = pytest.mark.uninterpreted

COPY = """
@triton.jit
def copy(source, target):
    tl.store(target, tl.load(source))
"""


@pytest.mark.skipif(
    jax.__version_info__ >= (0, 12) or triton_calls._is_triton_36(),
    reason="jax-triton 0.4.1 does not work there by itself",
)
def test_a_users_own_triton_kernel_is_kept_and_not_rewritten(monkeypatch):
    import jax_triton

    split, programs = triton_calls.without_paired_adds, []
    monkeypatch.setattr(
        triton_calls, "without_paired_adds", lambda ptx: programs.append(ptx) or split(ptx)
    )
    x = normal(0, (7, 11))
    lower_for_cuda(lambda x: po.kron(x, x, backend="triton"), x)
    options = {
        "kernel": triton_calls.triton_kernel(COPY, "copy"),
        "grid": 1,
        "compute_capability": 90,
    }

    def theirs(x):
        jax_triton.triton_call(x, out_type=jax.typeof(x), has_side_effect=True, **options)
        return x

    assert lowered_kernels(lower_for_cuda(theirs, x), "triton") == 1
    assert len(programs) == 1


UNTOUCHED = """
import os, sys, jax, jax.numpy as jnp
from triton.backends.nvidia import driver

def state():
    return dict(os.environ), dict(jax.config.values), set(vars(driver)), sys.getrecursionlimit()

x = jnp.ones((3, 3))
before = state()
import pallas_ops as po
jax.jit(lambda x: po.kron(x, x, backend="triton")).trace(x).lower(lowering_platforms=("cuda",))
for old, new in zip(before, state()):
    assert old == new if isinstance(old, (set, int)) else old.items() <= new.items()
print(os.environ["TRITON_CACHE_DIR"], "jax_triton" in sys.modules)
"""


@pytest.mark.quick
def test_settings_are_left_as_they_were(tmp_path):
    printed = output_of(sys.executable, "-c", UNTOUCHED, TRITON_CACHE_DIR=str(tmp_path))
    assert printed == f"{tmp_path} False\n"
