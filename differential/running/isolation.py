"""Where kernels run: in this process, or in a worker whose crash or hang is only a finding."""

from __future__ import annotations

import faulthandler
import os
import pickle
import re
import sys
import tempfile
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future
from functools import lru_cache, partial
from typing import IO, TypeVar

import numpy as np

from opsem.differential.cases import Flaw
from opsem.differential.errors import UsageError
from opsem.differential.running.harness import Harness, Outcome, Request
from opsem.differential.running.libraries import flattened, library_named
from opsem.differential.running.pickling import pickled
from opsem.differential.running.processes import Child, ending

T = TypeVar("T")
Jobs = Iterator[tuple[T, Request]]

_MOST_CALLS, _MOST_ENTRIES = 96, 1 << 19
"""In one batch."""
_NO_SPINNING = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_THREAD_TIMEOUT": "4"}
"""A kernel keeps its threads, but they must not spin on the core that is judging its results."""
_HEADER = 16
"""The worker's log starts with the number of the call that it is in. What faulthandler writes follows."""


class Runner:
    """Runs a kernel here."""

    def use(self, harness: Harness, timeout: float) -> None:
        self.harness, self.timeout = harness, timeout
        library_named(harness.library, harness.device)

    def one(self, request: Request) -> Outcome:
        return self.harness(request)

    def each(self, jobs: Jobs[T], is_wanted: Callable[[T], bool]) -> Iterator[tuple[T, Outcome]]:
        return ((job, self.one(request)) for job, request in jobs if is_wanted(job))

    def close(self) -> None:
        pass


class Worker(Runner):
    """Runs a kernel in another process, a batch of calls at a time, while this one judges the batch before."""

    def __init__(self) -> None:
        self._running: Future[list[Outcome]] | None = None
        self._finished: dict[Future[list[Outcome]], dict[int, Outcome]] = {}
        self._log = tempfile.NamedTemporaryFile(prefix="opsem-worker-")  # noqa: SIM115
        self._child = Child(partial(_prepare, self._log.name), _NO_SPINNING)
        self._has_died = False
        self.slowest = 0.0

    def use(self, harness: Harness, timeout: float) -> None:
        self._wait()
        self._finished.clear()
        self.timeout, self.slowest = timeout, 0.0
        try:
            self._harness = pickled(harness)
        except Exception as error:
            raise UsageError(f"isolate: the kernel cannot be sent to a worker process: {error}") from None

    def _submitted(self) -> Future[list[Outcome]]:
        os.pwrite(self._log.fileno(), b"-1".ljust(_HEADER), 0)
        self._log.truncate(_HEADER)
        return self._child.submit(_work, self._harness, self._requests, self.timeout, self.slowest)

    def _start(self, requests: list[Request]) -> Future[list[Outcome]]:
        self._wait()
        self._requests, self._has_died = requests, False
        self._running = self._submitted()
        return self._running

    def _awaited(self, running: Future[list[Outcome]]) -> list[Outcome]:
        """A signal from outside says nothing about the kernel, unless the same calls meet it again."""
        try:
            return running.result()
        except BrokenExecutor as error:
            if not ending(error).startswith(("SIGKILL", "SIGTERM")):
                raise
            print(f"opsem: the kernel's process was ended by {ending(error)}, so its calls run again", file=sys.stderr)
            return self._submitted().result()

    def _wait(self) -> None:
        """Until the worker is idle. If it dies, the call that it was in has that for its outcome."""
        running, self._running = self._running, None
        if running is None:
            return
        try:
            self._finished[running] = outcomes = dict(enumerate(self._awaited(running)))
            self.slowest = max([self.slowest, *[outcome.seconds for outcome in outcomes.values()]])
        except BrokenExecutor as error:
            self._child.shutdown()
            self._has_died = True
            log = os.pread(self._log.fileno(), 1 << 16, 0).decode(errors="replace")
            if int(log[:_HEADER]) < 0:
                raise UsageError(f"isolate: the worker process died before it called the kernel: {error}") from None
            self._finished[running] = {int(log[:_HEADER]): Outcome(flaw=_death(log[_HEADER:], ending(error)))}

    def _outcomes(self, running: Future[list[Outcome]]) -> dict[int, Outcome]:
        self._wait()
        return self._finished.pop(running)

    def one(self, request: Request) -> Outcome:
        return self._outcomes(self._start([request]))[0]

    def each(self, jobs: Jobs[T], is_wanted: Callable[[T], bool]) -> Iterator[tuple[T, Outcome]]:
        again: deque[tuple[T, Request]] = deque()

        def taken(most: int) -> list[tuple[T, Request]]:
            batch: list[tuple[T, Request]] = []
            entries = 0
            while len(batch) < most and entries < _MOST_ENTRIES:
                if (job := again.popleft() if again else next(jobs, None)) is None:
                    break
                if is_wanted(job[0]):
                    batch.append(job)
                    entries += sum(np.size(value) for value in flattened([*job[1].arguments.values()]))
            return batch

        sent: list[tuple[T, Request]] = []
        running: Future[list[Outcome]] | None = None
        most = 4
        while (batch := taken(most)) or sent:
            judged, outcomes = sent, self._outcomes(running) if running else {}
            if len(outcomes) < len(judged) or (self._has_died and judged):
                # The worker died. What it had done goes round again, once the finding is known.
                again.extendleft(reversed([*[job for k, job in enumerate(judged) if k not in outcomes], *batch]))
                batch = []
            sent, running = batch, self._start([request for _, request in batch]) if batch else None
            most = min(2 * most, _MOST_CALLS, 1 + int(1 / (self.slowest + 1e-9)))  # a second's work at most
            yield from ((judged[k][0], outcome) for k, outcome in outcomes.items())

    def close(self) -> None:
        self._child.shutdown()
        self._running = None
        self._log.close()


