"""A `pure_callback` that also works inside `custom_partitioning`.

Callbacks registered while XLA partitions a program are lost, so all jobs share callback 0.
"""

import threading

import jax
import jax.numpy as jnp
import numpy as np

TARGET = "xla_ffi_python_cpu_callback"
_jobs = []
_one_at_a_time = threading.Lock()  # both interpreters keep global state


def call(job, result_types, *arrays, aliases=None):
    _jobs.append(job)
    aliases = {1 + operand: result for operand, result in (aliases or {}).items()}
    run = jax.ffi.ffi_call(TARGET, result_types, input_output_aliases=aliases)
    return run(jnp.int32(len(_jobs) - 1), *arrays, index=np.uint64(0))


def poisoned(kind):
    """An array in which what no kernel wrote stands out."""
    value = np.nan if jnp.issubdtype(kind.dtype, jnp.floating) else 77
    return np.full(kind.shape, value, kind.dtype)


def dispatch(job, *arrays):
    with _one_at_a_time:
        results = _jobs[int(job)](*(np.array(each, order="C") for each in arrays))
        return tuple(map(np.asarray, results))
