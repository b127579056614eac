"""Runs the tactic on each definition once, and hands it the theorems that it may rest on."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, cached_property, partial

from opsem.proofs.core.facts import Fact, RuleError, normal
from opsem.proofs.core.theorems import Stuck, Theorem, establish, specialisation
from opsem.proofs.tactics.auto import Auto
from opsem.proofs.tactics.congruence import is_best_as_written
from opsem.proofs.theorems import library
from opsem.spec import Claim, Definition, Expr
from opsem.spec.sorts import BOOL, INT
from opsem.spec.terms import FOLDS, ZERO, Kind, Term, make, node, subterms
from opsem.spec.theorems import Lemma, Restatement
from opsem.spec.traces import Step, Trace


@dataclass(frozen=True)
class Failure:
    reason: Stuck | RuleError
    tried: tuple[str, ...]


@cache
def _positions() -> dict[Definition, int]:
    return {claim: position for position, claim in enumerate(library().values())}


class Available:
    """A library theorem sees only those before it, so no proof depends on what was proved earlier in a run."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace

    def may_use(self, lemma: Definition) -> bool:
        positions = _positions()
        return positions[lemma] < positions.get(self.trace.definition, len(positions))

    @cached_property
    def automatic(self) -> list[Trace]:
        return [claim.trace() for claim in _positions() if isinstance(claim, Lemma) and self.may_use(claim)]

    def unfolds(self, trace: Trace) -> bool:
        return trace.definition in self.trace.unfolded

    def theorem(self, trace: Trace) -> Theorem | None:
        outcome = attempt(trace)
        return outcome if isinstance(outcome, Theorem) else None

    def instance(self, lemma: Definition, *arguments: Term) -> Fact | None:
        theorem = self.theorem(lemma.trace()) if self.may_use(lemma) else None
        return specialisation(theorem, theorem.trace.at(arguments)) if theorem else None

    def is_proved(self, trace: Trace) -> bool:
        return self.theorem(trace) is not None

    def smooth_gradient(self, trace: Trace) -> None:
        """Only the core applies the chain rule."""

    def restatement(self, trace: Trace) -> Trace | None:
        restatements = (claim.trace() for claim in _positions() if isinstance(claim, Restatement))
        return next((known for known in restatements if known.results[0].args[0].payload[0] is trace), None)


def _further_steps(trace: Trace, available: Available) -> Iterator[tuple[str, Term, Step]]:
    """Steps that a claim with no induction of its own may lack, each with a description and a measure."""
    if not isinstance(trace.definition, Claim) or trace.measure is not None:
        return
    calls = [part for part in subterms(trace.results) if part.kind is Kind.CALL and not part.level]
    restated = [(available.restatement(part.payload[0]), part.args) for part in calls]
    cited = [
        make(Kind.CALL, BOOL, args, (law, 0)) for law, args in restated if law and available.may_use(law.definition)
    ]
    if cited:
        yield "the plain form of an operator", ZERO, Step(node(Kind.AND, *cited), cited=True)
    folds = [part for part in subterms([normal(trace.results[0])]) if part.kind in (*FOLDS, Kind.RECURSE)]
    for given in trace.variables:
        if given.sort is INT and any(given in fold.args[0].free and fold.kind is not Kind.ALL for fold in folds):
            fewer = tuple((Expr(given) - 1).term if other is given else other for other in trace.variables)
            yield f"induction on {given}", given, Step(make(Kind.CALL, BOOL, fewer, (trace, 0)), cited=True)


_under_way: ContextVar[tuple[Trace, ...]] = ContextVar("under_way", default=())


_outcomes: dict[Trace, Theorem | Failure] = {}


def attempt(trace: Trace, doubt: Callable[[], None] | None = None) -> Theorem | Failure:
    if trace in _outcomes:
        return _outcomes[trace]
    if trace in _under_way.get():
        raise RuntimeError(f"a library lemma is triggered by a definition that it rests on: {_under_way.get()}")
    token = _under_way.set((*_under_way.get(), trace))
    try:
        return _outcomes.setdefault(trace, attempt_anew(trace, doubt))
    finally:
        _under_way.reset(token)


def attempt_anew(trace: Trace, doubt: Callable[[], None] | None) -> Theorem | Failure:
    available = Available(trace)
    tactic = Auto(available, doubt)
    prove = partial(establish, trace, tactic, available.theorem, available.restatement, as_written=is_best_as_written)
    try:
        return prove(None)
    except (Stuck, RuleError) as reason:
        first = reason
    except RecursionError:
        first = RuleError("its terms are nested too deeply")
    for description, measure, step in _further_steps(trace, available):
        tactic.tried[description], tactic.work = None, tactic.work // 2
        try:
            return prove((measure, step))
        except (Stuck, RuleError, RecursionError):
            continue
    return Failure(first, tuple(tactic.tried))
