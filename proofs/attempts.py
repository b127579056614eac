"""Runs the tactic on each definition once, and hands it the theorems that it may rest on."""

import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, cached_property, partial

from opsem.proofs.core.facts import Fact, RuleError, normal
from opsem.proofs.core.theorems import Stuck, Theorem, establish, specialisation
from opsem.proofs.efforts import PROVING, STANDARD
from opsem.proofs.tactics.auto import Auto
from opsem.proofs.tactics.congruence import is_best_as_written
from opsem.proofs.theorems import library
from opsem.spec import Claim, Definition, Expr
from opsem.spec.sorts import BOOL, INT
from opsem.spec.terms import FOLDS, ZERO, Kind, Term, make, node, subterms
from opsem.spec.theorems import Lemma, Restatement
from opsem.spec.traces import Step, Trace
from opsem.spec.work import at_most, own_budget, work_left


@dataclass(frozen=True)
class Failure:
    reason: Stuck | RuleError | None
    """None if the work ran out before any goal was stated."""
    tried: tuple[str, ...]

    @property
    def explanation(self) -> list[str]:
        if isinstance(self.reason, RuleError):
            return [str(self.reason)]
        lines = [f"tried: {'; '.join(self.tried)}"] if self.tried else []
        if self.reason is None or self.reason.is_out_of_work:
            lines.append('the work that is allowed ran out: effort="thorough" allows more')
        return lines


def is_built_in(trace: Trace) -> bool:
    module: str = trace.definition.function.__module__
    return module.startswith(("opsem.spec.", "opsem.proofs."))


@cache
def _positions() -> dict[Definition, int]:
    return {claim: position for position, claim in enumerate(library().values())}


class Available:
    """A library theorem sees only those before it, so no proof depends on what was proved earlier in a run."""

    def __init__(self, trace: Trace, only_built_in: bool = False) -> None:
        """With `only_built_in` it starts no proof of any other definition."""
        self.trace, self.only_built_in = trace, only_built_in

    def may_use(self, lemma: Definition) -> bool:
        positions = _positions()
        return positions[lemma] < positions.get(self.trace.definition, len(positions))

    @cached_property
    def automatic(self) -> list[Trace]:
        return [claim.trace() for claim in _positions() if isinstance(claim, Lemma) and self.may_use(claim)]

    def unfolds(self, trace: Trace) -> bool:
        return trace.definition in self.trace.unfolded

    def theorem(self, trace: Trace) -> Theorem | None:
        is_only_recalled = self.only_built_in and not is_built_in(trace)
        outcome = _outcomes.get(trace, (None,))[0] if is_only_recalled else attempt(trace)
        return outcome if isinstance(outcome, Theorem) else None

    def instance(self, lemma: Definition, *arguments: Term) -> Fact | None:
        theorem = self.theorem(lemma.trace()) if self.may_use(lemma) else None
        return specialisation(theorem, theorem.trace.at(arguments)) if theorem else None

    def is_proved(self, trace: Trace) -> bool:
        return self.theorem(trace) is not None

    def shows(self, claim: Term) -> bool:
        return False

    def is_total(self, trace: Trace) -> bool:
        return False

    def smooth_gradient(self, trace: Trace) -> None:
        """Only the core applies the chain rule."""

    def restatement(self, trace: Trace) -> Trace | None:
        restatements = (claim.trace() for claim in _positions() if isinstance(claim, Restatement))
        return next((known for known in restatements if known.results[0].args[0].payload[0] is trace), None)


def _further_steps(trace: Trace, available: Available) -> Iterator[tuple[str, tuple[Term, Step]]]:
    """Steps that a claim with no induction of its own may lack, each with a description and a measure."""
    if not isinstance(trace.definition, Claim) or trace.measure is not None:
        return
    calls = [part for part in subterms(trace.results) if part.kind is Kind.CALL and not part.level]
    restated = [(available.restatement(part.payload[0]), part.args) for part in calls]
    cited = [
        make(Kind.CALL, BOOL, args, (law, 0)) for law, args in restated if law and available.may_use(law.definition)
    ]
    if cited:
        yield "the plain form of an operator", (ZERO, Step(node(Kind.AND, *cited), cited=True))
    folds = [part for part in subterms([normal(trace.results[0])]) if part.kind in (*FOLDS, Kind.RECURSE)]
    for given in trace.variables:
        if given.sort is INT and any(given in fold.args[0].free and fold.kind is not Kind.ALL for fold in folds):
            fewer = tuple((Expr(given) - 1).term if other is given else other for other in trace.variables)
            yield f"induction on {given}", (given, Step(make(Kind.CALL, BOOL, fewer, (trace, 0)), cited=True))


_under_way: ContextVar[tuple[Trace, ...]] = ContextVar("under_way", default=())
_outcomes: dict[Trace, tuple[Theorem | Failure, float]] = {}
"""Each with the work that it was allowed."""

_BUILT_IN_WORK = 5 * STANDARD
_LEMMA_SHARE, _FIRST_TRY_SHARE = 0.6, 0.75
"""Of the work that is left, for a definition that the proof rests on, and for a proof that has other steps to try."""


def attempt(trace: Trace, doubt: Callable[[], None] | None = None) -> Theorem | Failure:
    """With the work that is left. The built-in definitions are known to be proved soon, so they cost nothing."""
    if trace in _under_way.get():
        return Failure(RuleError(f"{trace} rests on itself"), ())
    allowed = work_left() * (_LEMMA_SHARE if _under_way.get() else 1)
    if is_built_in(trace) or allowed == math.inf:
        allowed = _BUILT_IN_WORK if is_built_in(trace) else PROVING * STANDARD
    outcome, was_allowed = _outcomes.get(trace, (None, 0))
    if outcome is None or (isinstance(outcome, Failure) and allowed > 1.5 * was_allowed):
        token = _under_way.set((*_under_way.get(), trace))
        try:
            outcome = Failure(None, ())
            with own_budget(allowed) if is_built_in(trace) else at_most(allowed):
                outcome = attempt_anew(trace, doubt)
            _outcomes[trace] = outcome, allowed
        finally:
            _under_way.reset(token)
    return outcome


def attempt_anew(trace: Trace, doubt: Callable[[], None] | None) -> Theorem | Failure:
    available = Available(trace)
    tactic = Auto(available, doubt)
    prove = partial(establish, trace, tactic, available.theorem, available.restatement, as_written=is_best_as_written)
    further = list(_further_steps(trace, available))
    reasons: list[Stuck | RuleError | None] = []
    for description, induction in [("", None), *further]:
        if description:
            tactic.tried[description] = None
        try:
            with at_most(work_left() * (_FIRST_TRY_SHARE if further else 1)):
                return prove(induction)
            reasons.append(None)
        except (Stuck, RuleError) as reason:
            reasons.append(reason.with_traceback(None))  # or it would keep the whole search alive
            reason.__context__ = None
        except RecursionError:
            reasons.append(RuleError("its terms are nested too deeply"))
    return Failure(reasons[0], tuple(tactic.tried))
