"""Folds taken together, and the forms of them that NumPy or a loop can run fast: running, ragged, scatter, product."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from opsem.reference.axes import (
    axes_in,
    conjuncts,
    extremum,
    in_order,
    is_equation,
    new_axis,
    root_of,
    slack,
    solutions,
)
from opsem.reference.ranges import ceiling
from opsem.spec.polynomials import polynomial
from opsem.spec.simplify import build, call, inside, minus, op, replace
from opsem.spec.sorts import INT, REAL
from opsem.spec.terms import ONE, ZERO, Kind, Term, make, subterms, zero_of


@dataclass(frozen=True)
class Limit:
    """A guard that says `axis < bound`, or else `bound <= axis`."""

    guard: Term
    axis: Term
    bound: Term
    is_upper: bool


@dataclass(frozen=True)
class Nest:
    """Folds of one kind taken together: over the axes, where all guards hold, of the body."""

    kind: Kind
    axes: tuple[Term, ...]
    guards: tuple[Term, ...]
    body: Term

    @property
    def grid(self) -> frozenset[Term]:
        return axes_in(self.body, *self.guards, *self.axes)

    def is_inner(self, term: Term) -> bool:
        return not term.free.isdisjoint(self.axes)

    def without(self, *dropped: Term) -> Nest:
        """Less some axes, which stay open, and some guards."""
        axes, guards = (tuple(term for term in terms if term not in dropped) for terms in (self.axes, self.guards))
        return Nest(self.kind, axes, guards, self.body)

    def changed(self, values: Mapping[Term, Term], axes: Sequence[Term] = (), guards: Sequence[Term] = ()) -> Nest:
        """With values for some variables, and with more axes and guards."""
        every = [*[replace(guard, values) for guard in self.guards], *guards]
        kept = tuple(dict.fromkeys(part for guard in every for part in conjuncts(guard)))
        return Nest(self.kind, (*self.without(*values).axes, *axes), kept, replace(self.body, values))

    def limits(self) -> Iterator[Limit]:
        """The guards that bound one of the axes by something that varies."""
        for guard in self.guards:
            gap = slack(guard)
            for axis in reversed(self.axes):
                if gap and (root := root_of(polynomial(gap), axis)) and axes_in(root):
                    is_upper = polynomial(gap)[axis,] < 0
                    yield Limit(guard, axis, op(Kind.ADD, root, ONE) if is_upper else root, is_upper)


_NEUTRAL = {Kind.SUM: 0, Kind.PRODUCT: 1, Kind.MAX: -math.inf}


@lru_cache(maxsize=1 << 14)
def nest(fold: Term, with_premises: bool = False) -> Nest:
    """A fold and those directly inside it, opened. Axes that a guard fixes are gone, and windows are cut out."""
    found = Nest(fold.kind, (), (), fold)
    while following := _peeled(found) or (with_premises and _premises(found)) or _one_point(found):
        found = following
    for axis in found.axes:
        found = _windowed(found, axis) or found
    return found


def _counted(outer: Nest, domain: Term) -> tuple[Term, list[Term]]:
    """A new axis for a domain. One that varies becomes a guard."""
    axis = new_axis(ceiling(domain), outer.grid | axes_in(domain))
    return axis, [op(Kind.LT, axis, domain)] if axes_in(domain) else []


def _peeled(outer: Nest) -> Nest | None:
    kind, body = outer.kind, outer.body
    if body.kind is kind and not (outer.axes and visited_recursion(body)):
        axis, guards = _counted(outer, body.args[0])
        return Nest(kind, (*outer.axes, axis), (*outer.guards, *guards), call(body.args[1], axis))
    for guard, kept, other in both_ways(_as_choice(body) or body):
        if other.kind is Kind.CONST and other.payload == _NEUTRAL.get(kind):
            return Nest(kind, outer.axes, (*outer.guards, *conjuncts(guard)), kept)
    return None


def both_ways(term: Term) -> list[tuple[Term, ...]]:
    """If it is a choice, each branch's condition, that branch and the other."""
    return [term.args, (op(Kind.NOT, term.args[0]), *term.args[:0:-1])] if term.kind is Kind.WHERE else []


def _premises(outer: Nest) -> Nest | None:
    """The premises of an implication under a ∀ are guards."""
    if outer.kind is not Kind.ALL or outer.body.kind is not Kind.OR:
        return None
    *excuses, claim = outer.body.args
    return Nest(outer.kind, outer.axes, (*outer.guards, *conjuncts(op(Kind.NOT, op(Kind.OR, *excuses)))), claim)


def _as_choice(body: Term) -> Term | None:
    """A `where`, or a cast or an integer multiple of a choice between constants, as a `where`."""
    if body.kind is Kind.CAST or (body.kind is Kind.MUL and body.sort is INT):
        for arg in body.args:
            if (choice := _as_choice(arg)) and ZERO in choice.args[1:]:
                branches = [tuple(branch if each is arg else each for each in body.args) for branch in choice.args[1:]]
                made = [build(body.kind, body.sort, args, body.payload) for args in branches]
                kept = [
                    zero_of(body.sort) if was is ZERO else now for was, now in zip(choice.args[1:], made, strict=True)
                ]
                return make(Kind.WHERE, body.sort, (choice.args[0], *kept))
    return body if body.kind is Kind.WHERE else None


