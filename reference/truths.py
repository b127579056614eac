"""Cheaper ways to the truth of a ∀: split it by axis, and try the ends of each range before its entries."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import count

from opsem.reference.patterns import affine, axes_in, box, ceiling, extremum, is_count, is_data, linear, new_axis, slack
from opsem.spec.polynomials import polynomial
from opsem.spec.simplify import build, call, minus, op, replace
from opsem.spec.sorts import INT
from opsem.spec.terms import FALSE, ONE, TRUE, ZERO, Kind, Term, apply, bind, const, make, variable

_POINT = "point "
_DUAL = {Kind.AND: Kind.OR, Kind.OR: Kind.AND}


@lru_cache(maxsize=1 << 14)
def split(truth: Term, known: frozenset[Term] = frozenset()) -> Term:
    """The same truth, with each ∀ round as little as can be. Parts that are `known` are dropped."""
    if truth.kind is Kind.NOT and truth.args[0].kind in _DUAL:
        truth = op(_DUAL[truth.args[0].kind], *[op(Kind.NOT, part) for part in truth.args[0].args])
    if truth.kind in _DUAL:
        return op(truth.kind, *[split(part, known) for part in truth.args])
    if truth.kind is Kind.ALL:
        point = next(p for k in count() if (p := make(Kind.VAR, INT, (), f"{_POINT}{k}:")) not in truth.free)
        return _for_all(truth.args[0], point, split(call(truth.args[1], point), known), known)
    gap = slack(truth)
    truth = op(Kind.LE, ZERO, gap) if gap and not _reads(gap) else truth
    return TRUE if truth in known else truth


def _reads(term: Term) -> bool:
    """Data stays on its own side of a comparison, where it needs no arithmetic."""
    return term.kind is Kind.READ or (term.kind in (Kind.ADD, Kind.MUL) and any(map(_reads, term.args)))


@lru_cache(maxsize=1 << 14)
def _for_all(domain: Term, point: Term, body: Term, known: frozenset[Term]) -> Term:
    if point not in body.free:
        return op(Kind.OR, op(Kind.LE, domain, ZERO), body)
    if body.kind is Kind.AND:
        return op(Kind.AND, *[_for_all(domain, point, part, known) for part in body.args])
    parts = body.args if body.kind is Kind.OR else (body,)
    if parts[-1].kind is Kind.AND:
        claims = [op(Kind.OR, *parts[:-1], claim) for claim in parts[-1].args]
        return op(Kind.AND, *[_for_all(domain, point, claim, known) for claim in claims])
    if _covers(parts):
        return TRUE
    inner = op(Kind.OR, *[part for part in parts if point in part.free])
    whole = _at_an_end(domain, point, inner) or op(Kind.ALL, domain, bind([point], inner, build))
    outer = [part for part in parts if point not in part.free]
    if whole in known or not outer:
        return TRUE if whole in known else whole
    return op(Kind.OR, op(Kind.LE, domain, ZERO), *outer, whole)


def _at_an_end(domain: Term, point: Term, claim: Term) -> Term | None:
    """In a range of varying length, an inequality that moves evenly with the point need only hold at one end."""
    gap = slack(claim)
    if gap is None or not any(str(free.payload).startswith(_POINT) for free in domain.free):
        return None
    slope = polynomial(gap).get((point,), 0)
    if point in minus(gap, op(Kind.MUL, const(slope), point)).free:
        return None
    return op(Kind.OR, op(Kind.LE, domain, ZERO), replace(claim, {point: ZERO if slope > 0 else minus(domain, ONE)}))


def _covers(parts: Sequence[Term]) -> bool:
    """Whether two of the truths are a >= 0 and b >= 0, with a + b >= -1."""
    offsets: dict[Term, int] = {}
    for rising, falling, offset in filter(None, map(_direction, parts)):
        if falling in offsets and offsets[falling] + offset >= -1:
            return True
        offsets[rising] = max(offset, offsets.get(rising, offset))
    return False


@lru_cache(maxsize=1 << 12)
def _direction(truth: Term) -> tuple[Term, Term, int] | None:
    """An inequality as a + offset >= 0: gives a, -a and the offset."""
    if (gap := slack(truth)) is None:
        return None
    offset = polynomial(gap).get((), 0)
    return minus(gap, const(offset)), minus(const(offset), gap), offset


def hastened(truth: Term) -> Term:
    """The same truth, in which each part first tries `surely`."""
    if truth.kind is Kind.AND:
        return op(Kind.AND, *map(hastened, truth.args))
    if truth.kind is Kind.OR:
        return op(Kind.OR, surely(truth), *[hastened(part) if part.kind is Kind.AND else part for part in truth.args])
    return op(Kind.OR, surely(truth), truth)


@lru_cache(maxsize=1 << 12)
def surely(truth: Term) -> Term:
    """A truth without axes that implies this one along all of its axes, wherever no divisor is 0."""
    if truth.kind is Kind.ALL:
        domain = truth.args[0]
        extent = _extreme(domain, True) or (ceiling(domain) if is_data(domain) else None)
        if extent is None:
            return FALSE
        each = surely(call(truth.args[1], new_axis(extent, axes_in(truth))))
        return op(Kind.OR, op(Kind.LE, extent, ZERO), each)
    if truth.kind is Kind.OR:
        # It can only fail inside this box.
        windows, rest = box(op(Kind.NOT, truth))
        for window in windows.values():
            rest = window.enter(rest)
        if windows:
            empty = [op(Kind.LE, window.axis.payload.extent, ZERO) for window in windows.values()]
            return op(Kind.OR, *empty, surely(split(op(Kind.NOT, rest))))
    if truth.kind in _DUAL:
        return op(truth.kind, *map(surely, truth.args))
    if not axes_in(truth):
        return truth
    gap = slack(truth)
    least = gap and _extreme(gap, False)
    return op(Kind.LE, ZERO, least) if least else FALSE


@lru_cache(maxsize=1 << 12)
def _extreme(term: Term, upper: bool) -> Term | None:
    """A bound on an integer along its axes."""
    if not axes_in(term):
        return term
    if term.kind is Kind.VAR:
        return minus(term.payload.extent, ONE) if upper else ZERO
    if term.kind is Kind.WHERE:
        a, b = (_extreme(branch, upper) for branch in term.args[1:])
        if a and b and axes_in(term.args[0]):
            return extremum("maximum" if upper else "minimum", a, b)
        return a and b and op(Kind.WHERE, term.args[0], a, b)
    if is_count(term):
        return _greatest_count(term) if upper else ZERO
    if term.kind in (Kind.MOD, Kind.FLOORDIV) and not axes_in(term.args[1]):
        a, b = term.args
        if term.kind is Kind.FLOORDIV:
            end = _scaled_end(a, b, upper)
            return end and op(Kind.FLOORDIV, end, b)
        return _by_sign(b, *((minus(b, ONE), ZERO) if upper else (ZERO, op(Kind.ADD, b, ONE))))
    parts = linear(term) if term.kind in (Kind.ADD, Kind.MUL) else None
    if parts is None:
        return None
    total = ZERO
    for factor, coefficient in parts.items():
        end = _scaled_end(factor, coefficient, upper)
        if end is None:
            return None
        total = op(Kind.ADD, total, op(Kind.MUL, coefficient, end))
    return total


def _greatest_count(term: Term) -> Term | None:
    """If an inequality is counted, the count where it is slackest. Otherwise the number of points."""
    domain, point = term.args[0], variable("k", INT)
    gap = slack(apply(term.args[1], point).args[0])
    if gap and not axes_in(domain) and affine(gap) is not None and (widest := _extreme(gap, True)):
        return op(Kind.SUM, domain, bind([point], op(Kind.WHERE, op(Kind.LE, ZERO, widest), ONE, ZERO), build))
    most = _extreme(domain, True)
    return most and extremum("maximum", most, ZERO)


def _scaled_end(term: Term, scale: Term, upper: bool) -> Term | None:
    """The end of the term's range that gives the wanted end once it is scaled."""
    same, opposite = _extreme(term, upper), _extreme(term, not upper)
    return same and opposite and _by_sign(scale, same, opposite)


def _by_sign(term: Term, natural: Term, negative: Term) -> Term:
    is_size = term.kind is Kind.AT and term.args[0].kind is Kind.SHAPE
    return natural if is_size else op(Kind.WHERE, op(Kind.LE, ZERO, term), natural, negative)
