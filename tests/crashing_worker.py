"""Stand-ins for the benchmark's worker. They are apart so that their processes import no JAX."""

import os

from perf.results import Failure, Row

ERRORS = {
    "crowded by torch": "OutOfMemoryError: CUDA out of memory. Tried to allocate 512.00 MiB.",
    "crowded by jax": "JaxRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate",
    "too large": "OutOfMemoryError: CUDA out of memory.",
    "broken": "ValueError: no such backend",
}


def serve_on_a_full_gpu(tries, connection, settings):
    while True:
        request, *titles = connection.recv()
        name = "".join(titles).removeprefix("table ")
        answer = Row("table", name, None, correct=True) if request == "time" else "a GPU"
        if name in ERRORS and request == ("compile" if "jax" in name else "time"):
            tries[name] += 1
            if tries[name] == 1 or not name.startswith("crowded"):
                answer = Failure(ERRORS[name])
        connection.send(answer)


def serve(requests, connection, settings):
    while True:
        request, *titles = connection.recv()
        name = "".join(titles).removeprefix("table ")
        if name:
            requests.append(f"{request} {name}")
        if name == "crashes" or request == "time_risky":
            os._exit(1)
        connection.send(Row("table", name, None, correct=True) if request == "time" else "a GPU")
