"""Comparisons of maxima: take the term that reaches one, and find its like under the other."""

from opsem.proofs.core.facts import conjunction, extreme, fails_at_witness, for_all_elim, is_empty, witness
from opsem.proofs.core.sums import SumLoop
from opsem.proofs.tactics.matching import pairings, points
from opsem.proofs.tactics.plans import Plan
from opsem.spec.simplify import call, implies, inside, op, over
from opsem.spec.terms import Kind, Term, conjuncts


def by_maxima(goal: Term) -> Plan | None:
    if goal.kind not in (Kind.EQ, Kind.LE) or all(side.kind is not Kind.MAX for side in goal.args):
        return None
    a, b = goal.args
    if goal.kind is Kind.EQ:
        return ([op(Kind.LE, a, b), op(Kind.LE, b, a)], []) if a.kind is b.kind else None
    if a.kind is Kind.MAX:
        missed = over(Kind.ALL, a.args[0], lambda k: op(Kind.LT, call(a.args[1], k), a))
        if missed.kind is not Kind.ALL:
            return None
        point = witness(missed)
        below = implies(inside(point, a.args[0]), op(Kind.LE, call(a.args[1], point), b))
        return [op(Kind.NOT, is_empty(a.args[0])), below], [extreme(a), fails_at_witness(missed)]
    return _under(a, b)


def _under(value: Term, maximum: Term) -> Plan:
    loops, body = [], maximum
    while body.kind is Kind.MAX:
        loops.append(SumLoop.over(body.args[0]))
        body = call(body.args[1], loops[-1].point)
    chosen = points(loops, next(pairings([body], [value], loops), []), [])
    goals, facts = [], []
    for point in chosen:
        if maximum.kind is Kind.MAX:
            goals.append(inside(point, maximum.args[0]))
            above = [part for part in conjuncts(extreme(maximum).claim)[:1] if part.kind is Kind.ALL]
            facts += [extreme(maximum), *[for_all_elim(part, point) for part in above]]
            maximum = call(maximum.args[1], point)
    return [conjunction(goals), op(Kind.LE, value, maximum)], facts
