"""Comparisons of reals: clear the divisors, compare sums term by term, and use the order of increasing functions."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from itertools import combinations

from opsem.proofs.core.calculus import INCREASING, same_order
from opsem.proofs.core.facts import Fact, equal, sum_sign
from opsem.proofs.core.sums import Monomial, SumLoop, expansion, nested, scale, size_of, total, written
from opsem.proofs.tactics.plans import Lemmas, Plan
from opsem.proofs.theorems.arithmetic import clear_divisor
from opsem.spec.simplify import call, minus, op, over
from opsem.spec.sorts import REAL
from opsem.spec.terms import Kind, Term, const, contains, outside_binders

_ZERO = const(0.0)
_MOST_DIVISORS, _MOST_ORDERED = 6, 8


def compares_reals(goal: Term) -> bool:
    return goal.kind in (Kind.EQ, Kind.LE, Kind.LT) and goal.args[0].sort is REAL


def _divisors(m: Monomial) -> list[Term]:
    """Those that no loop moves."""
    looped = {loop.variable for loop in m.loops}
    return [factor for factor, power in m.powers if power < 0 and looped.isdisjoint(factor.free)]


def _times(m: Monomial, divisor: Term) -> Monomial:
    powers = [(factor, power + (factor is divisor and power < 0)) for factor, power in m.powers]
    return replace(m, powers=tuple(pair for pair in powers if pair[1]))


def by_clearing(goal: Term, lemmas: Lemmas) -> Plan | None:
    """Multiplies both sides by each divisor. A sum among them can then meet its like."""
    if not compares_reals(goal) or not contains(goal, Kind.DIV, Kind.MATH):
        return None
    monomials, first = expansion(minus(*goal.args[::-1]))
    signs, facts = [], [first]
    for _ in range(_MOST_DIVISORS):
        divisors = [d for m in monomials for d in _divisors(m) if goal.kind is not Kind.EQ or contains(d, Kind.SUM)]
        if not divisors:
            break
        divisor = divisors[0]
        whole = written(m for m in monomials if divisor not in _divisors(m))
        divided = written(_times(m, divisor) for m in monomials if divisor in _divisors(m))
        cleared = lemmas.instance(clear_divisor, whole, divided, divisor)
        if cleared is None:
            return None
        signs.append(op(Kind.NOT, equal(divisor, _ZERO)) if goal.kind is Kind.EQ else op(Kind.LT, _ZERO, divisor))
        monomials, after = expansion(op(Kind.ADD, op(Kind.MUL, whole, divisor), divided))
        facts += [cleared, expansion(op(Kind.ADD, whole, op(Kind.DIV, divided, divisor)))[1], after]
    return ([*signs, op(goal.kind, _ZERO, written(monomials))], facts) if signs else None


def _spread(m: Monomial, loops: tuple[SumLoop, ...]) -> Term | None:
    """The term that adds up to a monomial over these loops, if it has their sizes for factors."""
    powers = dict(m.powers)
    for loop in loops:
        sizes = [pair for part in expansion(size_of(loop.domain))[0] for pair in part.powers]
        for factor, power in sizes:
            powers[factor] = powers.get(factor, 0) - power
            if powers[factor] < 0:
                return None
    return replace(m, powers=tuple(pair for pair in powers.items() if pair[1])).body


def _no_negative_term(whole: Term) -> Term:
    return over(Kind.ALL, whole.args[0], lambda k: op(Kind.LE, _ZERO, call(whole.args[1], k)))


def by_terms(goal: Term) -> Plan | None:
    """The gap between the sides, as sums of which no term is negative."""
    if not compares_reals(goal) or goal.kind is not Kind.LE:
        return None
    monomials, expanded = expansion(minus(*goal.args[::-1]))
    groups: dict[tuple[Term, ...], list[Monomial]] = defaultdict(list)
    for m in monomials:
        groups[tuple(loop.domain for loop in m.loops)].append(m)
    plain, sums = groups.pop((), []), []
    for group in groups.values():
        loops = group[0].loops
        points = [{old.variable: new.variable for old, new in zip(m.loops, loops, strict=True)} for m in group]
        terms = [scale(m.coefficient, m.at(point, loops).body) for m, point in zip(group, points, strict=True)]
        spread = {m: term for m in plain if (term := _spread(m, loops))}
        plain = [m for m in plain if m not in spread]
        terms += [scale(m.coefficient, term) for m, term in spread.items()]
        sums.append(nested(Kind.SUM, loops, total(terms)))
    if not sums or any(part.kind is not Kind.SUM for part in sums):
        return None
    goals = [op(Kind.LE, _ZERO, written(plain)), *map(_no_negative_term, sums)]
    return [*goals, equal(written(monomials), total([*sums, written(plain)]))], [expanded, *map(sum_sign, sums)]


def orders_in(terms: Collection[Term], goal: Term) -> list[Fact]:
    """How the values of increasing functions compare, and the signs of sums, which no equation needs."""
    values = [part for part in terms if part.kind is Kind.MATH and part.payload in INCREASING][:_MOST_ORDERED]
    sums = [part for part in outside_binders(goal) if part.kind is Kind.SUM and goal.kind is not Kind.EQ]
    return [*[same_order(a, b) for a, b in combinations(values, 2) if a.payload == b.payload], *map(sum_sign, sums)]
