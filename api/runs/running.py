"""A run from start to end. Each check has its own seed, so what it finds does not depend on where it runs."""

from __future__ import annotations

import os
import sys
import uuid
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack

from opsem.differential.checker import Checker
from opsem.differential.running.isolation import Runner
from opsem.runs import pools
from opsem.runs.results import Journal, Result
from opsem.runs.software import digest, software, users_files


class Run:
    def __init__(self, make: Callable[[Runner], list[Checker]], runner: Runner, libraries: Sequence[str]) -> None:
        """`make` can be pickled, and gives the same checks in every process."""
        before = set(sys.modules)
        self.checkers = make(runner)
        self.names = [f"{checker.op.name} {' '.join(checker.settings.dtypes)}" for checker in self.checkers]
        if len(libraries) > 1:
            self.names = [f"{each.report.kernel} {name}" for each, name in zip(self.checkers, self.names, strict=True)]
        self.job = pools.Job(uuid.uuid4().hex, make, libraries, os.getcwd(), users_files(sys.modules.keys() - before))
        self.done: dict[int, Result] = {}

    def results(self) -> list[Result]:
        """In the order of the checks. Those that have not ended count as interrupted."""
        for number, checker in enumerate(self.checkers):
            if number not in self.done:
                checker.report.interrupted = True
                self.done[number] = Result.of(checker.report, checker.settings.dtypes)
        return [result for _, result in sorted(self.done.items())]

    def steps(
        self, jobs: int, scheduler: str | None, request: object | None, is_fresh: bool
    ) -> Generator[int, None, None]:
        """Fill `done`, and yield the number of each check as it ends.

        `request` is everything that the user asked for. With None, no result is stored or reused.
        """
        is_many = len(self.checkers) > 1
        journal = Journal(digest(request, self.names)) if is_many and request is not None else None
        with ExitStack() as stack:
            pool, stamps = None, []
            if scheduler or (jobs > 1 and is_many):
                pool = stack.enter_context(
                    pools.cluster(self.job, scheduler) if scheduler else pools.local(self.job, jobs)
                )
                stamps = [each.stamp for each in pool.software]
            elif journal:
                stamps = [software(self.job.libraries).stamp]
            if journal and is_fresh:
                journal.remove()
            self.done |= journal.stored(stamps) if journal else {}
            yield from sorted(self.done)
            left = {number: name for number, name in enumerate(self.names) if number not in self.done}
            there = ((done.number, done.result, done.software.stamp) for done in pool.each(left)) if pool else None
            for number, result, stamp in there or ((k, self._here(k), "".join(stamps)) for k in left):
                self.done[number] = result
                if journal:
                    journal.add(number, stamp, result)
                yield number
        if journal:
            journal.remove()

    def _here(self, number: int) -> Result:
        return Result.of(self.checkers[number].run(), self.checkers[number].settings.dtypes)
