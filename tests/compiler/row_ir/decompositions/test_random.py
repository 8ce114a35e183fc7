"""Decompositions of keys, random bits and distributions."""

import jax
import numpy as np
import pytest
from jax._src.random import philox2x32, philox4x32, prng, threefry4x32

from pallas_ops._compiler.row_ir.decompositions import join, part_dtypes, separate
from tests.compiler.row_ir.decompositions.support import (
    ROWS,
    check,
    evaluate,
    integers,
    normal,
    rearrangements,
)


@pytest.mark.quick
def test_arrays_of_keys():
    keys = jax.random.split(jax.random.key(0), (ROWS, 4))
    check(rearrangements, keys, np.array([2, 0, 9]))
    assert (join(separate(keys), keys.dtype) == keys).all()
    other = jax.random.key(0, impl="rbg")
    assert part_dtypes(other.dtype) == (other.dtype,)


@pytest.mark.quick
@pytest.mark.parametrize("partitionable", [True, False])
def test_random_bits(partitionable, x64):
    def draws(key, seed):
        return {
            "bits": [jax.random.bits(key, (3, 3), f"uint{bits}") for bits in (8, 16, 32, 64)],
            "scalar": jax.random.bits(key, (), np.uint32),
            "split": jax.random.key_data(jax.random.split(jax.random.clone(key), (3, 1))),
            "fold_in": jax.random.fold_in(jax.random.key_data(key), seed),
            "seed": [jax.random.key(seed.astype(dtype)) for dtype in ("int8", "int32", "int64")],
        }

    def function(keys, seeds, key):
        return jax.vmap(draws)(keys, seeds), jax.random.bits(key, (ROWS, 2), np.uint32)

    with jax.threefry_partitionable(partitionable):
        key = jax.random.key(1)
        check(function, jax.random.split(key, ROWS), integers(ROWS, dtype=np.int64), key)


@pytest.mark.skipif(not hasattr(prng, "raw_bits"), reason="came with JAX 0.12")
@pytest.mark.quick
@pytest.mark.parametrize("partitionable", [True, False])
def test_several_streams_of_bits(partitionable, x64):
    def function(key):
        draws = [prng.random_bits(key, bits, (3,), count) for bits, count in [(8, 2), (64, 2)]]
        return draws, prng.raw_bits(key, (2, 3))

    with jax.threefry_partitionable(partitionable):
        check(function, jax.random.key(0))


def test_philox_and_threefry4x32_hashes():
    def function(*words):
        return [
            philox2x32.philox2x32_p.bind(*words[:3]),
            philox4x32.philox4x32_p.bind(*words[:6]),
            threefry4x32.threefry4x32_p.bind(*words),
        ]

    check(function, *integers(8, ROWS, dtype=np.uint32))


def test_the_layout_of_bits_is_the_one_at_trace_time():
    key = jax.random.key(0)
    with jax.threefry_partitionable(False):
        jaxpr, wanted = jax.make_jaxpr(jax.random.split)(key), jax.random.split(key)
    (parts,) = jax.jit(lambda key: evaluate(jaxpr, [separate(key)]))(key)
    assert (join(parts, key.dtype) == wanted).all()


@pytest.mark.quick
def test_distributions():
    def function(key, logits):
        return [
            jax.random.normal(key, (ROWS, 2)),
            jax.random.categorical(key, logits),
            jax.random.randint(key, (ROWS,), 0, 10),
            jax.random.permutation(key, 4),
        ]

    check(function, jax.random.key(0), normal(ROWS, 5), rtol=1e-5)
