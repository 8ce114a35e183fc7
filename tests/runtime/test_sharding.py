"""The kernels on each device's share: on four CPU devices, or on whatever GPUs there are."""

import functools
import json
import re
import sys

import jax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests import four_devices
from tests.interpreters import host
from tests.subjects import FEATURE_DROPOUT, KERNELS, THOROUGH, TRITON_KERNELS
from tests.support import (
    ON_GPU,
    TARGETS,
    assert_close,
    launches,
    lower_for_cuda,
    lowered_kernels,
    output_of,
)

from .test_transforms import grad, over_rows, scanned

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
COLLECTIVES = r"\b(all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("


def make_mesh(*types):
    count = 1 if ON_GPU else 4
    shape = (count,) if len(types) == 1 else (max(count // 2, 1),) * 2
    return jax.make_mesh(shape, ("d", "m")[: len(types)], types, devices=jax.devices()[:count])


def manual(f, **options):
    return jax.shard_map(f, in_specs=(P("d"), P()), out_specs=P("d"), **options)


def same(f):
    return f


# name: (axis types, how the rows are split, transform, wrapper that the expected value leaves out)
LAYOUTS = {
    "auto": ([AUTO], P("d"), same, same),
    "auto_two_axes": ([AUTO, AUTO], P(("d", "m")), same, same),
    "auto_vmap": ([AUTO, AUTO], P("m", "d"), over_rows, same),
    "auto_scan": ([AUTO], P("d"), lambda f: scanned(jax.checkpoint(f)), same),
    "explicit": ([EXPLICIT], P("d"), same, same),
    "explicit_vmap": ([EXPLICIT, EXPLICIT], P("m", "d"), over_rows, same),
    "explicit_replicated": ([EXPLICIT], P(), same, same),
    "mixed": ([EXPLICIT, AUTO], P("d"), same, same),
    "shard_map": ([AUTO], P("d"), same, manual),
    "shard_map_unchecked": ([AUTO], P("d"), same, functools.partial(manual, check_vma=False)),
    "shard_map_partial": (
        [EXPLICIT, EXPLICIT],
        P("d"),
        same,
        functools.partial(manual, axis_names={"d"}),
    ),
}
QUICK = ["auto", "explicit", "shard_map"]


def prepare(subject, backend, name):
    types, spec, transform, wrap = LAYOUTS[name]
    mesh, args = make_mesh(*types), subject.arrays((2,) if "vmap" in name else ())
    function = transform(wrap(functools.partial(subject.function, backend=backend)))
    expected = transform(functools.partial(subject.function, backend="reference"))
    placed = jax.device_put(args, (NamedSharding(mesh, spec), NamedSharding(mesh, P())))

    def expectation():
        if subject is not FEATURE_DROPOUT:
            return jax.jit(grad(expected))(*args)
        with jax.set_mesh(mesh):  # inside shard_map, each share draws as a whole array
            return jax.jit(grad(wrap(expected)))(*placed)

    return mesh, function, placed, expectation


def cases(names):
    return pytest.mark.parametrize(
        ("subject", "backend", "name"),
        [
            pytest.param(
                *each.values,
                name,
                id=f"{each.id}-{name}",
                marks=[*each.marks, *[pytest.mark.quick] * (name == "explicit" and is_full)],
            )
            for each in KERNELS
            for is_full in [each.values[0] in THOROUGH and "triton" in each.values]
            for name in names
            if is_full or name in QUICK
        ],
    )


@cases(LAYOUTS)
def test_only_weight_gradients_cross_devices(subject, backend, name):
    mesh, function, args, expected = prepare(subject, backend, name)
    with jax.set_mesh(mesh):
        forward = jax.jit(function).lower(*args).compile()
        backward = jax.jit(grad(function)).lower(*args).compile()
    assert launches(forward, backend) == 1
    assert launches(backward, backend) >= 2
    assert not re.findall(COLLECTIVES, forward.as_text())
    assert set(re.findall(COLLECTIVES, backward.as_text())) <= {"all-reduce"}
    # Mosaic's interpreter runs JAX itself, which cannot start while four devices wait for it.
    if ON_GPU or backend != "mosaic":
        assert_close(backward(*args), expected(), subject.tolerance)


@pytest.mark.uninterpreted
@cases(["explicit"])
def test_kernels_are_in_the_cuda_program(subject, backend, name):
    mesh, function, args, _ = prepare(subject, backend, name)
    with jax.set_mesh(mesh):
        assert lowered_kernels(lower_for_cuda(grad(function), *args), backend) >= 2


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
@pytest.mark.parametrize(("subject", "backend"), TRITON_KERNELS)
def test_with_no_mesh_set(subject, backend, axis_type):
    mesh, args = make_mesh(axis_type), subject.arrays()
    placed = jax.device_put(args, (NamedSharding(mesh, P("d")), NamedSharding(mesh, P())))
    actual = subject.function(*placed, backend)
    assert_close(actual, subject.function(*args, "reference"), subject.tolerance)
    assert actual.sharding.is_equivalent_to(NamedSharding(mesh, P("d")), actual.ndim)


@pytest.mark.parametrize(("subject", "backend"), TRITON_KERNELS[:5])
def test_split_weights_are_gathered(subject, backend):
    mesh, args = make_mesh(AUTO, AUTO), subject.arrays()
    placed = jax.device_put(args, (NamedSharding(mesh, P("d")), NamedSharding(mesh, P("m"))))
    function = jax.jit(grad(lambda *args: subject.function(*args, backend)))
    expected = grad(lambda *args: subject.function(*args, "reference"))(*args)
    assert_close(function(*placed), expected, subject.tolerance)


def assert_holds_six_kernels_and_only_sums(calls, targets):
    assert sum(map(calls.count, targets)) == 6
    assert {each for each in calls if each.startswith("all-")} == {"all-reduce"}


@pytest.mark.skipif(ON_GPU, reason="needs four devices")
@pytest.mark.parametrize("kind", four_devices.KINDS)
def test_a_training_step_on_four_devices(kind, any_gpu):
    assert_holds_six_kernels_and_only_sums(four_devices.calls(kind), [host.TARGET])


@pytest.mark.gpu
def test_a_training_step_on_four_mock_gpus():
    settings = {"XLA_FLAGS": "--xla_gpu_shard_autotuning=false", "CUDA_VISIBLE_DEVICES": "0"}
    printed = output_of(sys.executable, "-m", "tests.four_devices", **settings)
    found = json.loads(printed.splitlines()[-1])
    for kind in four_devices.KINDS:
        assert_holds_six_kernels_and_only_sums(found[kind], TARGETS.values())
