"""Where kernels run: in this process, or in a worker whose crash or hang is only a finding."""

import faulthandler
import pickle
import re
import sys
import tempfile
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from opsem.differential.cases import Flaw
from opsem.differential.errors import Unloadable, UsageError
from opsem.differential.running.blame import at_line
from opsem.differential.running.harness import Harness, Request
from opsem.differential.running.libraries import flattened
from opsem.differential.running.outcomes import Outcome
from opsem.differential.running.pickling import pickled
from opsem.differential.running.processes import Child, ending

type Jobs[T] = Iterator[tuple[T, Request]]

_MOST_CALLS, _MOST_ENTRIES = 96, 1 << 19
"""In one batch."""
_NO_SPINNING = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_THREAD_TIMEOUT": "4"}
"""A kernel keeps its threads, but they must not spin on the core that is judging its results."""
_HEADER = 16
"""The worker's log starts with the number of the call that it is in. What faulthandler writes follows."""
_COMPILERS = re.compile(
    r"triton.(compiler|backends|runtime.(autotuner|build))|_inductor|_dynamo.convert|cpp_extension|jax._src.compiler|numba.core"
)
"""A call that is in one of these files has not hung."""
_GRACE, _LEAST_GRACE, _COMPILER_GRACE = 4, 10.0, 3600.0
"""A call that seems to hang is made again, with 4 times as long, at least 10 s, and an hour if it was compiling."""


class Runner:
    """Runs a kernel here."""

    is_isolated = False
    is_lost = False
    """Whether the kernel has cost this process its device."""
    has_answered = False
    """Whether another process has been asked something, and so may have loaded files."""

    def use(self, harness: Harness, timeout: float) -> None:
        self.harness, self.timeout = harness, timeout
        harness.prepare()

    def ask[T](self, function: Callable[..., T], *args: Any) -> T:
        """Call a function where the kernel runs."""
        return function(*args)

    def begin(self, function: Callable[..., Any], *args: Any) -> None:
        """Start on what a later question will need, if that can be done meanwhile. An error waits for the question."""

    def one(self, request: Request) -> Outcome:
        outcome = self.harness(request)
        self.is_lost |= outcome.is_fatal
        return outcome

    def each[T](self, jobs: Jobs[T], is_wanted: Callable[[T], bool], seconds: float) -> Iterator[tuple[T, Outcome]]:
        """At most about `seconds` of calls are made before their outcomes are asked for."""
        return ((job, self.one(request)) for job, request in jobs if is_wanted(job))

    def close(self) -> None:
        pass