def visited_recursion(fold: Term) -> Term | None:
    """A recursion in a ∀ whose count is that ∀'s variable: one run passes through each state that is spoken of."""
    if fold.kind is Kind.ALL:
        (bound,) = fold.args[1].variables
        for part in subterms([fold.args[1].body], lambda part: bound in part.free):
            if part.kind is Kind.RECURSE and part.args[0] is bound and not any(arg.level for arg in part.args[1:]):
                return part
    return None


def _one_point(outer: Nest) -> Nest | None:
    for guard in filter(is_equation, outer.guards):
        rest = outer.without(guard)
        scatters = any(solutions(guard, axes_in(guard).difference(outer.axes)))
        for axis, point in solutions(guard, outer.axes):
            if not (scatters and outer.is_inner(point)):
                return rest.changed({axis: point}, guards=[inside(point, axis.payload.extent)])
        # Σ(p < n) [where(c, 0, p) == e] f(p) is a whole sum at e == 0 if c holds, and otherwise one point.
        for side, point in (guard.args, guard.args[::-1]):
            if side.kind is Kind.WHERE and side.args[1] is ZERO and side.args[2] in outer.axes:
                repeats, _, axis = side.args
                if not axes_in(repeats) and not outer.is_inner(point):
                    extent = axis.payload.extent
                    copy = new_axis(op(Kind.WHERE, repeats, extent, ONE), outer.grid)
                    reached = inside(point, op(Kind.WHERE, repeats, ONE, extent))
                    return rest.changed({axis: op(Kind.WHERE, repeats, copy, point)}, [copy], [reached])
    return None


def _windowed(outer: Nest, axis: Term) -> Nest | None:
    """An axis that is bounded on both sides runs from its lower bound."""
    sides = {limit.is_upper: limit for limit in outer.limits() if limit.axis is axis}
    if len(sides) < 2 or any(outer.is_inner(limit.bound) for limit in sides.values()):
        return None
    guarded = axes_in(*[limit.guard for limit in sides.values()])
    if any(guarded <= axes for axes in _read_axes(outer.body)):
        return None  # the guards add nothing to the grid of a read, as with a convolution's padding
    return stepped(outer, sides[False], sides[True])[0]


def stepped(outer: Nest, lower: Limit, upper: Limit) -> tuple[Nest, Term]:
    """With a new axis that runs from one limit to the other, and the point of their axis that it stands for."""
    start, stop = extremum("maximum", lower.bound, ZERO), extremum("minimum", upper.bound, upper.axis.payload.extent)
    step, guards = _counted(outer, minus(stop, start))
    point = op(Kind.ADD, start, step)
    return outer.without(lower.guard, upper.guard).changed({upper.axis: point}, [step], guards), point


def running(whole: Nest) -> Limit | None:
    """A limit whose bound moves along an axis that nothing else mentions: one accumulation serves all its values."""
    for limit in whole.limits():
        if axes_in(limit.bound) - axes_in(whole.body, *whole.without(limit.guard).guards):
            return limit
    return None


def ragged(whole: Nest) -> Limit | None:
    """An axis whose length is set by data: padding each to the longest could cost far more than they all do."""
    factors = contraction(whole)
    for limit in whole.limits() if not factors or axes_in(whole.body) in map(axes_in, factors) else ():
        if limit.is_upper and is_data(limit.bound):
            return limit
    return None


def is_data(term: Term) -> bool:
    """Whether it moves with the elements of a tensor or a sequence."""

    def moves(part: Term) -> bool:
        return part.kind is not Kind.RECURSE and bool(part.kind is Kind.LAMBDA or part.level or axes_in(part))

    return any(part.kind in (Kind.READ, Kind.AT) and moves(part) for part in subterms([term], moves))


def scatter(whole: Nest) -> tuple[dict[Term, Term], Nest]:
    """For each outer axis that a guard equates with a key, that key. What is left mentions none of those axes."""
    keys: dict[Term, Term] = {}
    while True:
        free = in_order(whole.grid - axes_in(*whole.axes, *keys.values()))
        found = ((guard, *pair) for guard in filter(whole.is_inner, whole.guards) for pair in solutions(guard, free))
        for guard, axis, key in found:
            keys[axis], whole = key, whole.without(guard).changed({axis: key})
            break
        else:
            return keys, whole


def contraction(whole: Nest) -> tuple[Term, Term] | None:
    """The two factors, if this is a sum of products that a matrix product can do."""
    body, negated = (whole.body.args[0], True) if whole.body.kind is Kind.NEG else (whole.body, False)
    if whole.kind is not Kind.SUM or body.kind is not Kind.MUL or body.sort is not REAL:
        return None
    a, b = body.args
    if not (whole.is_inner(a) and whole.is_inner(b)) or (is_expansive(whole) and whole.grid in map(axes_in, (a, b))):
        return None
    return op(Kind.NEG, a) if negated else a, b


def is_expansive(whole: Nest) -> bool:
    """Whether the grid is not that of one read, so that it may be far larger than every input."""
    terms = (whole.body, *whole.guards)
    return any(map(whole.is_inner, terms)) and axes_in(*terms) not in _read_axes(*terms)


def _read_axes(*terms: Term) -> set[frozenset[Term]]:
    """Offsets and counts along one axis are as good as reads."""
    parts = [part for part in subterms(terms) if part.kind in (Kind.READ, Kind.AT) or _is_table(part)]
    return set(map(axes_in, parts))


def _is_table(term: Term) -> bool:
    return term.kind is Kind.SUM and term.sort is INT and len(axes_in(term)) == 1 and is_data(term)
