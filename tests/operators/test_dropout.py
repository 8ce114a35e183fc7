import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_ops as po
from pallas_ops.reference import _dropout as definition
from tests.runtime.test_sharding import make_mesh
from tests.support import (
    FLOATS,
    ON_GPU,
    assert_equal,
    launches,
    lower_for_cuda,
    lowered_kernels,
    normal,
    ptx_of,
    run,
    with_gradients,
)

every_backend = pytest.mark.parametrize("backend", ["triton", "reference"])
more_examples = settings(max_examples=4 * settings().max_examples)
rates = st.sampled_from([0.5, 0.1, 0.25, 15 / 16, 0.9]) | st.floats(1e-6, 0.99)
# variant: (shape, channel axis)
VARIANTS = {
    "plane": ((4, 3, 4104), 1),
    "elementwise": ((36, 177), 1),
    "straddling": ((4, 53, 7, 7), 1),
    "generic": ((4, 9, 41, 13), -1),
}
each_variant = pytest.mark.parametrize("variant", VARIANTS)


@st.composite
def layouts(draw):
    shape = draw(st.lists(st.integers(1, 9), min_size=1, max_size=4))
    shape[draw(st.integers(0, len(shape) - 1))] = draw(st.sampled_from([1, 8, 49, 100, 1024]))
    axes = draw(
        st.permutations([*range(len(shape)), None]).filter(lambda axes: axes[0] is not None)
    )
    if len(shape) > 1 and draw(st.booleans()):
        axes = 1, 0
    return tuple(shape), {"channel_axis": axes[0], "batch_axis": axes[1]}


def dropout(p=0.5, seed=0, **options):
    return functools.partial(po.feature_dropout, p=p, key=jax.random.key(seed), **options)


def mask(shape, p, key, **options):
    return np.asarray(po.reference.feature_dropout(jnp.ones(shape), p, key=key, **options) != 0)


