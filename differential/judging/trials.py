"""Calls of one kernel, each counted in the report and judged."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from opsem.differential.cases import DEATHS, Case, Flaw, Verdict
from opsem.differential.dtypes import Array
from opsem.differential.errors import Refused, UsageError
from opsem.differential.generating.builder import Batch
from opsem.differential.generating.schedule import Schedule
from opsem.differential.judging.agreement import agrees_with_reference
from opsem.differential.judging.comparison import judge
from opsem.differential.judging.oracle import Oracle
from opsem.differential.judging.references import oracle_for
from opsem.differential.operators import ImportedOperator
from opsem.differential.reporting.report import Report
from opsem.differential.reporting.reproducers import LastCase
from opsem.differential.reporting.snippets import name_of
from opsem.differential.running.harness import Harness, Request
from opsem.differential.running.isolation import Runner
from opsem.differential.running.libraries import flattened
from opsem.differential.running.named import NamedKernel
from opsem.differential.running.outcomes import UNSUPPORTED, Outcome
from opsem.differential.running.variants import first_wrap
from opsem.differential.settings import Settings
from opsem.spec import Gradient, Operator, SpecError
from opsem.spec.errors import TooLarge
from opsem.spec.gradients import DerivedGradient
from opsem.spec.operators import is_listed
from opsem.spec.parameters import signature_of
from opsem.spec.sorts import INT, tensor_of


class Job(NamedTuple):
    case: Case
    oracle: Oracle
    need: str | None
    seconds: float
    """What it took to make."""


def is_sound(op: Operator) -> bool:
    """Built-in operators are proved to read in bounds, and a derived gradient reads where its operator does.

    Any other is watched on small cases, where that is cheap, and on each case that fails.
    """
    return is_listed(op) or isinstance(op, DerivedGradient | ImportedOperator)


def jobs(schedule: Schedule, batches: Iterable[Batch]) -> Iterator[Job]:
    space, settings = schedule.space, schedule.settings
    is_watched, low_rank = not is_sound(space.op), max(2, space.simplest[0].rank)
    began = time.perf_counter()
    for cases, need in batches:
        try:
            oracle = oracle_for(cases[0], settings.precision)
            if is_watched and all(x.ndim <= low_rank and x.size < 256 for _, x in cases[0].tensors()):
                oracle.check_defined()
        except TooLarge:
            schedule.builder.unheld += 1
            continue
        except Refused as error:
            if space.domain.shapes and need:
                raise UsageError(f"shapes: {error}") from None
            schedule.builder.refused += 1
            schedule.builder.needs.pop(need or "", None)
            continue
        except SpecError as error:
            if settings.build and "requirement not met" in str(error):
                raise UsageError(f"build: the arguments that it made are not valid for {error}") from None
            raise
        seconds = time.perf_counter() - began
        if oracle.size <= 256 * schedule.effort.budget or space.domain.shapes or need:
            yield from (Job(replace(case, arguments=oracle.case.arguments), oracle, need, seconds) for case in cases)
        del oracle, cases  # they may be large
        began = time.perf_counter()


def with_other_values(case: Case) -> Case:
    """The same shapes with other floats. They vary, since many kernels give one result for every constant tensor."""

    def other(array: Array) -> Array:
        ramp = np.linspace(2, 3, array.size).reshape(array.shape)
        return ramp + np.allclose(array, ramp, 0.25)

    return replace(case.with_floats(other), origin=case.origin)


class Trials:
    def __init__(
        self, kernel: Callable[..., Any], example: Case, settings: Settings, runner: Runner, report: Report
    ) -> None:
        """`example` shows how the kernel is called. Only the names of its arguments matter."""
        self.settings, self.runner, self.report = settings, runner, report
        parameters = example.op.parameters
        self.harness = Harness(
            kernel,
            keywords=frozenset(p.name for p in parameters if p.keyword_only),
            indices=frozenset(p.name for p in parameters if p.type and p.type.sort is tensor_of(INT)),
            library=settings.library,
            device=settings.device,
            out=settings.out,
            inplace=example.convention.inplace,
            overwrites=example.convention.overwrites,
            is_gradient=isinstance(example.op, Gradient),
        )
        runner.use(self.harness, settings.timeout)
        names = [*example.arguments]
        keywords = [*example.options, *["out"] * settings.out]
        runner.ask(
            _require_signature, kernel, example.op.name, [name for name in names if name not in keywords], keywords
        )
        self.last_case = LastCase(self.harness, settings, is_kept=not runner.is_isolated)
        self.set_aside: list[str] = []
        """The results that are known to be wrong in the case at hand. They must not hide a fault of another."""
        self.is_hasty = False
        """Whether a costly case that only just fails may be left in doubt, as while a failure is looked into."""
        self.repeats = 0
        """How many failures shrank to one that was known."""

    @property
    def is_done(self) -> bool:
        if self.runner.is_lost or self.report.unmodelled:
            return True
        return len(self.report.failures) + self.repeats >= self.settings.max_failures

    def count(self, outcome: Outcome) -> None:
        self.report.cases += 1
        self.report.kernel_seconds += outcome.seconds
        for each in (outcome, *outcome.others):
            if each.emulated:
                self.report.note_emulated(each.emulated)

    def call(self, case: Case, request: Request) -> Outcome:
        self.last_case.write(case)
        self.count(outcome := self.runner.one(request))
        return outcome

    def first_wrap(self, case: Case) -> str | None:
        """From which shape like this case's an offset of a Triton kernel wraps."""
        return self.runner.ask(first_wrap, self.harness, oracle_for(case, self.settings.precision).request(case))

    def verdict(self, oracle: Oracle, outcome: Outcome) -> Verdict:
        """The first that fails, of all the ways in which the call has gone."""
        first = self._verdict(oracle, outcome)
        for other in () if first.flaw else outcome.others:
            is_same = not other.flaw and bytes_of(other.results) == bytes_of(outcome.results)
            verdict = first if is_same else self._verdict(oracle, other)
            if verdict.flaw:
                return verdict
            first.other_slopes[other.emulated.way if other.emulated else ""] = verdict.slopes
        return first

    def _verdict(self, oracle: Oracle, outcome: Outcome) -> Verdict:
        if outcome.flaw and outcome.flaw.kind == UNSUPPORTED:
            self.report.cannot_run(outcome.flaw.message)
            return Verdict(entries={"undecided": oracle.size})
        is_jax = self.settings.library == "jax"
        if outcome.flaw:
            verdict = Verdict(outcome.flaw)
        else:
            verdict = judge(oracle, outcome.results, is_jax, self.set_aside, self.is_hasty)
        return Verdict(outcome.emulated.explained(verdict.flaw)) if verdict.flaw and outcome.emulated else verdict

    def flaw_of(self, case: Case, primed: bool, before_run: Callable[[], None]) -> Flaw | None:
        """If `primed`, after a call with other values, which shows a kernel that keeps state."""
        try:
            oracle = oracle_for(case, self.settings.precision)
        except SpecError:
            return Flaw("outside the domain", "")
        case, oracle.before_run = replace(case, arguments=oracle.case.arguments), before_run
        if primed:
            self.call(other := with_other_values(case), oracle.request(other))
        verdict = self.verdict(oracle, outcome := self.call(case, oracle.request(case)))
        flaw = verdict.flaw or (Flaw("in doubt", "") if verdict.is_doubtful else None)
        return None if flaw and agrees_with_reference(self.harness, case, oracle, outcome, flaw) else flaw

    def unrefused(self, case: Case, breach: str) -> Flaw | None:
        """For arguments that are not valid: what is wrong, unless the kernel raises an error."""
        flaw = self.call(case, Request(case.arguments, {}, ())).flaw
        if flaw is not None and flaw.kind in ("exception", *DEATHS):
            return None if flaw.kind == "exception" else flaw
        broken = " ".join(breach.split())
        return Flaw("missing validation", f"the kernel raised no error, although these arguments break {broken}")


def bytes_of(results: Any) -> list[Any]:
    return [(part.shape, part.dtype, part.tobytes()) for part in map(np.asarray, flattened(results))]


def _require_signature(kernel: Callable[..., Any], name: str, positional: list[str], keywords: list[str]) -> None:
    function = kernel.function if isinstance(kernel, NamedKernel) else kernel
    try:
        signature_of(function, follow_wrapped=False).bind(*positional, **dict.fromkeys(keywords))
    except ValueError:
        pass  # compiled code need not have a signature
    except TypeError as error:
        call = f"{name}({', '.join([*positional, *[f'{keyword}=' for keyword in keywords]])})"
        raise UsageError(f"{name_of(kernel)} cannot be called as a kernel of {call}: {error}") from None
