"""A stand-in for the benchmark's worker. It is apart so that its processes need not import JAX."""

import os

from perf.results import Row


def serve(requests, connection, settings):
    while True:
        request, *titles = connection.recv()
        name = "".join(titles).removeprefix("table ")
        if name:
            requests.append(f"{request} {name}")
        if name == "crashes":
            os._exit(1)
        connection.send(Row("table", name, None, correct=True) if request == "time" else "a GPU")
