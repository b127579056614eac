"""From an attempt at a proof to a verdict: proved, refuted, vacuous or unknown."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial, reduce
from typing import Literal

from opsem.proofs.attempts import Available, Failure, attempt
from opsem.proofs.core.exact import exact
from opsem.proofs.core.facts import RuleError, conjunction, normal
from opsem.proofs.core.lines import ADJOINT, CONCLUSION, Line, Role
from opsem.proofs.core.obligations import obligations
from opsem.proofs.core.theorems import Stuck, Theorem
from opsem.proofs.counterexamples.search import Example, find
from opsem.proofs.tactics.auto import Auto
from opsem.proofs.theorems import library
from opsem.spec import Expr, Gradient, exists
from opsem.spec.adjoints import differentiable_inputs, float_results
from opsem.spec.conditions import infinite_constant
from opsem.spec.expr import function
from opsem.spec.gradients import DerivedGradient
from opsem.spec.operators import is_listed
from opsem.spec.sorts import INT, REAL
from opsem.spec.terms import FALSE, Kind, Term, conjuncts, contains, make, substitute, zero_of
from opsem.spec.traces import Trace

Status = Literal["proved", "refuted", "vacuous", "unknown"]
SATISFIABLE = "the requirements can be met"


@dataclass(frozen=True)
class Verdict:
    trace: Trace
    status: Status
    lines: Sequence[Line]
    """The outline as far as it is known."""
    theorem: Theorem | None = None
    at_fault: Line | None = None
    """The goal that is false or stuck. None if it is the requirements that could not be met."""
    example: Example | None = None
    """An input at which that goal is false."""
    why: str = ""


def _given(lines: Sequence[Line]) -> list[Term]:
    return [line.claim for line in lines if line.role in (Role.HYPOTHESIS, Role.ASSUMPTION)]


def _known(hypotheses: Sequence[Term]) -> tuple[Term, ...]:
    return conjuncts(conjunction(map(normal, hypotheses)))


def _plain_function(given: Term, style: int) -> Term:
    """One that meets many hypotheses about a whole type: zero, an argument, or the sum of the arguments."""
    *takes, gives = given.sort.parts

    def value(*arguments: Expr) -> Expr:
        alike = [argument for argument in arguments if argument.term.sort is gives]
        if style and alike:
            return reduce(Expr.__add__, alike) if style == 2 and gives in (INT, REAL) else alike[0]
        return Expr(zero_of(gives) if gives.is_scalar else make(Kind.LIST, gives))

    return function(takes, value)


def _search(trace: Trace, hypotheses: list[Term], claim: Term, **how: bool) -> Example | None:
    """A hypothesis about a whole type cannot be run, so it is proved of particular functions."""
    hypotheses = list(conjuncts(*hypotheses))
    boundless = [h for h in hypotheses if contains(normal(h), Kind.EVERY)]
    if not boundless:
        return find(trace, hypotheses, claim, **how)
    functions = [given for given in trace.variables if given.sort.is_function]
    for style in range(3):
        values = {given: _plain_function(given, style) for given in functions}
        rest = [substitute(h, values) for h in hypotheses if h not in boundless]
        wanted = conjunction(normal(substitute(h, values)) for h in boundless)
        if Auto(Available(trace))(_known(rest), wanted):
            example = find(trace, rest, substitute(claim, values), **how)
            if example is not None:
                return example | {given: Named(value) for given, value in values.items()}
    return None


class Named:
    def __init__(self, formula: Term) -> None:
        self.formula = formula

    def __call__(self, *arguments: object) -> object:
        return exact(self.formula, {})(*arguments)

    def __repr__(self) -> str:
        return repr(self.formula)


def _has_entry(whole: Expr) -> Expr:
    return whole.shape >= 1 if whole.term.sort.is_tensor else exists(whole.len, lambda k: _has_entry(whole[k]))


def _not_empty(trace: Trace) -> Iterator[Term]:
    """A gradient's law says nothing of empty tensors, so its assumptions must allow others."""
    if isinstance(trace.definition, Gradient):
        forward, ours = trace.definition.forward(trace)
        inputs = [ours[given] for given in differentiable_inputs(forward)]
        yield from (
            _has_entry(Expr(whole)).term for whole in (*trace.variables[: len(float_results(forward))], *inputs)
        )


