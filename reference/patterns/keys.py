"""Folds that a sort makes cheap: counts of equal keys, the stable order, and counts of values below a bound.

Each is found in a `Nest`, however its guards were spelt. None assumes that the data is in order.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations

from opsem.reference.axes import axes_in, conjuncts, in_order, is_equation, slack
from opsem.reference.patterns.nests import Nest, both_ways, is_data, nest, running, stepped
from opsem.reference.ranges import ceiling
from opsem.spec import simplify
from opsem.spec.polynomials import as_term, polynomial
from opsem.spec.simplify import minus, op, rewrite
from opsem.spec.sorts import INT, REAL
from opsem.spec.terms import ONE, ZERO, Kind, Term


@dataclass(frozen=True)
class Grouping:
    """The points of some axes, in row-major order, grouped by their keys. Keys mention no other axis."""

    axes: tuple[Term, ...]
    keys: tuple[Term, ...]


@dataclass(frozen=True)
class Cut:
    """A guard that says `rank < bound`: `<=` if not strict, and `>` or `>=` if mirrored. Integers always have `<`."""

    rank: Term
    bound: Term
    is_strict: bool = True
    is_mirrored: bool = False


@dataclass(frozen=True)
class Search:
    """`rest`, over the points whose keys are the wanted ones and that pass the cut.

    An outer axis that a key or the rank mentions has become an axis of the points, and a key that wants itself.
    """

    grouping: Grouping
    wanted: tuple[Term, ...]
    cut: Cut | None
    rest: Nest

    @property
    def is_count(self) -> bool:
        return self.rest.kind is Kind.SUM and self.rest.body is ONE and not self.rest.guards


@dataclass(frozen=True)
class Place:
    """At each point, how many earlier points have its keys, plus `own`, which is 0 or 1."""

    grouping: Grouping
    own: int


@dataclass(frozen=True)
class Selection:
    """Along the last axis, the position of the `number`-th point with the wanted keys, from 0, plus `shift`.

    It is kept within [0, most]. It is `most` if there are too few such points, and 0 if the number is negative.
    """

    grouping: Grouping
    wanted: tuple[Term, ...]
    number: Term
    shift: int
    most: Term


def _apart(whole: Nest, gap: Term) -> tuple[Term, Term]:
    """An integer as outer - inner, where the first has none of the nest's axes. Gives inner, then outer."""
    outer = as_term({factors: n for factors, n in polynomial(gap).items() if not any(map(whole.is_inner, factors))})
    return minus(outer, gap), outer


def equation(whole: Nest, guard: Term) -> tuple[Term, Term] | None:
    """A key, and the value from outside that the guard wants of it."""
    if guard.kind is not Kind.EQ or not whole.is_inner(guard):
        return None
    for key, wanted in (guard.args, guard.args[::-1]):
        if key.sort is REAL and not whole.is_inner(wanted):
            return key, wanted
        if key.sort is INT and not whole.is_inner(wanted) and _apart(whole, key)[1] is ZERO:
            return key, wanted
    return _apart(whole, minus(*guard.args)) if is_equation(guard) else None


def _cut(whole: Nest, guard: Term) -> Cut | None:
    if gap := slack(guard):
        rank, outer = _apart(whole, gap)
        return Cut(rank, op(Kind.ADD, outer, ONE))
    if guard.kind in (Kind.LT, Kind.LE):
        for is_mirrored, (rank, bound) in ((False, guard.args), (True, guard.args[::-1])):
            if not whole.is_inner(bound):
                return Cut(rank, bound, guard.kind is Kind.LT, is_mirrored)
    return None


def congruent(whole: Nest, is_moving: Callable[[Term], object] = axes_in) -> Nest:
    """Where a guard says key == wanted, the rest may speak of the key, and so lose an outer axis."""
    for k in range(len(whole.guards)):
        guard = whole.guards[k]
        if is_equation(guard) and (found := equation(whole, guard)) and is_moving(found[1]):
            changes = {found[1]: found[0]}
            guards = tuple(other if other is guard else rewrite(other, changes) for other in whole.guards)
            whole = replace(whole, guards=guards, body=rewrite(whole.body, changes))
    return whole


def _arranged(whole: Nest, guard: Term | None, cut: Cut | None) -> Search:
    """Every equation as a key. Under a cut, so is each other guard that adds no axis to the points."""
    pairs = {other: pair for other in whole.guards if (pair := equation(whole, other))}
    spanned = axes_in(*[key for key, _ in pairs.values()], *whole.axes, *([cut.rank] if cut else []))
    rest = whole.without(*pairs, *([guard] if guard else []))
    masks = [other for other in rest.guards if cut and axes_in(other) <= spanned]
    batch = in_order(spanned.difference(whole.axes))
    matched = [*zip(batch, batch, strict=True), *pairs.values()]
    if masks:
        matched.append((op(Kind.WHERE, op(Kind.AND, *masks), ONE, ZERO), ONE))
    axes = (*batch, *whole.axes)
    grouping = Grouping(axes, tuple(key for key, _ in matched))
    return Search(grouping, tuple(wanted for _, wanted in matched), cut, replace(rest.without(*masks), axes=axes))


def _cuts(whole: Nest) -> Iterator[tuple[Term, Cut]]:
    for guard in filter(whole.is_inner, whole.guards):
        if (cut := _cut(whole, guard)) and axes_in(cut.bound):
            yield guard, cut


