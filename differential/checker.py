"""One check from start to end: follow the schedule, judge each call, and investigate each failure."""

from __future__ import annotations

import contextlib
import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from random import Random
from typing import Any

from opsem.differential.cases import DEATHS, Case, Verdict
from opsem.differential.conventions import autograd, convention
from opsem.differential.dtypes import dtype_named, is_float
from opsem.differential.efforts import EFFORTS
from opsem.differential.errors import UsageError, generated_cases
from opsem.differential.generating.schedule import Schedule, schedules
from opsem.differential.generating.space import Space
from opsem.differential.generating.validation import breaches
from opsem.differential.judging import huge
from opsem.differential.judging.excuses import is_excused
from opsem.differential.judging.expectation import Expectation
from opsem.differential.judging.trials import Trials, expected_cases, is_sound, with_other_values
from opsem.differential.operators import gaps_of
from opsem.differential.reporting.causes import Cause
from opsem.differential.reporting.investigation import investigate
from opsem.differential.reporting.keeping import keep
from opsem.differential.reporting.report import Failure, Report
from opsem.differential.reporting.snippets import name_of
from opsem.differential.running.harness import Outcome
from opsem.differential.running.isolation import Runner, Worker
from opsem.differential.running.libraries import Autograd
from opsem.differential.running.pacing import Pace
from opsem.differential.settings import Settings
from opsem.spec import Operator, SpecError


