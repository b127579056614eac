"""Building the terms of a bound, in which an error that is known to be 0 drops out."""

import math
from functools import reduce

from opsem.reference.bounds.forms import is_positive
from opsem.spec.sorts import REAL
from opsem.spec.terms import FALSE, Kind, Term, const, make, node

NONE, UNIT, UNDECIDED, ANY_FINITE = const(0.0), const(1.0), const(math.nan), const(math.inf)
"""No error, 1, and the two bounds that are no number."""


def plus(*terms: Term) -> Term:
    kept = [term for term in terms if term is not NONE]
    return reduce(lambda a, b: make(Kind.ADD, REAL, (a, b)), kept) if kept else NONE


def times(*factors: Term | float) -> Term:
    """An error of 0 is no error, whatever it is multiplied by."""
    terms = [factor if isinstance(factor, Term) else const(float(factor)) for factor in factors]
    kept = [term for term in terms if term is not UNIT]
    return NONE if NONE in kept else reduce(lambda a, b: make(Kind.MUL, REAL, (a, b)), kept) if kept else UNIT


def minus(a: Term, b: Term) -> Term:
    return plus(a, b if b is NONE else node(Kind.NEG, b))


def divided(a: Term, b: Term) -> Term:
    return a if a is NONE else node(Kind.DIV, a, b)


def function_of(name: str, *operands: Term) -> Term:
    return make(Kind.MATH, REAL, operands, name)


def real(integer: Term) -> Term:
    return make(Kind.CAST, REAL, (integer,))


def choice(condition: Term, a: Term, b: Term) -> Term:
    return b if a is b or condition is FALSE else node(Kind.WHERE, condition, a, b)


def less(a: Term, b: Term) -> Term:
    return node(Kind.LT, a, b)


def magnitude(term: Term) -> Term:
    if term.kind is Kind.CONST:
        return const(abs(term.payload))
    return magnitude(term.args[0]) if term.kind is Kind.NEG else term if is_positive(term) else function_of("abs", term)


def finite_part(size: Term) -> Term:
    """An infinity that passes through an operation is not rounded."""
    return function_of("finite_or_zero", size)


def growth(rate: Term) -> Term:
    """At least exp(rate) - 1, and so at least (1 + u)ⁿ - 1 for a rate of n·u."""
    return times(rate, function_of("exp", rate))
