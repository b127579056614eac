"""The cases of one operator in one dtype: each is run and judged, and each failure is looked into."""

import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

import numpy as np

from opsem.differential.cases import DEATHS, Case, Flaw, Verdict
from opsem.differential.dtypes import is_half
from opsem.differential.generating.builder import Batch
from opsem.differential.generating.schedule import EXAMPLE, EXAMPLE_SHAPES, Schedule
from opsem.differential.judging.agreement import agrees_with_reference
from opsem.differential.judging.evidence import Evidence, is_telling
from opsem.differential.judging.references import formula_of, oracle_for
from opsem.differential.judging.trials import Job, Trials, is_sound, jobs
from opsem.differential.reporting.investigation import investigate
from opsem.differential.reporting.report import Failure
from opsem.differential.reporting.reproducers import keep
from opsem.differential.running.harness import Request
from opsem.differential.running.outcomes import UNSUPPORTED, Outcome
from opsem.differential.running.pacing import Pace

_ROUNDS, _ROUND = 5, 40
"""While the resolution is coarse, there are up to 5 rounds of 40 further ordinary cases."""
_MOST_DEATHS = 4
_WATCHED_EVERY = 0.1
"""In seconds."""
_ABOUT_DTYPES = re.compile(r"dtype|type|[Ll]ong|[Ii]nt\d|[Bb]yte|Short|Char")
"""A kernel need not take narrower indices than its example's, however it says so."""
_TAME = (0.01, 0.1)
"""Floats in this range neither overflow in any usual formula nor leave its domain."""


class Refusing(Exception):
    """The kernel refuses sizes that a pass needs, so the domain has to be narrowed to what it accepts."""


def _is_wide(case: Case) -> bool:
    return min((size for _, array in case.tensors() for size in array.shape), default=0) > 1


