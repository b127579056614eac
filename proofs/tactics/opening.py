"""Sums that an abstraction keeps folded, spelt out where the proof asks for it or where they are summed again."""

from collections.abc import Callable

from opsem.proofs.core.facts import alike, congruence, rewriting, unfolded, unfolding
from opsem.proofs.tactics.plans import Plan
from opsem.spec.simplify import build, call, over, rewrite
from opsem.spec.terms import Kind, Term, contains, outside_binders
from opsem.spec.traces import Trace

_LINEAR = (Kind.ADD, Kind.NEG, Kind.MUL, Kind.CAST)


def _hides_sum(term: Term) -> bool:
    is_folded = term.kind is Kind.CALL and term.sort.is_scalar
    return is_folded and contains(unfolded(term), Kind.SUM)


def _spelt(term: Term) -> Term:
    if term.kind is Kind.SUM:
        return over(Kind.SUM, term.args[0], lambda k: _spelt(call(term.args[1], k)))
    if term.kind in _LINEAR:
        return build(term.kind, term.sort, tuple(map(_spelt, term.args)), term.payload)
    return unfolded(term) if _hides_sum(term) else term


def by_opening(goal: Term, is_wanted: Callable[[Trace], bool]) -> Plan | None:
    parts = outside_binders(goal)
    for part in parts:
        if part.kind is Kind.SUM and (spelt := _spelt(part)) is not part:
            facts = [congruence(part, spelt), rewriting(part, spelt, goal)]
            return [alike(part, spelt), rewrite(goal, {part: spelt})], facts
    calls = [part for part in parts if _hides_sum(part) and (is_wanted(part.payload[0]) or unfolded(part) in parts)]
    return ([rewrite(goal, {part: unfolded(part) for part in calls})], [*map(unfolding, calls)]) if calls else None
