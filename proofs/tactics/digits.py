"""`//` and `%` by products of sizes, as in reshapes and layouts: write each coordinate in a mixed radix.

A quotient is then read off the digits, and is proved by showing that what it leaves is in range.
"""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import combinations

from opsem.proofs.core.facts import Fact, decide
from opsem.proofs.tactics.plans import Hypotheses, Lemmas, Plan, Prove
from opsem.proofs.tactics.rewriting import Equation, Rewriter, equation
from opsem.proofs.theorems.arithmetic import multiple_at_least, quotient_inside, quotient_unique
from opsem.spec import Claim
from opsem.spec.polynomials import Monomial, Polynomial, as_term, monomial, polynomial, product, scaled, total
from opsem.spec.simplify import op, replace
from opsem.spec.sorts import INT
from opsem.spec.terms import ONE, ZERO, Kind, Term, const, subterms, variable

_MOST_SPLITS = 4
"""For one division."""
_UNIT: Polynomial = {(): 1}

type Radix = tuple[Monomial, int]
"""A product of sizes, and a positive number that multiplies it."""


def is_division(term: Term) -> bool:
    return term.kind in (Kind.FLOORDIV, Kind.MOD) and term.sort is INT


def _minus(a: Polynomial, b: Polynomial) -> Polynomial:
    return total([a, scaled(b, -1)])


def _atoms(value: Polynomial) -> list[Term]:
    return list(dict.fromkeys(atom for factors in value for atom in factors))


def _is_linear(term: Term) -> bool:
    return all(len(factors) <= 1 for factors in polynomial(term))


def _gcd(a: Radix, b: Radix) -> Radix:
    return monomial((Counter(a[0]) & Counter(b[0])).elements()), math.gcd(a[1], b[1])


def _over(a: Radix, b: Radix) -> Radix:
    return monomial((Counter(a[0]) - Counter(b[0])).elements()), a[1] // b[1]


def _divided(value: Polynomial, radix: Radix) -> tuple[Polynomial, Polynomial]:
    """The terms that the radix divides, over it, and the others."""
    whole = {term: term[1] for term in value.items() if _gcd(term, radix) == radix}
    return dict(_over(term, radix) for term in whole), dict(term for term in value.items() if term not in whole)


def _substituted(value: Polynomial, values: dict[Term, Polynomial]) -> Polynomial:
    return total(scaled(product(values.get(atom, {(atom,): 1}) for atom in factors), c) for factors, c in value.items())