def _death(log: str, code: str) -> Flaw:
    frames = re.findall(r'File "(.+)", line (\d+)', log.rpartition("(most recent call first)")[2])
    ours = os.path.dirname(os.path.realpath(__file__))
    theirs = [frame for frame in frames[:1] if not os.path.realpath(frame[0]).startswith(ours)]
    where = "".join(f" (at {file}:{line})" for file, line in theirs)
    if waited := re.match(r"Timeout \((\d+):(\d+):([\d.]+)\)", log):
        hours, minutes, seconds = map(float, waited.groups())
        return Flaw("hang", f"no result after {3600 * hours + 60 * minutes + seconds:.3g} s{where}")
    return Flaw("crash", f"the process died{f' with {code}' if code else ''}{where}")


_log: IO[bytes]


def _prepare(path: str) -> None:
    global _log
    _log = open(path, "r+b", buffering=0)  # noqa: SIM115
    faulthandler.enable(_log, all_threads=False)
    np.seterr(all="ignore")
    warnings.simplefilter("ignore")


@lru_cache(maxsize=1)
def _loaded(sent: bytes) -> Harness:
    try:
        harness: Harness = pickle.loads(sent)
    except Exception as error:
        raise UsageError(f"isolate: the worker process cannot load the kernel: {error}") from None
    library_named(harness.library, harness.device)
    return harness


def _work(sent: bytes, requests: list[Request], timeout: float, slowest: float) -> list[Outcome]:
    harness, outcomes, armed = _loaded(sent), [], -timeout
    for number, request in enumerate(requests):
        _log.seek(0)
        _log.write(str(number).encode().ljust(_HEADER))
        if time.monotonic() - armed > timeout / 50:  # arming starts a thread, which costs more than a small call
            # A slow kernel gets longer. This watchdog needs no interpreter, so it also ends a loop in C.
            faulthandler.dump_traceback_later(timeout + 20 * slowest, file=_log, exit=True)
            armed = time.monotonic()
        outcomes.append(harness(request))
        slowest = max(slowest, outcomes[-1].seconds)
    faulthandler.cancel_dump_traceback_later()
    return outcomes