def python_draw(words, number, bits):
    """In Python's own integers."""
    call, field = divmod(number, 128 // bits)
    (k0, k1, c, d), (b, a) = [*map(int, words), 0, 0][:4], divmod(call, 2**32)
    for _ in range(10):
        (high_a, low_a), (high_c, low_c) = (
            divmod(a * 0xD2511F53, 2**32),
            divmod(c * 0xCD9E8D57, 2**32),
        )
        a, b, c, d = high_c ^ b ^ k0, low_c, high_a ^ d ^ k1, low_a
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return (a | b << 32 | c << 64 | d << 96) >> field * bits & 2**bits - 1


def test_generator_gives_the_published_answer():
    """Random123's known answer for Philox-4x32-10 on a counter and a key of zeros."""
    zero = jnp.uint32(0)
    block = definition.philox([zero] * 4, [zero] * 2)
    assert [int(word) for word in block] == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@given(st.integers(1, 9), st.integers(1, 40), rates, st.sampled_from(["threefry2x32", "rbg"]))
def test_reference_matches_numpy(samples, channels, p, generator):
    key = jax.random.split(jax.random.key(samples, impl=generator))[1]
    bits = 4 if p * 16 % 1 == 0 else 16
    draws = [python_draw(jax.random.key_data(key), i, bits) for i in range(samples * channels)]
    keep = np.reshape(draws, (samples, channels, 1)) >= round(p * 2**bits)
    x = normal(0, (samples, channels, 2), "float64")
    with jax.enable_x64():
        assert_equal(
            po.reference.feature_dropout(x, p, key=key), np.where(keep, x * (1 / (1 - p)), 0)
        )


@pytest.mark.parametrize("bits", [4, 16])
def test_draws_past_2_to_the_32(bits):
    words, sample, channel, channels = [5, 6], 3_000_000_000, 2_999_999_999, 4_000_000_000
    draw = definition._draw(*map(jnp.uint32, (np.uint32(words), sample, channel, channels)), bits)
    assert draw == python_draw(words, sample * channels + channel, bits)


@every_backend
@pytest.mark.parametrize(
    ("p", "pinned"), [(0.5, "b750043fe828e5e02382e51f"), (0.1, "ffbedfddf7fcfdfff7dfefbc")]
)
@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_mask_is_the_same_in_every_release(backend, p, pinned, make_key):
    function = functools.partial(po.feature_dropout, p=p, key=make_key(2026))
    kept = run(function, jnp.ones((8, 12)), backend=backend) != 0
    assert np.packbits(np.asarray(kept)).tobytes().hex() == pinned


@more_examples
@given(layouts(), rates, st.sampled_from(FLOATS), st.integers(0, 99))
def test_values_and_gradients(layout, p, dtype, seed):
    shape, axes = layout
    function, x = with_gradients(dropout(p, seed, **axes)), normal(seed, shape, dtype)
    actual, expected = (
        run(function, x, backend="triton", kernels=2),
        run(function, x, backend="reference"),
    )
    assert actual[0].dtype == x.dtype
    jax.tree.map(assert_equal, actual, expected)


@each_variant
@pytest.mark.parametrize(("p", "dtype"), [(0.5, "bfloat16"), (0.1, "float32"), (0.7, "float64")])
def test_each_variant_is_logged_and_exact(variant, p, dtype, caplog):
    shape, axis = VARIANTS[variant]
    x = normal(0, shape, dtype)
    x.flat[::3], x.flat[1::7] = np.inf, np.nan
    caplog.set_level(logging.DEBUG, "pallas_ops")
    with jax.enable_x64(dtype == "float64"):
        actual = run(dropout(p, channel_axis=axis), x, backend="triton", kernels=1)
        assert f"feature_dropout: using triton ({variant})" in caplog.text
        assert_equal(actual, run(dropout(p, channel_axis=axis), x, backend="reference"))
    dropped = ~mask(shape, p, jax.random.key(0), channel_axis=axis)
    assert not np.asarray(actual)[dropped].any()


@pytest.mark.uninterpreted
@each_variant
def test_each_variant_lowers_in_place_and_not(variant):
    shape, axis = VARIANTS[variant]

    def both(x, key):
        ref = jax.new_ref(po.feature_dropout(x, 0.1, key=key, channel_axis=axis, backend="triton"))
        po.feature_dropout_(ref, key=key, channel_axis=axis, backend="triton")
        return jax.freeze(ref)

    text = lower_for_cuda(both, normal(0, shape, "bfloat16"), jax.random.key(0))
    assert lowered_kernels(text, "triton") == 2
    assert text.count("output_operand_alias<") == 1


@pytest.mark.parametrize("plane", [2, 3, 8, 9])
def test_short_planes(plane):
    x = normal(0, (7, 301, plane), "bfloat16")
    assert_equal(run(dropout(), x, backend="triton"), run(dropout(), x, backend="reference"))


@every_backend
def test_mask_does_not_depend_on_layout(backend):
    expected = mask((5, 6), 0.3, jax.random.key(0))
    actual = run(
        dropout(0.3, channel_axis=0, batch_axis=2),
        jnp.ones((6, 4, 5, 3), "float16"),
        backend=backend,
    )
    assert_equal(actual != 0, np.broadcast_to(expected.T[:, None, :, None], actual.shape))
    last = run(dropout(0.3, channel_axis=-1), jnp.ones((5, 3, 4, 6)), backend=backend)
    assert_equal(last != 0, np.broadcast_to(expected[:, None, None], last.shape))


@each_variant
@pytest.mark.parametrize(
    ("axis_type", "spec"),
    [(AxisType.Auto, P("m", "d")), (AxisType.Explicit, P("d"))],
    ids=["auto", "explicit"],
)
def test_mask_does_not_depend_on_sharding(variant, axis_type, spec):
    (samples, second, *rest), axis = VARIANTS[variant]
    x = normal(0, (samples + 2, second * len(spec), *rest))
    placed = jax.device_put(x, NamedSharding(make_mesh(axis_type, axis_type), spec))
    expected = run(dropout(channel_axis=axis), x, backend="reference")
    for backend in ("triton", "reference"):
        assert_equal(run(dropout(channel_axis=axis), placed, backend=backend), expected)


@every_backend
def test_unbatched(backend):
    planes = run(
        dropout(seed=3, channel_axis=0, batch_axis=None), jnp.ones((20, 3, 4)), backend=backend
    )
    assert {tuple(np.unique(plane)) for plane in planes} == {(0,), (2,)}


@every_backend
def test_calls_that_need_no_key(backend):
    x = jnp.array([[1, np.inf], [np.nan, 4]])
    assert_equal(po.feature_dropout(x, 1, train=False, backend=backend), x)
    assert_equal(po.feature_dropout(x, 0, backend=backend), x)
    zeros, (gradient,) = with_gradients(po.feature_dropout)(x, p=1, backend=backend)
    assert_equal([zeros, gradient], np.zeros((2, 2, 2)))


@every_backend
@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (2, 3, 0)])
def test_empty(backend, shape):
    assert dropout()(jnp.ones(shape), backend=backend).shape == shape