class Checker:
    """`report` is up to date at every moment, so that an interrupted check can say what it had found."""

    def __init__(
        self,
        op: Operator,
        kernel: Callable[..., Any],
        settings: Settings,
        runner: Runner | None = None,
        unsupported: Sequence[str] = (),
    ) -> None:
        """A runner that is given is left open, for the next check.

        `unsupported` has patterns for the errors that are no finding, as when a library has no kernel for a dtype.
        """
        if not isinstance(op, Operator):
            raise UsageError(f"the first argument must be an operator or a gradient, such as ops.tile, not {op!r:.60}")
        if not callable(kernel):
            raise UsageError(f"the kernel must be a function, not {kernel!r:.60}")
        self.op, self.kernel, self.settings = op, kernel, settings
        self._given_runner, self._unsupported = runner, unsupported
        self.report = Report(op.name, name_of(kernel), settings.seed, settings.precision, gaps=gaps_of(op))
        self._repeats = 0
        """How many failures shrank to one that was known."""

    def run(self) -> Report:
        settings = self.settings
        with self._running():
            self._check(self.op, self.kernel, settings.dtypes)
            if settings.gradients and not self._is_done():
                floats = [name for name in settings.dtypes if is_float(dtype_named(name))]
                if not floats:
                    self.report.gaps.append("the backward pass, which needs a float dtype")
                self._check(self.op.gradient, autograd(self.op, self.kernel, settings), floats)
        return self.report

    def replay(self, cases: list[Case]) -> Report:
        """Each case after a call with other values, which shows a kernel that keeps state."""
        settings, report = self.settings, self.report
        with self._running():
            called = convention(self.op, settings, isinstance(self.kernel, Autograd))
            cases = [replace(case, convention=called, dtype=dtype_named(settings.dtypes[0])) for case in cases]
            trials = Trials(self.kernel, cases[0], settings, self._runner, report)
            for case in cases:
                dtype = next((array.dtype.name for _, array in case.tensors()), "none")
                report.dtypes[dtype] += 1  # one case may be all about a shape, or an exception
                try:
                    expectation = Expectation(case, settings.precision)
                except SpecError as error:
                    if not settings.validation:
                        raise UsageError(f"the saved arguments are not valid: {error}") from None
                    flaw = trials.unrefused(case, str(error))
                else:
                    trials.call(expectation.request(with_other_values(case)))
                    verdict = trials.verdict(expectation, trials.call(expectation.request(case)))
                    report.note(case, dtype, verdict, expectation.size)
                    flaw = verdict.flaw
                if flaw:
                    report.failures.append(Failure(case, flaw, dtype))
        return report

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        self._pace = Pace(self.settings)
        self._runner = self._given_runner or (Worker() if self.settings.isolate else Runner())
        try:
            with generated_cases():
                yield
        except UsageError as error:
            if not self._is_unsupported(str(error)):
                raise
            self.report.is_supported = False
            self.report.gaps.append(str(error))
        except KeyboardInterrupt:
            self.report.interrupted = True
            raise
        finally:
            if self._given_runner is None or self.report.interrupted:
                self._runner.close()
            self.report.seconds = time.perf_counter() - self._pace.began

    def _is_unsupported(self, message: str) -> bool:
        return any(re.search(pattern, message) for pattern in self._unsupported)

    def _is_done(self) -> bool:
        return len(self.report.failures) + self._repeats >= self.settings.max_failures

    def _is_late(self) -> bool:
        if not self._pace.is_late():
            return False
        if (gap := f"the cases that did not fit in {self.settings.seconds:g} s") not in self.report.gaps:
            self.report.gaps.append(gap)
        return True

    def _check(self, op: Operator, kernel: Callable[..., Any], dtypes: Sequence[str]) -> None:
        settings, report, trials = self.settings, self.report, None
        for dtype, own in schedules(op, settings, dtypes, isinstance(kernel, Autograd)):
            trials = trials or Trials(kernel, own[0].example(), settings, self._runner, report)
            decided = report.dtypes.setdefault(dtype, 0)
            for schedule in own:
                self._follow(schedule, trials, dtype)
                if self._is_done():
                    return
            if report.dtypes[dtype] == decided:
                report.undecided.append(f"{op.name} in {dtype}")
            if settings.validation and op is self.op:
                self._validate(own[0].space, trials, dtype)
            if EFFORTS[settings.effort].tries_huge and not self._is_done() and not self._is_late():
                self._try_huge(own[0].space, trials, dtype)
            if self._is_done():
                return

    def _follow(self, schedule: Schedule, trials: Trials, dtype: str) -> None:
        report, pace, excused = self.report, self._pace, 0
        known, decided = len(report.failures), report.dtypes[dtype]
        pace.start_pass()

        def known_symptoms(case: Case) -> list[str]:
            """Those of the failures so far whose causes the case shares."""
            return [f.flaw.symptom for f in report.failures[known:] if all(cause.is_in(case) for cause in f.causes)]

        def is_wanted(job: tuple[Case, Expectation]) -> bool:
            is_new = len(report.failures) == known or DEATHS.isdisjoint(known_symptoms(job[0]))
            return is_new and pace.allows(job[0])

        jobs = (((case, expectation), expectation.request(case)) for case, expectation in expected_cases(schedule))
        for (case, expectation), outcome in self._runner.each(jobs, is_wanted):
            trials.count(outcome)
            if outcome.seconds:  # a call that raised is not timed
                pace.took(case, outcome.seconds)
            verdict = _timed_verdict(trials, schedule, expectation, outcome)
            if verdict.flaw and is_excused(trials.harness, case, expectation, outcome, verdict.flaw):
                verdict, excused = Verdict(entries={"undecided": expectation.size}), excused + 1
            report.note(case, dtype, verdict, expectation.size)
            if verdict.flaw is None:
                self._try_fused(trials, expectation, outcome, verdict)
            elif verdict.flaw.kind == "exception" and self._is_unsupported(verdict.flaw.message):
                report.is_supported = False
                report.gaps.append(verdict.flaw.message.partition("\n")[0])
                break
            elif verdict.flaw.symptom not in known_symptoms(case):
                if not is_sound(case.op):
                    expectation.check_defined()
                self._add_failure(Failure(case, verdict.flaw, dtype), schedule.space, trials)
            if self._is_done() or (report.dtypes[dtype] > decided and self._is_late()):
                break
        if excused:
            alike = "the reference itself is beyond the bound or raises, and the kernel does the same"
            report.gaps.append(f"{excused} {dtype} cases in which {alike}")
        if pace.skipped:
            too_long = f"on which a call might take over {pace.longest_call:.2g} s: raise seconds="
            report.gaps.append(f"{pace.skipped} large {dtype} cases, {too_long}")
        report.gaps += schedule.gaps()

    def _try_fused(self, trials: Trials, expectation: Expectation, outcome: Outcome, verdict: Verdict) -> None:
        """On the small cases, and for a long formula on a share of them: it doubles their cost."""
        if expectation.format not in ("float16", "bfloat16") or self.settings.precision != "standard":
            return
        if self.report.fused is False or verdict.is_repeat or "within a bound" not in verdict.entries:
            return
        is_small = all(array.size <= 1 << 13 for _, array in expectation.case.tensors())
        if is_small and self.report.cases % (1 + expectation.traits.operations // 12 * 2) == 0:
            self.report.fused = trials.verdict(expectation, outcome, "fused").flaw is None

    def _add_failure(self, failure: Failure, space: Space, trials: Trials) -> None:
        earlier = [(other.arguments(), other.message) for other in self.report.failures]
        self.report.failures.append(failure)
        try:
            investigate(failure, space, trials, self._pace.end_of_shrinking())
        finally:
            if (failure.arguments(), failure.message) in earlier:
                self._repeats += 1
                self.report.failures.pop()
            else:
                keep(failure, trials.harness, self.settings)

    def _validate(self, space: Space, trials: Trials, dtype: str) -> None:
        for cases in breaches(space, dtype_named(dtype), Random(self.settings.seed)):
            for case, breach in cases:
                if not self._is_done() and (flaw := trials.unrefused(case, breach)):
                    self.report.failures.append(Failure(case, flaw, dtype))
                    keep(self.report.failures[-1], trials.harness, self.settings)
                    break

    def _try_huge(self, space: Space, trials: Trials, dtype: str) -> None:
        settings, harness, gap = self.settings, trials.harness, "the domain or the free memory allows no such case"
        if settings.out or settings.inplace or settings.dtype_of or settings.build:
            self.report.gaps.append(f"more than 2³¹ {dtype} entries: not with out, inplace, dtype_of or build")
            return
        sampler = huge.Sampler(harness.kernel, harness.keywords, harness.indices, harness.library, harness.device)
        self._runner.use(sampler, 20 * settings.timeout)
        for spots in huge.huge_cases(space, dtype_named(dtype), settings.precision, Random(settings.seed)):
            verdict = trials.verdict(spots, trials.call(spots.request(spots.case)))
            if verdict.flaw and huge.OUT_OF_MEMORY.search(verdict.flaw.message):
                gap = gap and "the kernel ran out of memory"
                continue
            self.report.note(spots.case, dtype, verdict, math.prod(spots.whole.shape))
            gap = ""
            if verdict.flaw:
                cause = Cause("it shows past 2³¹ entries, so it is neither shrunk nor saved", "max_size=32768")
                self.report.failures.append(Failure(spots.case, spots.located(verdict.flaw), dtype, [cause]))
                break
        if gap:
            self.report.gaps.append(f"more than 2³¹ {dtype} entries: {gap}")
        self._runner.use(harness, settings.timeout)


def _timed_verdict(trials: Trials, schedule: Schedule, expectation: Expectation, outcome: Outcome) -> Verdict:
    """It also tells the schedule if the definition is too slow for cases of this size."""
    began, case = time.thread_time(), expectation.case
    verdict = trials.verdict(expectation, outcome)
    if schedule.is_too_slow(case, time.thread_time() - began):
        began = time.thread_time()  # again, without the planning or a pause of the garbage collector
        trials.verdict(Expectation(case, expectation.precision), outcome)
        schedule.took(case, time.thread_time() - began)
    return verdict
