"""Terms rearranged so that large arguments take less work. Derived gradients need it most.

A factor that leaves a sum changes the sum only by rounding, unless something is infinite or NaN. So each such sum is
marked `FINITE`, and if a marked value turns out not to be, the terms are run as they were written.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce

from opsem.reference import patterns
from opsem.reference.patterns import Nest, axes_in, ceiling, in_order, new_axis, opened, read, search, tabulated
from opsem.reference.ranges import Ranges
from opsem.spec.simplify import build, minus, op, rewrite
from opsem.spec.sorts import INT, REAL
from opsem.spec.terms import FOLDS, ONE, ZERO, Kind, Term, bind, const, make, subterms, variable, zero_of

FINITE = "finite"
_UNIT = const(1.0)
_always_holds = Ranges().holds


@lru_cache(maxsize=1 << 12)
def factored(tensor: Term) -> Term:
    """A result, with each stored tensor in it rearranged once."""

    def is_stored(term: Term) -> bool:
        return term is not tensor and term.kind is Kind.TENSOR and not term.level

    if tensor.kind is not Kind.TENSOR or tensor.args[0].kind is not Kind.LIST:
        return tensor
    stored = filter(is_stored, subterms([tensor], lambda term: not is_stored(term)))
    return _entries_rearranged(rewrite(tensor, {each: factored(each) for each in stored}))


def _entries_rearranged(tensor: Term) -> Term:
    axes, body = opened(tensor)
    return build(tensor.kind, tensor.sort, (tensor.args[0], bind(axes, _rearranged(body), build)), tensor.payload)


@lru_cache(maxsize=1 << 12)
def _rearranged(term: Term) -> Term:
    """What is compared, or under a maximum, stays as it is: a gradient looks for the element that is the maximum."""
    if term.kind in FOLDS and term.sort is REAL:
        return _tabled(term) or (_sum(patterns.nest(term)) if term.kind is Kind.SUM else term)
    if term.sort is not REAL or not term.args or term.kind in (Kind.RECURSE, Kind.READ):
        return term
    return build(term.kind, term.sort, tuple(map(_rearranged, term.args)), term.payload)


def _sum(nest: Nest) -> Term:
    """The guards that mention none of its axes stand outside it, where they may mark out a box."""
    outer = [guard for guard in nest.guards if not nest.is_inner(guard)]
    rest = nest.without(*outer, *filter(_always_holds, nest.guards))
    cheaper = _cheaper(rest)
    total = _guarded(
        [guard for guard in outer if not _always_holds(guard)], cheaper or _closed(rest, _rearranged(rest.body))
    )
    return make(Kind.MATH, REAL, (total,), FINITE) if cheaper else total


def _guarded(guards: Iterable[Term], value: Term) -> Term:
    return op(Kind.WHERE, op(Kind.AND, *guards), value, zero_of(REAL))


def _closed(nest: Nest, body: Term) -> Term:
    total = _guarded(nest.guards, body)
    for axis in reversed(nest.axes):
        total = op(Kind.SUM, axis.payload.extent, bind([axis], total, build))
    return total


@dataclass(frozen=True)
class _Factor:
    term: Term
    divides: bool = False


def _factors(term: Term, grid: frozenset[Term], divides: bool = False) -> Iterator[_Factor]:
    """A product taken apart until no part that could be taken apart spans the grid."""
    if axes_in(term) != grid or term.kind not in (Kind.MUL, Kind.DIV, Kind.NEG):
        yield _Factor(term, divides)
    elif term.kind is Kind.NEG:
        yield from (_Factor(const(-1.0)), *_factors(term.args[0], grid, divides))
    else:
        yield from _factors(term.args[0], grid, divides)
        yield from _factors(term.args[1], grid, divides != (term.kind is Kind.DIV))


def _product(factors: Sequence[_Factor]) -> Term:
    above = [factor.term for factor in sorted(factors, key=lambda f: len(axes_in(f.term))) if not factor.divides]
    product = reduce(lambda a, b: op(Kind.MUL, a, b), above) if above else _UNIT
    return reduce(lambda a, b: op(Kind.DIV, a, b), [factor.term for factor in factors if factor.divides], product)


def _cheaper(nest: Nest) -> Term | None:
    """The sum after one step that keeps some factors off part of the grid."""
    if not nest.axes or not patterns.is_expansive(nest):
        return None
    factors = list(_factors(nest.body, axes_in(nest.body)))
    if outside := [factor for factor in factors if not nest.is_inner(factor.term)]:
        inside = _product([factor for factor in factors if factor not in outside])
        if inside is not nest.body:
            return _product([_Factor(_sum(replace(nest, body=inside))), *map(_rearranged_factor, outside)])
    steps = [step for axis in nest.axes if (step := _partial(nest, factors, axis))]
    if steps:
        return _summed_first(nest, *min(steps, key=lambda step: len(step[0].grid)))
    return _in_two(nest, factors) or next(filter(None, (_by_group(nest, factors, axis) for axis in nest.axes)), None)


def _rearranged_factor(factor: _Factor) -> _Factor:
    return replace(factor, term=_rearranged(factor.term))


def _partial(nest: Nest, factors: list[_Factor], axis: Term) -> tuple[Nest, list[_Factor]] | None:
    """The sum of what mentions the axis, over the axes that nothing else does, and the factors that are left."""
    left = [factor for factor in factors if axis not in factor.term.free]
    guards = tuple(guard for guard in nest.guards if axis in guard.free)
    elsewhere = axes_in(*[factor.term for factor in left], *nest.without(*guards).guards)
    own = tuple(each for each in nest.axes if each is axis or each not in elsewhere)
    first = Nest(Kind.SUM, own, guards, _product([factor for factor in factors if factor not in left]))
    grid = patterns.scatter(nest)[1].grid
    is_product = first.grid == grid and patterns.is_expansive(first) and patterns.contraction(first)
    return (first, left) if left and (first.grid < grid or is_product) else None


def _summed_first(nest: Nest, first: Nest, left: list[_Factor]) -> Term:
    body = _product([_Factor(_closed(first, first.body)), *left])
    return _sum(replace(nest.without(*first.axes, *first.guards), body=body))


def _in_two(nest: Nest, factors: list[_Factor]) -> Term | None:
    """As a matrix product of the factors that mention some outer axis and those that do not."""
    grid = axes_in(nest.body)
    for axis in in_order(grid.difference(nest.axes)) if not patterns.contraction(nest) else ():
        sides = [_product([f for f in factors if (axis in f.term.free) == side]) for side in (True, False)]
        if all(nest.is_inner(side) and axes_in(side) != grid for side in sides):
            return _closed(nest, op(Kind.MUL, *map(_rearranged, sides)))
    return None


def _groupings(terms: Sequence[Term], axis: Term, with_reads: bool) -> list[Term]:
    """Integers that take the same value at many points of the axis, outermost first.

    A read may be one only if it is part of an index or of a fold's domain, which keeps its range small.
    """
    indices = [part.args[1] for part in subterms(terms) if with_reads and part.kind in (Kind.READ, Kind.AT)]
    domains = [part.args[0] for part in subterms(terms) if with_reads and part.kind in FOLDS]
    indexing = set(subterms([*indices, *domains]))

    def is_grouping(part: Term) -> bool:
        if part.sort is not INT or part.level or axes_in(part) != {axis}:
            return False
        if part.kind in (Kind.FLOORDIV, Kind.MOD):
            return part.args[0] is axis and axis not in part.args[1].free
        return patterns.is_count(part) or (part.kind in (Kind.READ, Kind.AT) and part in indexing)

    return list(filter(is_grouping, subterms(terms, lambda part: axis in part.free)))[::-1]


def _only_through(term: Term, group: Term) -> bool:
    return axes_in(group).isdisjoint(rewrite(term, {group: variable("group", INT)}).free)


def _range_of(group: Term, beside: Iterable[Term]) -> tuple[Term, Term]:
    """An axis with a point for each value, and the least value."""
    least = ZERO if patterns.is_count(group) else op(Kind.NEG, ceiling(op(Kind.NEG, group)))
    return new_axis(minus(op(Kind.ADD, ceiling(group), ONE), least), beside), least


def _tabled(fold: Term) -> Term | None:
    """A fold that is the same for a whole group of points, such as a segment, is computed once for the group."""
    nest = patterns.nest(fold)
    for axis in in_order(axes_in(fold)) if fold.kind is Kind.SUM or not patterns.has_sum(nest.body) else ():
        for group in _groupings([fold], axis, bool(patterns.ragged(nest))):
            if _only_through(fold, group) and not search(nest):
                others = in_order(axes_in(fold) - {axis})
                value, least = _range_of(group, others)
                axes = in_order([*others, value])
                table = tabulated(axes, rewrite(fold, {group: op(Kind.ADD, least, value)}))
                stored = _entries_rearranged(make(Kind.TENSOR, table.sort, table.args, True))
                return read(stored, [minus(group, least) if each is value else each for each in axes])
    return None


def _by_group(nest: Nest, factors: list[_Factor], axis: Term) -> Term | None:
    """Where all but some factors are the same for a whole group of points, those are summed by group first."""
    terms = [*[factor.term for factor in factors], *nest.guards]
    for group in _groupings(terms, axis, bool(patterns.ragged(nest))):
        own = [factor for factor in factors if not _only_through(factor.term, group)]
        guards = [guard for guard in nest.guards if not _only_through(guard, group)]
        shared = [factor for factor in factors if factor not in own]
        spared = axes_in(*terms) - axes_in(axis, *[factor.term for factor in own], *guards)
        is_key = any(guard.kind is Kind.EQ and group in guard.args for guard in nest.guards)
        if spared and not is_key and any(axis in factor.term.free for factor in shared):
            value, least = _range_of(group, nest.grid)
            changes = {group: op(Kind.ADD, least, value)}
            first = Nest(Kind.SUM, (axis,), (*guards, op(Kind.EQ, group, changes[group])), _product(own))
            rest = nest.without(axis, *guards)
            body = op(Kind.MUL, _closed(first, first.body), rewrite(_product(shared), changes))
            return _sum(Nest(Kind.SUM, (*rest.axes, value), tuple(rewrite(g, changes) for g in rest.guards), body))
    return None
