"""Reads `explain` as a user would: each refusal gives its cause, and its remedy works."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_ops as po
from perf.corpus import CASES
from perf.workloads import WORKLOADS
from tests.rows_support import like

pytestmark = pytest.mark.uninterpreted
KEY = jax.random.key(0)


def reasons_of(function, *args):
    """Those of the outermost loop. Each must name a line that is the user's."""
    reasons = po.explain(function, cc=90)(*args)[-1].reasons
    for reason in reasons:
        assert type(reason) is str and "site-packages" not in reason
        assert re.search(r"(tests|perf)/\S+\.py:\d+", reason), reason
    return reasons


def fuses(function, *args):
    report = po.explain(function, cc=90)(*args)
    return bool(report) and all(each.seconds and not each.reasons for each in report)


def looped(step, length=200):
    def function(state, *consts):
        return lax.scan(lambda it, _: (step(it, *consts), None), state, length=length)[0]

    return function


def workload(name, small=False, fuse=lambda f: f):
    for package in WORKLOADS[name].needs:
        pytest.importorskip(package.removesuffix("-jax"))
    run, args = WORKLOADS[name].build(small)
    return functools.partial(run, fuse), *args


@pytest.mark.parametrize(
    ("name", "causes"),
    [
        ("neural_ca", [r"its state is a grid.*50,176 numbers for each row"]),
        ("poisson_draws", [r"an any\(\) or all\(\) mixes the 1,000,000 .*JAX's poisson"]),
        ("transformer_decode", [r"it carries 8 tables or caches.*decoders\.py", "its 17 products"]),
        ("attention_lstm", ["XLA's loop is faster over 100 steps"]),
        ("volatility_paths", ["XLA's loop is faster over 20 steps"]),
        ("mctx_gumbel", [r"it carries a table or cache.*\(in mctx\)"]),
    ],
)
def test_a_workload_that_does_not_fuse_says_why(name, causes):
    reasons = reasons_of(*workload(name))
    assert len(reasons) == len(causes) and all(map(re.match, causes, reasons)), reasons


@pytest.mark.parametrize(
    "name", ["wave_2d", "scipy_cg_poisson", "ott_sinkhorn", "pinn_adam", "ttt_linear"]
)
def test_a_workload_with_a_large_state_fuses(name):
    assert fuses(*workload(name))


def test_a_world_model_has_one_reason_and_a_narrower_one_fits():
    run, args = CASES["dreamer_rssm"](False)
    (reason,) = reasons_of(functools.partial(run, lax.scan), *args)
    assert re.match(r"its 6 products, by 9\.5 MB of weights.*narrower", reason)
    run, args = CASES["dreamer_rssm"](True)
    assert fuses(functools.partial(run, functools.partial(po.scan, backend="triton")), *args)


def test_a_kernel_that_is_slow_to_compile_can_be_asked_for():
    def run(h):
        step = lambda h, _: (
            functools.reduce(lambda h, _: jnp.sin(h), range(99), h - h.mean()),
            None,
        )
        return lax.scan(step, h, length=100)[0]

    (reason,) = reasons_of(run, like(128, 128))
    (name,) = re.findall(r"too long to compile.*pass backend='(\w+)'", reason)
    assert fuses(po.fuse(run, backend=name), like(128, 128))


def test_draws_fuse_once_each_has_its_own_key():
    draw = lambda rates: jax.vmap(jax.random.poisson)(jax.random.split(KEY, len(rates)), rates)
    assert fuses(draw, like(1_000_000))


def lattice_boltzmann(f):
    moves = np.array([(x, y) for x in (-1, 0, 1) for y in (-1, 0, 1)])
    shares = np.outer([1, 4, 1], [1, 4, 1]).reshape(9, 1, 1) / 36
    density = f.sum(0)
    velocity = jnp.einsum("qd,qxy->dxy", moves, f) / density
    along = 3 * jnp.einsum("qd,dxy->qxy", moves, velocity)
    f += 1.5 * (shares * density * (1 + along + along**2 / 2 - 1.5 * (velocity**2).sum(0)) - f)
    return jnp.stack([jnp.roll(each, move, (0, 1)) for each, move in zip(f, moves, strict=True)])


def test_a_grid_fuses_unless_its_cells_read_far_away():
    mirrored = looped(lambda f: lattice_boltzmann(f)[:, ::-1])
    (reason,) = reasons_of(mirrored, like(9, 2048, 2048))
    assert reason.startswith("its state is a grid, float32[9,2048,2048]")
    assert "fixed offsets" in reason and fuses(looped(lattice_boltzmann), like(9, 2048, 2048))
    assert fuses(jax.vmap(looped(lattice_boltzmann)), like(64, 9, 16, 16))


