"""Cheaper ways to decide a ∀: miniscoping, and a test of the ends of each range before its elements."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import count

from opsem.reference.axes import axes_in, new_axis, slack
from opsem.reference.patterns import box, is_data
from opsem.reference.ranges import ceiling, end
from opsem.spec.polynomials import polynomial
from opsem.spec.simplify import build, call, minus, op, replace
from opsem.spec.sorts import INT
from opsem.spec.terms import FALSE, ONE, TRUE, ZERO, Kind, Term, bind, const, make

_POINT = "point "
_DUAL = {Kind.AND: Kind.OR, Kind.OR: Kind.AND}


@lru_cache(maxsize=1 << 14)
def miniscoped(predicate: Term, known: frozenset[Term] = frozenset()) -> Term:
    """The same predicate, with each ∀ pushed as far inward as it goes. Parts that are `known` are dropped."""
    if predicate.kind is Kind.NOT and predicate.args[0].kind in _DUAL:
        predicate = op(_DUAL[predicate.args[0].kind], *[op(Kind.NOT, part) for part in predicate.args[0].args])
    if predicate.kind in _DUAL:
        return op(predicate.kind, *[miniscoped(part, known) for part in predicate.args])
    if predicate.kind is Kind.ALL:
        point = next(p for k in count() if (p := make(Kind.VAR, INT, (), f"{_POINT}{k}:")) not in predicate.free)
        return _for_all(predicate.args[0], point, miniscoped(call(predicate.args[1], point), known), known)
    gap = slack(predicate)
    predicate = op(Kind.LE, ZERO, gap) if gap and not _reads(gap) else predicate
    return TRUE if predicate in known else predicate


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
    """Whether two of the predicates are a >= 0 and b >= 0, with a + b >= -1."""
    offsets: dict[Term, int] = {}
    for rising, falling, offset in filter(None, map(_direction, parts)):
        if falling in offsets and offsets[falling] + offset >= -1:
            return True
        offsets[rising] = max(offset, offsets.get(rising, offset))
    return False


@lru_cache(maxsize=1 << 12)
def _direction(predicate: Term) -> tuple[Term, Term, int] | None:
    """An inequality as a + offset >= 0: gives a, -a and the offset."""
    if (gap := slack(predicate)) is None:
        return None
    offset = polynomial(gap).get((), 0)
    return minus(gap, const(offset)), minus(const(offset), gap), offset


def hastened(predicate: Term) -> Term:
    """The same predicate, in which each part first tries `surely`."""
    if predicate.kind is Kind.AND:
        return op(Kind.AND, *map(hastened, predicate.args))
    if predicate.kind is Kind.OR:
        return op(
            Kind.OR, surely(predicate), *[hastened(part) if part.kind is Kind.AND else part for part in predicate.args]
        )
    return op(Kind.OR, surely(predicate), predicate)


@lru_cache(maxsize=1 << 12)
def surely(predicate: Term) -> Term:
    """A predicate without axes that implies this one along all of its axes, wherever no divisor is 0."""
    if predicate.kind is Kind.ALL:
        domain = predicate.args[0]
        extent = end(domain, True) or (ceiling(domain) if is_data(domain) else None)
        if extent is None:
            return FALSE
        each = surely(call(predicate.args[1], new_axis(extent, axes_in(predicate))))
        return op(Kind.OR, op(Kind.LE, extent, ZERO), each)
    if predicate.kind is Kind.OR:
        # It can only fail inside this box.
        windows, rest = box(op(Kind.NOT, predicate))
        for window in windows.values():
            rest = window.enter(rest)
        if windows:
            empty = [op(Kind.LE, window.axis.payload.extent, ZERO) for window in windows.values()]
            return op(Kind.OR, *empty, surely(miniscoped(op(Kind.NOT, rest))))
    if predicate.kind in _DUAL:
        return op(predicate.kind, *map(surely, predicate.args))
    if not axes_in(predicate):
        return predicate
    gap = slack(predicate)
    least = gap and end(gap, False)
    return op(Kind.LE, ZERO, least) if least else FALSE
