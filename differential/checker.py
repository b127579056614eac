"""One check from start to end: a pass for each dtype and for the gradient, and then advice on what has failed."""

import contextlib
import math
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np

from opsem.differential.cases import Case, Flaw
from opsem.differential.conventions import autograd, resolved
from opsem.differential.dtypes import converted, dtype_named, is_float
from opsem.differential.efforts import EFFORTS
from opsem.differential.errors import UsageError, generated_cases
from opsem.differential.generating.schedule import schedules
from opsem.differential.generating.space import Space
from opsem.differential.generating.validation import breaches
from opsem.differential.judging import huge
from opsem.differential.judging.agreement import agrees_with_reference
from opsem.differential.judging.evidence import Evidence
from opsem.differential.judging.references import oracle_for
from opsem.differential.judging.trials import Trials, with_other_values
from opsem.differential.operators import ProbedOperator, for_checks, gaps_of, probed_of
from opsem.differential.passes import Pass, Refusing
from opsem.differential.reporting.advice import advice, whole_call
from opsem.differential.reporting.causes import Cause
from opsem.differential.reporting.report import Failure, Report
from opsem.differential.reporting.reproducers import keep
from opsem.differential.reporting.snippets import name_of
from opsem.differential.running.isolation import Runner, Worker
from opsem.differential.running.libraries import Autograd
from opsem.differential.running.memory import OUT_OF_MEMORY
from opsem.differential.running.pacing import Pace
from opsem.differential.settings import Settings
from opsem.spec import Operator, SpecError
from opsem.spec.nesting import recursing