def test_a_cache_is_named_and_a_shorter_one_fits():
    def decode(cache, x):
        def step(carry, t):
            cache, x = carry
            cache = cache.at[t % len(cache)].set(x)
            return (cache, jax.nn.softmax(cache @ x) @ cache), None

        return lax.scan(step, (cache, x), jnp.arange(4096))[0][1]

    (reason,) = reasons_of(decode, like(4096, 64), like(64))
    assert reason.startswith("it carries a table or cache, float32[4096,64]")
    assert "shorter" in reason and fuses(decode, like(32, 64), like(64))


def test_a_mean_over_the_batch_is_named_and_vmap_does_without_it():
    (reason,) = reasons_of(looped(lambda h: jnp.tanh(h - h.mean(0))), like(5_000_000, 4))
    assert "mixes the 5,000,000 elements" in reason and "jax.vmap" in reason
    assert fuses(lambda h: jax.vmap(looped(jnp.tanh))(h).mean(0), like(5_000_000, 4))


def test_a_large_state_and_a_large_temporary_are_told_apart():
    summed = looped(jnp.cumsum)
    paired = looped(lambda h: jnp.tanh(jnp.tile(h, 2)[:, None] - h).max(0))
    assert reasons_of(summed, like(10**7))[0].startswith("its state has 10,000,000 numbers")
    assert "works on 512,000,000 numbers at once" in reasons_of(paired, like(16_000))[0]
    assert fuses(summed, like(100)) and fuses(paired, like(30))


def test_weights_that_are_too_large_are_halved_only_if_that_is_enough():
    cell = looped(lambda h, w: jnp.tanh(h @ w))
    (reason,) = reasons_of(cell, like(8, 4096), like(4096, 4096))
    assert "they take 64 MB" in reason and "bfloat16" not in reason
    (reason,) = reasons_of(cell, like(8, 2304), like(2304, 2304))
    assert "Multiply in bfloat16" in reason
    halves = (jax.ShapeDtypeStruct(it, "bfloat16") for it in [(8, 2304), (2304, 2304)])
    assert fuses(cell, *halves)


def drawing(key):
    def step(h, _):
        key, h = h
        key, now = jax.random.split(key)
        return (key, jnp.tanh(h + jax.random.normal(now, h.shape))), None

    return lambda h: lax.scan(step, (key, h), length=200)[0][1]


def counted_in_a_ref(h):
    total = jax.new_ref(h)
    return looped(lambda h: (jax.ref.addupdate(total, ..., h), jnp.tanh(h))[1])(h), total[...]


def noisy(h):
    return lax.while_loop(lambda it: it[0] < 9, lambda it: jax.debug.print("") or it + 1, h)


WAVES = np.cos(2 * np.pi * np.outer(np.arange(8), np.arange(8)) / 8)
REMEDIES = {
    "fft .* product by a fixed matrix": (
        looped(lambda h: jnp.fft.fft(h[:8]).real.repeat(8)),
        looped(lambda h: (h[:8] @ WAVES).repeat(8)),
    ),
    "sort .* orders more than 16,384 .* max or argmax": (
        looped(lambda h: jnp.sin(h + jnp.sort(jnp.outer(h, np.arange(257)).ravel())[-1])),
        looped(lambda h: jnp.sin(h + jnp.outer(h, np.arange(257)).max())),
    ),
    "eigh .* do it on the outputs": (
        looped(lambda h: jnp.sin(h + jnp.linalg.eigvalsh(h.reshape(8, 8))[0])),
        lambda h: lax.scan(
            lambda h, _: (jnp.sin(h), jnp.linalg.eigvalsh(h.reshape(8, 8))), h, length=200
        ),
    ),
    "lu .* is larger than 32 x 32.* iterative": (
        looped(lambda h: jnp.linalg.solve(jnp.eye(64) + jnp.outer(h, h), h)),
        looped(lambda h: jax.scipy.sparse.linalg.cg(lambda x: x + h * (h @ x), h)[0]),
    ),
    "fft at .* on complex64.64. has no kernel": (  # It is inside a solver.
        looped(lambda h: jax.scipy.sparse.linalg.cg(lambda x: jnp.fft.fft(x).real, h)[0]),
        looped(lambda h: jax.scipy.sparse.linalg.cg(lambda x: x @ np.tile(WAVES, (8, 8)), h)[0]),
    ),
    "pure_callback .* Write it in JAX": (
        looped(lambda h: jax.pure_callback(np.sin, h, h)),
        looped(jnp.sin),
    ),
    "random_.* other numbers .* default keys": (
        drawing(jax.random.key(0, impl="rbg")),
        drawing(KEY),
    ),
    "debug_.* Only a scan or fori_loop": (
        noisy,
        looped(lambda h: jax.debug.print("") or jnp.sin(h)),
    ),
    "it has a value of Ref.* carry the array": (
        counted_in_a_ref,
        lambda h: looped(lambda it: (jnp.tanh(it[0]), it[1] + it[0]))((h, h)),
    ),
    "it is unrolled whole.* Leave out": (
        lambda h: lax.fori_loop(0, 40, lambda _, h: jnp.sin(h), h, unroll=True),
        lambda h: lax.fori_loop(0, 40, lambda _, h: jnp.sin(h), h),
    ),
}


