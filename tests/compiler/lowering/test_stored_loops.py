"""What is kept of loops beside JAX's compilation cache."""

import contextlib
import functools
import json
import pickle
import shutil
import sys
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src import config, lru_cache
from jax._src.interpreters.mlir import _platform_specific_lowerings
from jax.extend.core import Primitive
from jax.interpreters import mlir

import pallas_ops as po
from pallas_ops._compat import compat_cuda
from pallas_ops._compiler.frontend.scan.call import ScanCall
from pallas_ops._compiler.loop_ir.loop import loop_of
from pallas_ops._compiler.lowering import kernel, keys, once, primitive
from pallas_ops._compiler.passes import adjoints
from pallas_ops._compiler.row_ir.evaluate import evaluate
from pallas_ops._runtime import device, store, triton_calls, versions
from tests.support import assert_close, lower_for_cuda, normal, output_of

pytestmark = [pytest.mark.uninterpreted, pytest.mark.quick]
XS = normal(0, (300, 8))

PROGRAM = """
import functools, hashlib, json, sys
import jax, jax.numpy as jnp, numpy as np, pallas_ops as po
from jax._src import cache_key
from pallas_ops._runtime import device
from pallas_ops._compiler.lowering import once
from pallas_ops._compiler.kernel_ir.target import Target

on_gpu, work = device.local_gpu() is not None, []
if not on_gpu:
    device._installed_gpu = lambda: device.Device(90)
for owner, name in (once, "compile_loop"), (Target, "emit"):
    counted = lambda *args, run=getattr(owner, name), name=name: work.append(name) or run(*args)
    setattr(owner, name, counted)
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))

def loop(step, xs):
    return jax.lax.scan(lambda h, x: (step(h) + x, h), xs[0], xs)[1]

def program(fuse, xs):
    gradient = fuse(jax.grad(lambda xs: jnp.sum(loop(lambda h: jnp.sin(h) / 2, xs) ** 2)))(xs)
    on_mosaic = fuse(functools.partial(loop, lambda h: jnp.cos(h) / 2), backend="mosaic")(xs)
    refused = fuse(functools.partial(loop, lambda h: jnp.fft.fft(h).real / 99))(xs)
    return gradient, on_mosaic, refused

xs = np.random.default_rng(0).normal(size=(300, 8)).astype("float32")
lowered = jax.jit(functools.partial(program, po.fuse)).trace(xs).lower(lowering_platforms=("cuda",))
text, code = lowered.as_text(), cache_key._canonicalize_ir(lowered.compiler_ir(), False)
found = {
    "kernels": [text.count("@triton_kernel_call"), text.count("@mosaic_gpu")],
    "program": hashlib.sha256(code).hexdigest(),
    "work": sorted(set(work)),
    "triton": "triton" in sys.modules,
}
if on_gpu:
    hits.clear()
    results = lowered.compile()(xs)
    found["hit"] = any(hits)
    for got, want in zip(results, jax.jit(functools.partial(program, lambda f, **_: f))(xs)):
        np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-3)
print(json.dumps(found))
"""


def in_a_process(folder):
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(folder),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    return json.loads(output_of(sys.executable, "-c", PROGRAM, **settings))


def assert_reuses(second, first):
    assert first["work"] == ["compile_loop", "emit"] and first["triton"]
    assert not (second["work"] or second["triton"])
    assert first["kernels"] == [2, 1]
    assert second["program"] == first["program"]


@pytest.mark.skipif(device.local_gpu() is not None, reason="the next test covers it")
def test_a_second_process_plans_and_assembles_nothing(tmp_path):
    first, second = (in_a_process(tmp_path) for _ in range(2))
    assert_reuses(second, first)


@pytest.mark.gpu
@pytest.mark.skipif(not po.scan.is_backend_supported("mosaic"), reason="needs Hopper")
def test_stored_kernels_run_in_a_second_process(tmp_path):
    first, second = (in_a_process(tmp_path) for _ in range(2))
    assert_reuses(second, first)
    assert second["hit"] and not first["hit"]
    for each in tmp_path.glob("jit_*"):  # Now XLA must compile the stored code itself.
        each.unlink()
    third = in_a_process(tmp_path)
    assert_reuses(third, first)
    assert not third["hit"]


