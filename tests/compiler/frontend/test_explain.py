import functools
import inspect
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import pallas_ops as po
from pallas_ops._runtime import device
from pallas_ops.layers import equinox as layers
from tests.rows_support import like

pytestmark = pytest.mark.uninterpreted
H, XS = like(32, 3), like(100, 32, 3)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"test_explain.py:{first + next(i for i, line in enumerate(lines) if text in line)}:"


def smooth(h, xs, **options):
    return po.scan(lambda h, x: (jnp.tanh(h + x), h), h, xs, **options)[1]


def awkward(h, xs):
    def step(h, x):
        h = jnp.fft.fft(h).real
        h = jnp.linalg.svd(h, full_matrices=False)[0]
        return h + x, h

    return po.scan(step, h, xs)


@pytest.mark.quick
def test_a_record():
    (record,) = report = po.explain(smooth)(H, XS)
    assert line_of(smooth, "po.scan") in record.source
    assert (record.length, record.backend, record.strategy) == (100, "triton", "thread")
    assert (record.bytes, record.reasons) == (0, ())
    assert not record.is_derivative and 0 < record.seconds < record.xla_seconds < 1e-3
    heading, row, *_ = str(report).splitlines()
    assert " ".join(heading.split()) == "source length pass backend strategy bytes kernels XLA"
    assert row.split()[:6] == [record.source, "100", "forward", "triton", "thread", "0"]
    assert re.search(rf"~{1e6 * record.xla_seconds:.0f} us$", row)


def test_every_obstacle_with_its_line_and_shapes(any_gpu, log):
    (record,) = report = po.explain(awkward)(H, XS)
    assert record.backend == "reference"
    fft, svd, *_ = record.reasons
    assert re.match(rf"fft at .*{line_of(awkward, 'fft')}.*\[32,3\]", fft)
    assert re.match(rf"svd at .*{line_of(awkward, '.svd')}.*float32\[32,3\]", svd)
    jax.eval_shape(awkward, H, XS)
    assert all(each in str(report) and each in log()[-1] for each in record.reasons)


def test_an_effect_does_not_hide_other_obstacles():
    def function(h):
        return po.scan(lambda h, _: (jax.debug.print("") or jnp.fft.fft(h).real, h), h, length=9)

    reasons = po.explain(function)(H)[0].reasons
    assert [each.split()[0].partition("_")[0] for each in reasons] == ["debug", "fft"]


def test_a_refusal_names_the_callers_sizes():
    def function(w, h):
        def step(h, _):
            low, high = jnp.split(h @ w, 2, -1)
            return jnp.tanh(jnp.concatenate([high, low], -1)), None

        return po.scan(step, h, length=99)

    reasons = po.explain(function)(like(4096, 4096), like(8, 4096))[0].reasons
    assert all("4096" in each for each in reasons)
    assert any(line_of(function, "h @ w") in each for each in reasons)


def test_a_refusal_names_a_large_temporary_of_a_small_state():
    def function(h):
        def step(h, _):
            pairs = h[:, :, None, None] * h
            return sum(jnp.tanh(pairs + i).max((i, i + 1)) for i in range(3)), None

        return po.scan(step, h, length=99)

    reasons = po.explain(function)(like(15, 15))[0].reasons
    (reason,) = reasons
    assert line_of(function, "pairs =") in reason and f"works on {15**4:,} numbers" in reason


def test_a_refusal_blames_a_mean_over_the_batch_and_not_small_weights():
    def function(w, h):
        def step(h, _):
            z = h @ w
            return jnp.tanh((z - z.mean(0)) / z.std(0)), None

        return po.scan(step, h, length=99)

    reasons = po.explain(function)(like(128, 128), like(9600, 128))[0].reasons
    assert any(line_of(function, ".mean") in it and "mixes the 9,600 " in it for it in reasons)
    assert not any("do not fit" in each for each in reasons)


def test_it_runs_nothing_and_takes_any_arguments():
    def function(h, xs, *, name, scale):
        jax.debug.callback(lambda: pytest.fail("it ran"))
        return smooth(h * scale, xs) if name == "smooth" else None, name

    assert len(po.explain(function)(H, xs=like(10**6, 32, 3), name="smooth", scale=2)) == 1
    assert not po.explain(function)(H, XS, name="", scale=2)


