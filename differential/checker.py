"""One check from start to end: run the schedule, judge each call, and make a gift of each failure."""

from __future__ import annotations

import contextlib
import inspect
import math
import re
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np

from opsem.differential.cases import Case, Flaw
from opsem.differential.conventions import autograd, convention
from opsem.differential.dtypes import dtype_named, is_float
from opsem.differential.efforts import EFFORTS
from opsem.differential.errors import UsageError
from opsem.differential.generating.schedule import Schedule
from opsem.differential.generating.space import Space
from opsem.differential.generating.validation import breaches
from opsem.differential.judging import excuses, huge
from opsem.differential.judging.judge import Expectation, Verdict
from opsem.differential.reporting.causes import Cause, causes
from opsem.differential.reporting.keeping import keep
from opsem.differential.reporting.report import Failure, Report
from opsem.differential.reporting.shrinking import OutOfTries, Shrinker
from opsem.differential.reporting.snippets import name_of
from opsem.differential.running.harness import Harness, Outcome, Request
from opsem.differential.running.isolation import Runner, Worker
from opsem.differential.running.libraries import Autograd, flattened
from opsem.differential.running.pacing import Pace
from opsem.differential.settings import Settings
from opsem.reference import TooLarge
from opsem.spec import Gradient, Operator, SpecError
from opsem.spec.gradients import DerivedGradient
from opsem.spec.operators import is_listed
from opsem.spec.sorts import INT, tensor_of

_TRIES = {"crash": 24, "hang": 6}
"""Shrinking these costs a new worker each time."""

_Job = tuple[Case, Expectation]


def _is_sound(op: Operator) -> bool:
    """Built-in operators are proved to read in bounds, and a derived gradient reads where its operator does.

    Any other is watched on small cases, where that is cheap, and on each case that fails.
    """
    return is_listed(op) or isinstance(op, DerivedGradient)


