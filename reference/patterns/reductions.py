"""The one classifier of reductions: the form in which a nest takes the least order of time and memory."""

from dataclasses import dataclass, replace
from functools import lru_cache

from opsem.reference.axes import axes_in, conjuncts
from opsem.reference.patterns.keys import Search, Selection, between, halves, intervals, search, selection
from opsem.reference.patterns.nests import Limit, Nest, both_ways, contraction, is_expansive, ragged, running, scatter
from opsem.spec.simplify import op
from opsem.spec.sorts import REAL
from opsem.spec.terms import FALSE, ONE, TRUE, Kind, Term, const


@dataclass(frozen=True)
class Dense:
    """Every point of the grid is visited."""

    mask: Term
    is_expansive: bool


@dataclass(frozen=True)
class Guarded:
    """Guards that mention none of the nest's axes apply to the reduction of the rest."""

    condition: Term
    rest: Nest


@dataclass(frozen=True)
class Branches:
    """A choice that moves along outer axes alone is made after each branch is reduced."""

    condition: Term
    then: Nest
    otherwise: Nest


@dataclass(frozen=True)
class Staged:
    """`rest` is reduced first, and these axes after it."""

    axes: tuple[Term, ...]
    rest: Nest


@dataclass(frozen=True)
class Merged:
    """Other reductions of the same kind, which together have the same terms."""

    parts: tuple[Nest, ...]


@dataclass(frozen=True)
class Between:
    """A count: the first part plus the second less the third, or 0."""

    parts: tuple[Nest, ...]


@dataclass(frozen=True)
class Running:
    """`rest` is accumulated along the limit's axis, and looked up at its bound."""

    limit: Limit
    rest: Nest


@dataclass(frozen=True)
class Scatter:
    """At each point of `axes`, `rest` goes to the place on some outer axes that their keys give."""

    keys: dict[Term, Term]
    axes: tuple[Term, ...]
    rest: Nest


@dataclass(frozen=True)
class KeyedMaximum:
    """max where(key == i, a, other) is that of the points with the key, and of `other` if any point is left."""

    other: Term
    parts: tuple[Nest, ...]
    """The maximum over the points with the key, their count, and the count of all points."""


@dataclass(frozen=True)
class Ragged:
    """Data sets the length of the limit's axis. `padded` is the form in which each is as long as the longest."""

    limit: Limit
    padded: Form


@dataclass(frozen=True)
class MatrixProduct:
    factors: tuple[Term, Term]
    masks: tuple[Term, Term]


Form = (
    Dense
    | Guarded
    | Branches
    | Staged
    | Merged
    | Between
    | Running
    | Scatter
    | KeyedMaximum
    | Ragged
    | MatrixProduct
    | Search
    | Selection
)


@lru_cache(maxsize=1 << 14)
def classify(whole: Nest) -> Form:
    """The first form that fits."""
    outer = [guard for guard in whole.guards if not whole.is_inner(guard)]
    if outer:
        return Guarded(op(Kind.AND, *outer), whole.without(*outer))
    if not whole.axes:
        return dense(whole)
    for rule in (_branches, selection, _sorted, _running, _keyed_maximum, _keyed_claim, _taken_apart):
        if form := rule(whole):
            return form
    padded = as_scatter(whole) or search(whole) or _product(whole) or _products(whole) or _pairs(whole) or dense(whole)
    limit = ragged(whole)
    return Ragged(limit, padded) if limit else padded


def dense(whole: Nest) -> Dense:
    return Dense(op(Kind.AND, TRUE, *whole.guards), is_expansive(whole))


def _branches(whole: Nest) -> Branches | None:
    if whole.body.kind is not Kind.WHERE:
        return None
    condition, a, b = whole.body.args
    if whole.is_inner(condition) or axes_in(condition) <= axes_in(a, b, *whole.guards):
        return None
    return Branches(condition, replace(whole, body=a), replace(whole, body=b))