@every_backend
def test_backward_pass_saves_only_the_key(backend):
    _, pull = jax.vjp(functools.partial(dropout(), backend=backend), jnp.ones((30, 40, 5)))
    assert sum(each.size for each in jax.tree.leaves(pull)) <= 2


@every_backend
@each_variant
def test_in_place(backend, variant):
    shape, axis = VARIANTS[variant]
    x, options = (
        normal(0, shape),
        {"key": jax.random.key(0), "channel_axis": axis, "backend": backend},
    )
    ref = jax.new_ref(jnp.asarray(x))
    compiled = jax.jit(lambda ref: po.feature_dropout_(ref, **options)).lower(ref).compile()
    assert compiled(ref) is None
    assert_equal(ref[...], dropout(channel_axis=axis)(x, backend="reference"))
    if backend == "triton":
        memory = compiled.memory_analysis()
        assert launches(compiled, backend) == 1
        assert memory.alias_size_in_bytes == x.nbytes
        # The interpreter's callback makes a copy of its own.
        assert memory.temp_size_in_bytes < x.nbytes / 10 or not ON_GPU


@every_backend
def test_in_place_on_a_view(backend):
    x, key = jnp.asarray(normal(0, (2, 4, 5))), jax.random.key(0)
    ref = jax.new_ref(x)
    jax.jit(lambda ref: po.feature_dropout_(ref.at[1], key=key, backend=backend))(ref)
    assert_equal(ref[...], [x[0], po.reference.feature_dropout(x[1], key=key)])


@every_backend
def test_in_place_under_transforms(backend):
    def through_ref(x, key):
        ref = jax.new_ref(x)
        po.feature_dropout_(ref, key=key, backend=backend)
        return jax.freeze(ref)

    def directly(x, key):
        return po.reference.feature_dropout(x, key=key)

    x, keys = normal(0, (3, 4, 5)), jax.random.split(jax.random.key(0), 3)
    actual, expected = (
        with_gradients(lambda x, f=f: jax.vmap(f)(x, keys))(jnp.asarray(x))
        for f in (through_ref, directly)
    )
    jax.tree.map(assert_equal, actual, expected)


def test_reference_in_place():
    ref = jax.new_ref(jnp.ones((4, 6)))
    po.reference.feature_dropout_(ref, key=jax.random.key(0))
    assert_equal(ref[...], 2 * mask((4, 6), 0.5, jax.random.key(0)))


