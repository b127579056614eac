"""Calls of one kernel, each counted in the report and judged."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from opsem.differential.cases import DEATHS, Case, Flaw, Verdict
from opsem.differential.dtypes import Array
from opsem.differential.errors import UsageError
from opsem.differential.generating.schedule import Schedule
from opsem.differential.judging.comparison import judge
from opsem.differential.judging.excuses import is_excused
from opsem.differential.judging.expectation import Expectation
from opsem.differential.reporting.report import Report
from opsem.differential.reporting.snippets import name_of
from opsem.differential.running.harness import Harness, Outcome, Request
from opsem.differential.running.isolation import Runner
from opsem.differential.running.named import NamedKernel
from opsem.differential.settings import Settings
from opsem.reference import TooLarge
from opsem.spec import Gradient, Operator, SpecError
from opsem.spec.gradients import DerivedGradient
from opsem.spec.operators import is_listed
from opsem.spec.sorts import INT, tensor_of


def is_sound(op: Operator) -> bool:
    """Built-in operators are proved to read in bounds, and a derived gradient reads where its operator does.

    Any other is watched on small cases, where that is cheap, and on each case that fails.
    """
    return is_listed(op) or isinstance(op, DerivedGradient)


def expected_cases(schedule: Schedule) -> Iterator[tuple[Case, Expectation]]:
    space, settings = schedule.space, schedule.settings
    is_watched, low_rank = not is_sound(space.op), max(2, space.simplest[0].rank)
    for cases in schedule:
        try:
            expectation = Expectation(cases[0], settings.precision)
            if is_watched and all(x.ndim <= low_rank and x.size < 256 for _, x in cases[0].tensors()):
                expectation.check_defined()
        except TooLarge:
            schedule.unheld += 1
            continue
        except SpecError as error:
            if settings.build and "requirement not met" in str(error):
                raise UsageError(f"build: the arguments that it made are not valid for {error}") from None
            raise
        if expectation.size <= 256 * schedule.effort.budget or space.domain.shapes:
            yield from ((case, expectation) for case in cases)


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
        _require_signature(kernel, example, settings.out)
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

    def count(self, outcome: Outcome) -> None:
        self.report.cases += 1
        self.report.kernel_seconds += outcome.seconds

    def call(self, request: Request) -> Outcome:
        self.count(outcome := self.runner.one(request))
        return outcome

    def verdict(self, expectation: Expectation, outcome: Outcome, precision: str | None = None) -> Verdict:
        if outcome.flaw:
            return Verdict(outcome.flaw)
        return judge(expectation, outcome.results, self.settings.library == "jax", precision)

    def flaw_of(self, case: Case, primed: bool = False, precision: str | None = None) -> Flaw | None:
        """If `primed`, after a call with other values, which shows a kernel that keeps state."""
        try:
            expectation = Expectation(case, precision or self.settings.precision)
        except SpecError:
            return Flaw("outside the domain", "")
        if primed:
            self.call(expectation.request(with_other_values(case)))
        flaw = self.verdict(expectation, outcome := self.call(expectation.request(case))).flaw
        return None if flaw and is_excused(self.harness, case, expectation, outcome, flaw) else flaw

    def unrefused(self, case: Case, breach: str) -> Flaw | None:
        """For arguments that are not valid: what is wrong, unless the kernel raises an error."""
        flaw = self.call(Request(case.arguments, {}, ())).flaw
        if flaw is not None and flaw.kind in ("exception", *DEATHS):
            return None if flaw.kind == "exception" else flaw
        broken = " ".join(breach.split())
        return Flaw("missing validation", f"the kernel raised no error, although these arguments break {broken}")


def _require_signature(kernel: Callable[..., Any], example: Case, takes_out: bool) -> None:
    function = kernel.function if isinstance(kernel, NamedKernel) else kernel
    options = [*example.options, "out"] if takes_out else [*example.options]
    try:
        inspect.signature(function, follow_wrapped=False).bind(*example.args, **dict.fromkeys(options))
    except ValueError:
        pass  # compiled code need not have a signature
    except TypeError as error:
        names = [*[name for name in example.arguments if name not in options], *[f"{name}=" for name in options]]
        call = f"{example.op.name}({', '.join(names)})"
        raise UsageError(f"{name_of(kernel)} cannot be called as a kernel of {call}: {error}") from None
