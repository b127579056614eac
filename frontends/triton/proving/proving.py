"""Putting claims to the prover. The paths of a launcher mostly need the same ones, so each is proved once."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache

import z3

from opsem.proofs.claims import theorem_that
from opsem.proofs.core.smt import Overdue, Script, Solver
from opsem.proofs.core.theorems import Theorem
from opsem.spec.simplify import op
from opsem.spec.sorts import REAL
from opsem.spec.terms import FALSE, TRUE, Kind, Term, conjuncts, contains, subterms

BRIEF, USUAL, LONG = 60_000, 1_000_000, 6_000_000
"""The work for a guess, for a claim about indices, and for one about values."""
_GLANCE = 20_000
"""Z3's steps, in a first look for a counterexample."""

type Theorems = dict[tuple[tuple[Term, ...], Term], Theorem | float]
"""By hypotheses and conclusion: the theorem, or the work with which none was found."""


@dataclass
class Prover:
    """What holds on one path."""

    general: Sequence[Term]
    """What other paths are likely to share."""
    particular: Sequence[Term]
    """The rest: the ranges of sizes, and the value of a block's size."""
    theorems: Theorems = field(default_factory=dict)

    @property
    def facts(self) -> list[Term]:
        return [*self.general, *self.particular]

    def shows(self, hypotheses: Sequence[Term], claim: Term, work: float = USUAL) -> bool:
        if self.shows_in_general(hypotheses, claim, work):
            return True
        return self._has_theorem(conjuncts(*self.facts, *hypotheses), claim, work)

    def is_impossible(self) -> bool:
        return self._has_theorem(
            conjuncts(*[fact for fact in self.facts if not contains(fact, Kind.ALL)]), FALSE, BRIEF
        )

    def shows_in_general(self, hypotheses: Sequence[Term], claim: Term, work: float) -> bool:
        hypotheses = conjuncts(*hypotheses)
        if claim is TRUE or FALSE in hypotheses:
            return True
        mentioned = claim.free.union(*[each.free for each in hypotheses])
        general = [fact for fact in self.general if _is_relevant(fact, mentioned)]
        return self._has_theorem(conjuncts(*general, *hypotheses), claim, work)

    def _has_theorem(self, hypotheses: tuple[Term, ...], claim: Term, work: float) -> bool:
        key = hypotheses, claim
        if key not in self.theorems:
            answer = _glance(hypotheses, claim)
            self.theorems[key] = math.inf if answer == z3.sat else 0.0
            work = max(work, BRIEF) if answer == z3.unsat else work
        if not isinstance(known := self.theorems[key], Theorem) and known < work:
            known = self.theorems[key] = theorem_that(hypotheses, claim, work) or work
        return isinstance(known, Theorem)


def _glance(hypotheses: Sequence[Term], claim: Term) -> z3.CheckSatResult:
    """Whether it has a counterexample, if Z3 understands it in full. That shows far sooner than tactics give up."""
    claims = [*hypotheses, op(Kind.NOT, claim)]
    if any(part.sort is REAL or part.kind is Kind.LAMBDA for part in subterms(claims)):
        return z3.unknown
    with suppress(Overdue):
        return Solver(Script(claims, linear=False), _GLANCE, _context()).check()
    _context.cache_clear()
    return z3.unknown


@cache
def _context() -> z3.Context:
    return z3.Context()


def _is_relevant(fact: Term, mentioned: frozenset[Term]) -> bool:
    """Sizes always are. A stride, a block or the elements of a tensor only if the claim speaks of them."""
    return all(part in mentioned or ".shape[" in part.payload.partition(" ")[0].partition("(")[0] for part in fact.free)


def is_particular(guard: Term) -> bool:
    """Whether it only gives a range, as in the choice of a number of warps."""
    is_arithmetic = any(part.kind in (Kind.MOD, Kind.FLOORDIV) for part in subterms([guard]))
    comparison = guard.args[0] if guard.kind is Kind.NOT else guard
    return guard.kind is not Kind.EQ and not is_arithmetic and any(side.kind is Kind.CONST for side in comparison.args)
