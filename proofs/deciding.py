"""The order of work on one choice of a definition's options: test, prove, and if that fails look harder for a fault."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from opsem.proofs import efforts
from opsem.proofs.attempts import Available, Failure, attempt, is_built_in
from opsem.proofs.core.adjoint_law import has_elements
from opsem.proofs.core.exact import Interpreter
from opsem.proofs.core.facts import RuleError, conjunction
from opsem.proofs.core.infinities import over_reals
from opsem.proofs.core.lines import ADJOINT, CONCLUSION, Line, Role
from opsem.proofs.core.obligations import obligations
from opsem.proofs.core.smt import Overdue
from opsem.proofs.core.theorems import Stuck, Theorem
from opsem.proofs.core.trials import Example, Trials
from opsem.proofs.core.verdicts import Verdict, judge, says_something
from opsem.proofs.counterexamples.sampling import Sampler
from opsem.proofs.counterexamples.search import candidates
from opsem.proofs.tactics.auto import Auto
from opsem.spec.conditions import Topic
from opsem.spec.terms import FALSE, Term, conjuncts
from opsem.spec.traces import Trace
from opsem.spec.work import at_most, own_budget, spend, work_left

_ENOUGH_AGREED = 3
_MOST_SAMPLES, _MOST_FURTHER_SAMPLES = 16, 64
_STEPS = 200_000
"""Of the exact interpreter, for an input that a search has reason to try."""
_NO_VALUE = "the operator has no value there, though floats may give it one: guard that part with where"


@dataclass
class Outcome:
    """A verdict, and what a report needs to explain it."""

    verdict: Verdict
    lines: Sequence[Line] = ()
    """The obligations, as far as they are known."""
    stuck_at: Line | None = None
    against: Example | None = None
    """An input at which that line, a step of the proof, is false."""
    why: list[str] = field(default_factory=list)


def _given(lines: Sequence[Line]) -> list[Term]:
    return [line.claim for line in lines if line.role in (Role.HYPOTHESIS, Role.ASSUMPTION)]


class _Refuted(Exception):
    pass


class _Inquiry:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.tactic = trace, Auto(Available(trace))
        self.trials = Trials(trace, self.tactic)
        self.theorem: Theorem | None = None
        self.outcome = Outcome(judge(self.trials, None))

    @cached_property
    def sampler(self) -> Sampler:
        return Sampler(self.trials)

    @cached_property
    def statement(self) -> list[Line]:
        """The obligations without the proof's own steps."""
        lines = []
        with suppress(RuleError), at_most(work_left() / 3):  # the attempt reports a refusal
            for line in obligations(self.trace, Available(self.trace, only_built_in=True), (), None):
                lines.append(replace(line, statement=line.claim))
        return lines

    def run(self) -> None:
        self._test()
        failure = None if self.trials.fault else self._prove()
        if self.theorem and not says_something(self.trials, self.theorem):
            self._find_an_input(self.theorem)
        elif failure and not self.trials.fault:
            self._look_for_a_fault(failure)
        if self.trials.fault:
            with at_most(efforts.SHRINKING * work_left()):
                self.sampler.shrink()
        self.outcome.verdict = judge(self.trials, self.theorem)
        self.outcome.lines = self.theorem.lines if self.theorem else self.statement
        if self.outcome.verdict.status == "unknown":
            self.outcome.verdict = judge(self.trials, self.theorem, self.tactic)

    def _test(self) -> None:
        most = efforts.TESTING_BUILT_IN if is_built_in(self.trace) else efforts.TESTING_OTHERS
        usual = min(efforts.TESTING * work_left(), most)
        with at_most(efforts.TESTING_AT_MOST * work_left()):
            least_left = work_left() - usual
            for _ in range(_MOST_SAMPLES):
                if self.trials.fault or (work_left() < least_left and self.trials.agreed >= _ENOUGH_AGREED):
                    break
                self.sampler.test_one_more()
        with at_most(usual):
            self.sampler.test_zeros()

    def _prove(self) -> Failure | None:
        found: Theorem | Failure = Failure(None, ())
        with suppress(_Refuted), at_most(efforts.PROVING * work_left()):
            found = attempt(self.trace, None if is_built_in(self.trace) else self._doubt)
        if isinstance(found, Failure):
            return found
        self.theorem = found
        return None

    def _doubt(self) -> None:
        """Giving up on a proof takes far longer than a brief search, which most false claims do not survive."""
        with at_most(efforts.TESTING * 3 * work_left()):
            for k, line in enumerate(self.statement):
                if line.title == CONCLUSION or line.forms is not None:
                    self._search(_given(self.statement[:k]), line, brief=True)
        if self.trials.fault:
            raise _Refuted

    def _search(self, hypotheses: Sequence[Term], line: Line, brief: bool = False) -> None:
        in_full = line.title not in (CONCLUSION, ADJOINT)
        for example, likely in candidates(self.trace, hypotheses, line.claim, brief):
            if self.trials.fault or self.trials.run(example, _STEPS, likely, in_full):
                return

    def _find_an_input(self, theorem: Theorem) -> None:
        """One of which the theorem speaks. Its assumptions may help to find that, but do not judge it."""
        is_partial = theorem.assumptions or theorem.has_kinks
        hypotheses = [*_given(theorem.lines), *([has_elements(self.trace.variables)] if is_partial else [])]
        with at_most(work_left() / 2):
            for example, _ in candidates(self.trace, hypotheses, FALSE):
                self.trials.seeks_smooth = True
                if self.trials.run(example, _STEPS) or says_something(self.trials, theorem):
                    return
        wanted = "at which the operator is differentiable" if self.trials.met else "that meets all of the hypotheses"
        if self.trials.smooth:
            wanted += " and of which the law speaks: the requirements hold it at what may be a kink"
        self.outcome.why = [f"no input was found {wanted}"]

    def _look_for_a_fault(self, failure: Failure) -> None:
        stuck = failure.reason if isinstance(failure.reason, Stuck) else None
        self.outcome.stuck_at, self.outcome.why = stuck.line if stuck else None, failure.explanation
        with at_most(work_left() / 3):
            for _ in range(_MOST_FURTHER_SAMPLES):
                if not self.trials.fault:
                    self.sampler.test_one_more()
        if stuck and stuck.line.role is Role.STEP and not self.trials.fault:
            with at_most(work_left() / 4):
                self._look_against(stuck)
        lines, shown = self.statement, {line.claim for line in stuck.shown} if stuck else set()
        doubts = [k for k, line in enumerate(lines) if line.role is Role.GOAL and line.claim not in shown]
        for k in doubts:
            with at_most(work_left() * (0.8 if k == doubts[-1] else 0.5)):
                if not self.trials.fault and not self._is_easy(lines[:k], lines[k]):
                    self._search(_given(lines[:k]), lines[k])

    def _is_easy(self, lines: Sequence[Line], line: Line) -> bool:
        """Most goals that come after a stuck one are plainly true, and proving that is quicker than a search."""
        if line.title in (CONCLUSION, ADJOINT):
            return False
        known = conjuncts(conjunction(map(over_reals, _given(lines))))
        return self.tactic(known, over_reals(line.claim), True) is not None

    def _look_against(self, stuck: Stuck) -> None:
        hypotheses = _given(stuck.shown)
        for example, likely in candidates(self.trace, hypotheses, stuck.line.claim):
            value = Interpreter(_STEPS, likely=likely).at(example)
            with suppress(ArithmeticError):
                if all(map(value, hypotheses)) and not value(stuck.line.claim):
                    why = _NO_VALUE if stuck.line.title == Topic.REALS.value else "this step is false"
                    self.outcome.against, self.outcome.why = example, [why]
                    return


def decide(trace: Trace) -> Outcome:
    """With the work that is left."""
    inquiry = None
    with suppress(RecursionError), at_most(work_left()):
        inquiry = _Inquiry(trace)
        try:
            inquiry.run()
        except Overdue:
            inquiry.outcome.why.append("Z3 did not stop at its limit")
            spend(work_left())  # or each further choice of options could take as long
    if inquiry is None:
        return Outcome(Verdict(None, trace, "unknown"), why=Failure(None, ()).explanation)
    if inquiry.outcome.verdict.status == "unknown":
        with own_budget(math.inf):  # the work may have run out, and with no tactic this takes little
            inquiry.outcome.verdict = judge(inquiry.trials, inquiry.theorem)
    return inquiry.outcome
