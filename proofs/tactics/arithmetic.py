"""Products of unknown integers. Z3 is unreliable on these, so linear facts about them are supplied."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import combinations

from opsem.proofs.core.smt import remainder
from opsem.spec import polynomials
from opsem.spec.polynomials import Polynomial, as_term, divided, polynomial, scaled
from opsem.spec.sorts import INT
from opsem.spec.terms import ONE, ZERO, Kind, Term

_MOST_COFACTORS = 12


@lru_cache(maxsize=1 << 14)
def _expanded(term: Term) -> Polynomial:
    """The polynomial, with each remainder written through its quotient."""

    def factor(atom: Term) -> Polynomial:
        return _expanded(remainder(*atom.args)) if atom.kind is Kind.MOD else {(atom,): 1}

    parts = [scaled(polynomials.product(map(factor, factors)), c) for factors, c in polynomial(term).items()]
    return polynomials.total(parts)


def _upright(value: Polynomial) -> Term:
    """The polynomial or its negation, whichever of the two is the usual spelling."""
    lead = min(value, key=lambda factors: (not factors, [factor.digest for factor in factors]))
    return as_term(value if value[lead] > 0 else scaled(value, -1))


def is_product(term: Term) -> bool:
    if term.kind in (Kind.FLOORDIV, Kind.MOD, Kind.DIV):
        return term.args[1].kind is not Kind.CONST
    return term.kind is Kind.MUL and sum(arg.kind is not Kind.CONST for arg in term.args) > 1


def bounds_a_factor(hypotheses: Iterable[Term], goal: Term) -> bool:
    """Whether the goal is the sign of a size, of which a hypothesis bounds a multiple, as 1 ≤ blocks·size does."""
    if goal.kind is not Kind.LE or goal.args[0] not in (ZERO, ONE):
        return False
    products = (side for claim in hypotheses if claim.kind in (Kind.LT, Kind.LE) for side in claim.args)
    return any(is_product(side) and side.kind is Kind.MUL and goal.args[1] in side.args for side in products)


def multiples(terms: Iterable[Term], wide: bool) -> list[tuple[Term, Term]]:
    """Pairs (c, d) for which it helps to know how c·d compares with d.

    Index arithmetic compares multiples of one size d, so each c is a difference of two cofactors of d.
    """
    compared: list[Polynomial] = []
    equations: list[Polynomial] = []
    sizes: dict[Term, None] = {}
    for term in terms:
        if term.kind in (Kind.EQ, Kind.LT, Kind.LE) and term.args[0].sort is INT:
            compared.append(polynomials.total([_expanded(term.args[0]), scaled(_expanded(term.args[1]), -1)]))
            equations += [compared[-1]] * (term.kind is Kind.EQ and len(compared[-1]) > 1)
        elif term.kind in (Kind.FLOORDIV, Kind.MOD):
            left, divisor = _expanded(remainder(*term.args)), _expanded(term.args[1])
            compared += [left, divisor, polynomials.total([left, scaled(divisor, -1)])]
            if term.args[1].kind is not Kind.CONST:
                sizes[term.args[1]] = None
        elif term.kind is Kind.WHERE and term.sort is INT:
            equations += [polynomials.difference(term, branch) for branch in term.args[1:]]
        elif term.sort is INT and term.kind in (Kind.ADD, Kind.MUL) and wide:
            compared.append(_expanded(term))
    compared += list(_substituted(compared, equations))
    sizes.update((atom, None) for value in compared for factors in value if len(factors) > 1 for atom in factors)
    pairs = dict.fromkeys((c, size) for size in sizes for c in _cofactors(compared, size, wide))
    products = dict.fromkeys(factors for value in compared for factors in value if len(factors) > 1)
    for equation in equations:
        # An equation that gives a factor is multiplied by the other factors.
        for factors in products:
            for k in (k for k, factor in enumerate(factors) if (factor,) in equation):
                pairs[_upright(equation), as_term({factors[:k] + factors[k + 1 :]: 1})] = None
    if wide:
        # A cofactor may be a multiple of another size, as when a quotient is divided again.
        inner = [*[polynomial(c) for c, _ in pairs], *compared]
        pairs.update(((c, size), None) for size in sizes for c in _cofactors(inner, size, False))
    return list(pairs)


def _substituted(compared: list[Polynomial], equations: list[Polynomial]) -> Iterator[Polynomial]:
    """Where an equation says that an unknown is a product, each polynomial with that product in its place."""
    for equation in equations:
        alone = [factors for factors, c in equation.items() if len(factors) == 1 and abs(c) == 1]
        if len(alone) == 1 and any(len(factors) > 1 for factors in equation):
            for value in compared:
                if alone[0] in value and value is not equation:
                    yield polynomials.total([value, scaled(equation, -value[alone[0]] * equation[alone[0]])])


def _cofactors(compared: list[Polynomial], size: Term, wide: bool) -> list[Term]:
    factors, coefficient = max(polynomial(size).items(), key=lambda item: len(item[0]))
    found = [divided(value, factors)[0] for value in compared if any(factors[0] in term for term in value)]
    found = [{f: c // coefficient for f, c in value.items() if not c % coefficient} for value in found]
    cofactors = list(dict.fromkeys(_upright(value) for value in found if any(value)))[:_MOST_COFACTORS]
    candidates = [polynomial(cofactor) for cofactor in cofactors]
    for a, b in combinations(candidates[:], 2):
        candidates += [polynomials.total([a, scaled(b, sign)]) for sign in ((-1, 1) if wide else (-1,))]
    return list(dict.fromkeys(_upright(value) for value in candidates if any(value)))
