"""The partial derivative of a term by one element of a tensor. It shares no code with `spec.reverse_mode`."""

from collections.abc import Callable, Sequence

from opsem.proofs.core.calculus import SMOOTH, slope
from opsem.proofs.core.facts import RuleError, conjunction, equal, root
from opsem.proofs.core.sums import total
from opsem.spec.primitives import IDENTITIES
from opsem.spec.simplify import call, op, over, unfold
from opsem.spec.sorts import REAL
from opsem.spec.terms import Kind, Term, const

_ZERO, _HALF, _ONE = const(0.0), const(0.5), const(1.0)


def _where(condition: Term, a: Term, b: Term = _ZERO) -> Term:
    return op(Kind.WHERE, condition, a, b)


def _times(change: Term, factor: Term, kind: Kind = Kind.MUL) -> Term:
    return _ZERO if change is _ZERO else op(kind, change, factor)


def _negative(change: Term) -> Term:
    return _ZERO if change is _ZERO else op(Kind.NEG, change)


def _reaching(part: Term, top: Term, share: Callable[[Term], Term]) -> Term:
    """The sum of a share for each term that reaches the top. A maximum of maxima is one maximum."""
    if part.kind is Kind.MAX:
        return over(Kind.SUM, part.args[0], lambda k: _reaching(call(part.args[1], k), top, share))
    return _where(op(Kind.EQ, part, top), share(part))


def place_of(read: Term) -> list[Term]:
    """The index of a read of a variable, after the position if that is a list of tensors."""
    source, index = read.args
    return [index] if source.kind is Kind.VAR else [source.args[1], index]


class Derivative:
    """By the source's element at a place. With no place, as all its elements move at one speed.

    `has_flat_roots` allows for a root whose argument stays 0. Without it, none may be at 0.
    """

    def __init__(self, source: Term, place: Sequence[Term] | None, has_flat_roots: bool = True) -> None:
        self.source, self.place, self.has_flat_roots = source, place, has_flat_roots
        self.done: dict[Term, Term] = {}

    def __call__(self, term: Term) -> Term:
        if term.sort is not REAL or self.source not in term.free:
            return _ZERO
        if term not in self.done:
            self.done[term] = self._rule(term, *term.args)
        return self.done[term]

    def _rule(self, term: Term, *args: Term) -> Term:
        kind, d = term.kind, self
        if kind in (Kind.VAR, Kind.AT, Kind.READ) and root(term).kind is Kind.VAR:
            if root(term) is not self.source:
                return _ZERO
            return (
                _ONE
                if self.place is None
                else _where(conjunction(map(equal, place_of(term), self.place, strict=True)), _ONE)
            )
        if kind is Kind.ADD:
            return total(d(arg) for arg in args if d(arg) is not _ZERO)
        if kind is Kind.NEG:
            return _negative(d(args[0]))
        if kind is Kind.MUL:
            a, b = args
            return total([_times(d(a), b), _times(d(b), a)])
        if kind is Kind.DIV:
            a, b = args
            return _times(total([d(a), _negative(_times(d(b), term))]), b, Kind.DIV)
        if kind is Kind.WHERE:
            return _where(args[0], d(args[1]), d(args[2]))
        if kind is Kind.CAST:
            return d(args[0])
        if kind is Kind.CALL:
            return d(unfold(term))
        if kind is Kind.MATH:
            return self._function(term.payload, *args)
        if kind is Kind.MAX:
            # Away from a kink, all the terms that reach the maximum have one slope, which is their mean slope.
            ties = _reaching(term, term, lambda _: _ONE)
            return _reaching(term, term, lambda value: _times(d(value), ties, Kind.DIV))
        if kind in (Kind.SUM, Kind.PRODUCT):
            return over(Kind.SUM, args[0], lambda k: self._share(term, k))
        raise RuleError(f"there is no rule for the derivative of {term}")

    def _function(self, name: str, a: Term, *rest: Term) -> Term:
        if name == "sqrt" and self.has_flat_roots:
            return _where(op(Kind.EQ, a, _ZERO), _ZERO, _times(self(a), slope(name, a)))
        if name in SMOOTH:
            return _times(self(a), slope(name, a))
        if name == "abs":
            return _where(op(Kind.LT, _ZERO, a), self(a), _where(op(Kind.LT, a, _ZERO), _negative(self(a))))
        if name in ("maximum", "minimum"):
            (b,) = rest
            a_wins, b_wins = op(Kind.LT, b, a), op(Kind.LT, a, b)
            a_wins, b_wins = (a_wins, b_wins) if name == "maximum" else (b_wins, a_wins)
            mine = _where(a_wins, _ONE, _where(b_wins, _ZERO, _HALF))
            other = _where(b_wins, _ONE, _where(a_wins, _ZERO, _HALF))
            return total([_times(self(a), mine), _times(self(b), other)])
        if name in IDENTITIES:
            return self(a)
        raise RuleError(f"there is no rule for the derivative of {name}")

    def _share(self, fold: Term, k: Term) -> Term:
        """What the point k adds to the derivative of a fold."""
        domain, f = fold.args
        change = self(call(f, k))
        if fold.kind is Kind.PRODUCT:
            return _times(change, over(Kind.PRODUCT, domain, lambda m: _where(equal(m, k), _ONE, call(f, m))))
        return change
