"""Terms made fit to read: what is trivial goes, and the meaning stays.

In a tidied tensor the function may bind the index in parts: an integer for each axis that the formula tells apart, and
one index for all the others.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile

from opsem.spec.display.sequences import Parts, Sizes, joined, parts_of, peeled, place_of
from opsem.spec.sorts import INDEX, INT
from opsem.spec.terms import (
    BINDERS,
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Kind,
    Term,
    apply,
    bind,
    conjuncts,
    const,
    make,
    node,
    subterms,
    variable,
    zero_of,
)
from opsem.spec.theory.shapes import append, insert, remove, setd
from opsem.spec.traces import body_of

_ARITHMETIC = (Kind.ADD, Kind.MUL, Kind.NEG, Kind.FLOORDIV, Kind.MOD, Kind.MATH)
_REPLACED = {setd: 1, remove: 1, insert: 0}
"""How many elements each takes out at its position, where it puts its further arguments."""


def _number(term: Term) -> int:
    """0 for what is not written as a number."""
    return -_number(term.args[0]) if term.kind is Kind.NEG else term.payload if term.kind is Kind.CONST else 0


def _integers(parts: Iterable[Term]) -> int:
    return len(list(takewhile(lambda part: part.sort is INT, parts)))


def _axes_named(point: Term, body: Term) -> tuple[int, int]:
    """How many of the first and of the last axes of an index a formula tells apart."""
    places = [0]
    for term in subterms([body], lambda term: point in term.free):
        if term.kind is Kind.AT and term.args[0] is point:
            k = place_of(point, term.args[1])
            places += [] if k is None else [k + (k >= 0)]
        elif term.kind is Kind.SLICE and term.args[0] is point:
            places += [place_of(point, end) or 0 for end in term.args[1:]]
        elif term.kind is Kind.EQ and point in term.args:
            places += [n for side in map(parts_of, term.args) for n in (_integers(side), -_integers(side[::-1]))]
    return max(places), -min(places)


class Tidier:
    """Rewrites terms into ones that are equal wherever what it has assumed holds."""

    def __init__(self) -> None:
        self.sizes = Sizes()
        self.ranges: dict[Term, Term] = {}
        self.done: dict[Term, Term] = {}

    def assume(self, claim: Term) -> None:
        self.sizes.assume(claim)
        self.done.clear()

    def tidy(self, term: Term) -> Term:
        if term not in self.done:
            if term.kind in BINDERS:
                self.done[term] = self._binder(term, self.tidy(term.args[0]), term.args[1])
            elif term.kind is Kind.LAMBDA:
                points = [variable("k", bound.sort) for bound in term.variables]
                self.done[term] = bind(points, self.tidy(apply(term, *points)))
            elif term.args:
                self.done[term] = self._node(make(term.kind, term.sort, tuple(map(self.tidy, term.args)), term.payload))
        return self.done.get(term, term)

    def _point(self, domain: Term) -> Term:
        point = variable("k", domain.sort)
        self.ranges[point] = domain
        if domain.sort is INDEX:
            self.sizes.as_long(point, domain)
        return point

    def _opened(self, domains: Parts, function: Term) -> tuple[list[Term], Term]:
        points = [self._point(domain) for domain in domains]
        return points, self.tidy(apply(function, joined(points) if function.sort.parts[0] is INDEX else points[0]))

    def _binder(self, term: Term, domain: Term, function: Term) -> Term:
        if function.sort.parts[:-1] != (domain.sort,):
            return node(term.kind, domain, self.tidy(function))
        domains = self.sizes.spelt(domain) if domain.sort is INDEX else [domain]
        if sum(each.sort is INDEX for each in domains) > 1:
            domains = [domain]
        points, body = self._opened(domains, function)
        for n, point in enumerate(points):
            first, last = _axes_named(point, body) if point.sort is INDEX else (0, 0)
            if (first or last) and self.sizes.is_natural(self.sizes.length(point), {(): -first - last}):
                domains[n : n + 1] = map(self.tidy, peeled(domains[n], first, last))
                points, body = self._opened(domains, function)
                break
        if term.kind is Kind.TENSOR and body.kind is Kind.READ and body.args[1] is joined(points):
            read = body.args[0]
            if read.free.isdisjoint(points) and self.sizes.are_same(self.tidy(node(Kind.SHAPE, read)), domain):
                return read
        if term.kind in (Kind.TENSOR, Kind.SEQ):
            return node(term.kind, domain, bind(points, body))
        for point in reversed(points):
            body = self._fold(term.kind, point, body)
        return body

    def _fold(self, kind: Kind, point: Term, body: Term) -> Term:
        domain = self.ranges[point]
        if kind is Kind.SUM and body is ONE and domain.kind is Kind.AT and domain.args[0].kind is Kind.SHAPE:
            return domain
        # Σ(k < n if k == i) f(k) is f(i), for an i that ranges over the same n.
        for guard in self._guards(body) if kind is Kind.SUM else ():
            others = [side for side in guard.args if side is not point]
            is_pinned = guard.kind is Kind.EQ and len(others) == 1 and others[0] in self.ranges
            if is_pinned and self.sizes.are_same(self.ranges[others[0]], domain):
                return self.tidy(apply(bind([point], body), others[0]))
        return node(kind, domain, bind([point], body))

    def _guards(self, term: Term) -> Iterator[Term]:
        """What must hold for a term not to be 0."""
        if term.kind is Kind.SUM:
            yield from [guard for guard in self._guards(term.args[1].body) if not guard.level]
        elif term.kind is Kind.WHERE and term.args[2] is zero_of(term.sort):
            yield from (*conjuncts(term.args[0]), *self._guards(term.args[1]))

    def _node(self, term: Term) -> Term:
        first = term.args[0]
        if term.kind is Kind.APPLY and first.kind is Kind.LAMBDA:
            return self.tidy(apply(*term.args))
        if term.kind is Kind.AT and first.kind is Kind.SEQ:
            return self.tidy(apply(first.args[1], term.args[1]))
        if term.kind is Kind.SHAPE and first.kind is Kind.CALL:
            return self.tidy(node(Kind.SHAPE, body_of(first)))
        return (self._of_sequence(term, *term.args) if first.sort is INDEX else None) or _trivial(term)

    def _of_sequence(self, term: Term, seq: Term, *rest: Term) -> Term | None:
        if term.kind is Kind.LEN and seq.kind in _ARITHMETIC:
            return self.tidy(node(Kind.LEN, next(arg for arg in seq.args if arg.sort is INDEX)))
        if term.kind is Kind.AT and seq.kind in _ARITHMETIC:
            return self._element(seq, *rest)
        if term.kind in _ARITHMETIC and (lists := [arg for arg in term.args if arg.kind is Kind.LIST]):
            return node(Kind.LIST, *[self._element(term, const(k)) for k in range(len(lists[0].args))])
        if term.kind is Kind.AT and (split := self._split(seq, rest[0], 1)):
            return split[1][0] if [part.sort for part in split[1]] == [INT] else None
        if term.kind is Kind.SLICE and (split := self.sizes.split(seq, *rest)):
            return joined(split[1])
        called = term.payload[0].definition if term.kind is Kind.CALL else None
        if called in _REPLACED and (split := self._split(seq, rest[0], _REPLACED[called])):
            return joined([*split[0], *rest[1:], *split[2]])
        return joined(list(filter(self.sizes.length, parts_of(term)))) if called is append else None

    def _element(self, arithmetic: Term, k: Term) -> Term:
        operands = tuple(node(Kind.AT, arg, k) if arg.sort is INDEX else arg for arg in arithmetic.args)
        return self.tidy(make(arithmetic.kind, INT, operands, arithmetic.payload))

    def _split(self, seq: Term, k: Term, count: int) -> tuple[Parts, Parts, Parts] | None:
        return self.sizes.split(seq, k, node(Kind.ADD, k, const(count)))


def _trivial(term: Term) -> Term:
    rule = _TRIVIAL.get(term.kind)
    return (rule and rule(term, *term.args)) or term


def _where(term: Term, test: Term, a: Term, b: Term) -> Term | None:
    return a if test is TRUE else b if test is FALSE else None


def _at_most(term: Term, a: Term, b: Term) -> Term | None:
    is_length = b.kind is Kind.LEN and b.args[0].kind is Kind.VAR
    is_larger = b.sort is INT and b.kind is Kind.MATH and b.payload == "maximum" and a in b.args
    return TRUE if (a is ZERO and is_length) or is_larger else None


def _not(term: Term, claim: Term) -> Term | None:
    if claim.kind is Kind.CONST:
        return const(not claim.payload)
    return claim.args[0] if claim.kind is Kind.NOT else None


def _connective(term: Term, *parts: Term) -> Term:
    neutral = TRUE if term.kind is Kind.AND else FALSE
    kept = [part for part in parts if part is not neutral] or [neutral]
    return node(term.kind, *kept) if len(kept) > 1 else kept[0]


def _equal(term: Term, a: Term, b: Term) -> Term | None:
    if a is b and a.sort in (INT, INDEX):
        return TRUE
    if a.sort is b.sort is INDEX:
        left, right = parts_of(a), parts_of(b)
        sorts = [part.sort for part in left]
        # With two runs, equal sequences could be cut at different places.
        if sorts == [part.sort for part in right] and INT in sorts and sorts.count(INDEX) <= 1:
            return _connective(node(Kind.AND, TRUE), *map(_equation, left, right, strict=True))
    return None


def _equation(a: Term, b: Term) -> Term:
    return _trivial(node(Kind.EQ, a, b))


def _add(term: Term, *parts: Term) -> Term | None:
    """n + 0 is n, and n + 1 - 2 is n - 1."""
    if term.sort is not INT or len(parts) != 2:
        return None
    first, second = parts
    if ZERO in parts or second is node(Kind.NEG, ZERO):
        return second if first is ZERO else first
    if first.kind is Kind.ADD and len(first.args) == 2 and _number(first.args[1]) and _number(second):
        number = _number(first.args[1]) + _number(second)
        return node(Kind.ADD, first.args[0], const(number)) if number else first.args[0]
    return None


def _multiply(term: Term, *factors: Term) -> Term | None:
    if term.sort is not INT or len(factors) != 2:
        return None
    return ZERO if ZERO in factors else factors[1] if factors[0] is ONE else factors[0] if factors[1] is ONE else None


def _extent(term: Term, whole: Term) -> Term | None:
    if whole.kind is Kind.LIST:
        return const(len(whole.args))
    return whole.args[0] if whole.kind in (Kind.SEQ, Kind.TENSOR) else None


def _at(term: Term, seq: Term, k: Term) -> Term | None:
    return seq.args[k.payload] if seq.kind is Kind.LIST and k in map(const, range(len(seq.args))) else None


# Unlike those of `simplify`, these rules keep the author's order and names.
_TRIVIAL: dict[Kind, Callable[..., Term | None]] = {
    Kind.WHERE: _where,
    Kind.LE: _at_most,
    Kind.NOT: _not,
    **dict.fromkeys((Kind.AND, Kind.OR), _connective),
    Kind.EQ: _equal,
    Kind.AT: _at,
    Kind.ADD: _add,
    Kind.MUL: _multiply,
    **dict.fromkeys((Kind.LEN, Kind.SHAPE), _extent),
}
