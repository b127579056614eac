"""Shapes and indices as a reader writes them: `[*s[:-1], n]`, and not `setd(s, s.len - 1, n)`.

A sequence is taken apart into integers and runs of unknown length, and is only cut where it is known to be long enough.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import groupby

from opsem.spec.polynomials import Polynomial, as_term, difference, polynomial, scaled, total
from opsem.spec.simplify import rewrite, simplify
from opsem.spec.sorts import INDEX, INT
from opsem.spec.terms import ONE, ZERO, Kind, Term, conjuncts, const, make, node, subterms
from opsem.spec.theory.shapes import append

type Parts = list[Term]
MOST_SPELT = 8
"""The elements of a sequence that are written one by one."""


def parts_of(seq: Term) -> Parts:
    if seq.kind is Kind.CALL and seq.payload[0].definition is append:
        return [part for arg in seq.args for part in parts_of(arg)]
    return list(seq.args) if seq.kind is Kind.LIST else [seq]


def position(seq: Term, k: int) -> Term:
    """A negative one counts from the end."""
    return const(k) if k >= 0 else node(Kind.ADD, node(Kind.LEN, seq), node(Kind.NEG, const(-k)))


def place_of(seq: Term, k: Term) -> int | None:
    """The number that `position` makes this term of."""
    return next((n for n in range(-MOST_SPELT, MOST_SPELT + 1) if position(seq, n) is k), None)


def _run(part: Term) -> tuple[Term, int, int]:
    """A sequence, and how many of its elements the part leaves out in front and behind."""
    if part.kind is Kind.SLICE:
        whole, start, stop = part.args
        front, back = place_of(whole, start), place_of(whole, stop)
        if front is not None and front >= 0 and (stop is node(Kind.LEN, whole) or (back is not None and back < 0)):
            return whole, front, -(back or 0)
    return part, 0, 0


def _sliced(whole: Term, front: int, back: int) -> Term:
    stop = position(whole, -back) if back else node(Kind.LEN, whole)
    return node(Kind.SLICE, whole, const(front), stop) if front or back else whole


def peeled(part: Term, first: int, last: int) -> Parts:
    """A run, with some of its first and last elements on their own."""
    whole, front, back = _run(part)
    heads = [node(Kind.AT, whole, position(whole, front + k)) for k in range(first)]
    tails = [node(Kind.AT, whole, position(whole, k - back - last)) for k in range(last)]
    return [*heads, _sliced(whole, front + first, back + last), *tails]


def _fused(a: Term, b: Term) -> Term | None:
    """The run that two neighbours were peeled from."""
    for run, first, last in ((a, 0, 1), (b, 1, 0)):
        whole, front, back = _run(run)
        if front >= first and back >= last:
            longer = _sliced(whole, front - first, back - last)
            if peeled(longer, first, last) == [a, b]:
                return longer
    return None


def joined(parts: Sequence[Term]) -> Term:
    kept: Parts = []
    for part in parts:
        while kept and (longer := _fused(kept[-1], part)):
            kept, part = kept[:-1], longer
        kept.append(part)
    runs: Parts = []
    for sort, group in groupby(kept, lambda part: part.sort):
        neighbours = list(group)
        runs += [node(Kind.LIST, *neighbours)] if sort is INT else neighbours
    return reduce(lambda a, b: make(Kind.CALL, INDEX, (a, b), (append.trace(), 0)), runs or [node(Kind.LIST)])


def _number(value: Polynomial) -> int | None:
    return None if any(value) else value.get((), 0)


class Sizes:
    """What some facts say of sizes and lengths."""

    def __init__(self) -> None:
        self.equal: dict[Term, Term] = {}
        self.naturals: list[Term] = [ZERO]

    def assume(self, claim: Term) -> None:
        for fact in conjuncts(simplify(claim, True)):
            if fact.kind in (Kind.EQ, Kind.LE, Kind.LT) and fact.args[0].sort is INT:
                gap = difference(*[rewrite(side, self.equal) for side in reversed(fact.args)])
                self.naturals.append(as_term(total([gap, {(): -(fact.kind is Kind.LT)}])))
                if fact.kind is Kind.EQ:
                    self._solve(gap)
        for fact in conjuncts(claim):
            if fact.kind is Kind.EQ and fact.args[0].kind is Kind.SHAPE and fact.args[1].sort is INDEX:
                self._equate(*map(self._plain, fact.args))

    def _solve(self, zero: Polynomial) -> None:
        for factors, coefficient in zero.items():
            if len(factors) == 1 and abs(coefficient) == 1 and factors[0].kind in (Kind.LEN, Kind.AT):
                self._equate(factors[0], as_term(total([{factors: 1}, scaled(zero, -coefficient)])))
                return

    def _equate(self, old: Term, new: Term) -> None:
        if old not in subterms([new]):
            self.equal = {key: rewrite(value, {old: new}) for key, value in self.equal.items()} | {old: new}

    def as_long(self, point: Term, shape: Term) -> None:
        self.equal[node(Kind.LEN, point)] = as_term(self.length(shape))

    def _plain(self, term: Term) -> Term:
        return rewrite(simplify(term, True), self.equal)

    def are_same(self, a: Term, b: Term) -> bool:
        return self._plain(a) is self._plain(b)

    def length(self, part: Term) -> Polynomial:
        return polynomial(ONE if part.sort is INT else self._plain(node(Kind.LEN, part)))

    def is_natural(self, *summands: Polynomial) -> bool:
        """Whether a sum exceeds a known natural number only by lengths."""
        for known in self.naturals:
            excess = total([*summands, scaled(polynomial(rewrite(known, self.equal)), -1)])
            if all(n > 0 and all(factor.kind is Kind.LEN for factor in factors) for factors, n in excess.items()):
                return True
        return False

    def spelt(self, seq: Term) -> Parts:
        """Its parts, with no run of a known length."""
        parts = []
        for part in parts_of(seq):
            count = _number(self.length(part)) if part.sort is INDEX else None
            is_short = count is not None and 0 <= count <= MOST_SPELT
            parts += peeled(part, count or 0, 0)[:-1] if is_short else [part]
        return parts

    def _cut(self, parts: Parts, k: Polynomial) -> tuple[Parts, Parts] | None:
        for n, part in enumerate(parts):
            if not k:
                return parts[:n], parts[n:]
            after = total([self.length(part), scaled(k, -1)])
            first, last = _number(k) or 0, _number(after) or 0
            if part.sort is INDEX and 0 < first <= MOST_SPELT and self.is_natural(after):
                *heads, rest = peeled(part, first, 0)
                return [*parts[:n], *heads], [rest, *parts[n + 1 :]]
            if part.sort is INDEX and 0 < last <= MOST_SPELT and self.is_natural(k):
                rest, *tails = peeled(part, 0, last)
                return [*parts[:n], rest], [*tails, *parts[n + 1 :]]
            k = scaled(after, -1)
        return None if k else (parts, [])

    def split(self, seq: Term, start: Term, stop: Term) -> tuple[Parts, Parts, Parts] | None:
        """The parts before, between and after two positions. None if these are not known to lie in the sequence."""
        first, last = polynomial(self._plain(start)), polynomial(self._plain(stop))
        outer = self._cut(self.spelt(seq), first)
        inner = outer and self._cut(outer[1], total([last, scaled(first, -1)]))
        return (outer[0], *inner) if outer and inner else None