def _unmet(trace: Trace, lines: Sequence[Line]) -> Verdict | None:
    hypotheses = _given(lines)
    if any(line.role is Role.ASSUMPTION for line in lines):
        hypotheses += _not_empty(trace)
    if _search(trace, hypotheses, FALSE) is not None:
        return None
    if Auto(Available(trace))(_known(hypotheses), FALSE):
        return Verdict(trace, "vacuous", lines, why="no input meets all of the hypotheses")
    return Verdict(trace, "unknown", lines, why="no input was found that meets all of the hypotheses")


def _statement(trace: Trace) -> list[Line]:
    lines = []
    try:
        for line in obligations(trace, Available(trace), (), None):
            lines.append(replace(line, statement=line.claim))
    except RuleError:
        pass  # the attempt met the same refusal, and it is reported from there
    return lines


def _is_easy(trace: Trace, lines: Sequence[Line], line: Line) -> bool:
    """Most goals that come after a stuck one are plainly true, and proving that is quicker than a search."""
    known = _known(_given(lines))
    return line.title not in (CONCLUSION, ADJOINT) and bool(Auto(Available(trace))(known, normal(line.claim), True))


def _refutation(trace: Trace, lines: Sequence[Line], line: Line, brief: bool = False) -> Example | None:
    if line.wording is infinite_constant:
        return None  # an infinite constant is outside the theory, not wrong
    lenient = all(known.role is not Role.DEFINED for known in lines)
    return _search(trace, _given(lines), line.claim, lenient=lenient, brief=brief)


class _Refuted(Exception):
    def __init__(self, found: Verdict) -> None:
        self.found = found


def _look_for_counterexample(trace: Trace) -> None:
    """Giving up on a proof takes far longer than a brief search, which most false claims do not survive."""
    lines = _statement(trace)
    for k, line in enumerate(lines):
        is_law = line.title == CONCLUSION or line.forms is not None
        if is_law and (example := _refutation(trace, lines[:k], line, brief=True)) is not None:
            raise _Refuted(Verdict(trace, "refuted", lines, at_fault=line, example=example))


@cache
def verdict(trace: Trace) -> Verdict:
    made = trace.definition
    is_doubted = not (is_listed(made) or library().get(made.name) is made or isinstance(made, DerivedGradient))
    try:
        outcome = attempt(trace, partial(_look_for_counterexample, trace) if is_doubted else None)
    except _Refuted as refuted:
        return refuted.found
    if isinstance(outcome, Theorem):
        return _unmet(trace, outcome.lines) or Verdict(trace, "proved", outcome.lines, outcome)
    return _judged(trace, outcome)


def _judged(trace: Trace, failure: Failure) -> Verdict:
    lines, stuck = _statement(trace), failure.reason if isinstance(failure.reason, Stuck) else None
    shown = {line.claim for line in stuck.shown} if stuck else set()
    doubts = [k for k, line in enumerate(lines) if line.role is Role.GOAL and line.claim not in shown]
    doubts = [k for k in doubts if not _is_easy(trace, lines[:k], lines[k])]
    # A gradient that runs and gives a wrong value tells more than one that fails to run.
    gradient = trace.definition
    runs = isinstance(gradient, Gradient) and Available(trace).is_proved(gradient.forward(trace)[0])
    for k in sorted(doubts, key=lambda k: not (runs and lines[k].title == ADJOINT)):
        granted = [replace(lines[before], role=Role.ASSUMPTION) for before in doubts if before < k]
        is_brief = bool(granted) and lines[k].title == ADJOINT and lines[doubts[0]].title != ADJOINT
        if (example := _refutation(trace, [*lines[:k], *granted], lines[k], is_brief)) is not None:
            return Verdict(trace, "refuted", lines, at_fault=lines[k], example=example)
    if (unmet := _unmet(trace, lines)) and unmet.status == "vacuous":
        return unmet
    if stuck is None:
        return Verdict(trace, "unknown", lines, at_fault=lines[-1], why=str(failure.reason))
    example = _refutation(trace, stuck.shown, stuck.line) if stuck.line.role is Role.STEP else None
    why = "this step is false" if example is not None else f"tried: {'; '.join(failure.tried)}"
    return Verdict(trace, "unknown", lines, at_fault=stuck.line, example=example, why=why)