@pytest.mark.parametrize("words", REMEDIES)
def test_following_a_remedy_makes_the_loop_fuse(words):
    refused, changed = REMEDIES[words]
    reason, *others = reasons_of(refused, like(64))
    assert not others
    assert re.match(words, reason), reason
    assert fuses(changed, like(64))


def test_many_operations_with_one_cause_are_one_reason():
    def step(h):
        for _ in range(10):
            h = jnp.fft.fft(h).real
        return jnp.fft.fft(h[:4]).real.repeat(2)

    assert len(reasons_of(looped(step), like(8))) == 1


def test_a_solver_is_named_with_the_users_line_and_not_by_its_primitives():
    diffrax = pytest.importorskip("diffrax")

    @jax.jit
    def solve(y):
        term = diffrax.ODETerm(lambda t, y, _: jnp.fft.fft(y).real)
        return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.1, y).ys

    (reason,) = reasons_of(solve, like(8))
    assert reason.startswith("fft at") and reason.endswith("(in diffrax)")
    line = solve.__wrapped__.__code__.co_firstlineno + 3
    assert f"test_reasons.py:{line}:" in po.explain(solve)(like(8))[-1].source


def test_an_svd_in_a_library_is_traced_to_it_and_qr_does_instead():
    lineax = pytest.importorskip("lineax")

    def solved(solver):
        matrix = lambda h: lineax.MatrixLinearOperator(jnp.eye(3) + jnp.outer(h, h))
        return looped(lambda h: lineax.linear_solve(matrix(h), h, solver, throw=False).value)

    (reason,) = reasons_of(solved(lineax.SVD()), like(3))
    assert re.match(r"svd .*\(in lineax\).*lineax\.QR\(\)", reason)
    assert fuses(solved(lineax.QR()), like(3))


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("gamma", lambda a: jax.random.gamma(KEY, a)),
        ("betainc", lambda a: jax.scipy.special.betainc(a, a, a)),
    ],
)
@pytest.mark.quick
def test_a_loop_that_appears_only_at_lowering_has_a_record(name, function):
    (record,) = po.explain(jax.jit(function))(like(100))
    line = function.__code__.co_firstlineno
    assert re.search(rf"test_reasons\.py:{line}:\d+ \(in JAX's {name}\)$", record.source)


@pytest.mark.parametrize(
    "function",
    [
        lambda xs: functools.reduce(lambda h, x: jnp.tanh(h + x), list(xs)),
        lambda xs: lax.associative_scan(jnp.add, xs),
    ],
)
def test_with_no_loops_it_says_how_to_write_one(function):
    text = str(po.explain(function)(like(20, 3)))
    assert re.match(r"no loops: only lax\.scan.*Python `for`.*associative_scan.*lax\.scan\(", text)
    step = lambda carry, x: (jnp.tanh(carry + x), carry)
    assert fuses(lambda xs: lax.scan(step, xs[0], xs), like(20, 3))


@pytest.mark.parametrize("read", [float, np.asarray, "{:.2f}".format, lambda x: [1, 2][int(x)]])
@pytest.mark.parametrize("tool", [po.explain, po.compare])
def test_a_function_that_needs_values_is_told_so(tool, read):
    with pytest.raises(TypeError, match=r"needs the value of an array at \S*test_reasons\.py"):
        tool(lambda x: read(x.sum()))(np.ones(3))


def test_other_errors_are_the_functions_own():
    with pytest.raises(TypeError, match=r"^add got incompatible shapes"):
        po.explain(jnp.add)(like(3), like(4))


def test_numpyros_progress_bar_is_named_and_without_it_the_run_fuses(monkeypatch):
    numpyro = pytest.importorskip("numpyro")
    for name in "CI", "PYTEST_XDIST_WORKER":  # NumPyro would turn its bar off.
        monkeypatch.delenv(name, raising=False)

    def run(**options):
        kernel = numpyro.infer.BarkerMH(potential_fn=lambda x: (x**2).sum())
        mcmc = numpyro.infer.MCMC(kernel, num_warmup=0, num_samples=100, **options)
        return lambda x: mcmc.run(KEY, init_params=x)

    with pytest.raises(TypeError, match=r"\(in numpyro\).*pass progress_bar=False"):
        po.explain(run())(like(2))
    assert fuses(run(progress_bar=False), like(2))
