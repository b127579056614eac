"""Terms made fit to read: what is trivial goes, and what is long and repeated gets a name. The meaning stays."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count

from opsem.spec.display.printing import formula
from opsem.spec.sorts import BOOL, INDEX, INT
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
    substitute,
    subterms,
    variable,
    zero_of,
)

_SIGNS = (Kind.NEG, Kind.NOT)
_SHORT = 21
"""A formula of at most this many characters is easier to read again than to look up."""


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
        kind, args, first = term.kind, term.args, term.args[0]
        if kind is Kind.WHERE and first.kind is Kind.CONST:
            return args[1] if first is TRUE else args[2]
        if kind is Kind.APPLY and first.kind is Kind.LAMBDA:
            return self.tidy(apply(*args))
        if kind is Kind.SHAPE and first.kind is Kind.CALL:
            trace, which = first.payload
            body = substitute(trace.results[which], dict(zip(trace.variables, first.args, strict=True)))
            return self.tidy(node(Kind.SHAPE, body))
        if kind is Kind.LE and first is ZERO and args[1].kind is Kind.LEN and args[1].args[0].kind is Kind.VAR:
            return TRUE
        if kind is Kind.NOT and first.kind in (Kind.CONST, Kind.NOT):
            return const(not first.payload) if first.kind is Kind.CONST else first.args[0]
        if kind in (Kind.AND, Kind.OR):
            neutral = TRUE if kind is Kind.AND else FALSE
            kept = [arg for arg in args if arg is not neutral] or [neutral]
            return node(kind, *kept) if len(kept) > 1 else kept[0]
        if kind is Kind.EQ and first is args[1] and first.sort in (INT, INDEX):
            return TRUE
        if kind is Kind.EQ and first.kind is args[1].kind is Kind.LIST and len(first.args) == len(args[1].args):
            pairs = zip(first.args, args[1].args, strict=True)
            return self._node(node(Kind.AND, TRUE, *[self._node(node(Kind.EQ, *pair)) for pair in pairs]))
        if kind is Kind.AT and first.kind is Kind.LIST and args[1] in map(const, range(len(first.args))):
            return first.args[int(args[1].payload)]
        if kind is first.kind is Kind.ADD and term.sort is INT and len(args) == len(first.args) == 2:
            numbers = [_number(part) for part in (first.args[1], args[1])]
            if all(numbers):
                return node(kind, first.args[0], const(sum(numbers))) if sum(numbers) else first.args[0]
        if kind is Kind.LEN and first.kind is Kind.LIST:
            return const(len(first.args))
        if (kind, first.kind) in ((Kind.LEN, Kind.SEQ), (Kind.SHAPE, Kind.TENSOR)):
            return first.args[0]
        return term


def abbreviated(roots: Sequence[Term], taken: Iterable[str]) -> tuple[list[Term], dict[Term, Term]]:
    """The roots with a new variable for each long part that repeats, and what each such variable stands for.

    A part that mentions bound variables becomes a function of them.
    """
    uses = Counter(roots)
    inline: set[Term] = set()
    for term in reversed(list(subterms(roots))):
        # A square shows its base once, and a sign is never part of what a name stands for.
        for arg in set(term.args) if term.kind is Kind.MUL else term.args:
            uses[arg] += uses[term] if term.kind in _SIGNS else 1
        if term.kind is Kind.CALL:
            inline.update(arg for arg in term.args if arg.kind is Kind.TENSOR)
    used, named, short = set(taken), {}, dict[Term, Term]()
    for term in subterms(roots):
        args = tuple(short[arg] for arg in term.args)
        new = short[term] = make(term.kind, term.sort, args, term.payload) if args else term
        is_part = term.args and term.kind not in (Kind.LAMBDA, *_SIGNS) and not (term.sort is BOOL and term in roots)
        if is_part and (uses[term] > 1 or term in inline) and len(formula(new)) > _SHORT:
            bound = sorted((free for free in new.free if free.kind is Kind.BOUND), key=_binding_order)
            meaning = bind(bound, new) if bound else new
            letters = "fgh" if bound or term.sort not in (INT, INDEX) else "anc" if term.sort is INT else "s"
            names = chain(letters, (f"{letters[0]}{n}" for n in count(1)))
            name = variable(next(name for name in names if name not in used), meaning.sort)
            used.add(name.payload)
            named[name] = meaning
            short[term] = node(Kind.APPLY, name, *bound) if bound else name
    return [short[root] for root in roots], named


def _binding_order(bound: Term) -> tuple[int, str]:
    return bound.payload, repr(bound.sort)
