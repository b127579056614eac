"""`@theorem`, and the words for steps of a proof."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

from opsem.spec.definitions import Definition
from opsem.spec.errors import DefinitionError
from opsem.spec.expr import Expr, lift
from opsem.spec.sorts import BOOL, INT
from opsem.spec.terms import Kind, Term, make, subterms
from opsem.spec.traces import Recorder, Requirement, Step, Trace, implication, top_recorder


class Claim(Definition):
    """A statement to prove. A call of it stands for "its hypotheses imply its conclusion"."""

    noun = "theorem"
    inherits_requirements = False

    def _result(self, value: Any) -> Term:
        return lift(value, BOOL)

    def _fill(self, trace: Trace) -> None:
        super()._fill(trace)
        if trace.is_tuple:
            raise DefinitionError(f"{self.name} returns a tuple: join its claims with &")
        stated = [trace.meaning(0), *[step.claim for step in trace.steps if not step.cited]]
        for term in subterms([*stated, *([trace.measure] if trace.measure else [])]):
            if term.kind is Kind.CALL and term.payload[0] is trace:
                raise DefinitionError(f"{self.name} can only mention itself inside use(...)")
        cited = subterms(step.claim for step in trace.steps if step.cited)
        if trace.measure is None and any(term.kind is Kind.CALL and term.payload[0] is trace for term in cited):
            raise DefinitionError(f"{trace} uses itself, so it must say what gets smaller: write induction(n)")

    def meaning(self, trace: Trace, which: int) -> Term:
        return implication([hypothesis.condition for hypothesis in super().needs(trace)], trace.results[0])

    def needs(self, trace: Trace) -> list[Requirement]:
        return []

    def _called(self, trace: Trace, arguments: tuple[Term, ...], caller: Recorder) -> Expr:
        if not trace.results and caller.trace is not trace:
            raise DefinitionError(f"{self.name} and {caller.trace} rest on each other")
        return Expr(make(Kind.CALL, BOOL, arguments, (trace, 0)))


class Lemma(Claim):
    """A library theorem that the prover tries unasked, where its `trigger` says."""


class Restatement(Claim):
    """A library theorem `op(...) == formula`. Gradient laws differentiate the formula in the operator's place."""


def theorem(function: Callable[..., Any]) -> Claim:
    """State a claim: `require` gives its hypotheses, and the function returns its conclusion."""
    return Claim(function)


def _proof(word: str) -> Trace:
    trace = top_recorder(word).trace
    if not isinstance(trace.definition, Claim):
        raise DefinitionError(f"{word} is a step of a proof, so it belongs in a @theorem")
    return trace


def have(claim: Any) -> None:
    """Prove this first, and then take it as known."""
    _proof("have").steps.append(Step(lift(claim, BOOL)))


def use(*instances: Any) -> None:
    """Take instances of theorems as known: `use(lemma(x, 1))`, `use(for_all(n, lambda k: lemma(x, k)))`."""
    _proof("use").steps.extend(Step(lift(instance, BOOL), cited=True) for instance in instances)


def calculation(*equal: Any) -> None:
    """Prove each value equal to the next."""
    for before, after in pairwise(equal):
        have(Expr(lift(before)) == after)


def induction(measure: Any) -> None:
    """Let the proof `use` this very theorem wherever `measure` is smaller and not negative."""
    trace = _proof("induction")
    if trace.measure is not None:
        raise DefinitionError(f"{trace} has two inductions: move one to a lemma")
    trace.measure = lift(measure, INT)


def unfolding(*abstractions: Definition) -> None:
    """Let the proof see the bodies of definitions that it would keep folded, such as `numel`."""
    _proof("unfolding").unfolded.extend(abstractions)


def trigger(*calls: Expr) -> None:
    """Have the prover try this library theorem wherever it meets all of these calls of abstractions."""
    _proof("trigger").triggers.append(tuple(call.term for call in calls))