class Checker:
    """`report` is up to date at every moment, so that an interrupted check can say what it had found."""

    def __init__(
        self, op: Operator, kernel: Callable[..., Any], settings: Settings, runner: Runner | None = None
    ) -> None:
        """A runner that is given is left open, for the next check."""
        if not isinstance(op, Operator):
            raise UsageError(f"the first argument must be an operator or a gradient, such as ops.tile, not {op!r:.60}")
        if not callable(kernel):
            raise UsageError(f"the kernel must be a function, not {kernel!r:.60}")
        self.op, self.kernel, self.settings, self._given = op, kernel, settings, runner
        self.report = Report(op.name, name_of(kernel), settings.seed, settings.precision)
        if domain := getattr(op.of if isinstance(op, Gradient) else op, "domain", None):
            self.report.gaps.append(f"other arguments than {domain}")
        self._repeats = 0
        """How many failures shrank to one that was known."""
        self.declines: re.Pattern[str] | None = None
        """The error with which a library says that it has no kernel for a dtype."""

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        self._pace = Pace(self.settings)
        self.runner = self._given or (Worker() if self.settings.isolate else Runner())
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the inputs are meant to provoke them
                yield
        except UsageError as error:
            if not (self.declines and self.declines.search(str(error))):
                raise
            self.report.is_supported = False
            self.report.gaps.append(str(error))
        except SpecError as error:
            raise UsageError(f"{error}\nThe fault is in the definition, not the kernel: run `opsem prove`.") from None
        except KeyboardInterrupt:
            self.report.interrupted = True
            raise
        finally:
            if self._given is None or self.report.interrupted:
                self.runner.close()
            self.report.seconds = time.perf_counter() - self._pace.began

    def run(self) -> Report:
        settings = self.settings
        with self._running():
            self._check(self.op, self.kernel, settings.dtypes)
            floats = [name for name in settings.dtypes if is_float(dtype_named(name))]
            if settings.gradients and not self._is_done():
                self._check(self.op.gradient, autograd(self.op, self.kernel, settings), floats)
        return self.report

    def replay(self, cases: list[Case]) -> Report:
        """Each case after a call with other values, which shows a kernel that keeps state."""
        with self._running():
            called = convention(self.op, self.settings, isinstance(self.kernel, Autograd))
            cases = [replace(case, convention=called, dtype=dtype_named(self.settings.dtypes[0])) for case in cases]
            self._use(self.op, self.kernel, cases[0])
            for case in cases:
                dtype = next((array.dtype.name for _, array in case.tensors()), "none")
                self.report.dtypes.setdefault(dtype, 0)
                try:
                    expectation = Expectation(case, self.settings.precision)
                except SpecError as error:
                    if not self.settings.validation:
                        raise UsageError(f"the saved arguments are not valid: {error}") from None
                    flaw = self._unrefused(case, str(error))
                else:
                    self._call(expectation.request(_unlike(case)))
                    verdict = self._verdict(expectation, self._call(expectation.request(case)))
                    self.report.note(case, dtype, verdict, expectation.size)
                    flaw = verdict.flaw
                self.report.dtypes[dtype] += 1  # one case may be all about a shape, or an exception
                if flaw:
                    self.report.failures.append(Failure(case, flaw, dtype))
        return self.report

    def _use(self, op: Operator, kernel: Callable[..., Any], example: Case) -> None:
        settings = self.settings
        keywords = frozenset(p.name for p in op.parameters if p.keyword_only)
        indices = frozenset(p.name for p in op.parameters if p.type and p.type.sort is tensor_of(INT))
        how = settings.library, settings.device, settings.out, example.convention.inplace, example.convention.overwrites
        self.harness = Harness(kernel, keywords, indices, *how, isinstance(op, Gradient))
        function = getattr(kernel, "__wrapped__", kernel) if hasattr(kernel, "opsem_target") else kernel
        options = [*example.options, *["out"] * settings.out]
        try:
            inspect.signature(function, follow_wrapped=False).bind(*example.args, **dict.fromkeys(options))
        except ValueError:
            pass  # compiled code need not have a signature
        except TypeError as error:
            call = ", ".join(
                [*[name for name in example.arguments if name not in options], *[f"{o}=" for o in options]]
            )
            raise UsageError(f"{name_of(kernel)} cannot be called as a kernel of {op.name}({call}): {error}") from None
        self.runner.use(self.harness, settings.timeout)

    def _check(self, op: Operator, kernel: Callable[..., Any], dtypes: Any) -> None:
        settings, effort = self.settings, EFFORTS[self.settings.effort]
        domains = settings.domains(op, isinstance(kernel, Autograd))
        spaces = [Space(op, domain, settings.seed, effort.frames, effort.top_rank) for domain in domains]
        for name in dtypes:
            spaces[0].require_dtype(name)
        is_used = False
        for name in dtypes if spaces[0].has_values else dtypes[:1]:
            for space in spaces:
                if self._is_done():
                    return
                self.report.dtypes.setdefault(name, 0)
                schedule = Schedule(space, settings, dtype_named(name), Random(f"{settings.seed} {name}"))
                if not is_used:
                    self._use(op, kernel, schedule.example())
                    is_used = True
                self._follow(schedule, name)
            if settings.validation and not self._is_done() and op is self.op:
                self._validate(spaces[0], name)
            if settings.effort == "thorough" and not self._is_done() and not self._is_late():
                self._go_huge(spaces[0], name)

    def _is_done(self) -> bool:
        return len(self.report.failures) + self._repeats >= self.settings.max_failures

    def _is_late(self) -> bool:
        if not self._pace.is_late():
            return False
        gap = f"the cases that did not fit in {self.settings.seconds:g} s"
        self.report.gaps += [gap] * (gap not in self.report.gaps)
        return True

    def _jobs(self, schedule: Schedule) -> Iterator[tuple[_Job, Request]]:
        is_watched = not _is_sound(schedule.space.op)
        low = max(2, schedule.space.simplest[0].rank)
        for cases in schedule:
            try:
                expectation = Expectation(cases[0], self.settings.precision)
                if is_watched and all(x.ndim <= low and x.size < 256 for _, x in cases[0].tensors()):
                    expectation.check_defined()
            except TooLarge:
                continue
            except SpecError as error:
                if self.settings.build and "requirement not met" in str(error):
                    raise UsageError(f"build: the arguments that it made are not valid for {error}") from None
                raise
            if expectation.size <= 256 * EFFORTS[self.settings.effort].budget or schedule.space.domain.shapes:
                yield from (((case, expectation), expectation.request(case)) for case in cases)

    def _follow(self, schedule: Schedule, dtype: str) -> None:
        report, known, decided = self.report, len(self.report.failures), self.report.dtypes[dtype]
        pace, excused = self._pace, 0
        pace.start_pass()

        def like(case: Case) -> list[str]:
            """The symptoms of the known failures whose causes the case shares."""
            return [f.flaw.symptom for f in report.failures[known:] if all(cause.is_in(case) for cause in f.causes)]

        def is_wanted(job: _Job) -> bool:
            is_new = len(report.failures) == known or _TRIES.keys().isdisjoint(like(job[0]))
            return is_new and pace.allows(job[0])

        for (case, expectation), outcome in self.runner.each(self._jobs(schedule), is_wanted):
            report.cases += 1
            report.kernel_seconds += outcome.seconds
            if outcome.seconds:  # a call that raised is not timed
                pace.took(case, outcome.seconds)
            verdict, seconds = self._timed(expectation, outcome)
            if schedule.is_too_slow(case, seconds):  # again, without the planning or a pause of the garbage collector
                seconds = self._timed(Expectation(case, self.settings.precision), outcome)[1]
                schedule.took(case, seconds)
            if excuses.is_excused(self.harness, case, expectation, outcome, verdict):
                verdict, excused = Verdict(entries={"undecided": expectation.size}), excused + 1
            report.note(case, dtype, verdict, expectation.size)
            if verdict.flaw is None:
                self._try_fused(expectation, outcome, verdict)
            elif self.declines and verdict.flaw.kind == "exception" and self.declines.search(verdict.flaw.message):
                report.is_supported = False
                report.gaps.append(verdict.flaw.message.partition("\n")[0])
                break
            elif verdict.flaw.symptom not in like(case):
                if not _is_sound(case.op):
                    expectation.check_defined()
                self._found(schedule.space, Failure(case, verdict.flaw, dtype))
            if self._is_done() or (report.dtypes[dtype] > decided and self._is_late()):
                break
        report.gaps += [f"{excused} {dtype} {excuses.GAP}"] * bool(excused)
        if pace.skipped:
            too_long = f"on which a call might take over {pace.longest_call:.2g} s: raise seconds="
            report.gaps.append(f"{pace.skipped} large {dtype} cases, {too_long}")
        report.gaps += schedule.gaps()

    def _call(self, request: Request) -> Outcome:
        outcome = self.runner.one(request)
        self.report.cases += 1
        self.report.kernel_seconds += outcome.seconds
        return outcome

    def _verdict(self, expectation: Expectation, outcome: Outcome, precision: str | None = None) -> Verdict:
        if outcome.flaw:
            return Verdict(outcome.flaw)
        return expectation.judge(outcome.results, self.settings.library == "jax", precision)

    def _timed(self, expectation: Expectation, outcome: Outcome) -> tuple[Verdict, float]:
        began = time.thread_time()
        return self._verdict(expectation, outcome), time.thread_time() - began

    def _try_fused(self, expectation: Expectation, outcome: Outcome, verdict: Verdict) -> None:
        """On the small cases, and for a long formula on a share of them: it doubles their cost."""
        is_half = expectation.format in ("float16", "bfloat16") and self.settings.precision == "standard"
        is_half = is_half and all(array.size <= 1 << 13 for _, array in expectation.case.tensors())
        is_half = is_half and self.report.cases % (1 + expectation.traits.operations // 12 * 2) == 0
        if is_half and self.report.fused is not False and "within a bound" in verdict.entries and not verdict.is_old:
            self.report.fused = self._verdict(expectation, outcome, "fused").flaw is None

    def _flaw(self, case: Case, primed: bool = False, precision: str | None = None) -> Flaw | None:
        try:
            expectation = Expectation(case, precision or self.settings.precision)
        except SpecError:
            return Flaw("outside the domain", "")
        if primed:
            self._call(expectation.request(_unlike(case)))
        verdict = self._verdict(expectation, outcome := self._call(expectation.request(case)))
        return None if excuses.is_excused(self.harness, case, expectation, outcome, verdict) else verdict.flaw

    def _found(self, space: Space, failure: Failure) -> None:
        self.report.failures.append(failure)
        case, kind, primed, repeats, end = failure.case, failure.kind, False, 1, self._pace.end_of_shrinking()
        if kind == "hang":  # it has had its chance to be slow
            self.runner.timeout = min(self.settings.timeout, 2.0)
        if kind not in _TRIES:
            first = self._call(Expectation(case).request(case))
            again = self._verdict(Expectation(case, self.settings.precision), first).flaw
            if again is None or kind == "state kept":
                primed, repeats = True, 3
                failure.causes.append(Cause("it does not fail every time: look for kept state, a race or unset memory"))
            elif kind == "wrong value" and self._echoes(case, first):
                primed = True
                failure.causes.append(Cause("the kernel gives the same result for other values of these shapes"))

        def run(trial: Case) -> Flaw | None:
            if time.perf_counter() > end:
                raise OutOfTries
            return next(filter(None, (self._flaw(trial, primed) for _ in range(repeats))), None)

        assert self.settings.layouts is not None
        shrinker = Shrinker(space, case, failure.flaw, run, _TRIES.get(kind, 900))
        try:
            with contextlib.suppress(OutOfTries):
                shrinker.shrink("contiguous" in self.settings.layouts)
            shrinker.tries = _TRIES.get(kind, 900) // 2
            with contextlib.suppress(OutOfTries):
                failure.causes += causes(shrinker)
        finally:
            failure.case, failure.flaw = shrinker.case, shrinker.flaw
            if any(
                other.arguments() == failure.arguments() and other.message == failure.message
                for other in self.report.failures[:-1]
            ):
                self._repeats += 1
                self.report.failures.pop()
            else:
                keep(failure, self.harness, self.settings)
        is_usual = (kind, failure.dtype, self.settings.precision) == ("wrong value", "float32", "standard")
        if is_usual and not any(self._flaw(each, precision="tf32") for each in (case, failure.case)):
            failure.causes.append(Cause("the error is no more than products in TF32 would give", 'precision="tf32"'))

    def _echoes(self, case: Case, first: Outcome) -> bool:
        other = _unlike(case)
        with contextlib.suppress(SpecError):
            expectation = Expectation(other)
            second = self._call(expectation.request(other))
            given = [[np.asarray(part).tobytes() for part in flattened(each.results)] for each in (first, second)]
            right = [[part.tobytes() for part in each.rounded] for each in (Expectation(case), expectation)]
            return given[0] == given[1] and right[0] != right[1]
        return False

    def _unrefused(self, case: Case, breach: str) -> Flaw | None:
        flaw = self._call(Request(case.arguments, {}, ())).flaw
        if flaw is not None and flaw.kind in ("exception", *_TRIES):
            return None if flaw.kind == "exception" else flaw
        return Flaw(
            "missing validation",
            f"the kernel raised no error, although these arguments break {' '.join(breach.split())}",
        )

    def _validate(self, space: Space, dtype: str) -> None:
        if self.settings.out:
            raise UsageError("validation: arguments that are not valid have no result, so there is no buffer for out=")
        for cases in breaches(space, dtype_named(dtype), Random(self.settings.seed)):
            for case, breach in cases:
                if not self._is_done() and (flaw := self._unrefused(case, breach)):
                    self.report.failures.append(Failure(case, flaw, dtype))
                    keep(self.report.failures[-1], self.harness, self.settings)
                    break

    def _go_huge(self, space: Space, dtype: str) -> None:
        settings, harness, gap = self.settings, self.harness, "the domain or the free memory allows no such case"
        sampler = huge.Sampler(harness.kernel, harness.keywords, harness.indices, harness.library, harness.device)
        self.runner.use(sampler, 20 * settings.timeout)
        cases = huge.huge_cases(space, dtype_named(dtype), settings.precision, Random(settings.seed))
        for spots in () if settings.out or settings.inplace or settings.dtype_of or settings.build else cases:
            verdict = self._verdict(spots, self._call(spots.request(spots.case)))
            if verdict.flaw and huge.OUT_OF_MEMORY.search(verdict.flaw.message):
                gap = gap and "the kernel ran out of memory"
                continue
            self.report.note(spots.case, dtype, verdict, math.prod(spots.whole.shape))
            gap = ""
            if verdict.flaw:
                cause = Cause("it shows past 2³¹ entries, so it is neither shrunk nor saved", "max_size=32768")
                self.report.failures.append(Failure(spots.case, spots.located(verdict.flaw), dtype, [cause]))
                break
        self.report.gaps += [f"more than 2³¹ {dtype} entries: {gap}"] * bool(gap)
        self.runner.use(harness, settings.timeout)


def _unlike(case: Case) -> Case:
    """The same shapes with other floats."""
    return replace(case.with_floats(lambda x: np.where(x == 2, 3, 2) + np.zeros(x.shape)), origin=case.origin)
