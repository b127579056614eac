"""Induction on the number of terms, where that is a size and not a parameter."""

from collections.abc import Iterator

from opsem.proofs.core.facts import (
    can_unfold,
    conjunction,
    equal,
    fails_at_witness,
    for_all_elim,
    holds_before_witness,
    unfolded,
    unfolding,
    witness,
)
from opsem.proofs.tactics.plans import Plan, rewritten
from opsem.spec.polynomials import difference
from opsem.spec.simplify import build, call, implies, minus, op, over
from opsem.spec.sorts import INT
from opsem.spec.terms import ONE, ZERO, Kind, Term, const, outside_binders, subterms, with_args


def _with_count(term: Term, count: Term, k: Term) -> Term:
    """With k for the count, but not within a maximum or the terms of a fold."""
    if term.sort is INT and not any(gap := difference(term, count)):
        return op(Kind.ADD, k, const(gap.get((), 0)))
    if term.kind in (Kind.LAMBDA, Kind.MAX):
        return term
    return with_args(term, tuple(_with_count(arg, count, k) for arg in term.args), build)


def _folds(claim: Term) -> list[Term]:
    return [part for part in outside_binders(claim) if can_unfold(part) and part.sort.is_scalar]


def _plan(goal: Term, count: Term) -> Plan:
    general = over(Kind.ALL, op(Kind.ADD, count, ONE), lambda k: _with_count(goal, count, k))
    k = witness(general)
    claim, folds = call(general.args[1], k), [fold for fold in _folds(call(general.args[1], k)) if fold.args[0] is k]
    first, to_first = rewritten(claim, [(fold, unfolded(fold).args[1]) for fold in folds])
    following, to_following = rewritten(claim, [(fold, unfolded(fold).args[2]) for fold in folds])
    so_far = conjunction([op(Kind.LT, ZERO, k), op(Kind.LE, k, count), call(general.args[1], minus(k, ONE))])
    facts = [fails_at_witness(general), holds_before_witness(general), for_all_elim(general, count)]
    goals = [op(Kind.LE, ZERO, count), implies(equal(k, ZERO), first), implies(so_far, following)]
    return goals, [*facts, *map(unfolding, folds), *to_first, *to_following]


def by_induction(goal: Term) -> Iterator[Plan]:
    """A count that inner sums have too is left alone, since one step would not shorten those."""
    outer = _folds(goal)
    inner = {part.args[0] for part in subterms(fold.args[-1] for fold in outer) if can_unfold(part)}
    for count in dict.fromkeys(fold.args[0] for fold in outer):
        if count.kind is not Kind.CONST and count not in inner:
            yield _plan(goal, count)