class Worker(Runner):
    """Runs a kernel in another process, a batch of calls at a time, while this one judges the batch before."""

    is_isolated = True

    def __init__(self) -> None:
        self._running: Future[list[Outcome]] | None = None
        self._finished: dict[Future[list[Outcome]], dict[int, Outcome]] = {}
        self._folder = tempfile.TemporaryDirectory(prefix="opsem-worker-", ignore_cleanup_errors=True)
        self._log = Path(self._folder.name, "log")
        self._log.touch()
        self._child = Child(partial(_prepare, str(self._log)), _NO_SPINNING)
        self._has_died = self._has_hung = False
        self.slowest = 0.0

    def use(self, harness: Harness, timeout: float) -> None:
        self._wait()
        self._finished.clear()
        self.timeout, self.slowest, self._has_hung = timeout, 0.0, False
        self._harness = _sent(harness)
        self.ask(_load, self._harness)

    def ask[T](self, function: Callable[..., T], *args: Any) -> T:
        self._wait()
        try:
            answer: T = self._child.submit(_answer, _sent((function, args))).result()
        except BrokenExecutor as error:
            self._child.shutdown()
            raise Unloadable(f"the kernel's process ended while it was loading: {ending(error) or error}") from None
        except UsageError as error:
            raise error from None  # without the worker's traceback
        self.has_answered = True
        return answer

    def begin(self, function: Callable[..., Any], *args: Any) -> None:
        self._child.submit(_quietly, _sent((function, args)))

    def _submitted(self, requests: list[Request], timeout: float) -> Future[list[Outcome]]:
        with self._log.open("r+b") as log:
            log.write(b"-1".ljust(_HEADER))
            log.truncate()
        return self._child.submit(_work, self._harness, requests, timeout, self.slowest)

    def _start(self, requests: list[Request]) -> Future[list[Outcome]]:
        self._wait()
        self._requests, self._has_died = requests, False
        self._running = self._submitted(requests, self.timeout)
        return self._running

    def _awaited(self, running: Future[list[Outcome]]) -> list[Outcome]:
        """A signal from outside says nothing about the kernel, unless the same calls meet it again."""
        try:
            return running.result()
        except BrokenExecutor as error:
            if not ending(error).startswith(("SIGKILL", "SIGTERM")):
                raise
            print(f"opsem: the kernel's process was ended by {ending(error)}, so its calls run again", file=sys.stderr)
            return self._submitted(self._requests, self.timeout).result()

    def _wait(self) -> None:
        """Until the worker is idle. If it dies, the call that it was in has that for its outcome."""
        running, self._running = self._running, None
        if running is None:
            return
        try:
            self._finished[running] = outcomes = dict(enumerate(self._awaited(running)))
        except BrokenExecutor as error:
            self._child.shutdown()
            self._has_died = True
            log = self._log.read_text(errors="replace")
            if (number := int(log[:_HEADER])) < 0:
                raise UsageError(f"isolate: the worker process died before it called the kernel: {error}") from None
            outcome = Outcome(flaw=_death(log[_HEADER:], ending(error)))
            if outcome.flaw and outcome.flaw.kind == "hang" and not self._has_hung:
                outcome = self._after_compiling(self._requests[number], log) or outcome
            self._finished[running] = outcomes = {number: outcome}
        self.slowest = max([self.slowest, *[outcome.seconds for outcome in outcomes.values()]])
        if any(outcome.is_fatal for outcome in outcomes.values()):
            self._child.shutdown()
            self._has_died = True

    def _after_compiling(self, request: Request, log: str) -> Outcome | None:
        """The outcome of a call that seemed to hang, if it ends after all and is quick the next time."""
        grace = _COMPILER_GRACE if _COMPILERS.search(log) else max(_GRACE * self.timeout, _LEAST_GRACE)
        try:
            outcomes = self._submitted([request] * 3, grace).result()
        except BrokenExecutor:
            self._child.shutdown()
            outcomes = []
        self._has_hung = not outcomes or outcomes[-1].seconds > self.timeout
        return None if self._has_hung else outcomes[0]

    def _outcomes(self, running: Future[list[Outcome]]) -> dict[int, Outcome]:
        self._wait()
        return self._finished.pop(running)

    def one(self, request: Request) -> Outcome:
        return self._outcomes(self._start([request]))[0]

    def each[T](self, jobs: Jobs[T], is_wanted: Callable[[T], bool], seconds: float) -> Iterator[tuple[T, Outcome]]:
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
            most = min(2 * most, _MOST_CALLS, 1 + int(seconds / (self.slowest + 1e-9)))
            yield from ((judged[k][0], outcome) for k, outcome in outcomes.items())

    def close(self) -> None:
        self._child.shutdown()
        self._running = None
        self._folder.cleanup()


def _sent(thing: Any) -> bytes:
    try:
        return pickled(thing)
    except Exception as error:
        raise UsageError(f"isolate: the kernel cannot be sent to a worker process: {error}") from None


def _death(log: str, code: str) -> Flaw:
    frames = re.findall(r'File "(.+)", line (\d+)', log.rpartition("(most recent call first)")[2])
    where = at_line([(file, int(line)) for file, line in reversed(frames)])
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


def _received(sent: bytes) -> Any:
    try:
        return pickle.loads(sent)
    except UsageError:
        raise
    except Exception as error:
        raise Unloadable(f"isolate: the worker process cannot load the kernel: {error}") from None


def _answer(sent: bytes) -> Any:
    function, args = _received(sent)
    return function(*args)


def _quietly(sent: bytes) -> None:
    with suppress(Exception):
        _answer(sent)


@lru_cache(maxsize=1)
def _loaded(sent: bytes) -> Harness:
    harness: Harness = _received(sent)
    harness.prepare()
    return harness


def _load(sent: bytes) -> None:
    _loaded(sent)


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
        if outcomes[-1].is_fatal:
            break
    faulthandler.cancel_dump_traceback_later()
    return outcomes
