"""A process that compiles the cases it is given, keeps them, and times each when asked."""

import contextlib
import faulthandler
import os
import sys
import traceback
from collections.abc import Iterator
from importlib import machinery, metadata
from multiprocessing.connection import Connection
from typing import Any

import jax

from . import catalogue, errors, measure
from .results import Failure, Row, Settings


class Bench:
    """Its public methods are the requests that a worker answers. Cases go by title."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._cases = {case.title: case for case in catalogue.cases(settings.small)}
        self._prepared: dict[str, measure.Prepared] = {}
        self._rows: dict[str, Row] = {}

    def compile(self, title: str) -> None:
        with without_torch():
            self._prepared[title] = measure.prepare(self._cases[title], self._settings)

    def warm_up(self) -> str:
        for each in self._prepared.values():
            measure.warm_up(each.case, self._settings)
        return machine()

    def time(self, title: str) -> Row:
        self._rows[title] = measure.measure(self._prepared[title], self._settings)
        return self._rows[title]

    def time_risky(self, title: str) -> Row:
        return measure.measure_risky(self._prepared[title], self._settings, self._rows[title])


def serve(connection: Connection, settings: Settings) -> None:
    faulthandler.enable()
    # Loops are stored beside that cache, and a forced kernel must neither read nor leave a verdict.
    jax.config.update("jax_enable_compilation_cache", False)
    bench = Bench(settings)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            request, *args = connection.recv()
            try:
                answer = getattr(bench, request)(*args)
            except Exception as error:
                traceback.print_exc(limit=-6)
                answer = Failure(errors.summary(error))
            connection.send(answer)
    os._exit(0)  # tearing down CUDA's libraries one by one takes seconds


class _FinderWithoutTorch(machinery.PathFinder):
    @classmethod
    def find_spec(cls, name: str, *args: Any, **options: Any) -> machinery.ModuleSpec | None:
        return None if name == "torch" else super().find_spec(name, *args, **options)


@contextlib.contextmanager
def without_torch() -> Iterator[None]:
    """Triton imports PyTorch if it finds it, which would add seconds to a first call."""
    finder = _FinderWithoutTorch
    sys.meta_path[sys.meta_path.index(machinery.PathFinder)] = finder
    try:
        yield
    finally:
        sys.meta_path[sys.meta_path.index(finder)] = machinery.PathFinder


def machine() -> str:
    parts = []
    for name in "jax", "triton", "torch":
        with contextlib.suppress(metadata.PackageNotFoundError):
            parts.append(f"{name} {metadata.version(name)}")
    if (torch := sys.modules.get("torch")) and (version := torch.backends.cudnn.version()):
        parts.append(f"cuDNN {version // 10000}.{version // 100 % 100}")
    return f"{jax.devices()[0].device_kind} ({', '.join(parts)})"
