"""Runs the tactic on each definition once, and hands it the theorems that it may rest on."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property

from opsem.proofs.kernel.facts import KernelError, normal
from opsem.proofs.kernel.theorems import Stuck, Theorem, establish
from opsem.proofs.tactics.auto import Auto
from opsem.proofs.theorems import library
from opsem.spec import Claim, Definition, Expr
from opsem.spec.sorts import INT
from opsem.spec.terms import FOLDS, Kind, Term, make, subterms
from opsem.spec.theorems import Lemma, Restatement
from opsem.spec.traces import Step, Trace


@dataclass(frozen=True)
class Failure:
    reason: Stuck | KernelError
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
    def _automatic(self) -> list[Trace]:
        return [claim.trace() for claim in _positions() if isinstance(claim, Lemma) and self.may_use(claim)]

    def automatic(self) -> list[Trace]:
        return self._automatic

    def unfolds(self, trace: Trace) -> bool:
        return trace.definition in self.trace.unfolded

    def theorem(self, trace: Trace) -> Theorem | None:
        outcome = attempt(trace)
        return outcome if isinstance(outcome, Theorem) else None

    def is_proved(self, trace: Trace) -> bool:
        return self.theorem(trace) is not None

    def smooth_gradient(self, trace: Trace) -> None:
        """Only the kernel applies the chain rule."""

    def restatement(self, trace: Trace) -> Trace | None:
        restatements = (claim.trace() for claim in _positions() if isinstance(claim, Restatement))
        return next((known for known in restatements if known.results[0].args[0].payload[0] is trace), None)


def _inductions(trace: Trace) -> Iterator[tuple[Term, Step]]:
    """For each parameter that counts the steps of a fold: the theorem itself, at one step fewer."""
    if isinstance(trace.definition, Claim) and trace.measure is None:
        folds = [part for part in subterms([normal(trace.results[0])]) if part.kind in (*FOLDS, Kind.RECURSE)]
        for given in trace.variables:
            if given.sort is INT and any(given in fold.args[0].free and fold.kind is not Kind.ALL for fold in folds):
                fewer = tuple((Expr(given) - 1).term if other is given else other for other in trace.variables)
                yield given, Step(make(Kind.CALL, trace.results[0].sort, fewer, (trace, 0)), cited=True)


@cache
def attempt(trace: Trace) -> Theorem | Failure:
    available = Available(trace)
    tactic = Auto(available)
    try:
        return establish(trace, tactic, available.theorem, available.restatement)
    except (Stuck, KernelError) as reason:
        first = reason
    except RecursionError:
        first = KernelError("its terms are nested too deeply")
    for induction in _inductions(trace):
        tactic.tried[f"induction on {induction[0]}"] = None
        try:
            return establish(trace, tactic, available.theorem, available.restatement, induction)
        except (Stuck, KernelError):
            continue
    return Failure(first, tuple(tactic.tried))
