"""Quick reasoning about sizes, for shape inference. Every variable is a natural number.

It works by cases and substitution, and when in doubt it says that something is possible.
"""

from collections.abc import Iterator, Sequence
from math import gcd

from opsem.spec.polynomials import as_term, difference, polynomial
from opsem.spec.simplify import build, op, replace
from opsem.spec.sorts import BOOL, INT
from opsem.spec.terms import FALSE, ONE, TRUE, ZERO, Kind, Term, conjuncts, const, outside_binders, subterms

_MOST_CASES = 200


def possible(claim: Term, known: Sequence[Term] = ()) -> bool:
    """False only if no sizes satisfy the claim together with what is known."""
    facts, rest = [claim], list(known)
    for fact in facts:  # grows as it goes, to all that bears on the claim
        facts += [other for other in rest if other.free & fact.free]
        rest = [other for other in rest if not other.free & fact.free]
    cases = [facts]
    for _ in range(_MOST_CASES):
        if not cases:
            return False
        split = _split([part for fact in cases.pop() for part in conjuncts(_positive(fact))])
        if split is None:
            return True
        cases += split
    return True


def _positive(fact: Term) -> Term:
    """The fact with an outer `not` pushed inward, and `<` written with `<=`."""
    inner = fact.args[0] if fact.kind is Kind.NOT else fact
    if inner.kind in (Kind.LT, Kind.LE) and inner.args[0].sort is INT:
        low, high = inner.args if inner is fact else reversed(inner.args)
        is_strict = (inner.kind is Kind.LT) == (inner is fact)
        return op(Kind.LE, op(Kind.ADD, low, ONE) if is_strict else low, high)
    if inner is not fact and inner.kind in (Kind.AND, Kind.OR):
        other = Kind.OR if inner.kind is Kind.AND else Kind.AND
        return op(other, *[_positive(op(Kind.NOT, part)) for part in inner.args])
    return fact


def _is_natural(term: Term) -> bool:
    if term.kind in (Kind.ADD, Kind.MUL, Kind.FLOORDIV, Kind.MOD):
        return all(map(_is_natural, term.args))
    return term.kind is Kind.VAR or (term.kind is Kind.CONST and term.payload >= 0)


def _exceeds(a: Term, b: Term) -> bool:
    return _is_natural(as_term(difference(a, op(Kind.ADD, b, ONE))))


def _is_comparison(fact: Term) -> bool:
    return fact.kind in (Kind.EQ, Kind.LE) and fact.args[0].sort is INT


def _is_false(fact: Term) -> bool:
    if not _is_comparison(fact):
        return fact is FALSE
    if fact.kind is Kind.LE:
        return _exceeds(*fact.args)
    gap = difference(*fact.args)
    step = gcd(*[n for factors, n in gap.items() if factors])
    return _exceeds(*fact.args) or _exceeds(*reversed(fact.args)) or (step > 1 and gap.get((), 0) % step != 0)


def _solutions(fact: Term) -> Iterator[tuple[Term, Term]]:
    """A variable with a value for it that makes the fact true, and loses none of its solutions."""
    gap = difference(fact.args[1], fact.args[0])
    for factors, coefficient in gap.items():
        rest = {other: -n * coefficient for other, n in gap.items() if other != factors}
        if len(factors) != 1 or factors[0].kind is not Kind.VAR or factors[0] in as_term(rest).free:
            continue
        if fact.kind is Kind.EQ and all(n % coefficient**2 == 0 for n in rest.values()):
            yield factors[0], as_term({other: n // coefficient**2 for other, n in rest.items()})
        elif fact.kind is Kind.LE and coefficient == 1 and rest and _is_natural(as_term(rest)):
            yield factors[0], op(Kind.ADD, factors[0], as_term(rest))  # n >= m: n is now what it has over m


def _split(facts: list[Term]) -> list[list[Term]] | None:
    """Simpler cases that cover every solution of the facts, or None if there is nothing more to try."""
    if any(map(_is_false, facts)) or op(Kind.AND, TRUE, *facts) is FALSE:
        return []
    for fact in filter(_is_comparison, facts):
        for unknown, value in _solutions(fact):
            rest = [replace(other, {unknown: value}) for other in facts if other is not fact]
            return [rest if _is_natural(value) else [*rest, op(Kind.LE, ZERO, value)]]
    for fact in facts:
        if fact.kind is Kind.OR:
            return [[part, *[other for other in facts if other is not fact]] for part in fact.args]
    for part in subterms(facts):
        if part.kind is Kind.WHERE and not part.level:
            test = part.args[0]
            return [
                [holds, *[_swapped(fact, {part: branch}) for fact in facts]]
                for holds, branch in ((test, part.args[1]), (op(Kind.NOT, test), part.args[2]))
            ]
    return None


def _swapped(term: Term, new: dict[Term, Term]) -> Term:
    for part in subterms([term], lambda part: part.kind is not Kind.LAMBDA and part not in new):
        if part not in new:
            new[part] = _rebuilt(part, new)
    return new[term]


def _rebuilt(term: Term, new: dict[Term, Term]) -> Term:
    if not term.args or term.kind is Kind.LAMBDA:
        return term
    return build(term.kind, term.sort, tuple(new[arg] for arg in term.args), term.payload)


def reduced(term: Term, known: Sequence[Term]) -> Term:
    """A simpler term that is equal wherever what is known holds."""
    if term.sort is BOOL and not possible(op(Kind.NOT, term), known):
        return TRUE
    new: dict[Term, Term] = {}
    for part in outside_binders(term):
        new[part] = _settled(_rebuilt(part, new), known)
    return new[term]


def _settled(term: Term, known: Sequence[Term]) -> Term:
    if term.sort is BOOL and term.args:
        return FALSE if not possible(term, known) else term if possible(op(Kind.NOT, term), known) else TRUE
    if term.kind is Kind.WHERE and term.sort is INT:
        test, a, b = term.args
        for kept, elsewhere in ((b, test), (a, op(Kind.NOT, test))):
            if not possible(op(Kind.AND, elsewhere, op(Kind.NOT, op(Kind.EQ, a, b))), known):
                return kept
    if term.kind in (Kind.FLOORDIV, Kind.MOD) and term.args[1].kind is Kind.CONST and term.args[1] is not ZERO:
        # (2n + 1) // 2 is n + 1 // 2.
        dividend, divisor = dict(polynomial(term.args[0])), term.args[1].payload
        whole, left = divmod(dividend.pop((), 0), divisor)
        if all(n % divisor == 0 for n in dividend.values()):
            quotient = as_term({factors: n // divisor for factors, n in dividend.items()})
            return const(left) if term.kind is Kind.MOD else op(Kind.ADD, quotient, const(whole))
    return term
