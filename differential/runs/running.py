"""A run from start to end. Each check has its own seed, so what it finds does not depend on where it runs."""

import os
import sys
import uuid
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

from opsem.differential.checker import Checker
from opsem.differential.running.isolation import Runner
from opsem.differential.runs import pools
from opsem.differential.runs.hosts import Done, Job
from opsem.differential.runs.results import Journal, Result, note
from opsem.differential.runs.software import THREAD_COUNTS, Software, digest, kernels_files, software, users_files


class Run:
    def __init__(
        self, make: Callable[[Runner], list[Checker]], runner: Runner, libraries: Sequence[str], request: object
    ) -> None:
        """`make` can be pickled, and gives the same checks in every process. `request` is all that it was asked for."""
        before = set(sys.modules)
        self.checkers = make(runner)
        self.names = [f"{checker.op.name} {checker.settings.dtypes[0]}" for checker in self.checkers]
        if len(libraries) > 1:
            self.names = [f"{each.report.kernel} {name}" for each, name in zip(self.checkers, self.names, strict=True)]
        used = sorted({*libraries, *[checker.settings.library for checker in self.checkers]})
        threads = {name: os.environ[name] for name in THREAD_COUNTS if name in os.environ}
        files = users_files(sys.modules.keys() - before) | kernels_files(runner)
        self.job = Job(uuid.uuid4().hex, make, used, os.getcwd(), files, threads)
        self.journal = Journal(digest(request, self.names))
        self.done: dict[int, Result] = {}

    def results(self) -> list[Result]:
        """In the order of the checks. Those that have not ended count as interrupted."""
        for number, checker in enumerate(self.checkers):
            if number not in self.done:
                checker.report.interrupted = True
                self.done[number] = Result.of(checker.report, checker.settings.dtypes[0])
        return [result for _, result in sorted(self.done.items())]

    def steps(self, jobs: int, scheduler: str | None, resumes: bool) -> Generator[int]:
        """Fill `done`, and yield the number of each check as it ends."""
        if len(self.checkers) == 1 and not scheduler:  # there is nothing to split or to store
            self.done[0] = self._here(0)
            yield 0
            return
        with self._pool(jobs, scheduler) as pool:
            machines = pool.software if pool else [software(self.job.libraries)]
            if resumes:
                self.done |= self.journal.resumed([*map(self.job.stamp, machines)])
            elif os.path.isfile(self.journal.path):
                note("starting anew. To go on with the run that was interrupted, press Ctrl-C and add --resume")
            yield from sorted(self.done)
            left = {number: name for number, name in enumerate(self.names) if number not in self.done}
            for done in pool.each(left) if pool else self._each_here(left, machines[0]):
                self.done[done.number] = done.result
                self.journal.add(done.number, self.job.stamp(done.software), done.result)
                yield done.number
        self.journal.remove()

    def _pool(self, jobs: int, scheduler: str | None) -> AbstractContextManager[pools.Pool | None]:
        if scheduler:
            return pools.cluster(self.job, scheduler)
        return pools.local(self.job, jobs) if jobs > 1 else nullcontext()

    def _each_here(self, left: Mapping[int, str], ours: Software) -> Iterator[Done]:
        return (Done(number, self._here(number), ours, {}) for number in left)

    def _here(self, number: int) -> Result:
        return Result.of(self.checkers[number].run(), self.checkers[number].settings.dtypes[0])
