"""An inequality between products of integers, by putting a bound in the place of one factor after another."""

from collections.abc import Iterator
from functools import cache

import z3

from opsem.proofs.core.facts import Fact, decide
from opsem.proofs.counterexamples.models import Models
from opsem.proofs.tactics.plans import Hypotheses, Lemmas
from opsem.proofs.theorems.arithmetic import multiple_order
from opsem.spec.polynomials import as_term, difference, divided, polynomial
from opsem.spec.simplify import minus, op
from opsem.spec.sorts import INT
from opsem.spec.terms import ONE, ZERO, Kind, Term, const, contains

_MOST_STEPS, _MOST_ATOMS = 3, 8


def by_bounds(hypotheses: Hypotheses, goal: Term, lemmas: Lemmas) -> Fact | None:
    if goal.kind not in (Kind.LT, Kind.LE) or goal.args[0].sort is not INT:
        return None
    gap = minus(as_term(difference(*goal.args[::-1])), const(int(goal.kind is Kind.LT)))
    atoms = [*dict.fromkeys(atom for factors in polynomial(gap) for atom in factors)]

    # Instances of lemmas soon settle a single product.
    if len(atoms) > _MOST_ATOMS or sum(len(factors) > 1 for factors in polynomial(gap)) < 2:
        return None
    models = Models(
        [claim for claim in hypotheses if not contains(claim, Kind.LAMBDA)], atoms, z3.Context(), brief=True
    )

    @cache
    def is_natural(term: Term) -> bool:
        """Only a guide: one solver answers all of these, which is far quicker than a fact for each."""
        parts = polynomial(term).items()
        if any(len(factors) > 1 for factors, _ in parts):
            return False
        value = sum(
            (c * models.symbols[factors[0]] if factors else c for factors, c in parts), z3.IntVal(0, models.context)
        )
        return bool(models.solver.check(value < 0) == z3.unsat)

    def products(gap: Term, steps: int) -> list[tuple[Term, Term]] | None:
        """Pairs of naturals, whose products the gap exceeds by a natural."""
        factors = dict.fromkeys(atom for factors in polynomial(gap) if len(factors) > 1 for atom in factors)
        if not factors or not steps:
            return [] if is_natural(gap) else None
        for atom in factors:
            slope = as_term(divided(polynomial(gap), (atom,))[0])
            for sign in (ONE, const(-1)):
                weight = op(Kind.MUL, sign, slope)
                for bound in _bounds(atom, atoms, sign) if is_natural(weight) else ():
                    room = op(Kind.MUL, sign, minus(atom, bound))
                    if (
                        is_natural(room)
                        and (rest := products(minus(gap, op(Kind.MUL, room, weight)), steps - 1)) is not None
                    ):
                        return [(room, weight), *rest]
        return None

    found = products(gap, _MOST_STEPS)
    facts = [lemmas.instance(multiple_order, *pair) for pair in found or ()]
    return decide(hypotheses, goal, [*filter(None, facts)]) if found else None


def _bounds(atom: Term, atoms: list[Term], sign: Term) -> Iterator[Term]:
    """Guesses at a lower bound, or with a sign of -1 at an upper one."""
    yield from (op(Kind.ADD, other, sign) for other in atoms if other is not atom)
    yield from (ONE, ZERO) if sign is ONE else ()
