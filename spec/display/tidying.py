"""Terms made fit to read: what is trivial goes, and the meaning stays."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from opsem.spec.sorts import INDEX, INT
from opsem.spec.terms import (
    BINDERS,
    FALSE,
    FOLDS,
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
    variable,
    zero_of,
)
from opsem.spec.traces import body_of


def _number(term: Term) -> int:
    """0 for what is not written as a number."""
    return -_number(term.args[0]) if term.kind is Kind.NEG else term.payload if term.kind is Kind.CONST else 0


class Tidier:
    """Rewrites terms into ones that are equal wherever the given requirements hold."""

    def __init__(self, requirements: Iterable[Term] = ()) -> None:
        self.shapes: dict[Term, Term] = {}
        self.ranges: dict[Term, Term] = {}
        self.done: dict[Term, Term] = {}
        for fact in conjuncts(*requirements):
            if fact.kind is Kind.EQ:
                self._learn(*map(self.tidy, fact.args))
        self.done.clear()

    def _learn(self, a: Term, b: Term) -> None:
        if a.kind is Kind.LEN and a.args[0].kind is Kind.SHAPE and b.kind is Kind.CONST and 0 <= b.payload <= 8:
            a, b = a.args[0], node(Kind.LIST, *[node(Kind.AT, a.args[0], const(k)) for k in range(b.payload)])
        a, b = self._known(a), self._known(b)
        if a.kind is Kind.SHAPE and b.sort is INDEX and a is not b:
            self.shapes[a] = b

    def _known(self, shape: Term) -> Term:
        return self._known(self.shapes[shape]) if shape in self.shapes else shape

    def tidy(self, term: Term) -> Term:
        if term not in self.done:
            if term.kind in BINDERS:
                self.done[term] = self._binder(term, self.tidy(term.args[0]), term.args[1])
            elif term.kind is Kind.LAMBDA:
                self.done[term] = self._function(term, [variable("k", bound.sort) for bound in term.variables])
            elif term.args:
                self.done[term] = self._node(make(term.kind, term.sort, tuple(map(self.tidy, term.args)), term.payload))
        return self.done.get(term, term)

    def _function(self, function: Term, points: Sequence[Term]) -> Term:
        return bind(points, self.tidy(apply(function, *points)))

    def _point(self, domain: Term) -> Term:
        point = variable("k", domain.sort)
        self.ranges[point] = self._known(domain)
        return point

    def _binder(self, term: Term, domain: Term, function: Term) -> Term:
        known = self._known(domain)
        if function.sort.parts[:-1] == (INDEX,) and known.kind is Kind.LIST:
            points = [self._point(size) for size in known.args]
            body = self.tidy(apply(function, node(Kind.LIST, *points)))
            if term.kind is Kind.TENSOR:
                return node(Kind.TENSOR, domain, bind(points, body))
            for point, size in reversed(list(zip(points, known.args, strict=True))):
                body = self._fold(term.kind, size, point, body)
            return body
        if function.sort.parts[:-1] != (domain.sort,):
            return node(term.kind, domain, self.tidy(function))
        point = self._point(domain)
        body = self.tidy(apply(function, point))
        if term.kind in FOLDS:
            return self._fold(term.kind, domain, point, body)
        return node(term.kind, domain, bind([point], body))

    def _fold(self, kind: Kind, domain: Term, point: Term, body: Term) -> Term:
        if kind is Kind.SUM and body is ONE and domain.kind is Kind.AT and domain.args[0].kind is Kind.SHAPE:
            return domain
        # Σ(k < n if k == i) f(k) is f(i), for an i that ranges over the same n.
        for guard in self._guards(body) if kind is Kind.SUM else ():
            others = [side for side in guard.args if side is not point]
            if guard.kind is Kind.EQ and len(others) == 1 and self.ranges.get(others[0]) is self._known(domain):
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
        if term.kind is Kind.SHAPE and first.kind is Kind.CALL:
            return self.tidy(node(Kind.SHAPE, body_of(first)))
        return _trivial(term)


def _trivial(term: Term) -> Term:
    rule = _TRIVIAL.get(term.kind)
    return (rule and rule(term, *term.args)) or term


def _where(term: Term, test: Term, a: Term, b: Term) -> Term | None:
    return a if test is TRUE else b if test is FALSE else None


def _at_most(term: Term, a: Term, b: Term) -> Term | None:
    return TRUE if a is ZERO and b.kind is Kind.LEN and b.args[0].kind is Kind.VAR else None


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
    if a.kind is b.kind is Kind.LIST and len(a.args) == len(b.args):
        pairs = zip(a.args, b.args, strict=True)
        return _trivial(node(Kind.AND, TRUE, *[_trivial(node(Kind.EQ, *pair)) for pair in pairs]))
    return None


def _at(term: Term, seq: Term, k: Term) -> Term | None:
    return seq.args[k.payload] if seq.kind is Kind.LIST and k in map(const, range(len(seq.args))) else None


def _add(term: Term, first: Term, *rest: Term) -> Term | None:
    """n + 1 - 2 is n - 1."""
    if term.sort is INT and first.kind is Kind.ADD and len(term.args) == len(first.args) == 2:
        numbers = [_number(part) for part in (first.args[1], *rest)]
        if all(numbers):
            return node(Kind.ADD, first.args[0], const(sum(numbers))) if sum(numbers) else first.args[0]
    return None


def _extent(term: Term, whole: Term) -> Term | None:
    if whole.kind is Kind.LIST:
        return const(len(whole.args))
    return whole.args[0] if whole.kind in (Kind.SEQ, Kind.TENSOR) else None


# Unlike those of `simplify`, these rules keep the author's order and names.
_TRIVIAL: dict[Kind, Callable[..., Term | None]] = {
    Kind.WHERE: _where,
    Kind.LE: _at_most,
    Kind.NOT: _not,
    **dict.fromkeys((Kind.AND, Kind.OR), _connective),
    Kind.EQ: _equal,
    Kind.AT: _at,
    Kind.ADD: _add,
    **dict.fromkeys((Kind.LEN, Kind.SHAPE), _extent),
}