@pytest.fixture
def folder(tmp_path, any_gpu):
    """JAX's cache is on for loops, though not for the programs that these tests run."""
    with (
        config.compilation_cache_dir(str(tmp_path / "cache")),
        mock.patch("jax._src.compilation_cache.is_cache_used", lambda _: False),
    ):
        yield tmp_path / "cache"
    jax.clear_caches()


@pytest.fixture
def rerun(folder, monkeypatch):
    """Runs a function as a new process would, and also returns how many loops that compiled.

    XLA evaluates each row program in the place of its kernel.
    """
    loops, compile_loop = [], once.compile_loop

    def launch(target, program, plan, length, reverse, in_place, *arrays):
        return jax.jit(evaluate, static_argnums=(0, 1, 2))(program, length, reverse, *arrays)

    monkeypatch.setattr(once, "compile_loop", lambda *it: loops.append(it) or compile_loop(*it))
    monkeypatch.setattr(kernel, "launch", launch)

    def run(function, *args):
        jax.clear_caches()
        adjoints._forward_passes.clear()
        loops.clear()
        return jax.block_until_ready(jax.jit(function)(*args)), len(loops)

    entry = _platform_specific_lowerings["cuda"][primitive.loop_p]
    monkeypatch.setitem(_platform_specific_lowerings["cpu"], primitive.loop_p, entry)
    return run


def filtered(xs, inside=jnp.sin, scan=po.scan):
    return scan(lambda h, x: (inside(h) / 2 + x, h), xs[0], xs)[1]


EXPECTED = functools.cache(lambda: filtered(XS, scan=lax.scan))


def test_stored_code_gives_the_same_results(rerun):
    (first, compiled), (second, again) = (rerun(filtered, XS) for _ in range(2))
    assert (compiled, again) == (1, 0)
    assert_close([first, second], [EXPECTED()] * 2, 1e-5)


def test_a_grid_is_stored_too(rerun):
    def diffused(u, scan=po.scan):
        step = lambda u, _: (u.at[1:-1].set((u[2:] + jnp.roll(u[:-2], 1, 1)) / 2), None)
        return scan(step, u, length=50)[0]

    u = normal(0, (150, 150))
    (first, compiled), (second, again) = (rerun(diffused, u) for _ in range(2))
    assert (compiled, again) == (1, 0)
    assert po.explain(diffused)(u)[0].strategy == "ghost zones"
    assert_close([first, second], [diffused(u, lax.scan)] * 2, 1e-5)


def test_another_operators_kernel_is_assembled_once(folder, monkeypatch):
    assembled, finish = [], triton_calls._with_shared_memory
    monkeypatch.setattr(
        triton_calls, "_with_shared_memory", lambda it: assembled.append(it) or finish(it)
    )

    def lowered(size):
        jax.clear_caches()
        with mock.patch.object(triton_calls._jax_triton().TritonFunction, "_kernel_cache", {}):
            x = np.ones((size, 3), "float32")
            return lower_for_cuda(functools.partial(po.kron, backend="triton"), x, x)

    assert lowered(5) == lowered(5) and len(assembled) == 1
    assert lowered(7) != lowered(5) and len(assembled) == 2


class Planted:
    def __reduce__(self):
        return pytest.fail, ("an entry was unpickled",)