_SLOW = 30.0
"""The seconds after which a failed check of a reference gives its advice little further time."""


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
            raise UsageError(
                f"the first argument must be an operator or a gradient, such as ops.tile, not {op!r:.60}"
                + ". A PyTorch reference needs example=" * callable(op)
            )
        if not callable(kernel):
            raise UsageError(f"the kernel must be a function, not {kernel!r:.60}")
        self.op, self.kernel, self.settings = for_checks(op), kernel, settings
        if isinstance(self.op, ProbedOperator):
            self.kernel = self.op.adapted(kernel)
        self.asked: Mapping[str, Any] | None = None
        """The options of a check with an example, as the user wrote them."""
        self.watcher: Callable[[int, float], None] = lambda _cases, _part: None
        """It is told now and then how many cases there have been, and what part of the pass at hand that is."""
        self._given_runner, self._unsupported = runner, unsupported
        device = settings.device or "cpu"
        self.report = Report(op.name, name_of(kernel), settings.seed, settings.precision, device, gaps=gaps_of(op))
        self._excludes_example = self._has_narrowed = False

    @recursing
    def run(self, advises: bool = True) -> Report:
        settings = self.settings
        with self._running():
            self._check_forward()
            if settings.gradients and len(self.report.failures) < settings.max_failures and not self._runner.is_lost:
                floats = [name for name in settings.dtypes if is_float(dtype_named(name))]
                if not floats:
                    self.report.gaps.append("the backward pass, which needs a float dtype")
                self._check(self.op.gradient, autograd(self.op, self.kernel, settings.convention), floats)
            if advises and self.report.failures and not self._runner.is_lost:
                self._advise(self.report.failures[0])
        probed = probed_of(self.op)
        if probed and probed.file_gaps and not self.report.failures:
            self.report.undecided.append("the kernel was only run at smaller sizes than its file's")
        return self.report

    def replay(self, cases: list[Case]) -> Report:
        """Each case after a call with other values, which shows a kernel that keeps state."""
        settings, report, evidence = self.settings, self.report, Evidence()
        with self._running():
            called = resolved(settings.convention, self.op, settings.gradients, isinstance(self.kernel, Autograd))
            dtype = dtype_named(settings.dtypes[0])
            cases = [replace(case, op=self.op, convention=called, dtype=dtype) for case in cases]
            trials = Trials(self.kernel, cases[0], replace(settings, save=None), self._runner, report)
            for case in cases:
                name = next((array.dtype.name for _, array in case.tensors()), "none")
                report.dtypes[name] += 1  # one case may be all about a shape, or an exception
                if flaw := self._replayed(case, name, trials, evidence):
                    report.failures.append(Failure(case, flaw, name, pooled=evidence.pooled))
        return report

    def _replayed(self, case: Case, dtype: str, trials: Trials, evidence: Evidence) -> Flaw | None:
        try:
            oracle = oracle_for(case, self.settings.precision)
        except SpecError as error:
            if not self.settings.validation:
                raise UsageError(f"the saved arguments are not valid: {error}") from None
            return trials.unrefused(case, str(error))
        trials.call(case, oracle.request(with_other_values(case)))
        verdict = trials.verdict(oracle, outcome := trials.call(case, oracle.request(case)))
        self.report.note(case, dtype, verdict, oracle.size)
        flaw = verdict.flaw or evidence.note(oracle, verdict)
        return None if flaw and agrees_with_reference(trials.harness, case, oracle, outcome, flaw) else flaw

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        self._pace = Pace(self.settings, is_patient=probed_of(self.op) is None)
        self._runner = self._given_runner or (Worker() if self.settings.isolate else Runner())
        try:
            with generated_cases():
                yield
        except UsageError as error:
            if not any(re.search(pattern, str(error)) for pattern in self._unsupported):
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

    def _check_forward(self) -> None:
        probed = probed_of(self.op)
        self.report.domain = probed.account() if probed else []
        try:
            self._check(self.op, self.kernel, self.settings.dtypes)
        except Refusing:
            self._has_narrowed = True
            self._check_forward()

    def _narrow(self, op: ProbedOperator, trials: Trials, example: Case) -> None:
        """Probe the domain again, now with the kernel. Only whether it refuses counts here."""

        def refusal(arguments: Mapping[str, Any]) -> str | None:
            usual = {**self.settings.fixed, **arguments}
            case = replace(
                example, arguments={name: usual[name] for name in example.arguments}, layouts=op.layouts_for("")
            )
            case = case.with_tensors(lambda name, x: converted(x, dtype_of(name, x)))
            try:
                flaw = trials.call(case, oracle_for(case, self.settings.precision).request(case)).flaw
            except SpecError:
                return None
            return flaw.message if flaw and flaw.is_refusal else None

        def dtype_of(name: str, x: Any) -> Any:
            usual = (
                x.dtype
                if x.dtype.kind == "b"
                else example.dtype
                if is_float(x.dtype)
                else self.settings.index_dtypes[0]
            )
            return example.convention.dtypes.get(name, np.dtype(usual))

        began = time.perf_counter()
        self.op = op.within(refusal) or op
        self._pace.leave_out(time.perf_counter() - began)

    def _check(self, op: Operator, kernel: Callable[..., Any], dtypes: Sequence[str]) -> None:
        settings, trials = self.settings, None
        with contextlib.ExitStack() as stack:
            for dtype, own in schedules(op, settings, dtypes, isinstance(kernel, Autograd)):
                if trials is None:
                    began = time.perf_counter()
                    trials = Trials(kernel, own[0].example(), settings, self._runner, self.report)
                    self._pace.leave_out(time.perf_counter() - began)  # a worker has started, and loaded the kernel
                    stack.callback(trials.last_case.close)
                may_narrow = op is self.op and isinstance(op, ProbedOperator) and not self._has_narrowed
                try:
                    Pass(own, dtype, trials, self._pace, self._unsupported, may_narrow).run(self.watcher)
                except Refusing:
                    assert isinstance(op, ProbedOperator)
                    self._narrow(op, trials, replace(own[0].example(), dtype=dtype_named(dtype)))
                    self._pace.give_back()
                    raise
                self._excludes_example |= own[0].excludes_example
                if settings.validation and op is self.op:
                    self._validate(own[0].space, trials, dtype)
                if EFFORTS[settings.effort].tries_huge and not trials.is_done and not self._pace.is_late(False):
                    self._try_huge(own[0].space, trials, dtype)
                if trials.is_done:
                    return

    def _advise(self, failure: Failure) -> None:
        allowed = self._pace.time_to_investigate()
        is_slow = self._pace.spent > _SLOW and probed_of(self.op) is not None
        end = time.perf_counter() + (allowed / 3 if is_slow else allowed)

        def check(settings: Settings) -> Report | None:
            if (left := end - time.perf_counter()) <= 0:
                raise TimeoutError
            if self._runner.is_lost:
                return None
            # Only a budget that the user gave may change which cases there are.
            seconds = left / 1.2 if self.settings.seconds or self.report.kernel_seconds > 1 or is_slow else None
            again = Checker(
                self.op, self.kernel, replace(settings, seconds=seconds, max_failures=1, save=None), self._runner
            )
            again._has_narrowed = self._has_narrowed
            report = again.run(advises=False)
            self.report.cases += report.cases
            self.report.kernel_seconds += report.kernel_seconds
            # The example is what the kernel is surely meant for.
            return None if again._excludes_example and not self._excludes_example else report

        options, has_passed = advice(failure, self.settings, check)
        failure.advice, failure.unconfirmed = (options, []) if has_passed else ([], options)
        if options and self.asked is not None:
            failure.call = whole_call(self.op.name, self.report.kernel, self.asked, options)

    def _validate(self, space: Space, trials: Trials, dtype: str) -> None:
        for cases in breaches(space, dtype_named(dtype), Random(self.settings.seed)):
            for case, breach in cases:
                if space.probed and _is_taken(replace(case, dtype=dtype_named(dtype))):
                    continue
                if not trials.is_done and (flaw := trials.unrefused(case, breach)):
                    self.report.failures.append(Failure(case, flaw, dtype))
                    keep(self.report.failures[-1], trials.harness, self.settings)
                    break

    def _try_huge(self, space: Space, trials: Trials, dtype: str) -> None:
        settings, harness, gap = self.settings, trials.harness, "the domain or the free memory allows no such case"
        if space.probed:
            self.report.gaps.append(f"more than 2³¹ {dtype} elements: a reference cannot compute only some")
            return
        if settings.out or settings.inplace or settings.dtype_of or settings.build:
            self.report.gaps.append(f"more than 2³¹ {dtype} elements: not with out, inplace, dtype_of or build")
            return
        sampler = huge.Sampler(harness.kernel, harness.keywords, harness.indices, harness.library, harness.device)
        self._runner.use(sampler, 20 * settings.timeout)
        for spots in huge.huge_cases(space, dtype_named(dtype), settings.precision, Random(settings.seed)):
            verdict = trials.verdict(spots, self._runner.one(spots.request(spots.case)))
            self.report.cases += 1
            if verdict.flaw and OUT_OF_MEMORY.search(verdict.flaw.message):
                gap = gap and "the kernel ran out of memory"
                continue
            self.report.note(spots.case, dtype, verdict, math.prod(spots.whole.shape))
            gap = ""
            if verdict.flaw:
                cause = Cause("it shows past 2³¹ elements, so it is neither shrunk nor saved", "max_size=32768")
                self.report.failures.append(Failure(spots.case, spots.located(verdict.flaw), dtype, [cause]))
                break
        if gap:
            self.report.gaps.append(f"more than 2³¹ {dtype} elements: {gap}")
        self._runner.use(harness, settings.timeout)


def _is_taken(case: Case) -> bool:
    """A reference may take more than the domain that was found for it."""
    try:
        oracle_for(case, "standard")
    except SpecError:
        return False
    return True