def test_a_gradient_is_one_more_loop():
    forward, backward = po.explain(jax.grad(lambda *args: smooth(*args).sum()))(H, XS)
    assert forward.source == backward.source
    assert forward.backend == backward.backend == "triton"


@pytest.mark.parametrize(
    "wrap",
    [
        jax.jit,
        jax.checkpoint,
        lambda f: lambda h, xs: lax.cond(h[0, 0] > 0, f, lambda h, xs: xs, h, xs),
        lambda f: lambda h, xs: lax.map(functools.partial(f, h), jnp.stack([xs, xs])),
        lambda f: jax.vmap(f, (0, 1)),
    ],
)
def test_it_looks_inside_other_functions(wrap):
    own, *around = po.explain(wrap(smooth))(H, XS)
    assert own.strategy == "thread"
    assert [each.strategy for each in around] in ([], ["loop"])


def test_bytes_count_what_is_held_for_all_steps():
    def function(w, h, xs):
        return po.scan(lambda h, x: (jnp.tanh(h + x @ w), None), h, xs)[0]

    (record,) = po.explain(function)(like(64, 128), like(32, 128), like(100, 32, 64))
    assert record.bytes == 100 * 32 * 128 * 4


@pytest.mark.parametrize(
    ("cc", "backend"), [(None, "mosaic"), (90, "mosaic"), (80, "triton"), (70, "reference")]
)
def test_layers_on_other_gpus(cc, backend):
    if cc is None and jax.default_backend() == "gpu" and not po.lstm.is_backend_supported("mosaic"):
        pytest.skip("needs Hopper, or no GPU")
    layer = eqx.filter_eval_shape(layers.LSTM, 16, 64, 2, key=jax.random.key(0))
    report = po.explain(lambda layer, x: layer(x), cc=cc)(layer, like(100, 8, 16))
    assert [(each.length, each.backend) for each in report] == [(100, backend)] * 2
    assert all("test_explain.py" in each.source for each in report)
    assert all(bool(each.reasons) == (backend == "reference") for each in report)


@pytest.mark.parametrize("hidden", [160, 256])
def test_weights_that_ride_in_the_carry_keep_their_tiles(hidden):
    def stacked(w, h, xs):
        def step(carry, x):
            w, low, high = carry
            low = jnp.tanh(low @ w[0] + x)
            return (w, low, jnp.tanh(high @ w[1] + low @ w[2])), high

        return po.scan(step, (w, h, h), xs)

    w, xs = like(hidden, hidden), like(1024, 64, hidden)
    (leaky,) = po.explain(po.leaky_rnn, cc=90)(xs, w, w, 0.9)
    assert (leaky.backend, leaky.strategy) == ("mosaic", "tiles")
    (both,) = po.explain(stacked, cc=90)([w] * 3, like(64, hidden), xs)
    assert (both.backend, both.strategy) == ("mosaic", "tiles + tiles")


def test_the_callers_choices():
    (record,) = po.explain(functools.partial(smooth, backend="reference"))(H, XS)
    assert (record.backend, record.reasons) == ("reference", ("named by the caller",))
    assert po.explain(functools.partial(smooth, backend="mosaic"))(H, XS)[0].backend == "mosaic"


def test_it_leaves_no_trace_in_later_calls():
    function = jax.jit(smooth)
    po.explain(function)(H, XS)
    assert function(jnp.ones(H.shape), jnp.ones(XS.shape)).shape == XS.shape


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_it_says_when_it_assumes_unsharded_sizes(kind):
    mesh = jax.make_mesh((4,), ("rows",), (kind,))
    h = jax.ShapeDtypeStruct(
        (32, 3), "float32", sharding=NamedSharding(mesh, PartitionSpec("rows"))
    )
    with jax.set_mesh(mesh):
        report = po.explain(smooth)(h, XS)
    assert ("Assumes unsharded" in str(report)) == (kind == AxisType.Auto)