class Pass:
    """`schedules` has one for the whole domain, and then one for each of the user's own shapes."""

    def __init__(
        self,
        schedules: Sequence[Schedule],
        dtype: str,
        trials: Trials,
        pace: Pace,
        unsupported: Sequence[str],
        may_narrow: bool,
    ) -> None:
        self._may_narrow = may_narrow
        self.schedules, self.dtype, self.trials, self.pace = schedules, dtype, trials, pace
        self.report, self._unsupported = trials.report, unsupported
        self._evidence = Evidence()
        self._known, self._decided = len(self.report.failures), self.report.dtypes.setdefault(dtype, 0)
        """The failures and the decided elements of earlier passes."""
        self._tried: set[str | None] = set()
        self._met: set[str | None] = set()
        self._deferred: dict[bool, tuple[Failure, Schedule, Outcome]] = {}
        """A failure on an empty tensor, and one on values that are not finite. They wait for any on ordinary input."""
        self._agreed = self._deaths = 0
        self._usual: Case | None = None
        """One that has passed on the emulator: the example, or else the first with no axis shorter than 2."""
        self._was_late = self._is_incomplete = False

    @property
    def is_over(self) -> bool:
        return self.trials.is_done or not self.report.is_supported

    def run(self, watcher: Callable[[int, float], None]) -> None:
        main, pace = self.schedules[0], self.pace
        self._watcher, self._watched = watcher, 0.0
        pace.start_pass()
        for schedule in self.schedules:
            schedule.builder.allows, schedule.builder.reuses_shapes = pace.allows, pace.reuses_shapes
        try:
            for schedule in self.schedules:
                self._follow(schedule, self._one_each_once_late(schedule.first()), is_needed=True)
            for need in [need for need in main.builder.needs if need in self._tried - self._met]:
                self._follow(main, self._until_met(main.again(need)), is_needed=True)
            for _ in range(_ROUNDS):
                if not self.is_over and self._evidence.wants_more:
                    self._follow(main, takewhile(lambda _: not pace.is_behind(), main.ordinary(_ROUND)), is_needed=True)
            pace.start_part(len(self.schedules), is_hard=True)
            self._follow(main, main.hard(), is_needed=False)
            for left, schedule in zip(range(len(self.schedules), 0, -1), [*self.schedules[1:], main], strict=True):
                pace.start_part(left)
                self._follow(schedule, schedule.rest(), is_needed=False)
        except KeyboardInterrupt:
            self.report.failures += [failure for failure, *_ in self._deferred.values()]
            raise
        for failure, schedule, outcome in self._deferred.values():
            if not self.trials.is_done and self._is_new(failure.case, failure.flaw):
                self._set_aside(failure.case)
                self._add(failure, schedule, outcome)
        self.trials.set_aside = []
        self._sum_up()

    def _one_each_once_late(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """A costly reference gets one case for each long axis, and more only if that one decides nothing."""
        seen = set()
        for batch in batches:
            if batch.need in (None, EXAMPLE, EXAMPLE_SHAPES) or batch.need not in seen or not self.pace.is_behind():
                seen.add(batch.need)
                yield batch

    def _until_met(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        return takewhile(lambda batch: batch.need not in self._met, batches)

    def _follow(self, schedule: Schedule, batches: Iterable[Batch], is_needed: bool) -> None:
        if self.is_over or self._is_late(is_needed):
            return
        runner = self.trials.runner
        for job, outcome in runner.each(self._requests(schedule, batches), self._is_wanted, self.pace.batch):
            self.trials.count(outcome)
            if time.monotonic() - self._watched > _WATCHED_EVERY:
                self._watched = time.monotonic()
                self._watcher(self.report.cases, max(self.schedules[0].position, self.pace.position))
            if outcome.flaw and self._is_refusal(job, outcome.flaw):
                self._refused(schedule, job, outcome.flaw)
                if self.is_over or self._is_late(is_needed):
                    break
                continue
            if outcome.emulated and outcome.emulated.kernels:
                self.pace.emulates(sum(each.emulated.compiling for each in (outcome, *outcome.others) if each.emulated))
            began = time.perf_counter()
            verdict = self._verdict(schedule, job, outcome)
            if outcome.seconds:  # a call that ended its process is not timed
                self.pace.took(job.case, outcome.seconds, job.seconds + time.perf_counter() - began)
            self.report.note(job.case, self.dtype, verdict, job.oracle.size)
            if verdict.flaw:
                self._failed(schedule, job, outcome, verdict.flaw)
            else:
                self._passed(schedule, job, outcome, verdict)
            del job, outcome, verdict  # they may be large
            if self.is_over or self._is_late(is_needed):
                break

    def _is_refusal(self, job: Job, flaw: Flaw) -> bool:
        probed, case = self.schedules[0].space.probed, job.case
        if flaw.kind == UNSUPPORTED:  # the emulator's own, which says nothing against an example
            return flaw.is_refusal and job.need not in (EXAMPLE, EXAMPLE_SHAPES)
        if probed is None or probed.is_strict or flaw.kind != "exception" or case.origin is None:
            return False
        is_narrower = case.origin.recipe.index_dtype.name != self.trials.settings.index_dtypes[0]
        # `x.stride(1)` says that a kernel needs a matrix, as plainly as an assertion does.
        lacks_an_axis = any(x.ndim < probed.description.ranks.get(name, 0) for name, x in case.tensors())
        is_about_dtypes = is_narrower and bool(_ABOUT_DTYPES.search(flaw.message))
        if is_about_dtypes or (lacks_an_axis and not job.need):
            return True
        return flaw.is_refusal and not self._is_tripped(job)

    def _is_tripped(self, job: Job) -> bool:
        """Whether the error is down to finite floats that have finite results, as when a guard against NaN fires."""
        case, oracle = job.case, job.oracle
        if case.is_degenerate or not case.magnitudes() or not all(np.isfinite(x).all() for x in oracle.values):
            return False
        if "broadcast" in case.layouts.values():  # other values would lose that layout, which it may be refusing
            return False
        tame = case.with_floats(lambda x: np.linspace(*_TAME, x.size).reshape(x.shape))
        flaw = self.trials.call(tame, oracle.request(tame)).flaw
        return flaw is None or flaw.kind != "exception"

    def _refused(self, schedule: Schedule, job: Job, flaw: Flaw) -> None:
        """It is listed, and no failure, unless it is the example."""
        is_example = job.need == EXAMPLE or (job.need == EXAMPLE_SHAPES and EXAMPLE not in self._tried)
        if is_example and not schedule.excludes_example and schedule.is_example_whole:
            failure = Failure(
                job.case, replace(flaw, message=f"the kernel refuses the example: {flaw.message}"), self.dtype
            )
            if flaw.symptom not in [other.flaw.symptom for other in self.report.failures] and job.need not in self._met:
                self.report.failures.append(failure)
                keep(failure, self.trials.harness, self.trials.settings)
            self._tried.add(EXAMPLE)
            return
        self.report.note_refusal(job.case, flaw)
        if job.need and self._may_narrow:
            raise Refusing
        schedule.builder.needs.pop(job.need or "", None)

    def _requests(self, schedule: Schedule, batches: Iterable[Batch]) -> Iterator[tuple[Job, Request]]:
        for job in jobs(schedule, batches):
            self.trials.last_case.write(job.case)
            yield job, job.oracle.request(job.case)
            del job

    def _is_late(self, is_needed: bool) -> bool:
        """Never before something has been decided."""
        is_late = self.report.dtypes[self.dtype] > self._decided and self.pace.is_late(is_needed)
        self._was_late |= is_late
        self._is_incomplete |= is_late and is_needed
        return is_late

    def _known_flaws(self, case: Case) -> list[Flaw]:
        """Those of the failures so far whose causes the case shares."""
        own = self.report.failures[self._known :]
        return [failure.flaw for failure in own if all(cause.is_in(case) for cause in failure.causes)]

    def _is_new(self, case: Case, flaw: Flaw) -> bool:
        alike = [known for known in self._known_flaws(case) if known.symptom == flaw.symptom]
        return all(flaw.kind == "wrong value" and known.result != flaw.result for known in alike)

    def _set_aside(self, case: Case) -> None:
        self.trials.set_aside = [flaw.result for flaw in self._known_flaws(case) if flaw.kind == "wrong value"]

    def _is_wanted(self, job: Job) -> bool:
        if self._deferred and job.case.is_degenerate and job.case.is_empty in self._deferred:
            return False
        deaths = [failure for failure in self.report.failures[self._known :] if failure.flaw.kind in DEATHS]
        return not any(self._would_die(job.case, failure) for failure in deaths)

    def _would_die(self, case: Case, failure: Failure) -> bool:
        """Each death costs a new worker, so there may have been no time to find its causes."""
        if failure.causes or self._deaths > _MOST_DEATHS:
            return all(cause.is_in(case) for cause in failure.causes)
        pairs = zip(case.tensors(), failure.case.tensors(), strict=False)
        return all(a >= b for (_, x), (_, y) in pairs for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False))

    def _verdict(self, schedule: Schedule, job: Job, outcome: Outcome) -> Verdict:
        """It also tells the schedule if the definition is too slow for cases of this size."""
        trials, (case, oracle, *_), began = self.trials, job, time.thread_time()
        self._set_aside(case)
        verdict = trials.verdict(oracle, outcome)
        if not verdict.flaw and schedule.builder.is_too_slow(case, time.thread_time() - began):
            began = time.thread_time()  # again, without the planning or a pause of the garbage collector
            trials.verdict(oracle_for(case, oracle.precision), outcome)
            schedule.builder.took(case, time.thread_time() - began)
        if verdict.flaw and agrees_with_reference(trials.harness, case, oracle, outcome, verdict.flaw):
            self._agreed += 1
            self._met.add(job.need)  # a kernel cannot do better than to give what its reference gives
            return Verdict(entries={"undecided": oracle.size})
        return verdict

    def _passed(self, schedule: Schedule, job: Job, outcome: Outcome, verdict: Verdict) -> None:
        self._tried.add(job.need)
        if outcome.emulated and (job.need in (EXAMPLE, EXAMPLE_SHAPES) or (not self._usual and _is_wide(job.case))):
            self._usual = job.case
        if job.need and job.need not in self._met and (not job.oracle.size or is_telling(job.oracle, verdict)):
            self._met.add(job.need)
        if len(self.report.failures) > self._known:
            return
        flaw = self._evidence.note(job.oracle, verdict)
        if flaw is None:
            self._try_fused(job, outcome, verdict)
        elif not agrees_with_reference(self.trials.harness, job.case, job.oracle, outcome, flaw):
            self._add(Failure(job.case, flaw, self.dtype, pooled=self._evidence.pooled), schedule, outcome)

    def _try_fused(self, job: Job, outcome: Outcome, verdict: Verdict) -> None:
        """On the small cases, and for a long formula on a share of them: it doubles their cost."""
        if self.report.fused is False or verdict.is_repeat or "within a bound" not in verdict.entries:
            return
        case, formula = job.case, formula_of(job.oracle)
        if formula is None or not is_half(formula.format) or formula.precision != "standard":
            return
        is_small = all(array.size <= 1 << 13 for _, array in case.tensors())
        if is_small and self.report.cases % (1 + formula.traits.operations // 12 * 2) == 0:
            self.report.fused = self.trials.verdict(oracle_for(case, "fused"), outcome).flaw is None

    def _failed(self, schedule: Schedule, job: Job, outcome: Outcome, flaw: Flaw) -> None:
        self._deaths += flaw.kind in DEATHS
        if flaw.kind == "exception" and any(re.search(pattern, flaw.message) for pattern in self._unsupported):
            self.report.is_supported = False
            self.report.gaps.append(flaw.message.partition("\n")[0])
        elif self._is_new(job.case, flaw):
            if not is_sound(job.case.op):
                job.oracle.check_defined()
            failure = Failure(job.case, flaw, self.dtype)
            if job.case.is_degenerate and not self.trials.runner.is_lost:
                self._deferred.setdefault(job.case.is_empty, (failure, schedule, outcome))
            else:
                self._add(failure, schedule, outcome)

    def _add(self, failure: Failure, schedule: Schedule, outcome: Outcome) -> None:
        trials, failures = self.trials, self.report.failures
        earlier = [(other.arguments(), other.message) for other in failures]
        failures.append(failure)
        try:
            if not failure.pooled:
                investigate(failure, schedule.space, trials, self.pace.time_to_investigate(), outcome)
        finally:
            if (failure.arguments(), failure.message) in earlier:
                trials.repeats += 1
                failures.pop()
            else:
                keep(failure, trials.harness, trials.settings)

    def _sum_up(self) -> None:
        report, pace, dtype, main = self.report, self.pace, self.dtype, self.schedules[0]
        subject = f"{main.space.op.name} in {dtype}"
        if len(report.failures) == self._known and report.is_supported and not report.unmodelled:
            report.weigh(self._evidence, subject)
            report.undecided += [f"{reason} for {subject}" for reason in self._unmet()]
        if self._usual and not (report.failures or report.overflow):
            report.overflow = self.trials.first_wrap(self._usual)
        if main.example_shapes and not self._tried.isdisjoint([EXAMPLE, EXAMPLE_SHAPES]):
            report.example = main.example_text()
        gaps = [f"the cases that did not fit in {pace.limit:g} s"] * self._was_late
        if self._agreed:
            alike = "the reference itself is beyond the bound or raises, and the kernel does the same"
            gaps.append(f"{self._agreed} {dtype} cases in which {alike}")
        if pace.skipped:
            gaps.append(f"{pace.skipped} large {dtype} shapes, on which a call might take too long: raise seconds=")
        if pace.reuses_shapes():
            gaps.append("further shapes and layouts, as the kernel is compiled anew for each")
        gaps += [gap for schedule in self.schedules for gap in schedule.gaps()]
        report.gaps += [gap for gap in dict.fromkeys(gaps) if gap not in report.gaps]

    def _unmet(self) -> Iterator[str]:
        needs = [need for schedule in self.schedules for need in schedule.builder.needs if need not in self._met]
        needs = [need for need in needs if need != EXAMPLE and not (need == EXAMPLE_SHAPES and EXAMPLE in self._met)]
        if self._is_incomplete:
            yield "seconds= ran out before every axis had been long"
        elif untried := [need for need in needs if need not in self._tried]:
            yield f"no case could be run in time, or built, with {untried[0]} (max_size= narrows the domain)"
        elif needs:
            yield f"nothing could be decided with {needs[0]}"
