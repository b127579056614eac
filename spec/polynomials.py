"""Integer terms as polynomials, so that equal sums and products are the same term."""

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from operator import attrgetter

from opsem.spec.sorts import INT
from opsem.spec.terms import ZERO, Kind, Term, const, make

type Monomial = tuple[Term, ...]
type Polynomial = Mapping[Monomial, int]

# A product of sums is left as it is past this size: the element count of a padded shape has 2^rank terms.
_MOST_TERMS = 64


def monomial(factors: Iterable[Term]) -> Monomial:
    return tuple(sorted(factors, key=attrgetter("digest")))


@lru_cache(maxsize=1 << 16)
def polynomial(term: Term) -> Polynomial:
    if term.kind is Kind.CONST:
        return {(): term.payload} if term.payload else {}
    if term.kind is Kind.ADD:
        return total(map(polynomial, term.args))
    if term.kind is Kind.MUL:
        return product(map(polynomial, term.args))
    return {(term,): 1}


def total(parts: Iterable[Polynomial]) -> Polynomial:
    result: dict[Monomial, int] = {}
    for part in parts:
        for factors, coefficient in part.items():
            result[factors] = result.get(factors, 0) + coefficient
    return {factors: coefficient for factors, coefficient in result.items() if coefficient}


def product(parts: Iterable[Polynomial]) -> Polynomial:
    result: Polynomial = {(): 1}
    for part in parts:
        if min(len(result), len(part)) > 1 and len(result) * len(part) > _MOST_TERMS:
            part = {(as_term(part),): 1}
        result = total({monomial(a + b): m * n} for a, m in result.items() for b, n in part.items())
    return result


def scaled(part: Polynomial, factor: int) -> Polynomial:
    return {factors: coefficient * factor for factors, coefficient in part.items()} if factor else {}


def difference(a: Term, b: Term) -> Polynomial:
    return total([polynomial(a), scaled(polynomial(b), -1)])


def as_term(value: Polynomial) -> Term:
    terms = []
    for factors in sorted(value, key=lambda factors: (not factors, [f.digest for f in factors])):
        written = factors if factors and value[factors] == 1 else (const(value[factors]), *factors)
        terms.append(written[0] if len(written) == 1 else make(Kind.MUL, INT, written))
    if len(terms) > 1:
        return make(Kind.ADD, INT, tuple(terms))
    return terms[0] if terms else ZERO


def divided(value: Polynomial, factors: Monomial) -> tuple[Polynomial, Polynomial]:
    """The q and r with value = q·factors + r, where no term of r has all the factors."""
    quotient, rest = {}, {}
    for candidate, coefficient in value.items():
        if all(candidate.count(factor) >= factors.count(factor) for factor in factors):
            left = list(candidate)
            for factor in factors:
                left.remove(factor)
            quotient[tuple(left)] = coefficient
        else:
            rest[candidate] = coefficient
    return quotient, rest


# The least and the most that a - b can be, when a comparison of a with b is true, and when it is false.
_GAPS = {
    Kind.LT: ((-math.inf, -1), (0, math.inf)),
    Kind.LE: ((-math.inf, 0), (1, math.inf)),
    Kind.EQ: ((0, 0), (-math.inf, math.inf)),
}


def follows(known: Term, is_true: bool, test: Term) -> bool | None:
    """What one comparison of integers says of another whose sides differ by as much, give or take a number."""
    if not all(term.kind in _GAPS and term.args[0].sort is INT for term in (known, test)):
        return None
    for sign in (1, -1):
        shift = total([difference(*test.args), scaled(difference(*known.args), -sign)])
        if not shift and known.kind is test.kind is Kind.EQ:
            return is_true
        if not any(shift):
            least, most = sorted(sign * end for end in _GAPS[known.kind][not is_true])
            low, high = (end if math.isinf(end) else end - shift.get((), 0) for end in _GAPS[test.kind][0])
            return True if low <= least and most <= high else False if most < low or high < least else None
    return None