def test_a_gradient_inside_shard_map():
    @jax.shard_map(
        in_specs=(PartitionSpec(), PartitionSpec(None, "rows")), out_specs=PartitionSpec()
    )
    def loss(w, xs):
        return lax.psum(po.scan(lambda h, x: (h * w + x, h), xs[0], xs)[1].sum(), "rows")

    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("rows",), (AxisType.Auto,))):
        report = po.explain(jax.grad(loss))(like(3), XS)
    assert [each.backend for each in report] == ["triton"] * 2


@pytest.mark.parametrize(("args", "options"), [((None,), {}), ((smooth,), {"cc": "9.0"})])
def test_bad_arguments(args, options):
    with pytest.raises(TypeError, match="must be"):
        po.explain(*args, **options)


def plain(h, xs):
    return lax.scan(lambda h, x: (jnp.tanh(h + x), h), h, xs)[1].sum()


def linearized(f, *args):
    value, tangent_of = jax.linearize(f, *args)
    return value, tangent_of(*args)


@pytest.mark.parametrize("f", [plain, jax.jit(plain), lambda *args: smooth(*args).sum()])
@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (lambda f: f, [False]),
        (jax.grad, [False, True]),
        (lambda f: jax.jit(lambda *args: jax.jvp(f, args, args)), [True]),
        (lambda f: functools.partial(linearized, f), [False, True]),
    ],
)
def test_derivatives_are_marked(f, transform, expected):
    assert [each.is_derivative for each in po.explain(transform(f))(H, XS)] == expected


@pytest.mark.parametrize("scan", [lax.scan, po.scan])
def test_a_loop_that_is_left_to_xla_has_only_its_estimate(scan):
    def spectral(h, xs):
        return scan(lambda h, x: (jnp.sin(jnp.fft.fft(h + x).real), h), h, xs)[1].sum()

    forward, backward = po.explain(jax.grad(spectral))(H, XS)
    assert forward.source == backward.source and forward.reasons[0].startswith("fft at")
    assert min(forward.xla_seconds, backward.xla_seconds) > 0
    assert (forward.is_derivative, backward.is_derivative) == (False, True)
    assert forward.seconds is backward.seconds is None
    short, long = (po.explain(spectral)(H, like(it, 32, 3))[0] for it in (100, 1000))
    assert long.xla_seconds == pytest.approx(10 * short.xla_seconds, rel=0.01)


@pytest.mark.parametrize("body", [jnp.exp, lambda h: jnp.fft.fft(h).real])
def test_a_while_loops_estimates_are_for_one_turn(body):
    (record,) = report = po.explain(lambda h: lax.while_loop(lambda h: h[0, 0] < 9, body, h))(H)
    reading = device.Device(90).card.predicate_seconds  # The host does that once in each turn.
    assert reading < record.xla_seconds < 3 * reading and "/turn" in str(report)
    assert record.reasons or record.seconds < reading


@pytest.mark.quick
def test_a_loop_counts_if_an_effect_needs_it_but_not_if_nothing_does():
    def function(step, xs):
        lax.scan(lambda h, x: (step(h), None), xs[0], xs)
        return xs

    spectral = lambda h: jnp.fft.fft(h).real
    assert not po.explain(function)(spectral, XS)
    (record,) = po.explain(function)(lambda h: jax.debug.print("") or spectral(h), XS)
    assert record.length == 100 and record.xla_seconds > 0
    printing = lambda xs: lax.scan(lambda _, x: (None, jax.debug.print("{}", x)), None, xs)
    assert len(po.explain(printing)(XS)) == 1


def test_it_says_what_it_assumed(no_gpu, monkeypatch):
    last = str(po.explain(smooth)(H, XS)).splitlines()[-1]
    assert "no GPU" in last and "fuse changes nothing on this machine" in last and "H100" in last
    assert re.search("no GPU.*capability 80", str(po.explain(smooth, cc=80)(H, XS)))
    monkeypatch.setattr(device, "_installed_gpu", lambda: device.Device(90))
    assert len(str(po.explain(smooth)(H, XS)).splitlines()) == 2
    assert str(po.explain(smooth, cc=80)(H, XS)).endswith("a GPU (compute capability 80).")