DAMAGE = {
    "emptied": lambda own, other: b"",
    "truncated": lambda own, other: own[:-1],
    "flipped": lambda own, other: own[:-9] + bytes([own[-9] ^ 1]) + own[-8:],
    "another's": lambda own, other: other,
    "a pickle": lambda own, other: pickle.dumps(Planted()),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_entry_is_not_used_and_is_replaced(folder, damage):
    for key in "own", "other":
        store.save(key, key.encode() * 99)
    own, other = (folder / f"pallas_ops-{key}-cache" for key in ("own", "other"))
    own.write_bytes(damage(own.read_bytes(), other.read_bytes()))
    assert store.load("own") is None
    store.save("own", b"again")
    assert store.load("own") == b"again"


def test_a_loop_whose_entries_are_damaged_is_compiled_again(rerun, folder):
    rerun(filtered, XS)
    for each in folder.iterdir():
        each.write_bytes(each.read_bytes()[:-3])
    result, compiled = rerun(filtered, XS)
    assert compiled == 1
    assert_close(result, EXPECTED(), 1e-5)


def test_a_reader_never_sees_half_an_entry(folder, monkeypatch):
    store.save("key", b"old")
    seen, kind = [], type(lru_cache.pathlib.Path(folder))

    def write_bytes(path, value):
        Path(path).write_text("half")
        seen.append(store.load("key"))
        raise OSError("the disk is full")

    monkeypatch.setattr(kind, "write_bytes", write_bytes)
    with pytest.warns(UserWarning, match="disk is full"):
        store.save("key", b"new")
    assert seen == [b"old"] and len(list(folder.iterdir())) == 1


def test_a_folder_that_cannot_be_written_costs_one_warning(rerun, folder):
    folder.write_text("a file stands in its place")
    with pytest.warns(UserWarning, match="cannot use JAX's compilation cache") as caught:
        result, _ = rerun(filtered, XS)
    assert len(caught) == 1
    assert_close(result, EXPECTED(), 1e-5)


@contextlib.contextmanager
def size_limit(size):
    jax.config.update("jax_compilation_cache_max_size", size)
    try:
        yield
    finally:
        jax.config.update("jax_compilation_cache_max_size", -1)


def test_the_folder_stays_within_jaxs_limit(folder, monkeypatch):
    class Lock(contextlib.AbstractContextManager):
        """Stands in for that of `filelock`, which JAX needs only for a limit."""

        def __init__(self, _):
            self.lock = threading.RLock()

        def acquire(self, timeout):
            return self.lock.acquire() and self

        def __exit__(self, *_):
            self.lock.release()

        release = __exit__

    monkeypatch.setattr(lru_cache, "filelock", SimpleNamespace(FileLock=Lock))
    with size_limit(3500):
        for key in "abcde":
            store.save(key, np.random.default_rng(0).bytes(1000))
            assert store.load("a")  # It is used last, so it stays.
        store.save("too large", np.random.default_rng(0).bytes(4000))
        assert [key for key in "abcde" if store.load(key)] == ["a", "d", "e"]
    assert sum(each.stat().st_size for each in folder.glob("*-cache")) <= 3500


@pytest.mark.parametrize(
    "off", [lambda: config.enable_compilation_cache(False), lambda: size_limit(0)]
)
def test_nothing_is_written_while_jaxs_cache_is_off(rerun, folder, off):
    with off():
        assert rerun(filtered, XS)[1] == 1
    assert not folder.exists()


def test_a_refusal_is_stored_and_names_its_true_line(folder, monkeypatch):
    first = lambda h: jnp.fft.fft(h).real
    second = lambda h: jnp.fft.fft(h).real
    scan = functools.partial(po.scan, backend="triton")
    for inside in first, second, None:
        if not inside:
            monkeypatch.setattr(once, "compile_loop", None)
        inside = inside or first
        jax.clear_caches()
        with pytest.raises(po.UnsupportedError, match=f"py:{inside.__code__.co_firstlineno}\\b"):
            jax.eval_shape(functools.partial(filtered, inside=inside, scan=scan), XS)


def test_a_bug_is_not_stored(rerun, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Warning, match="planted"):
        patch.setattr("pallas_ops._compiler.passes.carries.running_sums", lambda *_: {}["planted"])
        rerun(filtered, XS)
    assert rerun(filtered, XS)[1] == 1


def test_stored_code_calls_this_processs_callback(rerun):
    def checked(message, xs):
        return filtered(xs, lambda h: jnp.sin(eqx.error_if(h, h.sum() > 1e6, message)))

    result, compiled = rerun(functools.partial(checked, "the first"), XS)
    assert compiled
    second = functools.partial(checked, "the second")
    again, compiled = rerun(second, XS)
    assert not compiled
    assert_close([result, again], [EXPECTED()] * 2, 1e-5)
    with pytest.raises(Exception, match="the second"):
        rerun(second, XS + 1e7)


def test_a_loop_that_xla_must_split_is_lowered_again(rerun):
    """Its partitioning rule is a Python function."""
    mesh = jax.make_mesh(
        (len(jax.devices("cpu")),),
        ("d",),
        (jax.sharding.AxisType.Auto,),
        devices=jax.devices("cpu"),
    )
    xs = jax.device_put(XS, jax.NamedSharding(mesh, jax.P(None, "d")))
    (first, _), (second, compiled) = (rerun(filtered, xs) for _ in range(2))
    assert compiled == 1
    assert_close([first, second], [EXPECTED()] * 2, 1e-5)


def test_the_pact_of_an_adjoint_is_kept(rerun):
    def solved(x):
        step = lambda it: (it[0] + 1, jnp.sin(it[1]))
        options = {"max_steps": 8, "kind": "checkpointed"}
        return eqxi.while_loop(lambda it: it[0] < 2, step, (0, x), **options)[1]

    with mock.patch.object(adjoints, "Pact", side_effect=lambda: pacts.append(pact()) or pacts[-1]):
        pacts, pact = [], lambda: SimpleNamespace(is_fused=None)
        runs = [rerun(po.fuse(jax.grad(solved)), 1.0) for _ in range(2)]
    assert [each.is_fused for each in pacts] == [True, True]
    assert runs[0][1] and not runs[1][1]
    expected = np.cos([1, np.sin(1)]).prod()
    assert_close([runs[0][0], runs[1][0]], [expected] * 2, 1e-5)


def key_of(inside=jnp.sin, shape=(9, 8), dtype="float32", question=(), sharding=None, **options):
    def trace(xs):
        call, _ = ScanCall.of("scan", lambda h, x: (inside(h) + x, h), xs[0], xs, len(xs))
        loop, _ = loop_of(call.jaxpr, call.consts, call.carries, length=len(xs), **options)
        loops.append(loop)

    loops = []
    jax.eval_shape(trace, jax.ShapeDtypeStruct(shape, dtype, sharding=sharding))
    key = keys.key_of(loops[0], question)
    return key and key.anywhere


def foreign(lowering, name="foreign"):
    made = Primitive(name)
    made.def_abstract_eval(lambda x: x)
    mlir.register_lowering(made, mlir.lower_fun(lowering, multiple_results=False))
    return made.bind


def within(context):
    with context:
        return key_of()


def holding(array):
    return jax.jit(lambda h: h * array)


def on(backend="triton", card=None, tactic="{}"):
    return key_of(question=[kernel.target_for(backend, card or device.Device(90), tactic)])


def two_callbacks(first, second):
    return lambda h: jax.pure_callback(second, h, jax.pure_callback(first, h, h))


def from_file(path):
    """The same function, as if a package held it there."""
    path.parent.mkdir(parents=True)
    path.with_name("__init__.py").touch()
    function = lambda h: jnp.sin(h)
    function.__code__ = function.__code__.replace(co_filename=str(path))
    return function


def test_each_part_of_a_loop_is_in_its_key(folder, tmp_path):
    mesh = jax.make_mesh((1,), ("d",), (jax.sharding.AxisType.Explicit,))
    table = np.zeros(8, "float32")
    variants = [
        key_of,
        lambda: key_of(jnp.cos),
        lambda: key_of(shape=(9, 4)),
        lambda: key_of(shape=(10, 8)),
        lambda: key_of(dtype="bfloat16"),
        lambda: key_of(reverse=True),
        lambda: key_of(is_backward=True),
        lambda: key_of(sharding=jax.NamedSharding(mesh, jax.P(None, "d"))),
        lambda: key_of(sharding=jax.NamedSharding(mesh, jax.P())),
        lambda: key_of(lambda h: h * 0.0),
        lambda: key_of(lambda h: h * -0.0),
        lambda: key_of(lambda h: h - h * h),
        lambda: key_of(lambda h: h * h - h),
        lambda: key_of(holding(table)),
        lambda: key_of(holding(table + 1)),
        lambda: key_of(holding(jnp.asarray(table + 2))),
        lambda: key_of(holding(jnp.asarray(table + 3))),
        lambda: key_of(lambda h: jnp.dot(h, h)),
        lambda: key_of(lambda h: jnp.dot(h, h, precision="highest")),
        lambda: key_of(lambda h: lax.fori_loop(0, 3, lambda _, h: h * 2, h)),
        lambda: key_of(lambda h: lax.fori_loop(0, 3, lambda _, h: h * 3, h)),
        lambda: key_of(foreign(jnp.sin)),
        lambda: key_of(foreign(jnp.cos)),
        lambda: key_of(two_callbacks(np.sin, np.sin)),
        lambda: key_of(two_callbacks(np.sin, np.cos)),
        lambda: key_of(jax.named_scope("transpose")(jnp.sin)),
        lambda: within(jax.threefry_partitionable(False)),
        lambda: within(jax.default_matmul_precision("highest")),
        lambda: within(jax.enable_x64(True)),
        on,
        lambda: on("mosaic"),
        lambda: on(card=device.Device(80)),
        lambda: on(card=device.Device(90, cores=114)),
        lambda: on(tactic='{"wishes": {"lanes": 4}}'),
    ]
    for library in "one", "other":
        variants.append(functools.partial(key_of, from_file(tmp_path / library / "solve.py")))
    first, second = ([each() for each in variants] for _ in range(2))
    assert first == second
    assert None not in first and len(set(first)) == len(variants)
    here = key_of(lambda h: jnp.sin(h))
    assert key_of(lambda h: jnp.sin(h)) == here  # Its lines do not count.


def test_a_loop_that_cannot_be_spelled_out_has_no_key(folder):
    assert key_of(lambda h: lax.exp(h, accuracy=lax.Tolerance(1e-3))) is None
    assert key_of(foreign(jnp.cos, name="random_walk")) is None
    assert key_of(question=[object()]) is None


def test_a_nest_is_priced_again_once_a_loop_is_tuned(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("PALLAS_OPS_CACHE_DIR", str(tmp_path))
    asked = functools.partial(key_of, question=primitive.offer_setting("an offer"))
    before = asked()
    (tmp_path / "scan-0.json").write_text("{}")
    assert None is not before != asked()
    with po.autotune():
        assert asked() is None


def test_each_version_is_in_the_key(folder, tmp_path, monkeypatch):
    source = tmp_path / "source"
    source.mkdir()
    for name in "passes.py", "tuning.toml":
        shutil.copy2(versions.__file__, source / name)
    monkeypatch.setattr(versions, "_FOLDERS", [source])
    monkeypatch.setattr(versions, "digest", versions.digest.__wrapped__)
    (source / "passes.py").write_text("edited")
    assert key_of() is None  # What is on disk is no longer what was imported.

    monkeypatch.setattr(versions, "_IMPORTED", float("inf"))
    installed = dict.fromkeys(versions._LIBRARIES, "1")
    found = lambda name: [SimpleNamespace(version=installed[name])]
    monkeypatch.setattr(versions.metadata, "distributions", found)
    (tmp_path / "ptxas").write_text("#!/bin/sh\necho release 99\n")
    (tmp_path / "ptxas").chmod(0o755)
    changes = [
        lambda: None,
        lambda: (source / "passes.py").write_text("edited again"),
        lambda: (source / "tuning.toml").write_text("edited"),
        lambda: monkeypatch.setattr(jax, "__version__", "99"),
        lambda: monkeypatch.setattr("jaxlib.__version__", "99"),
        lambda: installed.update(triton="2"),
        lambda: installed.update({"jax-triton": "2"}),
        lambda: installed.update({"jax-cuda13-plugin": "2"}),
        lambda: monkeypatch.setenv("TRITON_DEBUG", "1"),
        lambda: monkeypatch.setattr(compat_cuda, "ptxas", lambda: tmp_path / "ptxas"),
    ]
    found_keys = [(change(), on("mosaic"))[1] for change in changes]
    assert None not in found_keys and len(set(found_keys)) == len(changes)