def _sorted(whole: Nest) -> Search | None:
    """A search with a bound, where a running reduction or a scatter would build a far larger grid."""
    found = search(whole)
    if found is None or found.cut is None:
        return None
    limit = ragged(whole)
    if limit and axes_in(limit.bound) <= set(found.grouping.axes):
        return None  # the points are laid end to end first
    pairs = zip(found.grouping.keys, found.wanted, strict=True)
    has_keys = any(whole.is_inner(key) and axes_in(wanted) for key, wanted in pairs)
    return found if has_keys or not running(whole) else None


def _running(whole: Nest) -> Running | Staged | None:
    limit = running(whole)
    if limit is None:
        return None
    later = tuple(axis for axis in whole.axes if axis in limit.bound.free)
    return Staged(later, whole.without(*later)) if later else Running(limit, whole.without(limit.guard, limit.axis))


def _with_keys(whole: Nest, condition: Term, kept: Term, other: Term) -> Nest | None:
    """The reduction of where(condition, kept, other) where the condition holds, if a scatter or a sort finds where."""
    keys = [part for part in conjuncts(condition) if whole.is_inner(part)]
    outer = [part for part in conjuncts(condition) if part not in keys]
    hits = replace(whole, guards=(*whole.guards, *keys), body=op(Kind.WHERE, op(Kind.AND, *outer), kept, other))
    return hits if keys and (scatter(hits)[0] or search(hits) or intervals(hits)) else None


def _keyed_maximum(whole: Nest) -> KeyedMaximum | None:
    if whole.kind is not Kind.MAX:
        return None
    for guard, kept, other in both_ways(whole.body):
        if not whole.is_inner(other) and (hits := _with_keys(whole, guard, kept, other)):
            return KeyedMaximum(other, (hits, *[replace(each, kind=Kind.SUM, body=ONE) for each in (hits, whole)]))
    return None


def _keyed_claim(whole: Nest) -> Merged | None:
    """A ∀ can only fail at the points with the key, as when it says that no point has it."""
    hits = _with_keys(whole, op(Kind.NOT, whole.body), FALSE, TRUE) if whole.kind is Kind.ALL else None
    return Merged((hits,)) if hits else None


def _taken_apart(whole: Nest) -> Merged | Between | None:
    if two := halves(whole):
        return Merged(two)
    if three := between(whole):
        return Between(three)
    spread = intervals(whole)
    return Merged((spread,)) if spread else None


def as_scatter(whole: Nest) -> Scatter | None:
    keys, rest = scatter(whole)
    keyed = tuple(axis for axis in rest.axes if axis in axes_in(*keys.values()))
    return Scatter(keys, keyed, rest.without(*keyed)) if keys else None


def _product(whole: Nest) -> MatrixProduct | None:
    if factors := contraction(whole):
        # Each guard goes with the factor to which it adds fewer axes.
        a, b = map(axes_in, factors)
        left = [guard for guard in whole.guards if len(axes_in(guard) - a) <= len(axes_in(guard) - b)]
        return MatrixProduct(factors, (op(Kind.AND, *left), op(Kind.AND, *whole.without(*left).guards)))
    # Guards and a body that each have an outer axis of their own are two matrices too.
    guarded, own = axes_in(*whole.guards).difference(whole.axes), axes_in(whole.body).difference(whole.axes)
    if whole.kind is Kind.SUM and whole.body.sort is REAL and guarded - own and own - guarded:
        return MatrixProduct((const(1.0), whole.body), (op(Kind.AND, *whole.guards), TRUE))
    return None


def _products(whole: Nest) -> Merged | None:
    """Σ (a·b + c·d) is two matrix products."""
    if whole.kind is not Kind.SUM or whole.body.kind is not Kind.ADD or not is_expansive(whole):
        return None
    parts = tuple(replace(whole, body=part) for part in whole.body.args)
    return Merged(parts) if any(map(contraction, parts)) else None


def _pairs(whole: Nest) -> Staged | None:
    """A reduction over pairs of points may be a search for each first point."""
    if len(whole.axes) > 1 and whole.guards and is_expansive(whole):
        for axis in whole.axes:
            if search(whole.without(axis)):
                return Staged((axis,), whole.without(axis))
    return None
