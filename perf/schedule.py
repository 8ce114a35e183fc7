"""Has workers compile side by side, and then time one case at a time while the others sleep."""

import multiprocessing
import time
from collections import deque
from collections.abc import Iterator, Sequence
from multiprocessing.connection import wait
from typing import Any

from .case import Case
from .results import Failure, Row, Run, Settings
from .worker import serve


class _Worker:
    def __init__(self, settings: Settings) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, settings), daemon=True)
        self.process.start()
        theirs.close()
        self.settings = settings
        self.patience = self.deadline = 0.0
        self.cases: list[Case] = []  # compiled, and not yet timed

    def ask(self, *request: str) -> None:
        # Every other worker waits while one is timed, so a hang there costs far more.
        self.patience = self.settings.patience / (3 if request[0].startswith("time") else 1)
        self.deadline = time.monotonic() + self.patience
        try:
            self.connection.send(request)
        except OSError:  # it has died, which `answer` reports
            self.deadline = 0.0

    def answer(self) -> Any:
        try:
            if self.connection.poll(max(0, self.deadline - time.monotonic())):
                return self.connection.recv()
            reason = f"no answer in {self.patience:g} s"
        except (EOFError, OSError):
            self.process.join(5)
            reason = f"its worker died with exit code {self.process.exitcode}"
        self.stop()
        return Failure(reason)

    def stop(self) -> None:
        """Returns once its share of the GPU's memory is free."""
        self.process.kill()
        self.process.join()


def rows(cases: Sequence[Case], run: Run) -> Iterator[Row]:
    """Yields a row for each case as it finishes or fails, and again if it gains more figures.

    Also names the machine in `run`.
    """
    by_title = {case.title: case for case in cases}
    crowded_out = []
    for row in _rounds(cases, run, run.settings.jobs):
        # A sleeping worker keeps its GPU memory, so the lack may not be this case's fault.
        if run.settings.jobs > 1 and "out of memory" in row.failure.lower():
            crowded_out.append(by_title[row.title])
        else:
            yield row
    yield from _rounds(crowded_out, run, jobs=1)


def _rounds(cases: Sequence[Case], run: Run, jobs: int) -> Iterator[Row]:
    # Those that take longest to compile start first. Of the unranked, those are the gradients.
    waiting = deque(sorted(cases, key=lambda case: (-case.compile_rank, "+grad" not in case.name)))
    while waiting:
        workers = [_Worker(run.settings) for _ in range(min(jobs, len(waiting)))]
        try:
            yield from _compile(workers, waiting, run.settings)
            _warm_up(workers, run)
            for worker in workers:
                yield from _time(worker, waiting)
        finally:
            for worker in workers:
                worker.stop()


def _compile(workers: list[_Worker], waiting: deque[Case], settings: Settings) -> Iterator[Row]:
    """Starts cases for one round only, so that a run which is cut off has timed some."""
    busy: dict[_Worker, Case] = {}
    start, is_open = time.monotonic(), True
    while busy or (waiting and is_open):
        for worker in workers:
            if waiting and is_open and worker not in busy:
                busy[worker] = waiting.popleft()
                worker.ask("compile", busy[worker].title)
        first = min(busy, key=lambda worker: worker.deadline)
        ready = wait([each.connection for each in busy], max(0, first.deadline - time.monotonic()))
        worker = next((each for each in busy if each.connection in ready), first)
        case, answer = busy.pop(worker), worker.answer()
        if isinstance(answer, Failure):
            yield _failed(case, answer)
        else:
            worker.cases.append(case)
        is_open = time.monotonic() - start < settings.round_seconds
        if not worker.process.is_alive():
            waiting.extendleft(reversed(worker.cases))
            workers.remove(worker)
            if waiting and is_open:
                workers.append(_Worker(settings))
    count = sum(len(worker.cases) for worker in workers)
    print(f"compiled {count} cases in {time.monotonic() - start:.0f} s", flush=True)


def _warm_up(workers: Sequence[_Worker], run: Run) -> None:
    for worker in workers:
        worker.ask("warm_up")
    machines = [each for worker in workers if isinstance(each := worker.answer(), str)]
    run.machine = max([run.machine, *machines], key=len)  # only some have loaded cuDNN


def _time(worker: _Worker, waiting: deque[Case]) -> Iterator[Row]:
    timed, is_suspect = [], False
    while worker.cases:
        case = worker.cases.pop(0)
        worker.ask("time", case.title)
        answer = worker.answer()
        if not isinstance(answer, Failure):
            timed.append((case, answer))
            yield answer
        elif is_suspect:
            # A CUDA error spoils its process for good, so the other cases need a new one.
            waiting.extendleft(reversed([case, *worker.cases]))
            break
        else:
            is_suspect = True
            yield _failed(case, answer)
    for case, row in timed:
        if case.alternatives:
            worker.ask("time_risky", case.title)
            if isinstance(answer := worker.answer(), Failure):
                print(f"{case.title}: its alternatives failed, {answer.reason}", flush=True)
            elif answer.microseconds != row.microseconds:
                yield answer
    worker.stop()


def _failed(case: Case, failure: Failure) -> Row:
    return Row(case.table, case.name, case.target, failure=failure.reason)
