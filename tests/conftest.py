import functools
import gc
import logging
import os
import tempfile
from unittest import mock

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
_cache = tempfile.TemporaryDirectory()  # so that the user's own tuning changes no test
os.environ["PALLAS_OPS_CACHE_DIR"] = _cache.name

import jax
import pytest
from hypothesis import HealthCheck, Phase, settings
from jaxlib import _jax

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_compilation_cache_dir", None)  # The user's own must get no broken kernel.
# Thousands of small programs compile far sooner without tuning. Subprocesses keep XLA's defaults.
_hasty = (
    "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1 "
    "--xla_llvm_disable_expensive_passes=true "
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true"
)
if os.path.exists("/dev/nvidiactl"):
    _hasty = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"

import pallas_ops as po
from pallas_ops._compiler.lowering import choice, once
from pallas_ops._runtime import device
from pallas_ops.reference import _leaky, _rnn

from . import interpreters

with mock.patch.dict(os.environ, XLA_FLAGS=_hasty):
    interpreters.install()
    jax.devices()

from .support import ON_GPU

gc.set_threshold(100_000)  # tracing makes so many objects that collecting them is much of its time
_rnn.UNROLL = _leaky.UNROLL = 1  # it changes no result, and multiplies compile time

_common = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
# Each example is a compilation, so shrinking a failure would take longer than any timeout.
_phases = [Phase.explicit, Phase.generate]
settings.register_profile(
    "seeded", max_examples=8 if ON_GPU else 4, derandomize=True, phases=_phases, **_common
)
settings.register_profile("soak", max_examples=100, print_blob=True, **_common)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))


def pytest_collection_modifyitems(items):
    """Each switch to or from the interpreters clears JAX's caches."""
    items.sort(key=lambda item: item.get_closest_marker("uninterpreted") is None)


def pytest_collection_finish():
    gc.freeze()  # the libraries' objects need never be visited again


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings report leaks


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs a CUDA GPU")
    is_interpreted = not ON_GPU and not item.get_closest_marker("uninterpreted")
    interpreters.set_active(is_interpreted)
    once._compilation.cache_clear()  # Another test may have compiled an equal loop, with patches.
    # JAX records the stack for each operation, which is slow, and only messages read it.
    _jax.set_tracebacks_enabled(not is_interpreted or bool(item.get_closest_marker("source_lines")))


def _in_a_large_frame(function):
    return function()


# CPython maps and unmaps memory each time that its stack crosses the end of a 16 KB chunk. A frame
# just over 1 MB gets a chunk of 2 MB, whose other half holds all the calls below it.
_in_a_large_frame.__code__ = _in_a_large_frame.__code__.replace(co_stacksize=2**17)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    item.runtest = functools.partial(_in_a_large_frame, item.runtest)
    return (yield)


@pytest.fixture
def pretend_gpu(monkeypatch):
    def pretend(cc):
        jax.clear_caches()
        monkeypatch.setattr(device, "local_gpu", lambda: cc and device.Device(cc))

    yield pretend
    jax.clear_caches()


@pytest.fixture
def any_gpu(pretend_gpu):
    """So that "auto" chooses kernels."""
    if not ON_GPU:
        pretend_gpu(90)


@pytest.fixture
def auto_has_kernels(any_gpu):
    if not po.scan.is_backend_supported("mosaic"):
        pytest.skip("needs Hopper")


@pytest.fixture
def no_gpu(monkeypatch):
    """As on a machine with none, where `explain` still assumes one."""
    monkeypatch.setattr(device, "_installed_gpu", lambda: None)


@pytest.fixture
def kernels_win(any_gpu, monkeypatch):
    """So that "auto" takes a kernel wherever there is one."""
    jax.clear_caches()
    monkeypatch.setattr(choice, "xla_is_faster", lambda *_: False)
    yield
    jax.clear_caches()


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.DEBUG, "pallas_ops")
    return lambda: [each.getMessage() for each in caplog.records if each.name == "pallas_ops"]