def search(whole: Nest) -> Search | None:
    """The fold as a search, if what is looked for moves along an axis that nothing else mentions."""
    if not whole.guards:
        return None
    spellings = congruent(whole), whole
    for spelling in dict.fromkeys(spellings):
        for guard, cut in _cuts(spelling):
            found = _arranged(spelling, guard, cut)
            if axes_in(cut.bound) - found.rest.grid:
                return found
    found = _arranged(spellings[0], None, None)
    return found if axes_in(*found.wanted) - found.rest.grid else None


def place(found: Search) -> Place | None:
    """The search, if each point looks for its own keys among the points before it."""
    *batch, axis = found.grouping.axes
    if not (found.is_count and found.cut and found.cut.rank is axis):
        return None
    if any(key.sort is REAL for key in found.grouping.keys):
        return None  # a NaN equals no key, not even its own
    extent = axis.payload.extent
    for own in (0, 1):
        point = minus(found.cut.bound, ONE if own else ZERO)
        if point in axes_in(point).difference(batch) and set(batch) <= set(found.wanted):
            keys = tuple(simplify.replace(key, {axis: point}) for key in found.grouping.keys)
            if keys == found.wanted and ceiling(found.cut.bound) in (extent, minus(extent, ONE)):
                return Place(Grouping((*batch, point), keys), own)
    return None


def selection(whole: Nest) -> Selection | None:
    """The count of the k at which fewer than so many earlier points have the wanted keys."""
    if whole.kind is not Kind.SUM or whole.body is not ONE or len(whole.axes) != 1 or len(whole.guards) != 1:
        return None
    (k,), outer = whole.axes, _cut(whole, whole.guards[0])
    if outer is None or outer.rank.kind is not Kind.SUM or outer.rank.sort is not INT:
        return None
    inner = nest(outer.rank)
    for guard, cut in _cuts(inner):
        found, shift = _arranged(inner, guard, cut), minus(op(Kind.ADD, k, ONE), cut.bound)
        is_prefix = inner.axes == (cut.rank,) and shift.kind is Kind.CONST and found.is_count
        if is_prefix and k not in axes_in(*found.wanted) and found.grouping.keys:
            number = minus(outer.bound, ONE)
            return Selection(found.grouping, found.wanted, number, shift.payload, k.payload.extent)
    return None


def halves(whole: Nest) -> tuple[Nest, Nest] | None:
    """Two folds that share out the points, and that are searches or running folds where the whole is neither."""
    for guard in whole.guards:
        if cases := _cases(guard):
            a, b = (whole.without(guard).changed({}, guards=[case]) for case in cases)
            if _is_cheap(a) and _is_cheap(b):
                return a, b
    return None


def _is_cheap(whole: Nest) -> bool:
    inner = replace(whole, guards=tuple(filter(whole.is_inner, whole.guards)))
    return bool(search(inner) or running(inner) or halves(inner))


def _cases(guard: Term) -> tuple[Term, ...] | None:
    """Two exclusive cases whose disjunction is the guard: `a != b`, a choice, or an order with a tie-break."""
    for side in guard.args if guard.kind is Kind.EQ else ():
        if side.kind is Kind.WHERE and side.sort is REAL and is_equation(side.args[0]):
            other = guard.args[guard.args[0] is side]
            return tuple(op(Kind.AND, case, op(Kind.EQ, value, other)) for case, value, _ in both_ways(side))
    if guard.kind is Kind.NOT and is_equation(guard.args[0]):
        a, b = guard.args[0].args
        return op(Kind.LT, a, b), op(Kind.LT, b, a)
    if guard.kind is Kind.OR and len(guard.args) == 2:
        for strict, tied in (guard.args, guard.args[::-1]):
            ties = [set(part.args) for part in conjuncts(tied) if part.kind is Kind.EQ]
            if strict.kind is Kind.LT and set(strict.args) in ties:
                return guard.args
    return None


def between(whole: Nest) -> tuple[Nest, Nest, Nest] | None:
    """A count of values between two bounds is that above one, plus that below the other, less that of all, or 0."""
    for (guard, cut), (other, opposite) in combinations(_cuts(whole), 2) if whole.body is ONE else ():
        if cut.rank.sort is INT:
            is_opposite = opposite.rank is op(Kind.NEG, cut.rank)
        else:
            is_opposite = opposite.rank is cut.rank and opposite.is_mirrored != cut.is_mirrored
        if whole.kind is Kind.SUM and is_opposite and search(whole.without(guard)) and search(whole.without(other)):
            numbers = whole.without(guard, other).changed({}, guards=[op(Kind.EQ, cut.rank, cut.rank)])
            return whole.without(guard), whole.without(other), numbers
    return None


def intervals(whole: Nest) -> Nest | None:
    """Where data gives each point a range of an outer axis, the same fold as a scatter from those ranges."""
    outside = Nest(whole.kind, tuple(in_order(whole.grid.difference(whole.axes))), whole.guards, whole.body)
    for axis in outside.axes:
        sides = {each.is_upper: each for each in outside.limits() if each.axis is axis and whole.is_inner(each.bound)}
        if len(sides) == 2 and any(is_data(limit.bound) for limit in sides.values()):
            rest, point = stepped(whole, sides[False], sides[True])
            return replace(rest, guards=(*rest.guards, op(Kind.EQ, point, axis)))
    return None
