"""Checks on other processes or machines. Threads and a Dask cluster are both an `Executor`, given the same task."""

import contextlib
import logging
import pickle
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from opsem.differential import UsageError
from opsem.differential.running.libraries import imported
from opsem.differential.runs.hosts import Done, Job, Lost, begin, end, task
from opsem.differential.runs.results import note
from opsem.differential.runs.software import Software, software

_TRIES = 4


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
                note(f"the check of {names[number]} lost its worker, so it runs again")
                submit(number)
                continue
            theirs, wanted = done.software.versions, self.software[0].versions
            _require_alike("a worker that joined later", theirs, "the others", wanted)
            for file, data in done.files.items():
                _bring_home(file, data)
            left -= 1
            yield done


def _bring_home(file: Path, data: bytes) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)
    except OSError as error:
        note(f"{file} is only on the worker, as it cannot be written here: {error.strerror}")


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
    logging.getLogger("distributed.client").setLevel(logging.CRITICAL)  # it logs tracebacks when the scheduler goes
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
            note(f"waiting for a worker: start one with `dask worker {address}`")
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
