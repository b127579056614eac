"""From an offset back to an index, and from an index back to the program that writes it.

Nothing here is trusted: each answer is a guess, which a theorem has to confirm.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from opsem.frontends.triton.proving.symbols import product
from opsem.spec.polynomials import Monomial, as_term, divided, monomial, polynomial
from opsem.spec.simplify import minus, op, replace
from opsem.spec.terms import ZERO, Kind, Term


def index_for(offset: Term, strides: Sequence[Term]) -> list[Term]:
    """Each term of the offset goes to the largest stride that divides it. One that none divides is left out."""
    leads = {
        axis: max(polynomial(stride).items(), key=_weight) for axis, stride in enumerate(strides) if stride is not ZERO
    }
    index, rest = [ZERO] * len(strides), offset
    for axis in sorted(leads, key=lambda axis: _weight(leads[axis]), reverse=True):
        (factors, number), taken = leads[axis], {}
        for own, coefficient in polynomial(rest).items():
            if not Counter(factors) - Counter(own) and coefficient % number == 0 and not any(map(_is_spare, own)):
                taken[monomial((Counter(own) - Counter(factors)).elements())] = coefficient // number
        index[axis] = as_term(taken)
        rest = minus(rest, product([index[axis], strides[axis]]))
    return index


def _weight(term: tuple[Monomial, int]) -> tuple[int, int]:
    return len(term[0]), abs(term[1])


def _is_spare(factor: Term) -> bool:
    """What a stride may be off by: see `tracing.Unknowns`. Wherever it is not 0, what it multiplies should be."""
    return factor.kind is Kind.VAR and factor.payload.startswith("spare")


def solved(equations: Sequence[tuple[Term, Term]], unknowns: Sequence[Term]) -> dict[Term, Term]:
    """Values that make the sides equal, if the unknowns on each left are the digits of a number. Others are 0."""
    values: dict[Term, Term] = {}
    pending = [*equations]
    while ready := [pair for pair in pending if _is_ready(pair[1], unknowns, values)]:
        pending.remove(ready[0])
        left, right = (replace(side, values) for side in ready[0])
        values |= _digits(left, right, [unknown for unknown in unknowns if unknown in left.free])
    return {unknown: values.get(unknown, ZERO) for unknown in unknowns}


def _is_ready(term: Term, unknowns: Sequence[Term], values: Mapping[Term, Term]) -> bool:
    return all(unknown in values for unknown in unknowns if unknown in term.free)


def _digits(number: Term, value: Term, unknowns: Sequence[Term]) -> dict[Term, Term]:
    rest, weights = polynomial(number), {}
    for unknown in unknowns:
        weight, rest = divided(rest, (unknown,))
        if weight:
            weights[unknown] = weight
    left, found = minus(value, as_term(rest)), {}
    if not {*unknowns}.isdisjoint(left.free.union(*[as_term(weight).free for weight in weights.values()])):
        return {}
    for unknown in sorted(weights, key=lambda unknown: max(map(_weight, weights[unknown].items())), reverse=True):
        found[unknown] = op(Kind.FLOORDIV, left, as_term(weights[unknown]))
        left = minus(left, product([found[unknown], as_term(weights[unknown])]))
    return found