class Digits:
    """An atom is a size if something is divided by it, a digit if it has an upper bound, and otherwise unknown."""

    def __init__(self, hypotheses: Hypotheses, goal: Term, lemmas: Lemmas, guess: Prove) -> None:
        self.lemmas, self.guess = lemmas, guess
        self.expansions: dict[Term, Polynomial] = {}
        self.parents: dict[Term, tuple[Term, Radix]] = {}
        """For each digit that a split made, the atom that was split, and by what."""
        self.meanings: dict[Term, Term] = {}
        """A name for each size that is a sum, such as the width of a convolution's result."""
        divisors = [part.args[1] for part in subterms([goal]) if is_division(part) and not part.args[1].level]
        plain = [divisor for divisor in divisors if len(polynomial(divisor)) == 1]
        # A product of sums has been multiplied out. Its factors are among the bounds of the coordinates.
        ends = [claim.args[1] for claim in hypotheses if claim.kind is Kind.LT and claim.args[0].kind is Kind.WITNESS]
        is_spread = any(divisor not in plain and not _is_linear(divisor) for divisor in divisors)
        sums = dict.fromkeys([*divisors, *[end for end in ends if is_spread and end.sort is INT and _is_linear(end)]])
        for size in sorted(sums, key=lambda term: len(polynomial(term))):
            self._name(size, plain)
        self.sizes = {atom for divisor in divisors for atom in _atoms(self._expanded(polynomial(divisor)))}
        self.hypotheses: Hypotheses = ()
        self.bounds: dict[Term, Polynomial] = {}

    def _name(self, size: Term, plain: list[Term]) -> None:
        value = self._expanded(polynomial(size))
        taken = {*self.meanings, *[atom for other in plain for atom in _atoms(polynomial(other))]}
        alone = [atom for atom in _atoms(value) if value.get((atom,)) == 1 and atom not in taken]
        if len(value) > 1 and alone and all(len(factors) <= 1 for factors in value if alone[0] in factors):
            name = variable(f"size{len(self.meanings)}", INT)
            self.meanings[name] = size
            self.expansions[alone[0]] = total([{(name,): 1, (alone[0],): 1}, scaled(value, -1)])

    def _expanded(self, value: Polynomial) -> Polynomial:
        while any(atom in self.expansions for atom in _atoms(value)):
            value = _substituted(value, self.expansions)
        return value

    def _term(self, value: Polynomial) -> Term:
        return replace(as_term(value), self.meanings)

    def _assume(self, hypotheses: Hypotheses) -> None:
        self.hypotheses, self.bounds = hypotheses, {}
        for claim in hypotheses:
            if claim.kind is Kind.LT and claim.args[0].sort is INT and claim.args[0] not in self.sizes:
                self.bounds[claim.args[0]] = polynomial(claim.args[1])

    def _bound(self, atom: Term) -> Polynomial | None:
        """What a digit is below."""
        if atom not in self.parents:
            bound = polynomial(atom.args[1]) if atom.kind is Kind.MOD else self.bounds.get(atom)
            return None if bound is None or atom in self.sizes else self._expanded(bound)
        parent, radix = self.parents[atom]
        if atom.kind is Kind.MOD:
            return dict([radix])
        whole, rest = _divided(self._bound(parent) or {}, radix)
        return whole if whole and not rest else None

    def _least(self, value: Polynomial) -> Polynomial:
        """With each digit at the end of its range that makes this smallest, if the other atoms are not negative."""
        parts = []
        for factors, c in value.items():
            tops = {atom: _minus(bound, _UNIT) for atom in factors if (bound := self._bound(atom)) is not None}
            if c < 0 or not tops:
                parts.append(_substituted({factors: c}, tops))
        return total(parts)

    def _is_natural(self, value: Polynomial) -> bool:
        """Whether it looks so, with each size at least 1."""
        least = self._least(value)
        shifted = _substituted(least, {atom: {(atom,): 1, (): 1} for atom in _atoms(least) if atom in self.sizes})
        return all(c >= 0 for c in shifted.values())

    def _is_inside(self, value: Polynomial, radix: Radix) -> bool:
        return self._is_natural(value) and self._is_natural(_minus(_minus(dict([radix]), _UNIT), value))

    def _quotient(self, value: Polynomial, radix: Radix, splits: int) -> Polynomial | None:
        whole, rest = _divided(self._expanded(value), radix)
        if self._is_inside(rest, radix):
            return whole
        for factor in dict.fromkeys(_gcd(term, radix) for term in rest.items()):
            # (a·f + b) // (f·d) = a // d, where 0 ≤ b < f
            high, low = _divided(rest, factor)
            if factor != ((), 1) and self._is_inside(low, factor):
                quotient = self._quotient(high, _over(radix, factor), splits)
                return None if quotient is None else total([whole, quotient])
        for atom, by in self._splits(rest, radix) if splits else ():
            divisor = self._term(dict([by]))
            high_digit, low_digit = op(Kind.FLOORDIV, atom, divisor), op(Kind.MOD, atom, divisor)
            if high_digit in self.expansions or low_digit in self.expansions:
                continue
            self.parents[high_digit] = self.parents[low_digit] = atom, by
            self.expansions[atom] = total([product([{(high_digit,): 1}, dict([by])]), {(low_digit,): 1}])
            if (quotient := self._quotient(value, radix, splits - 1)) is not None:
                return quotient
            del self.expansions[atom], self.parents[high_digit], self.parents[low_digit]
        return None

    def _splits(self, value: Polynomial, radix: Radix) -> Iterator[tuple[Term, Radix]]:
        """Each atom whose stride divides the radix, with the part of the radix that is left for it."""
        in_bounds = {atom for bound in self.bounds.values() for atom in _atoms(bound)}
        for factors, c in sorted(value.items(), key=lambda term: (-len(term[0]), -term[1])):
            moving = [atom for atom in factors if atom not in self.sizes]
            stride = monomial(atom for atom in factors if atom in self.sizes), c
            if len(moving) == 1 and moving[0] not in in_bounds and _gcd(stride, radix) == stride:
                by = _over(radix, stride)
                if not self._is_inside({(moving[0],): 1}, by):
                    yield moving[0], by

    def _instance(self, lemma: Claim, *arguments: Polynomial) -> list[Fact]:
        fact = self.lemmas.instance(lemma, *map(self._term, arguments))
        return [fact] if fact else []

    def _signs(self, factors: Monomial) -> Iterator[Fact]:
        """That a product is not negative, and no less than any part of it that leaves out only sizes."""
        for atom in factors:
            yield from self._range(atom)
        for part in {part: None for n in range(2, len(factors) + 1) for part in combinations(factors, n)}:
            for k, atom in enumerate(part):
                multiplier: Polynomial = {(atom,): 1} if atom in self.sizes else {(atom,): 1, (): 1}
                yield from self._instance(multiple_at_least, multiplier, {part[:k] + part[k + 1 :]: 1})

    def _range(self, atom: Term) -> Iterator[Fact]:
        if atom in self.parents:
            parent, radix = self.parents[atom]
            yield from self._signs(radix[0])
            if atom.kind is Kind.FLOORDIV:
                yield from self._range(parent)
                yield from self._instance(quotient_inside, {(parent,): 1}, dict([radix]), self._bound(atom) or {})
        elif atom.kind is Kind.MOD and atom not in self.sizes:
            yield from filter(None, [self.guess(self.hypotheses, op(Kind.LE, ONE, atom.args[1]))])
        else:
            least = op(Kind.LE, ONE if atom in self.sizes else ZERO, self._term({(atom,): 1}))
            yield from filter(None, [self.guess(self.hypotheses, least)])

    def _reasons(self, value: Polynomial) -> Iterator[Fact]:
        """The products from which it follows linearly that this is not negative."""
        for factors in (*value, *self._least(value)):
            yield from self._signs(factors)
        for factors in (factors for factors, c in value.items() if c < 0):
            others: Polynomial = {factors: 1}
            for atom in factors:
                if (bound := self._bound(atom)) is not None:
                    others = _divided(others, ((atom,), 1))[0]
                    yield from self._instance(multiple_at_least, _minus(bound, {(atom,): 1}), others)
                    others = product([others, _minus(bound, _UNIT)])

    def rule(self, hypotheses: Hypotheses, division: Term) -> Equation | None:
        self._assume(hypotheses)
        number, divisor = map(polynomial, division.args)
        radices = list(self._expanded(divisor).items())
        if len(radices) != 1 or radices[0][1] <= 0 or not self.sizes.issuperset(radices[0][0]):
            return None
        is_in_a_size = division in self.sizes or division in subterms(self.meanings.values())
        splits = 0 if is_in_a_size else _MOST_SPLITS
        if division in self.parents or (quotient := self._quotient(number, radices[0], splits)) is None:
            return None
        quotient = self._expanded(quotient)
        left = _minus(self._expanded(number), product([quotient, dict(radices)]))
        new = self._term(quotient if division.kind is Kind.FLOORDIV else left)
        if new is division:
            return None
        room = _minus(_minus(dict(radices), _UNIT), left)
        facts = [
            *self._reasons(left),
            *self._reasons(room),
            *self._instance(quotient_unique, number, divisor, quotient),
        ]
        return equation(hypotheses, division, new, facts)

    def comparison(self, hypotheses: Hypotheses, goal: Term) -> Fact | None:
        self._assume(hypotheses)
        gap = self._expanded(_minus(*map(polynomial, goal.args[::-1])))
        gap = _minus(gap, polynomial(const(int(goal.kind is Kind.LT))))
        is_curved = any(len(factors) > 1 for factors in gap)
        return decide(hypotheses, goal, list(self._reasons(gap))) if is_curved and self._is_natural(gap) else None


def _is_compound(division: Term) -> bool:
    """Whether it may have a simpler form, which one of a lone coordinate by a lone size has not."""
    number, divisor = division.args
    return number.kind in (Kind.ADD, Kind.MUL, Kind.FLOORDIV, Kind.MOD) or divisor.kind is Kind.MUL


def by_digits(hypotheses: Hypotheses, goal: Term, lemmas: Lemmas, guess: Prove) -> Plan | None:
    is_comparison = goal.kind in (Kind.LT, Kind.LE) and goal.args[0].sort is INT
    has_compounds = any(is_division(part) and _is_compound(part) for part in subterms([goal]))
    if not (is_comparison or has_compounds):
        return None
    digits = Digits(hypotheses, goal, lemmas, guess)
    if plan := Rewriter(is_division, digits.rule).plan(hypotheses, goal):
        return plan
    fact = digits.comparison(hypotheses, goal) if is_comparison else None
    return ([], [fact]) if fact else None