@given(st.floats(1e-9, 1 - 1e-9))
def test_threshold_is_within_2_to_the_minus_16(p):
    call = definition.Dropout(p, 1, 0)
    assert abs(call.threshold / 2**call.bits - p) <= 2**-16


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_keep_rate_and_independence(p):
    """Each within 4.5 standard deviations, on four million draws."""
    kept, next_seed, folded = (
        (mask((2000, 2001), p, key) - (1 - p)) / np.sqrt(p * (1 - p))
        for key in (jax.random.key(7), jax.random.key(8), jax.random.fold_in(jax.random.key(7), 1))
    )
    products = [kept, kept * next_seed, kept * folded, kept[1:] * kept[:-1]]
    products += [kept[:, lag:] * kept[:, :-lag] for lag in (1, 2, 8, 32)]
    for each in products:
        assert abs(each.mean()) < 4.5 / np.sqrt(each.size)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((1025, 2048, 1024), 1),
        ((2**16 + 1, 2**15), 1),
        ((2**15 + 1, 21846, 3), 1),
        ((2049, 2**14, 64), 2),
    ],
    ids=list(VARIANTS),
)
def test_offsets_past_2_to_the_31(shape, axis):
    def last_rows(key):
        x = jnp.ones(shape, jnp.bfloat16)
        return po.feature_dropout(x, key=key, channel_axis=axis, backend="triton")[-1]

    row = np.moveaxis(np.asarray(jax.jit(last_rows)(jax.random.key(0))), axis - 1, 0)[-50:]
    draws = shape[0] * shape[axis]
    expected = [2 * (python_draw([0, 0], i, 4) >= 8) for i in range(draws - 50, draws)]
    assert_equal(row.T, np.broadcast_to(expected, row.T.shape))


@pytest.mark.parametrize("backend", ["auto", "triton", "reference"])
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        *(
            ({"p": p, "train": False}, ValueError, f"p must be between 0 and 1, got {p}")
            for p in (-0.1, 1.5, np.nan)
        ),
        ({"p": "half"}, TypeError, "p must be a number"),
        ({"key": None}, ValueError, r"key is required for p=0\.5"),
        ({"key": np.zeros((3, 2), np.uint32)}, ValueError, r"single key, got keys of shape \(3,\)"),
        ({"key": np.zeros(3, np.uint32)}, TypeError, r"key must come from jax\.random"),
        ({"channel_axis": -3}, ValueError, "must differ, got -3 and 0"),
        ({"channel_axis": 3}, ValueError, "channel_axis must be from -3 to 2.* got 3"),
        ({"batch_axis": -4}, ValueError, "batch_axis must be from -3 to 2.* got -4"),
        ({"channel_axis": None}, TypeError, "channel_axis must be an integer, got None"),
        ({"x": np.ones(4)}, ValueError, r"x must have at least two axes.* got shape \(4,\)"),
        ({"x": 1.0, "batch_axis": None}, ValueError, "x must have at least a channel axis"),
        ({"x": np.ones((2, 3), int)}, TypeError, "x must have one of the dtypes.* got int32"),
    ],
)
def test_bad_argument(backend, changes, error, message):
    with pytest.raises(error, match=message):
        po.feature_dropout(
            **{"x": np.ones((2, 3, 4)), "key": jax.random.key(0), **changes}, backend=backend
        )


def test_bad_call_in_place_writes_nothing():
    with pytest.raises(TypeError, match=r"ref must be a jax\.Ref"):
        po.feature_dropout_(jnp.ones((2, 3)), key=jax.random.key(0))
    ref = jax.new_ref(jnp.ones((2, 3)))
    with pytest.raises(ValueError, match="key is required"):
        po.feature_dropout_(ref)
    assert_equal(ref[...], np.ones((2, 3)))


@pytest.mark.uninterpreted
@pytest.mark.parametrize("shape", [(501, 4099), (25, 25, 55, 55)])
def test_an_odd_size_is_still_stored_in_vectors(shape):
    def drop(x):
        return po.feature_dropout(x, 0.25, key=jax.random.key(0), backend="triton")

    assert "st.global.v4" in ptx_of(drop, jax.ShapeDtypeStruct(shape, jnp.bfloat16))
