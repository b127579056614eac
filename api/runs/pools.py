"""Checks on other processes or machines. Threads and a Dask cluster are both an `Executor`, given the same task.

The task hands its check to a child process, as a check needs an interpreter to itself and must see today's files.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

from opsem.differential import UsageError
from opsem.differential.checker import Checker
from opsem.differential.running.isolation import Runner, Worker
from opsem.differential.running.libraries import imported
from opsem.differential.running.processes import Child, ending
from opsem.runs.results import Result
from opsem.runs.software import Software, software, users_files

_TRIES = 4
_IDLE = 60.0
"""After these seconds a child leaves, as the run that it served may have been killed."""


@dataclass(frozen=True)
class Job:
    """All that another machine needs to make the same checks."""

    token: str
    make: Callable[[Runner], list[Checker]]
    libraries: Sequence[str]
    folder: str
    files: Mapping[str, str]
    """The user's files that `make` imported, by their digests."""


class Done(NamedTuple):
    number: int
    result: Result
    software: Software
    files: Mapping[Path, bytes]
    """The failing cases that were saved."""


@dataclass(frozen=True)
class Pool:
    job: Job
    executor: Executor
    software: Sequence[Software]
    """Of each machine."""
    losses: tuple[type[Exception], ...]
    """The errors that say that a task's worker was killed."""

    def each(self, names: Mapping[int, str]) -> Iterator[Done]:
        """Run the checks with these numbers, and give each as it ends. One whose worker is lost runs again."""
        ended: SimpleQueue[tuple[int, Future[Done]]] = SimpleQueue()
        tries: Counter[int] = Counter()

        def submit(number: int) -> None:
            tries[number] += 1
            future = self.executor.submit(task, self.job.token, pickle.dumps(self.job), number)
            future.add_done_callback(lambda future: ended.put((number, future)))

        for number in names:
            submit(number)
        left = len(names)
        while left:
            number, future = ended.get()
            try:
                done = future.result()
            except CancelledError:
                raise UsageError("--scheduler: the connection was lost. The same command resumes the run") from None
            except self.losses as error:
                if tries[number] == _TRIES:
                    raise UsageError(f"the check of {names[number]} lost its worker {_TRIES} times: {error}") from None
                print(f"opsem: the check of {names[number]} lost its worker, so it runs again", file=sys.stderr)
                submit(number)
                continue
            _require_alike(
                "a worker that joined later", done.software.versions, "the others", self.software[0].versions
            )
            for file, data in done.files.items():
                _bring_home(file, data)
            left -= 1
            yield done


def _bring_home(file: Path, data: bytes) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)
    except OSError as error:
        print(f"opsem: {file} is only on the worker, as it cannot be written here: {error.strerror}", file=sys.stderr)


def _require_alike(who: str, theirs: Mapping[str, str], other: str, wanted: Mapping[str, str]) -> None:
    for name, version in wanted.items():
        if theirs.get(name) != version:
            raise UsageError(f"--scheduler: {name} is {theirs.get(name)} for {who}, but {version} for {other}")


@contextlib.contextmanager
def local(job: Job, jobs: int) -> Iterator[Pool]:
    executor = ThreadPoolExecutor(jobs)
    try:
        yield Pool(job, executor, [begin(job.token, job.libraries)], (Lost,))
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
        end(job.token)


@contextlib.contextmanager
def cluster(job: Job, address: str) -> Iterator[Pool]:
    distributed = imported("distributed", "dask")
    try:
        distributed.comm.get_address_host_port(address)  # a client that is given nonsense takes 20 s to close
        client = distributed.Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise UsageError(
            f"--scheduler: there is none at {address}: {cause}. `dask scheduler` prints its address"
        ) from None
    with client:
        if not client.nthreads():
            print(f"waiting for a worker: start one with `dask worker {address}`", file=sys.stderr)
            client.wait_for_workers(1)
        executor = client.get_executor(pure=False)
        try:
            yield Pool(job, executor, _surveyed(client, job), (Lost, distributed.KilledWorker))
        finally:
            with contextlib.suppress(Exception):  # the cluster may be gone
                executor.shutdown(wait=False)
                client.run(end, job.token, on_error="ignore")


def _surveyed(client: Any, job: Job) -> list[Software]:
    answers = client.run(begin, job.token, job.libraries, on_error="return")
    found = {worker: answer for worker, answer in answers.items() if isinstance(answer, Software)}
    for worker, answer in answers.items():
        if worker not in found and not (found and isinstance(answer, OSError)):  # that is a worker that has just died
            raise UsageError(f"--scheduler: the worker {worker} cannot run opsem, which it needs installed: {answer!r}")
    ours, first = {"opsem": software(()).versions["opsem"]}, next(iter(found))
    for worker, answer in found.items():
        _require_alike(worker, answer.versions, "this command", ours)
        _require_alike(worker, answer.versions, first, found[first].versions)
    return [*found.values()]


class Lost(Exception):
    """The process that ran a check has died."""


class _Crew:
    """The children that serve one run on this machine, one for each thread."""

    def __init__(self, libraries: Sequence[str]) -> None:
        # Dask's workers are daemons, which may have no child lest it outlive them. Ours leave with their parent.
        multiprocessing.current_process().daemon = False
        self.software = software(libraries)
        self.children: dict[int, Child] = {}
        self.scratch = tempfile.TemporaryDirectory(prefix="opsem-run-", ignore_cleanup_errors=True)


_crews: dict[str, _Crew | None] = {}
"""By the run's token. None once it has ended."""
_lock = threading.RLock()


def begin(token: str, libraries: Sequence[str]) -> Software:
    with _lock:
        crew = _crews[token] = _crews[token] if token in _crews else _Crew(libraries)
    if crew is None:
        raise Lost("the run has ended")
    return crew.software


def end(token: str) -> None:
    with _lock:
        crew, _crews[token] = _crews.get(token), None
    if crew:
        for child in crew.children.values():
            child.shutdown()
        crew.scratch.cleanup()


def task(token: str, job: bytes, number: int) -> Done:
    with _lock:
        found, crew = begin(token, pickle.loads(job).libraries), _crews[token]
        assert crew is not None
        child = crew.children.setdefault(threading.get_ident(), Child(partial(_settle, crew.scratch.name), idle=_IDLE))
        running = child.submit(_check, job, number)
    try:
        result, files = running.result()
    except BrokenExecutor as error:
        raise Lost(f"its process ended with {ending(error) or 'no status'}") from None
    return Done(number, result, found, files)


_worker: Worker
_waiting: dict[int, Checker] = {}


def _settle(scratch: str) -> None:
    global _worker
    tempfile.tempdir = scratch  # this process ends by being killed, so its parent clears up
    _worker = Worker()


def _check(pickled: bytes, number: int) -> tuple[Result, dict[Path, bytes]]:
    job: Job = pickle.loads(pickled)
    if number not in _waiting:
        os.chdir(job.folder if os.path.isdir(job.folder) else tempfile.gettempdir())
        checkers = job.make(_worker)
        for key in job.files.keys() - users_files([*sys.modules]).keys() if job.files else ():
            raise UsageError(f"{job.files[key]} is not the same file on {socket.gethostname()}, or has just changed")
        _waiting.update(enumerate(checkers))
    checker = _waiting.pop(number)
    result = Result.of(checker.run(), checker.settings.dtypes)
    return result, {file: file.read_bytes() for folder in result.saved for file in folder.iterdir()}
